"""The searches, against made-up faults."""

import math

from hypothesis import given
from hypothesis import strategies as st

from pytest_neuron.bisection.search import MOST_TRIALS, Verdict, find_boundary, find_culprits

GOOD, BAD, SKIP = Verdict.GOOD, Verdict.BAD, Verdict.SKIP


class Trials(dict):
    """Records each verdict, and refuses to give one twice."""

    def __init__(self, rule):
        self.rule = rule

    def __call__(self, tried):
        assert tried not in self
        self[tried] = self.rule(tried)
        return self[tried]


def fault(culprits, needs=()):
    """A mix can't run if it has the first of a pair in `needs`, and lacks the second."""

    def rule(members):
        if any(one in members and other not in members for one, other in needs):
            return SKIP
        return BAD if members >= set(culprits) else GOOD

    return Trials(rule)


def halvings(size):
    return math.ceil(math.log2(size))


@st.composite
def places(draw, number, most=1000):
    """A size, and some different places in it."""
    size = draw(st.integers(number, most))
    place = st.integers(0, size - 1)
    return size, draw(st.lists(place, min_size=number, max_size=number, unique=True))


@given(places(1))
def test_the_first_bad_image_takes_a_logarithmic_number_of_trials(drawn):
    size, (last_good,) = drawn
    trials = Trials(lambda place: BAD if place > last_good else GOOD)
    assert find_boundary(size + 1, trials) == (last_good, last_good + 1)
    assert len(trials) <= halvings(size)


@given(places(1, most=30), st.sets(st.integers(1, 29)))
def test_only_skipped_images_lie_inside_the_boundary(drawn, broken):
    size, (last_good,) = drawn
    trials = Trials(lambda at: SKIP if at in broken else BAD if at > last_good else GOOD)
    low, high = find_boundary(size + 1, trials)
    known = {**trials, 0: GOOD, size: BAD}
    assert [known[at] for at in range(low, high + 1)] == [GOOD, *[SKIP] * (high - low - 1), BAD]


@given(places(1))
def test_one_culprit_takes_a_logarithmic_number_of_trials(drawn):
    size, culprits = drawn
    trials = fault(culprits)
    assert find_culprits(size, trials) == (set(culprits), True, False)
    assert len(trials) <= halvings(size) + 1


@given(st.integers(2, 4).flatmap(places))
def test_changes_that_fail_only_together_are_all_named(drawn):
    size, culprits = drawn
    trials = fault(culprits)
    assert find_culprits(size, trials) == (set(culprits), True, False)
    assert len(trials) <= len(culprits) * (halvings(size) + 2)


@given(places(2))
def test_of_two_culprits_that_each_suffice_one_is_named(drawn):
    size, culprits = drawn
    found = find_culprits(size, Trials(lambda members: BAD if members & set(culprits) else GOOD))
    assert found == ({min(culprits)}, True, False)


@given(places(2, most=300))
def test_a_culprit_that_cannot_run_alone_is_named_with_what_it_needs(drawn):
    size, (culprit, needed) = drawn
    found = find_culprits(size, fault([culprit], needs=[(culprit, needed)]))
    assert found == ({culprit, needed}, False, False)


@given(places(3, most=100))
def test_innocent_packages_that_go_together_are_not_named(drawn):
    size, (culprit, one, other) = drawn
    found = find_culprits(size, fault([culprit], needs=[(one, other), (other, one)]))
    assert found == ({culprit}, True, False)


@given(places(4, most=40))
def test_of_two_pairs_that_go_together_only_the_guilty_one_is_named(drawn):
    size, (a, b, c, d) = drawn
    found = find_culprits(size, fault([a], needs=[(a, b), (b, a), (c, d), (d, c)]))
    assert found == ({a, b}, False, False)


@given(st.integers(1, 200), st.lists(st.sampled_from(Verdict), min_size=1), st.randoms())
def test_whatever_the_verdicts_it_claims_only_what_it_saw(size, verdicts, random):
    trials = Trials(lambda members: random.choice(verdicts))
    found = find_culprits(size, trials)
    known = {**trials, frozenset(): GOOD, frozenset(range(size)): BAD}
    assert known[found.members] is BAD
    assert len(found.members) == min(len(one) for one in known if known[one] is BAD)
    assert len(trials) <= MOST_TRIALS
    if not found.gave_up:
        assert found.needs_all == all(known[found.members - {x}] is GOOD for x in found.members)


def test_it_gives_up_when_no_mix_can_run():
    assert find_culprits(100, Trials(lambda members: SKIP)) == (set(range(100)), False, True)
