"""Runs a job to its end, or reuses what an earlier run of it made."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import logging
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from pytest_neuron.core.allocator import Allocation
from pytest_neuron.core.events import ServerChanged, Warned
from pytest_neuron.core.readiness import Failure
from pytest_neuron.diagnosis.scanner import Diagnosis
from pytest_neuron.errors import LeaseError, NeuronError, hide_expected
from pytest_neuron.kinds.job import Job
from pytest_neuron.serving import against
from pytest_neuron.serving.history import StartEnded
from pytest_neuron.serving.judge import RunPolicy, is_faultless
from pytest_neuron.serving.outputs import Finished
from pytest_neuron.serving.preparation import Preparer
from pytest_neuron.serving.reuse import fingerprint_of, fingerprint_of_output, setting_of
from pytest_neuron.serving.server import Server
from pytest_neuron.serving.supervisor import Supervisor
from pytest_neuron.util.files import decode
from pytest_neuron.util.fingerprints import Fingerprint
from pytest_neuron.util.frozen import thaw
from pytest_neuron.util.redaction import is_secret, redact

__tracebackhide__ = hide_expected

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobResult:
    """What a job left. `exit_code` is None if it could not be started."""

    exit_code: int | None
    output: Path
    logs: str = field(repr=False)


class JobError(NeuronError):
    """A job failed, or ran out of time. `diagnosis` says why, and `result` has its log."""

    def __init__(self, message: str, result: JobResult, diagnosis: Diagnosis) -> None:
        super().__init__(message)
        self.result = result
        self.diagnosis = diagnosis


class JobRun:
    """One request for a job's result."""

    def __init__(
        self,
        job: Job,
        preparer: Preparer,
        allocation: Allocation,
        prepare: Callable[[Path], Supervisor],
        against: Server | None,
    ) -> None:
        """`prepare` takes cores of the allocation for the job, given the folder for its output."""
        self._job = job
        self._preparer = preparer
        self._outputs = preparer.outputs
        self._allocation = allocation
        self._prepare = prepare
        self._against = against

    def result(self, is_a_model: bool) -> JobResult:
        """Raises `JobError`."""
        job = self._job
        against.check(job, self._against)
        if not (job.cache or is_a_model):
            tag = self._allocation.new_tag()
            attempt = self._outputs.begin(self._outputs.folder_of(tag, False), tag)
            return self._run(attempt)[0]

        folder = self._outputs.folder_of(self._key(), job.cache)
        with contextlib.ExitStack() as turn:
            self._await_turn(folder, turn)
            # Before the job, so that a file which is edited while it runs counts as changed.
            inputs = fingerprint_of(job, self._preparer, self._allocation, os.environ)
            earlier = self._outputs.finished(folder)
            if earlier and self._may_reuse(earlier, folder, inputs):
                return self._reuse(earlier, folder)
            return self._run_and_record(folder, inputs, is_a_model)

    def _may_reuse(self, earlier: Finished, folder: Path, inputs: Fingerprint) -> bool:
        """If not, the summary says why."""
        if self._preparer.settings.suite.clears_cache and earlier.run != self._outputs.run:
            return False
        reason = earlier.inputs.change_to(inputs)
        if reason is None:
            edit = earlier.output.change_to(fingerprint_of_output(folder / earlier.tag / "out"))
            reason = edit and f"its output is not as it left it: {edit}"
        if reason:
            text = redact(f"{self._job} is run again: {reason}")
            self._preparer.reporter.emit(Warned(text, at_once=True))
        return reason is None

    def _run_and_record(self, folder: Path, inputs: Fingerprint, is_a_model: bool) -> JobResult:
        tag = self._allocation.new_tag()
        result, supervisor = self._run(self._outputs.begin(folder, tag), is_a_model)
        if is_a_model:
            self._check_not_empty(result)
        policy = RunPolicy.of(self._preparer.settings)
        if not is_faultless(supervisor.history, supervisor.stop(), policy):
            # Its test fails for that. With a record, the next run would pass.
            return result
        output = fingerprint_of_output(result.output)
        record = supervisor.diagnostics.record()
        finished = Finished(tag, self._outputs.run, time.time(), inputs, output, record)
        self._outputs.finish(folder, finished)
        return result

    def _check_not_empty(self, result: JobResult) -> None:
        if not any(result.output.iterdir()):
            problem = f"{self._job} exited with code 0, but wrote nothing to {{out}}"
            remedy = "Have its command save the model there."
            raise JobError(f"{problem}. {remedy}", result, Diagnosis(None, problem, remedy))

    def _key(self) -> str:
        """Equal for jobs that would make the same output from the same files."""
        job = self._job
        env = {name: value for name, value in job.env.items() if not is_secret(name)}
        same_work = dataclasses.replace(job, env=env, timeout=None, load_timeout=None)
        fields = {name: thaw(value) for name, value in vars(same_work).items()}
        devices = self._allocation.devices
        software = self._preparer.software_of(job, self._allocation)
        setting = setting_of(self._preparer.settings, self._preparer.pull(job) is None)
        text = repr((_in_order(fields), software, setting, devices.family, devices.lnc))
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]

    def _await_turn(self, folder: Path, turn: contextlib.ExitStack) -> None:
        job = self._job
        preparer = self._preparer
        # The other may have to wait for the compile cache first.
        limit = 2 * (job.timeout or preparer.load_timeout_of(job))

        def on_wait() -> None:
            preparer.reporter.progress(f"{job}: waiting for another process that runs it")

        try:
            turn.enter_context(self._outputs.turn_at(folder, limit, on_wait))
        except TimeoutError:
            raise LeaseError(
                f"{job} waited {limit:g} s for another process that runs the same job; see "
                "`pytest-neuron status`, or raise the job's timeout"
            ) from None

    def _reuse(self, earlier: Finished, folder: Path) -> JobResult:
        attempt = folder / earlier.tag
        logger.debug("%s: reusing %s", self._job, attempt)
        self._outputs.use(attempt)
        self._report_reuse(earlier)
        logs = ""
        with contextlib.suppress(OSError):
            logs = decode((attempt / "log").read_bytes())
        return JobResult(0, attempt / "out", logs)

    def _report_reuse(self, earlier: Finished) -> None:
        """Give it a row, which claims nothing about this run's cores."""
        record = earlier.record.copy()
        record["id"] = f"{earlier.tag}.reused"
        record["reused"] = True
        record["age_seconds"] = max(time.time() - earlier.ended_at, 0)
        record["cores"] = []
        record["phases"] = {}
        record["took_cores"] = None
        record["cache"] = None
        record["release"] = None
        record["log"] = None
        self._preparer.reporter.emit(ServerChanged(record))

    def _run(self, attempt: Path, is_a_model: bool = False) -> tuple[JobResult, Supervisor]:
        supervisor = self._prepare(attempt / "out")
        if self._against is not None:
            against.connect(supervisor, self._against, self._preparer.runtime)
        if is_a_model and not supervisor.status.failure:
            try:
                supervisor.launch.leave_output_for_a_server(self._preparer.reporter.progress)
            except Failure as failure:
                supervisor.fail(failure)
        supervisor.start()
        supervisor.wait_until_settled()
        supervisor.history.add(StartEnded())
        supervisor.stop(grace=0)

        log = supervisor.log
        status = supervisor.status
        result = JobResult(status.exit.code if status.exit else None, attempt / "out", log.text())
        if not status.has_loaded:
            message = supervisor.diagnostics.explain()
            assert supervisor.diagnostics.diagnosis
            if self._against is not None:
                # The job's own log would only say that a connection broke.
                self._against._assert_alive()
            raise JobError(message, result, supervisor.diagnostics.diagnosis)
        with contextlib.suppress(OSError):
            shutil.copy(log.path, attempt / "log")
        return result, supervisor


def _in_order(value: object) -> object:
    if isinstance(value, dict):
        return sorted((str(name), repr(_in_order(item))) for name, item in value.items())
    return value
