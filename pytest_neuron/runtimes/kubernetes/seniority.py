"""Decides which of the groups that each hold a part of their cores gives its part back.

Every process judges by the same pods, those of the whole namespace, so all come to one order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from pytest_neuron.runtimes.kubernetes.deadlock import FAMILY, process_of
from pytest_neuron.runtimes.kubernetes.families import UNKNOWN
from pytest_neuron.runtimes.kubernetes.gate import has_passed_gate
from pytest_neuron.runtimes.kubernetes.watch import PodState

# The annotations of a member's pod. A group keeps its turn through all its tries.
TURN = "pytest-neuron/turn"
MEMBERS = "pytest-neuron/members"


def goes_before(turn: str, process: str, family: str, pods: Sequence[PodState]) -> str | None:
    """The name of a pod that the group with this turn must make way for, if there is one.

    A process that runs servers while it waits can't give their cores back, so it goes first.
    Otherwise the group that began to wait first does.
    """
    live = [pod for pod in pods if _is_live(pod, family)]
    gathering = _gathering(live)
    runs_servers = {
        process_of(pod)
        for pod in live
        if pod.node and FAMILY in pod.annotations and pod.annotations.get(TURN) not in gathering
    }
    own_rank = (process not in runs_servers, turn)
    for pod in live:
        its_turn = pod.annotations.get(TURN, "")
        can_give_back = process_of(pod) not in runs_servers
        # A single pod that waits holds nothing, unless its process does.
        is_rival = its_turn in gathering if its_turn else not (pod.node or can_give_back)
        if is_rival and its_turn != turn and (can_give_back, its_turn) < own_rank:
            return pod.name
    return None


def _is_live(pod: PodState, family: str) -> bool:
    families = {family, pod.annotations.get(FAMILY, UNKNOWN)} - {UNKNOWN}
    has_an_owner = "ownerReferences" in pod.pod["metadata"]
    return len(families) < 2 and has_an_owner and not (pod.has_ended or pod.is_being_deleted)


def _gathering(pods: Sequence[PodState]) -> set[str]:
    """The turns of the groups of which some member has no node yet."""
    groups = defaultdict(list)
    for pod in pods:
        if TURN in pod.annotations:
            groups[pod.annotations[TURN]].append(pod)
    turns = set()
    for turn, members in groups.items():
        placed = [pod for pod in members if pod.node]
        is_whole = len(placed) == int(members[0].annotations[MEMBERS])
        if not (is_whole or any(map(has_passed_gate, members))):
            turns.add(turn)
    return turns
