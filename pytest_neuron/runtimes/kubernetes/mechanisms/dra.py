"""AWS's DRA driver: nodes publish their devices in ResourceSlices, and a pod claims whole ones.

A pod gets a ResourceClaimTemplate, and not a claim. The cluster then makes the claim and removes it
with the pod, so a run needs no right to claims, and can leave none behind.
"""

from __future__ import annotations

import dataclasses
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from http import HTTPStatus

from pytest_neuron.runtimes.kubernetes.connection import ClusterError, Connection, Object
from pytest_neuron.runtimes.kubernetes.grant import Grant
from pytest_neuron.runtimes.kubernetes.mechanisms.base import (
    GROUP_SIZES,
    Mechanism,
    Offer,
    Request,
    Wording,
    next_group_size,
)

# The name of the driver, of its DeviceClass, and of the domain of its attributes.
DRIVER = "neuron.aws.com"
_API = "resource.k8s.io/v1"
_TEMPLATES = "resourceclaimtemplates"
_NAME = "neurons"
_ATTRIBUTES = f"device.attributes['{DRIVER}']"
# An UltraServer's driver publishes a `neuron_node` in the same class.
_A_DEVICE = "neuron_device"
# Kubernetes' limit for `firstAvailable`.
_MOST_ALTERNATIVES = 8


class Dra(Mechanism):
    """Dynamic Resource Allocation, in Kubernetes 1.34 and later."""

    name = "DRA driver"
    gives_single_cores = False
    sets_core_size = True
    rights: Mapping[str, tuple[str, tuple[str, ...]]] = {
        _TEMPLATES: ("resource.k8s.io", ("create",))
    }
    no_room = ("cannot allocate all claims", "timed out trying to allocate devices")
    # A controller frees the claim once it has heard that the pod ended.
    lag = 10.0

    def offers(self, connection: Connection, nodes: Sequence[Object]) -> dict[str, Offer] | None:
        path = f"/apis/{_API}/resourceslices"
        try:
            slices = connection.call("GET", path, fieldSelector=f"spec.driver={DRIVER}")["items"]
        except ClusterError as error:
            if error.status == HTTPStatus.FORBIDDEN:
                return None
            if error.status == HTTPStatus.NOT_FOUND:
                return {}
            raise
        return {
            node: Offer(len(devices), None, sum(map(_is_healthy, devices)))
            for node, devices in _devices_by_node(slices).items()
        }

    def round_up(self, devices: int, family: str) -> int:
        return next_group_size(devices) if _has_groups(family) else devices

    def word(self, request: Request, pod: str) -> Wording:
        devices: Object = {"requests": [{"name": _NAME, **_choice_of(request)}]}
        if request.amount > 1 and _has_groups(request.family) and not request.device_ids:
            group = f"resource.aws.com/devicegroup{request.amount}_id"
            devices["constraints"] = [{"requests": [_NAME], "matchAttribute": group}]
        if request.lnc:
            parameters = {
                "apiVersion": f"{DRIVER}/v1",
                "kind": "NeuronConfig",
                "logicalNeuronCore": request.lnc,
            }
            opaque = {"driver": DRIVER, "parameters": parameters}
            devices["config"] = [{"requests": [_NAME], "opaque": opaque}]
        return claim(pod, devices)

    def probes(self, request: Request, grant: Grant) -> list[Request]:
        """All of those very devices. Then each alone, in case a neighbour has taken another."""
        ids = tuple(device.minor for device in grant.devices)
        parts = dict.fromkeys([ids, *((one,) for one in ids)])
        return [dataclasses.replace(request, amount=len(one), device_ids=one) for one in parts]


def claim(pod: str, devices: Object) -> Wording:
    """Give a pod a claim of its own, with this as its `spec.devices`."""
    template = {
        "apiVersion": _API,
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": pod},
        "spec": {"spec": {"devices": devices}},
    }
    entry = {"name": _NAME, "resourceClaimTemplateName": pod}
    return Wording(claims=[entry], objects={_TEMPLATES: template})


def _has_groups(family: str) -> bool:
    return family.startswith("trn")


def _choice_of(request: Request) -> Object:
    """The part of a claim's request that says which devices will do."""
    if request.device_ids or request.amount == 1 or _has_groups(request.family):
        return {"exactly": _devices(request, request.device_ids)}
    # The runtime needs neighbours, and Inferentia's ring has no attribute for a group of them.
    alternatives = [
        {"name": f"from-{first}", **_devices(request, range(first, first + request.amount))}
        for first in _first_ids(request.amount)
    ]
    return {"firstAvailable": alternatives}


def _first_ids(devices: int) -> list[int]:
    """Where a run of so many devices may begin. Aligned places come first, and leave no gaps."""
    possible = range(max(GROUP_SIZES[-1] - devices, 0) + 1)
    return sorted(possible, key=lambda first: first % devices != 0)[:_MOST_ALTERNATIVES]


def _devices(request: Request, ids: Sequence[int]) -> Object:
    rules = [f"{_ATTRIBUTES}.resourceType == '{_A_DEVICE}'"]
    if request.instance_types:
        rules.append(f"{_ATTRIBUTES}.instanceType in {json.dumps(request.instance_types)}")
    if ids:
        rules.append(f"{_ATTRIBUTES}.deviceId in {list(ids)}")
    return {
        "deviceClassName": DRIVER,
        "allocationMode": "ExactCount",
        "count": request.amount,
        "selectors": [{"cel": {"expression": " && ".join(rules)}}],
    }


def _devices_by_node(slices: Sequence[Object]) -> dict[str, list[Object]]:
    specs = [one["spec"] for one in slices]
    # While a driver publishes a change, slices of the generation before it are still there.
    pools = sorted((spec["pool"]["name"], spec["pool"]["generation"]) for spec in specs)
    newest = dict(pools)
    found = defaultdict(list)
    for spec in specs:
        if spec["pool"]["generation"] == newest[spec["pool"]["name"]]:
            for device in filter(_is_a_device, spec.get("devices") or ()):
                found[spec.get("nodeName", "")].append(device)
    return found


def _is_a_device(device: Object) -> bool:
    attributes = device.get("attributes", {})
    kind = attributes.get("resourceType") or attributes.get(f"{DRIVER}/resourceType")
    return bool(kind == {"string": _A_DEVICE})


def _is_healthy(device: Object) -> bool:
    return all(taint["effect"] == "None" for taint in device.get("taints", ()))
