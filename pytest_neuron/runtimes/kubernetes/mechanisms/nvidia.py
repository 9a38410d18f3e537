"""NVIDIA's device plugin: nodes count GPUs, and a pod states a limit."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from pytest_neuron.runtimes.kubernetes.connection import Connection, Object
from pytest_neuron.runtimes.kubernetes.grant import Grant
from pytest_neuron.runtimes.kubernetes.mechanisms.base import Mechanism, Offer, Request, Wording

GPUS = "nvidia.com/gpu"
_MOST_IN_A_NODE = 16


class NvidiaPlugin(Mechanism):
    """Each GPU is one device and one core."""

    name = "NVIDIA device plugin"
    gives_single_cores = False
    sets_core_size = False
    rights: Mapping[str, tuple[str, tuple[str, ...]]] = {}
    no_room = ("Insufficient ",)
    lag = 0.0

    def offers(self, connection: Connection, nodes: Sequence[Object]) -> dict[str, Offer]:
        offers = {}
        for node in nodes:
            gpus = int(node["status"].get("capacity", {}).get(GPUS, 0))
            healthy = int(node["status"].get("allocatable", {}).get(GPUS, 0))
            if gpus:
                offers[node["metadata"]["name"]] = Offer(gpus, gpus, healthy)
        return offers

    def round_up(self, devices: int, family: str) -> int:
        return devices

    def word(self, request: Request, pod: str) -> Wording:
        return Wording(limits={GPUS: str(request.amount)})

    def probes(self, request: Request, grant: Grant) -> list[Request]:
        """A probe can't choose its GPUs. The first is likely to get the pod's own."""
        return [request, *[dataclasses.replace(request, amount=1)] * _MOST_IN_A_NODE]
