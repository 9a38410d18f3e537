"""The wait for a pod to run: first for a node, and then for its image and volumes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

from pytest_neuron.core.readiness import Failure
from pytest_neuron.core.runtime import Pending
from pytest_neuron.runtimes.kubernetes import quota, retries, troubles
from pytest_neuron.runtimes.kubernetes.connection import ClusterError, Connection, Object
from pytest_neuron.runtimes.kubernetes.mechanisms import lacks_room
from pytest_neuron.runtimes.kubernetes.watch import PodState

WAITING_FOR_A_NODE = "waiting for a node"
CREATING = "creating its pod"

# An autoscaler looks for pending pods every ten seconds.
TIME_FOR_AN_AUTOSCALER = 20.0
# The events of Cluster Autoscaler and of Karpenter, when they start a node for a pod.
_NODE_IS_COMING = ("TriggeredScaleUp", "Nominated")
# The scheduler has no codes for its reasons. Like a lack of room, these pass.
_PASSING = (
    "exceeded quota",
    "Too many pods",
    "SchedulingGated",
    "unbound immediate PersistentVolumeClaims",
)
# The events of a claim that could not be made, and of a DRA driver that would not prepare one.
_NO_CLAIM = "FailedResourceClaimCreation"
_NOT_PREPARED = "FailedPrepareDynamicResources"
# The kubelet tries again within 90 s, by which time a driver that was restarting is back.
TIME_FOR_A_DRIVER = 120.0
# The kubelet pulls five times in this, at growing intervals.
TIME_FOR_THE_KUBELET = 300.0
_FIRST_LOOK_AT_EVENTS = 10.0
_LONGEST_WITHOUT_EVENTS = 120.0


class Wait:
    """Judges each look at a pod that does not run yet."""

    def __init__(
        self,
        connection: Connection,
        for_a_node: float,
        for_creation: float,
        find_deadlock: Callable[[], str | None] = lambda: None,
        hope: quota.Hope | None = None,
    ) -> None:
        """`for_a_node` and `for_creation` are limits, in seconds. `hope` is for a pod's claim."""
        self._hope = hope
        self._find_deadlock = find_deadlock
        self._connection = connection
        self._for_a_node = for_a_node
        self._for_creation = for_creation
        self._began = time.monotonic()
        self._placed_at: float | None = None
        # Since when no node would take it even if idle.
        self._unwanted_since: float | None = None
        # By the cause that it would end in.
        self._first_failed_at: dict[str, float] = {}
        self._seen_at = self._began
        self._events: list[Object] = []
        self._events_read_at = self._began

    def judge(self, state: PodState) -> Pending:
        """Say why the pod waits. Raises `Failure` if it will never run, or its time is up."""
        failure = troubles.why_it_cannot_start(state)
        if failure:
            raise failure
        if state.outage:
            return self._judge_outage(state.outage, CREATING if state.node else WAITING_FOR_A_NODE)
        self._seen_at = time.monotonic()
        pull = troubles.failed_pull(state)
        if pull:
            return self._judge_retries("image-pull-failed", "could not get its image", pull)
        create = troubles.failed_create(state)
        if create:
            return self._judge_retries("cluster-unavailable", "could not be created", create)
        if state.node:
            return self._judge_creation(state)
        return self._judge_scheduling(state)

    def _judge_outage(self, outage: ClusterError, phase: str) -> Pending:
        if time.monotonic() - self._seen_at > retries.PATIENCE:
            raise troubles.failure_after(outage, "could not be watched")
        return Pending(phase, outage.problem)

    def _judge_retries(self, cause: str, text: str, words: str) -> Pending:
        now = time.monotonic()
        began = self._first_failed_at.setdefault(cause, now)
        limit = min(TIME_FOR_THE_KUBELET, self._for_creation)
        if now - began > limit:
            raise troubles.failure_of(cause, f"{text} in {limit:g} s of trying", words)
        return Pending(CREATING, words)

    def _judge_scheduling(self, state: PodState) -> Pending:
        now = time.monotonic()
        condition = state.condition("PodScheduled")
        words = troubles.words_of(condition) if condition else self._why_unheard_of(state)
        if self._hope and not condition:
            lost = self._hope.why_it_is_lost(state, words)
            if lost:
                raise troubles.failure_of("quota-exceeded", "is over the namespace's quota", lost)
        is_passing = lacks_room(words) or any(reason in words for reason in _PASSING)
        deadlock = self._find_deadlock()
        if is_passing and not deadlock:
            self._unwanted_since = None
        elif self._unwanted_since is None:
            self._unwanted_since = now
        elif now - self._unwanted_since > TIME_FOR_AN_AUTOSCALER and not self._awaits_node(state):
            if deadlock:
                raise troubles.failure_of("cores-deadlocked", "can't get its cores", deadlock)
            raise troubles.failure_of("unschedulable", "can't be scheduled", words)
        # A scheduler takes a moment, which even a limit of nothing must allow.
        if (condition or is_passing) and now - self._began > self._for_a_node:
            text = f"got no node in {self._for_a_node:g} s"
            raise troubles.failure_of("unschedulable", text, words)
        return Pending(WAITING_FOR_A_NODE, words)

    def _why_unheard_of(self, state: PodState) -> str:
        """The scheduler does not look at a pod until its claims have been made."""
        is_due = time.monotonic() - self._events_read_at > TIME_FOR_AN_AUTOSCALER / 2
        if is_due and state.pod["spec"].get("resourceClaims"):
            self._read_events(state)
        for event in reversed(self._events):
            if event.get("reason") == _NO_CLAIM:
                return troubles.words_of(event)
        return f"the scheduler {state.pod['spec'].get('schedulerName')} has said nothing of it"

    def _awaits_node(self, state: PodState) -> bool:
        def is_coming() -> bool:
            return any(event.get("reason") in _NODE_IS_COMING for event in self._events)

        if not is_coming():
            self._read_events(state)
        return is_coming()

    def _judge_creation(self, state: PodState) -> Pending:
        now = time.monotonic()
        if self._placed_at is None:
            self._placed_at = now
            self._events_read_at = now
        is_late = now - self._placed_at > self._for_creation
        # They only word the progress, so each look waits as long as all before it.
        pause = max(self._events_read_at - self._placed_at, _FIRST_LOOK_AT_EVENTS)
        if is_late or now - self._events_read_at > min(pause, _LONGEST_WITHOUT_EVENTS):
            self._read_events(state)
        words = troubles.words_of(self._events[-1]) if self._events else f"on {state.node}"
        was_tried_again = self._events_read_at - self._placed_at > TIME_FOR_A_DRIVER
        if words.startswith(_NOT_PREPARED) and was_tried_again:
            raise troubles.failure_of("admission-refused", f"was refused by {state.node}", words)
        if is_late:
            raise self._lateness(words)
        return Pending(CREATING, words)

    def _lateness(self, words: str) -> Failure:
        text = f"was not created in {self._for_creation:g} s"
        if self._events and self._events[-1].get("reason") == "Pulling":
            return troubles.failure_of("image-pull-failed", text, words)
        return troubles.failure_of("pod-not-created", text, words)

    def _read_events(self, state: PodState) -> None:
        self._events_read_at = time.monotonic()
        about_it = f"involvedObject.uid={state.pod['metadata']['uid']}"
        with contextlib.suppress(ClusterError):
            path = self._connection.path("events")
            events = self._connection.call("GET", path, fieldSelector=about_it)["items"]
            self._events = sorted(events, key=lambda event: event.get("lastTimestamp") or "")
