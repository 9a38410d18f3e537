"""Turns a compose service into a spec."""

from __future__ import annotations

import os
from pathlib import Path, PurePosixPath
from typing import Any

from pytest_neuron.core.variables import HOOK_DEVICES
from pytest_neuron.errors import InputError, hide_expected
from pytest_neuron.kinds.deployments.compose.config import Project, read_project
from pytest_neuron.kinds.deployments.compose.service import (
    Service,
    keys_left_out,
    service_of,
    stated_keys,
)
from pytest_neuron.kinds.deployments.deployed import (
    Deployed,
    DeploymentReader,
    added_to,
    count_ids,
    has_its_command,
    ignored,
    words_of,
)
from pytest_neuron.kinds.deployments.manifests.volumes import File, Folder, write_folder
from pytest_neuron.kinds.deployments.origin import Origin
from pytest_neuron.kinds.spec import UNREAD, AnySpec
from pytest_neuron.util.redaction import SecretText, redact

__tracebackhide__ = hide_expected


def spec_of_service(
    spec_class: type[AnySpec],
    path: str | os.PathLike[str],
    name: str | None,
    overrides: dict[str, Any],
) -> AnySpec:
    """The spec of one service, to run without the rest. `overrides` replace or add to its keys."""
    reader = spec_class._reader
    overrides = dict(overrides)
    ignore = ignored(overrides)
    path = Path(os.path.abspath(os.path.expanduser(path)))
    where = str(path)
    try:
        project = _project_with(name, path, with_env_files="env_file" not in ignore)
        if project is None:
            return spec_class(**_unread_arguments(reader) | overrides)
        name = _choose_service(project, name)
        where += f", service {name}"
        service = service_of(project, stated_keys(project, name, ignore))
        overrides["volumes"] = added_to(_written_files(service), overrides, "volumes")
        overrides["_origin"] = Origin(
            path.name,
            has_its_command(_entrypoint_of(service), overrides),
            keys_left_out(project, name, ignore, is_alone=True),
            service.family,
        )
        spec = spec_class(**service_arguments(reader, service, overrides))
    except InputError as error:
        raise InputError(redact(f"{where}: {error}")) from None
    spec._set("_secrets", (*service.secrets, *project.secrets()))
    return spec


def _project_with(name: str | None, path: Path, with_env_files: bool) -> Project | None:
    """Turns on the profiles only for a service that is in one: the others may not be readable."""
    project = read_project([path], with_env_files=with_env_files)
    if project is None or name in project.services or (name is None and project.services):
        return project
    return read_project([path], profiles=["*"], with_env_files=with_env_files)


def _choose_service(project: Project, name: str | None) -> str:
    names = list(project.services)
    if not names:
        raise InputError("it has no `services:`; is it a compose file?")
    if name is None and len(names) == 1:
        return names[0]
    choices = f"name one of: {', '.join(names)}"
    if name is None:
        raise InputError(f"it has several services; {choices}")
    if name not in names:
        raise InputError(f"it has no service {name!r}; {choices}")
    return name


def _unread_arguments(reader: DeploymentReader) -> dict[str, Any]:
    """Those of a spec that only skips, for a host without Compose."""
    unknown = Deployed(
        entrypoint=[], args=[], env={}, volumes={}, workdir=None, model=UNREAD, stated_ports=[80]
    )
    return reader.arguments_from(unknown) | {"image": UNREAD, "_unread": UNREAD}


def _written_files(service: Service) -> dict[str, str]:
    """Writes the configs that are no files of the host, and returns them as volumes."""
    volumes = {}
    for target, text in service.files.items():
        if isinstance(text, SecretText) or redact(text) != text:
            raise InputError(
                f"{target} holds a secret, which for one service would stay on the disk. Give it "
                "as a `file:`, use Group.from_compose, or pass ignore=['secrets', 'configs']"
            )
        name = PurePosixPath("content")
        written = write_folder(Folder({name: File(text.encode(), 0o444)}, name), target)
        volumes[str(written)] = f"{target}:ro"
    return volumes


def service_arguments(
    reader: DeploymentReader, service: Service, overrides: dict[str, Any]
) -> dict[str, Any]:
    """Returns the arguments of a spec of the reader's kind. It uses up `overrides`."""
    if service.is_built and not (service.image or overrides.get("image")):
        raise InputError("`build` can't be honoured: build the image, then pass image=...")
    deployed = Deployed(
        entrypoint=_entrypoint_of(service),
        args=words_of(overrides.pop("command", service.command)),
        env=added_to(service.environment, overrides, "env"),
        volumes=added_to(service.volumes, overrides, "volumes"),
        workdir=service.working_dir,
        model=overrides.get("model"),
        stated_ports=service.ports or service.expose,
    )
    options = dict(service.options)
    if service.entrypoint is not None:
        options["entrypoint"] = [""]  # its words lead the command
    arguments = deployed.common_arguments()
    arguments["image"] = service.image
    arguments["_lifecycle"] = service.lifecycle
    arguments["docker"] = added_to(options, overrides, "docker")
    if "cores" not in overrides and "devices" not in overrides:
        arguments |= _size_of_lease(reader, service, deployed)
    return arguments | reader.arguments_from(deployed) | overrides


def _entrypoint_of(service: Service) -> list[str]:
    if service.entrypoint == [""]:
        return []
    return service.entrypoint or []


def _size_of_lease(
    reader: DeploymentReader, service: Service, deployed: Deployed
) -> dict[str, int]:
    """Asks for as many cores as the service could see: TGI's choice of a build depends on that."""
    if service.gpus:
        return {"devices": len(service.gpus.ids or ()) or reader.cores_for(deployed) or 1}

    cores = deployed.cores_in_variables()
    if cores:
        return {"cores": cores}

    nodes = len(service.neuron_devices)
    listed = str(deployed.env.get(HOOK_DEVICES) or "").strip()
    if listed and listed.upper() != "ALL":
        return {"devices": max(nodes, count_ids(HOOK_DEVICES, listed))}
    if nodes > 1:
        return {"devices": nodes}
    if nodes == 1:
        return {}
    if listed:
        raise InputError(
            f"{HOOK_DEVICES}=ALL does not say how much to lease; "
            "pass cores=... or devices=... to from_compose"
        )

    cores = reader.cores_for(deployed)
    if cores:
        return {"cores": cores}
    return {}
