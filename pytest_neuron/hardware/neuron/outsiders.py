"""Finds cores that the ledger would give out, and that a server could not take."""

from __future__ import annotations

import functools

from pytest_neuron.core.values import Process
from pytest_neuron.hardware.inventory import Device
from pytest_neuron.hardware.neuron.driver import Driver
from pytest_neuron.hardware.protocol import Taken
from pytest_neuron.util.ranges import name_ids, union


def find_outsiders(driver: Driver, slots: int, neighbours: int) -> Taken:
    """Which of `slots` are held. `neighbours` are the slots that others may rightly be using."""
    devices = driver.inventory.devices_of(slots)
    failed = [device for device in devices if driver.reset_failed(device)]
    if failed:
        names = name_ids("device", (device.index for device in failed))
        unusable = slots & union(device.slots for device in failed)
        return Taken(unusable, f"a failed reset of {names}", failed=True)

    marks = driver.marks(slots)
    if marks is not None and driver.marks_trusted and not marks & slots:
        return Taken()

    readings = _Readings(driver, slots, marks)
    taken = 0
    holders = {}
    for device in devices:
        held = readings.held_on(device, neighbours)
        if held:
            taken |= held
            holders.update({process.pid: process for process in readings.clients_of(device)})
    named = " or ".join(map(str, holders.values()))
    return Taken(taken, named or "a holder that the driver doesn't name", tuple(holders))


class _Readings:
    """What the driver says of some slots. The slow `neuron-ls` runs only if it is needed."""

    def __init__(self, driver: Driver, slots: int, marks: int | None) -> None:
        self._driver = driver
        self._slots = slots
        self._marks = marks
        memory = driver.memory(slots) or {}
        self._with_memory = union(1 << slot for slot, used in memory.items() if used)
        self._listing = functools.cache(driver.processes)

    def held_on(self, device: Device, neighbours: int) -> int:
        """Those of the slots that are held on one device.

        A mark that has not earned trust never blocks a core alone: a wrong guess about the driver
        must not make a host unusable.
        """
        wanted = self._slots & device.slots
        marked = 0
        if self._marks is not None:
            marked = self._marks & wanted
            if self._driver.marks_trusted:
                return marked

        suspect = marked
        if self._driver.memory_is_per_core:
            suspect |= self._with_memory & wanted
        if suspect:
            if self._is_in_use(device):
                return suspect
            if marked:
                self._warn_of_lone_marks(marked)
            return 0

        # With no marks to read, a busy device is held unless its use is explained.
        if self._marks is not None or not self._is_in_use(device):
            return 0
        if self._is_used_on_other_cores(device, neighbours):
            return 0
        return wanted

    def clients_of(self, device: Device) -> list[Process]:
        """The processes that run the Neuron runtime on a device."""
        listing = self._listing() or {}
        return [process for process in listing.get(device.index, ()) if process.uses_runtime]

    def _is_in_use(self, device: Device) -> bool:
        if self._listing() is None:
            return bool(self._with_memory & device.slots)
        return bool(self.clients_of(device))

    def _is_used_on_other_cores(self, device: Device, neighbours: int) -> bool:
        if neighbours & device.slots:
            return True
        return self._driver.memory_is_per_core and bool(self._with_memory & device.slots)

    def _warn_of_lone_marks(self, marked: int) -> None:
        self._driver.warn(
            f"the driver marks {self._driver.inventory.name(marked)} as reserved, but shows no "
            "holder and has not been seen to mark correctly here, so they are used anyway"
        )
