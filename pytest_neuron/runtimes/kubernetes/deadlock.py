"""Finds the processes of a run that each hold pods, and wait for cores that the others hold."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_neuron.runtimes.kubernetes.pool import Pool
from pytest_neuron.runtimes.kubernetes.watch import PodState
from pytest_neuron.util.ranges import count

# The annotations of a server's pod that has cores.
FAMILY = "pytest-neuron/family"
TAKER = "pytest-neuron/taker"
POOL = "pytest-neuron/pool"
CORES = "pytest-neuron/cores"
# Of the devices, or the single cores, that it asks for.
AMOUNT = "pytest-neuron/amount"


def describe_deadlock(name: str, pods: Sequence[PodState], pool: Pool) -> str | None:
    """Who holds the cores, if pod `name` must give up. Of those that wait, only the last does."""
    if pool.cores is None:
        return None
    live = [pod for pod in pods if _is_live_in(pod, pool)]
    waiting = [pod for pod in live if not pod.node]
    waiters = {process_of(pod) for pod in waiting}
    held = [pod for pod in live if pod.node and process_of(pod) in waiters]
    # All the other cores come back by themselves.
    within_reach = pool.cores - sum(map(_cores_of, held))
    if any(_cores_of(pod) <= within_reach for pod in waiting):
        return None

    holders = {process_of(pod) for pod in held}
    stuck = [pod for pod in waiting if process_of(pod) in holders]
    if not stuck or max(stuck, key=_order_of).name != name:
        return None
    listed = ", ".join(
        f"{pod.annotations[TAKER]} holds {count(_cores_of(pod), 'core')}" for pod in held
    )
    return f"the nodes have {count(pool.cores, 'core')}, and {listed}"


def _is_live_in(pod: PodState, pool: Pool) -> bool:
    is_ending = pod.has_ended or pod.is_being_deleted
    return pod.annotations.get(POOL) == pool.key and not is_ending


def process_of(pod: PodState) -> str:
    """Identify the process that made a pod, by that process's own anchor."""
    return str(pod.pod["metadata"]["ownerReferences"][0]["uid"])


def _cores_of(pod: PodState) -> int:
    return int(pod.annotations[CORES])


def _order_of(pod: PodState) -> tuple[str, str]:
    return pod.pod["metadata"]["creationTimestamp"], pod.name
