"""Judges from NVML whether a running server is on its GPUs, and on no others."""

from __future__ import annotations

import threading
from collections.abc import Callable

from pytest_neuron.core.values import Observation, Placement, Sighting
from pytest_neuron.hardware.inventory import Span
from pytest_neuron.hardware.monitor import IsOurs
from pytest_neuron.hardware.nvidia.readings import Gpus, Reading
from pytest_neuron.util.ranges import union


class GpuOccupancy:
    """An `Occupancy`. A GPU admits several users, so only a pid says who is on a busy one."""

    def __init__(
        self, gpus: Gpus, span: Span, reachable: int, neighbours: Callable[[], int]
    ) -> None:
        self._gpus = gpus
        self._span = span
        self._reachable = reachable
        self._neighbours = neighbours
        self._lock = threading.Lock()
        self._idle_before = union(
            one.device.slots for one in gpus.read(span.slots) if _is_idle(one)
        )
        # A sandbox may be listed under another pid, so an absence counts only after a sighting.
        self._would_be_listed = False
        self._strayed = 0
        self.sighting = Sighting()

    def glance(self, pinned: Span, is_ours: Callable[[], IsOurs]) -> None:
        self.look(pinned, is_ours())

    def look(self, pinned: Span, is_ours: IsOurs) -> Placement:
        readings = self._gpus.read(self._reachable)
        listed_on = 0
        for reading in readings:
            if is_ours and any(is_ours(process.pid) for process in reading.processes or ()):
                listed_on |= reading.device.slots
        own = [reading for reading in readings if reading.device.slots & pinned.slots]
        others = [reading for reading in readings if not reading.device.slots & self._span.slots]
        with self._lock:
            self._would_be_listed |= bool(listed_on)
            self._strayed |= listed_on & ~self._span.slots
            on_own = [self._is_on(reading, listed_on, is_ours) for reading in own]
            off_others = [self._is_off(reading, listed_on) for reading in others]
            self._note(on_own, has_fault=any(reading.fault for reading in own))
        if not others:
            off_others = [Observation(True, "it can reach none")]
        return Placement(_all_of(on_own), _all_of(off_others))

    def strays_still_held(self) -> int:
        if not self._strayed:
            return 0
        busy = union(one.device.slots for one in self._gpus.read(self._strayed) if one.is_busy)
        return busy & ~self._neighbours()

    def _is_on(self, reading: Reading, listed_on: int, is_ours: IsOurs) -> Observation:
        gpu = f"GPU {reading.device.index}"
        if reading.fault:
            return Observation(False, f"out of order after {reading.fault}")
        if reading.device.slots & listed_on:
            return Observation(True, f"on {gpu} (pids)")
        if _is_idle(reading):
            return Observation(False, f"{gpu} not taken (memory)")
        if self._would_be_listed and reading.processes is not None:
            return Observation(False, f"not on {gpu} (pids)")
        if reading.processes and is_ours:
            users = ", ".join(map(str, reading.processes))
            return Observation(None, f"{gpu} is used by {users}, not known to be its own")
        if not reading.has_memory_in_use:
            return Observation(None, reading.why_silent)
        if not reading.device.slots & self._idle_before:
            return Observation(None, f"{gpu} was not seen idle before it started (memory)")
        return Observation(True, f"{gpu} taken (memory)")

    def _is_off(self, reading: Reading, listed_on: int) -> Observation:
        gpu = f"GPU {reading.device.index}"
        if reading.device.slots & listed_on:
            return Observation(False, f"also on {gpu}, not leased")
        is_unlisted = self._would_be_listed and reading.processes is not None
        if is_unlisted or _is_idle(reading) or reading.fault:
            return Observation(True, "on none")
        if reading.is_busy:
            return Observation(None, f"{gpu} is in use, and nothing says by whom")
        return Observation(None, reading.why_silent)

    def _note(self, on_own: list[Observation], has_fault: bool) -> None:
        """Keep the most that was seen, since some servers take a GPU only at the first request."""
        seen = self.sighting
        took_all = seen.took_its_cores
        taken = seen.cores_taken
        answers = [observation.holds for observation in on_own]
        if None not in answers and not has_fault:
            took_all = took_all or all(answers)
            taken = max(taken or 0, answers.count(True))
        strays = self._span.inventory.name(self._strayed) if self._strayed else None
        self.sighting = Sighting(took_all, taken, strays)


def _is_idle(reading: Reading) -> bool:
    return reading.memory is not None and not reading.is_busy


def _all_of(observations: list[Observation]) -> Observation:
    """The worst answer, with the details of all that gave it."""
    answers = [observation.holds for observation in observations]
    worst = next(holds for holds in (False, None, True) if holds in answers)
    details = [observation.detail for observation in observations if observation.holds is worst]
    return Observation(worst, "; ".join(dict.fromkeys(details)))
