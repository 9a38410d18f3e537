"""Reads a log once, in bounded memory, and names the cause of a failed start."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

from pytest_neuron.diagnosis.causes import CAUSES, DEFECT, Cause
from pytest_neuron.diagnosis.harmless import is_harmless, is_wrapper
from pytest_neuron.diagnosis.last_words import LastWords, last_words
from pytest_neuron.diagnosis.levels import Level
from pytest_neuron.diagnosis.phrases import REACH, Block, tidy
from pytest_neuron.diagnosis.signatures import ALL
from pytest_neuron.diagnosis.signatures.rows import Row, Signature, Weight
from pytest_neuron.diagnosis.tracebacks import (
    CONTEXT,
    exceptions_in,
    is_source_line,
    last_frame,
    quote,
    traceback_above,
)
from pytest_neuron.util.files import printable

_BLOCK = 1 << 19
_MOST_REPEATS = 200
_MOST_LINES = 3
# How much of the log's end must show a retry, for the start to be stuck in it.
_LAST_LINES = 3
# How much of the log's end is searched for its last words.
_TAIL = 1 << 16

_RETRYING = [row for row in ALL.rows if row.weight == Weight.RETRYING]
_SEARCHED = [row for row in ALL.rows if row.weight != Weight.RETRYING]
# What differs between the repeats of a line: numbers and ids.
_UNSTABLE = re.compile(r"[0-9a-f]{8,}|[0-9]+")

# What is shown though no phrase matched: an uncaught exception, a logged error, and any other line.
_UNCAUGHT = Row("worker-crash", (), weight=Weight.DIED)
_LOGGED = Row("worker-crash", (), weight=Weight.DIED)
_COMPLAINT = Row("worker-crash", (), weight=Weight.DIED)
_USERS_OWN_CAUSE = Cause(DEFECT, remedy="")
_REMEDY_WITHOUT_A_CAUSE = (
    "Read the log from its first error; `docs/guides/troubleshooting.md` shows how to add a cause."
)


@dataclass(frozen=True)
class Diagnosis:
    """Why a start failed, the lines that show it, and what to do.

    `cause` is None when no known cause fits.
    """

    cause: str | None
    evidence: str
    remedy: str
    category: str | None = None


def diagnosis_of(cause: str, evidence: str) -> Diagnosis:
    """The diagnosis of a built-in cause that was found without reading the log."""
    return Diagnosis(cause, evidence, CAUSES[cause].remedy, CAUSES[cause].category)


@dataclass
class _Quote:
    """A line of the log, and how often it came: other ranks and retries repeat it."""

    line_position: int
    text: str
    repeats: int = 0


@dataclass
class _Sighting:
    """Where a signature was first seen in the log, and the lines that had it."""

    signature: Row
    position: int
    # By their text without its numbers.
    quotes: dict[str, _Quote] = field(default_factory=dict)
    count: int = 0
    last_position: int = 0

    @property
    def weight(self) -> Weight:
        return self.signature.weight

    @property
    def first_line(self) -> str:
        return next(iter(self.quotes.values())).text

    def add(self, block: Block, at: int, offset: int, whole: bool = False) -> None:
        """Notes a match at `at`, or that `whole` line, in a block that begins at `offset`."""
        self.count += 1
        self.position = min(self.position, offset + at)
        self.last_position = max(self.last_position, offset + at)
        line_start, line_end = block.line_around(at)
        opening = block.data[at:line_end][: 400 if whole else 120].decode(errors="replace")
        # An excerpt reaches back from its place, so this one keeps the line's start.
        shown_at = min(at + 140, line_end) if whole else at
        key = _UNSTABLE.sub("", opening)
        if key not in self.quotes and len(self.quotes) < _MOST_LINES:
            self.quotes[key] = _Quote(offset + line_start, quote(block, shown_at))
        if key in self.quotes:
            self.quotes[key].repeats += 1

    def shown(self) -> dict[int, str]:
        """Each distinct line once, with how often it came, by its position in the log."""
        shown = {}
        for one in self.quotes.values():
            shown[one.line_position] = one.text
            if one.repeats > 1:
                or_more = "+" if self.count >= _MOST_REPEATS else ""
                shown[one.line_position] += f" [{one.repeats}{or_more} times]"
        return dict(sorted(shown.items()))


class Scanner:
    """Is fed a log as it is written, and keeps only what could name the cause of a failure."""

    def __init__(self, extra: Sequence[Signature] = ()) -> None:
        """`extra` signatures outweigh the built-in ones."""
        self._extra = tuple(Row(**vars(one), weight=Weight.REPLAY) for one in extra)
        self._signatures = (*self._extra, *_SEARCHED)
        self._pending = bytearray()
        # The end of the last block, and its position in the log.
        self._context = b""
        self._offset = 0
        self._tail = b""
        # Where the program last showed that it went on to work.
        self._progress = -1
        # By the signature's position in `_signatures`.
        self._seen: dict[int, _Sighting] = {}
        # The first exception before that place, and the first after it. An uncaught one is
        # preferred to any other.
        self._earlier_exception: _Sighting | None = None
        self._exception: _Sighting | None = None
        self._ready = False

    def feed(self, data: bytes) -> None:
        self._pending += data
        while len(self._pending) >= _BLOCK:
            end = self._pending.rfind(b"\n", 0, _BLOCK) + 1
            done = end
            if not end:
                # With no line end to cut at, read the edge twice so that no phrase is cut in two.
                end = _BLOCK
                done = _BLOCK - REACH
            self._scan(bytes(self._pending[:end]))
            del self._pending[:done]

    def diagnose(self, failed: bool = False) -> Diagnosis:
        """The likeliest cause in what was fed.

        With `failed`, the caller knows that the start failed, whatever the log says of readiness.
        """
        self._scan_the_rest()
        seen = list(self._seen.values())
        if not failed and self._log_shows_a_good_start():
            sure = [one for one in self._since_progress(seen) if one.weight <= Weight.SURE]
            return self._name_cause(sure, None) if sure else _without_a_cause([])
        tail, offset = self._tail_since_progress()
        words = last_words(tail, {at - offset for one in seen for at in one.shown()})
        kind = _LOGGED if words.level >= Level.ERROR else _COMPLAINT
        explanation = _sighting_of(kind, words.positions, tail, offset)
        exception = self._exception
        if self._stopped_at_a_later_error(words):
            seen = self._since_progress(seen)
        else:
            exception = _first_of(self._earlier_exception, exception)
        if exception and exception.signature is _UNCAUGHT:
            seen = [*_without_echoes_of(exception, seen), exception]
        elif explanation and (words.level is Level.FATAL or not exception):
            exception = explanation
        if not seen and not self._ready:
            seen = self._retries_at_the_end()
        if explanation and words.level >= Level.ERROR:
            seen = [one for one in seen if not _is_a_wait_before(explanation, one)]
        if seen:
            return self._name_cause(seen, exception)
        return _without_a_cause([exception] if exception else [])

    def first_exception(self) -> str | None:
        """The first that is no wrapper, fatal or not. Those of a start that went well are none."""
        self._scan_the_rest()
        exception = _first_of(None if self._ready else self._earlier_exception, self._exception)
        return printable(exception.first_line) if exception else None

    def _scan_the_rest(self) -> None:
        if self._pending:
            self._scan(bytes(self._pending) + b"\n")
            self._pending.clear()

    def _tail_since_progress(self) -> tuple[Block, int]:
        """The log's end, and its position in the log."""
        offset = self._offset + len(self._context) - len(self._tail)
        return Block(self._tail, max(0, self._progress - offset)), offset

    def _since_progress(self, seen: list[_Sighting]) -> list[_Sighting]:
        return [
            one
            for one in seen
            if one.last_position >= self._progress or one.signature in self._extra
        ]

    def _stopped_at_a_later_error(self, words: LastWords) -> bool:
        """Whether an error of its own follows the last progress.

        A wrapper or an echo is none: one rank may go on to work after another has failed.
        """
        later = [one for one in self._seen.values() if one.last_position >= self._progress]
        if words.level is Level.FATAL or any(one.weight < Weight.ECHO for one in later):
            return True
        if any(one.weight == Weight.ECHO for one in later):
            return False
        if self._exception and self._exception.signature is _UNCAUGHT:
            return True
        return words.level is Level.ERROR and not later

    def _log_shows_a_good_start(self) -> bool:
        weights = {sighting.weight for sighting in self._seen.values()}
        if weights & {Weight.FAILED, Weight.GUESS}:
            return False
        return self._ready

    def _retries_at_the_end(self) -> list[_Sighting]:
        last_lines = self._context.rstrip().split(b"\n")[-_LAST_LINES:]
        block = Block(b"\n".join(last_lines), 0)
        offset = self._offset + len(self._context.rstrip()) - len(block.data)
        sightings = []
        for signature in _RETRYING:
            for phrase in signature.phrases:
                at = block.last(phrase)
                if at >= 0:
                    sightings.append(_Sighting(signature, offset + at))
                    sightings[-1].add(block, at, offset)
        return sightings

    def _name_cause(self, seen: list[_Sighting], exception: _Sighting | None) -> Diagnosis:
        ranked = sorted(seen, key=self._rank)
        best = ranked[0].signature
        agreeing = [sighting for sighting in ranked if sighting.signature.cause == best.cause]
        if exception and Weight.FAILED <= best.weight <= Weight.DIED:
            agreeing.insert(1 if exception.signature is _COMPLAINT else 0, exception)
        elif exception and exception.signature is _UNCAUGHT and best.weight >= Weight.BROAD:
            # The sign doesn't say why, and the exception may.
            agreeing.insert(1, exception)
        usual = CAUSES.get(best.cause, _USERS_OWN_CAUSE)
        return Diagnosis(
            cause=best.cause,
            evidence=_evidence(agreeing),
            remedy=best.remedy or usual.remedy,
            category=best.category or usual.category,
        )

    def _rank(self, sighting: _Sighting) -> tuple[Weight, bool, int]:
        is_built_in = sighting.signature not in self._extra
        return sighting.weight, is_built_in, sighting.position

    def _scan(self, data: bytes) -> None:
        block = Block(self._context + tidy(data), len(self._context))
        if not self._ready:
            self._ready = any(block.last(phrase) >= 0 for phrase in ALL.ready)
        last_progress = max(map(block.last, ALL.ready + ALL.progress))
        if last_progress >= 0:
            self._progress = self._offset + last_progress
        for number, signature in enumerate(self._signatures):
            start = 0
            if signature.transient and last_progress >= 0:
                # The start got past whatever it was retrying.
                self._seen.pop(number, None)
                start = last_progress
            self._look_for(number, signature, block, start)
        if last_progress >= 0:
            self._look_for_exception(block, block.start, last_progress)
            self._earlier_exception = _first_of(self._earlier_exception, self._exception)
            self._exception = None
        self._look_for_exception(block, last_progress, len(block.data))
        self._tail = (self._tail + block.data[block.start :][-_TAIL:])[-_TAIL:]
        self._context = block.data[-CONTEXT:]
        self._offset += len(block.data) - len(self._context)

    def _look_for(self, number: int, signature: Row, block: Block, start: int) -> None:
        phrases = signature.phrases
        if isinstance(phrases, str):
            phrases = [phrases]
        lines_seen = set()
        for phrase in phrases:
            for at in block.find(phrase, start):
                sighting = self._seen.get(number)
                if sighting and sighting.count >= _MOST_REPEATS:
                    if sighting.last_position >= self._progress:
                        return
                    if self._offset + at < self._progress:
                        continue
                line_start, _ = block.line_around(at)
                if line_start in lines_seen or not self._counts(signature, block, at):
                    continue
                lines_seen.add(line_start)
                sighting = self._seen.setdefault(number, _Sighting(signature, self._offset + at))
                sighting.add(block, at, self._offset)

    def _counts(self, signature: Row, block: Block, at: int) -> bool:
        """Whether a phrase that was found is a sign of its cause."""
        if signature.confirm and not re.search(signature.confirm, block.line(at)):
            return False
        if signature.below and not re.search(signature.below, traceback_above(block, at)):
            return False
        if signature.raised_in and not re.search(signature.raised_in, last_frame(block, at)):
            return False
        if signature in self._extra or signature.waiting:
            return True
        is_sure_sign = signature.weight <= Weight.SURE
        return not is_harmless(block, at, is_sure_sign) and not is_source_line(block, at)

    def _look_for_exception(self, block: Block, start: int, end: int) -> None:
        if self._exception and self._exception.signature is _UNCAUGHT:
            return
        for at in exceptions_in(block, start):
            if at >= end:
                return
            if is_harmless(block, at, is_sure_sign=False) or is_wrapper(block.line(at)):
                continue
            line_start, _ = block.line_around(at)
            is_uncaught = at == line_start or bool(traceback_above(block, at))
            if is_uncaught or not self._exception:
                kind = _UNCAUGHT if is_uncaught else _LOGGED
                self._exception = _Sighting(kind, self._offset + at)
                self._exception.add(block, at, self._offset)
            if is_uncaught:
                return


def _first_of(earlier: _Sighting | None, later: _Sighting | None) -> _Sighting | None:
    """The earlier exception, unless only the later one is uncaught."""
    if earlier and earlier.signature is _UNCAUGHT:
        return earlier
    if later and later.signature is _UNCAUGHT:
        return later
    return later or earlier


def _sighting_of(kind: Row, positions: list[int], block: Block, offset: int) -> _Sighting | None:
    """The lines that begin at these positions."""
    if not positions:
        return None
    sighting = _Sighting(kind, offset + positions[0])
    for start in positions[:_MOST_REPEATS]:
        sighting.add(block, start, offset, whole=True)
    return sighting


def _is_a_wait_before(error: _Sighting, sighting: _Sighting) -> bool:
    is_a_wait = sighting.signature.waiting or sighting.weight == Weight.RETRYING
    return is_a_wait and sighting.last_position < error.last_position


def _without_a_cause(shown: list[_Sighting]) -> Diagnosis:
    return Diagnosis(None, _evidence(shown), _REMEDY_WITHOUT_A_CAUSE)


def _evidence(sightings: list[_Sighting]) -> str:
    """The first few lines of these sightings. A line that several of them have is given once."""
    lines: dict[int, str] = {}
    for sighting in sightings:
        for position, text in sighting.shown().items():
            lines.setdefault(position, text)
    distinct: list[str] = []
    for text in lines.values():
        if not any(earlier in text for earlier in distinct):
            distinct.append(text)
    return printable("\n".join(distinct[:_MOST_LINES]))


def _without_echoes_of(exception: _Sighting, seen: list[_Sighting]) -> list[_Sighting]:
    """Drop the time-outs that a failure on another rank explains, unless it is one of them."""
    exception_end = exception.position + len(exception.first_line)
    echoes = [sighting for sighting in seen if sighting.weight == Weight.ECHO]
    if any(echo.position < exception_end for echo in echoes):
        return seen
    return [sighting for sighting in seen if sighting.weight != Weight.ECHO]


def diagnose_stream(stream: BinaryIO, extra: Sequence[Signature] = ()) -> Diagnosis:
    """Diagnoses a saved log, which is UTF-8 unless a byte-order mark says otherwise."""
    import webencodings

    scanner = Scanner(extra)
    blocks = iter(lambda: stream.read(_BLOCK), b"")
    texts, _ = webencodings.iter_decode(blocks, "utf-8")
    for text in texts:
        # A log that is copied from a web page may have no-break spaces.
        scanner.feed(text.replace("\xa0", " ").encode())
    return scanner.diagnose()
