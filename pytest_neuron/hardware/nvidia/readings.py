"""What NVML says of each GPU now, and which faults it has had since the host's start."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_neuron.core.accelerators import IDLE_GPU_BYTES
from pytest_neuron.core.values import Process
from pytest_neuron.diagnosis.versions import version_tuple
from pytest_neuron.hardware.inventory import Device, Inventory
from pytest_neuron.hardware.nvidia.discovery import open_nvml
from pytest_neuron.hardware.paths import HostPaths
from pytest_neuron.util import procs

SOURCES = ("pids", "memory")
# Those that NVIDIA's device plugin blames on the program, and not on the GPU.
_HARMLESS_XIDS = (13, 31, 43, 45, 68, 109)
# Earlier drivers give the host's pids. Later ones give the caller's, and leave out the rest.
_PIDS_OF_THE_CALLER_FROM = (545,)


@dataclass(frozen=True)
class Reading:
    """One GPU at one moment. A source that is None has its reason in `silent`."""

    device: Device
    memory: int | None
    processes: tuple[Process, ...] | None
    silent: dict[str, str]
    # Whether a source that should work did not, so that the GPU may be in any state.
    has_error: bool
    fault: str | None
    hears_xids: bool

    @property
    def has_memory_in_use(self) -> bool:
        return self.memory is not None and self.memory > IDLE_GPU_BYTES

    @property
    def is_busy(self) -> bool:
        """Memory alone counts, since the list leaves out the processes of other containers."""
        return self.has_memory_in_use or bool(self.processes)

    @property
    def why_silent(self) -> str:
        return "; ".join(f"{source}: {why}" for source, why in self.silent.items())


def faults_in(readings: list[Reading]) -> str | None:
    return " and ".join(reading.fault for reading in readings if reading.fault) or None


class Gpus:
    """Reads the GPUs of one inventory."""

    def __init__(self, inventory: Inventory, paths: HostPaths, ignore: Collection[str]) -> None:
        self.inventory = inventory
        self._ignored = [source for source in SOURCES if source in ignore]
        self._nvml = open_nvml(paths)
        self._lock = threading.Lock()
        self._xids = XidRecord(paths.state_dir)

    @property
    def lists_every_process(self) -> bool:
        return self.inventory.root == Path("/") and procs.is_in_the_host_pid_namespace()

    @property
    def pids_are_ours(self) -> bool:
        is_recent = version_tuple(self.inventory.driver_version) >= _PIDS_OF_THE_CALLER_FROM
        return is_recent or procs.is_in_the_host_pid_namespace()

    def read(self, slots: int) -> list[Reading]:
        devices = self.inventory.devices_of(slots)
        why = "NVML can't reach it any more"
        with self._lock:
            try:
                answers = self._nvml.ask(read=[device.uuid for device in devices])
            except (OSError, ValueError) as error:
                answers = {}
                why = str(error)
        unanswered = {"errors": dict.fromkeys(SOURCES, why), "absent": {}, "xids": []}
        return [self._reading(device, answers.get(device.uuid, unanswered)) for device in devices]

    def _reading(self, device: Device, answer: dict[str, Any]) -> Reading:
        silent = answer["absent"] | answer["errors"]
        silent |= dict.fromkeys(self._ignored, "turned off by --neuron-ignore-evidence")
        return Reading(
            device,
            memory=None if "memory" in silent else answer["memory"],
            processes=None if "pids" in silent else tuple(map(self._process, answer["pids"])),
            silent=silent,
            has_error=any(source not in self._ignored for source in answer["errors"]),
            fault=self._fault(device, answer),
            hears_xids=answer.get("hears_xids", False),
        )

    def _process(self, pid: int) -> Process:
        command = procs.command_line(pid) if self.pids_are_ours else ""
        return Process(pid, command, uses_runtime=True)

    def _fault(self, device: Device, answer: dict[str, Any]) -> str | None:
        gpu = f"GPU {device.index} ({device.uuid})"
        fatal = [str(xid) for xid in answer["xids"] if xid not in _HARMLESS_XIDS]
        for xid in fatal:
            self._xids.add(device, xid)
        xids = fatal or self._xids.of(device)
        if xids:
            return f"Xid {' and '.join(xids)} on {gpu}"
        if answer.get("lost"):
            return f"the loss of {gpu}, which no longer answers on the bus"
        return None

    def forget_faults(self, slots: int) -> None:
        for device in self.inventory.devices_of(slots):
            self._xids.forget(device)

    def warm_up(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._nvml.start()

    def close(self) -> None:
        with self._lock:
            self._nvml.close()


class XidRecord:
    """Fatal Xids, as empty files beside the ledger. Only a process that was listening hears one.

    A name has the GPU's UUID, which outlasts its number, and the boot, which ends the fault.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._boot = "unknown"
        with contextlib.suppress(OSError):
            self._boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()

    def add(self, device: Device, xid: str) -> None:
        # Every user can write in the folder, so no link is followed.
        with contextlib.suppress(OSError):
            path = self._folder / f"{device.uuid}.{self._boot}.{xid}.xid"
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o644))

    def of(self, device: Device) -> list[str]:
        numbers = [path.name.split(".")[-2] for path in self._files(device)]
        return sorted(filter(str.isdecimal, numbers))

    def forget(self, device: Device) -> None:
        for path in self._files(device):
            path.unlink(missing_ok=True)

    def _files(self, device: Device) -> list[Path]:
        return list(self._folder.glob(f"{device.uuid}.{self._boot}.*.xid"))
