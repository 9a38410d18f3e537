"""Finds room for many wants at once, in a bounded time.

That is bin packing, for which no quick and complete method is known. It runs under the host-wide
lock, so the search is cut short. `placement.fit` says what that means for a caller.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from pytest_neuron.hardware.inventory import Want
from pytest_neuron.util.ranges import run_of, union

# How often one search may try a want at a place. It is enough for every case of 8 different wants,
# and of 64 wants of two sorts.
_TRIES = 2200


def pack(wants: Sequence[Want], taken: int) -> tuple[int, ...] | None:
    """A place for every want. The answer depends only on the slots that the wants could use."""
    if sum(want.size for want in wants) > usable_slots(wants, taken).bit_count():
        return None
    return place_in_turn(wants, taken, _lowest_place) or _search(wants, taken)


def place_in_turn(
    wants: Sequence[Want], taken: int, choose: Callable[[Want, int], int]
) -> tuple[int, ...] | None:
    """Place the wants that have only one place, then the widest first, and never back up.

    `choose` is given a want and the slots taken so far. It returns a place, or 0.
    """

    def turn(index: int) -> tuple[bool, int]:
        return not _has_one_place(wants[index]), -wants[index].size

    places = [0] * len(wants)
    for index in sorted(range(len(wants)), key=turn):
        place = choose(wants[index], taken)
        if not place:
            return None
        places[index] = place
        taken |= place
    return tuple(places)


def free_starts(want: Want, taken: int) -> int:
    """The starts at which the want overlaps nothing that is taken."""
    # Smear `taken` downwards by the want's size, doubling, instead of trying each start.
    covered = 1
    while covered < want.size:
        shift = min(covered, want.size - covered)
        taken |= taken >> shift
        covered += shift
    return want.starts & ~taken


def usable_slots(wants: Sequence[Want], taken: int) -> int:
    """The slots that are in a free place of any want."""
    usable = 0
    for want in set(wants):
        starts = free_starts(want, taken)
        usable |= union(starts << offset for offset in range(want.size))
    return usable


def _has_one_place(want: Want) -> bool:
    return want.starts.bit_count() == 1


def _lowest_place(want: Want, taken: int) -> int:
    starts = free_starts(want, taken)
    return (starts & -starts) * run_of(0, want.size)


def _search(wants: Sequence[Want], taken: int) -> tuple[int, ...] | None:
    """Set aside the wants that are easy to place, and sweep the host for the others."""
    places: dict[Want, list[int]] = defaultdict(list)
    for want in filter(_has_one_place, wants):
        place = _lowest_place(want, taken)
        if not place:
            return None
        places[want].append(place)
        taken |= place

    movable = [want for want in wants if not _has_one_place(want)]
    usable = usable_slots(movable, taken)
    # These fit whatever slots the others leave.
    fillers = [want for want in movable if want.size == 1 and not usable & ~want.starts]
    counts = Counter(movable) - Counter(fillers)
    swept = _Sweep(counts, taken).run()
    if swept is None:
        return None
    for want, place in swept:
        places[want].append(place)
        taken |= place

    for want in fillers:
        place = _lowest_place(want, taken)
        if not place:
            return None
        places[want].append(place)
        taken |= place
    return tuple(places[want].pop() for want in wants)


class _Sweep:
    """Fills the host from its lowest slot up, with each next want at its first free start.

    A partial layout matters only by where it ends, and by its remainder: how many wants of each
    sort it has yet to place. Of two with one remainder, that which ends first is as good or better.
    So equal wants are never tried in each other's places.

    For speed a remainder is one number, with a field of bits for each sort's count. The wider sorts
    have the higher fields, and above them all is the total of slots. Smaller is more promising.
    """

    def __init__(self, counts: Counter[Want], taken: int) -> None:
        self._usable = usable_slots(list(counts), taken)
        field_width = counts.total().bit_length()
        self._total_shift = field_width * len(counts)
        # For each sort: its want, its free starts, its field, and what placing one subtracts.
        self._sorts: list[tuple[Want, int, int, int]] = []
        self._everything = 0
        for number, want in enumerate(sorted(counts, key=lambda want: want.size)):
            shift = number * field_width
            step = (want.size << self._total_shift) + (1 << shift)
            self._sorts.append((want, free_starts(want, taken), run_of(shift, field_width), step))
            self._everything += step * counts[want]
        self._remainders = math.prod(count + 1 for count in counts.values())

        self._end_of = {self._everything: 0}
        self._ending_at: dict[int, list[int]] = defaultdict(list, {0: [self._everything]})
        self._last_placed: dict[int, tuple[Want, int]] = {}

    def run(self) -> list[tuple[Want, int]] | None:
        """Each want with its place."""
        allowance = _TRIES // max(len(self._sorts), 1)
        can_try_all = self._remainders <= allowance
        for end in range(self._usable.bit_length()):
            room = (self._usable >> end).bit_count()
            remainders = self._promising(end, room)
            if not can_try_all:
                del remainders[max(allowance // room, 1) :]
                allowance -= len(remainders)
            self._extend(remainders, end)
        if 0 not in self._end_of:
            return None
        return self._trace_back()

    def _promising(self, end: int, room: int) -> list[int]:
        """The remainders of the layouts that end here and could still be finished, best first."""
        too_much = (room + 1) << self._total_shift
        return sorted(
            remainder
            for remainder in self._ending_at[end]
            if remainder < too_much and self._end_of[remainder] == end
        )

    def _extend(self, remainders: list[int], end: int) -> None:
        if not remainders:
            return
        end_of = self._end_of
        for want, starts, field, step in self._sorts:
            later = starts >> end
            if not later:
                continue
            gap = (later & -later).bit_length() - 1
            new_end = end + gap + want.size
            for remainder in remainders:
                if not remainder & field:
                    continue
                rest = remainder - step
                if rest not in end_of or new_end < end_of[rest]:
                    end_of[rest] = new_end
                    self._ending_at[new_end].append(rest)
                    self._last_placed[rest] = (want, step)

    def _trace_back(self) -> list[tuple[Want, int]]:
        places = []
        remainder = 0
        while remainder != self._everything:
            want, step = self._last_placed[remainder]
            places.append((want, run_of(self._end_of[remainder] - want.size, want.size)))
            remainder += step
        return places
