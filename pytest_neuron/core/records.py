"""The run report's records, which events carry. `docs/reference/report.md` describes each key.

A stored report may lack a key. It is then None, which means unknown, and never empty.
So a new key allows None, and is listed in `gate.report.upgrade`.
"""

from __future__ import annotations

from typing import Literal, TypedDict

from pytest_neuron.core.accelerators import NEURON, Accelerator, accelerator_of


class _LaterHostKeys(TypedDict, total=False):
    # Only a host whose accelerator is not Neuron has it.
    accelerator: str


class HostRecord(_LaterHostKeys):
    """A machine that ran tests."""

    name: str
    instance_type: str | None
    driver_version: str | None
    devices: list[int]
    cores: list[int]
    simulated: bool
    packages: dict[str, str]


def accelerator_on(*hosts: HostRecord) -> Accelerator:
    """That of a run's hosts, which all have the same."""
    return accelerator_of(hosts[0].get("accelerator", "")) if hosts else NEURON


class ImageRecord(TypedDict):
    """An image that a server ran in."""

    name: str
    id: str
    sdk: str | None
    packages: dict[str, str]
    other_packages: dict[str, str] | None


class WorkRecord(TypedDict):
    """What a benchmark asked of its server, and how much came back."""

    path: str | None
    # 0 is no limit.
    concurrency: int
    request_digest: str
    request_bytes: int
    # These two are means over the requests.
    tokens: float
    reply_bytes: float
    rate: float | None
    input_tokens: int | None
    # Whether each prompt had a start of its own, which no prefix cache had seen.
    fresh_prompts: bool | None


class GoodputRecord(TypedDict):
    """The requests of a benchmark that met some limits."""

    requests: int
    per_second: float


class RoundRecord(TypedDict):
    """The timings of one run of a benchmark, in seconds. Of a long run, the lists are a sample."""

    # These two are in step. With them, one can tell which requests were under way together.
    started: list[float] | None
    latency: list[float]
    # In the same order, without the requests that have no such time.
    first_token: list[float]
    per_token: list[float]
    # These two are in step as well.
    gap_ended: list[float] | None
    gaps: list[float] | None
    answered: int | None
    failed: int | None
    # By the limits that the test asked about.
    goodput: dict[str, GoodputRecord] | None
    fell_behind: bool | None
    tokens_per_second: float | None
    requests_per_second: float | None
    compiled: bool
    work: WorkRecord | None


class BenchmarkRecord(RoundRecord, total=False):
    """A benchmark's first round, and what `pytest-neuron gate` added to it."""

    rounds: list[RoundRecord]
    slowdown_accepted: bool


class Choice(TypedDict):
    """The token that a server chose at one position, and the logprobs of the likeliest ones."""

    chosen: str
    top: dict[str, float]


class Generation(TypedDict):
    """The tokens of the answer that a test's `outputs` hold under the same name."""

    max_tokens: int
    # The piece of the text that each token added.
    tokens: list[str]
    # One for each token; empty where the server gave none.
    logprobs: list[Choice]
    # The id of the spec whose server answered.
    spec: str | None


class Vector(TypedDict):
    """An embedding, or any other list of numbers."""

    values: list[float]


class FailureRecord(TypedDict):
    """One failure of a test: of its set-up, its call, a subtest or its teardown."""

    place: str
    headline: str
    cause: str | None
    is_leak: bool | None


class TestRecord(TypedDict):
    """How one test ended, and what it recorded."""

    id: str
    outcome: str
    message: str | None
    failures: list[FailureRecord] | None
    neuron: bool
    host: str | None
    cores: list[int]
    servers: list[str]
    jobs: list[str] | None
    # The id of the image of each `neuron_container`, by its name.
    containers: dict[str, str] | None
    # The ids of those of the run's `fixtures` that it used.
    fixtures: list[str] | None
    seconds: dict[str, float]
    release: str | None
    leaks: list[str] | None
    cause: str | None
    category: str | None
    metrics: dict[str, float]
    non_numbers: dict[str, str] | None
    not_judged: list[str] | None
    outputs: dict[str, str]
    generations: dict[str, Generation] | None
    vectors: dict[str, Vector] | None
    benchmarks: dict[str, BenchmarkRecord]
    # The first exception that a server logged during it, if it failed.
    logged_exception: str | None
    # The command that runs it again.
    repeat: str | None
    # Its launches in the rounds that the gate added.
    servers_again: list[ServerRecord] | None


class DiagnosisRecord(TypedDict):
    """Why a server failed."""

    cause: str | None
    category: str | None
    evidence: str
    remedy: str


class ServerRecord(TypedDict):
    """One launch of a server, from its start to the release of its cores."""

    id: str
    name: str
    model: str | None
    kind: str
    flavor: str | None
    image: str | None
    image_id: str | None
    host: str | None
    cores: list[int]
    asked: dict[str, int | str]
    selected: dict[str, int | str]
    caps: dict[str, int] | None
    # None says that the driver could not tell, so a report that lacks the key has "unknown".
    took_cores: bool | Literal["unknown"] | None
    cache: str | None
    started_before: bool
    load_seconds: float | None
    phases: dict[str, float]
    exit_code: int | None
    diagnosis: DiagnosisRecord | None
    release: str | None
    url: str | None
    # Whether it was started earlier, so that its load time says nothing.
    reused: bool | None
    # At its reuse, the time since a kept server's start or a job's end.
    age_seconds: float | None
    # Its name in `pytest-neuron stop`, if it is left running.
    kept_as: str | None
    log: str | None


class SegmentRecord(TypedDict):
    """What some cores did for a stretch of time."""

    host: str | None
    cores: list[int]
    activity: str
    label: str
    start: float
    end: float | None


class Report(TypedDict):
    """One run of pytest."""

    tool: str
    format: int
    version: str
    started: float
    finished: float
    complete: bool
    exit_status: int | None
    simulated: bool
    hosts: list[HostRecord]
    images: list[ImageRecord]
    tests: list[TestRecord]
    # What shared fixtures recorded. Each has the best outcome among its tests.
    fixtures: list[TestRecord] | None
    servers: list[ServerRecord]
    skipped_files: dict[str, str] | None
    timeline: list[SegmentRecord]
    leaks: list[str]
    problems: list[str]
    warnings: list[str]
    repeat: str | None
    # Only in a history: "baseline", or the verdict on a candidate.
    gated_as: str | None
