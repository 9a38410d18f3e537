"""Puts what the plugin knows about a test on pytest's report of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pytest

from pytest_neuron.backend.allocator import HostInfo
from pytest_neuron.core.values import worst
from pytest_neuron.errors import (
    EngineError,
    LeaseError,
    NeuronError,
    ServerFault,
)
from pytest_neuron.serving.history import Wrong
from pytest_neuron.serving.judge import Fault
from pytest_neuron.util.files import printable
from pytest_neuron.util.ranges import format_ids

if TYPE_CHECKING:
    from pytest_neuron.serving.stack import Stack
    from pytest_neuron.serving.supervisor import Supervisor


@dataclass
class Facts:
    """What the plugin knows about the test that is running."""

    stacks: list[Stack] = field(default_factory=list)
    supervisors: list[Supervisor] = field(default_factory=list)
    # Why the host can't serve it.
    skipped: str | None = None
    # For its cores, in seconds.
    waited: float = 0.0
    # Its servers, jobs, containers and recording fixtures, as the report has them.
    used: dict[str, object] = field(default_factory=dict)

    @property
    def cores(self) -> list[int]:
        return sorted(core for stack in self.stacks for core in stack.allocation.devices.cores)

    @property
    def release(self) -> str | None:
        return worst(stack.allocation.verdict for stack in self.stacks)


def annotate(
    report: pytest.TestReport,
    call: pytest.CallInfo[None],
    facts: Facts,
    faults: Sequence[Fault] = (),
) -> None:
    """Fails a phase that had faults, explains a failure, and attaches the facts for the report."""
    error = call.excinfo.value if call.excinfo else None
    if faults or isinstance(error, ServerFault):
        # Neither xfail nor a skip may hide them.
        report.outcome = "failed"
        vars(report).pop("wasxfail", None)
    if report.failed:
        _explain(report, call, facts, faults)

    wrongs = {fault.wrong for fault in faults}
    cause, category = _cause_of(error, facts, has_died=Wrong.DEATH in wrongs)
    if report.failed and cause is None:
        cause, category = _add_outage(report, facts) or (None, category)
    hardware_skip = None
    if report.skipped and facts.skipped and facts.skipped in str(report.longrepr):
        hardware_skip = facts.skipped
    on_cores = report.duration
    if report.when == "setup":
        on_cores = max(0.0, on_cores - facts.waited)
    # Custom attributes travel to xdist's controller, if they are plain data.
    vars(report)["neuron"] = {
        "hardware_skip": hardware_skip,
        "cores": facts.cores,
        "on_cores": on_cores,
        **facts.used,
        "release": facts.release,
        "is_leak": Wrong.LEAK in wrongs,
        "cause": cause,
        "category": category,
    }


def _cause_of(
    error: BaseException | None, facts: Facts, has_died: bool
) -> tuple[str | None, str | None]:
    """The cause of one of the plugin's own errors, and its category."""
    if isinstance(error, LeaseError):
        return "cores-unavailable", "infrastructure"
    if isinstance(error, EngineError):
        return "engine-unavailable", "infrastructure"
    diagnoses = []
    if has_died:
        diagnoses = [supervisor.diagnostics.diagnosis for supervisor in facts.supervisors]
    elif isinstance(error, NeuronError):
        diagnoses = [getattr(error, "diagnosis", None)]
    for diagnosis in diagnoses:
        if diagnosis:
            return diagnosis.cause, diagnosis.category
    return None, None


def _add_outage(report: pytest.TestReport, facts: Facts) -> tuple[str, str | None] | None:
    """Tell if a failed test's server is out of reach, and give that as the cause."""
    for supervisor in facts.supervisors:
        workload = supervisor.status.workload
        outage = workload.outage() if workload else None
        if outage:
            text = printable(f"{outage.evidence}\n{outage.remedy}")
            report.sections.append((f"{supervisor.name} {outage}", text))
            return outage.cause, outage.category
    return None


def _explain(
    report: pytest.TestReport, call: pytest.CallInfo[None], facts: Facts, faults: Sequence[Fault]
) -> None:
    """Add what became of a failed test's servers. This stops none of them."""
    error = call.excinfo.value if call.excinfo else None
    is_ours = isinstance(error, NeuronError) and call.when != "call"
    was_a_skip = isinstance(report.longrepr, tuple)
    if is_ours or was_a_skip:
        report.longrepr = f"{type(error).__name__}: {error}"
    for fault in faults:
        text = printable(fault.text)
        if text not in str(error):
            _add_fault(report, fault.wrong, text)
    for supervisor in facts.supervisors:
        supervisor.diagnostics.keep_log()
        if call.when == "call" and not supervisor.status.failure:
            _add_whereabouts(report, supervisor)


def _add_fault(report: pytest.TestReport, wrong: Wrong, text: str) -> None:
    add_section = getattr(report.longrepr, "addsection", None)
    if add_section is None:
        report.longrepr = f"{report.longrepr}\n{text}"
    elif wrong is Wrong.DEATH:
        add_section("a server died during this test", text)
    else:
        add_section("the plugin found a fault during this test", text)


def _add_whereabouts(report: pytest.TestReport, supervisor: Supervisor) -> None:
    context = supervisor.context
    if context.log.unavailable:
        return
    text = f"log:     {context.log.path}"
    by_hand = supervisor.diagnostics.save_script()
    if by_hand:
        text += f"\nby hand: {by_hand}"
    report.sections.append((f"{context.name} on {context.portion.devices}", text))


def add_properties(item: pytest.Item, host: HostInfo, facts: Facts) -> None:
    """For JUnit. Not through `record_property`, which warns under the default JUnit family."""
    properties: list[tuple[str, object]] = [
        ("simulated", str(host.simulated).lower()),
        ("instance_type", host.instance_type),
        ("driver_version", host.driver_version),
        ("cores", format_ids(facts.cores)),
        ("release", facts.release),
    ]
    for supervisor in facts.supervisors:
        properties += _properties_of(supervisor)
    theirs = [pair for pair in item.user_properties if not str(pair[0]).startswith("neuron_")]
    ours = [(f"neuron_{name}", str(value)) for name, value in properties if value]
    item.user_properties[:] = theirs + ours


def _properties_of(supervisor: Supervisor) -> list[tuple[str, object]]:
    seconds = supervisor.status.load_seconds
    diagnosis = supervisor.diagnostics.diagnosis
    return [
        ("server", supervisor.name),
        ("image", supervisor.launch.image_name),
        ("load_seconds", seconds and f"{seconds:.2f}"),
        ("cause", diagnosis and diagnosis.cause),
        *supervisor.diagnostics.selected.known().items(),
    ]
