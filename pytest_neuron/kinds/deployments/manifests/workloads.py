"""Reads a file's objects, picks a workload, and finds the other objects that it names."""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_neuron.errors import InputError
from pytest_neuron.kinds.deployments.manifests.schema import Data, Metadata, convert
from pytest_neuron.util.yamlfile import AsKubectl, YamlError, read_documents

NEURON_RESOURCES = {
    "aws.amazon.com/neuroncore": "cores",
    "aws.amazon.com/neuron": "devices",
    "aws.amazon.com/neurondevice": "devices",
}
GPU_RESOURCE = "nvidia.com/gpu"
_PATHS_TO_THE_POD = {
    "Pod": ("spec",),
    "Deployment": ("spec", "template", "spec"),
    "StatefulSet": ("spec", "template", "spec"),
}
_MOST_LISTED = 20
# A chart's output may hold the definitions of custom resources, which are long.
_LIMIT_MB = 4
_RENDER_IT = "If it is a chart's template, give the output of `helm template`"


@dataclass(frozen=True)
class Object:
    """One of a file's objects."""

    kind: str
    name: str
    namespace: str | None
    fields: dict[str, Any] = field(repr=False)

    def __str__(self) -> str:
        return f"{self.kind}/{self.name}"

    @property
    def pod(self) -> dict[str, Any]:
        """The spec of a workload's pods."""
        return _mapping_at(self.fields, *_PATHS_TO_THE_POD[self.kind])

    def names(self) -> set[str]:
        """Each way to name it, in lower case."""
        qualified = f"{self.namespace or 'default'}/{self}"
        return {name.lower() for name in (self.name, str(self), qualified)}

    def has_container(self, fits: Callable[[object], bool]) -> bool:
        containers = self.pod.get("containers")
        return isinstance(containers, list) and any(map(fits, containers))


class Manifest:
    """A file's objects, and the workload that was chosen from them."""

    def __init__(self, path: Path, name: str | None) -> None:
        self._path = path
        self._objects = [self._identified(fields) for fields in read_objects(path)]
        self.workload = self._choose(name)
        # Of two with one name the later counts, as when they are applied.
        self._in_reach = {
            (one.kind, one.name): one for one in self._objects if self._shares_namespace(one)
        }
        self._values: dict[tuple[str, str], dict[str, bytes]] = {}

    def find(self, kind: str, name: str) -> Object | None:
        """The object that the workload means by this name, if the file has it."""
        return self._in_reach.get((kind, name))

    def values_of(self, kind: str, name: str) -> dict[str, bytes] | None:
        """What a ConfigMap or a Secret holds; None if it is not in the file."""
        key = (kind, name)
        if key not in self._in_reach:
            return None
        if key not in self._values:
            self._values[key] = _values_in(self._in_reach[key])
        return self._values[key]

    def _identified(self, fields: dict[str, Any]) -> Object:
        where = f"{self._path}: the metadata of a {fields['kind']}"
        metadata = convert(fields.get("metadata", {}), Metadata, where)
        name = metadata.name or metadata.generate_name
        return Object(fields["kind"], name, metadata.namespace, fields)

    def _shares_namespace(self, other: Object) -> bool:
        """An object that names none goes wherever the file is applied."""
        namespaces = {other.namespace, self.workload.namespace} - {None, ""}
        return len(namespaces) <= 1

    def _choose(self, name: str | None) -> Object:
        workloads = [one for one in self._objects if one.kind in _PATHS_TO_THE_POD]
        if not workloads:
            raise InputError(
                f"{self._path} has no Pod, Deployment or StatefulSet; "
                f"it has {_listed(self._objects) or 'no objects'}"
            )
        if name is None:
            on_neuron = [one for one in workloads if one.has_container(asks_for_neuron)]
            claiming = [one for one in workloads if one.has_container(has_claims)]
            on_gpus = [one for one in workloads if one.has_container(asks_for_gpus)]
            fitting = on_neuron or claiming or on_gpus or workloads
        else:
            fitting = [one for one in workloads if str(name).lower() in one.names()]
        if not fitting:
            raise InputError(
                f"{self._path} has no Pod, Deployment or StatefulSet {name!r}; "
                f"name one of: {_listed(workloads)}"
            )
        if len(fitting) > 1:
            raise InputError(f"{self._path} has several workloads; name one of: {_listed(fitting)}")
        return fitting[0]


def asks_for_neuron(container: object) -> bool:
    return _asks_for(container, NEURON_RESOURCES)


def asks_for_gpus(container: object) -> bool:
    return _asks_for(container, [GPU_RESOURCE])


def _asks_for(container: object, resources: Iterable[str]) -> bool:
    limits = _mapping_at(container, "resources", "limits")
    requests = _mapping_at(container, "resources", "requests")
    stated = requests | limits
    return any(stated.get(resource) not in (None, 0, "0") for resource in resources)


def has_claims(container: object) -> bool:
    return bool(_mapping_at(container, "resources").get("claims"))


def _mapping_at(value: object, *keys: str) -> dict[str, Any]:
    """Empty if there is none. Types are checked only in what the test goes on to use."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def _listed(objects: list[Object]) -> str:
    shown = objects[:_MOST_LISTED]
    names = [str(one) for one in shown]
    if len(set(names)) < len(names):
        names = [f"{one.namespace or 'default'}/{one}" for one in shown]
    return ", ".join(names)


def _values_in(source: Object) -> dict[str, bytes]:
    data = convert(source.fields, Data, str(source))
    if source.kind == "Secret":
        encoded = data.data
        texts = data.string_data
    else:
        encoded = data.binary_data
        texts = data.data
    values = {}
    for key, text in encoded.items():
        try:
            values[key] = base64.b64decode("".join(text.split()), validate=True)
        except ValueError:
            raise InputError(f"the key {key} of {source} is not base64") from None
    return values | {key: text.encode() for key, text in texts.items()}


def read_objects(path: Path) -> list[dict[str, Any]]:
    """Returns the file's objects, with those of a `List` among them. Null fields are left out."""
    if path.is_dir():
        raise InputError(
            f"{path} is a folder; give one file, such as the output of `helm template` "
            "or `kubectl kustomize`"
        )
    try:
        documents = read_documents(path, "manifest", AsKubectl, _LIMIT_MB)
    except YamlError as error:
        raise InputError(f"{error}. {_RENDER_IT}") from None
    objects = []
    for line, document in documents:
        if document is None:
            continue
        items = [document]
        if isinstance(document, dict) and str(document.get("kind")).endswith("List"):
            items = document.get("items", [])
        if not isinstance(items, list) or not all(map(_is_an_object, items)):
            raise InputError(
                f"{path}, line {line}: this is no Kubernetes object, since it has no `kind:`"
            )
        objects += items
    return objects


def _is_an_object(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("kind"), str)
