"""Runs a benchmark against one server, and makes its record for the report."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import statistics
import uuid
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus

from pytest_neuron.core.events import BenchmarkRan, GoodputTaken
from pytest_neuron.core.evidence_files import AFTER_A_BENCHMARK
from pytest_neuron.core.records import BenchmarkRecord, WorkRecord
from pytest_neuron.errors import BrokenOff, RequestError, WrongModel, hide_expected
from pytest_neuron.probes.evidence import compiled_since
from pytest_neuron.probes.loadgen.exchange import Exchange, Send
from pytest_neuron.serving.benchmarking.pace import Pace
from pytest_neuron.serving.benchmarking.timings import Benchmark, Tally, known
from pytest_neuron.serving.benchmarking.traffic import Load, Traffic, first_that_is_taken
from pytest_neuron.serving.supervisor import Supervisor

__tracebackhide__ = hide_expected

# The report has a sample of this many requests, and of this many gaps.
MOST_IN_A_REPORT = 2000
# These change no work, and may hold secrets.
_NOT_WORK = ("headers", "auth", "cookies", "timeout")
_ASK_LATER = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
# The shares of the wait for an answer, and of a gap, by which the client may be late.
_LATE_FOR_AN_ANSWER = 0.1
_LATE_FOR_A_TOKEN = 0.5


def run_benchmark(supervisor: Supervisor, name: str, load: Load, pace: Pace) -> Benchmark:
    """Gives the result, and reports its record."""
    kind = supervisor.context.kind
    runner = _Runner(supervisor, kind.log.redact(name), pace)
    with kind.client.timing():
        return first_that_is_taken(kind.model_client, load, runner.measure)


class _Runner:
    """Warms a server up, and then times it."""

    def __init__(self, supervisor: Supervisor, name: str, pace: Pace) -> None:
        from pytest_neuron.probes.loadgen.encoding import Encoder

        self._supervisor = supervisor
        self._kind = supervisor.context.kind
        self._reporter = supervisor.reporter
        self._name = name
        self._pace = pace
        self._encoder = Encoder(self._kind.client)

    def measure(self, traffic: Traffic) -> Benchmark:
        pace = self._pace
        if pace.warmup:
            sends = itertools.islice(traffic.sends(itertools.repeat(None)), pace.warmup)
            self._warn_of_warmup(self._send(sends, "warming up")[0])
        offset = self._kind.log.size
        count = pace.count(traffic.size)
        extent = f"for {pace.seconds:g} s" if pace.seconds else f"{count} requests"
        tally, began, fell_behind = self._send(traffic.sends(pace.due_times(count)), extent)

        key = uuid.uuid4().hex
        result = Benchmark(
            tally,
            seconds=max(tally.last_end - began, pace.span(count)),
            counts_tokens=traffic.is_text,
            on_goodput=lambda limits, good: self._reporter.emit(GoodputTaken(key, limits, good)),
        )
        why_behind = fell_behind(_harmless_delay(result))
        result.fell_behind = why_behind is not None
        self._warn(result, why_behind)
        compiled = compiled_since(self._kind.log, offset)
        work = self._work(traffic, tally)
        self._note_in_journal(traffic, work)
        record = _record(result, tally, began, work, compiled)
        if traffic.is_text:
            record["tokens_per_second"] = result.tokens_per_second
        self._reporter.emit(BenchmarkRan(self._name, record, key))
        return result

    def _send(
        self, sends: Iterator[Send], extent: str
    ) -> tuple[Tally, float, Callable[[float], str | None]]:
        from pytest_neuron.probes.loadgen.generator import Generator

        tally = Tally()

        def count(exchange: Exchange) -> None:
            error = exchange.error
            if error and (self._pace.rate is None or isinstance(error, WrongModel)):
                raise error
            tally.add(exchange)

        def show_progress() -> None:
            so_far = f"{tally.requests.seen} answered, {tally.failed} failed"
            self._reporter.progress(f"benchmark {self._name}, {extent}: {so_far}")
            # With a rate, the rest of the run would go to a server that can't answer again.
            if not self._supervisor.status.is_running and self._supervisor.has_failed():
                raise BrokenOff(f"benchmark {self._name} ended, since the server died: {so_far}")

        generator = Generator(
            self._kind.client, sends, self._pace.most_at_once, count, self._encoder
        )
        generator.run(show_progress)
        error = tally.first_error
        if error and not tally.requests.seen and _blames_the_request(error):
            raise error
        if error:
            error.args = (self._kind.log.redact(str(error)),)
        return tally, generator.began, generator.lag.fell_behind

    def _note_in_journal(self, traffic: Traffic, work: WorkRecord) -> None:
        client = self._kind.client
        if client.journal:
            client.note("POST", traffic.requests[0].path, traffic.requests[0].options)
            client.journal.note(f"{AFTER_A_BENCHMARK} {work['request_digest']}")

    def _warn_of_warmup(self, tally: Tally) -> None:
        if tally.failed:
            self._reporter.warn(
                f"benchmark {self._name}: {tally.failed} of the {self._pace.warmup} requests that "
                f"warm up failed, and no figure counts them. The first: {tally.first_error}"
            )

    def _warn(self, result: Benchmark, why_behind: str | None) -> None:
        about = f"benchmark {self._name}"
        if result.failed:
            self._reporter.warn(
                f"{about}: {result.failed} of {result.failed + result.answered} requests failed, "
                f"and no percentile counts them. The first: {result.first_error}"
            )
        if why_behind:
            self._reporter.warn(
                f"{about}: the load generator fell behind ({why_behind}), so the times are partly "
                "its own. Send less at once, or free a CPU for it."
            )

    def _work(self, traffic: Traffic, tally: Tally) -> WorkRecord:
        asked = _described(traffic.asked)
        answered = max(1, tally.requests.seen)
        return WorkRecord(
            path=traffic.path and self._kind.log.redact(traffic.path),
            concurrency=self._pace.concurrency or (0 if self._pace.rate else 1),
            request_digest=hashlib.sha256(asked.encode(errors="replace")).hexdigest()[:12],
            request_bytes=len(asked),
            tokens=tally.tokens / answered if traffic.is_text else 0,
            reply_bytes=0 if traffic.is_text else tally.reply_bytes / answered,
            rate=self._pace.rate,
            input_tokens=traffic.input_tokens,
            fresh_prompts=traffic.is_fresh,
        )


def _blames_the_request(error: RequestError) -> bool:
    """Tells a request that is wrong from a server that is overloaded."""
    return 400 <= (error.status or 0) < 500 and error.status not in _ASK_LATER


def _harmless_delay(result: Benchmark) -> float:
    waits = result.first_token_times or result.latencies or (math.inf,)
    gaps = result.token_times or (math.inf,)
    return min(
        _LATE_FOR_AN_ANSWER * statistics.median(waits), _LATE_FOR_A_TOKEN * statistics.median(gaps)
    )


def _record(
    result: Benchmark, tally: Tally, began: float, work: WorkRecord, compiled: bool
) -> BenchmarkRecord:
    started, latency, first_token, per_token = tally.requests.columns(MOST_IN_A_REPORT)
    gap_ended, gaps = tally.gaps.columns(MOST_IN_A_REPORT)
    return BenchmarkRecord(
        started=[round(moment - began, 4) for moment in started],
        latency=_rounded(latency),
        first_token=_rounded(first_token),
        per_token=_rounded(per_token),
        gap_ended=[round(moment - began, 4) for moment in gap_ended],
        gaps=_rounded(gaps),
        answered=result.answered,
        failed=result.failed,
        goodput={},
        fell_behind=result.fell_behind,
        tokens_per_second=None,
        requests_per_second=result.requests_per_second,
        compiled=compiled,
        work=work,
    )


def _rounded(times: list[float]) -> list[float]:
    return [round(seconds, 7) for seconds in known(times)]


def _described(asked: Mapping[str, object]) -> str:
    work = {name: value for name, value in sorted(asked.items()) if name not in _NOT_WORK}
    return json.dumps(work, default=_as_text, ensure_ascii=False, skipkeys=True)


def _as_text(value: object) -> str:
    if isinstance(value, bytes | bytearray):
        return value.decode("latin-1")
    # Such as an open file.
    return type(value).__name__
