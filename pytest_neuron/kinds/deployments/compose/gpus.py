"""Reads the NVIDIA GPUs that a compose service asks for, in any of the ways that there are."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_neuron.core.variables import GPUS_VARIABLE, HOOK_GPUS
from pytest_neuron.errors import InputError

_ALL = "all"
_CDI_PREFIX = "nvidia.com/gpu="
_NODE_PREFIX = "/dev/nvidia"
# Those of a request's capabilities that choose which of the driver's libraries a container gets.
_OF_THE_DRIVER = ("compute", "compat32", "graphics", "utility", "video", "display")
_WHOLE_GPU = re.compile(r"[0-9]+|GPU-[\w-]+")
_MIG_SLICE = re.compile(r"[0-9]+:[0-9]+|MIG-.*")
# More than any host has.
_MOST = 1024


@dataclass(frozen=True)
class GpuRequest:
    """The GPUs that a service uses where it is deployed. A test leases as many, and not those."""

    # Their indices or UUIDs. None for all that its host has.
    ids: tuple[str, ...] | None
    capabilities: tuple[str, ...]

    @property
    def surely_used(self) -> set[str]:
        """A program that sees all the GPUs starts with the first."""
        return set(self.ids or ["0"])


def is_gpu_node(device: Mapping[str, str]) -> bool:
    """Whether an entry of `devices:` is a GPU, or one of the driver's other nodes."""
    return device["source"].startswith((_CDI_PREFIX, _NODE_PREFIX))


def read_gpus(
    requests: Sequence[Mapping[str, Any]],
    devices: Sequence[Mapping[str, str]],
    runtime: str | None,
    environment: Mapping[str, str | None],
) -> GpuRequest | None:
    """None if it gets no GPU. `requests` are those of `gpus` and of `reservations.devices`."""
    names = [name for request in requests for name in _names_in(request)]
    for device in devices:
        if re.fullmatch(rf"{_NODE_PREFIX}[0-9]+|{_CDI_PREFIX}.*", device["source"]):
            names.append(device["source"].removeprefix(_NODE_PREFIX))
    if runtime == "nvidia" and not requests:
        # Where the file is silent the image decides, and CUDA's images ask for all.
        listed = environment.get(HOOK_GPUS)
        names += _split(_ALL if listed is None else listed)
    names = [name.removeprefix(_CDI_PREFIX) for name in names if name not in ("void", "none")]
    if not names:
        return None
    ids = None if _ALL in names else _whole_gpus(names)
    visible = environment.get(GPUS_VARIABLE)
    if visible is not None:
        ids = _narrowed(ids, _split(visible))
    if ids == ():
        return None
    asked = {name for request in requests for name in request.get("capabilities", ())}
    return GpuRequest(ids, tuple(name for name in _OF_THE_DRIVER if name in asked))


def is_for_nvidia(request: Mapping[str, Any]) -> bool:
    driver = request.get("driver")
    if driver == "cdi":
        return all(name.startswith(_CDI_PREFIX) for name in request.get("device_ids", ()))
    known = {"gpu", "nvidia", *_OF_THE_DRIVER}
    return driver in (None, "nvidia") and known.issuperset(request.get("capabilities", ()))


def _names_in(request: Mapping[str, Any]) -> list[str]:
    """Compose writes `all` as -1, and leaves out a count of 0."""
    if request.get("device_ids"):
        return [name for entry in request["device_ids"] for name in _split(entry)]
    number = request.get("count", 0)
    if number > _MOST:
        raise InputError(f"it asks for {number} GPUs, and the limit is {_MOST}")
    if number < 0:
        return [_ALL]
    # Docker gives every container the first so many.
    return [str(index) for index in range(number)]


def _split(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _whole_gpus(names: Sequence[str]) -> tuple[str, ...]:
    for name in names:
        if _MIG_SLICE.fullmatch(name):
            raise InputError(
                f"{name[:60]} is a MIG slice, and only whole GPUs are leased; name a whole one "
                "in a copy of the file"
            )
        if not _WHOLE_GPU.fullmatch(name):
            raise InputError(f"{name[:60]!r} is not a GPU's index, such as 0, or its UUID")
    return tuple(dict.fromkeys(names))


def _narrowed(ids: tuple[str, ...] | None, visible: list[str]) -> tuple[str, ...]:
    """Those that CUDA shows. It counts from the container's first, and stops at -1."""
    shown = []
    for name in visible:
        if name.startswith("-"):
            break
        if ids is not None and name.isdecimal():
            if int(name) >= len(ids):
                raise InputError(
                    f"CUDA_VISIBLE_DEVICES names GPU {name}, but the container's GPUs are "
                    f"numbered from 0 to {len(ids) - 1}; correct it, or leave it out"
                )
            name = ids[int(name)]
        shown.append(name)
    return _whole_gpus(shown)
