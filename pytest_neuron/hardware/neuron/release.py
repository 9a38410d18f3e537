"""Judges from the driver whether a holder is on its cores, and whether it let go of them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from pytest_neuron.core.values import Process, Release, SourceReading
from pytest_neuron.hardware.inventory import Span
from pytest_neuron.hardware.monitor import IsOurs, Monitor
from pytest_neuron.hardware.neuron.driver import Driver
from pytest_neuron.util.ranges import bits

# What is attached to each device, by the device's index.
Listing = dict[int, tuple[Process, ...]]


class CoreMonitor(Monitor):
    """One holder's use of its cores. Make it before the holder starts."""

    def __init__(self, driver: Driver, span: Span, baseline: dict[int, int] | None = None) -> None:
        """`baseline` is the memory in use before the holder, by slot. It defaults to that now."""
        self.driver = driver
        marks = driver.marks(span.slots)
        self._was_unmarked = marks is not None and not marks & span.slots
        if baseline is None:
            baseline = driver.memory(span.slots)
        super().__init__(span, baseline)

    def calibrate(self, loaded: bool = False) -> None:
        """Call while the holder runs: marks that were clear before and are set now earn trust."""
        driver = self.driver
        if not self._was_unmarked or (driver.marks_seen_to_work and not loaded):
            return
        marks = driver.marks(self.span.slots)
        if marks is None:
            return
        if marks & self.span.slots:
            driver.marks_trusted = True
            driver.marks_seen_to_work = True
        elif loaded and self._holds_memory() and driver.marks(self.span.slots) == marks:
            driver.marks_refuted = True
            driver.drop_marks(f"{self.span} read as free while a server had memory on them")

    def read(self, is_ours: IsOurs, ask_all: bool = True) -> Release:
        """Did the holder let go? A neighbour on the same device is no evidence.

        Without `ask_all`, `neuron-ls` is left out where the other sources settle the matter. It is
        slow, and takes a process slot on every device of the host.
        """
        driver = self.driver
        marks = driver.marks(self.span.slots)
        by_marks = self._judge_marks(marks)
        memory = driver.memory(self.span.slots)
        by_memory = self._judge_memory(memory)
        holders: tuple[Process, ...] = ()
        is_late = "marks" in driver.late
        if not ask_all and by_marks.held:
            by_pids = SourceReading("pids", None, "not asked, since the cores are reserved")
        elif not ask_all and self._is_idle(marks, memory) and not self._may_be_attached(is_ours):
            by_pids = SourceReading(
                "pids", None, "not asked, since its devices have no mark or memory"
            )
        else:
            listing = driver.processes()
            is_late |= "pids" in driver.late
            by_pids, holders = self._judge_pids(listing, is_ours)
            if by_memory.held and by_marks.held is False and self._has_no_client(listing):
                detail = f"{by_memory.detail}, but with no mark and no process behind them"
                by_memory = SourceReading("memory", None, detail)

        findings = (by_marks, by_pids, by_memory)
        if any(finding.held for finding in findings):
            return Release("held", findings, holders)
        # No other source shows a mark that has no holder.
        if self._has_new_mark(marks) or "marks" in driver.late:
            return Release("unverified", findings, in_doubt=True)
        if any(finding.held is False for finding in findings):
            return Release("free", findings, in_doubt=is_late)
        return Release("unverified", findings, in_doubt=is_late)

    def _has_new_mark(self, marks: int | None) -> bool:
        if marks is None or not self._was_unmarked:
            return False
        return bool(marks & self.span.slots)

    def _is_idle(self, marks: int | None, memory: dict[int, int] | None) -> bool:
        """Whether two sources agree that no runtime is on any core of the holder's devices."""
        if marks != 0 or not self.driver.marks_trusted:
            return False
        return memory is not None and not any(memory.values())

    def _may_be_attached(self, is_ours: IsOurs) -> bool:
        """Whether the holder still has a process, which may have a device open and nothing else."""
        if is_ours is None:
            return False
        for name in os.listdir("/proc"):
            if name.isdecimal() and int(name) != os.getpid() and is_ours(int(name)):
                return True
        nodes = {str(device.node) for device in self.span.devices}
        return is_ours(os.getpid()) and not nodes.isdisjoint(_open_files())

    def _has_no_client(self, listing: Listing | None) -> bool:
        """Whether `neuron-ls` lists all of the holder's devices, with no runtime on any."""
        if listing is None:
            return False
        for device in self.span.devices:
            if device.index not in listing:
                return False
            if any(process.uses_runtime for process in listing[device.index]):
                return False
        return True

    def _judge_marks(self, marks: int | None) -> SourceReading:
        if marks is None:
            return SourceReading("marks", None, self.driver.silent["marks"])
        held = marks & self.span.slots
        detail = "clear"
        if held:
            detail = f"{self.span.inventory.name(held)} reserved"
        if not self.driver.marks_trusted:
            return SourceReading("marks", None, f"{detail}, but not yet seen to work on this host")
        return SourceReading("marks", bool(held), detail)

    def _judge_pids(
        self, listing: Listing | None, is_ours: IsOurs
    ) -> tuple[SourceReading, tuple[Process, ...]]:
        """What the attached processes say, and those of them that hold the cores."""
        if listing is None:
            return SourceReading("pids", None, self.driver.silent["pids"]), ()
        holders = {}
        may_be_a_neighbour = False
        for device in self.span.devices:
            has_whole_device = not device.slots & ~self.span.slots
            for process in listing.get(device.index, ()):
                is_the_holder = is_ours is not None and is_ours(process.pid)
                if is_the_holder or (has_whole_device and process.uses_runtime):
                    holders[process.pid] = process
                elif process.uses_runtime and is_ours is None:
                    may_be_a_neighbour = True
        if holders:
            named = ", ".join(map(str, holders.values()))
            return SourceReading("pids", True, f"{named} attached"), tuple(holders.values())
        for device in self.span.devices:
            if device.index not in listing:
                return SourceReading("pids", None, f"neuron-ls omits device {device.index}"), ()
        if may_be_a_neighbour:
            detail = "its processes can't be told from others on the device"
            return SourceReading("pids", None, detail), ()
        return SourceReading("pids", False, "none of its processes attached"), ()

    def _holds_memory(self) -> bool:
        memory = self.driver.memory(self.span.slots)
        return bool(self._judge_memory(memory).held)

    def _judge_memory(self, now: dict[int, int] | None) -> SourceReading:
        if now is None or not self.baseline:
            return SourceReading(
                "memory", None, self.driver.silent.get("memory", "no earlier reading")
            )
        if self.driver.memory_is_per_core:
            groups = [1 << slot for slot in bits(self.span.slots)]
        elif self.span.whole_devices:
            groups = [device.slots for device in self.span.devices]
        else:
            return SourceReading(
                "memory", None, "counted per device here, and the device is shared"
            )
        extra = 0
        for group in groups:
            growth = sum(now[slot] - self.baseline.get(slot, 0) for slot in bits(group))
            extra += max(0, growth)
        if extra:
            return SourceReading("memory", True, f"{extra} bytes more than before")
        return SourceReading("memory", False, "no more than before the start")


def _open_files() -> Iterator[str]:
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            yield os.readlink(f"/proc/self/fd/{descriptor}")
