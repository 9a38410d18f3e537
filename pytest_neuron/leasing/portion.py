"""One server's part of a lease, and what the driver shows on it."""

from __future__ import annotations

from collections.abc import Callable

from pytest_neuron.core.runtime import Workload
from pytest_neuron.core.values import Placement, Release, Sighting, SourceReading
from pytest_neuron.hardware.inventory import Span
from pytest_neuron.hardware.monitor import IsOurs
from pytest_neuron.hardware.protocol import Driver
from pytest_neuron.leasing.host import LocalHost
from pytest_neuron.util.ranges import union
from pytest_neuron.util.waiting import backoff


class LocalPortion:
    """A `Portion` on this host."""

    def __init__(
        self,
        tag: str,
        holder: str,
        span: Span,
        in_container: bool,
        driver: Driver,
        host: LocalHost,
        neighbours: Callable[[], int],
        progress: Callable[[str], None],
    ) -> None:
        """`neighbours` gives the slots that others may rightly be using."""
        self.tag = tag
        self.holder = holder
        self.span = span
        self.devices = host.devices_of(span, in_container)
        self.on_the_host = host.devices_of(span, in_container=False)
        self.history: list[tuple[str, float]] = []
        self.release: Release | None = None
        self.pids: set[int] = set()
        # Whether part of the workload outlasted its stop.
        self.has_leftover = False
        # The slots outside its span that it left held.
        self.stuck_elsewhere = 0
        self.monitor = driver.monitor(span)
        self._driver = driver
        self._progress = progress
        # A container has only its own devices.
        reachable = span.devices if in_container else span.inventory.devices
        slots = union(device.slots for device in reachable)
        self._occupancy = driver.occupancy(span, slots, neighbours)

    @property
    def sighting(self) -> Sighting:
        return self._occupancy.sighting

    def calibrate(self, loaded: bool = False) -> None:
        self.monitor.calibrate(loaded)

    def glance(self, workload: Workload, pinned: int | None) -> None:
        self._occupancy.glance(self._first(pinned), lambda: self.is_ours(workload))

    def observe(self, workload: Workload, pinned: int | None) -> Placement:
        self.calibrate(loaded=True)
        return self._occupancy.look(self._first(pinned), self.is_ours(workload))

    def _first(self, cores: int | None) -> Span:
        return self.span.first(cores) if cores else self.span

    def note_processes(self, workload: Workload) -> None:
        # On a whole device any holder is this one, so no names are needed.
        if not self.span.whole_devices:
            self.pids |= workload.pids()

    def is_ours(self, workload: Workload | None = None) -> IsOurs:
        """A test of pids. Given the workload, it knows those that run now too."""
        if workload:
            self.pids |= workload.pids()
        if self.pids and self._driver.pids_are_ours:
            return self.pids.__contains__
        return None

    def describe_holder(self) -> str | None:
        taken = self._driver.find_outsiders(self.span.slots, 0)
        if not taken.slots:
            return None
        return f"{self.span.inventory.name(taken.slots)} held now by {taken.holder}"

    def describe_fault(self) -> str | None:
        return self.monitor.fault()

    def list_devices(self, fresh: bool) -> str | None:
        return self._driver.listing(fresh)

    def await_free(self, timeout: float, leftover: str | None) -> Release:
        def on_wait() -> None:
            self._progress(f"{self.holder}: waiting for {self.span} to be released")

        if leftover:
            timeout = 0
        release = self.monitor.await_release(self.is_ours(), timeout, on_wait)
        if leftover:
            release = release.held_by(SourceReading("stop", True, leftover))
        if release.verdict == "held":
            timeout = 0
        self._await_strays(timeout)
        if self.stuck_elsewhere:
            cores = self.span.inventory.name(self.stuck_elsewhere)
            detail = f"it also took {cores}, not leased, and still held"
            release = release.held_by(SourceReading("strays", True, detail))
        self.has_leftover = bool(leftover)
        self.release = release
        return release

    def _await_strays(self, timeout: float) -> None:
        for _ in backoff(timeout):
            self.stuck_elsewhere = self._occupancy.strays_still_held()
            if not self.stuck_elsewhere:
                return
            noun = self.devices.accelerator.core
            self._progress(f"{self.holder}: waiting for {noun}s outside its lease")
