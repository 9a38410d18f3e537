"""Reads the gate's verdict on a trial: does it show a finding that the bad image showed?"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from pytest_neuron.bisection.search import Verdict
from pytest_neuron.core.records import Report
from pytest_neuron.diagnosis.harmless import is_wrapper
from pytest_neuron.gate import fixtures
from pytest_neuron.gate.outcomes import sides_of
from pytest_neuron.gate.result import PASS, THE_RUN, Comparison, Finding

_TIMED = ("slower", "load_time")
# These quote figures and answers, which differ from one run to the next.
_MEASURED = ("slower", "drift")


@dataclass(frozen=True)
class Symptom:
    """A finding, without what differs each time that it shows."""

    test: str
    change: str
    benchmark: str | None
    words: tuple[str, ...]

    @property
    def is_timed(self) -> bool:
        return self.change in _TIMED


def symptoms_of(result: Comparison, new: Report, image: str) -> dict[Symptom, Finding]:
    """Gives the findings that the gate blames on the candidate, whose name is `image`."""
    found: dict[Symptom, Finding] = {}
    for finding in result.standing:
        is_unconfirmed = finding.change == "slower" and result.worth_measuring_again
        if finding.infrastructure or is_unconfirmed:
            continue
        texts = [text.replace(image, "") for text in _texts_of(finding, new)]
        words = tuple(map(_steady_words, texts))
        found.setdefault(Symptom(finding.test, finding.change, finding.benchmark, words), finding)
    return found


def _texts_of(finding: Finding, report: Report) -> Iterator[str]:
    if finding.change in _MEASURED:
        return
    side = sides_of(report).get(finding.test)
    if side is None or finding.change not in ("failing", "server"):
        yield finding.detail
        return
    message = finding.detail
    for server in side.servers + side.jobs:
        diagnosis = server["diagnosis"]
        if diagnosis and diagnosis["evidence"]:
            # The rest quotes whichever sign of its end came first, which is a matter of chance.
            message = "".join(message.partition(server["name"])[:2])
            yield diagnosis["cause"] or ""
            yield from _telling_lines(diagnosis["evidence"])
    yield message
    for failure in side.test["failures"] or ():
        yield failure["place"]
    # Every failed request has much the same message. Only the log tells them apart.
    yield side.test["logged_exception"] or ""


def _telling_lines(evidence: str) -> list[str]:
    """Gives the sign of a cause, and the exception behind it. Later lines are other ranks' echoes.

    The lines that only wrap an error come on two streams, and so in any order.
    """
    lines = [_steady_words(line) for line in evidence.splitlines() if not is_wrapper(line)]
    return list(dict.fromkeys(lines))[:2]


def _steady_words(text: str) -> str:
    """Leaves out times, ports, ids and how often a line came."""
    text = re.sub(r"\[\d+\+? times]", "", text)
    return " ".join(word for word in re.findall(r"\w+", text) if not re.search("[0-9]", word))


def verdict_on(
    result: Comparison, shown: dict[Symptom, Finding], sought: Collection[Symptom]
) -> tuple[Verdict, str]:
    """Gives a trial's verdict, and the reason. `shown` has the trial's own symptoms."""
    for symptom, finding in shown.items():
        if symptom in sought:
            return Verdict.BAD, describe(finding)
    if result.standing:
        errors = [one.error.partition("\n")[0] for one in result.evidence if one.error]
        other = "; ".join([describe(result.standing[0]), *errors[:1]])
        return Verdict.SKIP, f"another finding: {other}"
    if result.verdict != PASS:
        return Verdict.SKIP, result.doubts[0]
    # The gate can pass without having judged the very figure that is sought.
    for note in result.not_judged:
        for symptom in sought:
            figure = symptom.benchmark or "seconds"
            if symptom.is_timed and note.test == symptom.test and figure in note.text:
                return Verdict.SKIP, f"{note.test}: {note.text}"
    return Verdict.GOOD, ""


def describe(finding: Finding) -> str:
    return f"{finding.test}: {finding.change}: {finding.detail}"


def tests_behind(symptoms: Iterable[Symptom], base: Report) -> list[str]:
    """Gives the tests that can show these symptoms. None stands for the run's own."""
    tests = set()
    for symptom in symptoms:
        users = fixtures.users_of(symptom.test, base)
        if users:
            tests.add(users[0]["id"])
        elif symptom.test != THE_RUN:
            tests.add(symptom.test)
    return sorted(tests)
