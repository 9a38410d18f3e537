"""The host that the settings select, and the part of it that a run may use."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_neuron.core.values import Need
from pytest_neuron.core.variables import CORES_VARIABLE
from pytest_neuron.errors import InputError, Unsuitable
from pytest_neuron.hardware.inventory import Inventory, Want
from pytest_neuron.hardware.neuron.discovery import discover, why_none
from pytest_neuron.hardware.neuron.topology import want_for
from pytest_neuron.hardware.paths import HostPaths
from pytest_neuron.leasing.placement import fit
from pytest_neuron.leasing.statedir import StateDir
from pytest_neuron.settings import Settings
from pytest_neuron.util.ranges import name_ids, parse_ids
from pytest_neuron.util.tags import LEASE_VARIABLE


@dataclasses.dataclass
class LocalHost:
    """A host, real or simulated, and the slots of it that this run may use."""

    paths: HostPaths
    inventory: Inventory | None
    allowed: int = 0
    # The lease that this run lives inside, if any.
    parent: str = ""
    close: Callable[[], None] = lambda: None

    @property
    def cores(self) -> tuple[int, ...]:
        if self.inventory is None:
            return ()
        return self.inventory.core_ids(self.allowed)

    @property
    def devices(self) -> tuple[int, ...]:
        if self.inventory is None:
            return ()
        return tuple(device.index for device in self.inventory.devices_of(self.allowed))

    @property
    def instance_type(self) -> str | None:
        """The chip's family, where the type is unknown."""
        if self.inventory is None:
            return None
        return self.inventory.instance_type or self.inventory.family

    @property
    def title(self) -> str:
        if self.paths.simulated:
            return f"SIMULATED {self.instance_type}"
        return str(self.instance_type)

    @property
    def variables(self) -> dict[str, str]:
        """What a process needs in order to find this host's chips."""
        if self.paths.simulated:
            return {"NEURON_SIM_ROOT": str(self.paths.root)}
        return {}

    def wants(self, needs: Sequence[Need], within: int | None = None) -> list[Want]:
        """Where the needs could go, all at once, on an idle host; or `Unsuitable`."""
        if self.inventory is None:
            raise Unsuitable(why_none(self.paths.root))
        for align in (True, False):
            wants = [
                want_for(need, self.inventory, within or self.allowed, align) for need in needs
            ]
            if len(wants) <= 1 or fit(wants, 0, self.inventory.physical_per_device):
                return wants
        which = "both" if len(needs) == 2 else "all of them"
        raise Unsuitable(f"this run may use {name_ids('core', self.cores)}, too few for {which}")


@dataclasses.dataclass(frozen=True)
class _OuterLease:
    """The lease of a test that started this run."""

    id: str
    paths: HostPaths
    slots: int
    instance_type: str | None


def open_host(
    settings: Settings, find_paths: Callable[[contextlib.ExitStack], HostPaths], ask_tool: bool
) -> LocalHost:
    """`find_paths` says where the host is, unless this run lives inside a test's lease."""
    outer = _outer_lease()
    is_nested = outer is not None and _is_same_host(outer, settings)
    with contextlib.ExitStack() as at_close:
        if outer and is_nested:
            paths = dataclasses.replace(outer.paths, state_dir=nested_dir(outer.paths, outer.id))
        else:
            paths = find_paths(at_close)
        inventory = discover(paths.root, os.environ, ask_tool)
        host = LocalHost(paths, inventory, _within_limits(inventory, settings, paths))
        if outer and is_nested:
            host.allowed &= outer.slots
            host.parent = outer.id
        elif inventory and not outer:
            host.allowed &= _visible_slots(inventory)
        host.close = at_close.pop_all().close
        return host


def _visible_slots(inventory: Inventory) -> int:
    """Those that pytest itself was pinned to."""
    visible = os.environ.get(CORES_VARIABLE, "").strip()
    if not visible:
        return inventory.slots
    try:
        return inventory.slots_of_cores(parse_ids(visible))
    except InputError as error:
        raise InputError(f"the inherited {CORES_VARIABLE}={visible[:40]}: {error}") from None


def nested_dir(paths: HostPaths, lease: str) -> Path:
    """A nested run shares out its parent's lease through a ledger of its own."""
    return paths.state_dir / f"{lease}.nested"


def lease_for_children(host: LocalHost, lease: str, slots: int) -> str:
    """The value of `LEASE_VARIABLE`. Other versions of the plugin read it too."""
    instance = host.inventory and host.inventory.instance_type
    data = {"machine": host.paths.to_json(), "lease": lease, "slots": slots, "instance": instance}
    return json.dumps(data)


def _outer_lease() -> _OuterLease | None:
    try:
        data = json.loads(os.environ[LEASE_VARIABLE])
        paths = HostPaths.from_json(data["machine"])
        lease = _OuterLease(data["lease"], paths, data["slots"], data["instance"])
        owner = lease.id.rpartition(".")[0]
    except (KeyError, ValueError, TypeError, AttributeError):
        return None
    if StateDir(paths.state_dir).is_alive(owner):
        return lease
    return None


def _is_same_host(lease: _OuterLease, settings: Settings) -> bool:
    if settings.sim:
        return lease.paths.simulated and settings.sim == lease.instance_type
    return "root" not in settings.given or settings.root == lease.paths.root


def _within_limits(inventory: Inventory | None, settings: Settings, paths: HostPaths) -> int:
    """The slots that --neuron-devices and --neuron-cores leave."""
    allowed = 0
    devices: tuple[int, ...] = ()
    cores: tuple[int, ...] = ()
    if inventory:
        allowed = inventory.slots
        devices = tuple(device.index for device in inventory.devices)
        cores = inventory.core_ids(allowed)
        if settings.devices is not None:
            allowed &= inventory.slots_of_devices(settings.devices)
        if settings.cores is not None:
            allowed &= inventory.slots_of_cores(settings.cores)

    demanded = []
    for noun, ids, present in (
        ("device", settings.devices, devices),
        ("core", settings.cores, cores),
    ):
        given = settings.given.get(f"{noun}s")
        # In the ini file it is only a limit, so that a laptop still skips.
        if ids is not None and given and not given.in_file:
            _check_present(given.origin, noun, ids, present, paths)
            demanded.append(given.origin)
    if len(demanded) == 2 and not allowed:
        raise InputError(f"{' and '.join(demanded)} have no core in common; give only one of them")
    return allowed


def _check_present(
    origin: str, noun: str, ids: tuple[int, ...], present: tuple[int, ...], paths: HostPaths
) -> None:
    absent = set(ids) - set(present)
    if not absent:
        return
    if present:
        here = f"this host has {name_ids(noun, present)}"
        if len(ids) == 1:
            here += " (a number is an id, not a count)"
    else:
        here = why_none(paths.root)
    raise InputError(
        f"{origin} names {name_ids(noun, absent)}, but {here}. Name {noun}s that are here, "
        "leave it out, or simulate with --neuron-sim=trn1.32xlarge."
    )
