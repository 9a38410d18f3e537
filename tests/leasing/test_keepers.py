"""Which idle keepers give up their cores."""

from hypothesis import given
from hypothesis import strategies as st

from pytest_neuron.hardware.inventory import Want
from pytest_neuron.leasing.keepers import who_must_yield
from pytest_neuron.leasing.ledger import grant
from pytest_neuron.leasing.placement import Claim, fit
from pytest_neuron.leasing.state import LedgerState
from pytest_neuron.util.ranges import union

SLOTS = 16
SIZES = st.sampled_from([1, 2, 4, 8])


def want(size):
    return Want(size, union(1 << start for start in range(0, SLOTS, size)))


def ask(state, owner, size):
    state.claims[owner] = Claim(owner, owner, state.next_ticket(), (want(size),), "", 0, 2)
    grant(state)
    return state.claims[owner]


@given(st.lists(st.tuples(SIZES, st.booleans()), max_size=16), SIZES)
def test_a_waiter_gets_idle_cores_and_no_keeper_goes_in_vain(holders, size):
    state = LedgerState()
    idle = set()
    for number, (held, is_idle) in enumerate(holders):
        owner = f"holder{number}"
        if not ask(state, owner, held).granted:
            del state.claims[owner]
        elif is_idle:
            idle.add(owner)
    assert not who_must_yield(state, idle)

    waiter = ask(state, "waiter", size)
    firm = union(claim.slots for claim in state.claims.values() if claim.owner not in idle)
    could_run = waiter.granted or fit(waiter.wants, firm, 2)
    given_up = []
    while leaving := who_must_yield(state, idle):
        given_up.append(state.claims.pop(min(leaving)).slots)
        grant(state)
    assert bool(waiter.granted) == bool(could_run)
    assert all(slots & (waiter.slots or waiter.reserved) for slots in given_up)
