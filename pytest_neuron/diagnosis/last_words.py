"""Picks the lines that best explain a failure for which no signature is known."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from typing import NamedTuple

from pytest_neuron.diagnosis.harmless import is_harmless, is_wrapper
from pytest_neuron.diagnosis.levels import Level, level_of
from pytest_neuron.diagnosis.phrases import Block

_COMPLAINT = re.compile(
    r"error|exception|fail|fatal|abort|cannot|can't|could not|couldn't|unable|invalid|denied"
    r"|refused|no such|not found|not supported|unsupported|unknown|missing|must |timed out"
    r"|killed|terminat|exceed|too (?:many|large|long)|not (?:set|allowed|exist)|required"
)
# What tells nothing alone: a traceback's frames and quotations, a banner's rule, a dump of state,
# and a request that was answered.
_FILLER = re.compile(
    r'Traceback \(most|File "|(?:^|[\]:)] ) {4}|\sat [\w.$<>/]+\(|[*=^~#-]{5}\s*$|[\]:]\s*$'
    r"|During handling of the above|The above exception was|nrt_infodump"
    r'| HTTP/[0-9.]{1,3}" [123][0-9][0-9]\b'
)


class LastWords(NamedTuple):
    """Where the lines begin, and the level of the first."""

    level: Level
    positions: list[int]


def last_words(block: Block, known: Container[int]) -> LastWords:
    """The gravest lines of the last burst of errors, or else the last plain line that complains.

    Lines that begin at a `known` position are left out, unless they are fatal.
    """
    errors: list[tuple[Level, int]] = []
    complaints: list[int] = []
    for start, line in _lines_backwards(block):
        level = level_of(line, len(line))
        if level is Level.INFO and errors:
            break
        if level < Level.PLAIN or _FILLER.search(line):
            continue
        if start in known and level is not Level.FATAL:
            continue
        if level is Level.PLAIN and (complaints or not _COMPLAINT.search(line.lower())):
            continue
        if is_wrapper(line) or is_harmless(block, start, is_sure_sign=False):
            continue
        if level is Level.PLAIN:
            complaints.append(start)
        else:
            errors.append((level, start))
    if not errors:
        return LastWords(Level.PLAIN, complaints)
    gravest = max(level for level, _ in errors)
    return LastWords(gravest, sorted(start for level, start in errors if level is gravest))


def _lines_backwards(block: Block) -> Iterator[tuple[int, str]]:
    end = len(block.data)
    while end > block.start:
        start, _ = block.line_around(end - 1)
        line = block.data[start:end].decode(errors="replace").rstrip()
        if line:
            yield start, line
        end = start
