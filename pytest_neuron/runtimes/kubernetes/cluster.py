"""One process's use of a cluster: what its runtime and its allocator share."""

from __future__ import annotations

import functools
import itertools
import logging
import os
import re
import threading
from collections.abc import Iterator, Sequence
from http import HTTPStatus

from pytest_neuron.core.runtime import Exit
from pytest_neuron.errors import EngineError
from pytest_neuron.runtimes.kubernetes import scripts, troubles
from pytest_neuron.runtimes.kubernetes.anchor import Anchor
from pytest_neuron.runtimes.kubernetes.connection import ClusterError, Connection, Object, Output
from pytest_neuron.runtimes.kubernetes.deadlock import process_of
from pytest_neuron.runtimes.kubernetes.drivers.base import Driver
from pytest_neuron.runtimes.kubernetes.grant import Grant
from pytest_neuron.runtimes.kubernetes.quota import Hope, Turn, is_out_of_range, is_over_quota
from pytest_neuron.runtimes.kubernetes.retries import LITTLE_PATIENCE
from pytest_neuron.runtimes.kubernetes.template import Template
from pytest_neuron.runtimes.kubernetes.waiters import Waiters
from pytest_neuron.runtimes.kubernetes.watch import ROLE_LABEL, SERVER, PodState, Watch
from pytest_neuron.settings import Settings

RUN_LABEL = "pytest-neuron/run"
TIME_TO_GO = 30.0

logger = logging.getLogger(__name__)


class Cluster:
    """Makes, watches and removes pods. Opening it makes nothing."""

    def __init__(self, settings: Settings, run: str, driver: Driver) -> None:
        assert settings.kube_context
        assert settings.kube_namespace
        self.settings = settings
        self.driver = driver
        self.template = Template()
        if settings.kube_template:
            self.template = Template.read(settings.kube_template)
        self.connection = Connection(settings.kube_context, settings.kube_namespace)
        self.nodes = driver.nodes.read(self.connection, self.template.node_selector)
        self.run = re.sub(r"[^a-z0-9]", "", run.lower())[-32:]
        # The tag of this process.
        self.owner = os.urandom(4).hex()
        self.watch = Watch(self.connection, f"{RUN_LABEL}={self.run}")
        self._labels = {"app.kubernetes.io/managed-by": "pytest-neuron", RUN_LABEL: self.run}
        self.anchor = Anchor(self.connection, self._labels, self.template)
        self._waiters = Waiters(self.run)
        self._turns: dict[str, Turn] = {}
        self._closed = threading.Event()
        self._numbers = itertools.count(1)
        # Of the run's pods, by name, once they have been read.
        self.grants: dict[str, Grant] = {}
        # By the tag of a launch that never started: why its pod may be there all the same.
        self.doubts: dict[str, str] = {}

    # Making and removing.

    def new_name(self, role: str) -> str:
        return f"neuron-{role}-{self.owner}-{next(self._numbers)}"

    def create(self, resource: str, body: Object) -> Object | None:
        """Make an object that goes with the run. None if the answer that showed it was lost."""
        return self.connection.create(resource, self._as_ours(body))

    def _as_ours(self, body: Object) -> Object:
        metadata = body["metadata"]
        metadata["labels"] = {**metadata.get("labels", {}), **self._labels}
        metadata["ownerReferences"] = [self.anchor.reference()]
        return body

    def create_pod(self, pod: Object) -> None:
        """Make a pod. One that a quota refuses is shown as pending, and made in its turn."""
        self.watch.start()
        name = pod["metadata"]["name"]
        try:
            self._offer(pod)
        except ClusterError as error:
            if is_over_quota(error):
                offer = functools.partial(self._offer, pod, patience=0)
                self._turns[name] = Turn(pod, error, offer, self.watch, self._waiters)
                return
            is_our_own = pod["metadata"]["labels"].get(ROLE_LABEL) != SERVER
            if is_our_own and is_out_of_range(error) and self.template.restore_amounts(pod):
                self.create_pod(pod)
                return
            if error.is_in_doubt:
                self.discard(name)
            raise

    def hope(self) -> Hope:
        """For a pod whose claim a quota may hold back."""
        return Hope(self.watch, self._waiters)

    def _offer(self, pod: Object, patience: float | None = None) -> None:
        made = self.connection.create("pods", self._as_ours(pod), patience)
        if made:
            self.watch.add(made)
        else:
            self.watch.expect(pod)

    def delete(self, pod: str, grace: int, patience: float | None = None) -> None:
        """Delete a pod, but never by force, which would hand on cores that it still has."""
        if pod in self._turns:
            self._turns[pod].withdraw()
        path = self.connection.path("pods", pod)
        try:
            self.connection.call("DELETE", path, None, patience, gracePeriodSeconds=max(1, grace))
        except ClusterError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            self.watch.expect_no_more(pod)

    def discard(self, pod: str) -> None:
        """Delete a pod that nobody waits for. If the cluster can't now, a thread keeps at it."""
        if not self._try_to_delete(pod, 0):
            threading.Thread(target=self._delete_at_last, args=(pod,), daemon=True).start()

    def _try_to_delete(self, pod: str, patience: float | None) -> bool:
        """False if it is worth another try."""
        try:
            self.delete(pod, 1, patience)
        except ClusterError as error:
            return not error.is_passing
        return True

    def _delete_at_last(self, pod: str) -> None:
        while not (self._try_to_delete(pod, None) or self._closed.wait(LITTLE_PATIENCE)):
            logger.debug("pod %s is still to be deleted", pod)

    def remove(self, pods: Sequence[str], patience: float) -> str | None:
        """Delete pods with the least grace, and wait until they have gone. Says what is left."""
        try:
            return self.remove_or_raise(pods, patience)
        except ClusterError as error:
            return f"the cluster did not remove pod {', '.join(pods)} ({error.problem})"

    def remove_or_raise(self, pods: Sequence[str], patience: float) -> str | None:
        """As `remove`, but raises `ClusterError` if a passing fault hides what is left."""
        present = [pod for pod in pods if not self.watch.state(pod).is_gone]
        try:
            for pod in present:
                self.delete(pod, 1, patience)
        except ClusterError as error:
            if not error.is_passing:
                return f"the cluster did not remove pod {', '.join(pods)} ({error.problem})"
            for pod in present:
                self.discard(pod)
            raise
        for pod in present:
            # Even with no patience, a node takes some seconds.
            if not self.watch.wait(pod, lambda state: state.is_gone, patience + TIME_TO_GO):
                state = self.watch.state(pod)
                if state.outage:
                    raise state.outage
                return f"the cluster did not remove pod {pod} (it is still on {state.node})"
        return None

    def exit_of(self, state: PodState, is_our_doing: bool = False) -> Exit:
        """How a pod ended. `is_our_doing` says that the plugin stopped it."""
        return troubles.exit_of(state, is_our_doing, self.anchor.lapse_of(process_of(state)))

    # Looking inside.

    def run_in(self, pod: str, command: Sequence[str], patience: float | None = None) -> Output:
        """Run a command in a pod. Raises `ClusterError` if it runs, but stays out of reach."""
        return self.connection.run(pod, command, patience, lambda: self.watch.state(pod).has_ended)

    def shell(
        self, pod: str, script: str, *arguments: str, patience: float | None = None
    ) -> bytes | None:
        """The output of a script; None if it failed."""
        try:
            output = self.run_in(pod, ["sh", "-c", script, "sh", *arguments], patience)
        except ClusterError:
            return None
        return None if output.problem else output.data

    def grant_of(self, pod: str) -> Grant | None:
        """The cores that a pod was given; None if it does not tell."""
        if pod not in self.grants:
            grant = self._read_grant(self.watch.state(pod))
            if grant:
                self.grants[pod] = grant
        return self.grants.get(pod)

    def _read_grant(self, state: PodState) -> Grant | None:
        text = (state.container("terminated") or {}).get("message", "")
        if state.is_running:
            text = (self.shell(state.name, scripts.SHOW_GRANT) or b"").decode(errors="replace")
        return self.driver.read_grant(text, state.node or "")

    def live_servers(self, node: str) -> Iterator[tuple[str, Grant]]:
        """The run's servers on a node, from any of its processes, with their cores."""
        for state in self.watch.states():
            if state.role == SERVER and state.node == node and state.is_running:
                grant = self.grant_of(state.name)
                if grant:
                    yield state.name, grant

    def marks(self, pod: str, grant: Grant) -> dict[int, bool]:
        """Whether the driver has marked each physical core of a running pod's devices."""
        try:
            return self.driver.marks(functools.partial(self.run_in, pod), grant)
        except ClusterError:
            raise
        except EngineError as error:
            problem = f"the driver could not be asked in pod {pod}: {error.problem}"
            raise EngineError(problem) from None

    def trusts_marks(self, grant: Grant) -> bool:
        """Whether the lack of a mark on this node shows that a core is free."""
        return self.driver.trusts_marks(grant)

    def close(self) -> None:
        self._closed.set()
        self.anchor.close()
        self.watch.close()
        self.connection.close()
