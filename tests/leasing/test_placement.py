import functools

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from pytest_neuron.hardware.inventory import Want
from pytest_neuron.leasing.packing import free_starts
from pytest_neuron.leasing.placement import Claim, fit, settle
from pytest_neuron.util.ranges import bits, run_of, union


def aligned(size, slots=16):
    return Want(size, sum(1 << start for start in range(0, slots, size)))


def claim(ticket, *sizes, granted=()):
    wants = tuple(map(aligned, sizes))
    return Claim(str(ticket), f"owner {ticket}", ticket, wants, "", 0, 2, granted)


def test_a_partly_used_device_is_filled_first():
    assert fit([aligned(1)], taken=1 << 6, per_device=2) == (1 << 7,)


def test_a_pair_goes_where_it_spoils_no_free_eight():
    assert fit([aligned(2)], taken=0b11 << 8, per_device=2) == (0b11 << 10,)


def test_two_blocks_are_found_even_if_the_first_choice_blocks_the_second():
    assert fit([aligned(2), Want(2, 1)], taken=0, per_device=2) == (0b1100, 0b0011)


def test_a_grant_is_all_or_nothing():
    claims = [claim(1, 8, granted=(0xFF,)), claim(2, 8, 2)]
    assert settle(claims, blocked=0) == []


def test_narrow_requests_fill_in_around_a_wide_one_but_not_ahead_of_it():
    running = [claim(1, 1, granted=(1,)), claim(2, 2, granted=(0b11 << 8,))]
    wide, narrow = claim(3, 8), [claim(4 + n, 2) for n in range(5)]
    assert settle([*running, wide, *narrow], blocked=0) == narrow[:3]
    assert wide.reserved == 0xFF
    assert settle([running[1], wide, *narrow], blocked=0) == [wide]


def test_a_request_that_blocked_cores_rule_out_holds_up_nobody():
    whole, small = claim(1, 16), claim(2, 2)
    assert settle([whole, small], blocked=1) == [small]


def fits_by_brute_force(wants, taken):
    @functools.cache
    def fits_from(index, used):
        if index == len(wants):
            return True
        places = (run_of(start, wants[index].size) for start in bits(wants[index].starts))
        return any(fits_from(index + 1, used | place) for place in places if not place & used)

    return fits_from(0, taken)


def assert_sound(wants, taken, places):
    for want, place in zip(wants, places, strict=True):
        assert place in [run_of(start, want.size) for start in bits(want.starts)]
        assert not place & taken
        taken |= place


def anywhere(size, slots=128):
    return Want(size, run_of(0, slots - size + 1))


@st.composite
def tight_groups(draw, slots, most_members, most_sorts):
    """Wants and taken slots, made from a layout that leaves little or nothing to spare."""
    chance = draw(st.randoms(use_true_random=True))
    sorts = []
    for _ in range(chance.randint(1, most_sorts)):
        size = chance.randint(1, min(slots // 4, 9))
        starts = anywhere(size, slots).starts
        starts &= chance.choice([starts, aligned(size, slots).starts, chance.getrandbits(slots)])
        sorts.append(Want(size, starts))
    wants = []
    taken = 0
    start = 0
    while start < slots:
        want = chance.choice(sorts)
        if len(wants) < most_members and want.starts >> start & 1 and chance.random() < 0.8:
            wants.append(want)
            start += want.size
        else:
            taken |= (chance.random() < 0.8) << start
            start += 1
    assume(wants)
    chance.shuffle(wants)
    return wants, taken


quick = settings(max_examples=150)


@quick
@given(tight_groups(16, 8, 8), st.integers(0, 15), st.integers(0, 15))
def test_up_to_eight_wants_fit_exactly_when_brute_force_says_so(group, freed, lost):
    wants, taken = group
    taken = taken & ~(1 << freed) | 1 << lost
    places = fit(wants, taken, per_device=2)
    assert (places is not None) == fits_by_brute_force(wants, taken)
    if places:
        assert_sound(wants, taken, places)


@quick
@given(tight_groups(128, 64, 2) | tight_groups(128, 8, 8))
def test_two_sorts_or_eight_wants_are_never_refused_if_they_fit(group):
    wants, taken = group
    assert_sound(wants, taken, fit(wants, taken, per_device=8))


@quick
@given(tight_groups(128, 64, 12), st.integers(0, 2**128 - 1))
def test_a_group_that_fits_its_part_of_the_host_is_served_once_its_place_drains(group, busy):
    wants, outside = group
    wants = [Want(want.size, free_starts(want, outside)) for want in wants]
    assume(fit(wants, 0, per_device=8))
    assert_sound(wants, outside, fit(wants, outside & busy, per_device=8))

    holder = claim(1, 1, granted=(busy,))
    waiter = Claim("2", "another", 2, tuple(wants), "", 0, 8)
    if not settle([holder, waiter], blocked=0):
        # Younger claims take everything that is not reserved, for ever.
        assert waiter.reserved
        holder.granted = (run_of(0, 128) & ~waiter.reserved & busy,)
        holder.wants = ()
        assert waiter in settle([holder, waiter], blocked=0)
    assert_sound(wants, holder.slots, waiter.granted)


def test_replicas_that_do_not_fit_are_not_tried_in_every_order():
    # Each gap of 5 holds two pairs. Trying every order would not end in a lifetime.
    taken = union(1 << slot for slot in range(5, 128, 6))
    assert len(fit([anywhere(2)] * 43, taken, per_device=8)) == 43
    assert fit([anywhere(2)] * 44, taken, per_device=8) is None


def test_mixed_sizes_are_placed_where_widest_first_fails():
    wants = [anywhere(3), anywhere(2), anywhere(2), Want(1, 1 << 9)]
    taken = run_of(0, 128) & ~0b10_1110_1111
    places = fit(wants, taken, per_device=8)
    assert_sound(wants, taken, places)
    assert places[0] == 0b1110_0000


def test_a_group_fills_used_devices_and_spares_the_free_eight():
    assert union(fit([aligned(1), aligned(2), aligned(2)], 1 << 8, per_device=2)) == 0b11_1110 << 8


def test_a_waiting_group_reserves_the_places_with_the_least_to_wait_for():
    running = claim(1, 8, granted=(0b0001_0001_0001_1111,))
    group = claim(2, 4, 4, 4)
    assert settle([running, group], blocked=0) == []
    assert group.reserved == 0xFFF0
