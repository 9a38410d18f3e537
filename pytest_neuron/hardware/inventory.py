"""What hardware a process can see.

Cores are held as bit masks of *slots*: physical cores, numbered host-wide by the device node's
minor. Slots mean the same in every container and at every logical core size; ids don't.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from pytest_neuron.core.accelerators import NEURON, Accelerator
from pytest_neuron.util.ranges import bits, name_ids, run_of, union


@dataclass(frozen=True)
class Device:
    """One Neuron device, or one GPU, that this process has a node for."""

    index: int  # in neuron-ls, or in nvidia-smi
    minor: int  # the host's number for it
    node: Path
    sysfs: Path
    slots: int
    first_physical: int  # where its core ids start, in physical cores
    links: tuple[int, ...]  # by host number
    # Only a GPU has these. The second is its index for CUDA.
    uuid: str = ""
    place_on_bus: int = 0


@dataclass(frozen=True)
class Inventory:
    """The devices that this process can see, and what they have in common."""

    root: Path
    instance_type: str | None
    family: str
    driver_version: str | None
    physical_per_device: int
    lnc: int
    devices: tuple[Device, ...]
    tool_problem: str | None = None
    ultraserver: bool = False
    # What `neuron-ls` printed when the host was opened.
    tool_output: str | None = field(default=None, repr=False, compare=False)
    accelerator: Accelerator = NEURON
    # Why each device that is here, and not among `devices`, can't be leased.
    left_out: tuple[str, ...] = ()

    @property
    def slots(self) -> int:
        return union(device.slots for device in self.devices)

    def devices_of(self, slots: int) -> tuple[Device, ...]:
        return tuple(device for device in self.devices if device.slots & slots)

    def core_ids(self, slots: int, lnc: int | None = None) -> tuple[int, ...]:
        """The ids by which this process knows the logical cores in `slots`."""
        size = lnc or self.lnc
        ids = set()
        for device in self.devices:
            for slot in bits(device.slots & slots):
                physical_id = device.first_physical + slot % self.physical_per_device
                ids.add(physical_id // size)
        return tuple(sorted(ids))

    def slots_of_cores(self, ids: tuple[int, ...], lnc: int | None = None) -> int:
        """The slots of those of `ids` that exist."""
        size = lnc or self.lnc
        wanted = set(ids)
        slots = 0
        for device in self.devices:
            for offset in range(0, self.physical_per_device, size):
                if (device.first_physical + offset) // size in wanted:
                    slots |= run_of(device.minor * self.physical_per_device + offset, size)
        return slots

    def slots_of_devices(self, ids: tuple[int, ...]) -> int:
        return union(device.slots for device in self.devices if device.index in ids)

    def name(self, slots: int) -> str:
        """`core 3` or `cores 0-3`."""
        ids = self.core_ids(slots)
        if not ids:
            return f"{self.accelerator.core}s that this process can't see"
        return name_ids(self.accelerator.core, ids)


@dataclass(frozen=True)
class Span:
    """Consecutive cores, at one logical core size."""

    inventory: Inventory
    slots: int
    lnc: int

    @property
    def cores(self) -> tuple[int, ...]:
        return self.inventory.core_ids(self.slots, self.lnc)

    @property
    def devices(self) -> tuple[Device, ...]:
        return self.inventory.devices_of(self.slots)

    @property
    def whole_devices(self) -> bool:
        return union(device.slots for device in self.devices) == self.slots

    @property
    def first_slot(self) -> int:
        return next(bits(self.slots))

    def first(self, cores: int) -> Span:
        """The span of the first so many cores."""
        slots = self.inventory.slots_of_cores(self.cores[:cores], self.lnc)
        return Span(self.inventory, slots, self.lnc)

    def __str__(self) -> str:
        return name_ids(self.inventory.accelerator.core, self.cores)


@dataclass(frozen=True)
class Want:
    """`size` consecutive slots, beginning at any slot in the mask `starts`."""

    size: int
    starts: int
