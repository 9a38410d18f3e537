"""Judges from the driver whether a running server is on its cores, and on no others."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass

from pytest_neuron.core.values import Observation, Placement, Sighting
from pytest_neuron.hardware.inventory import Device, Span
from pytest_neuron.hardware.monitor import IsOurs
from pytest_neuron.hardware.neuron.driver import Driver
from pytest_neuron.hardware.neuron.release import Listing
from pytest_neuron.util.ranges import union


@dataclass(frozen=True)
class _Usage:
    """The slots that are in use, and the source that says so."""

    slots: int
    source: str


class Occupancy:
    """Follows one server's use of the cores that it can reach. Make it before the server starts."""

    def __init__(
        self, driver: Driver, span: Span, reachable: int, neighbours: Callable[[], int]
    ) -> None:
        """`neighbours` gives the slots that others have leased, or that are blocked, now."""
        self._driver = driver
        self._span = span
        self._reachable = reachable
        self._neighbours = neighbours
        self._lock = threading.Lock()
        self._busy_before = 0
        before = self._usage()
        if before:
            self._busy_before = before.slots
        # These change hands as leases end, whether or not a reading catches them free.
        self._neighbours_before = 0
        if self._busy_before:
            self._neighbours_before = self._busy_before & neighbours()
        # None until something tells.
        self.took_its_cores: bool | None = None
        self.cores_taken: int | None = None
        # The slots outside its span that it was ever seen on.
        self.strayed = 0

    @property
    def sighting(self) -> Sighting:
        strays = self._span.inventory.name(self.strayed) if self.strayed else None
        return Sighting(self.took_its_cores, self.cores_taken, strays)

    def glance(self, pinned: Span, is_ours: Callable[[], IsOurs]) -> None:
        """Note where the server is. `neuron-ls` is slow, so it is asked only if that is unclear."""
        usage = self._read_again()
        if usage is None:
            if self.took_its_cores is None:
                self.look(pinned, is_ours())
        elif self._unexplained(self._new_outside(usage)):
            self.look(pinned, is_ours())
        else:
            self._note(pinned, usage, None, None)

    def look(self, pinned: Span, is_ours: IsOurs) -> Placement:
        """Ask every source whether the server is on all of `pinned`, and only on its span."""
        listing = None
        if is_ours:
            listing = self._driver.processes()
        usage = self._read_again()
        on_its_cores = self._note(pinned, usage, listing, is_ours)
        return Placement(on_its_cores, self._on_no_others(usage, listing, is_ours))

    def strays_still_held(self) -> int:
        """After its end. A stray core that was leased meanwhile had been seen free."""
        if not self.strayed:
            return 0
        usage = self._usage()
        if usage is None:
            return 0
        return self.strayed & usage.slots & ~self._neighbours()

    def _note(
        self, pinned: Span, usage: _Usage | None, listing: Listing | None, is_ours: IsOurs
    ) -> Observation:
        """Keep the most that was seen, since some servers take cores only at the first request."""
        answer = self._on_its_cores(pinned, usage, listing, is_ours)
        if answer.holds is None:
            return answer
        taken = pinned.slots
        if usage:
            taken &= usage.slots
        if listing is not None and is_ours:
            for device in pinned.devices:
                if device.index in listing and not _has_ours(listing, device.index, is_ours):
                    taken &= ~device.slots
        with self._lock:
            self.took_its_cores = self.took_its_cores or answer.holds
            cores = math.ceil(taken.bit_count() / pinned.lnc)
            self.cores_taken = max(self.cores_taken or 0, cores)
        return answer

    def _read_again(self) -> _Usage | None:
        """A core that has been seen free since the start is one that this server could take."""
        usage = self._usage()
        if usage:
            self._busy_before &= usage.slots
        return usage

    def _usage(self) -> _Usage | None:
        driver = self._driver
        marks = driver.marks(self._reachable)
        if marks is not None and driver.marks_trusted:
            return _Usage(marks, "marks")
        memory = driver.memory(self._reachable)
        if memory is not None and driver.memory_is_per_core:
            return _Usage(union(1 << slot for slot, used in memory.items() if used), "memory")
        return None

    def _outside(self, usage: _Usage) -> int:
        return usage.slots & self._reachable & ~self._span.slots

    def _new_outside(self, usage: _Usage) -> int:
        """A core has one holder, so one that is still its earlier holder's is not this server's."""
        busy = self._outside(usage)
        given_up = self._unexplained(busy & self._busy_before & self._neighbours_before)
        return (busy & ~self._busy_before) | given_up

    def _unexplained(self, slots: int) -> int:
        """Those of the slots that no neighbour accounts for."""
        # The neighbours are read only when it matters, since that takes the ledger's lock.
        if not slots:
            return 0
        return slots & ~self._neighbours()

    def _on_its_cores(
        self, pinned: Span, usage: _Usage | None, listing: Listing | None, is_ours: IsOurs
    ) -> Observation:
        name = pinned.inventory.name
        if listing is not None and is_ours:
            for device in pinned.devices:
                if device.index in listing and not _has_ours(listing, device.index, is_ours):
                    return Observation(False, f"not attached to device {device.index} (pids)")
        if usage:
            missing = pinned.slots & ~usage.slots
            if missing:
                return Observation(False, f"{name(missing)} not taken ({usage.source})")
            if pinned.slots & self._busy_before and listing is None:
                return Observation(None, f"{pinned} in use before it started ({usage.source})")
            return Observation(True, f"{pinned} taken ({usage.source})")
        if listing is None or not all(device.index in listing for device in pinned.devices):
            return Observation(None, self._why_silent())
        if pinned.whole_devices:
            return Observation(True, "attached to its own devices (pids)")
        return Observation(
            None, "attached to a shared device, which doesn't say on which cores (pids)"
        )

    def _on_no_others(
        self, usage: _Usage | None, listing: Listing | None, is_ours: IsOurs
    ) -> Observation:
        answers = []
        for device in self._span.inventory.devices_of(self._reachable & ~self._span.slots):
            if listing is not None and is_ours and device.index in listing:
                answers.append(self._by_its_clients(device, usage, listing, is_ours))
            else:
                answers.append(self._by_usage_alone(device, usage))
        for holds in (False, None):
            details = [answer.detail for answer in answers if answer.holds is holds]
            if details:
                return Observation(holds, "; ".join(dict.fromkeys(details)))
        if not answers:
            return Observation(True, "it can reach none")
        return Observation(True, "on none")

    def _by_usage_alone(self, device: Device, usage: _Usage | None) -> Observation:
        if usage is None:
            return Observation(None, self._why_silent())
        taken = self._new_outside(usage) & device.slots
        if not taken:
            return Observation(True, "")
        return self._by_nobody_known(taken)

    def _by_nobody_known(self, taken: int) -> Observation:
        cores = self._span.inventory.name(taken)
        return Observation(None, f"{cores} came into use since its start, and nothing says by whom")

    def _by_its_clients(
        self, device: Device, usage: _Usage | None, listing: Listing, is_ours: Callable[[int], bool]
    ) -> Observation:
        if not _has_ours(listing, device.index, is_ours):
            return Observation(True, "")
        is_its_own = bool(device.slots & self._span.slots)
        if usage is None and is_its_own:
            return Observation(None, f"nothing says which cores of device {device.index} it is on")
        # A neighbour's core stays busy for a while after its process has gone, or for good.
        suspect = 0
        if usage:
            suspect = self._unexplained(self._outside(usage) & device.slots)
        is_alone = not _has_others(listing, device.index, is_ours)
        if suspect and is_alone:
            # A neighbour may have come or gone between the readings.
            is_alone = not _has_others(self._driver.processes() or {}, device.index, is_ours)
            usage = self._read_again()
            if usage is None:
                return Observation(None, self._why_silent())
            suspect = self._unexplained(suspect & usage.slots)
        taken = 0
        if suspect and usage:
            taken = suspect & self._new_outside(usage)

        name = self._span.inventory.name
        if taken and is_its_own and not is_alone:
            return self._by_nobody_known(taken)
        if taken:
            with self._lock:
                self.strayed |= taken
            return Observation(False, f"also on {name(taken)}, not leased")
        if not is_its_own:
            return Observation(False, f"also attached to device {device.index}, not leased")
        if suspect and is_alone:
            detail = f"{name(suspect)} in use, and only its processes are on device {device.index}"
            return Observation(None, detail)
        return Observation(True, "")

    def _why_silent(self) -> str:
        reasons = [f"{source}: {why}" for source, why in self._driver.silent.items()]
        return "; ".join(reasons) or "its processes can't be told from others"


def _has_ours(listing: Listing, device: int, is_ours: Callable[[int], bool]) -> bool:
    return any(is_ours(client.pid) for client in listing[device])


def _has_others(listing: Listing, device: int, is_ours: Callable[[int], bool]) -> bool:
    clients = listing.get(device, ())
    return any(client.uses_runtime and not is_ours(client.pid) for client in clients)
