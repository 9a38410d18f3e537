"""One watch on all the pods of a run, so that none of them is polled."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import urllib3

from pytest_neuron.runtimes.kubernetes.connection import CONTAINER, ClusterError, Connection, Object

# What a pod is for. Only a server's cores are compared with other pods'.
ROLE_LABEL = "pytest-neuron/role"
SERVER = "server"
_LONGEST_WATCH = 240
_PAUSE_AFTER_A_FAILURE = 1.0

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PodState:
    """A pod, as the cluster last showed it."""

    pod: Object
    is_gone: bool = False
    # The cluster has not shown it yet, and may not have it.
    is_expected: bool = False
    # Why it may have changed since.
    outage: ClusterError | None = None

    @property
    def name(self) -> str:
        return str(self.pod["metadata"]["name"])

    @property
    def node(self) -> str | None:
        return self.pod["spec"].get("nodeName") or None

    @property
    def role(self) -> str | None:
        role: str | None = self.pod["metadata"].get("labels", {}).get(ROLE_LABEL)
        return role

    @property
    def annotations(self) -> dict[str, str]:
        return self.pod["metadata"].get("annotations") or {}

    @property
    def status(self) -> Object:
        return self.pod.get("status") or {}

    @property
    def is_being_deleted(self) -> bool:
        return "deletionTimestamp" in self.pod["metadata"]

    def container(self, state: str) -> Object | None:
        """The details of `waiting`, `running` or `terminated`, if the container is in that."""
        for container in self.status.get("containerStatuses") or ():
            if container["name"] == CONTAINER:
                details: Object | None = container["state"].get(state)
                return details
        return None

    def init_containers(self, state: str) -> dict[str, Object]:
        """The details of those that are in this state, by name."""
        containers = self.status.get("initContainerStatuses") or ()
        return {one["name"]: one["state"][state] for one in containers if state in one["state"]}

    def condition(self, kind: str) -> Object | None:
        conditions = self.status.get("conditions") or ()
        return next((one for one in conditions if one["type"] == kind), None)

    @property
    def has_ended(self) -> bool:
        is_over = self.status.get("phase") in ("Succeeded", "Failed")
        return self.is_gone or is_over or self.container("terminated") is not None

    @property
    def is_running(self) -> bool:
        return self.container("running") is not None and not self.has_ended

    @property
    def has_run(self) -> bool:
        ended = self.container("terminated") or {}
        return self.container("running") is not None or bool(ended.get("containerID"))


class Watch:
    """Follows the pods that have a label, on a thread, through any outage."""

    def __init__(self, connection: Connection, selector: str) -> None:
        self._connection = connection
        self._selector = selector
        self._changed = threading.Condition()
        self._pods: dict[str, PodState] = {}
        self._starting = threading.Lock()
        self._has_started = False
        self._closed = threading.Event()
        self._response: Any = None
        # Where to go on; None if the cluster has forgotten that place.
        self._version: str | None = None
        # Why the pods may not be as they are shown.
        self.outage: ClusterError | None = None

    def start(self) -> None:
        """Begin to watch, which must come before a pod is made. It can be repeated."""
        with self._starting:
            if not self._has_started:
                self._version = self._list()
                threading.Thread(target=self._follow, daemon=True).start()
                self._has_started = True

    def add(self, pod: Object) -> None:
        """Tell of a new pod, in case an outage hides its whole life."""
        self._unless_seen(PodState(pod))

    def expect(self, pod: Object, reason: str = "", message: str = "") -> None:
        """Stand in for a pod that the cluster has not shown, with the reason why it has no node."""
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        with self._changed:
            known = self._pods.get(pod["metadata"]["name"])
        metadata = known.pod["metadata"] if known else {"uid": "none", "creationTimestamp": now}
        condition = {"type": "PodScheduled", "status": "False", "reason": reason}
        status = {"conditions": [condition | {"message": message}]} if reason else {}
        sketch = pod | {"metadata": metadata | pod["metadata"], "status": status}
        self._unless_seen(PodState(sketch, is_expected=True))

    def expect_no_more(self, name: str) -> None:
        """Tell that the cluster has no such pod."""
        if name in self._pods:
            self._unless_seen(PodState(self._pods[name].pod, is_gone=True))

    def _unless_seen(self, state: PodState) -> None:
        with self._changed:
            known = self._pods.get(state.name)
            if known is None or known.is_expected:
                self._update(state)

    def state(self, name: str) -> PodState:
        return dataclasses.replace(self._pods[name], outage=self.outage)

    def states(self) -> list[PodState]:
        """The states of the pods that have not gone."""
        with self._changed:
            return [state for state in self._pods.values() if not state.is_gone]

    def wait(self, name: str, until: Callable[[PodState], bool], timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: until(self._pods[name]), timeout)

    def _list(self, patience: float | None = None) -> str:
        earlier = [state for state in self.states() if not state.is_expected]
        path = self._connection.path("pods")
        listed = self._connection.call("GET", path, None, patience, labelSelector=self._selector)
        states = {state.name: PodState(state.pod, is_gone=True) for state in earlier}
        states |= {pod["metadata"]["name"]: PodState(pod) for pod in listed["items"]}
        self._update(*states.values())
        return str(listed["metadata"]["resourceVersion"])

    def _update(self, *states: PodState) -> None:
        with self._changed:
            self._pods |= {state.name: state for state in states}
            self._changed.notify_all()

    def _follow(self) -> None:
        while not self._closed.is_set():
            try:
                self._connection.retries.run(self._attempt, is_moot=self._closed.is_set)
            except ClusterError:
                self._closed.wait(_PAUSE_AFTER_A_FAILURE)

    def _attempt(self, time_left: float) -> None:
        try:
            self._watch(self._version or self._list(patience=0))
        except ClusterError as error:
            logger.debug("the watch failed: %s", error)
            if error.status != HTTPStatus.GONE:
                self.outage = error
                raise
            self._version = None

    def _watch(self, version: str) -> None:
        self._version = version
        self._response = self._connection.stream(
            self._connection.path("pods"),
            _LONGEST_WATCH + 30,
            patience=0,
            watch=True,
            labelSelector=self._selector,
            resourceVersion=version,
            timeoutSeconds=_LONGEST_WATCH,
        )
        self.outage = None
        with contextlib.closing(self._response) as lines:
            if self._closed.is_set():
                return
            try:
                for event in map(json.loads, lines):
                    self._take(event["type"], event["object"])
            except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
                raise ClusterError(f"the watch on the pods broke ({error})") from None

    def _take(self, kind: str, item: Object) -> None:
        if kind == "ERROR":
            self._version = None
            problem = f"the cluster ended the watch on the pods: {item.get('message')}"
            raise ClusterError(problem, status=item.get("code"))
        self._update(PodState(item, is_gone=kind == "DELETED"))
        self._version = item["metadata"]["resourceVersion"]

    def close(self) -> None:
        """Wakes all who wait: the anchor takes the pods with it."""
        self._closed.set()
        self._update(*(PodState(state.pod, is_gone=True) for state in self.states()))
        if self._response:
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                self._response.shutdown()
