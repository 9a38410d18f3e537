"""The Neuron device plugin: nodes count cores and devices, and a pod states a limit."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from pytest_neuron.runtimes.kubernetes.connection import Connection, Object
from pytest_neuron.runtimes.kubernetes.grant import Grant
from pytest_neuron.runtimes.kubernetes.mechanisms.base import (
    GROUP_SIZES,
    Mechanism,
    Offer,
    Request,
    Wording,
    next_group_size,
)

CORES = "aws.amazon.com/neuroncore"
DEVICES = "aws.amazon.com/neuron"


class DevicePlugin(Mechanism):
    """It may have AWS's scheduler extension beside it, which takes only some sizes."""

    name = "device plugin"
    gives_single_cores = True
    sets_core_size = False
    rights: Mapping[str, tuple[str, tuple[str, ...]]] = {}
    no_room = ("Insufficient ",)
    lag = 0.0

    def offers(self, connection: Connection, nodes: Sequence[Object]) -> dict[str, Offer]:
        offers = {}
        for node in nodes:
            capacity = node["status"].get("capacity", {})
            devices = int(capacity.get(DEVICES, 0))
            cores = int(capacity.get(CORES, 0))
            healthy = int(node["status"].get("allocatable", {}).get(CORES, 0))
            if devices or cores:
                offers[node["metadata"]["name"]] = Offer(devices, cores, healthy)
        return offers

    def round_up(self, devices: int, family: str) -> int:
        """AWS states the extension's sizes only for trn1."""
        return next_group_size(devices) if family == "trn1" else devices

    def word(self, request: Request, pod: str) -> Wording:
        resource = DEVICES if request.of_devices else CORES
        return Wording(limits={resource: str(request.amount)})

    def probes(self, request: Request, grant: Grant) -> list[Request]:
        """A probe can't choose its devices, so these are enough to take all that a node has free.

        The first is of the pod's own size, and so is likely to get the same place.
        """
        in_a_device = 1 if request.of_devices else grant.cores_per_device
        in_a_node = GROUP_SIZES[-1] * in_a_device
        sizes = {1, *(devices * in_a_device for devices in GROUP_SIZES)}
        probes = [request]
        for size in sorted(sizes, reverse=True):
            probes += [dataclasses.replace(request, amount=size)] * (in_a_node // size)
        return probes
