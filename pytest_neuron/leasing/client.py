"""One process's side of the ledger: ask for cores, wait for them, give them back."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import os
import pwd
import time
from collections.abc import Callable, Collection, Sequence

from pytest_neuron.errors import LeaseError
from pytest_neuron.hardware.inventory import Want
from pytest_neuron.hardware.protocol import Driver, Taken
from pytest_neuron.leasing import keepers
from pytest_neuron.leasing.deadlock import Deadlock, break_deadlock
from pytest_neuron.leasing.holdings import Holdings
from pytest_neuron.leasing.ledger import Ledger
from pytest_neuron.leasing.placement import Claim, fit
from pytest_neuron.leasing.state import Block, LedgerState, Owner
from pytest_neuron.util.files import printable
from pytest_neuron.util.procs import pid_namespace
from pytest_neuron.util.ranges import bits, count, run_of, union
from pytest_neuron.util.waiting import wait_readable

logger = logging.getLogger(__name__)

# A grant wakes its owner at once. Only deaths and blocked cores need looking for.
_LOOK_EVERY = 1.0
_MOST_OBSTACLES_NAMED = 3
# The label of a lease that its process keeps until it exits.
FOR_LIFE = "--neuron-worker-cores"


@dataclasses.dataclass(frozen=True)
class WaitLimits:
    """How many seconds a request may wait, by what is in its way."""

    # For another run's leases, and for outside processes.
    lease: float
    # For a dead run's servers to be cleaned up.
    orphan: float


@dataclasses.dataclass
class _Wait:
    """How far one request has got with waiting."""

    # The time that counts towards the lease timeout.
    seconds: float = 0.0
    counted_until: float = dataclasses.field(default_factory=time.monotonic)
    # When blocked cores may be looked at again.
    next_recovery: float = 0.0
    # What was last in the way.
    obstacles: str = ""


class LedgerClient:
    """Takes and returns this process's leases."""

    def __init__(
        self,
        ledger: Ledger,
        driver: Driver,
        run: str,
        allowed: int,
        parent: str,
        recover: Callable[[LedgerState], object],
    ) -> None:
        """`recover` looks at blocked cores again, and frees those that it can."""
        self.ledger = ledger
        self.driver = driver
        self.owner = _new_owner(run, parent)
        self._not_allowed = driver.inventory.slots & ~allowed
        self._recover = recover
        self._core = driver.inventory.accelerator.core
        self._claim_numbers = itertools.count(1)
        # When this process first saw each block, by the block's `since`.
        self._block_first_seen: dict[float, float] = {}
        self._holdings = Holdings(ledger, driver, self.owner)
        self.fifo = self._holdings.fifo

    def acquire(
        self,
        wants: Sequence[Want],
        label: str,
        limits: WaitLimits | None,
        on_wait: Callable[[str], None] = lambda obstacle: None,
        on_queued: Callable[[], None] = lambda: None,
    ) -> Claim | None:
        """Lease all of `wants` at once. Without `limits`, None unless they can be had now."""
        request = Claim(
            id=self._new_id(),
            owner=self.owner.id,
            ticket=0,
            wants=tuple(wants),
            label=label[:200],
            since=time.time(),
            per_device=self.driver.inventory.physical_per_device,
        )
        size = count(sum(want.size for want in wants), f"physical {self._core}")
        _trace(request.id, f"asked for {size}, for {request.label}")
        try:
            self._holdings.add(request)
            lease = self._await_grant(request.id, limits, on_wait, on_queued)
        except BaseException:
            with contextlib.suppress(LeaseError):
                self._withdraw(request.id)
            raise
        if lease is None:
            self._withdraw(request.id)
        return lease

    def split(self, claim: Claim) -> list[Claim]:
        """A lease for each part of a grant, so that each can be given back alone."""
        if len(claim.granted) == 1:
            return [claim]
        parts = [
            dataclasses.replace(claim, id=self._new_id(), wants=(want,), granted=(slots,))
            for want, slots in zip(claim.wants, claim.granted, strict=True)
        ]
        self._holdings.replace(claim.id, parts)
        for part in parts:
            _trace(part.id, f"took over {self._name(part.slots)} from lease {claim.id}")
        return parts

    def release(self, name: str, blocks: Sequence[Block] = ()) -> None:
        """Give a lease back, keeping the cores of `blocks` out of use.

        If this can't be written now, it raises, and the next change makes up for it.
        """
        self._holdings.remove(name, blocks)
        for block in blocks:
            self._trace_block(name, block)
        _trace(name, "given back")

    def keep_only(self, names: Collection[str]) -> None:
        """Give back every lease but these, without raising if the ledger can't be written."""
        with contextlib.suppress(LeaseError):
            self._holdings.keep_only(names)

    def declare_runtime(self, address: str) -> None:
        """Write down where something will be started, before it is."""
        if address in self.owner.runtimes:
            return
        self.owner.runtimes.append(address)
        try:
            self._holdings.sync()
        except BaseException:
            self.owner.runtimes.remove(address)
            raise

    def close(self) -> bool:
        """Leave the ledger, unless a lease is still out. Says whether it left."""
        return self._holdings.close()

    def step_aside(self) -> None:
        """Leave the leases to the watchdog, and never write to the ledger again."""
        self._holdings.step_aside()

    def _new_id(self) -> str:
        return f"{self.owner.id}.{next(self._claim_numbers)}"

    def _withdraw(self, claim_id: str) -> None:
        self._holdings.remove(claim_id)
        _trace(claim_id, "withdrawn")

    def _await_grant(
        self,
        claim_id: str,
        limits: WaitLimits | None,
        on_wait: Callable[[str], None],
        on_queued: Callable[[], None],
    ) -> Claim | None:
        wait = _Wait()
        while True:
            self._drain_wakeups()
            state = self._holdings.sync()
            on_queued()
            claim = self._holdings.get(claim_id)
            recovered = self._recover_if_due(state, wait)
            if claim.granted:
                if self._accept(claim, state):
                    return self._holdings.get(claim_id)
                wait.next_recovery = time.monotonic() + _LOOK_EVERY / 2
            elif recovered:
                continue
            elif limits is None:
                return None
            else:
                self._check_wait(claim, state, limits, wait)
                if self._escape_deadlock(claim, state, limits):
                    continue
                on_wait(wait.obstacles)
                time_left = max(limits.lease - wait.seconds, 0.05)
                wait_readable(self.fifo, min(_LOOK_EVERY, time_left))

    def _drain_wakeups(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.fifo, 4096)

    def _recover_if_due(self, state: LedgerState, wait: _Wait) -> bool:
        """Look at blocked cores again, for a third of the time at most. Says whether it did."""
        began = time.monotonic()
        if not state.blocks or began < wait.next_recovery:
            return False
        if self._holdings.covers_for_others:
            # An owner whose FIFO was deleted looks dead, and recovery would stop its servers.
            return False
        self._recover(state)
        ended = time.monotonic()
        wait.next_recovery = ended + max(_LOOK_EVERY / 2, 2 * (ended - began))
        return True

    def _accept(self, claim: Claim, state: LedgerState) -> bool:
        """Keep a grant unless an outsider is on it; then block those cores and queue again."""
        neighbours = (state.accounted_for | self._not_allowed) & ~claim.slots
        taken = self.driver.find_outsiders(claim.slots, neighbours)
        if not taken.slots:
            _trace(claim.id, f"granted {self._name(claim.slots)}")
            return True
        block = block_for(taken)
        with self._holdings.change() as current:
            current.blocks.append(block)
            current.claims[claim.id].granted = ()
        self._trace_block(claim.id, block)
        return False

    def _check_wait(
        self, claim: Claim, state: LedgerState, limits: WaitLimits, wait: _Wait
    ) -> None:
        """Bring `wait` up to date, and raise if the request should give up."""
        now = time.monotonic()
        behind_own_run = self._is_behind_own_run(claim, state)
        if not behind_own_run:
            wait.seconds += now - wait.counted_until
        wait.counted_until = now

        obstacles = self._describe_obstacles(claim, state)
        if obstacles != wait.obstacles:
            _trace(claim.id, f"waiting: {obstacles}")
            wait.obstacles = obstacles

        if fit(claim.wants, self._given_up(state, limits), claim.per_device) is None:
            raise LeaseError(
                f"the {self._core}s that this test needs are blocked: {obstacles}. "
                "End what holds them, and run `pytest-neuron reap`. As a last resort, "
                "reload the driver."
            )
        if wait.seconds >= limits.lease and not behind_own_run:
            raise LeaseError(
                f"no {self._core}s came free in {limits.lease:g} s: {obstacles}. "
                "Raise --neuron-lease-timeout, or see `pytest-neuron status`."
            )

    def _is_behind_own_run(self, claim: Claim, state: LedgerState) -> bool:
        """Whether the claim would fit once this run's other workers had finished their tests."""
        taken = state.blocked
        for other in state.claims.values():
            if self._ends_with_a_test_of_this_run(other, state):
                continue
            taken |= other.slots
            if other.ticket < claim.ticket:
                taken |= other.reserved
        return fit(claim.wants, taken, claim.per_device) is not None

    def _ends_with_a_test_of_this_run(self, claim: Claim, state: LedgerState) -> bool:
        # This process gives nothing back while it waits.
        if claim.owner == self.owner.id or claim.label == FOR_LIFE:
            return False
        return state.owners[claim.owner].run == self.owner.run

    def _escape_deadlock(self, claim: Claim, state: LedgerState, limits: WaitLimits) -> bool:
        """Raise if this request must give up. Says whether it moved ahead in the queue."""
        parties = keepers.parties(self.ledger.dir, state)
        if not (parties or any(lease.granted for lease in state.claims_of(self.owner.id))):
            return False
        ticket = claim.ticket
        with self._holdings.change() as state:
            claim = state.claims[claim.id]
            lost = self._given_up(state, limits)
            deadlock = break_deadlock(claim, state.claims.values(), lost, parties)
            if deadlock:
                # At once, or the others would find the same deadlock, and pick another victim.
                self._holdings.forget(claim.id, state)
                message = self._describe_deadlock(claim, deadlock, state)
        if deadlock:
            raise LeaseError(message)
        if claim.ticket != ticket:
            _trace(claim.id, "moved ahead of requests that wait for this process's cores")
        return claim.ticket != ticket

    def _describe_deadlock(self, claim: Claim, deadlock: Deadlock, state: LedgerState) -> str:
        holders = []
        for lease in deadlock.leases:
            holder = lease.label if lease.owner == self.owner.id else state.holder_of(lease)
            holders.append(f"{holder} holds {self._name(lease.slots)}")
        cores = sum(want.size for want in claim.wants) // self.driver.inventory.lnc
        why = "none of them can end while this process waits"
        if deadlock.is_mutual:
            why = "each of those processes waits for more"
        return printable(
            f"{claim.label} would wait for ever for {count(cores, self._core)}: "
            f"{'; '.join(holders)}; and {why}. Give a fixture a narrower scope, stop its server "
            f"first, or run with more {self._core}s or fewer workers."
        )

    def _given_up(self, state: LedgerState, limits: WaitLimits) -> int:
        """The blocked slots that this process no longer waits for.

        A block gets one wait from this process, not one from each of its tests.
        """
        by_kind = {"foreign": limits.lease, "orphaned": limits.orphan}
        now = time.monotonic()
        given_up = 0
        for block in state.blocks:
            first_seen = self._block_first_seen.setdefault(block.since, now)
            held_by_us = self.driver.pids_are_ours and os.getpid() in block.pids
            if held_by_us or now - first_seen >= by_kind.get(block.kind, 0):
                given_up |= block.slots
        return given_up

    def _describe_obstacles(self, claim: Claim, state: LedgerState) -> str:
        """Name the blocks, leases and older requests that are in a claim's way."""
        possible = union(_possible_slots(want) for want in claim.wants)
        found = []
        for block in state.blocks:
            if block.slots & possible:
                found.append(f"{self._name(block.slots)} {block}")

        wanted = claim.reserved or possible
        for other in state.claims.values():
            holder = state.holder_of(other)
            if other.slots & wanted:
                found.append(f"{self._name(other.slots)} leased to {holder}")
            elif other.reserved & wanted and other.ticket < claim.ticket:
                found.append(f"{self._name(other.reserved)} promised to {holder}")

        named = found[:_MOST_OBSTACLES_NAMED]
        if len(found) > len(named):
            named.append(f"and {len(found) - len(named)} more")
        return "; ".join(named)

    def _name(self, slots: int) -> str:
        return self.driver.inventory.name(slots)

    def _trace_block(self, claim_id: str, block: Block) -> None:
        _trace(claim_id, f"blocked {self._name(block.slots)}: {block}")


def _trace(claim_id: str, text: str) -> None:
    # Labels come from the ledger, where any user can write.
    logger.debug("lease %s: %s", claim_id, printable(text))


def _possible_slots(want: Want) -> int:
    """Every slot that some place for `want` would use."""
    return union(run_of(start, want.size) for start in bits(want.starts))


def block_for(taken: Taken) -> Block:
    if taken.failed:
        reason = f"out of order after {taken.holder} (see `pytest-neuron doctor`)"
        return Block(taken.slots, "failed", reason, time.time())
    reason = f"held outside any lease by {taken.holder}"
    return Block(taken.slots, "foreign", reason, time.time(), list(taken.pids))


def _new_owner(run: str, parent: str) -> Owner:
    """This process as an owner. In a nested run, its id begins with that of the `parent` lease."""
    owner_id = os.urandom(6).hex()
    if parent:
        owner_id = f"{parent}.{owner_id}"
    return Owner(owner_id, run, os.getpid(), _user(), os.getuid(), pid_namespace())


def _user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid {os.getuid()}"
