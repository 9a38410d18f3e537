"""Finds the Neuron devices that a process can see."""

from __future__ import annotations

import errno
import os
import re
import stat
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pytest_neuron.core.variables import LNC_VARIABLE
from pytest_neuron.errors import InputError
from pytest_neuron.hardware.inventory import Device, Inventory
from pytest_neuron.hardware.neuron.neuron_ls import Listed, NeuronLs, ToolError
from pytest_neuron.hardware.protocol import BrokenDriver
from pytest_neuron.util.ranges import format_ids, name_ids, run_of

FIXED_LNC_FAMILIES = ("inf1", "inf2", "trn1")
_FAMILY = re.compile(r"(?:inf|trn)[0-9]+")
_WAY_OUT = "Run `sudo modprobe neuron`, or reinstall aws-neuronx-dkms for this kernel."


@dataclass(frozen=True)
class _Node:
    """A device node, and what sysfs says of it."""

    index: int
    path: Path
    minor: int
    sysfs: Path
    # 0 if sysfs doesn't say.
    physical_cores: int


def discover(root: Path, env: Mapping[str, str], ask_tool: bool = True) -> Inventory | None:
    """Read the host's hardware. None where it has none; a broken driver is a `DriverError`."""
    if sys.platform != "linux":
        return None
    instance_type = _read(root / "sys/devices/virtual/dmi/id/product_name")
    driver_version = _read(root / "sys/module/neuron/version")
    nodes = _find_nodes(root)
    if not nodes:
        _check_none_is_expected(root, instance_type, driver_version)
        return None

    physical = max(node.physical_cores for node in nodes)
    listed: dict[int, Listed] = {}
    tool_problem = None
    tool = NeuronLs(root)
    if ask_tool or not physical:
        try:
            listed = tool.devices()
        except ToolError as error:
            tool_problem = str(error)
    _check_all_are_described(nodes, listed, tool_problem)

    # The devices of a host are alike, so any one fills in what sysfs doesn't say.
    sample = next((listed[node.index] for node in nodes if node.index in listed), None)
    if sample and not physical:
        physical = sample.logical_cores * sample.lnc
    if sample and not instance_type:
        instance_type = sample.instance_type

    family = _family(nodes[0].sysfs, instance_type, physical)
    return Inventory(
        root=root,
        instance_type=instance_type,
        family=family,
        driver_version=driver_version,
        physical_per_device=physical,
        lnc=_lnc(family, env, sample),
        devices=tuple(_device(node, physical, listed.get(node.index)) for node in nodes),
        tool_problem=tool_problem,
        ultraserver=_is_ultraserver(root, instance_type),
        tool_output=tool.output,
    )


def _find_nodes(root: Path) -> list[_Node]:
    # A container sees all of the host's devices in sysfs, so only /dev says which are usable.
    nodes = []
    for index, path in _numbered(root / "dev", "neuron").items():
        if _is_denied(path):
            continue
        minor = _minor(path, index)
        sysfs = _sysfs_folder(root, minor)
        nodes.append(_Node(index, path, minor, sysfs, _physical_cores(sysfs)))
    return nodes


def denied_devices(root: Path) -> list[int]:
    """Those that this process's cgroup keeps from it, as Slurm does with other jobs' devices."""
    return [index for index, path in _numbered(root / "dev", "neuron").items() if _is_denied(path)]


def _is_denied(node: Path) -> bool:
    # An open that works would disturb the driver. So only one that must fail is tried.
    if os.access(node, os.R_OK | os.W_OK):
        return False
    try:
        os.close(os.open(node, os.O_RDWR | os.O_NONBLOCK))
    except OSError as error:
        return error.errno == errno.EPERM  # a wrong mode gives EACCES
    return False


def _check_none_is_expected(
    root: Path, instance_type: str | None, driver_version: str | None
) -> None:
    """Raise on a Neuron instance whose driver shows no device."""
    if not instance_type or not _FAMILY.match(instance_type) or _in_sysfs(root):
        return
    state = "is not loaded"
    if driver_version:
        state = "found no device"
    raise BrokenDriver(f"this is a {instance_type}, but the Neuron driver {state}", _WAY_OUT)


def _check_all_are_described(
    nodes: list[_Node], listed: dict[int, Listed], tool_problem: str | None
) -> None:
    for node in nodes:
        if not node.physical_cores and node.index not in listed:
            raise BrokenDriver(
                f"{node.path} exists, but the driver doesn't describe it in {node.sysfs}"
                f" and {tool_problem or 'neuron-ls does not list it'}",
                _WAY_OUT,
            )


def _device(node: _Node, physical: int, listed: Listed | None) -> Device:
    first_physical = node.index * physical
    if listed is None:
        links = _links(node.sysfs)
    else:
        links = listed.links
        if listed.first_core is not None:
            first_physical = listed.first_core * listed.lnc
    return Device(
        index=node.index,
        minor=node.minor,
        node=node.path,
        sysfs=node.sysfs,
        slots=run_of(node.minor * physical, physical),
        first_physical=first_physical,
        links=links,
    )


def why_none(root: Path) -> str:
    """Why `discover` found no hardware."""
    if sys.platform != "linux":
        return f"Neuron needs Linux, and this is {sys.platform}"
    denied = denied_devices(root)
    if denied:
        return (
            f"this job's cgroup denies it {name_ids('device', denied)} (ask the scheduler for "
            "Neuron devices, or in a container pass them with --device)"
        )
    known = _in_sysfs(root)
    if known:
        return (
            f"the host has Neuron devices {format_ids(known)}, but {root / 'dev'} has none of "
            "them (in a container, pass them with --device)"
        )
    return f"this host has no Neuron device (no {root / 'dev/neuron*'})"


def _is_ultraserver(root: Path, instance_type: str | None) -> bool:
    if instance_type and instance_type.startswith(("trn2u.", "trn2p.", "trn2eu.")):
        return True
    # Other hosts have this file too, with only a newline in it.
    return _read(root / "sys/class/neuron_device/ultraserver_mode") is not None


def _read(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip() or None
    except OSError:
        return None


def _numbered(folder: Path, prefix: str) -> dict[int, Path]:
    """The entries of `folder` that are named `prefix` and a number, in the numbers' order."""
    try:
        names = os.listdir(folder)
    except OSError:
        return {}
    entries = []
    for name in names:
        found = re.fullmatch(prefix + "([0-9]{1,2})", name)
        if found:
            entries.append((int(found[1]), folder / name))
    return dict(sorted(entries))


def _in_sysfs(root: Path) -> list[int]:
    """The numbers of the devices that the driver has found."""
    numbers: set[int] = set()
    for place in ("sys/class/neuron_device", "sys/devices/virtual/neuron_device"):
        numbers.update(_numbered(root / place, "neuron"))
    return sorted(numbers)


def _sysfs_folder(root: Path, minor: int) -> Path:
    virtual = root / f"sys/devices/virtual/neuron_device/neuron{minor}"
    if virtual.is_dir():
        return virtual
    return root / f"sys/class/neuron_device/neuron{minor}"


def _minor(node: Path, index: int) -> int:
    try:
        status = node.stat()
    except OSError as error:
        raise BrokenDriver(f"can't examine {node}: {error.strerror}", _WAY_OUT) from None
    if stat.S_ISCHR(status.st_mode):
        return os.minor(status.st_rdev)
    return index


def _physical_cores(folder: Path) -> int:
    # Only root can read core_count before driver 2.28.
    stated = _read(folder / "core_count")
    if stated and stated.isdecimal():
        return int(stated)
    return len(_numbered(folder, "neuron_core"))


def _links(folder: Path) -> tuple[int, ...]:
    text = _read(folder / "connected_devices") or ""
    return tuple(sorted(int(number) for number in re.findall("[0-9]+", text)))


def _family(folder: Path, instance_type: str | None, physical: int) -> str:
    # Not arch_type: inf2 and trn2 both call themselves NDv3.
    for name in (_read(folder / "info/architecture/instance_type"), instance_type):
        found = _FAMILY.match((name or "").lower())
        if found:
            return found[0]
    if physical == 4:
        return "inf1"
    return "unknown"


def _lnc(family: str, env: Mapping[str, str], sample: Listed | None) -> int:
    """How many physical cores make a logical one, for a process with this environment."""
    if family in FIXED_LNC_FAMILIES:
        return 1
    stated = env.get(LNC_VARIABLE)
    if not stated:
        stated = env.get("NEURON_RT_VIRTUAL_CORE_SIZE", "")
    stated = stated.strip()
    if stated in ("1", "2"):
        return int(stated)
    if stated:
        raise InputError(f"{LNC_VARIABLE}={stated[:20]!r} is not 1 or 2; correct or unset it")
    if sample:
        return sample.lnc
    if family == "unknown":
        return 1
    return 2
