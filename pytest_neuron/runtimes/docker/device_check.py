"""Checks that an engine gives a container the leased devices, and no others.

A short-lived container with the same devices is asked first. So a server never gets to run on a
neighbour's device, and a job can't end before it has been checked.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
import re
import tarfile
from collections.abc import Iterable, Mapping
from typing import Any

import docker

from pytest_neuron.core.devices import Devices
from pytest_neuron.core.variables import HOOK_DEVICES
from pytest_neuron.errors import EngineError
from pytest_neuron.runtimes.docker import gpus
from pytest_neuron.runtimes.docker.brief import Programs, created, run_to_the_end
from pytest_neuron.runtimes.docker.connection import DockerConnection, doing, reason
from pytest_neuron.runtimes.docker.options import device_options

_LIST = "stat -L -c 'node %n %t %T' /dev/neuron*"
_LISTED = re.compile(r"^node (/dev/neuron\d+) ([0-9a-f]+) ([0-9a-f]+)$", re.MULTILINE)
_LIST_GPUS = "echo /dev/nvidia[0-9]*"
_LISTED_GPU = re.compile(r"/dev/nvidia\d+")
# What Docker and podman say when nothing on their host can add a GPU.
_NO_TOOLKIT = re.compile("could not select device driver|unresolvable CDI devices")
_GET_THE_TOOLKIT = (
    "Install the NVIDIA Container Toolkit, and restart Docker. For CDI, which podman needs, run "
    "`nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`, and again after a change of GPUs or "
    "of the driver. Or use --neuron-runtime=process."
)
# The user's options that can change what is in /dev.
_RELEVANT = ("runtime", "userns_mode")


def check_devices(
    engine: DockerConnection,
    programs: Programs,
    tag: str,
    leased: Devices,
    options: Mapping[str, Any],
) -> None:
    """Raise `EngineError` unless a container with these options gets just the leased devices."""
    if gpus.are_real(leased):
        _check_gpus(engine, programs, tag, leased, options)
        return
    # A simulated device is a plain file, which has no number.
    wanted = {
        node.in_a_container: node.path.stat().st_rdev
        for node in leased.nodes
        if node.path.is_char_device()
    }
    if not wanted:
        return
    with (
        doing("give a container the leased devices"),
        _alike(engine, programs, tag, leased, options, _LIST) as container,
    ):
        got = _seen_inside(container) or _seen_by_the_engine(container, list(wanted))
    if got != wanted:
        raise EngineError(
            f"the engine gives a container the wrong devices: it got {_describe(got)}, "
            f"and the lease has {_describe(wanted)}",
            f"Mount nothing over /dev, set no {HOOK_DEVICES}, and check that each /dev/neuronN on "
            "the engine's host has the minor number N.",
        )


def _check_gpus(
    engine: DockerConnection,
    programs: Programs,
    tag: str,
    leased: Devices,
    options: Mapping[str, Any],
) -> None:
    """A GPU's node keeps its name in a container."""
    with doing(f"give a container {leased}"):
        try:
            with _alike(engine, programs, tag, leased, options, _LIST_GPUS) as container:
                got = sorted(_LISTED_GPU.findall(run_to_the_end(container)))
        except docker.errors.APIError as error:
            why = reason(error)
            if _NO_TOOLKIT.search(why):
                problem = f"{engine.name} can't give a container {leased}: {why}"
                raise EngineError(problem, _GET_THE_TOOLKIT) from None
            if "executable file" in why:
                problem = "nothing shows which GPUs a container gets: the image has no `sh`"
                raise EngineError(problem, "Add that program to the image.") from None
            raise
    wanted = sorted(node.in_a_container for node in leased.nodes)
    if got != wanted:
        raise EngineError(
            f"{engine.name} gives a container the wrong GPUs: it got {', '.join(got) or 'none'}, "
            f"and the lease has {', '.join(wanted)}",
            f"Mount nothing over /dev. {_GET_THE_TOOLKIT}",
        )


def _alike(
    engine: DockerConnection,
    programs: Programs,
    tag: str,
    leased: Devices,
    options: Mapping[str, Any],
    script: str,
) -> contextlib.AbstractContextManager[Any]:
    """A container for a script, which gets the same devices as one with these options."""
    same = {name: options[name] for name in _RELEVANT if name in options}
    same |= device_options(leased, engine)
    environment = programs.environment | _for_the_hook(options.get("environment") or ())
    programs = dataclasses.replace(programs, environment=environment)
    return created(engine, programs, tag, ["sh", "-c", script], **same)


def _for_the_hook(assignments: Iterable[str]) -> dict[str, str]:
    parts = (assignment.partition("=") for assignment in assignments)
    return {name: value for name, _, value in parts if name.startswith((HOOK_DEVICES, "NVIDIA_"))}


def _seen_inside(container: Any) -> dict[str, int]:
    """Each node's number by its path. Empty for an image that has no `sh` or no `stat`."""
    output = ""
    with contextlib.suppress(docker.errors.APIError):
        output = run_to_the_end(container)
    return {
        path: os.makedev(int(major, 16), int(minor, 16))
        for path, major, minor in _LISTED.findall(output)
    }


def _seen_by_the_engine(container: Any, paths: list[str]) -> dict[str, int]:
    numbers = {}
    for path in paths:
        try:
            chunks, _ = container.get_archive(path)
        except docker.errors.APIError:
            raise EngineError(
                "nothing shows which devices a container gets: the image has no `sh` or no "
                "`stat`, and this engine can't show a device's node",
                "Add those programs to the image, or use Docker.",
            ) from None
        with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as archive:
            node = archive.getmembers()[0]
        numbers[path] = os.makedev(node.devmajor, node.devminor)
    return numbers


def _describe(numbers: dict[str, int]) -> str:
    return ", ".join(
        f"{os.major(number)}:{os.minor(number)} as {path}" for path, number in numbers.items()
    )
