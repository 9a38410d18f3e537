"""A namespace's limits. A pod that a quota refuses waits, as if the scheduler held it back."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable
from decimal import Decimal

from pytest_neuron.runtimes.kubernetes.connection import ClusterError, Object, quantity
from pytest_neuron.runtimes.kubernetes.troubles import OVER_QUOTA, REFUSED
from pytest_neuron.runtimes.kubernetes.watch import PodState, Watch

# The API has no code for this refusal, and the Role gives no leave to read the quota.
_EXCEEDED = re.compile(
    r"exceeded quota: \S+, requested: (?P<requested>\S+), used: \S+, limited: (?P<limited>\S+)"
)
_OUT_OF_RANGE = re.compile(r"(usage|limit to request ratio) per (Container|Pod) is")
# In which a test may yet stop the pods of its own that fill the quota.
TIME_TO_MAKE_ROOM = 20.0
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 3.0


def is_over_quota(error: ClusterError) -> bool:
    return _EXCEEDED.search(error.problem) is not None


def is_out_of_range(error: ClusterError) -> bool:
    """Whether a `LimitRange` refused the pod."""
    return _OUT_OF_RANGE.search(error.problem) is not None


class Turn:
    """Offers one pod again and again, on a thread. Until it is taken, the watch shows why not."""

    def __init__(
        self, pod: Object, refusal: ClusterError, offer: Callable[[], None], watch: Watch
    ) -> None:
        self._pod = pod
        self._offer = offer
        self._watch = watch
        self._withdrawn = threading.Event()
        self._had_hope_at = time.monotonic()
        self._thread = threading.Thread(target=self._wait, daemon=True)
        if self._judge(refusal):
            self._thread.start()

    def _wait(self) -> None:
        pause = _FIRST_PAUSE
        name = self._pod["metadata"]["name"]
        while not self._withdrawn.wait(pause) and self._watch.state(name).is_expected:
            pause = min(pause * 1.5, _LONGEST_PAUSE)
            try:
                self._offer()
                return
            except ClusterError as refusal:
                if not (refusal.is_passing or self._judge(refusal)):
                    return

    def _judge(self, refusal: ClusterError) -> bool:
        """Show why the pod waits, and say whether its turn may come."""
        found = _EXCEEDED.search(refusal.problem)
        if not found:
            self._watch.expect(self._pod, REFUSED, refusal.problem)
            return False
        limits = _amounts(found["limited"])
        room = {name: limits[name] - asked for name, asked in _amounts(found["requested"]).items()}
        if min(room.values()) < 0:
            self._watch.expect(self._pod, OVER_QUOTA, f"it can never fit: {found[0]}")
            return False
        own = self._own_pods()
        if all(sum(_usage(pod, name) for pod in own) <= left for name, left in room.items()):
            self._had_hope_at = time.monotonic()
        elif time.monotonic() - self._had_hope_at >= TIME_TO_MAKE_ROOM:
            names = ", ".join(pod.name for pod in own)
            words = f"it can't fit beside this worker's own {names}: {found[0]}"
            self._watch.expect(self._pod, OVER_QUOTA, words)
            return False
        self._watch.expect(self._pod, "Insufficient quota", found[0])
        return True

    def _own_pods(self) -> list[PodState]:
        """Those of this process that count against the quota, and will go on doing so."""
        owner = self._pod["metadata"]["ownerReferences"]
        return [
            state
            for state in self._watch.states()
            if state.pod["metadata"].get("ownerReferences") == owner
            and not (state.is_expected or state.is_being_deleted or state.has_ended)
        ]

    def withdraw(self) -> None:
        """Returns once the pod will be offered no more."""
        self._withdrawn.set()
        if self._thread.is_alive():
            self._thread.join()


def _amounts(text: str) -> dict[str, Decimal]:
    """Read a list such as `pods=1,requests.memory=2Gi`."""
    pairs = (item.split("=") for item in text.split(","))
    return {name: quantity(amount) for name, amount in pairs}


def _usage(state: PodState, name: str) -> Decimal:
    """The least that a pod uses of one of a quota's amounts."""
    if name in ("pods", "count/pods"):
        return Decimal(1)
    kind = "limits" if name.startswith("limits.") else "requests"
    amounts = state.pod["spec"]["containers"][0].get("resources", {}).get(kind, {})
    return quantity(amounts.get(name.removeprefix(f"{kind}."), "0"))
