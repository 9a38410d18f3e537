"""Where on a host a need can be placed.

Three rules can refuse a need, because the runtime is known to enforce them: a process's cores are
consecutive, only trn2 and later have a logical core size of 2, and trn1 runs collectives on only
some numbers of cores. Alignment comes from how Kubernetes hands out devices, so it only steers.
"""

from __future__ import annotations

import dataclasses
import functools

from pytest_neuron.core.values import Need
from pytest_neuron.errors import OtherChip, Unsuitable
from pytest_neuron.hardware.inventory import Inventory, Want
from pytest_neuron.hardware.neuron.discovery import FIXED_LNC_FAMILIES
from pytest_neuron.util.ranges import bits, name_ids, run_of, union


def check_size(need: Need, inventory: Inventory) -> int:
    """The need in logical cores, or `Unsuitable` if no host with this chip could serve it."""
    need = _widest(need, inventory)
    lnc = need.lnc or inventory.lnc
    if lnc != 1 and inventory.family in FIXED_LNC_FAMILIES:
        raise OtherChip(f"{inventory.family} has only logical core size 1")
    if need.cores:
        cores = _count(need.cores)
    else:
        cores = _count(need.devices or 1) * (inventory.physical_per_device // lnc)
    together = need.group or cores
    if need.server and need.collective and inventory.family == "trn1" and not _trn1_runs(together):
        raise OtherChip(f"trn1 can't run a server on {together} cores, only on 1, 2, 8, 16, 32")
    return cores


def _widest(need: Need, inventory: Inventory) -> Need:
    if need.earlier is None:
        return need
    both = [
        dataclasses.replace(need, earlier=None),
        dataclasses.replace(need.earlier, lnc=need.lnc),
    ]
    return max(both, key=lambda one: check_size(one, inventory))


def _count(amount: int | tuple[int, ...]) -> int:
    if isinstance(amount, int):
        return amount
    return len(amount)


def _trn1_runs(cores: int) -> bool:
    """The sizes that the runtime names when it refuses to load collectives."""
    return cores in (1, 2, 8, 16) or cores % 32 == 0


@functools.lru_cache(maxsize=1024)
def want_for(need: Need, inventory: Inventory, allowed: int, align: bool = True) -> Want:
    """The places for `need` within `allowed`, or `Unsuitable` with the reason.

    With `align`, these are only the aligned places, if there are any.
    """
    need = _widest(need, inventory)
    cores = check_size(need, inventory)
    lnc = need.lnc or inventory.lnc
    size = cores * lnc
    starts = _consecutive_starts(inventory, allowed, size, lnc)
    named = _named_slots(need, inventory, lnc)
    if named is not None:
        starts &= _start_of(named, size)
    if not starts:
        reason = _describe_allowed(inventory, allowed, lnc)
        if named is None and allowed.bit_count() >= size:
            reason += f", and no {cores} of them are consecutive on the host"
        raise Unsuitable(reason)

    aligned = starts & _aligned_starts(inventory, cores, need.group or cores, lnc)
    if align and aligned:
        return Want(size, aligned)
    return Want(size, starts)


def _describe_allowed(inventory: Inventory, allowed: int, lnc: int) -> str:
    cores = name_ids("core", inventory.core_ids(allowed, lnc))
    devices = name_ids("device", (device.index for device in inventory.devices_of(allowed)))
    return f"this run may use {cores} ({devices})"


def _start_of(named: int, size: int) -> int:
    """The mask of the first of the `named` slots, or 0 if the host lacks some of them."""
    if named.bit_count() != size:
        return 0
    return 1 << next(bits(named))


def _named_slots(need: Need, inventory: Inventory, lnc: int) -> int | None:
    """The slots of a need that gives ids. None for a count."""
    if isinstance(need.cores, tuple):
        return inventory.slots_of_cores(need.cores, lnc)
    if isinstance(need.devices, tuple):
        return inventory.slots_of_devices(need.devices)
    return None


def _consecutive_starts(inventory: Inventory, allowed: int, size: int, lnc: int) -> int:
    """The starts of allowed runs that are consecutive on the host and in this process's ids."""
    physical = inventory.physical_per_device
    by_minor = {device.minor: device for device in inventory.devices}
    starts = 0
    for device in inventory.devices:
        for offset in range(0, physical, lnc):
            start = device.minor * physical + offset
            if run_of(start, size) & ~allowed:
                continue
            last_minor = (start + size - 1) // physical
            spanned = [by_minor[minor] for minor in range(device.minor, last_minor + 1)]
            shift = device.index - device.minor
            if all(other.index - other.minor == shift for other in spanned):
                starts |= 1 << start
    return starts


def _step(inventory: Inventory, cores: int, group: int, lnc: int) -> int:
    """The slots between aligned starts, for a run of more than one device."""
    physical = inventory.physical_per_device
    if inventory.family in ("inf1", "inf2"):
        return physical
    # An unusual size is aligned for the largest usual servers that fill it.
    usual = [16, 8, 4]
    if inventory.family != "trn1":
        usual.append(2)
    for devices in usual:
        slots = devices * physical
        if slots <= group * lnc and cores * lnc % slots == 0:
            return slots
    return physical


def _aligned_starts(inventory: Inventory, cores: int, group: int, lnc: int) -> int:
    """The starts that keep a small run on one device, and a large one in a group of devices."""
    physical = inventory.physical_per_device
    size = cores * lnc
    end = inventory.slots.bit_length()
    if size > physical:
        step = _step(inventory, cores, group, lnc)
        return union(1 << slot for slot in range(0, end, step))
    step = lnc
    if physical % size == 0:
        step = size
    return union(1 << slot for slot in range(0, end, step) if slot % physical + size <= physical)
