"""Which of the groups that wait gives its cores back."""

import itertools
import random

import pytest

from pytest_neuron.runtimes.kubernetes import deadlock, gate, seniority
from pytest_neuron.runtimes.kubernetes.watch import PodState

_names = itertools.count()


def pod(process, placed, turn=None, members=2, family="inf2", started=False):
    annotations = {deadlock.FAMILY: family}
    if turn:
        annotations |= {seniority.TURN: turn, seniority.MEMBERS: str(members)}
    metadata = {
        "name": f"{process}-{next(_names)}",
        "ownerReferences": [{"uid": process}],
        "annotations": annotations,
    }
    gates = [{"name": gate.GATE, "state": {"terminated": {}}}] if started else []
    spec = {"nodeName": "node"} if placed else {}
    return PodState(
        {"metadata": metadata, "spec": spec, "status": {"initContainerStatuses": gates}}
    )


def half(process, turn, **more):
    return [pod(process, True, turn, **more), pod(process, False, turn, **more)]


@pytest.mark.parametrize(
    ("others", "gives_way"),
    [
        pytest.param([], False, id="alone"),
        pytest.param(half("b", "1"), True, id="an earlier group"),
        pytest.param(half("b", "9"), False, id="a later group"),
        pytest.param([pod("b", True, "1")], True, id="whose other pod a quota holds back"),
        pytest.param([pod("b", True, "1"), pod("b", True, "1")], False, id="one that has all"),
        pytest.param([pod("b", True, "1", started=True)], False, id="one that lost a member"),
        pytest.param(half("b", "1", family="trn2"), False, id="on other nodes"),
        pytest.param(half("b", "1", family="unknown"), True, id="on any node"),
        pytest.param([pod("b", False)], False, id="a single pod"),
        pytest.param([pod("b", True), pod("b", False)], True, id="a test with one of two pods"),
        pytest.param([pod("b", True), *half("b", "9")], True, id="a later one beside a server"),
        pytest.param([pod("a", True), *half("b", "1")], False, id="beside our own server"),
    ],
)
def test_a_group_that_holds_half(others, gives_way):
    rival = seniority.goes_before("5", "a", "inf2", [*half("a", "5"), *others])
    assert (rival or "").startswith("b-") == gives_way


@pytest.mark.parametrize("seed", range(30))
def test_of_any_groups_that_hold_half_exactly_one_keeps_it(seed):
    chance = random.Random(seed)
    turns = map(str, chance.sample(range(100, 999), chance.randint(1, 6)))
    groups = {turn: chance.choice("abc") for turn in turns}
    pods = [one for turn, process in groups.items() for one in half(process, turn)]
    pods += [pod(process, True) for process in "abc" if chance.random() < 0.4]
    chance.shuffle(pods)
    rivals = [seniority.goes_before(turn, groups[turn], "inf2", pods) for turn in groups]
    assert rivals.count(None) == 1
