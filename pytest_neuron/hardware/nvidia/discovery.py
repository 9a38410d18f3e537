"""Finds the GPUs that a process can lease, and says why any other is left out."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytest_neuron.core.accelerators import NVIDIA
from pytest_neuron.errors import Unsuitable
from pytest_neuron.hardware.child import Child
from pytest_neuron.hardware.inventory import Device, Inventory
from pytest_neuron.hardware.paths import HostPaths
from pytest_neuron.hardware.protocol import BrokenDriver

# Without persistence mode, NVML's start takes seconds for each GPU.
_TIME_TO_ANSWER = 60.0
_MEND_THE_DRIVER = "Check that `nvidia-smi` works. After an upgrade of the driver, reboot."


def open_nvml(paths: HostPaths) -> Child:
    """The child that calls NVML. Raises `BrokenDriver` without the library's bindings."""
    script = Path(__file__).with_name("nvml_probe.py")
    if paths.ioctl:
        return Child(script, [str(paths.ioctl)], paths.variables, _TIME_TO_ANSWER)
    bindings = importlib.util.find_spec("pynvml")
    if bindings is None or bindings.origin is None or bindings.submodule_search_locations:
        way_out = "Run `pip install nvidia-ml-py`."
        raise BrokenDriver("GPUs are read through nvidia-ml-py, which is not installed", way_out)
    return Child(script, [bindings.origin], timeout=_TIME_TO_ANSWER)


def discover(paths: HostPaths, env: Mapping[str, str]) -> Inventory:
    """Raises `Unsuitable` where no GPU can be leased, and `BrokenDriver` where NVML fails."""
    if sys.platform != "linux":
        raise Unsuitable(f"leasing GPUs needs Linux, and this is {sys.platform}")
    try:
        survey = _survey(paths)
    except BrokenDriver:
        if any(paths.root.glob("dev/nvidia[0-9]*")):
            raise
        raise Unsuitable(f"this host has no GPU (no {paths.root / 'dev/nvidia*'})") from None
    _refuse_mps(paths.root, env)

    left_out = [f"GPU {index} is left out: {why}" for index, why in survey["unreachable"].items()]
    devices = []
    # CUDA counts only those that it can reach, and is told to go by the bus.
    for place, gpu in enumerate(sorted(survey["gpus"], key=lambda gpu: gpu["bus"])):
        if gpu["mig"]:
            why = "it is in MIG mode, where only root can read its memory and processes"
            left_out.append(f"GPU {gpu['index']} is left out: {why}")
        else:
            devices.append(_device(paths.root, gpu, place))
    if not devices:
        raise Unsuitable("; ".join(left_out) or "NVML lists no GPU")
    return Inventory(
        root=paths.root,
        instance_type=_instance_type(paths.root) or survey["gpus"][0]["name"],
        family=NVIDIA.name,
        driver_version=survey["driver"],
        physical_per_device=1,
        lnc=1,
        devices=tuple(sorted(devices, key=lambda device: device.index)),
        accelerator=NVIDIA,
        left_out=tuple(left_out),
    )


def _survey(paths: HostPaths) -> Any:
    with contextlib.closing(open_nvml(paths)) as nvml:
        try:
            return nvml.ask(survey=True)
        except (OSError, ValueError) as error:
            raise BrokenDriver(f"the GPUs can't be listed: {error}", _MEND_THE_DRIVER) from None


def _refuse_mps(root: Path, env: Mapping[str, str]) -> None:
    """A CUDA program that finds this pipe hands its work to a server, which outlives it."""
    folder = env.get("CUDA_MPS_PIPE_DIRECTORY") or root / "tmp/nvidia-mps"
    pipe = Path(folder, "control")
    with contextlib.suppress(OSError):
        if pipe.exists():
            raise Unsuitable(
                f"the GPUs are left out: MPS is on ({pipe} exists), and its server holds a GPU "
                "for all of its users. Stop MPS, or point CUDA_MPS_PIPE_DIRECTORY elsewhere"
            )


def _instance_type(root: Path) -> str | None:
    """Outside EC2 the file names a computer, which says nothing about its GPUs."""
    with contextlib.suppress(OSError):
        name = (root / "sys/devices/virtual/dmi/id/product_name").read_text(errors="replace")
        if "xlarge" in name or ".metal" in name:
            return name.strip()
    return None


def _device(root: Path, gpu: Mapping[str, Any], place: int) -> Device:
    return Device(
        index=gpu["index"],
        minor=gpu["minor"],
        node=root / f"dev/nvidia{gpu['minor']}",
        sysfs=root / "sys/bus/pci/devices" / gpu["bus"][-12:].lower(),
        slots=1 << gpu["minor"],
        first_physical=gpu["index"],
        links=tuple(gpu["links"]),
        uuid=gpu["uuid"],
        place_on_bus=place,
    )
