"""One process's claims, and the upkeep that makes the ledger agree with them."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Sequence

from pytest_neuron.errors import LeaseError
from pytest_neuron.hardware.protocol import Driver
from pytest_neuron.leasing.kernel_locks import KernelLocks
from pytest_neuron.leasing.ledger import Ledger, grant
from pytest_neuron.leasing.placement import PLACEHOLDER, Claim
from pytest_neuron.leasing.presence import Presence
from pytest_neuron.leasing.state import Block, LedgerState, Owner, encode
from pytest_neuron.util.ranges import union


class Holdings:
    """The claims of one owner, as its own process knows them.

    The process is right about its own claims, so every change to the ledger first writes them
    there. That makes up for a write that failed, and for files that were damaged or deleted.
    """

    def __init__(self, ledger: Ledger, driver: Driver, owner: Owner) -> None:
        self._ledger = ledger
        self._driver = driver
        self._owner = owner
        self._claims: dict[str, Claim] = {}
        self._unwritten_blocks: list[Block] = []
        # Leased slots that the ledger has lost. This process holds them until their owner is back.
        self._unrecorded = 0
        self._warned: set[str] = set()
        self._lock = threading.RLock()
        try:
            self._presence = Presence(ledger.dir, owner.id)
        except OSError as error:
            raise ledger.dir.explain(error) from None
        self._kernel_locks = KernelLocks(ledger.dir.path)
        self._presence.keep_checking(self._mend_ledger)

    @property
    def fifo(self) -> int:
        """The descriptor that shows this owner alive, and becomes readable at a grant."""
        return self._presence.fifo

    @property
    def covers_for_others(self) -> bool:
        """Whether the ledger has lost the leases of some other live owner."""
        return bool(self._unrecorded)

    def get(self, claim_id: str) -> Claim:
        """A claim, as the last change to the ledger left it."""
        return self._claims[claim_id]

    def add(self, claim: Claim) -> None:
        """Take on a claim. The next change puts it in the ledger."""
        with self._lock:
            self._claims[claim.id] = claim

    def replace(self, claim_id: str, parts: Iterable[Claim]) -> None:
        """Exchange a claim for its parts, in one change."""
        with self._lock:
            for part in parts:
                self.add(part)
            self.remove(claim_id)

    def remove(self, claim_id: str, blocks: Sequence[Block] = ()) -> None:
        """Drop a claim and add `blocks`, in one change."""
        with self._lock:
            if not self._presence.is_whole():
                # Put it back first, to learn whether it was given to another run meanwhile.
                with contextlib.suppress(LeaseError):
                    self.sync()
            self._claims.pop(claim_id, None)
            self._unwritten_blocks.extend(blocks)
            self.sync()

    def forget(self, claim_id: str, state: LedgerState) -> None:
        """Drop a claim within the change that gave `state`."""
        del self._claims[claim_id]
        del state.claims[claim_id]

    def keep_only(self, claim_ids: Collection[str]) -> None:
        with self._lock:
            self._claims = {key: claim for key, claim in self._claims.items() if key in claim_ids}
            self.sync()

    def close(self) -> bool:
        """Leave the ledger, unless a lease is still out. Says whether it left."""
        with self._lock:
            try:
                if self._claims:
                    return False
                with self.change() as state:
                    state.claims.pop(self._placeholder_id, None)
                    del state.owners[self._owner.id]
                self._ledger.forget(self._owner.id)
            except LeaseError:
                return False
            finally:
                self.step_aside()
        return True

    def step_aside(self) -> None:
        """Stop the upkeep, which would put back the leases that the watchdog gives up."""
        with self._lock:
            if not self._presence.closed:
                self._kernel_locks.close()
                self._presence.close()

    def sync(self) -> LedgerState:
        """Make the ledger agree with this process, and return what it then holds."""
        with self.change() as state:
            return state

    @contextlib.contextmanager
    def change(self) -> Iterator[LedgerState]:
        """A change to the ledger that first makes it agree with this process."""
        with self._lock:
            if self._presence.closed:
                raise LeaseError("this process has left the ledger, since its run is ending")
            self._restore_own_files()
            with self._ledger.change() as state:
                self._bring_up_to_date(state)
                yield state
                # A grant and its record are written under one lock, or a rebuild could miss it.
                grant(state)
                self._record_grants(state)
                notice = self._presence.take_notice()
            self._unwritten_blocks.clear()
            if notice:
                self._warn_once(notice)

    @property
    def _leased(self) -> int:
        return union(claim.slots for claim in self._claims.values())

    @property
    def _placeholder_id(self) -> str:
        return f"{self._owner.id}{PLACEHOLDER}"

    def _mend_ledger(self) -> None:
        """Put deleted leases back, and stop holding those of an owner that has done so."""
        with self._lock:
            # A simulated host may be deleted along with its ledger.
            if self._presence.closed or not self._driver.inventory.root.exists():
                return
            if self._unrecorded or (self._claims and not self._presence.is_whole()):
                self.sync()

    def _restore_own_files(self) -> None:
        if self._presence.is_whole():
            return
        try:
            self._presence.restore()
        except OSError as error:
            raise self._ledger.dir.explain(error) from None
        if self._leased:
            self._warn_once(
                f"files in the state directory {self._ledger.dir.path} were deleted during the "
                "run, so its leases were written again. Keep clean-up jobs away from that folder."
            )

    def _bring_up_to_date(self, state: LedgerState) -> None:
        # Overlaps are looked for twice: before, for a lease that is being given back, and after,
        # for one that is put back.
        self._report_overlaps(state)
        self._write_own_claims(state)
        self._report_overlaps(state)
        self._cover_unrecorded(state)
        state.trusted_marks = self._driver.share_trust(state.trusted_marks)
        state.blocks.extend(self._unwritten_blocks)

    def _write_own_claims(self, state: LedgerState) -> None:
        # While its FIFO was missing, this owner may have been taken for dead.
        state.blocks = [block for block in state.blocks if block.tag != self._owner.id]
        state.owners[self._owner.id] = self._owner
        for claim in state.claims_of(self._owner.id):
            if claim.id not in self._claims:
                del state.claims[claim.id]
        for claim in self._claims.values():
            if claim.id in state.claims:
                continue
            if not claim.ticket:
                claim.ticket = state.next_ticket()
            state.claims[claim.id] = claim

    def _report_overlaps(self, state: LedgerState) -> None:
        """Warn, here and in the other run, of cores that the ledger shows leased to both."""
        leases = [claim for claim in state.claims.values() if not claim.is_placeholder]
        ours = [claim for claim in leases if claim.owner == self._owner.id]
        others = [claim for claim in leases if claim.owner != self._owner.id]
        for own, other in itertools.product(ours, others):
            shared = own.slots & other.slots
            if not shared:
                continue
            holders = sorted([state.holder_of(own), state.holder_of(other)])
            text = (
                f"two runs held {self._driver.inventory.name(shared)} at once, because files in "
                f"{self._ledger.dir.path} were deleted: {' and '.join(holders)}. "
                "Run those tests again."
            )
            if text not in self._warned:
                self._warn_once(text)
                self._presence.leave_notice(other.owner, text)

    def _cover_unrecorded(self, state: LedgerState) -> None:
        """Take the cores of live leases that the ledger has lost, so that nobody is given them."""
        inventory = self._driver.inventory
        self._unrecorded = self._kernel_locks.held_by_others(inventory.slots & ~state.leased)
        if not self._unrecorded:
            return
        state.claims[self._placeholder_id] = Claim(
            id=self._placeholder_id,
            owner=self._owner.id,
            ticket=0,
            wants=(),
            label="a run whose records were deleted",
            since=time.time(),
            per_device=inventory.physical_per_device,
            granted=(self._unrecorded,),
        )

    def _record_grants(self, state: LedgerState) -> None:
        """Note what was granted: in this process, in the kernel, and in the owner's own file."""
        self._claims = {key: state.claims[key] for key in self._claims}
        self._kernel_locks.hold(self._leased)
        granted = {key: claim for key, claim in self._claims.items() if claim.granted}
        self._presence.record(encode(LedgerState({self._owner.id: self._owner}, granted)))

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._driver.warn(text)
