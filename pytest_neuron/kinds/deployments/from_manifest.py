"""Turns a Kubernetes workload into the arguments of a spec."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from pytest_neuron.core.launch import EMPTY_VOLUME
from pytest_neuron.errors import InputError, hide_expected
from pytest_neuron.kinds.deployments import deployed
from pytest_neuron.kinds.deployments.deployed import Deployed, DeploymentReader
from pytest_neuron.kinds.deployments.manifests import Changes, Container, read_container
from pytest_neuron.kinds.deployments.manifests.volumes import write_folder
from pytest_neuron.kinds.deployments.origin import Origin
from pytest_neuron.util.redaction import SecretText

__tracebackhide__ = hide_expected

# Of the engine's usual period, which is 100 ms.
_MICROSECONDS_PER_MILLICPU = 100
_LEAST_CPU_QUOTA = 1000


def spec_arguments(
    reader: DeploymentReader,
    path: str | os.PathLike[str],
    name: str | None,
    overrides: dict[str, Any],
) -> dict[str, Any]:
    """Returns the arguments of a spec of the reader's kind. `overrides` replace or add to them."""
    overrides = dict(overrides)
    env = deployed.added_to({}, overrides, "env")
    volumes = deployed.added_to({}, overrides, "volumes")
    changes = Changes(
        ignore=deployed.ignored(overrides),
        env={variable: _as_text(value) for variable, value in env.items()},
        volume_targets=[str(target).partition(":")[0] for target in volumes.values()],
        needs_probe=reader.takes_ready_path and "ready_path" not in overrides,
        has_size="cores" in overrides or "devices" in overrides,
    )
    container = read_container(path, name, changes)
    has_its_command = deployed.has_its_command(container.command, overrides)
    family = "nvidia" if container.gpus else None
    file_name = os.path.basename(path)
    overrides["_origin"] = Origin(file_name, has_its_command, container.left_out, family)
    overrides["_lifecycle"] = container.lifecycle
    try:
        return _arguments(reader, container, volumes, overrides)
    except InputError as error:
        raise InputError(f"{container.where}: {error}") from None


def _arguments(
    reader: DeploymentReader,
    container: Container,
    volumes: Mapping[Any, str],
    overrides: dict[str, Any],
) -> dict[str, Any]:
    ports = container.ports
    readiness = {}
    if container.probe:
        port, readiness["ready_path"] = container.probe
        ports = [port]
    server = Deployed(
        entrypoint=container.command,
        args=deployed.words_of(overrides.pop("command", container.args)),
        env=container.env,
        volumes={**_volumes(container), **volumes},
        workdir=container.working_dir,
        model=overrides.get("model"),
        stated_ports=ports,
    )
    arguments = server.common_arguments()
    arguments["image"] = container.image
    arguments["docker"] = deployed.added_to(_engine_options(container), overrides, "docker")
    if "cores" not in overrides and "devices" not in overrides:
        arguments |= _size_of_lease(container, server)
    arguments |= readiness | reader.arguments_from(server)
    secrets = [value for value in container.env.values() if isinstance(value, SecretText)]
    if "model" not in overrides and arguments.get("model") in secrets:
        raise InputError("its model comes from a Secret, and reports name it; pass model=...")
    return arguments | overrides


def _as_text(value: object) -> str | None:
    if value is None:
        return None
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


def _size_of_lease(container: Container, server: Deployed) -> dict[str, int]:
    if container.gpus:
        return {"devices": container.gpus}
    # Such a pod would see no device on a cluster, so a pass with cores would mislead.
    if not container.neuron:
        raise InputError(
            "its container asks for neither aws.amazon.com/neuron nor aws.amazon.com/neuroncore, "
            "claims no Neuron device, and has no nvidia.com/gpu; pass cores=... or devices=..., "
            "or cores=0 if it needs none"
        )
    cores = server.cores_in_variables()
    if cores:
        return {"cores": cores}
    return container.neuron


def _volumes(container: Container) -> dict[str, str]:
    volumes = {EMPTY_VOLUME + target: target for target in container.volumes.empty}
    for target, folder in container.volumes.config_maps.items():
        volumes[str(write_folder(folder, target))] = f"{target}:ro"
    return volumes


def _engine_options(container: Container) -> dict[str, Any]:
    security = container.security
    groups = [security.fs_group, *security.supplemental_groups]
    options: dict[str, Any] = {
        "shm_size": container.volumes.shm_size,
        "mem_limit": container.memory_limit,
        "cap_add": security.capabilities.add,
        "cap_drop": security.capabilities.drop,
        "group_add": [str(group) for group in groups if group is not None],
        "security_opt": [],
    }
    if container.command:
        options["entrypoint"] = [""]  # its words lead the command
    if container.millicpu_limit:
        quota = container.millicpu_limit * _MICROSECONDS_PER_MILLICPU
        options["cpu_quota"] = max(quota, _LEAST_CPU_QUOTA)
    if container.host_ipc:
        options["ipc_mode"] = "host"
    if security.run_as_user is not None:
        ids = (security.run_as_user, security.run_as_group)
        options["user"] = ":".join(str(one) for one in ids if one is not None)
    if not security.allow_privilege_escalation:
        options["security_opt"].append("no-new-privileges")
    if security.seccomp_profile.get("type") == "Unconfined":
        options["security_opt"].append("seccomp=unconfined")
    return {name: value for name, value in options.items() if value}
