"""Reads what a bundle is about: a gate's findings, or the failures of one run."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from pytest_neuron.core.records import Report
from pytest_neuron.diagnosis.causes import INFRASTRUCTURE
from pytest_neuron.errors import InputError
from pytest_neuron.gate.again import BASELINE, CANDIDATE
from pytest_neuron.gate.compare import compare
from pytest_neuron.gate.evidence import StoredRun
from pytest_neuron.gate.policy import Policy
from pytest_neuron.gate.report import FAILED, LIMIT_MB, load
from pytest_neuron.gate.result import THE_RUN, VERDICT_FILE, Finding
from pytest_neuron.util.files import read_bytes


@dataclass(frozen=True)
class Case:
    """What went wrong, the most telling first, and the runs that show it."""

    findings: list[Finding]
    new: StoredRun
    # None for a run that was compared with no other.
    base: StoredRun | None = None

    @property
    def runs(self) -> list[StoredRun]:
        return [run for run in (self.new, self.base) if run]


def read_case(source: Path) -> Case:
    """Reads a gate's folder, or a run's report."""
    if source.is_dir():
        case = _of_a_gate(source)
    else:
        report = load(source)
        case = Case(_failures_of(report), StoredRun("run", report, source))
    if not case.findings:
        raise InputError(f"{source} has no finding and no failed test, so there is nothing to file")
    case.findings.sort(key=lambda one: (one.infrastructure, not case.new.used_by(one.test)))
    return case


def _of_a_gate(folder: Path) -> Case:
    runs = []
    for side in (CANDIDATE, BASELINE):
        path = folder / f"{side}.json"
        if not path.exists():
            raise InputError(
                f"{folder} has no {path.name}; give the folder of a gate that ran both sides, "
                "or the report of one run"
            )
        runs.append(StoredRun(side, load(path), path))
    new, base = runs
    if (folder / VERDICT_FILE).exists():
        findings = _findings_in(folder / VERDICT_FILE)
    else:
        findings = compare(base.report, new.report, Policy()).findings
    if findings:
        return Case([finding for finding in findings if not finding.accepted], new, base)
    # A run that was cut short is compared with nothing.
    return Case(_failures_of(new.report), new, base)


def _findings_in(path: Path) -> list[Finding]:
    """They were judged with the policy and the history, which may be elsewhere now."""
    import msgspec

    try:
        verdict = json.loads(read_bytes(path, "gate's verdict", LIMIT_MB))
        return msgspec.convert(verdict["findings"], list[Finding])
    except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(
            f"{path} is damaged ({error}); `pytest-neuron gate --step judge` writes it again"
        ) from None


def _failures_of(report: Report) -> list[Finding]:
    failures = [
        Finding(
            test["id"],
            test["cause"] or "failing",
            _first_line(test["message"] or test["outcome"]),
            infrastructure=test["category"] == INFRASTRUCTURE,
        )
        for test in report["tests"]
        if test["outcome"] in FAILED
    ]
    failures += [Finding(THE_RUN, "leak", _first_line(text)) for text in report["leaks"]]
    failures += [Finding(THE_RUN, "problem", _first_line(text)) for text in report["problems"]]
    return failures


def _first_line(text: str) -> str:
    return text.partition("\n")[0]
