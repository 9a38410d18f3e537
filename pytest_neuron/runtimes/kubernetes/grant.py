"""The cores that the cluster gave to a pod, as read inside that pod."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from pytest_neuron.core.accelerators import NEURON, Accelerator
from pytest_neuron.errors import InputError
from pytest_neuron.util.ranges import name_ids, parse_ids

# In a pod that is to use only so many of its devices' cores.
CORES_USED_VARIABLE = "PYTEST_NEURON_CORES_USED"
_LINE = re.compile(r"^grant (\w+)=(.*)$", re.MULTILINE)
# Only a device of so many physical cores joins them in pairs.
_PAIRED = 8


class Words(NamedTuple):
    """How messages put the driver's evidence."""

    # After "the driver has", after "saw core 0", and after "is still".
    taken: str
    free: str
    held: str
    # That the pod is on no other core.
    alone: str


@dataclass(frozen=True)
class Device:
    """One device's node in a pod."""

    # In its name in the pod, and on the node.
    index: int
    minor: int
    physical_cores: int


@dataclass(frozen=True)
class Grant:
    """Cores have the ids that `neuron-ls` shows on the node."""

    node: str
    devices: tuple[Device, ...]
    lnc: int
    cores: tuple[int, ...]
    is_simulated: bool
    driver_version: str | None
    # Those that came with its devices, and that it is not meant to use.
    spare: tuple[int, ...] = ()

    accelerator: ClassVar[Accelerator] = NEURON
    words: ClassVar[Words] = Words(
        "marked",
        "unmarked",
        "marked by the driver",
        "no other core of its devices is marked, but those of its neighbours",
    )

    @property
    def cores_per_device(self) -> int:
        return self.devices[0].physical_cores // self.lnc

    def slots_of(self, cores: tuple[int, ...] | None = None) -> set[int]:
        """The physical cores, whose numbers don't depend on the logical core size."""
        chosen = self.cores if cores is None else cores
        return {core * self.lnc + offset for core in chosen for offset in range(self.lnc)}

    def name(self, slots: set[int]) -> str:
        return name_ids(self.accelerator.core, {slot // self.lnc for slot in slots})

    def __str__(self) -> str:
        return f"{name_ids(self.accelerator.core, self.cores)} of {self.node}"


def facts_in(text: str) -> list[tuple[str, str]]:
    """The names and values in the output of `SHOW_GRANT`."""
    return _LINE.findall(text)


def read_grant(text: str, node: str) -> Grant | None:
    """Read the output of `SHOW_GRANT`. None unless that tells exactly which cores they are."""
    lines = facts_in(text)
    facts = dict(lines)
    try:
        described = [value.split() for name, value in lines if name == "device"]
        devices = sorted((Device(*map(int, one)) for one in described), key=lambda one: one.index)
        used = int(facts["used"]) if facts.get("used") else None
        visible = parse_ids(facts["visible"]) if facts["visible"] and not used else None
        physical = devices[0].physical_cores
        lnc = int(facts["lnc"] or 2) if physical == _PAIRED else 1
    except (InputError, ValueError, TypeError, LookupError):
        return None
    if "end" not in facts or not physical or lnc not in (1, 2):
        return None
    cores = _on_the_node(visible, devices, physical // lnc)
    if cores is None:
        return None
    is_simulated = bool(facts.get("simulated"))
    driver = facts.get("driver") or None
    spare = cores[used:] if used else ()
    return Grant(node, tuple(devices), lnc, cores[:used], is_simulated, driver, spare)


def _on_the_node(
    visible: tuple[int, ...] | None, devices: list[Device], per_device: int
) -> tuple[int, ...] | None:
    """AWS documents both that a pod's ids count from its first device, and that they don't."""
    minors = [device.minor for device in devices]
    if visible is None:
        return tuple(minor * per_device + core for minor in minors for core in range(per_device))
    named = sorted({core // per_device for core in visible})
    for numbers in ([device.index for device in devices], list(range(len(devices))), minors):
        # A pod is given just the devices that its cores are on.
        if named == sorted(numbers):
            minor_of = dict(zip(numbers, minors, strict=True))
            cores = (minor_of[one // per_device] * per_device + one % per_device for one in visible)
            return tuple(sorted(cores))
    return None
