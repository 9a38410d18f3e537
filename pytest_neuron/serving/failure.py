"""Words a server's failure. Nothing here changes anything."""

from __future__ import annotations

import dataclasses
import re
import time
from dataclasses import dataclass
from pathlib import Path

from pytest_neuron.core.readiness import Failure, Reason
from pytest_neuron.core.runtime import Exit, Workload
from pytest_neuron.diagnosis.causes import INFRASTRUCTURE
from pytest_neuron.diagnosis.layout import layout, rows_of
from pytest_neuron.diagnosis.scanner import Diagnosis, Scanner, diagnosis_of
from pytest_neuron.diagnosis.versions import known_conflict, runtime_version
from pytest_neuron.serving.phases import QUEUED
from pytest_neuron.serving.status import ServerContext, Status
from pytest_neuron.util.procs import all_pids, command_line
from pytest_neuron.util.ranges import format_ids

_RUNTIME_VERSION = re.compile(r"NRT version: ([0-9.]{3,30})")
_RUNTIME_START = re.compile(r"nrt_init|Runtime could not be initialized")
_COMPILER = re.compile(r"\bneuronx-cc\b.* compile\b|walrus_driver")
_LOCK_WAIT = "Another process must be compiling"
_KILLED = 137


@dataclass(frozen=True)
class FailureSnapshot:
    """A failed server before its stop, whose own traces in the log would look like a cause."""

    failure: Failure
    headline: str
    phase: str
    from_log: Diagnosis
    compiler_runs: bool


def take_snapshot(context: ServerContext, status: Status, scanner: Scanner) -> FailureSnapshot:
    failure = status.failure
    assert failure
    if failure.reason is Reason.TIMED_OUT and status.workload:
        failure = status.workload.outage() or failure
    log = context.log
    phase = context.phases.current
    log.wait_quiet(quiet=0.1, at_most=0.4)
    with log.paused():
        from_log = scanner.diagnose(failed=True)
    exit = status.exit if failure.reason is Reason.EXITED else None
    if exit and from_log.cause is None:
        from_log = _with_signal(from_log, exit)
    headline = f"{context.name} {_describe_exit(exit) if exit else failure}"
    if status.has_loaded:
        headline += " after it was ready"
    waits = any(_LOCK_WAIT in line for line in log.tail(3))
    return FailureSnapshot(
        failure, headline, phase, from_log, waits and compiler_runs(status.workload)
    )


def _describe_exit(exit: Exit) -> str:
    if exit.code is None:
        return "was removed from outside"
    return f"exited with code {exit.code}"


def _with_signal(diagnosis: Diagnosis, exit: Exit) -> Diagnosis:
    if exit.code is None or exit.code <= 128:
        return diagnosis
    # Any SIGKILL looks the same, but nobody here sent this one.
    cause = "host-out-of-memory" if exit.code == _KILLED else "worker-crash"
    fact = f"it was ended by signal {exit.code - 128}, and not by the plugin"
    return _adding(diagnosis, fact, cause)


def compiler_runs(workload: Workload | None) -> bool:
    """In this server, or anywhere that this process can see."""
    commands = [command_line(pid) for pid in all_pids()]
    if workload:
        commands += (workload.processes() or {}).values()
    return any(map(_COMPILER.search, commands))


def diagnose(snapshot: FailureSnapshot, context: ServerContext, status: Status) -> Diagnosis:
    """The failure's own cause; or the log's, with what only a live run can know."""
    failure = snapshot.failure
    # The log may have told of the effect before the runtime found the cause.
    if status.exit and status.exit.failure and status.exit.failure.cause:
        failure = status.exit.failure
    if failure.category:
        return Diagnosis(failure.cause, failure.evidence, failure.remedy, failure.category)
    if failure.cause:
        return diagnosis_of(failure.cause, failure.evidence)
    if failure.remedy:
        return Diagnosis(None, failure.evidence, failure.remedy, INFRASTRUCTURE)
    diagnosis = _with_live_facts(snapshot, context, status.exit)
    if diagnosis.cause is not None:
        return diagnosis
    launch = context.launch
    if launch.url and failure.reason is Reason.TIMED_OUT:
        usual = "If it is still loading, give the spec a longer load_timeout."
        return dataclasses.replace(diagnosis, remedy=status.not_ready.remedy or usual)
    remedy = diagnosis.remedy
    if failure.reason is Reason.TIMED_OUT and not snapshot.compiler_runs:
        usual = f"If it was only slow, raise {context.kind.time_limit}."
        remedy = status.not_ready.remedy or usual
    ran_in_workspace = launch.workspace and not (launch.image or context.spec.workdir)
    if ran_in_workspace and "No such file" in "".join(context.log.tail(5)):
        remedy = "It ran in an empty folder of its own: give full paths, or set workdir."
    return dataclasses.replace(diagnosis, remedy=remedy)


def _with_live_facts(
    snapshot: FailureSnapshot, context: ServerContext, exit: Exit | None
) -> Diagnosis:
    diagnosis = snapshot.from_log
    fault = context.portion.describe_fault()
    if fault:
        return _adding(diagnosis, f"the driver reports {fault}", "hardware-error")
    if exit and exit.out_of_memory:
        fact = "the engine reports that the kernel killed it for memory"
        return _adding(diagnosis, fact, "host-out-of-memory")
    if diagnosis.cause == "cores-unavailable":
        nobody = "nobody holds the cores now; did the server's own workers compete for them?"
        return _adding(diagnosis, context.portion.describe_holder() or nobody)
    waits = [line for line in context.log.tail(3) if _LOCK_WAIT in line]
    # A server that has exited was not stuck behind the lock.
    has_exited = snapshot.failure.reason is Reason.EXITED
    is_stuck = bool(waits) and diagnosis.cause is None and not has_exited
    if diagnosis.cause == "stale-compile-lock" or is_stuck:
        return _of_a_compile_lock(waits[-1:], snapshot.compiler_runs)
    return _with_version_conflict(diagnosis, context)


def _adding(diagnosis: Diagnosis, fact: str, cause: str | None = None) -> Diagnosis:
    evidence = f"{fact}\n{diagnosis.evidence}".strip()
    if cause:
        return diagnosis_of(cause, evidence)
    return dataclasses.replace(diagnosis, evidence=evidence)


def _of_a_compile_lock(lines: list[str], is_live: bool) -> Diagnosis:
    if not is_live:
        return diagnosis_of("stale-compile-lock", "\n".join(["no compiler is running", *lines]))
    evidence = "\n".join(["it waits for a compiler that is running", *lines])
    remedy = "The lock is live, so leave it. Raise the load timeout, or compile beforehand."
    return Diagnosis(None, evidence, remedy)


def _with_version_conflict(diagnosis: Diagnosis, context: ServerContext) -> Diagnosis:
    devices = context.launch.devices
    packages = context.launch.known_packages or {}
    logged = next(context.log.find_all(_RUNTIME_VERSION), None)
    runtime = logged[1] if logged else runtime_version(context.launch.image_name, packages)
    conflict = known_conflict(devices.driver_version, runtime, devices.family)
    if not conflict:
        return diagnosis
    # The pair fails in nrt_init. Any other failure has its own cause.
    is_vague = diagnosis.cause in (None, "worker-crash", "device-init-failure")
    if is_vague and any(context.log.find_all(_RUNTIME_START)):
        return _adding(diagnosis, conflict, "driver-runtime-mismatch")
    return _adding(diagnosis, f"note: {conflict}")


def _where(context: ServerContext) -> list[tuple[str, str]]:
    launch = context.launch
    if launch.url:
        return [("url", launch.url), *launch.facts.items()]
    image = launch.image.name if launch.image else "none (a host process)"
    devices = launch.devices
    cores = (f"{devices.accelerator.core}s", format_ids(devices.cores))
    return [("image", image), *launch.facts.items(), cores]


def describe(
    snapshot: FailureSnapshot,
    diagnosis: Diagnosis,
    context: ServerContext,
    status: Status,
    by_hand: str,
    compiler_files: Path | None,
) -> str:
    """The message of a failure. `by_hand` is the command that repeats it, or nothing."""
    log = context.log
    rows = _where(context)
    rows.append(("phase", f"{snapshot.phase}, after {time.monotonic() - status.began:.1f} s"))
    if snapshot.failure.reason is Reason.TIMED_OUT and snapshot.phase != QUEUED:
        rows.append(("probe", status.not_ready.text))
    if not (diagnosis.evidence or snapshot.failure.remedy or log.unavailable):
        diagnosis = dataclasses.replace(diagnosis, evidence="no line of the log explains it")
    rows += [(name, str(text)) for name, text in rows_of(diagnosis)]
    if snapshot.failure.remedy and not snapshot.failure.cause:
        rows = [row for row in rows if row[0] != "cause"]  # the headline has it
    if diagnosis.cause is None:
        rows.append(("log ends", "\n".join(log.tail(5))))
    if not log.unavailable:
        rows.append(("log", f"not saved ({log.problem})" if log.problem else str(log.path)))
    if compiler_files:
        rows.append(("compiler", str(compiler_files)))
    rows.append(("by hand", by_hand))
    return log.redact(layout(snapshot.headline, rows))
