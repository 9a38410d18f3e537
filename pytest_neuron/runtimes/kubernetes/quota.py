"""A namespace's limits. A pod that a quota refuses waits, as if the scheduler held it back."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable, Sequence
from decimal import Decimal

from pytest_neuron.runtimes.kubernetes.connection import ClusterError, Object, quantity
from pytest_neuron.runtimes.kubernetes.deadlock import AMOUNT, process_of
from pytest_neuron.runtimes.kubernetes.mechanisms.dra import DRIVER
from pytest_neuron.runtimes.kubernetes.troubles import OVER_QUOTA, REFUSED
from pytest_neuron.runtimes.kubernetes.waiters import Waiter, Waiters
from pytest_neuron.runtimes.kubernetes.watch import SERVER, PodState, Watch

# The API has no code for this refusal, and the Role gives no leave to read the quota.
_EXCEEDED = re.compile(
    r"exceeded quota: \S+, requested: (?P<requested>\S+), used: \S+, limited: (?P<limited>\S+)"
)
_OUT_OF_RANGE = re.compile(r"(usage|limit to request ratio) per (Container|Pod) is")
# In which a test may yet stop the pods of its own that fill the quota.
TIME_TO_MAKE_ROOM = 20.0
_HELD_BACK = "Insufficient quota"
_CLAIMS = "count/resourceclaims.resource.k8s.io"
_CLAIMED_DEVICES = f"{DRIVER}.deviceclass.resource.k8s.io/devices"
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 3.0


def is_over_quota(error: ClusterError) -> bool:
    return _EXCEEDED.search(error.problem) is not None


def is_out_of_range(error: ClusterError) -> bool:
    """Whether a `LimitRange` refused the pod."""
    return _OUT_OF_RANGE.search(error.problem) is not None


def is_held_back(state: PodState) -> bool:
    """Whether a pod is waiting for its turn, or for that of its claim."""
    scheduled = state.condition("PodScheduled")
    if scheduled:
        return scheduled.get("reason") == _HELD_BACK
    return "resourceClaims" in state.pod["spec"] and not _claims_of(state)


def _claims_of(state: PodState) -> int:
    """Count those that the cluster has made for a pod."""
    return len(state.status.get("resourceClaimStatuses", ()))


class Hope:
    """Tells when one pod's wait for a quota is in vain."""

    def __init__(self, watch: Watch, waiters: Waiters) -> None:
        self._watch = watch
        self._waiters = waiters
        self._since = time.time()
        self._had_hope_at: float | None = None

    def why_it_is_lost(self, pod: PodState, words: str) -> str | None:
        """Hear the latest words on a pod or its claim, and give the evidence if it must give up."""
        found = _EXCEEDED.search(words)
        if not found:
            return None
        if min(_room_in(found).values()) < 0:
            return f"it can never fit: {found[0]}"
        waiter = Waiter(pod.name, process_of(pod), self._since, _room_in(found))
        obstacle = in_the_way_of(waiter, self._waiters.join(waiter), self._watch.states())
        now = time.monotonic()
        if obstacle is None or self._had_hope_at is None:
            self._had_hope_at = now
        if obstacle and now - self._had_hope_at >= TIME_TO_MAKE_ROOM:
            return f"it can't fit beside {obstacle}: {found[0]}"
        return None


class Turn:
    """Offers one pod again and again, on a thread. Until it is taken, the watch shows why not."""

    def __init__(
        self,
        pod: Object,
        refusal: ClusterError,
        offer: Callable[[], None],
        watch: Watch,
        waiters: Waiters,
    ) -> None:
        self._pod = pod
        self._name: str = pod["metadata"]["name"]
        self._offer = offer
        self._watch = watch
        self._waiters = waiters
        self._withdrawn = threading.Event()
        self._hope = Hope(watch, waiters)
        self._thread = threading.Thread(target=self._wait, daemon=True)
        if self._judge(refusal):
            self._thread.start()
        else:
            waiters.leave(self._name)

    def _wait(self) -> None:
        pause = _FIRST_PAUSE
        while not self._withdrawn.wait(pause) and self._watch.state(self._name).is_expected:
            pause = min(pause * 1.5, _LONGEST_PAUSE)
            try:
                self._offer()
                break
            except ClusterError as refusal:
                if not (refusal.is_passing or self._judge(refusal)):
                    break
        self._waiters.leave(self._name)

    def _judge(self, refusal: ClusterError) -> bool:
        """Show why the pod waits, and say whether its turn may come."""
        found = _EXCEEDED.search(refusal.problem)
        if not found:
            self._watch.expect(self._pod, REFUSED, refusal.problem)
            return False
        lost = self._hope.why_it_is_lost(PodState(self._pod), refusal.problem)
        if lost:
            self._watch.expect(self._pod, OVER_QUOTA, lost)
            return False
        self._watch.expect(self._pod, _HELD_BACK, found[0])
        return True

    def withdraw(self) -> None:
        """Returns once the pod will be offered no more."""
        self._withdrawn.set()
        if self._thread.is_alive():
            self._thread.join()


def in_the_way_of(
    waiter: Waiter, waiters: Sequence[Waiter], pods: Sequence[PodState]
) -> str | None:
    """The pods that will never make room for it. Of several waiters, only the last gives up."""
    staying = [pod for pod in pods if _stays(pod) and pod.name != waiter.pod]
    own = [pod for pod in staying if process_of(pod) == waiter.process]
    if not _fits(waiter, own):
        return f"this worker's own {_names_of(own)}"

    # A group that has yet to start gives its pods back by itself.
    servers = [pod for pod in staying if pod.is_running and pod.role == SERVER]
    processes = {one.process for one in waiters}
    held = [pod for pod in servers if process_of(pod) in processes]
    if any(_fits(one, held) for one in waiters):
        return None
    holders = set(map(process_of, held))
    stuck = [one for one in waiters if one.process in holders]
    if max(stuck, key=lambda one: (one.since, one.pod), default=None) != waiter:
        return None
    return f"{_names_of(held)}, whose workers all wait for the quota"


def _stays(pod: PodState) -> bool:
    """Whether it counts against the quota, and will go on doing so."""
    return not (pod.is_expected or pod.is_being_deleted or pod.has_ended)


def _fits(waiter: Waiter, pods: Sequence[PodState]) -> bool:
    return all(sum(_usage(pod, name) for pod in pods) <= left for name, left in waiter.room.items())


def _names_of(pods: Sequence[PodState]) -> str:
    return ", ".join(pod.name for pod in pods)


def _room_in(refusal: re.Match[str]) -> dict[str, Decimal]:
    limits = _amounts(refusal["limited"])
    return {name: limits[name] - asked for name, asked in _amounts(refusal["requested"]).items()}


def _amounts(text: str) -> dict[str, Decimal]:
    """Read a list such as `pods=1,requests.memory=2Gi`."""
    pairs = (item.split("=") for item in text.split(","))
    return {name: quantity(amount) for name, amount in pairs}


def _usage(state: PodState, name: str) -> Decimal:
    """The least that a pod uses of one of a quota's amounts."""
    if name in ("pods", "count/pods"):
        return Decimal(1)
    if name == _CLAIMS:
        return Decimal(_claims_of(state))
    if name == _CLAIMED_DEVICES:
        return _claims_of(state) * Decimal(state.annotations.get(AMOUNT, 0))
    kind = "limits" if name.startswith("limits.") else "requests"
    amounts = state.pod["spec"]["containers"][0].get("resources", {}).get(kind, {})
    return quantity(amounts.get(name.removeprefix(f"{kind}."), "0"))
