"""The driver's three records of who uses a core: marks, attached processes and memory."""

from __future__ import annotations

import contextlib
import errno
import threading
from collections.abc import Callable, Collection
from pathlib import Path

from pytest_neuron.core.values import Process
from pytest_neuron.diagnosis.versions import version_tuple
from pytest_neuron.hardware.inventory import Device, Inventory
from pytest_neuron.hardware.neuron.discovery import FIXED_LNC_FAMILIES
from pytest_neuron.hardware.neuron.mark_reader import MarkReader
from pytest_neuron.hardware.neuron.neuron_ls import (
    NeuronLs,
    ToolError,
    ToolTimeout,
    without_arguments,
)
from pytest_neuron.util.procs import is_in_the_host_pid_namespace
from pytest_neuron.util.ranges import bits, union

# The first and last driver in which the mark call is known to answer as we read it.
_MARKS_KNOWN_FROM = (2, 16)
_MARKS_KNOWN_TO = (2, 29)
# A counter that root has zeroed wraps round on the next free.
_WRAPPED = 1 << 62
# In a device's `reset` file.
_RESET_FAILED = 2


def has_known_marks(driver_version: str | None) -> bool:
    """The mark call is undocumented. On other drivers it counts once it has been seen to work."""
    return _MARKS_KNOWN_FROM <= version_tuple(driver_version)[:2] <= _MARKS_KNOWN_TO


class Driver:
    """Reads the Neuron driver. A reading is None when its source is silent; `silent` says why."""

    def __init__(
        self,
        inventory: Inventory,
        ioctl: Path | None = None,
        ignore: Collection[str] = (),
        warn: Callable[[str], None] = lambda text: None,
    ) -> None:
        self.inventory = inventory
        self.silent = dict.fromkeys(ignore, "turned off by --neuron-ignore-evidence")
        # The sources whose last reading timed out. They are asked again.
        self.late: set[str] = set()
        self.warn = warn
        self.marks_trusted = has_known_marks(inventory.driver_version)
        self.marks_seen_to_work = False
        self.marks_refuted = False
        # The sources that are not asked at all.
        self._off = set(ignore)
        self._ioctl = ioctl
        self._tool = NeuronLs(inventory.root)
        self._probe = MarkReader(ioctl)
        self._probe_lock = threading.Lock()

    @property
    def memory_is_per_core(self) -> bool:
        """From trn2 on, sysfs doesn't list a device's cores in logical order."""
        return self.inventory.family in FIXED_LNC_FAMILIES

    @property
    def pids_are_ours(self) -> bool:
        """The driver reports host pids, which mean nothing inside another pid namespace."""
        return self.inventory.root != Path("/") or is_in_the_host_pid_namespace()

    def marks(self, slots: int) -> int | None:
        """The marked slots of the devices that `slots` touches."""
        with self._probe_lock:
            if "marks" in self._off:
                return None
            try:
                marks = union(map(self._device_marks, self.inventory.devices_of(slots)))
            except TimeoutError as error:
                self.late.add("marks")
                self.silent["marks"] = str(error)
                return None
            except (OSError, ValueError) as error:
                self.drop_marks(str(error))
                return None
            self.late.discard("marks")
            return marks

    def drop_marks(self, why: str) -> None:
        """Stop using marks for good, after a wrong answer."""
        if "marks" not in self._off:
            self._off.add("marks")
            self.late.discard("marks")
            self.marks_trusted = False
            self.silent["marks"] = why
            self.warn(f"the driver's core marks are not used as evidence: {why}")

    def processes(self) -> dict[int, tuple[Process, ...]] | None:
        """What is attached to each device, by the device's index."""
        if "pids" in self._off:
            return None
        self.late.discard("pids")
        try:
            listed = self._tool.devices()
        except ToolError as error:
            if isinstance(error, ToolTimeout):
                self.late.add("pids")
            self.silent["pids"] = str(error)
            return None
        return {index: entry.processes for index, entry in listed.items()}

    def listing(self, fresh: bool) -> str | None:
        """The last JSON of `neuron-ls`. For `fresh` it is asked again, unless it is off or slow."""
        if fresh and "pids" not in self._off | self.late:
            with contextlib.suppress(ToolError):
                self._tool.devices()
        output = self._tool.output or self.inventory.tool_output
        return without_arguments(output) if output else None

    def memory(self, slots: int) -> dict[int, int] | None:
        """Bytes that processes hold, by slot, on the devices that `slots` touches."""
        if "memory" in self._off:
            return None
        used = {}
        for device in self.inventory.devices_of(slots):
            for core, slot in enumerate(bits(device.slots)):
                folder = f"{device.sysfs}/neuron_core{core}/stats/memory_usage/device_mem"
                # `total` is what is held now; `present` is only the last change.
                total = _read_number(f"{folder}/total")
                if total is None:
                    self.silent["memory"] = f"{folder}/total gives no usable number"
                    return None
                # Profiling queues belong to the device, and stay until the core's next start.
                queues = _read_number(f"{folder}/notifications/total") or 0
                used[slot] = max(0, total - queues)
        return used

    def reset_failed(self, device: Device) -> bool:
        """Whether the device is refusing every start. Its marks read as clear all the same."""
        state = _read_number(device.sysfs / "reset")
        if state is not None:
            return state == _RESET_FAILED
        # Only root can read that. The count stays after a recovery, so an open must confirm it.
        counter = device.sysfs / "neuron_core0/stats/other_info/reset_fail_count/total"
        if not _read_number(counter):
            return False
        return self.try_open(device) == errno.EINVAL

    def try_open(self, device: Device) -> int | None:
        """The errno with which a runtime would fail to open the device: 0 if none, None if unknown.

        An open waits while the device is being reset, so it gets a child of its own.
        """
        with contextlib.closing(MarkReader(self._ioctl)) as probe:
            try:
                return int(probe.ask(open=str(device.node)))
            except (OSError, ValueError):
                return None

    def close(self) -> None:
        with self._probe_lock:
            self._probe.close()

    def warm_up(self) -> None:
        """Start the probe now, and not between a grant and its test."""
        with self._probe_lock, contextlib.suppress(OSError):
            if "marks" not in self._off:
                self._probe.start()

    def _device_marks(self, device: Device) -> int:
        # On an UltraServer each close enters the driver's election code, which can deadlock.
        answer = self._probe.ask(
            marks=str(device.node),
            slots=device.slots.bit_count(),
            keep_open=self.inventory.ultraserver,
        )
        marks = 0
        for slot, is_marked in zip(bits(device.slots), answer, strict=True):
            if is_marked:
                marks |= 1 << slot
        return marks


def _read_number(path: str | Path) -> int | None:
    try:
        with open(path, "rb", buffering=0) as file:
            number = int(file.read(64))
    except (OSError, ValueError):
        return None
    if not 0 <= number < _WRAPPED:
        return None
    return number
