"""Runs a bisect's trials. Each one is a gate of the good image against another."""

from __future__ import annotations

import contextlib
import shutil
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pytest_neuron.bisection.journal import Ends, Journal
from pytest_neuron.bisection.search import Verdict
from pytest_neuron.bisection.symptoms import (
    Symptom,
    describe,
    symptoms_of,
    tests_behind,
    verdict_on,
)
from pytest_neuron.cli.gate import Gate
from pytest_neuron.core.records import Report
from pytest_neuron.errors import NeuronError
from pytest_neuron.gate import report as report_file
from pytest_neuron.gate.again import BASELINE, CANDIDATE
from pytest_neuron.gate.result import PASS, Comparison, Finding
from pytest_neuron.util.files import printable, shorten
from pytest_neuron.util.ranges import count

# An image's name, or what builds an image and keeps it for as long as it is entered.
Source = str | Callable[[], contextlib.AbstractContextManager[str]]


class CantTell(NeuronError):
    """A bisect has ended without a culprit."""


@dataclass(frozen=True)
class Orders:
    """What a bisect was asked to run."""

    # The NAME of NAME=IMAGE.
    name: str
    good: str
    bad: str
    pytest_args: list[str]
    policy: Path | None


@dataclass
class Trial:
    """One gate's result."""

    folder: Path
    result: Comparison
    shown: dict[Symptom, Finding] = field(default_factory=dict)
    # Why it was bad, or skipped.
    why: str = ""


class Trials:
    """Tries images, and keeps the verdicts in the journal."""

    def __init__(self, orders: Orders, journal: Journal) -> None:
        self._orders = orders
        self._journal = journal
        self._progress = journal.progress
        # Whether a trial could not be judged, so that the same command may yet learn more.
        self.has_gaps = False

    @property
    def ends(self) -> Ends:
        assert self._progress.ends
        return self._progress.ends

    def confirm_ends(self) -> None:
        """Learns the bad image's findings, and sees that they show again, and only there."""
        if self._progress.ends:
            return
        good = self._orders.good
        bad = self._orders.bad
        say(f"confirming both ends: {good} against {bad}")
        first = self._gate(bad, tests=[], baseline=None, is_timed=True)
        if not first.shown:
            raise CantTell(f"{_why_nothing_shows(first.result, bad)}; see {first.folder}")
        for finding in first.shown.values():
            say(f"  {describe(finding)}")

        findings = [(symptom, describe(finding)) for symptom, finding in first.shown.items()]
        is_timed = _has_times(first.shown)
        for tests in _selections(first):
            say(f"confirming that it shows again, in {_name_of(tests)}")
            baseline = None if tests or is_timed else first.folder
            again = self._gate(bad, tests, baseline, is_timed)
            sought = [symptom for symptom in first.shown if symptom in again.shown]
            if sought:
                break
        else:
            raise CantTell(f"{bad} did not show the same finding twice; see {again.folder}")
        ends = Ends(tests, sought, findings, baseline=again.folder.name)
        self.confirm(Verdict.GOOD, good, good, ends)
        self._progress.ends = ends
        self._journal.save()

    def verdict(self, key: str, title: str, source: Source) -> Verdict:
        """Tries an image, unless that was done before an interruption."""
        if key in self._progress.verdicts:
            say(f"{title}: {self._progress.verdicts[key].value}, as tried before")
            return self._progress.verdicts[key]
        say(f"trying {title}")
        verdict, trial = self._try(source, self.ends)
        if _is_unjudged(verdict, trial):
            self.has_gaps = True
        else:
            self._progress.verdicts[key] = verdict
            self._journal.save()
        return verdict

    def confirm(
        self, wanted: Verdict, title: str, source: Source, ends: Ends | None = None
    ) -> Trial:
        """Tries an image anew, since chance or the host may have misled the search."""
        say(f"confirming that {title} is {wanted.value}")
        verdict, trial = self._try(source, ends or self.ends)
        if _is_unjudged(verdict, trial):
            self.has_gaps = True
            raise CantTell(f"{title} could not be judged: {trial.why}; see {trial.folder}")
        if verdict is not wanted:
            # No verdict so far can be trusted, so there is nothing to go on from.
            self.has_gaps = False
            raise CantTell(
                f"{title} was not {wanted.value} when it was checked, so the finding "
                f"may not depend on what differs between the images; see {trial.folder}"
            )
        return trial

    def _try(self, source: Source, ends: Ends) -> tuple[Verdict, Trial]:
        is_timed = _has_times(ends.sought)
        baseline = None if is_timed else self._journal.trials / ends.baseline
        if isinstance(source, str):
            trial = self._gate(source, ends.tests, baseline, is_timed)
        else:
            with source() as image:
                trial = self._gate(image, ends.tests, baseline, is_timed)
            self._progress.images.pop(image, None)
        verdict, trial.why = verdict_on(trial.result, trial.shown, ends.sought)
        say(f"  {verdict.value}: {trial.why}" if trial.why else f"  {verdict.value}")
        return verdict, trial

    def _gate(self, image: str, tests: list[str], baseline: Path | None, is_timed: bool) -> Trial:
        """Runs a gate. `baseline` is an earlier one's folder, whose baseline it reuses."""
        orders = self._orders
        folder = self._journal.new_trial()
        images = {BASELINE: [f"{orders.name}={orders.good}"], CANDIDATE: [f"{orders.name}={image}"]}
        gate = Gate(folder, images, orders.pytest_args, orders.policy)
        gate.only = tests
        if not is_timed:
            # A busy host or another package's slowdown would cost rounds, and then skip the trial.
            gate.policy = gate.policy.at_any_speed()
        log = folder / "pytest.log"

        def count_run(text: str) -> None:
            self._progress.runs += 1
            say(f"  run {self._progress.runs}: {text} ({log})")

        gate.before_each_run = count_run
        sides = [BASELINE, CANDIDATE]
        if baseline:
            shutil.copy(baseline / gate.report_of(BASELINE).name, folder)
            sides = [CANDIDATE]
        with log.open("w") as gate.pytest_output:
            for side in sides:
                obstacles = gate.try_side(side)
                if obstacles:
                    return Trial(folder, Comparison(simulated=False, doubts=obstacles))
            gate.measure_again()
        result = gate.verdict()
        new = report_file.load(gate.report_of(CANDIDATE))
        self._note_images(report_file.load(gate.report_of(BASELINE)))
        self._note_images(new)
        return Trial(folder, result, symptoms_of(result, new, image))

    def _note_images(self, report: Report) -> None:
        for name, image_id in _images_in(report):
            if self._progress.images.setdefault(name, image_id) != image_id:
                self.has_gaps = False
                raise CantTell(f"{name} became another image during the bisect; run it again")


def _is_unjudged(verdict: Verdict, trial: Trial) -> bool:
    """Tells a skip that was not the image's own doing, as when the engine is down."""
    return verdict is Verdict.SKIP and not trial.shown


def _images_in(report: Report) -> Iterator[tuple[str, str]]:
    for server in report["servers"]:
        if server["image"] and server["image_id"]:
            yield server["image"], server["image_id"]
    for test in report["tests"]:
        yield from (test["containers"] or {}).items()


def _why_nothing_shows(result: Comparison, bad: str) -> str:
    if result.verdict == PASS:
        return f"{bad} passes the gate, so there is nothing to look for"
    reasons = [*map(describe, result.standing[:1]), *result.doubts]
    return f"the gate can't judge the two ends: {'; '.join(reasons)}"


def _selections(first: Trial) -> Iterator[list[str]]:
    """Gives the tests with findings, and then the whole suite, since a test may need the others."""
    base = report_file.load(first.folder / f"{BASELINE}.json")
    tests = tests_behind(first.shown, base)
    if tests and tests != sorted(test["id"] for test in base["tests"]):
        yield tests
    yield []


def _has_times(sought: Collection[Symptom]) -> bool:
    """Times need a fresh baseline, since an old one says little of the host as it is."""
    return any(symptom.is_timed for symptom in sought)


def _name_of(tests: list[str]) -> str:
    if not tests:
        return "the whole suite"
    return count(len(tests), "test")


def say(text: str) -> None:
    print(f"pytest-neuron: {printable(shorten(text, 400))}", file=sys.stderr, flush=True)
