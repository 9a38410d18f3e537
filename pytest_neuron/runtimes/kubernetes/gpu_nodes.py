"""The cluster's nodes that give a pod whole NVIDIA GPUs, which no other pod has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from pytest_neuron.core.accelerators import NVIDIA
from pytest_neuron.core.values import Need
from pytest_neuron.core.variables import HOOK_GPUS
from pytest_neuron.errors import Unsuitable
from pytest_neuron.runtimes.kubernetes.connection import Connection, Object
from pytest_neuron.runtimes.kubernetes.mechanisms import NVIDIA_PLUGIN
from pytest_neuron.runtimes.kubernetes.mechanisms.nvidia import GPUS
from pytest_neuron.runtimes.kubernetes.nodes import SIMULATED, Node, Nodes, is_cordoned, type_of
from pytest_neuron.runtimes.kubernetes.pool import Pool
from pytest_neuron.util.ranges import count

_NONE = f"no node of the cluster offers whole GPUs as {GPUS}"
_SLICED = "time-slicing lets several pods have one GPU"
_MPS = "MPS lets several pods have one GPU"
_MIG = "MIG has cut its GPUs into slices"
# By the labels of NVIDIA's feature discovery, and of GKE.
_NOT_WHOLE = {
    "nvidia.com/gpu.sharing-strategy": {"time-slicing": _SLICED, "mps": _MPS},
    "cloud.google.com/gke-gpu-sharing-strategy": {"time-sharing": _SLICED, "mps": _MPS},
}
_ONLY_UNDER_MIG = ("nvidia.com/gpu.slices.gi", "cloud.google.com/gke-gpu-partition-size")
# These keep pods off such nodes even where no node can be looked at.
_RULES = (
    *((label, "NotIn", tuple(values)) for label, values in _NOT_WHOLE.items()),
    *((label, "DoesNotExist", ()) for label in _ONLY_UNDER_MIG),
)


class GpuNodes(Nodes):
    """All that give whole GPUs form one pool."""

    taint = GPUS
    rights = NVIDIA_PLUGIN.rights
    # NVIDIA's runtime gives such a pod the GPUs that its image asks for, which is all.
    without_devices: ClassVar[Mapping[str, str]] = {HOOK_GPUS: "void"}

    def __init__(
        self,
        known: list[Node] | None,
        pinned_type: str | None = None,
        left_out: Mapping[str, str] | None = None,
    ) -> None:
        """`left_out` says, by a node's name, why its GPUs can't be used."""
        super().__init__(known, pinned_type)
        self.mechanism = NVIDIA_PLUGIN
        self._left_out = left_out or {}

    @classmethod
    def among(cls, connection: Connection, listed: list[Object], pinned_type: str | None) -> Nodes:
        offers = NVIDIA_PLUGIN.offers(connection, listed) or {}
        known = []
        left_out = {}
        for node in listed:
            name = node["metadata"]["name"]
            labels = node["metadata"].get("labels", {})
            why = _why_not_whole(labels)
            offer = offers.get(name)
            if why:
                left_out[name] = why
            elif offer:
                sizes = (offer.devices, offer.devices, offer.healthy)
                found = Node(
                    name,
                    type_of(node),
                    *sizes,
                    is_simulated=SIMULATED in labels,
                    is_cordoned=is_cordoned(node),
                    mechanism=NVIDIA_PLUGIN,
                )
                known.append(found)
        if pinned_type and not (known or left_out):
            return cls(None, pinned_type)  # an autoscaler may start one
        return cls(known, pinned_type, left_out)

    def choose(self, needs: Sequence[Need], families: Sequence[str] = ()) -> Pool:
        for nodes in self._by_preference():
            sizes = [node.devices for node in nodes]
            pool = Pool(
                NVIDIA.name,
                cores_per_device=1,
                cores=sum(sizes) or None,
                avoided=tuple(self._left_out),
                rules=_RULES,
                mechanism=NVIDIA_PLUGIN,
            )
            reason = None if self.known is None else self._why_too_few(pool, sizes, needs)
            if reason is None:
                return pool
        raise Unsuitable(self._with_those_left_out(reason or _NONE))

    def why_there_is_none(self) -> tuple[str, str]:
        fix = "Add a node with NVIDIA's device plugin and no sharing, and check the nodeSelector."
        return self._with_those_left_out(_NONE), fix

    def _with_those_left_out(self, reason: str) -> str:
        left_out = [f"{name} is left out, since {why}" for name, why in self._left_out.items()]
        return "; ".join([reason, *left_out[:3]])

    def _why_too_few(self, pool: Pool, sizes: list[int], needs: Sequence[Need]) -> str | None:
        if not sizes:
            return _NONE
        # A test's own lease may be divided among pods, and so among nodes.
        if any(need.server and pool.width(need) > max(sizes) for need in needs):
            return f"the largest node has {count(max(sizes), 'GPU')}"
        if sum(map(pool.width, needs)) > sum(sizes) and not self._growing:
            return f"the nodes have {count(sum(sizes), 'GPU')} in all"
        return None


def _why_not_whole(labels: Mapping[str, str]) -> str | None:
    for label, reasons in _NOT_WHOLE.items():
        if labels.get(label) in reasons:
            return reasons[labels[label]]
    if labels.keys() & _ONLY_UNDER_MIG:
        return _MIG
    # Older versions state only this.
    if labels.get("nvidia.com/gpu.replicas", "1") not in ("0", "1"):
        return _SLICED
    return None
