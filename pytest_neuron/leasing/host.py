"""The host that the settings select, and the part of it that a run may use."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_neuron.core.devices import Devices
from pytest_neuron.core.values import Need
from pytest_neuron.errors import InputError, Unsuitable
from pytest_neuron.hardware.choice import hardware_at
from pytest_neuron.hardware.inventory import Inventory, Span, Want
from pytest_neuron.hardware.paths import HostPaths
from pytest_neuron.hardware.protocol import Hardware
from pytest_neuron.leasing.placement import fit
from pytest_neuron.leasing.statedir import StateDir
from pytest_neuron.settings import Settings
from pytest_neuron.util.ranges import name_ids
from pytest_neuron.util.tags import LEASE_VARIABLE


@dataclasses.dataclass
class LocalHost:
    """A host, real or simulated, and the slots of it that this run may use."""

    paths: HostPaths
    hardware: Hardware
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

    def devices_of(self, span: Span, in_container: bool) -> Devices:
        return self.hardware.devices_of(span, in_container, self.paths.variables)

    def wants(self, needs: Sequence[Need], within: int | None = None) -> list[Want]:
        """Where the needs could go, all at once, on an idle host; or `Unsuitable`."""
        if self.inventory is None:
            raise Unsuitable(self.hardware.why_none())
        for align in (True, False):
            wants = [
                self.hardware.want_for(need, self.inventory, within or self.allowed, align)
                for need in needs
            ]
            if len(wants) <= 1 or fit(wants, 0, self.inventory.physical_per_device):
                return wants
        which = "both" if len(needs) == 2 else "all of them"
        cores = name_ids(self.paths.accelerator.core, self.cores)
        raise Unsuitable(f"this run may use {cores}, too few for {which}")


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
    if outer and outer.paths.accelerator != settings.accelerator:
        outer = None
    is_nested = outer is not None and _is_same_host(outer, settings)
    with contextlib.ExitStack() as at_close:
        if outer and is_nested:
            paths = dataclasses.replace(outer.paths, state_dir=nested_dir(outer.paths, outer.id))
        else:
            paths = find_paths(at_close)
        hardware = hardware_at(paths)
        inventory = hardware.discover(os.environ, ask_tool)
        host = LocalHost(paths, hardware, inventory)
        host.allowed = _within_limits(host, settings)
        if outer and is_nested:
            host.allowed &= outer.slots
            host.parent = outer.id
        elif inventory and not outer:
            host.allowed &= hardware.inherited_slots(inventory, os.environ)
        host.close = at_close.pop_all().close
        return host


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


def _within_limits(host: LocalHost, settings: Settings) -> int:
    """The slots that --neuron-devices and --neuron-cores leave."""
    inventory = host.inventory
    accelerator = settings.accelerator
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
    for name, noun, ids, present in (
        ("devices", accelerator.device, settings.devices, devices),
        ("cores", accelerator.core, settings.cores, cores),
    ):
        given = settings.given.get(name)
        # In the ini file it is only a limit, so that a laptop still skips.
        if ids is not None and given and not given.in_file:
            _check_present(given.origin, noun, ids, present, host)
            demanded.append(given.origin)
    if len(demanded) == 2 and not allowed:
        both = " and ".join(demanded)
        raise InputError(f"{both} have no {accelerator.core} in common; give only one of them")
    return allowed


def _check_present(
    origin: str, noun: str, ids: tuple[int, ...], present: tuple[int, ...], host: LocalHost
) -> None:
    absent = set(ids) - set(present)
    if not absent:
        return
    if present:
        here = f"this host has {name_ids(noun, present)}"
        if len(ids) == 1:
            here += " (a number is an id, not a count)"
    else:
        here = host.hardware.why_none()
    raise InputError(
        f"{origin} names {name_ids(noun, absent)}, but {here}. Name {noun}s that are here, "
        f"leave it out, or simulate with --neuron-sim={host.hardware.example}."
    )
