"""Neuron, as the ledger's `Hardware`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from pytest_neuron.core.variables import CORES_VARIABLE
from pytest_neuron.errors import InputError
from pytest_neuron.hardware.inventory import Inventory
from pytest_neuron.hardware.neuron import discovery, pinning, topology
from pytest_neuron.hardware.paths import HostPaths
from pytest_neuron.hardware.protocol import Driver
from pytest_neuron.util.ranges import name_ids, parse_ids


class NeuronHardware:
    """A host's Inferentia or Trainium devices."""

    example = "trn1.32xlarge"
    check_size = staticmethod(topology.check_size)
    want_for = staticmethod(topology.want_for)
    devices_of = staticmethod(pinning.devices_of)

    def __init__(self, paths: HostPaths) -> None:
        self._paths = paths

    def discover(self, env: Mapping[str, str], ask_tool: bool) -> Inventory | None:
        return discovery.discover(self._paths.root, env, ask_tool)

    def why_none(self) -> str:
        return discovery.why_none(self._paths.root)

    def describe(self, inventory: Inventory, slots: int) -> list[str]:
        return [
            name_ids("device", (device.index for device in inventory.devices_of(slots))),
            name_ids("core", inventory.core_ids(slots)),
            f"logical core size {inventory.lnc}",
        ]

    def inherited_slots(self, inventory: Inventory, env: Mapping[str, str]) -> int:
        visible = env.get(CORES_VARIABLE, "").strip()
        if not visible:
            return inventory.slots
        try:
            return inventory.slots_of_cores(parse_ids(visible))
        except InputError as error:
            raise InputError(f"the inherited {CORES_VARIABLE}={visible[:40]}: {error}") from None

    def open_driver(
        self,
        inventory: Inventory,
        ignore: Collection[str],
        warn: Callable[[str], None] = lambda text: None,
    ) -> Driver:
        # Late, since a run that only skips has no use for it.
        from pytest_neuron.hardware.neuron.judging import NeuronDriver

        return NeuronDriver(inventory, self._paths.ioctl, ignore, warn)
