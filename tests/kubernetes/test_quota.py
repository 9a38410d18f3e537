"""Which of the pods that wait for a quota gives up."""

import os
from decimal import Decimal

import pytest

from pytest_neuron.runtimes.kubernetes.quota import in_the_way_of, is_held_back
from pytest_neuron.runtimes.kubernetes.room import folder_of
from pytest_neuron.runtimes.kubernetes.waiters import Waiter, Waiters
from pytest_neuron.runtimes.kubernetes.watch import ROLE_LABEL, SERVER, PodState


def pod(process, state="running"):
    metadata = {
        "name": f"of-{process}",
        "labels": {ROLE_LABEL: SERVER},
        "ownerReferences": [{"uid": process}],
    }
    status = {"containerStatuses": [{"name": "main", "state": {state: {}}}]}
    return PodState({"metadata": metadata, "status": status})


def waiter(process, since, room=1):
    return Waiter(f"next-of-{process}", process, since, {"pods": Decimal(room)})


A, B = waiter("a", 1), waiter("b", 2)


@pytest.mark.parametrize(
    ("waiters", "pods", "gives_up"),
    [
        pytest.param([A], [pod("a"), pod("b")], [], id="the other will end"),
        pytest.param([A], [pod("a"), pod("a")], ["a"], id="beside its own"),
        pytest.param([A, B], [pod("a"), pod("b")], ["b"], id="each holds half"),
        pytest.param([A, B, waiter("c", 3)], [pod("a"), pod("b")], ["b"], id="one holds nothing"),
        pytest.param([waiter("a", 1, 2), B], [pod("a"), pod("b"), pod("c")], [], id="one will fit"),
        pytest.param([A, B], [pod("a", "waiting"), pod("b")], [], id="one is at its gate"),
    ],
)
def test_who_gives_up(waiters, pods, gives_up):
    assert [one.process for one in waiters if in_the_way_of(one, waiters, pods)] == gives_up


@pytest.mark.parametrize("is_made", [False, True])
def test_a_claim_counts_once_it_is_made(is_made):
    claimant = pod("a")
    claimant.pod["spec"] = {"resourceClaims": [{}]}
    claimant.status["resourceClaimStatuses"] = [{}] * is_made
    second = Waiter("second", "a", 1, {"count/resourceclaims.resource.k8s.io": Decimal(0)})
    assert bool(in_the_way_of(second, [second], [claimant])) == is_made
    assert is_held_back(claimant) != is_made


@pytest.mark.usefixtures("short_tmp")
def test_a_waiter_counts_until_it_leaves_or_falls_silent():
    ours, theirs = Waiters("run"), Waiters("run")
    theirs.join(B)
    assert B in ours.join(A)
    theirs.leave(B.pod)
    assert ours.join(A) == [A]
    theirs.join(B)
    os.utime(folder_of("run") / f"{B.pod}.waits", (0, 0))
    assert ours.join(A) == [A]
