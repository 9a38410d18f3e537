"""A spec's `docker` options, as far as a pod has the like."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any

from pytest_neuron.errors import InputError
from pytest_neuron.runtimes.kubernetes.health import add_probe
from pytest_neuron.runtimes.kubernetes.manifest import PodManifest

_HONOURED = (
    *("cap_add", "cap_drop", "cpu_quota", "entrypoint", "group_add", "ipc_mode", "mem_limit"),
    *("healthcheck", "hostname", "security_opt", "shm_size", "user"),
)
_SECURITY_OPTIONS: dict[str, dict[str, object]] = {
    "no-new-privileges": {"allowPrivilegeEscalation": False},
    "seccomp=unconfined": {"seccompProfile": {"type": "Unconfined"}},
}
# Of the engine's usual period, which is 100 ms.
_MICROSECONDS_PER_MILLICPU = 100
_UNITS = {"": "", "k": "Ki", "m": "Mi", "g": "Gi"}


def check(options: Mapping[str, Any]) -> None:
    others = sorted(options.keys() - set(_HONOURED))
    if others:
        raise InputError(
            f"a pod has no docker option {', '.join(others)}; leave it out, and set the like in "
            "--neuron-kube-template"
        )


def entrypoint_of(options: Mapping[str, Any]) -> list[str] | None:
    """The entrypoint with which the spec replaces the image's, if it does."""
    entrypoint = options.get("entrypoint")
    if entrypoint is None:
        return None
    if isinstance(entrypoint, str):
        return shlex.split(entrypoint)
    return [word for word in entrypoint if word]


def shared_memory(options: Mapping[str, Any]) -> dict[str, str]:
    """The `emptyDir` for /dev/shm, of which 64 MB is too little for several processes."""
    volume = {"medium": "Memory"}
    # People share the host's IPC to have its unbounded /dev/shm.
    if "shm_size" in options and options.get("ipc_mode") != "host":
        volume["sizeLimit"] = _quantity("shm_size", options["shm_size"])
    return volume


def apply(options: Mapping[str, Any], manifest: PodManifest, redact: Callable[[str], str]) -> None:
    if "hostname" in options:
        manifest.spec["hostname"] = options["hostname"]
    if "healthcheck" in options:
        add_probe(manifest, options["healthcheck"], redact)
    if "mem_limit" in options:
        manifest.limit("memory", _quantity("mem_limit", options["mem_limit"]))
    if "cpu_quota" in options:
        manifest.limit("cpu", f"{options['cpu_quota'] // _MICROSECONDS_PER_MILLICPU}m")
    for group in options.get("group_add", ()):
        if not str(group).isdecimal():
            raise InputError(f"a pod's group is a number, so group_add={group!r} is refused")
        in_pod = manifest.spec.setdefault("securityContext", {})
        in_pod.setdefault("supplementalGroups", []).append(int(group))
    security = manifest.container.setdefault("securityContext", {})
    for option in options.get("security_opt", ()):
        if option not in _SECURITY_OPTIONS:
            raise InputError(f"a pod has no security_opt {option!r}; leave it out")
        security.update(_SECURITY_OPTIONS[option])
    for change in ("add", "drop"):
        for name in options.get(f"cap_{change}", ()):
            listed = security.setdefault("capabilities", {}).setdefault(change, [])
            listed.append(name.removeprefix("CAP_"))
    if "user" in options:
        ids = re.fullmatch(r"(\d+)(?::(\d+))?", str(options["user"]).replace("root", "0"))
        if not ids:
            raise InputError(f"a pod's user is a number, so user={options['user']!r} is refused")
        security["runAsUser"] = int(ids[1])
        if ids[2]:
            security["runAsGroup"] = int(ids[2])


def _quantity(name: str, size: object) -> str:
    found = re.fullmatch(r"([\d.]+) ?([kmg]?)b?", str(size).strip().lower())
    if not found:
        raise InputError(f"{name}={size!r} is not a size such as '8g'")
    return found[1] + _UNITS[found[2]]
