"""The engine's options for a container that holds leased cores."""

from __future__ import annotations

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from docker.types import DeviceRequest
from docker.types import Mount as EngineMount

from pytest_neuron.core.devices import Devices, Environment
from pytest_neuron.core.launch import Launch, Mount
from pytest_neuron.errors import EngineError
from pytest_neuron.runtimes.docker import gpus
from pytest_neuron.runtimes.docker.connection import DockerConnection
from pytest_neuron.runtimes.launches import files_as_script
from pytest_neuron.util.redaction import is_secret
from pytest_neuron.util.tags import TAG_LABEL, UID_LABEL

LOOPBACK = ("127.0.0.1", None)
# The flag of `docker run` for each option that a script repeats.
_FLAGS = {
    "working_dir": "--workdir",
    "mem_limit": "--memory",
    "ipc_mode": "--ipc",
    "devices": "--device",
    "device_cgroup_rules": "--device-cgroup-rule",
    "shm_size": "--shm-size",
    "user": "--user",
    "cap_add": "--cap-add",
    "cap_drop": "--cap-drop",
    "group_add": "--group-add",
    "security_opt": "--security-opt",
    "hostname": "--hostname",
    "network_mode": "--network",
}


@dataclass(frozen=True)
class Blueprint:
    """How to make a launch's container."""

    # The arguments of `containers.create`.
    options: dict[str, Any]
    # By their targets, the paths that the engine can't see. They are copied in.
    copies: dict[str, Path]


def labels(tag: str) -> dict[str, str]:
    return {TAG_LABEL: tag, UID_LABEL: str(os.getuid())}


def device_options(leased: Devices, engine: DockerConnection) -> dict[str, Any]:
    """The options that put the leased devices into a container, under their names there.

    `--device` won't do. In a user namespace runc takes the host's node that has the new name.
    """
    if gpus.are_real(leased):
        return {"mounts": [], "device_requests": [gpus.request_for(leased, engine)]}
    mounts = []
    rules = []
    for node in leased.nodes:
        if node.path.is_char_device():
            # Read-only guards the node's mode and owner. The device can still be written to.
            mounts.append(EngineMount(node.in_a_container, node.on_the_host, "bind", True))
            number = node.path.stat().st_rdev
            rules.append(f"c {os.major(number)}:{os.minor(number)} rwm")
            continue
        source = engine.host_path(node.path)
        if not source:
            raise EngineError(
                f"the engine can't see {node.path}, which exists only in pytest's container",
                "Put --neuron-state-dir on a folder that is mounted from the host.",
            )
        mounts.append(EngineMount(node.in_a_container, source, type="bind"))
    # A rootless engine can't filter devices, and podman refuses to be asked.
    if not rules or engine.is_rootless:
        return {"mounts": mounts}
    return {"mounts": mounts, "device_cgroup_rules": rules}


def holding(
    leased: Devices, tag: str, engine: DockerConnection, theirs: dict[str, Any]
) -> dict[str, Any]:
    """The user's options, with the leased devices and no others."""
    gpus.refuse_other_requests(leased, theirs)
    ours = device_options(leased, engine)
    their_labels = theirs.get("labels") or {}
    if not isinstance(their_labels, dict):
        their_labels = dict.fromkeys(their_labels, "")
    options = {
        # Docker's 64 MB is too little for a server of several processes.
        "shm_size": "1g",
        **theirs,
        **ours,
        "mounts": [*(theirs.get("mounts") or ()), *ours["mounts"]],
        "labels": {**their_labels, **labels(tag)},
    }
    if theirs.get("devices"):
        options["devices"] = list(theirs["devices"])
    if engine.own_network:
        options["network"] = engine.own_network
    return options


def blueprint_of(launch: Launch, mounts: list[Mount], engine: DockerConnection) -> Blueprint:
    defaults: dict[str, Any] = {
        # Pid 1 ignores SIGTERM unless it has a handler, and servers set theirs late.
        "init": True,
        # The vendors' checks call a fixed port, whatever is served.
        "healthcheck": {"test": ["NONE"]},
        "working_dir": launch.workdir,
    }
    if not launch.keep_entrypoint:
        defaults["entrypoint"] = [""]
    options = holding(launch.devices, launch.tag, engine, defaults | launch.engine_options)
    copies = {}
    for mount in mounts:
        engine_mount = _engine_mount(mount, engine)
        if engine_mount:
            options["mounts"].append(engine_mount)
        else:
            copies[mount.target] = Path(mount.source)
    options["image"] = launch.software_id
    options["command"] = launch.command or None
    options["environment"] = [_assignment(name, value) for name, value in launch.env.items()]
    options["ports"] = {}
    if not engine.own_network:
        options["ports"] = {f"{port}/tcp": LOOPBACK for port in launch.ports}
    return Blueprint(options, copies)


def _engine_mount(mount: Mount, engine: DockerConnection) -> EngineMount | None:
    if not mount.source:
        return EngineMount(mount.target, "", "volume", no_copy=True)
    if not mount.source.startswith("/"):
        return EngineMount(mount.target, mount.source, "volume", mount.read_only)
    source = engine.host_path(mount.source)
    if not source:
        return None
    return EngineMount(mount.target, source, "bind", mount.read_only)


def _assignment(name: str, value: str | None) -> str:
    """Write a variable for the engine. A name with no value removes the image's own."""
    return name if value is None else f"{name}={value}"


def as_script(launch: Launch, blueprint: Blueprint) -> str:
    """A `docker run` of the same container."""
    ports = [f"127.0.0.1::{port}" for port in launch.ports]
    return _script(launch, blueprint, launch.env, ports)


def as_portable_script(launch: Launch, mounts: list[Mount], engine: DockerConnection) -> str:
    """A `docker run` that names its devices in the usual way, and publishes its own ports."""
    blueprint = blueprint_of(launch, mounts, engine)
    options = blueprint.options
    # A simulated device is a plain file, which can only be mounted.
    nodes = [node for node in launch.devices.nodes if node.path.is_char_device()]
    targets = [node.in_a_container for node in nodes if not node.uuid]
    options["mounts"] = [mount for mount in options["mounts"] if mount["Target"] not in targets]
    options["devices"] = [*options.get("devices", ()), *targets]
    options.pop("device_cgroup_rules", None)
    if gpus.are_real(launch.devices):
        # Another host's GPUs have other UUIDs.
        options["device_requests"] = [DeviceRequest(count=len(launch.devices.nodes))]
    env = {name: value for name, value in launch.env.items() if not launch.is_in_a_cache(value)}
    ports = [f"127.0.0.1:{port}:{port}" for port in launch.ports]
    return f"# The image's id was {launch.software_id}\n{_script(launch, blueprint, env, ports)}"


def _script(launch: Launch, blueprint: Blueprint, env: Environment, ports: list[str]) -> str:
    options = dict(blueprint.options)
    start = ["docker", "run", "--rm"]
    if options.pop("init"):
        start.append("--init")
    lines = [start]
    for name, flag in _FLAGS.items():
        values = options.pop(name, None) or []
        if not isinstance(values, (list, tuple)):
            values = [values]
        lines += [[flag, str(value)] for value in values]
    if gpus.are_real(launch.devices):
        lines += gpus.as_flags(*options.pop("device_requests"))
    lines += [["-v", volume] for volume in _volumes(launch, options.pop("mounts"), blueprint)]
    lines += [["-p", port] for port in ports]
    for name, value in env.items():
        if value is None and name in launch.inherited():
            # With no such variable in the shell, a bare name removes the image's.
            lines.append(["-e", name])
        elif value:
            # A bare name takes its value from the shell.
            lines.append(["-e", name if is_secret(name) else f"{name}={value}"])
    entrypoint = options.pop("entrypoint", [])
    if isinstance(entrypoint, str):
        entrypoint = shlex.split(entrypoint)
    if entrypoint:
        lines.append(["--entrypoint", entrypoint[0]])
    lines.append([launch.image_name or "", *entrypoint[1:], *launch.command])

    script = []
    left_out = sorted(options.keys() & launch.engine_options.keys())
    if left_out:
        script.append(f"# The spec also sets these engine options: {', '.join(left_out)}")
    if launch.files:
        script += [f"mkdir -p {shlex.quote(launch.workspace)}", *files_as_script(launch)]
    script.append(" \\\n  ".join(map(shlex.join, lines)))
    return "\n".join(script)


def _volumes(launch: Launch, mounts: list[EngineMount], blueprint: Blueprint) -> list[str]:
    volumes = []
    for mount in mounts:
        mode = ":ro" if mount["ReadOnly"] else ""
        volumes.append(f"{mount['Source']}:{mount['Target']}{mode}".removeprefix(":"))
    volumes += [f"{source}:{target}" for target, source in blueprint.copies.items()]
    if launch.files:
        volumes.append(f"{launch.workspace}:{launch.workspace}")
    return volumes
