"""The two searches. They know nothing of images, and learn only from the trials they ask for."""

from __future__ import annotations

import contextlib
import enum
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

# Skips can leave more sets to try than anybody could wait for.
MOST_TRIALS = 64
# After so many skips in a row, the search of the changes goes on above them.
_SKIPS_IN_A_ROW = 4


class Verdict(enum.Enum):
    GOOD = "good"
    BAD = "bad"
    SKIP = "skip"


class Boundary(NamedTuple):
    """Where a list turns bad. Whatever lies between the two was skipped."""

    last_good: int
    first_bad: int


def find_boundary(length: int, trial: Callable[[int], Verdict]) -> Boundary:
    """Searches a list whose first entry is good, and whose last is bad."""
    return Boundary(*_narrow(0, length - 1, trial, most_skips=length))


def _narrow(
    low: int, high: int, trial: Callable[[int], Verdict], most_skips: int
) -> tuple[int, int]:
    """Moves two ends together. `high` stays bad, and `low` never is."""
    skipped: list[int] = []
    in_a_row = 0
    while True:
        skipped = sorted(place for place in skipped if low < place < high)
        if in_a_row == most_skips:
            low = skipped[-1]
            in_a_row = 0
            continue
        # A skip's neighbours tend to skip too, so this stays as far from them as it can.
        start, end = max(itertools.pairwise([low, *skipped, high]), key=lambda gap: gap[1] - gap[0])
        if end - start < 2:
            return low, high
        middle = (start + end) // 2
        verdict = trial(middle)
        in_a_row = in_a_row + 1 if verdict is Verdict.SKIP else 0
        if verdict is Verdict.BAD:
            high = middle
        elif verdict is Verdict.GOOD:
            low = middle
        else:
            skipped.append(middle)


class Culprits(NamedTuple):
    """The smallest set of changes that was seen to be bad."""

    members: frozenset[int]
    # Whether it was seen to be good without each one of them.
    needs_all: bool
    # Whether `MOST_TRIALS` ended the search.
    gave_up: bool


def find_culprits(changes: int, trial: Callable[[frozenset[int]], Verdict]) -> Culprits:
    """Searches the sets of some changes, of which none is good and all are bad.

    There are fewer skips if each change comes after those that it depends on.
    """
    search = _SetSearch(changes, trial)
    with contextlib.suppress(_OutOfTrials):
        search.halve()
        while search.drop_some():
            pass
        return Culprits(search.smallest, search.needs_all(), gave_up=False)
    return Culprits(search.smallest, needs_all=False, gave_up=True)


class _OutOfTrials(Exception):
    pass


class _SetSearch:
    def __init__(self, changes: int, trial: Callable[[frozenset[int]], Verdict]) -> None:
        self._trial = trial
        self._trials = 0
        self.smallest = frozenset(range(changes))
        self._known = {frozenset[int](): Verdict.GOOD, self.smallest: Verdict.BAD}

    def _try(self, members: frozenset[int]) -> Verdict:
        if members not in self._known:
            if self._trials == MOST_TRIALS:
                raise _OutOfTrials
            self._trials += 1
            self._known[members] = self._trial(members)
        if self._known[members] is Verdict.BAD and len(members) < len(self.smallest):
            self.smallest = members
        return self._known[members]

    def halve(self) -> None:
        """Finds the last change that is needed, keeps it, and searches those before it."""
        kept: set[int] = set()

        def with_the_first(number: int) -> Verdict:
            return self._try(frozenset(range(number)) | kept)

        left = len(self.smallest)
        while (verdict := with_the_first(0)) is not Verdict.BAD:
            # If those that are kept can't run alone, a skip says that they still lack something.
            most_skips = 1 if verdict is Verdict.SKIP else _SKIPS_IN_A_ROW
            left, end = _narrow(0, left, with_the_first, most_skips)
            kept.update(range(left, end))

    def drop_some(self) -> bool:
        """Looks for a bad part of the smallest set. Skips may have kept more than is needed."""
        whole = self.smallest
        doubtful = []
        for member in sorted(whole):
            verdict = self._try(whole - {member})
            if verdict is Verdict.BAD:
                return True
            if verdict is Verdict.SKIP:
                doubtful.append(member)
        needed = whole.difference(doubtful)
        for part in _parts_of(doubtful):
            members = needed.union(part)
            if not self._is_part_of_a_good_set(members) and self._try(members) is Verdict.BAD:
                return True
        return False

    def _is_part_of_a_good_set(self, members: frozenset[int]) -> bool:
        good = (one for one, verdict in self._known.items() if verdict is Verdict.GOOD)
        return any(members <= one for one in good)

    def needs_all(self) -> bool:
        return all(self._try(self.smallest - {one}) is Verdict.GOOD for one in self.smallest)


def _parts_of(members: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Gives every smaller part, first those that separate the fewest that may belong together."""
    for cut in range(len(members)):
        yield tuple(members[cut + 1 :])
        yield tuple(members[:cut])
    for size in sorted(range(len(members)), key=lambda size: min(size, len(members) - size)):
        yield from itertools.combinations(members, size)
