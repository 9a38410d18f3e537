"""Who gets which cores: pure functions over masks of slots."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_neuron.hardware.inventory import Want
from pytest_neuron.leasing.packing import free_starts, pack, place_in_turn, usable_slots
from pytest_neuron.util.ranges import bits, run_of, union

# Ends the id of a claim that only stands for lost records. Real claims count from 1.
PLACEHOLDER = ".0"
# Up to this many wants, there is time to try every place in the order of preference.
_FEW = 2


@dataclass
class Claim:
    """A request for cores, which becomes a lease once `granted` is filled."""

    id: str
    owner: str
    ticket: int
    wants: tuple[Want, ...]
    label: str
    since: float
    per_device: int
    granted: tuple[int, ...] = ()
    reserved: int = 0

    @property
    def slots(self) -> int:
        return union(self.granted)

    @property
    def is_placeholder(self) -> bool:
        return self.id.endswith(PLACEHOLDER)


def settle(claims: Iterable[Claim], blocked: int) -> list[Claim]:
    """Grant what can be granted, oldest first, and return the claims that were.

    A claim that can't be served reserves one place and keeps it, so that place drains and younger
    claims fill in only around it.
    """
    claims = sorted(claims, key=lambda claim: claim.ticket)
    busy = blocked | union(claim.slots for claim in claims)
    reserved = 0
    granted = []
    for claim in claims:
        if claim.granted:
            continue
        places = fit(claim.wants, busy | reserved, claim.per_device)
        if not places and claim.reserved and not claim.reserved & (busy | reserved):
            # `fit` may overlook a tight layout, but this finds the one that was reserved.
            places = pack(claim.wants, ~claim.reserved)
            claim.reserved = 0
        if places:
            claim.granted = places
            claim.reserved = 0
            busy |= claim.slots
            granted.append(claim)
            continue
        if not claim.reserved or claim.reserved & blocked:
            # What its own owner holds will not drain while that owner waits.
            mine = [other for other in claims if other.owner == claim.owner]
            own = union(other.slots for other in mine if not other.is_placeholder)
            claim.reserved = _least_busy(claim.wants, blocked | own, busy | reserved)
        reserved |= claim.reserved
    return granted


def fit(wants: Sequence[Want], taken: int, per_device: int) -> tuple[int, ...] | None:
    """A place for every want, in the fullest neighbourhoods, so that wide gaps survive.

    The places are always free, allowed and apart. None is certain for up to 8 wants, and for up to
    64 of one or two sorts, where equal wants are one sort. Wants that have only one place count
    towards neither limit. With more wants of more sorts the search is cut short, so it may refuse
    a tight layout that exists.

    Such a claim waits longer, but is not starved. Whether it fits depends only on the slots that
    it could use, so what fits an idle host is placed whenever those are free. `settle` also grants
    it once its reserved place has drained.
    """

    def room_around(place: int, used: int) -> list[int]:
        """The free slots on the place's device, and in its groups of 4 and 8 devices."""
        start = (place & -place).bit_length() - 1
        room = []
        for size in (per_device, per_device * 4, per_device * 8):
            neighbourhood = run_of(start - start % size, size)
            room.append((neighbourhood & ~used).bit_count())
        return room

    def fullest_place(want: Want, used: int) -> int:
        places = _first_place_on_each_device(want, used, per_device)
        return min(places, key=lambda place: room_around(place, used), default=0)

    if len(wants) <= _FEW:
        return _search(wants, taken, room_around)
    packed = pack(wants, taken)
    if packed is None:
        return None
    return place_in_turn(wants, taken, fullest_place) or packed


def _first_place_on_each_device(want: Want, taken: int, per_device: int) -> Iterator[int]:
    starts = free_starts(want, taken)
    while starts:
        start = (starts & -starts).bit_length() - 1
        yield run_of(start, want.size)
        next_device = start - start % per_device + per_device
        starts = starts >> next_device << next_device


def _least_busy(wants: Sequence[Want], blocked: int, busy: int) -> int:
    """The slots of unblocked places that have few cores to wait for, or 0.

    `pack` can always place the wants within them.
    """

    def busy_slots(place: int, used: int) -> int:
        return (place & busy).bit_count()

    if len(wants) <= _FEW:
        return union(_search(wants, blocked, busy_slots) or ())
    packed = pack(wants, blocked)
    if packed is None:
        return 0

    # A place that is passed over never comes free again, so equal wants share one iterator.
    ranked = {want: iter(_ranked(want, blocked, busy_slots)) for want in set(wants)}

    def least_busy_place(want: Want, used: int) -> int:
        return next((place for place in ranked[want] if not place & used), 0)

    slots = union(place_in_turn(wants, blocked, least_busy_place) or packed)
    if pack(wants, ~slots):
        return slots
    return usable_slots(wants, blocked)


def _search(
    wants: Sequence[Want], taken: int, cost: Callable[[int, int], Any]
) -> tuple[int, ...] | None:
    """Place each want in turn, trying its cheapest place first and backing up at a dead end."""
    if not wants:
        return ()
    for place in _ranked(wants[0], taken, cost):
        rest = _search(wants[1:], taken | place, cost)
        if rest is not None:
            return (place, *rest)
    return None


def _ranked(want: Want, taken: int, cost: Callable[[int, int], Any]) -> list[int]:
    """The want's free places, cheapest first."""
    places = [run_of(start, want.size) for start in bits(free_starts(want, taken))]
    return sorted(places, key=lambda place: cost(place, taken))
