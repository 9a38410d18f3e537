"""Builds a simulated host: the parts of /dev, /sys and /opt/aws/neuron that a real one has."""

from __future__ import annotations

import contextlib
import difflib
import importlib.util
import os
import shlex
import shutil
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

from pytest_neuron.errors import InputError
from pytest_neuron.simulator import chip

# Devices, and how they are linked.
_INSTANCES = {
    "inf1.xlarge": (1, "none"),
    "inf1.2xlarge": (1, "none"),
    "inf1.6xlarge": (4, "chain"),
    "inf1.24xlarge": (16, "ring"),
    "inf2.xlarge": (1, "none"),
    "inf2.8xlarge": (1, "none"),
    "inf2.24xlarge": (6, "chain"),
    "inf2.48xlarge": (12, "ring"),
    "trn1.2xlarge": (1, "none"),
    "trn1.32xlarge": (16, "torus"),
    "trn1n.32xlarge": (16, "torus"),
    "trn2.3xlarge": (1, "none"),
    "trn2.48xlarge": (16, "torus"),
    "trn2n.48xlarge": (16, "torus"),
    "trn2u.48xlarge": (16, "torus"),
    "trn3.3xlarge": (1, "none"),
    "trn3e.24xlarge": (4, "switch"),
    "trn3.48xlarge": (16, "switch"),
}
_GPUS = {"p5.48xlarge": 8}


class _Chip(NamedTuple):
    """What sysfs says of one family's devices."""

    physical_cores: int
    device_arch: str
    core_arch: str
    name: str
    # A version that supports it.
    driver: str


_CHIPS = {
    "inf1": _Chip(4, "NDv1", "NCv1", "Inferentia", "2.24.7.0"),
    "inf2": _Chip(2, "NDv3", "NCv2", "Inferentia2", "2.28.0.0"),
    "trn1": _Chip(2, "NDv2", "NCv2", "Trainium1", "2.28.0.0"),
    "trn2": _Chip(8, "NDv3", "NCv3", "Trainium2", "2.28.0.0"),
    "trn3": _Chip(8, "NDv4", "NCv4", "Trainium3", "2.28.0.0"),
}
# A flavor, one of its programs, and the module that stands in for that.
_PROGRAMS = (
    ("nxdi", "vllm", "vllm"),
    ("native", "vllm", "vllm"),
    ("upstream", "vllm", "vllm"),
    ("optimum", "vllm", "vllm"),
    ("optimum", "optimum-cli", "vllm"),
    ("neuron", "text-generation-launcher", "tgi"),
    ("plain", "torchserve", "torchserve"),
    ("sagemaker", "serve", "torchserve"),
)
PACKAGES = {
    "vllm": "0.16.0",
    "vllm-neuron": "0.5.3",
    "torchserve": "0.11.0",
    "sagemaker-pytorch-inference": "2.0.25",
}


def check_instance(instance: str) -> None:
    known = [*_INSTANCES, *_GPUS]
    if instance not in known:
        close = difflib.get_close_matches(instance, known, n=3, cutoff=0.4)
        raise InputError(f"the simulator has no {instance[:40]!r}; try {', '.join(close or known)}")


def driver_of(instance: str) -> Path:
    """The Python file that stands in for the instance's driver."""
    return Path(__file__).with_name("nvml.py" if instance in _GPUS else "chip.py")


def build(instance: str, root: Path) -> None:
    """Make the tree of an instance type at `root`, unless it is there."""
    check_instance(instance)
    if root.exists():
        return
    draft = root.with_name(f".{root.name}.{os.urandom(4).hex()}")
    files = _gpu_files(instance) if instance in _GPUS else _files(instance)
    for name, text in files.items():
        path = draft / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(_file_mode(name))
    devices, _ = _INSTANCES.get(instance, (0, "none"))
    for index in range(devices):
        link = draft / f"sys/class/neuron_device/neuron{index}"
        link.symlink_to(f"../../devices/virtual/neuron_device/neuron{index}")
    for folder, _, _ in os.walk(draft):
        os.chmod(folder, _folder_mode(folder))
    _move_into_place(draft, root)


def _file_mode(name: str) -> int:
    if name.startswith("dev/"):
        return 0o666
    if "/bin/" in name:
        return 0o755
    return 0o644


def _folder_mode(folder: str) -> int:
    # Any user's server replaces the memory counters.
    if folder.endswith(("device_mem", "notifications")):
        return 0o777
    return 0o755


def _move_into_place(draft: Path, folder: Path) -> None:
    """Of several runs that start at once, the first wins, and all see a whole folder."""
    with contextlib.suppress(OSError):
        draft.rename(folder)
    shutil.rmtree(draft, ignore_errors=True)


def _gpu_files(instance: str) -> dict[str, str]:
    files = {"sys/devices/virtual/dmi/id/product_name": f"{instance}\n"}
    for index in range(_GPUS[instance]):
        uuid = f"GPU-5151000{index}-0000-4000-8000-00000000000{index}"
        # As on many real hosts, a node's number is not its GPU's index.
        files[f"dev/nvidia{index ^ 2}"] = f"{uuid} 00000000:{0x53 + 0x11 * index:02X}:00.0\n"
    return files


def _files(instance: str) -> dict[str, str]:
    """The text of each file, by its path from the root."""
    devices, wiring = _INSTANCES[instance]
    family = instance[:4]
    files = {
        "sys/devices/virtual/dmi/id/product_name": f"{instance}\n",
        "sys/module/neuron/version": f"{_CHIPS[family].driver}\n",
        "sys/class/neuron_device/node_id_2": "-1\n",
        "sys/class/neuron_device/ultraserver_mode": "\n",
        "opt/aws/neuron/lib/chip.py": Path(chip.__file__).read_text(),
        # Another user of a shared tree may not be able to run this Python.
        "opt/aws/neuron/bin/neuron-ls": (
            f'#!/bin/sh\npython={shlex.quote(sys.executable)}\n[ -x "$python" ] || python=python3\n'
            'exec "$python" -IS "${0%/*}/../lib/chip.py" ls "${0%/*}/../../../.." "$@"\n'
        ),
    }
    for index in range(devices):
        files |= _device_files(family, index, _links(index, devices, wiring))
    return files


def _device_files(family: str, index: int, links: list[int]) -> dict[str, str]:
    facts = _CHIPS[family]
    device = f"sys/devices/virtual/neuron_device/neuron{index}"
    files = {
        f"dev/neuron{index}": "\0" * chip.SLOT.size * facts.physical_cores,
        f"{device}/core_count": str(facts.physical_cores),
        f"{device}/reset": "1\n",
        f"{device}/connected_devices": ", ".join(map(str, links)) + "\n",
        f"{device}/info/architecture/arch_type": f"{facts.device_arch}\n",
        f"{device}/info/architecture/instance_type": f"{family.capitalize()}\n",
        f"{device}/info/architecture/device_name": f"{facts.name}\n",
    }
    for number in range(facts.physical_cores):
        core = f"{device}/neuron_core{number}"
        files |= {
            f"{core}/info/architecture/arch_type": f"{facts.core_arch}\n",
            f"{core}/stats/memory_usage/device_mem/total": "0\n",
            f"{core}/stats/memory_usage/device_mem/notifications/total": "0\n",
            f"{core}/stats/other_info/reset_fail_count/total": "0\n",
            # The size of the last change, which stays after its process has gone.
            f"{core}/stats/memory_usage/device_mem/present": "4096\n",
        }
    return files


def _links(index: int, devices: int, wiring: str) -> list[int]:
    """The devices that one is connected to."""
    if wiring == "chain":
        return [other for other in (index - 1, index + 1) if 0 <= other < devices]
    if wiring == "ring":
        return [(index - 1) % devices, (index + 1) % devices]
    if wiring == "torus":
        row, column = divmod(index, 4)
        above = (index - 4) % 16
        left = row * 4 + (column - 1) % 4
        below = (index + 4) % 16
        right = row * 4 + (column + 1) % 4
        return [above, left, below, right]
    if wiring == "switch":
        return [other for other in range(devices) if other != index]
    return []


def install_programs(folder: Path) -> Path:
    """Launchers for the stand-in servers, under the real programs' names, for this Python."""
    # They skip `site` to start fast, and so must be told where this package and PyYAML are.
    yaml = importlib.util.find_spec("yaml")
    assert yaml is not None
    assert yaml.origin is not None
    homes = [str(Path(__file__).parents[2]), str(Path(yaml.origin).parents[1])]
    installation = zlib.crc32(repr([sys.executable, *homes, _PROGRAMS]).encode())
    programs = folder / f"bin-{os.getuid()}-{installation:08x}"
    if programs.exists():
        return programs
    draft = folder / f".bin.{os.urandom(4).hex()}"
    for flavor, name, module in _PROGRAMS:
        code = (
            f"import sys; sys.path += {homes!r}; "
            f"from pytest_neuron.simulator.{module} import main; main({flavor!r}, sys.argv[1:])"
        )
        command = shlex.join([sys.executable, "-ISu", "-c", code])
        script = draft / flavor / name
        script.parent.mkdir(parents=True, exist_ok=True)
        script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        script.chmod(0o755)
    _move_into_place(draft, programs)
    return programs
