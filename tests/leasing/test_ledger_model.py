"""Placement and the ledger, through their real files, against a model of who holds what."""

import os
import shutil
import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from pytest_neuron.hardware.inventory import Want
from pytest_neuron.leasing.deadlock import break_deadlock
from pytest_neuron.leasing.ledger import Ledger
from pytest_neuron.leasing.placement import Claim
from pytest_neuron.leasing.state import Block, Owner

SLOTS = 16
SIZES = st.sampled_from([1, 1, 2, 2, 8, 16])


def cores(mask):
    return {slot for slot in range(SLOTS) if mask >> slot & 1}


def fits(sizes, taken):
    """By brute force."""
    if not sizes:
        return True
    places = (set(range(start, start + sizes[0])) for start in range(0, SLOTS, sizes[0]))
    return any(not place & taken and fits(sizes[1:], taken | place) for place in places)


def could_be_served(claim, claims):
    """Whether some order of serving the waiting owners, each to its end, gets to this claim."""
    waiting = [other for other in claims if not other.granted]
    owners = {other.owner for other in waiting}
    held = [other for other in claims if other.granted and other.owner in owners]
    taken = {core for lease in held for core in cores(lease.slots)}
    for other in waiting:
        if fits([want.size for want in other.wants], taken):
            rest = [one for one in claims if one.owner != other.owner]
            return other is claim or could_be_served(claim, rest)
    return False


def wants_of(sizes):
    return tuple(Want(n, sum(1 << at for at in range(0, SLOTS, n))) for n in sizes)


class Host(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.ledger = Ledger(Path(tempfile.mkdtemp()))
        self.fifos = {}
        self.held = {}
        self.count = 0

    def claims(self):
        return sorted(self.ledger.peek().claims.values(), key=lambda claim: claim.ticket)

    @rule(sizes=st.lists(SIZES, min_size=1, max_size=2).filter(lambda sizes: sum(sizes) <= SLOTS))
    def ask(self, sizes):
        self.count += 1
        name = f"owner{self.count}"
        self.fifos[name] = self.ledger.dir.open_fifo(name)
        with self.ledger.change() as state:
            state.owners[name] = Owner(name, name, 1, "someone", 1)
            state.claims[name] = Claim(name, name, state.next_ticket(), wants_of(sizes), "", 0, 2)

    def busy_holders(self):
        """The leases of owners that are not waiting, and so can act."""
        claims = self.claims()
        waiting = {claim.owner for claim in claims if not claim.granted}
        return [claim for claim in claims if claim.owner not in waiting]

    @precondition(lambda self: self.busy_holders())
    @rule(data=st.data(), size=SIZES)
    def ask_while_holding(self, data, size):
        owner = data.draw(st.sampled_from(sorted(claim.owner for claim in self.busy_holders())))
        self.count += 1
        name = f"{owner}.{self.count}"
        with self.ledger.change() as state:
            state.claims[name] = Claim(name, owner, state.next_ticket(), wants_of([size]), "", 0, 2)

    @rule()
    def waiters_look_for_deadlocks(self):
        for waiting in [claim for claim in self.claims() if not claim.granted]:
            with self.ledger.change() as state:
                claim = state.claims[waiting.id]
                if not claim.granted and break_deadlock(claim, state.claims.values(), 0):
                    assert not could_be_served(claim, list(state.claims.values()))
                    del state.claims[claim.id]

    @precondition(lambda self: self.busy_holders())
    @rule(data=st.data(), leak=st.booleans())
    def release(self, data, leak):
        name = data.draw(st.sampled_from([claim.id for claim in self.busy_holders()]))
        with self.ledger.change() as state:
            slots = state.claims.pop(name).slots
            state.blocks += [Block(slots, "leaked", "", self.count)] * leak
        del self.held[name]

    @precondition(lambda self: self.fifos)
    @rule(data=st.data())
    def die(self, data):
        name = data.draw(st.sampled_from(sorted(self.fifos)))
        os.close(self.fifos.pop(name))
        with self.ledger.change() as state:
            for lease in [lease for lease in self.held if lease.partition(".")[0] == name]:
                assert self.held.pop(lease) <= cores(state.blocked)

    @rule()
    def blocked_cores_are_seen_free(self):
        with self.ledger.change() as state:
            state.blocks.clear()

    @invariant()
    def no_core_has_two_holders_and_no_lease_moves(self):
        taken = cores(self.ledger.peek().blocked)
        for claim in self.claims():
            if claim.granted:
                held = cores(claim.slots)
                assert len(held) == sum(want.size for want in claim.wants)
                assert not held & taken
                assert self.held.setdefault(claim.id, held) == held
                taken |= held

    @invariant()
    def whatever_fits_around_older_requests_is_granted(self):
        state = self.ledger.peek()
        taken = cores(state.blocked | state.leased)
        for claim in self.claims():
            if not claim.granted:
                assert not fits([want.size for want in claim.wants], taken)
                taken |= cores(claim.reserved)

    def teardown(self):
        """No deadlock: as owners that don't wait finish, every request is served or refused."""
        for _ in range(2 * self.count + 1):
            self.blocked_cores_are_seen_free()
            self.waiters_look_for_deadlocks()
            finished = self.busy_holders()
            with self.ledger.change() as state:
                for lease in finished:
                    del state.claims[lease.id]
            if not state.claims:
                break
        left = self.claims()
        for fifo in self.fifos.values():
            os.close(fifo)
        shutil.rmtree(self.ledger.dir.path)
        assert not left


TestHost = Host.TestCase
TestHost.settings = settings(max_examples=40, stateful_step_count=30)
