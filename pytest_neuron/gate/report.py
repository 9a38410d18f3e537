"""The run report as a file. `docs/reference/report.md` describes the format."""

from __future__ import annotations

import copy
import datetime
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict, cast

from pytest_neuron.core.records import (
    BenchmarkRecord,
    HostRecord,
    ImageRecord,
    Report,
    ServerRecord,
    TestRecord,
)
from pytest_neuron.errors import InputError
from pytest_neuron.util.files import read_bytes, write_atomically

TOOL = "pytest-neuron"
FORMAT = 1
LIMIT_MB = 200
# The name of a report that a command reads and then deletes. No summary points to it.
TEMPORARY = ".temporary-report.json"
# Of one benchmark, on each side of a gate.
MOST_ROUNDS = 6

FAILED = ("failed", "error")
PASSED = ("passed", "xpassed")

# Begins each of a run's `problems` that is a requirement which it did not meet.
UNMET = "--neuron-require: "
# Ends the one of those that leaves a comparison its verdict.
FOR_OTHER_CHIPS = ", and only tests for other chips did"

# Sums of larger numbers would overflow.
LARGEST_NUMBER = 1e300
# The last moment that has a four-digit year.
_END_OF_TIME = 253_402_300_799
_RUN_AGAIN = "Run pytest again with --neuron-report."


class _LaterTestKeys(TypedDict, total=False):
    containers: dict[str, str] | None


class _TestOutline(_LaterTestKeys):
    """What a history needs of a test."""

    id: str
    outcome: str
    servers: list[str]
    metrics: dict[str, float]
    benchmarks: dict[str, dict[str, Any]]


class _LaterKeys(TypedDict, total=False):
    fixtures: list[_TestOutline] | None
    gated_as: str | None


class _Outline(_LaterKeys):
    """What a history needs of a run. Records that may lack keys are checked once upgraded."""

    tool: str
    format: int
    started: float
    complete: bool
    simulated: bool
    hosts: list[HostRecord]
    images: list[Any]
    servers: list[Any]
    tests: list[_TestOutline]


def numbered(name: str, number: int) -> str:
    """Names a test's repeated recording, so that the second doesn't replace the first."""
    if number == 1:
        return name
    return f"{name} #{number}"


def new_test(nodeid: str) -> TestRecord:
    """Makes the record of a test that has no result yet."""
    return TestRecord(
        id=nodeid,
        outcome="unfinished",
        neuron=False,
        message=None,
        host=None,
        release=None,
        cause=None,
        category=None,
        cores=[],
        servers=[],
        jobs=[],
        containers={},
        fixtures=[],
        seconds={},
        failures=[],
        leaks=[],
        metrics={},
        non_numbers={},
        not_judged=[],
        outputs={},
        generations={},
        vectors={},
        benchmarks={},
        logged_exception=None,
        repeat=None,
        servers_again=[],
    )


def save(path: Path, report: Mapping[str, object]) -> int:
    """Writes a report, all or not at all, and gives its size."""
    text = json.dumps(report, separators=(",", ":")) + "\n"
    write_atomically(path, text)
    return len(text)


def load(path: Path) -> Report:
    """Reads and checks a report. Keys that this release doesn't know are kept."""
    import msgspec

    data = _read(path)
    try:
        document = json.loads(data, parse_float=_number_or_text, parse_constant=str)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or is not JSON ({error}). {_RUN_AGAIN}") from None
    _check_format(path, document)
    upgrade(document)
    try:
        # Only a check: the converted copy lacks a later release's keys.
        msgspec.convert(document, Report)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{path} is damaged: {error}. {_RUN_AGAIN}") from None
    return cast(Report, document)


def load_outline(path: Path) -> Report:
    """Reads and checks only the keys of `_Outline`, several times faster than `load`."""
    import msgspec

    try:
        outline: Any = msgspec.json.decode(_read(path), type=_Outline)
        _check_format(path, outline)
        upgrade(outline)
        owners = outline["tests"] + (outline["fixtures"] or [])
        msgspec.convert(outline["images"], list[ImageRecord])
        msgspec.convert(outline["servers"], list[ServerRecord])
        msgspec.convert(_records_in(owners, "benchmarks"), list[BenchmarkRecord])
    except (ValueError, RecursionError, msgspec.DecodeError):
        # msgspec takes only strict UTF-8, and `load` words the errors.
        return load(path)
    return cast(Report, outline)


def upgrade(report: dict[str, Any]) -> None:
    """Marks as unknown each key that the release which wrote a report may have left out."""
    tests = _records_in([report], "tests") + _records_in([report], "fixtures")
    servers = _records_in([report], "servers") + _records_in(tests, "servers_again")
    benchmarks = _records_in(tests, "benchmarks")
    rounds = benchmarks + _records_in(benchmarks, "rounds")
    _mark_unknown([report], "skipped_files", "fixtures", "gated_as", "repeat")
    _mark_unknown(_records_in([report], "images"), "other_packages")
    _mark_unknown(tests, "failures", "leaks", "non_numbers", "generations", "vectors")
    _mark_unknown(tests, "not_judged", "jobs", "containers", "fixtures")
    _mark_unknown(tests, "logged_exception", "repeat", "servers_again")
    _mark_unknown(_records_in(tests, "failures"), "is_leak")
    _mark_unknown(_records_in(tests, "generations"), "spec")
    _mark_unknown(rounds, "work", "requests_per_second", "started", "gap_ended", "gaps")
    _mark_unknown(rounds, "answered", "failed", "goodput", "fell_behind")
    works = [one["work"] for one in rounds if isinstance(one["work"], dict)]
    _mark_unknown(works, "rate", "input_tokens", "fresh_prompts")
    _mark_unknown(servers, "model", "caps", "url", "reused", "age_seconds", "kept_as")
    _mark_unknown(servers, "image_id")
    _mark_unknown(servers, "took_cores", mark="unknown")


def _records_in(parents: Iterable[dict[str, Any]], key: str) -> list[dict[str, Any]]:
    """Passes over whatever has the wrong shape, which the check of types then names."""
    found: list[object] = []
    for parent in parents:
        children = parent.get(key)
        if not children:
            continue
        if isinstance(children, dict):
            found += children.values()
        elif isinstance(children, list):
            found += children
    return [child for child in found if isinstance(child, dict)]


def _mark_unknown(records: list[dict[str, Any]], *keys: str, mark: str | None = None) -> None:
    for record in records:
        for key in keys:
            record.setdefault(key, mark)


def tests_and_fixtures(report: Report) -> list[TestRecord]:
    """Gives all that can hold recordings."""
    return report["tests"] + (report["fixtures"] or [])


def instance_types(report: Report) -> str:
    """Names the kinds of host that a run used."""
    return " and ".join(sorted({str(host["instance_type"]) for host in report["hosts"]}))


def time_of(seconds: float) -> str:
    """Writes one of a report's times as a date and a time of day."""
    moment = datetime.datetime.fromtimestamp(
        min(max(seconds, 0), _END_OF_TIME), datetime.timezone.utc
    )
    return f"{moment:%Y-%m-%d %H:%M} UTC"


def is_complete(report: Report) -> bool:
    """Tells whether a run reached its end, with a result for every test."""
    if any(test["outcome"] == "unfinished" for test in report["tests"]):
        return False
    return report["complete"]


def is_same_run(one: Report, other: Report) -> bool:
    """Tells whether two reports are copies of each other, such as a history holds."""
    if one["started"] != other["started"]:
        return False
    return _without_marks(one) == _without_marks(other)


def _without_marks(report: Report) -> Report:
    report = copy.deepcopy(report)
    report["gated_as"] = None
    for test in tests_and_fixtures(report):
        for benchmark in test["benchmarks"].values():
            benchmark.pop("slowdown_accepted", None)
    return report


def _read(path: Path) -> bytes:
    # A read reserves memory for all of its limit, so a small file gets a small one.
    limit_mb = LIMIT_MB
    if os.path.isfile(path):
        limit_mb = min(limit_mb, (path.stat().st_size >> 20) + 2)
    return read_bytes(path, "run report", limit_mb)


def _number_or_text(text: str) -> float | str:
    """Leaves an absurd number as text, so that the check of types says where it is."""
    number = float(text)
    if abs(number) < LARGEST_NUMBER:
        return number
    return text


def _check_format(path: Path, document: object) -> None:
    foreign = InputError(f"{path} is not a report that --neuron-report wrote")
    if not isinstance(document, dict) or document.get("tool") != TOOL:
        raise foreign
    number = document.get("format")
    if type(number) is not int:
        raise foreign
    if number > FORMAT:
        raise InputError(
            f"{path} has format {number}, and this pytest-neuron reads up to {FORMAT}; upgrade it"
        )
