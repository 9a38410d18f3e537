"""What a comparison finds, and the verdict that follows from it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

PASS = "pass"
REGRESSION = "regression"
CANT_JUDGE = "can't judge"
# Stands in for a test's id in a remark on the whole run.
THE_RUN = "(the run)"
# In a gate's folder, what --json prints.
VERDICT_FILE = "verdict.json"
_EXIT_CODES = {PASS: 0, REGRESSION: 1, CANT_JUDGE: 2}


@dataclass(frozen=True)
class Size:
    """How large a change is. Larger is worse."""

    value: float
    # A share is written with a % sign, and 0.3 is 30%. Any other size is a plain number.
    is_share: bool = True

    def __str__(self) -> str:
        if self.is_share:
            return f"{100 * self.value:.4g}%"
        return f"{self.value:.4g}"


@dataclass(frozen=True)
class Finding:
    """A change for the worse. It fails the gate unless the policy accepts it."""

    test: str
    change: str
    detail: str
    # The host's doing, so it says nothing about the candidate.
    infrastructure: bool = False
    # The policy's reason for letting it through.
    accepted: str | None = None
    # What `up_to:` in the policy bounds. An entry with `up_to:` accepts no finding without one.
    size: Size | None = None
    # For a finding about speed, the name of the benchmark.
    benchmark: str | None = None


@dataclass(frozen=True)
class Figure:
    """A number from both runs, shown whether or not it gates."""

    test: str
    name: str
    base: float
    new: float
    # Shown in place of the relative change.
    note: str = ""


class LaunchFigure(Figure):
    """A figure of a server or a job, which is the same for all the tests that share it."""


@dataclass(frozen=True)
class Caution:
    """A warning about a test. It leaves the verdict alone."""

    test: str
    text: str


@dataclass(frozen=True)
class Doubt:
    """Why a test's evidence is too weak. Short of a regression, the verdict is "can't judge"."""

    test: str
    text: str


@dataclass(frozen=True)
class NotJudged:
    """Something that the verdict says nothing about. It is listed next to the verdict."""

    test: str
    text: str


@dataclass(frozen=True)
class Unsettled:
    """Another round of a test's benchmarks could change the verdict."""

    test: str


@dataclass(frozen=True)
class SavedLog:
    """A server's log, or the folder of its compiler's files."""

    # Such as "baseline".
    label: str
    path: str


@dataclass(frozen=True)
class Evidence:
    """Where to go on from one test's findings."""

    test: str
    # The lines of a server's log that show the failure, with its first real exception.
    error: str | None
    logs: tuple[SavedLog, ...]
    repeat: str | None


Remark = Finding | Figure | Caution | Doubt | NotJudged | Unsettled


@dataclass
class Comparison:
    """All that the comparison of two runs found."""

    simulated: bool
    findings: list[Finding] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    # What, its old version and its new one.
    versions: list[tuple[str, str, str]] = field(default_factory=list)
    # The same, for an image's packages that are neither Neuron's nor the server's.
    other_versions: list[tuple[str, str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Why there is no verdict.
    doubts: list[str] = field(default_factory=list)
    not_judged: list[NotJudged] = field(default_factory=list)
    # The number of Neuron tests that passed in both runs, and met the candidate.
    compared: int = 0
    # The tests whose speed looks worse, or is unclear, for a reason that may pass.
    worth_measuring_again: list[str] = field(default_factory=list)
    # For each test with a standing finding, where the reports' places are known.
    evidence: list[Evidence] = field(default_factory=list)

    def add(self, remarks: Iterable[Remark]) -> None:
        """Files each remark under its kind."""
        for remark in remarks:
            if isinstance(remark, Finding):
                self.findings.append(remark)
            elif isinstance(remark, Figure):
                self.figures.append(remark)
            elif isinstance(remark, Caution):
                self.warnings.append(f"{remark.test}: {remark.text}")
            elif isinstance(remark, Doubt):
                self.doubts.append(f"{remark.test}: {remark.text}")
            elif isinstance(remark, Unsettled):
                self.worth_measuring_again.append(remark.test)
            else:
                self.not_judged.append(remark)

    @property
    def standing(self) -> list[Finding]:
        """The findings that the policy does not accept."""
        return [finding for finding in self.findings if not finding.accepted]

    @property
    def verdict(self) -> str:
        if self.doubts:
            return CANT_JUDGE
        if self.standing:
            return REGRESSION
        return PASS

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.verdict]
