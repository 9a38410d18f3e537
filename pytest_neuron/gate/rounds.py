"""Which runs of a benchmark can be compared, and which of several counts."""

from __future__ import annotations

import math
import statistics

from pytest_neuron.core.records import BenchmarkRecord, Report, RoundRecord
from pytest_neuron.gate import noise
from pytest_neuron.gate.report import PASSED, tests_and_fixtures

LATENCY = "latency"
FIRST_TOKEN = "time to first token"
GAP = "gap between tokens"
# An answer may end a token sooner, and a generated prompt may vary a little.
_SAME_AMOUNT = 1.05
# Replies hold ids and numbers of any length, so only a gross change shows other work.
_SAME_REPLY = 2.0
_FEW_BYTES = 16
# A median of 0, as of tokens that arrive together, has no log.
TINY = 1e-6
# Both hold for normal samples. The second is relative to the error of their mean.
_DEVIATION_PER_MAD = 1.483
_ERROR_OF_A_MEDIAN = 1.253


def timings_of(benchmark: RoundRecord) -> dict[str, list[float]]:
    """Gives a round's samples by the names that people read."""
    # A latency alone would hide slower decoding behind a shorter answer.
    return {
        LATENCY: benchmark["latency"],
        FIRST_TOKEN: benchmark["first_token"],
        "time per token": benchmark["per_token"],
        GAP: benchmark["gaps"] or [],
    }


def answered(benchmark: RoundRecord) -> int:
    """Counts the requests that were answered. A long run's latencies are only a sample."""
    return benchmark["answered"] or len(benchmark["latency"])


def usable_rounds(benchmark: BenchmarkRecord) -> list[RoundRecord]:
    """Gives the rounds that did the first one's work. Spoilt ones count only if all are."""
    if not benchmark["latency"]:
        return [benchmark]
    rounds: list[RoundRecord] = [benchmark]
    for later in benchmark.get("rounds", []):
        if later["latency"] and not other_work(benchmark, later):
            rounds.append(later)
    least = min(map(_flaws, rounds))
    return [one for one in rounds if _flaws(one) == least]


def _flaws(one: RoundRecord) -> tuple[bool, bool]:
    return bool(one["fell_behind"]), one["compiled"]


def best_round(benchmark: BenchmarkRecord) -> RoundRecord:
    """Picks the round with the lowest median latency, since a busy host only adds time."""
    rounds = usable_rounds(benchmark)
    if len(rounds) == 1:
        return rounds[0]
    return min(rounds, key=lambda one: statistics.median(one["latency"]))


class Measured:
    """One side's rounds of one benchmark."""

    def __init__(self, benchmark: BenchmarkRecord) -> None:
        self.attempts = 1 + len(benchmark.get("rounds", []))
        self.rounds = usable_rounds(benchmark)
        self.best = best_round(benchmark)
        # These two are in step, by the timing's name.
        self.with_timing: dict[str, list[RoundRecord]] = {}
        self.medians: dict[str, list[float]] = {}
        for one in self.rounds:
            for timing, samples in timings_of(one).items():
                if samples:
                    median = min(max(statistics.median(samples), TINY), 1 / TINY)
                    self.with_timing.setdefault(timing, []).append(one)
                    self.medians.setdefault(timing, []).append(median)

    def samples_of(self, timing: str) -> int:
        return sum(len(timings_of(one)[timing]) for one in self.with_timing[timing])

    def error_of(self, timing: str) -> float:
        """Gives the relative error that a round's median has from its own samples' spread."""
        one = self.with_timing[timing][0]
        samples = timings_of(one)[timing]
        middle = statistics.median(samples)
        # Outliers inflate the first estimate, and samples in two clusters the second.
        deviation = min(
            _deviation(samples),
            _DEVIATION_PER_MAD * statistics.median(abs(seconds - middle) for seconds in samples),
        )
        independent = noise.count_apart(spans_of(one, timing))
        return min(1, _ERROR_OF_A_MEDIAN * deviation / max(middle, TINY) / math.sqrt(independent))


def error_of_mean(one: RoundRecord) -> float:
    """Gives the relative error of a round's mean latency."""
    samples = one["latency"]
    mean = max(statistics.fmean(samples), TINY)
    independent = noise.count_apart(spans_of(one, LATENCY))
    return min(1, _deviation(samples) / mean / math.sqrt(independent))


def _deviation(samples: list[float]) -> float:
    """Gives what `statistics.pstdev` does, many times faster."""
    return math.dist(samples, [statistics.fmean(samples)] * len(samples)) / math.sqrt(len(samples))


def spans_of(one: RoundRecord, timing: str) -> list[tuple[float, float]]:
    """Gives the start and the end of each sample, to tell which were under way together."""
    samples = timings_of(one)[timing]
    if timing == GAP:
        ends = one["gap_ended"] or []
        if len(ends) == len(samples):
            return [(end - gap, end) for end, gap in zip(ends, samples, strict=True)]
    elif len(one["started"] or ()) == len(one["latency"]) == len(samples):
        lengths = samples if timing == FIRST_TOKEN else one["latency"]
        pairs = zip(one["started"] or (), lengths, strict=True)
        return [(start, start + length) for start, length in pairs]
    # With no times, each sample is taken to overlap as many neighbours as ran at once.
    at_once = max(1, one["work"]["concurrency"]) if one["work"] else 1
    return [(place, place + at_once) for place in range(len(samples))]


def other_work(base: RoundRecord, new: RoundRecord) -> str | None:
    """Says how two rounds' work differs, if both recorded it and it does."""
    return other_requests(base, new) or other_answers(base, new)


def other_requests(base: RoundRecord, new: RoundRecord) -> str | None:
    """Says how what was sent differs."""
    was = base["work"]
    now = new["work"]
    if was is None or now is None:
        return None
    if was["path"] != now["path"]:
        return f"path {was['path']} -> {now['path']}"
    if was["rate"] != now["rate"]:
        return f"rate {was['rate']} -> {now['rate']}"
    if was["input_tokens"] != now["input_tokens"]:
        return f"input_tokens {was['input_tokens']} -> {now['input_tokens']}"
    if {was["fresh_prompts"], now["fresh_prompts"]} == {True, False}:
        return f"shared_prefix {not was['fresh_prompts']} -> {not now['fresh_prompts']}"
    if was["concurrency"] != now["concurrency"]:
        return f"concurrency {was['concurrency']} -> {now['concurrency']}"
    if _apart(was["request_bytes"], now["request_bytes"], _SAME_AMOUNT, _FEW_BYTES):
        return f"bytes in a request {was['request_bytes']} -> {now['request_bytes']}"
    return None


def only_one_repeats_its_prompt(base: RoundRecord, new: RoundRecord) -> bool:
    """A report that doesn't say is of a release that sent the same prompt each time."""
    fresh = {one["work"]["fresh_prompts"] if one["work"] else None for one in (base, new)}
    return fresh == {True, None}


def other_answers(base: RoundRecord, new: RoundRecord) -> str | None:
    """Says how what came back differs."""
    was = base["work"]
    now = new["work"]
    if was is None or now is None or not base["latency"] or not new["latency"]:
        return None
    if _apart(was["tokens"], now["tokens"], _SAME_AMOUNT, 0):
        return f"tokens in an answer {was['tokens']:.4g} -> {now['tokens']:.4g}"
    if _apart(was["reply_bytes"], now["reply_bytes"], _SAME_REPLY, _FEW_BYTES):
        return f"bytes in a reply {was['reply_bytes']:.0f} -> {now['reply_bytes']:.0f}"
    return None


def _apart(one: float, other: float, factor: float, slack: float) -> bool:
    return max(one, other) > min(one, other) * factor + slack


def add_rounds(report: Report, again: Report, tests: list[str]) -> list[str]:
    """Adds a later run's benchmarks to a report. Gives the tests that passed only at first."""
    repeats = {test["id"]: test for test in tests_and_fixtures(again)}
    no_longer_passing = []
    for owner in tests_and_fixtures(report):
        repeat = repeats.get(owner["id"])
        if repeat:
            servers = [server for server in again["servers"] if server["id"] in repeat["servers"]]
            owner["servers_again"] = (owner["servers_again"] or []) + servers
        if repeat is None or repeat["outcome"] not in PASSED:
            if owner["id"] in tests and owner["outcome"] in PASSED:
                no_longer_passing.append(owner["id"])
            continue
        for name, benchmark in owner["benchmarks"].items():
            if name in repeat["benchmarks"]:
                benchmark.setdefault("rounds", []).append(repeat["benchmarks"][name])
    return no_longer_passing
