"""A keeper's servers: its lease, its launch, and what a mirror may ask about them."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from pytest_neuron.backend.backend import Backend
from pytest_neuron.core.readiness import Failure
from pytest_neuron.core.runtime import Endpoint, Health, StoredFile
from pytest_neuron.core.values import Constraints, Placement, Sighting
from pytest_neuron.errors import InputError, ServerFault
from pytest_neuron.keeping.log_index import LogIndex, whole_lines
from pytest_neuron.keeping.messages import Leased, LeaseOutcome, News, Prepared, User
from pytest_neuron.keeping.registry import KeeperRegistry
from pytest_neuron.kinds.http import HTTPServer
from pytest_neuron.kinds.spec import Spec
from pytest_neuron.serving.judge import RunPolicy, judge
from pytest_neuron.serving.reuse import fingerprint_of
from pytest_neuron.serving.server import LoadError
from pytest_neuron.serving.start import start
from pytest_neuron.serving.status import ServerState
from pytest_neuron.serving.supervisor import Supervisor
from pytest_neuron.util.fingerprints import Fingerprint
from pytest_neuron.util.redaction import redact

_MOST_LOG_AT_ONCE = 1 << 20
_MOST_START_AT_ONCE = 1 << 22
# A reply can overtake the log, so a start's last lines get this long to arrive.
_QUIET = 0.1
_LONGEST_LAG = 0.5


class KeptLaunch:
    """Making it waits for the spec's cores."""

    def __init__(self, spec: Spec, constraints: Constraints, backend: Backend, label: str) -> None:
        self._spec = spec
        self._backend = backend
        stack = backend.open(spec, None, constraints, label).server
        assert stack
        self._stack = stack
        self._allocation = stack.allocation
        self._fingerprint: Fingerprint | None = None
        self.servers: list[KeptServer] = []

    def leased(self) -> Leased:
        allocation = self._allocation
        return Leased(allocation.id, allocation.devices, allocation.environment, allocation.waited)

    def launch(self) -> None:
        """Run its jobs, and begin the start."""
        # Before the start, so that a file which is edited during the load counts as changed.
        self._fingerprint = self._take_fingerprint(os.environ)
        supervisors = self._stack.prepare(self._spec)
        self.servers = [KeptServer(supervisor) for supervisor in supervisors]
        self._refuse_faulty_jobs([one for one in self._stack.supervisors if one not in supervisors])
        # The mirrors hear of a failure, and word it.
        with contextlib.suppress(LoadError):
            start(self._spec, supervisors, wait=False)

    def _refuse_faulty_jobs(self, jobs: list[Supervisor]) -> None:
        """The job that makes a model has no mirror, so no run would judge it."""
        faults = [fault for job in jobs for fault in judge(job.history, RunPolicy())]
        if faults:
            self.servers = []
            raise ServerFault("\n".join(fault.text for fault in faults))

    def _take_fingerprint(self, environ: Mapping[str, str]) -> Fingerprint:
        preparer = self._backend.preparer_for(self._spec)
        ours = [os.path.realpath(KeeperRegistry().path)]
        return fingerprint_of(self._spec, preparer, self._allocation, environ, except_for=ours)

    @property
    def age(self) -> float | None:
        """The seconds since its servers were started. None before that."""
        if not self.servers:
            return None
        return time.monotonic() - self.servers[0].supervisor.status.began

    def why_lost(self) -> str | None:
        """Why it is not worth keeping."""
        if not self.servers:
            return "it was never started"
        for server in self.servers:
            status = server.supervisor.status
            if status.failure:
                return "it died" if status.has_loaded else "it failed to load"
            if status.state is ServerState.STOPPED:
                return "a test stopped it"
        return None

    def describe_death(self) -> str | None:
        """For one that no run has seen."""
        for server in self.servers:
            diagnostics = server.supervisor.diagnostics
            if server.supervisor.status.failure:
                headline = diagnostics.explain().partition("\n")[0]
                text = f"{self.why_lost()} while no test used it: {headline}"
                if diagnostics.diagnosis and diagnostics.diagnosis.cause:
                    text += f" [{diagnostics.diagnosis.cause}]"
                return text
        return None

    def why_stale(self, user: User) -> str | None:
        assert self._fingerprint
        try:
            change = self._fingerprint.change_to(self._take_fingerprint(user.variables))
        except (InputError, OSError) as error:
            return f"its files can't be checked: {error}"
        if change:
            return change
        for server in self.servers:
            loss = server.log_loss()
            if loss:
                return f"part of its log is lost: {loss}"
            supervisor = server.supervisor
            should_answer = supervisor.status.has_loaded and not supervisor.spec._is_job
            why = supervisor.why_not_ready() if should_answer else None
            if why:
                return f"it no longer answers: {why}"
        return None

    def close(self) -> LeaseOutcome:
        return LeaseOutcome(self._stack.close(), self._allocation.verdict)


class KeptServer:
    """One server of a keeper, and what its mirror may ask about it."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self._status = supervisor.status
        self._launch = supervisor.launch
        self._portion = supervisor.portion
        self._log = supervisor.log
        self._index = LogIndex(supervisor.log)
        # The size of its log when a test was first given it.
        self._start_size: int | None = None
        self._signs_of_readiness = ""
        self._secrets_at_the_start = set(redact.secrets)

    def prepared(self) -> Prepared:
        """What a mirror is made from, at the beginning of each use."""
        launch = self._launch
        context = self.supervisor.context
        output = launch.output
        if context.spec._job():
            output = Path(context.kind.spec.model)
        use_offset = 0
        if self._start_size is not None:
            self._log.end_line()
            use_offset = self._log.size
        return Prepared(
            tag=launch.tag,
            holder=context.name,
            devices=self._portion.devices,
            on_the_host=self._portion.on_the_host,
            image=launch.image,
            software_id=launch.software_id,
            has_stand_ins=launch.has_stand_ins,
            listen_on=launch.listen_on,
            workspace=launch.workspace,
            volumes=launch.volumes,
            ports=launch.ports,
            env=launch.env,
            output=output,
            start_size=self._start_size or 0,
            is_start_masked=self._secrets_at_the_start.issuperset(redact.secrets),
            signs_of_readiness=self._signs_of_readiness,
            use_offset=use_offset,
        )

    def read_start(self, offset: int) -> bytes:
        """The next piece of its start's log. It ends at a line's end where it can."""
        assert self._start_size
        piece = self._log.read(offset, min(self._start_size - offset, _MOST_START_AT_ONCE))
        return piece[: piece.rfind(b"\n") + 1] or piece

    def lines_matching(self, pattern: re.Pattern[str]) -> str:
        return self._index.lines_matching(pattern)

    def news(self, offset: int) -> Iterator[News]:
        """The log from an offset and what follows, up to the exit. There is news every second."""
        status = self._status
        log = self._log
        sent = offset
        while True:
            state = status.state
            exit = status.exit
            failure = status.failure
            if exit and not failure and status.state is ServerState.STOPPED:
                # A mirror that asked for this stop takes no notice.
                ended = Failure("was stopped, since its keeper was told to end")
                exit = dataclasses.replace(exit, failure=ended)
            endpoints = self._endpoints()
            while log.size - sent > _MOST_LOG_AT_ONCE:
                yield News(log.read(sent, _MOST_LOG_AT_ONCE))
                sent += _MOST_LOG_AT_ONCE
            size = log.size
            yield News(log.read(sent, size - sent), endpoints, exit, failure, self.log_loss())
            sent = size
            if exit:
                return
            self._await_change(sent, state)

    def log_loss(self) -> str | None:
        """Why a mirror can't be given the whole log."""
        size = self._log.size
        if self._log.problem:
            return f"its keeper could not save it ({self._log.problem})"
        if size and not self._log.read(size - 1, 1):
            return "its keeper's file was cut short"
        return None

    def _await_change(self, size: int, state: ServerState) -> None:
        status = self._status

        def has_changed() -> bool:
            return self._log.size != size or status.state is not state or status.exit is not None

        # Only the log wakes this wait.
        for _ in range(20):
            if self._log.wait_until(has_changed, 0.05):
                return

    def _endpoints(self) -> dict[int, Endpoint] | None:
        workload = self._status.workload
        if workload is None or not self._status.has_loaded:
            return None
        return {port: workload.endpoint(port) for port in self._launch.ports}

    def hand_over(self) -> tuple[float | None, bool]:
        """Note that a test gets it, so that no later line of its log counts as its start's.

        Returns how long the load took, and whether an earlier start had filled the cache.
        """
        if self._start_size is None:
            self._log.wait_quiet(_QUIET, _LONGEST_LAG)
            self._start_size = self._log.size
            self._signs_of_readiness = self._find_signs_of_readiness()
        return self._status.load_seconds, self.supervisor.context.cache.was_warm

    def _find_signs_of_readiness(self) -> str:
        spec = self.supervisor.spec
        patterns = [self.supervisor.kind.last_line_of_a_start]
        if isinstance(spec, HTTPServer) and spec.ready_log:
            patterns.append(re.compile(spec.ready_log, re.MULTILINE))
        matches = [next(self._log.find_all(one), None) for one in patterns if one]
        return "".join(whole_lines(found) for found in matches if found)

    # Its launch.

    def seen(self, text: str) -> str:
        return self._launch.seen(text)

    def packages(self) -> dict[str, str]:
        return self._launch.packages()

    def as_script(self) -> str:
        return self._launch.as_script()

    def as_portable_script(self) -> str:
        return self._launch.as_portable_script()

    def current_folder(self) -> str:
        return self._launch.current_folder()

    def compile_folder(self) -> str:
        return self._launch.compile_folder()

    # Its workload. None means "can't tell".

    def has_exited(self) -> bool:
        workload = self._status.workload
        return workload is not None and workload.wait(0) is not None

    def listens_alone(self, port: int) -> bool | None:
        workload = self._status.workload
        return workload.listens_alone(port) if workload else None

    def processes(self) -> dict[int, str] | None:
        workload = self._status.workload
        return workload.processes() if workload else None

    def read_file(self, path: str) -> bytes | None:
        workload = self._status.workload
        return workload.read_file(path) if workload else None

    def list_files(self, path: str, depth: int, seconds: float) -> list[StoredFile] | None:
        workload = self._status.workload
        return workload.list_files(path, depth, seconds) if workload else None

    def read_part(self, path: str, start: int, size: int) -> bytes | None:
        workload = self._status.workload
        return workload.read_part(path, start, size) if workload else None

    def health(self) -> Health | None:
        workload = self._status.workload
        return workload.health() if workload else None

    # Its cores.

    def sighting(self) -> Sighting:
        workload = self._status.workload
        if workload and self._status.is_running:
            self._portion.glance(workload, self._launch.pinned_cores)
        return self._portion.sighting

    def observe(self) -> Placement | None:
        workload = self._status.workload
        return self._portion.observe(workload, self._launch.pinned_cores) if workload else None

    def describe_holder(self) -> str | None:
        return self._portion.describe_holder()

    def describe_fault(self) -> str | None:
        return self._portion.describe_fault()

    def list_devices(self, fresh: bool) -> str | None:
        return self._portion.list_devices(fresh)
