"""Converts one service of what Compose has read, whether it is to run alone or in a group."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_neuron.core.launch import NAMED_VOLUME
from pytest_neuron.errors import InputError
from pytest_neuron.kinds.deployments.compose.config import Project
from pytest_neuron.kinds.deployments.compose.gpus import (
    GpuRequest,
    is_for_nvidia,
    is_gpu_node,
    read_gpus,
)
from pytest_neuron.kinds.deployments.compose.lifecycle import read_lifecycle
from pytest_neuron.kinds.deployments.origin import Lifecycle
from pytest_neuron.util.files import read_text
from pytest_neuron.util.redaction import SecretText

# The engine takes these under the same name and in the same shape.
_AS_THEY_STAND = (
    *("cap_add", "cap_drop", "group_add", "security_opt", "user", "stop_signal", "pids_limit"),
    *("domainname", "sysctls", "dns", "dns_opt", "dns_search"),
)
_SIZES = ("shm_size", "mem_limit", "mem_reservation")
# These place a service among the others, so only a group reads them.
_FOR_A_GROUP = (
    *("depends_on", "links", "networks", "container_name", "hostname", "healthcheck", "scale"),
)
_WITHOUT_EFFECT = (
    *("restart", "logging", "labels", "label_file", "profiles", "pull_policy", "stdin_open", "tty"),
    *("init", "platform", "develop", "attach", "annotations", "mac_address", "isolation"),
    *("cpu_shares", "cgroup_parent", "oom_score_adj", "mem_swappiness"),
)
# `docker compose up` ignores them too.
_ONLY_FOR_SWARM = ("placement", "update_config", "rollback_config", "endpoint_mode", "mode")
_MOUNT_IT_YOURSELF = "pass ignore=['volumes'] and volumes=... to from_compose"


@dataclass(frozen=True, kw_only=True)
class Service:
    """What one container of a service is given."""

    image: str | None
    is_built: bool
    # None keeps the image's own, and an empty list clears it.
    entrypoint: list[str] | None = field(repr=False)
    command: list[str] | None = field(repr=False)
    environment: Mapping[str, str] = field(repr=False)
    working_dir: str | None
    # As a spec takes them.
    volumes: Mapping[str, str]
    neuron_devices: list[str]
    gpus: GpuRequest | None
    # The container's own TCP ports.
    ports: list[int]
    expose: list[int]
    # The engine's options.
    options: Mapping[str, Any] = field(repr=False)
    # By their paths, the secrets and configs that are no files of the host.
    files: Mapping[str, str] = field(repr=False)
    secrets: list[SecretText]
    lifecycle: Lifecycle | None

    @property
    def family(self) -> str | None:
        """The `family` that a test of it needs, if its file says."""
        return "nvidia" if self.gpus else None


def stated_keys(project: Project, name: str, ignore: Collection[str]) -> dict[str, Any]:
    """A service's keys, as if it lacked those in `ignore`."""
    return {key: value for key, value in project.services[name].items() if key not in ignore}


def keys_left_out(
    project: Project, name: str, ignore: Collection[str], is_alone: bool
) -> tuple[str, ...]:
    """The keys of a service that a test runs without."""
    unused = {*ignore, *_WITHOUT_EFFECT} - {"profiles"}
    keys = dict(project.services[name])
    if keys.get("networks") == {"default": None}:
        del keys["networks"]  # Compose has added it
    if is_alone:
        unused |= set(_FOR_A_GROUP) - {"healthcheck"}
    return tuple(key for key in keys if key in unused)


def service_of(project: Project, stated: Mapping[str, Any]) -> Service:
    """Converts a service's keys, and refuses those that a test can't honour."""
    # Each step takes out the keys that it honours.
    keys = dict(stated)
    environment = keys.pop("environment", {})
    mounts = keys.pop("volumes", [])
    devices = keys.pop("devices", [])
    file_mounts, files, secrets = _take_files(project, keys)
    gpu_request = _take_gpus(keys, devices, environment)
    if gpu_request and gpu_request.capabilities:
        capabilities = ",".join(gpu_request.capabilities)
        environment = environment | {"NVIDIA_DRIVER_CAPABILITIES": capabilities}
    options = _take_options(keys) | _limits(keys.pop("deploy", {}))
    options["tmpfs"] = _tmpfs(keys.pop("tmpfs", []), mounts)
    options["devices"] = [_device_option(device) for device in devices if not _is_leased(device)]
    service = Service(
        image=keys.pop("image", None),
        is_built=bool(keys.pop("build", None)),
        entrypoint=keys.pop("entrypoint", None),
        command=keys.pop("command", None),
        environment={name: value for name, value in environment.items() if value is not None},
        working_dir=keys.pop("working_dir", None),
        volumes=_volumes(project, [*mounts, *file_mounts]),
        neuron_devices=[device["source"] for device in devices if _is_neuron(device)],
        gpus=gpu_request,
        ports=_tcp_ports(f"{port['target']}/{port['protocol']}" for port in keys.pop("ports", [])),
        expose=_tcp_ports(keys.pop("expose", [])),
        options={name: value for name, value in options.items() if value},
        files=files,
        secrets=secrets,
        lifecycle=read_lifecycle(keys),
    )
    _refuse_the_rest(keys)
    _refuse_unseen_joins(service)
    return service


def refusal(what: str, *keys: str) -> InputError:
    return InputError(
        f"{what} can't be honoured in a test. "
        f"To run without, pass ignore={list(keys)!r} to from_compose"
    )


def _refuse_the_rest(keys: dict[str, Any]) -> None:
    if keys.get("runtime") in ("neuron", "nvidia", "runc"):
        del keys["runtime"]  # the vendors' runtimes only add devices, as the lease does
    known = (*_FOR_A_GROUP, *_WITHOUT_EFFECT, "stop_grace_period")
    refused = [key for key in keys if key not in known and not key.startswith("x-")]
    if refused:
        raise refusal(", ".join(refused), *refused)


def _refuse_unseen_joins(service: Service) -> None:
    """Compose takes these for one word or one line, though an editor shows two."""
    for word in (*(service.entrypoint or ()), *(service.command or ())):
        flag = re.match(r"(-[\w-]+)\xa0", word)
        if flag:
            raise InputError(f"{flag[1]} is followed by a no-break space; type a plain one")
    for name, value in service.environment.items():
        swallowed = re.search(r"\r(\w+)=", value)
        if swallowed:
            raise InputError(
                f"Compose takes {swallowed[1]} for a part of {name}; "
                "save the env file with LF or CRLF line endings"
            )


def _tcp_ports(entries: Any) -> list[int]:
    """The first port of each entry, such as `80`, `80-89` or `53/udp`."""
    ports = []
    for entry in entries:
        found = re.fullmatch(r"([0-9]+)(?:-[0-9]+)?(?:/(tcp|udp|sctp))?", entry.lower())
        if not found:
            raise InputError(f"{entry[:40]!r} is not a port such as 80 or 80/tcp")
        if found[2] in (None, "tcp"):
            ports.append(int(found[1]))
    return list(dict.fromkeys(ports))


# The engine's options.


def _take_options(keys: dict[str, Any]) -> dict[str, Any]:
    options = {key: keys.pop(key, None) for key in _AS_THEY_STAND}
    options |= {key: int(keys.pop(key, 0)) for key in _SIZES}
    options["nano_cpus"] = round(float(keys.pop("cpus", 0)) * 1e9)
    options["cpuset_cpus"] = keys.pop("cpuset", None)
    hosts = keys.pop("extra_hosts", [])
    options["extra_hosts"] = [re.sub("[=:]", ":", host, count=1) for host in hosts]
    options["ulimits"] = [_ulimit(*limit) for limit in keys.pop("ulimits", {}).items()]
    ipc = keys.pop("ipc", "")
    if ipc.startswith(("service:", "container:")):
        raise refusal(f"ipc: {ipc}", "ipc")
    options["ipc_mode"] = ipc
    return options


def _ulimit(name: str, limit: int | Mapping[str, int]) -> dict[str, Any]:
    if isinstance(limit, int):
        return {"Name": name, "Soft": limit, "Hard": limit}
    # Compose leaves out a limit of 0.
    return {"Name": name, "Soft": limit.get("soft", 0), "Hard": limit.get("hard", 0)}


def _limits(deploy: Mapping[str, Any]) -> dict[str, Any]:
    resources = deploy.get("resources", {})
    limits = resources.get("limits", {})
    reservations = resources.get("reservations", {})
    known = {"resources", "replicas", "labels", "restart_policy", *_ONLY_FOR_SWARM}
    refused = deploy.keys() - known
    for key in reservations.keys() - {"memory", "cpus", "devices"}:
        refused.add(f"resources.reservations.{key}")
    if refused:
        raise refusal(f"deploy.{min(refused)}", "deploy")
    options = {
        "mem_limit": int(limits.get("memory", 0)),
        "nano_cpus": round(float(limits.get("cpus", 0)) * 1e9),
        "pids_limit": limits.get("pids"),
        "mem_reservation": int(reservations.get("memory", 0)),
    }
    return {name: value for name, value in options.items() if value}


def _take_gpus(
    keys: dict[str, Any], devices: list[dict[str, str]], environment: Mapping[str, str | None]
) -> GpuRequest | None:
    reservations = keys.get("deploy", {}).get("resources", {}).get("reservations", {})
    reserved = reservations.get("devices", [])
    stated = keys.pop("gpus", [])
    if not all(map(is_for_nvidia, stated)):
        raise refusal("`gpus` of another vendor than NVIDIA", "gpus")
    if not all(map(is_for_nvidia, reserved)):
        raise refusal("a reservation of devices that are not NVIDIA's GPUs", "deploy")
    request = read_gpus([*stated, *reserved], devices, keys.get("runtime"), environment)
    if request and any(map(_is_neuron, devices)):
        raise InputError(
            "it asks for both GPUs and Neuron devices, and a run has one sort; leave out one "
            "with ignore=[...]"
        )
    return request


def _is_leased(device: Mapping[str, str]) -> bool:
    return _is_neuron(device) or is_gpu_node(device)


def _is_neuron(device: Mapping[str, str]) -> bool:
    return "/neuron" in device["source"]


def _device_option(device: Mapping[str, str]) -> str:
    source = device["source"]
    if os.path.normpath(source).strip("/") == "dev":
        raise InputError(
            "/dev under `devices:` would open devices that are not leased; "
            "pass ignore=['devices'] and cores=... to from_compose"
        )
    target = device.get("target", source)
    permissions = device.get("permissions", "rwm")
    if target == source and permissions == "rwm":
        return source
    return f"{source}:{target}:{permissions}"


def _tmpfs(entries: list[str], mounts: list[dict[str, Any]]) -> dict[str, str]:
    """The mount options for each path."""
    tmpfs = {}
    for entry in entries:
        path, _, options = entry.partition(":")
        tmpfs[path] = options
    for mount in mounts:
        if mount["type"] == "tmpfs":
            stated = mount.get("tmpfs", {})
            forms = {"size": "size={}", "mode": "mode={:o}"}
            words = [form.format(stated[key]) for key, form in forms.items() if key in stated]
            tmpfs[mount["target"]] = ",".join(words)
    return tmpfs


# What is mounted.


def _volumes(project: Project, mounts: list[dict[str, Any]]) -> dict[str, str]:
    volumes = {}
    for mount in mounts:
        source = _source_of(project, mount)
        if source is None:
            continue
        if source in volumes:
            raise InputError(f"{source} is mounted twice, which can't be honoured; mount it once")
        volumes[source] = mount["target"]
        if mount.get("read_only"):
            volumes[source] += ":ro"
    return volumes


def _source_of(project: Project, mount: Mapping[str, Any]) -> str | None:
    """A path of the host, or a named volume. None for what is as private as the container."""
    if re.match(r"[^\W\d_]:", mount["target"]):
        raise InputError(
            f"Compose takes the start of the volume {mount['target']} for a Windows drive; "
            "use a path of this host, or a longer name"
        )
    if mount["type"] not in ("bind", "volume", "tmpfs"):
        raise InputError(
            f"a volume of type {mount['type']} can't be honoured; {_MOUNT_IT_YOURSELF}"
        )
    if "source" not in mount:
        return None
    if mount["type"] == "volume":
        return NAMED_VOLUME + _engine_name(project, mount)
    path: str = os.path.normpath(mount["source"])
    if re.fullmatch(r"/+dev(/(neuron|nvidia)[0-9]+)?", path):
        raise InputError(
            f"the volume of {path} would show devices that are not leased; list them "
            f"under `devices:`, or {_MOUNT_IT_YOURSELF}"
        )
    return path


def _engine_name(project: Project, mount: Mapping[str, Any]) -> str:
    key = mount["source"]
    for option in ("subpath", "nocopy"):
        if mount.get("volume", {}).get(option):
            raise InputError(
                f"{option} of the volume {key} can't be honoured; {_MOUNT_IT_YOURSELF}"
            )
    declared = project.document["volumes"][key]
    if declared.get("driver_opts") or declared.get("driver", "local") != "local":
        raise InputError(
            f"the driver or driver_opts of the volume {key} can't be honoured; "
            f"create it and declare it external, or {_MOUNT_IT_YOURSELF}"
        )
    return str(declared["name"])


def _take_files(
    project: Project, keys: dict[str, Any]
) -> tuple[list[dict[str, Any]], dict[str, str], list[SecretText]]:
    """Returns the files to mount, those to write, and the text of each that is a secret."""
    mounts = []
    files: dict[str, str] = {}
    secrets = []
    for section, folder in (("secrets", "/run/secrets"), ("configs", "/")):
        for use in keys.pop(section, ()):
            name = use["source"]
            target = posixpath.join(folder, use.get("target") or name)
            source = project.document[section][name].get("file")
            if section == "secrets":
                secrets.append(SecretText(_text_of(project, section, name)))
            if source:
                mounts.append({"type": "bind", "source": source, "target": target, "read_only": 1})
            elif section == "secrets":
                files[target] = secrets[-1]
            else:
                files[target] = _text_of(project, section, name)
    return mounts, files, secrets


def _text_of(project: Project, section: str, name: str) -> str:
    declared = project.document[section][name]
    if "file" in declared:
        return read_text(Path(declared["file"]), "secret's file")
    if "content" in declared:
        return str(declared["content"])
    variable = declared.get("environment")
    if variable is None:
        raise refusal(f"{name} under {section} is external, which", section)
    values = project.values_of(variable)
    source = f"{name} under {section} comes from {variable}"
    if not values:
        raise InputError(f"{source}, which is not set")
    if len(values) > 1:
        raise InputError(f"{source}, which included projects set differently; rename one")
    return values.pop()
