"""Hands out this host's cores, through the ledger that all runs on it share."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence

from pytest_neuron.core.events import Reporter
from pytest_neuron.core.runtime import Sweep
from pytest_neuron.core.values import Need, name_needs
from pytest_neuron.errors import InputError, LeaseError, Unsuitable, hide_expected
from pytest_neuron.hardware.inventory import Span
from pytest_neuron.leasing.allocation import Leaseholder, LocalAllocation
from pytest_neuron.leasing.client import FOR_LIFE, LedgerClient, WaitLimits
from pytest_neuron.leasing.host import LocalHost
from pytest_neuron.leasing.ledger import Ledger
from pytest_neuron.leasing.placement import fit
from pytest_neuron.leasing.recovery import Recovery
from pytest_neuron.leasing.server_notes import ServerNotes
from pytest_neuron.leasing.state import LedgerState
from pytest_neuron.settings import Settings
from pytest_neuron.util.ranges import union
from pytest_neuron.util.tags import is_under

__tracebackhide__ = hide_expected

# Enough for a dead run's servers to be asked to stop, and then killed.
_LEAST_ORPHAN_WAIT = 15.0


class LocalLeases:
    """One process's leases on the host that it runs on."""

    def __init__(
        self, host: LocalHost, settings: Settings, run: str, reporter: Reporter, sweep: Sweep
    ) -> None:
        assert host.inventory
        self._host = host
        self._inventory = host.inventory
        self._settings = settings
        self._reporter = reporter
        ignored = settings.ignore_evidence
        self.driver = host.hardware.open_driver(host.inventory, ignored, reporter.warn)
        self.ledger = Ledger(host.paths.state_dir)
        self._recovery = Recovery(self.driver, sweep)
        self.client = LedgerClient(
            self.ledger, self.driver, run, host.allowed, host.parent, self._recover
        )
        reporter.watchers.append(ServerNotes(self.ledger.dir, self.client.owner.id).note)
        self._holder = Leaseholder(host, self.client, reporter, sweep, settings.release_timeout)
        self._made: list[LocalAllocation] = []
        # With --neuron-worker-cores, the lease that this process keeps until it exits.
        self.for_life: LocalAllocation | None = None

    def allocate(
        self,
        needs: Sequence[Need],
        label: str,
        wait: bool = True,
        on_queued: Callable[[], None] = lambda: None,
    ) -> list[LocalAllocation]:
        self._made = [allocation for allocation in self._made if not allocation.is_closed]
        if self.for_life:
            made = self._borrow(self.for_life, needs, wait)
        else:
            made = self._lease(needs, label, wait, on_queued)
        self._made += made
        return made

    def lease_for_life(self, cores: int) -> LocalAllocation:
        """Every later allocation is a part of this one."""
        (self.for_life,) = self._lease([Need(cores=cores)], FOR_LIFE, True, lambda: None)
        return self.for_life

    def _lease(
        self, needs: Sequence[Need], label: str, wait: bool, on_queued: Callable[[], None]
    ) -> list[LocalAllocation]:
        def on_wait(obstacle: str) -> None:
            self._reporter.progress(f"waiting for {self._name(needs)}: {obstacle}")

        asked_at = time.time()
        limits = None
        if wait:
            for_orphans = max(self._settings.release_timeout, _LEAST_ORPHAN_WAIT)
            limits = WaitLimits(self._settings.lease_timeout, for_orphans)
        claim = self.client.acquire(self._host.wants(needs), label, limits, on_wait, on_queued)
        if claim is None:
            return []
        made = []
        try:
            for part, need in zip(self.client.split(claim), needs, strict=True):
                span = self._span(part.slots, need)
                made.append(LocalAllocation(self._holder, part.id, span, label, asked_at))
        except BaseException:
            self.client.keep_only({allocation.id for allocation in self._made})
            raise
        return made

    def _borrow(
        self, lease: LocalAllocation, needs: Sequence[Need], wait: bool
    ) -> list[LocalAllocation]:
        spans = self._spans_within(lease.span, needs)
        if spans is None and wait:
            raise InputError(
                f"this test needs {self._name(needs)}, but with --neuron-worker-cores="
                f"{len(lease.span.cores)} this process has only {lease.span}. Raise that, or run "
                "this test without it."
            )
        return [
            LocalAllocation(self._holder, lease.id, span, lease.label, time.time(), within=lease)
            for span in spans or ()
        ]

    def _spans_within(self, whole: Span, needs: Sequence[Need]) -> list[Span] | None:
        if any(need.lnc not in (None, whole.lnc) for need in needs):
            return None
        taken = union(allocation.span.slots for allocation in self._made)
        # The runtime in this process starts once, so every test must offer it the same cores.
        gets_all = len(needs) == 1 and not needs[0].server and not taken
        if gets_all and needs[0] == Need():
            return [whole]
        try:
            wants = self._host.wants(needs, whole.slots)
        except Unsuitable:
            return None
        places = fit(wants, taken, self._inventory.physical_per_device)
        if places is None:
            return None
        if gets_all:
            return [whole]
        return [self._span(slots, need) for slots, need in zip(places, needs, strict=True)]

    def _name(self, needs: Sequence[Need]) -> str:
        return name_needs(needs, self._inventory.accelerator)

    def _span(self, slots: int, need: Need) -> Span:
        return Span(self._inventory, slots, need.lnc or self._inventory.lnc)

    def _recover(self, state: LedgerState) -> None:
        self._recovery.recover(self.ledger, state)

    def declare_runtime(self, address: str) -> None:
        self.client.declare_runtime(address)

    def is_live(self, tag: str) -> bool:
        with contextlib.suppress(LeaseError):
            state = self.ledger.peek()
            holders = [*state.claims, *(block.tag for block in state.blocks)]
            return any(is_under(tag, holder) for holder in holders)
        return True
