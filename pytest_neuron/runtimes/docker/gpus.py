"""Asks an engine for the leased GPUs. NVIDIA's toolkit then adds their nodes and the driver."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from docker.types import DeviceRequest

from pytest_neuron.core.accelerators import NVIDIA
from pytest_neuron.core.devices import Devices
from pytest_neuron.core.variables import HOOK_GPUS
from pytest_neuron.errors import InputError
from pytest_neuron.runtimes.docker.connection import DockerConnection

_CDI = "cdi"


def are_real(leased: Devices) -> bool:
    """Whether these are GPUs that an engine can be asked for. A simulated one is a plain file."""
    return any(node.uuid and not node.path.is_file() for node in leased.nodes)


def request_for(leased: Devices, engine: DockerConnection) -> DeviceRequest:
    """A request by UUID, since the toolkit's indices need not be this process's."""
    names = [f"nvidia.com/gpu={uuid}" for uuid in leased.uuids]
    # podman drops any other request without a word.
    if engine.is_podman or engine.cdi_devices.issuperset(names):
        return DeviceRequest(driver=_CDI, device_ids=names)
    return DeviceRequest(driver="nvidia", device_ids=list(leased.uuids), capabilities=[["gpu"]])


def variables_for(leased: Devices) -> dict[str, str]:
    """What keeps NVIDIA's runtime from adding the GPUs that an image asks for, which is all.

    For a request, Docker sets the variable again, and the last one counts.
    """
    return {HOOK_GPUS: "void"} if leased.accelerator == NVIDIA else {}


def refuse_other_requests(leased: Devices, options: Mapping[str, Any]) -> None:
    """Raise `InputError` for a user's option that would add GPUs to the leased ones."""
    if leased.accelerator != NVIDIA:
        return
    for name in ("device_requests", "devices"):
        value = options.get(name)
        if value and (name == "device_requests" or "nvidia" in str(value)):
            raise InputError(
                f"the docker option {name} is refused: GPUs come from the lease; ask with cores=..."
            )


def as_flags(request: DeviceRequest) -> list[list[str]]:
    """The flags of `docker run` that make this request."""
    if request.count:
        return [["--gpus", str(request.count)]]
    if request.driver == _CDI:
        return [["--device", name] for name in request.device_ids]
    # The flag's value is a line of CSV.
    return [["--gpus", f'"device={",".join(request.device_ids)}"']]
