"""The ledger's `Driver` for GPUs."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Collection, Iterator

from pytest_neuron.hardware.checks import FAIL, OK, WARN, Check, check_links, check_sources
from pytest_neuron.hardware.inventory import Device, Inventory, Span
from pytest_neuron.hardware.nvidia.occupancy import GpuOccupancy
from pytest_neuron.hardware.nvidia.readings import Gpus, Reading, faults_in
from pytest_neuron.hardware.nvidia.release import GpuMonitor
from pytest_neuron.hardware.paths import HostPaths
from pytest_neuron.hardware.protocol import Taken
from pytest_neuron.util.ranges import union

_EVIDENCE_FIXES = dict.fromkeys(("pids", "memory"), "Check that `nvidia-smi` shows it.")


class NvidiaDriver(Gpus):
    """Joins NVML's readings to the rules that judge them."""

    def __init__(
        self,
        inventory: Inventory,
        paths: HostPaths,
        ignore: Collection[str],
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(inventory, paths, ignore)
        self.warn = warn

    def find_outsiders(self, slots: int, neighbours: int) -> Taken:
        """A GPU that can't be read counts as held: nothing would stop a second user."""
        readings = self.read(slots)
        faults = faults_in(readings)
        if faults:
            failed = [reading for reading in readings if reading.fault]
            return Taken(_slots_of(failed), faults, failed=True)
        held = [reading for reading in readings if reading.is_busy or reading.has_error]
        holders = dict.fromkeys(map(_describe_holder, held))
        pids = {process.pid for reading in held for process in reading.processes or ()}
        return Taken(_slots_of(held), " or ".join(holders), tuple(sorted(pids)))

    def monitor(self, span: Span, baseline: dict[int, int] | None = None) -> GpuMonitor:
        return GpuMonitor(self, span)

    def occupancy(self, span: Span, reachable: int, neighbours: Callable[[], int]) -> GpuOccupancy:
        return GpuOccupancy(self, span, reachable, neighbours)

    def is_held_by_this_process(self, span: Span) -> bool:
        """An open node doesn't tell, since merely counting the GPUs opens them all."""
        listed = [one.pid for reading in self.read(span.slots) for one in reading.processes or ()]
        return self.pids_are_ours and os.getpid() in listed

    def marks(self, slots: int) -> None:
        """The driver reserves no GPU for anyone."""

    def share_trust(self, trusted: str | None) -> str | None:
        return trusted

    def fault_of(self, device: Device) -> str | None:
        return faults_in(self.read(device.slots))

    def listing(self, fresh: bool) -> str | None:
        if not fresh:
            return None
        return json.dumps(list(map(_as_json, self.read(self.inventory.slots))), indent=2)

    def check_devices(self, allowed: int) -> Iterator[Check]:
        yield check_links(self.inventory)
        for why in self.inventory.left_out:
            yield Check("left out", WARN, why, "The other GPUs are used.")
        troubles = [check for reading in self.read(allowed) for check in _troubles(reading)]
        yield from troubles or [Check("GPUs", OK, "each one answers")]

    def check_evidence(self, allowed: int) -> Iterator[Check]:
        silent: dict[str, str] = {}
        for reading in self.read(allowed):
            silent |= reading.silent
        return check_sources(_EVIDENCE_FIXES, silent)


def _slots_of(readings: list[Reading]) -> int:
    return union(reading.device.slots for reading in readings)


def _describe_holder(reading: Reading) -> str:
    if reading.processes:
        return " or ".join(map(str, reading.processes))
    if reading.memory and reading.has_memory_in_use:
        return f"a process that NVML doesn't list here, with {reading.memory >> 20} MiB"
    return f"anyone, for all that can be read ({reading.why_silent})"


def _troubles(reading: Reading) -> Iterator[Check]:
    index = reading.device.index
    name = f"GPU {index}"
    if reading.fault:
        fix = f"Reboot. Or reset the GPU, and run `pytest-neuron reap --forget={index}`."
        yield Check(name, FAIL, f"out of order after {reading.fault}", fix)
    elif reading.has_error:
        yield Check(name, FAIL, reading.why_silent, "Check that `nvidia-smi` works.")
    elif not reading.hears_xids:
        yield Check(name, WARN, "NVML reports none of its Xids here", "Watch `dmesg` for them.")


def _as_json(reading: Reading) -> dict[str, object]:
    return {
        "gpu": reading.device.index,
        "uuid": reading.device.uuid,
        "memory_used": reading.memory,
        "processes": reading.processes and list(map(str, reading.processes)),
        "silent": reading.silent,
        "fault": reading.fault,
    }
