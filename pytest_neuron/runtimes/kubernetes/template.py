"""The user's pod template: what every pod of a run starts from."""

from __future__ import annotations

import copy
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from pytest_neuron.errors import InputError
from pytest_neuron.runtimes.kubernetes.connection import CONTAINER, Object
from pytest_neuron.runtimes.kubernetes.mechanisms.device_plugin import CORES, DEVICES
from pytest_neuron.runtimes.kubernetes.mechanisms.nvidia import GPUS
from pytest_neuron.util.redaction import redact
from pytest_neuron.util.yamlfile import AsKubectl, read_yaml

_REFUSED_IN_THE_POD = {
    "hostPID": "a stop would reach other people's processes",
    "hostNetwork": "ports would clash with neighbours', and a stranger could answer",
    "nodeName": "such a pod fails where it should wait for cores; use nodeSelector",
    "resourceClaims": "each spec asks for its own devices",
}
_REFUSED_IN_THE_CONTAINER = {
    "command": "the spec says what runs",
    "args": "the spec says what runs",
}


class _Named(msgspec.Struct):
    name: str


class _VolumeMount(msgspec.Struct):
    mountPath: str


class _Container(msgspec.Struct):
    env: list[_Named] = []
    volumeMounts: list[_VolumeMount] = []
    resources: dict[str, dict[str, Any]] = {}
    securityContext: dict[str, Any] = {}
    lifecycle: dict[str, Any] = {}


class _InitContainer(_Named):
    env: list[_Named] = []
    command: list[str] = []
    args: list[str] = []


class _Spec(msgspec.Struct):
    containers: list[_Container] = []
    initContainers: list[_InitContainer] = []
    volumes: list[_Named] = []
    tolerations: list[dict[str, Any]] = []
    nodeSelector: dict[str, str] = {}
    affinity: dict[str, dict[str, Any]] = {}


class _Metadata(msgspec.Struct):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Pod(msgspec.Struct, forbid_unknown_fields=True):
    """The shape of the parts that the plugin adds to. The cluster checks the rest."""

    spec: _Spec
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    apiVersion: str = "v1"
    kind: str = "Pod"
    status: Any = None


class Template:
    """A Pod with at most one container."""

    def __init__(self, pod: Object | None = None) -> None:
        pod = pod or {"spec": {}}
        metadata = pod.get("metadata", {})
        (container,) = pod["spec"].get("containers") or [{}]
        self._pod: Object = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {key: metadata.get(key, {}) for key in ("labels", "annotations")},
            "spec": {**pod["spec"], "containers": [{**container, "name": CONTAINER}]},
        }
        self.node_selector: dict[str, str] = pod["spec"].get("nodeSelector", {})
        # Each spec has its own. This one is only for policies to judge.
        self.image: str | None = container.get("image")
        self._mounts = [mount["mountPath"] for mount in container.get("volumeMounts", ())]

    @classmethod
    def read(cls, path: Path) -> Template:
        what = "the pod template"
        pod = read_yaml(path, what, AsKubectl)
        try:
            _check(pod)
        except (InputError, msgspec.ValidationError) as error:
            raise InputError(f"{what} {path}: {error}") from None
        _learn_secrets(pod["spec"])
        return cls(pod)

    def pod(self) -> Object:
        """A copy to fill in."""
        return copy.deepcopy(self._pod)

    def restore_amounts(self, pod: Object) -> bool:
        """Give a pod that asks for less the amounts that servers have. False if it had them."""
        stated = self._pod["spec"]["containers"][0].get("resources", {})
        resources = pod["spec"]["containers"][0].get("resources", {})
        before = copy.deepcopy(resources)
        for kind, amounts in stated.items():
            for name in amounts.keys() & resources.get(kind, {}).keys():
                resources[kind][name] = amounts[name]
        return bool(resources != before)

    def outside_sources(self) -> list[str]:
        """What a pod gets from the cluster, and not from the template's text. Secrets aside."""
        spec = self._pod["spec"]
        sources = [
            f"volume {volume['name']}"
            for volume in spec.get("volumes", ())
            if not volume.keys() & {"emptyDir", "downwardAPI", "secret"}
        ]
        sources += [f"init container {one['name']}" for one in spec.get("initContainers", ())]
        (container,) = spec["containers"]
        if any("configMapRef" in source for source in container.get("envFrom") or ()):
            sources.append("envFrom")
        for variable in container.get("env", ()):
            if "configMapKeyRef" in (variable.get("valueFrom") or {}):
                sources.append(f"variable {variable['name']}")
        return sources

    def mounts(self, path: str) -> bool:
        """Whether the path is in one of its volumes."""
        return any(PurePosixPath(path).is_relative_to(target) for target in self._mounts)

    def mounts_at(self, path: str) -> bool:
        """Whether one of its volumes has this very target."""
        return PurePosixPath(path) in map(PurePosixPath, self._mounts)


def _learn_secrets(spec: Object) -> None:
    """A server may print them, and the script of a failed pod has the whole template."""
    for container in (*spec.get("containers", ()), *spec.get("initContainers", ())):
        values = {one["name"]: str(one.get("value", "")) for one in container.get("env", ())}
        redact.add_env(values)
        redact.add_flags(values.values())
    for container in spec.get("initContainers", ()):
        redact.add_flags([*container.get("command", ()), *container.get("args", ())])


def _check(pod: Any) -> None:
    if isinstance(pod, dict) and pod.get("kind", "Pod") != "Pod":
        raise InputError(f"it is a {pod['kind']}; give a Pod")
    if isinstance(pod, dict) and isinstance(pod.get("spec"), dict):
        _refuse(pod["spec"], _REFUSED_IN_THE_POD)
    shape = msgspec.convert(pod, _Pod)
    if len(shape.spec.containers) > 1:
        raise InputError("it has several containers; keep the one that runs the server")
    for container in pod["spec"].get("containers", ()):
        _refuse(container, _REFUSED_IN_THE_CONTAINER)
        _refuse(container.get("securityContext", {}), {"privileged": "it opens every device"})
        for amounts in container.get("resources", {}).values():
            _refuse(amounts, dict.fromkeys((CORES, DEVICES, GPUS), "each spec asks for its own"))


def _refuse(fields: Object, reasons: dict[str, str]) -> None:
    for name, why in reasons.items():
        if fields.get(name):
            raise InputError(f"{name} is refused: {why}")
