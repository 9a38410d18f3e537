"""A started pod."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import tarfile
import tempfile
import threading
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

from pytest_neuron.core.log import Log
from pytest_neuron.core.readiness import Failure, Reason
from pytest_neuron.core.runtime import Endpoint, Exit, Health, Pending, Workload
from pytest_neuron.runtimes.kubernetes import scripts, troubles
from pytest_neuron.runtimes.kubernetes.cluster import Cluster
from pytest_neuron.runtimes.kubernetes.connection import ClusterError
from pytest_neuron.runtimes.kubernetes.deadlock import describe_deadlock
from pytest_neuron.runtimes.kubernetes.forward import Forward
from pytest_neuron.runtimes.kubernetes.grant import Grant
from pytest_neuron.runtimes.kubernetes.health import health_reader
from pytest_neuron.runtimes.kubernetes.launch import PodLaunch
from pytest_neuron.runtimes.kubernetes.logs import LogReader
from pytest_neuron.runtimes.kubernetes.pending import WAITING_FOR_A_NODE, Wait
from pytest_neuron.runtimes.kubernetes.retries import LITTLE_PATIENCE
from pytest_neuron.runtimes.kubernetes.watch import PodState

# For the last of a log, once its pod has ended.
_LONGEST_LOG_LAG = 60.0
# The kubelet's own news of an exit takes a second or two.
_LONGEST_EXIT_LAG = 10.0
_LONGEST_PAUSE = 5.0
_NOT_FETCHED = "ended, but its output could not be fetched"
# Of a model that stays in the cluster, a kind reads only the settings and the files' names.
_LARGEST_FILE_OF_SETTINGS = 1 << 20
_PACK = """
import sys, tarfile
def empty_if_large(entry):
    if entry.size > float(sys.argv[2]):
        entry.size = 0
    return entry
with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", dereference=True) as archive:
    archive.add(sys.argv[1], ".", filter=empty_if_large)
"""


class Pod(Workload):
    """Follows one pod on a thread: its wait for a node, its log and its end."""

    def __init__(
        self,
        cluster: Cluster,
        name: str,
        launch: PodLaunch,
        log: Log,
        on_end: Callable[[Exit], None],
        open_gate: Callable[[], None] = lambda: None,
    ) -> None:
        """`open_gate` is for a member of a group, whose pod has waited for this start."""
        super().__init__(on_end)
        self._open_gate = open_gate
        self._health = health_reader(cluster.connection, launch.engine_options)
        self.name = name
        self.launch = launch
        self._was_seen_to_run = False
        self._cluster = cluster
        self._log = log
        self._pending: Pending | None = Pending(WAITING_FOR_A_NODE, "")
        self._no_longer_pending = threading.Event()
        self._failure: Failure | None = None
        self.is_stopping = False
        self._has_begun_to_stop = False
        # What hid whether it has gone, after its stop.
        self.doubt: ClusterError | None = None
        self._forwards: dict[int, Forward] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._follow, daemon=True).start()

    @property
    def state(self) -> PodState:
        return self._cluster.watch.state(self.name)

    @property
    def has_run(self) -> bool:
        """Whether its container ever ran, and so may have taken cores."""
        return self._was_seen_to_run or self.state.has_run

    @property
    def grant(self) -> Grant | None:
        """The cores that it was given; None until it has shown them."""
        return self._cluster.grants.get(self.name)

    def outage(self) -> Failure | None:
        errors = [self.doubt]
        if not self.state.has_ended:
            errors.append(self._cluster.connection.outages.get(self.name))
            errors += [forward.refusal for forward in list(self._forwards.values())]
        for error in errors:
            if error and error.is_passing:
                return troubles.failure_after(error, "could not be reached")
        return None

    # Its life.

    def _follow(self) -> None:
        try:
            self._open_gate()
            self._await_start()
            if self.has_run:
                self._accompany()
            exit = self._cluster.exit_of(self.state, self.is_stopping)
            if self._failure:
                exit = dataclasses.replace(exit, failure=self._failure)
            elif exit.code == 0:
                self.launch.hand_on_model()
        except Failure as failure:
            # Or the cluster would go on trying, and might yet start it.
            self._give_up(failure)
            exit = Exit(None, failure=failure)
        except Exception as error:  # or whoever waits for it would wait for ever
            unexpected = Failure(f"could not be followed: {error!r}", Reason.UNEXPECTED)
            unexpected.__cause__ = error
            exit = Exit(None, failure=unexpected)
        self._log.close()
        self._end(exit)
        self._no_longer_pending.set()

    def _await_start(self) -> None:
        cluster = self._cluster
        wait = Wait(
            cluster.connection,
            cluster.settings.lease_timeout,
            self.launch.creation_timeout,
            self._find_deadlock,
            cluster.hope(),
        )
        while not cluster.watch.wait(self.name, lambda it: it.is_running or it.has_ended, 0.2):
            self._pending = wait.judge(self.state)
        self._pending = Pending("starting", "")
        ended = self.state.container("terminated") or {}
        self._was_seen_to_run = self.state.has_run
        if ended.get("reason") == "StartError":
            self._log.write(f"{ended.get('message')}\n".encode())

    def _find_deadlock(self) -> str | None:
        pods = self._cluster.watch.states()
        return describe_deadlock(self.name, pods, self.launch.devices.pool)

    def _accompany(self) -> None:
        reader = LogReader(self._cluster.connection, self.name, self._log)
        reading = threading.Thread(target=reader.follow, args=(self._await_end,), daemon=True)
        reading.start()
        self._learn_its_cores()
        if self.state.is_running and not self._failure:
            self._no_longer_pending.set()
            self._fetch_output()
        self._await_end(None)
        if self.grant is None:
            self._learn_its_cores()
        reading.join(_LONGEST_LOG_LAG)
        if reading.is_alive():
            self._log.note_loss("the connection to the cluster broke")

    def _fetch_output(self) -> None:
        source = self.launch.output_in_the_pod
        target = self.launch.output
        largest = _LARGEST_FILE_OF_SETTINGS if self.launch.leaves_a_model else math.inf
        if source and target:
            fetch = functools.partial(_fetch, self._cluster, self.name, source, target, largest)
            try:
                _fetch_at_the_end(self._cluster, self.name, fetch, self._await_end)
            except Failure as failure:
                self._give_up(failure)

    def _await_end(self, timeout: float | None) -> bool:
        return self._cluster.watch.wait(self.name, lambda state: state.has_ended, timeout)

    def _learn_its_cores(self) -> None:
        self.launch.facts["pod"] = f"{self.name}, on {self.state.node}"
        request = self.launch.devices.request
        grant = self._cluster.grant_of(self.name) if request else None
        if request is None or grant is None:
            outage = self.outage()
            if outage:
                self._give_up(outage)
            return
        self.launch.devices = self.launch.devices.given(grant)
        if grant.is_simulated and self.launch.devices.must_be_real:
            evidence = f"the devices of {grant.node} are a stand-in's"
            title = grant.accelerator.title
            remedy = f"Run this test on a cluster with {title} nodes, or deselect it."
            self._give_up(Failure(f"needs real {title} hardware", evidence=evidence, remedy=remedy))
        fault = self._cluster.driver.fault_in(grant, request)
        if fault:
            self._give_up(fault)
            return
        for other, theirs in self._cluster.live_servers(grant.node):
            shared = grant.slots_of() & theirs.slots_of()
            if shared and self._came_after(other):
                self._fail_for_sharing(f"{grant.name(shared)} of {grant.node}", other)
                return

    def _came_after(self, other: str) -> bool:
        """Whether it started later, so that it is the one to fail. Within a second, both do."""
        ours = self.state.container("running") or self.state.container("terminated") or {}
        theirs = self._cluster.watch.state(other).container("running") or {}
        return other != self.name and ours.get("startedAt", "") >= theirs.get("startedAt", "~")

    def _fail_for_sharing(self, cores: str, other: str) -> None:
        evidence = f"{cores} was given to pod {self.name} while pod {other} had it, and still runs"
        text = f"was given the {self.launch.devices.accelerator.core} of a live pod"
        self._give_up(troubles.failure_of("cores-double-booked", text, evidence, Reason.GAVE_UP))

    def _give_up(self, failure: Failure) -> None:
        self._failure = failure
        self._kill()
        self._cluster.discard(self.name)

    def pending(self, timeout: float) -> Pending | None:
        return None if self._no_longer_pending.wait(timeout) else self._pending

    def _has_exited(self) -> bool:
        state = self.state
        if self.is_stopping or not state.is_running:
            return state.has_ended
        # The cluster shows a dead container as running for a while, but can't enter it.
        try:
            if self._cluster.run_in(self.name, ["sh", "-c", "true"], patience=0).problem is None:
                return False
        except ClusterError as error:
            # The node's own errors, which may be about the container, come with these.
            if error.status not in (None, HTTPStatus.INTERNAL_SERVER_ERROR):
                return False
        return self._await_end(_LONGEST_EXIT_LAG)

    # What a kind may ask.

    def endpoint(self, port: int) -> Endpoint:
        with self._lock:
            if port not in self._forwards:
                if self.is_stopping and self.has_ended:
                    return Endpoint("127.0.0.1", 0)  # nothing listens there
                self._forwards[port] = Forward(
                    self._cluster.connection, self.name, port, lambda: self.state.has_ended
                )
            forward = self._forwards[port]
        if forward.refusal and forward.refusal.status == HTTPStatus.FORBIDDEN:
            raise forward.refusal
        return Endpoint("127.0.0.1", forward.port)

    def listens_alone(self, port: int) -> bool:
        """Always true, since a pod has a network of its own."""
        return True

    def processes(self) -> dict[int, str] | None:
        if not self.state.is_running:
            return {}
        listed = self._cluster.shell(self.name, scripts.LIST_PROCESSES)
        if listed is None:
            return None
        rows = [line.partition(" ") for line in listed.decode(errors="replace").split("\n")]
        return {int(pid): command.strip() for pid, _, command in rows if command}

    def read_file(self, path: str) -> bytes | None:
        return self._cluster.shell(self.name, scripts.READ_FILE, path)

    def health(self) -> Health | None:
        return self._health.read(self.state) if self._health else Health("unchecked")

    # Its end.

    def begin_stop(self, grace: float, patience: float) -> Callable[[], str | None]:
        self._ask_to_stop(grace, patience)
        return lambda: self.stop(grace, patience)

    def _ask_to_stop(self, grace: float, patience: float) -> None:
        self.is_stopping = True
        if grace <= 0:
            self._kill()
        # `stop` tries again, and tells.
        with contextlib.suppress(ClusterError):
            self._cluster.delete(self.name, math.ceil(grace), max(patience, LITTLE_PATIENCE))
            self._has_begun_to_stop = True

    def _kill(self) -> None:
        """The API's own way to kill is a forced delete, which hides the pod while it lives."""
        if self.state.is_running:
            self._cluster.shell(self.name, scripts.KILL, patience=0)

    def stop(self, grace: float, patience: float) -> str | None:
        if not self.state.is_gone and not (self._has_begun_to_stop and grace > 0):
            self._ask_to_stop(grace, patience)
        if self._has_begun_to_stop:
            self._cluster.watch.wait(self.name, lambda it: it.is_gone, grace + _LONGEST_EXIT_LAG)
        try:
            leftover = self._cluster.remove_or_raise([self.name], patience)
        except ClusterError as error:
            self.doubt = error
            return None
        finally:
            self.close_ports()
        if leftover is None:
            self._ended.wait(_LONGEST_LOG_LAG)
        return leftover

    def close_ports(self) -> None:
        with self._lock:
            for forward in self._forwards.values():
                forward.close()


def _fetch_at_the_end(
    cluster: Cluster, pod: str, fetch: Callable[[], None], await_end: Callable[[float], bool]
) -> None:
    """Bring back what a job wrote to `{out}`, and wait for its pod's end. May raise `Failure`.

    A pod's files can be read only while it runs, so it lingers until they have been fetched.
    """
    pause = 0.2
    while cluster.shell(pod, scripts.HAS_FINISHED) is None:
        if await_end(pause):
            return
        pause = min(pause * 1.5, _LONGEST_PAUSE)
    fetch()
    while not await_end(0):
        cluster.shell(pod, scripts.LET_END)
        await_end(_LONGEST_PAUSE)


def _fetch(cluster: Cluster, pod: str, source: str, target: Path, largest: float) -> None:
    """Copy a folder here. Files of more than `largest` bytes arrive empty."""
    command = ["sh", "-c", scripts.PYTHON, _PACK, source, str(largest)]
    try:
        with tempfile.TemporaryFile(dir=target) as spool:
            problem = cluster.connection.run_into(spool, pod, command)
            if problem is None:
                spool.seek(0)
                with tarfile.open(fileobj=spool) as archive:
                    archive.extractall(target, filter="data")
                return
    except ClusterError as error:
        raise troubles.failure_after(error, _NOT_FETCHED) from None
    except (OSError, tarfile.TarError) as error:
        problem = str(error)
    remedy = "Check that its image has Python, or have it write to a volume of the template."
    raise Failure(_NOT_FETCHED, evidence=problem, remedy=remedy)
