"""NVIDIA GPUs, as the ledger's `Hardware`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping

from pytest_neuron.core.accelerators import NVIDIA
from pytest_neuron.core.devices import Devices, Node
from pytest_neuron.core.values import Need
from pytest_neuron.core.variables import GPUS_VARIABLE
from pytest_neuron.errors import InputError, Unsuitable
from pytest_neuron.hardware.inventory import Device, Inventory, Span, Want
from pytest_neuron.hardware.nvidia.discovery import discover
from pytest_neuron.hardware.nvidia.driver import NvidiaDriver
from pytest_neuron.hardware.paths import HostPaths
from pytest_neuron.hardware.protocol import Driver
from pytest_neuron.util.ranges import bits, name_ids, run_of, union


class NvidiaHardware:
    """A host's GPUs. A GPU's slot is its node's number, which is the same in every container."""

    example = "p5.48xlarge"

    def __init__(self, paths: HostPaths) -> None:
        self._paths = paths
        self._why_none = ""

    def discover(self, env: Mapping[str, str], ask_tool: bool) -> Inventory | None:
        try:
            return discover(self._paths, env)
        except Unsuitable as why:
            self._why_none = str(why)
            return None

    def why_none(self) -> str:
        return self._why_none

    def describe(self, inventory: Inventory, slots: int) -> list[str]:
        return [name_ids(NVIDIA.core, inventory.core_ids(slots))]

    def inherited_slots(self, inventory: Inventory, env: Mapping[str, str]) -> int:
        """As for CUDA, an empty value hides all, and a negative index ends the list."""
        if GPUS_VARIABLE not in env:
            return inventory.slots
        slots = 0
        for name in env[GPUS_VARIABLE].replace(",", " ").split():
            if name.startswith("-"):
                break
            named = [device for device in inventory.devices if _is_called(device, name)]
            if len(named) != 1:
                raise InputError(
                    f"the inherited {GPUS_VARIABLE} has {name[:60]!r}, which is not the index or "
                    f"the UUID of one of {inventory.name(inventory.slots)}; correct or unset it"
                )
            slots |= named[0].slots
        return slots

    def check_size(self, need: Need, inventory: Inventory) -> int:
        return _size(_widest(need))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def want_for(need: Need, inventory: Inventory, allowed: int, align: bool) -> Want:
        need = _widest(need)
        size = _size(need)
        usable = allowed
        ids = need.cores or need.devices
        if isinstance(ids, tuple):
            usable &= inventory.slots_of_devices(ids)
        starts = [start for start in bits(usable) if not run_of(start, size) & ~usable]
        if not starts:
            reason = f"this run may use {inventory.name(allowed) if allowed else 'no GPU'}"
            if usable.bit_count() >= size:
                reason += ", and a lease needs GPUs whose /dev/nvidiaN are numbered in a row"
            raise Unsuitable("; ".join([reason, *inventory.left_out]))
        linked = [start for start in starts if _are_linked(inventory, run_of(start, size))]
        if align and linked:
            starts = linked
        return Want(size, union(1 << start for start in starts))

    def devices_of(
        self, span: Span, in_container: bool, host_variables: Mapping[str, str]
    ) -> Devices:
        nodes = []
        for device in span.devices:
            name = f"/dev/{device.node.name}"
            nodes.append(Node(device.index, device.node, str(device.node), name, device.uuid))
        places = [device.place_on_bus for device in span.devices]
        if in_container:
            places = [sorted(places).index(place) for place in places]
        return Devices(
            family=span.inventory.family,
            driver_version=span.inventory.driver_version,
            lnc=1,
            cores=span.cores,
            cores_seen=tuple(places),
            nodes=tuple(nodes),
            are_whole=True,
            variables={} if in_container else dict(host_variables),
            accelerator=NVIDIA,
        )

    def open_driver(
        self,
        inventory: Inventory,
        ignore: Collection[str],
        warn: Callable[[str], None] = lambda text: None,
    ) -> Driver:
        return NvidiaDriver(inventory, self._paths, ignore, warn)


def _is_called(device: Device, name: str) -> bool:
    """CUDA takes the first characters of a UUID for the whole."""
    if name.startswith("GPU-"):
        return device.uuid.lower().startswith(name.lower())
    return name == str(device.place_on_bus)


def _widest(need: Need) -> Need:
    return max(need, need.earlier or need, key=_size)


def _size(need: Need) -> int:
    amount = need.cores or need.devices or 1
    return amount if isinstance(amount, int) else len(amount)


def _are_linked(inventory: Inventory, slots: int) -> bool:
    """Whether NVLink joins each of these GPUs to all the others."""
    minors = set(bits(slots))
    return all(minors <= {device.minor, *device.links} for device in inventory.devices_of(slots))
