"""The cluster's Neuron nodes, and which family of them a need goes to."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from http import HTTPStatus

from pytest_neuron.core.values import Constraints, Need
from pytest_neuron.errors import EngineError, InputError, OtherChip, Unsuitable
from pytest_neuron.runtimes.kubernetes.connection import ClusterError, Connection, Object
from pytest_neuron.runtimes.kubernetes.mechanisms import (
    DEVICE_PLUGIN,
    MECHANISMS,
    Mechanism,
    Offer,
    Request,
)
from pytest_neuron.util.ranges import count

INSTANCE_TYPE = "node.kubernetes.io/instance-type"
# On nodes whose devices are a stand-in's.
SIMULATED = "pytest-neuron/simulated"
UNKNOWN = "unknown"

# An autoscaler may start any of these, so they count although no node is of the type now.
_SIZES = {
    "inf1": ("xlarge", "2xlarge", "6xlarge", "24xlarge"),
    "inf2": ("xlarge", "8xlarge", "24xlarge", "48xlarge"),
    "trn1": ("2xlarge", "32xlarge"),
    "trn1n": ("32xlarge",),
    "trn2": ("3xlarge", "48xlarge"),
    "trn2n": ("48xlarge",),
    "trn2u": ("48xlarge",),
    "trn3": ("3xlarge", "48xlarge"),
}
_INSTANCE_TYPES = [f"{name}.{size}" for name, sizes in _SIZES.items() for size in sizes]
_CORES_PER_DEVICE = {"inf1": 4, "inf2": 2, "trn1": 2, "trn2": 4, "trn3": 4, UNKNOWN: 2}
_FIXED_CORE_SIZE = ("inf1", "inf2", "trn1")
# A device of the other families has so many physical cores, which are paired by default.
_PHYSICAL_CORES = 8
_USUAL_CORE_SIZE = 2
# SageMaker HyperPod puts this before each instance type.
_HYPERPOD = "ml."
# For a new node to get its device plugin or its DRA driver.
_TIME_TO_JOIN = timedelta(minutes=10)


def family_of(name: str) -> str:
    """The family of an instance type, or of a name such as `trn1n`."""
    return name[:4] if name[:4] in _CORES_PER_DEVICE else UNKNOWN


def labels_of(instance_types: Iterable[str]) -> list[str]:
    """Every way in which a node's label may spell these types."""
    return [prefix + name for name in instance_types for prefix in ("", _HYPERPOD)]


@dataclass(frozen=True)
class Node:
    """A node that has Neuron devices, healthy or not."""

    name: str
    instance_type: str
    cores: int
    devices: int
    healthy_cores: int
    is_simulated: bool
    is_cordoned: bool = False
    mechanism: Mechanism = DEVICE_PLUGIN

    @property
    def lnc(self) -> int | None:
        """The logical core size that its launch template has fixed, on a chip that has several."""
        if family_of(self.instance_type) in (*_FIXED_CORE_SIZE, UNKNOWN):
            return None
        if self.mechanism.sets_core_size or not (self.cores and self.devices):
            return None
        return _PHYSICAL_CORES * self.devices // self.cores


@dataclass(frozen=True)
class Pool:
    """The nodes of one family that a pod may run on."""

    family: str = UNKNOWN
    # Empty for any.
    instance_types: tuple[str, ...] = ()
    cores_per_device: int = 2
    # Of all its nodes together; None if they can't be read, or none is up.
    cores: int | None = None
    # The logical core size that its pods get, where that is known and the chip has several.
    lnc: int | None = None
    # The nodes of these types that have another size.
    avoided: tuple[str, ...] = ()
    # Where no type is required, those that have Neuron devices.
    likely_types: tuple[str, ...] = ()
    mechanism: Mechanism = DEVICE_PLUGIN

    @property
    def names(self) -> tuple[str, ...]:
        """The names that choose this pool again."""
        return tuple(sorted({name.partition(".")[0] for name in self.instance_types}))

    @property
    def key(self) -> str:
        """Pods of one key want the same nodes, and count their cores alike."""
        return f"{self.family}, {self.mechanism.name}, core size {self.lnc or 'as it is'}"

    def at_core_size(self, lnc: int | None) -> Pool:
        """The pool as pods of this size see it, if they may choose."""
        if not self.mechanism.sets_core_size or self.family in _FIXED_CORE_SIZE:
            return self
        if self.family == UNKNOWN:
            return dataclasses.replace(self, lnc=lnc)
        lnc = lnc or _USUAL_CORE_SIZE
        per_device = _PHYSICAL_CORES // lnc
        cores = self.cores and self.cores * per_device // self.cores_per_device
        return dataclasses.replace(self, cores_per_device=per_device, cores=cores, lnc=lnc)

    def check_core_size(self, need: Need) -> None:
        """Refuse a size at which the device plugin's ids could name a neighbour's cores."""
        if not need.lnc or need.lnc == self.lnc or self.family in _FIXED_CORE_SIZE:
            return
        if self.lnc:
            raise InputError(
                f"{need} can't be had on this test's nodes, which have size {self.lnc}; "
                f"mark the test with @pytest.mark.neuron(lnc={need.lnc})"
            )
        if need.lnc == 1 and need.cores:
            raise InputError(
                f"{need} would name a neighbour's cores on a node of size 2, and no node could be "
                "seen to have size 1. Ask for whole devices, as in devices=1, or grant "
                "ci/kubernetes-nodes-role.yaml"
            )

    def width(self, need: Need) -> int:
        """The need in cores."""
        amount = need.cores or need.devices or 1
        if isinstance(amount, tuple):
            amount = len(amount)
        if not need.cores:
            amount *= self.cores_per_device
        if need.earlier:
            return max(amount, self.width(need.earlier))
        return amount

    def footprint(self, need: Need) -> int:
        """The cores that others can't have while a pod has this need."""
        cores = self.width(need)
        if self.mechanism.gives_single_cores:
            return cores
        return self.cores_in(self.whole_devices_for(cores))

    def cores_in(self, request: Request) -> int:
        return request.amount * (self.cores_per_device if request.of_devices else 1)

    def request_for(self, need: Need) -> Request:
        amount = need.cores or need.devices or 1
        if isinstance(amount, tuple):
            noun = "cores" if need.cores else "devices"
            raise InputError(
                f"a pod can't choose its {noun}, so {need} can't be had on Kubernetes; give a "
                f"count, as in {noun}={len(amount)}"
            )
        if self.mechanism.gives_single_cores:
            return self._request(amount, of_devices=not need.cores)
        return self.whole_devices_for(amount if need.cores else amount * self.cores_per_device)

    def whole_devices_for(self, cores: int) -> Request:
        devices = math.ceil(cores / self.cores_per_device)
        return self._request(self.mechanism.round_up(devices, self.family), of_devices=True)

    def _request(self, amount: int, of_devices: bool) -> Request:
        return Request(amount, of_devices, self.family, self.instance_types, self.lnc)


class Nodes:
    """What is known of the nodes that the template allows."""

    def __init__(
        self, known: list[Node] | None, pinned_type: str | None = None, joining: Iterable[str] = ()
    ) -> None:
        """`known` is None where anything may be there.

        `joining` has the types of new nodes that don't advertise their cores yet.
        """
        self.known = known
        # That of the nodes which can't be seen, or are yet to come. None until it is found out.
        self.mechanism = known[0].mechanism if known else None
        self._pinned_type = pinned_type
        # More nodes of these types may come. An autoscaler can start the template's.
        self._growing = {*joining, pinned_type} if pinned_type else set(joining)

    @classmethod
    def read(cls, connection: Connection, selector: dict[str, str]) -> Nodes:
        pinned_type = selector.get(INSTANCE_TYPE, "").removeprefix(_HYPERPOD) or None
        labels = ",".join(f"{name}={value}" for name, value in selector.items())
        try:
            listed = connection.call("GET", "/api/v1/nodes", labelSelector=labels)["items"]
        except ClusterError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            return cls(None, pinned_type)
        offers = {mechanism: mechanism.offers(connection, listed) for mechanism in MECHANISMS}
        found = [_node_of(node, offers) for node in listed]
        nodes = [node for node in found if node]
        if pinned_type and not nodes:
            return cls(None, pinned_type)  # an autoscaler may start one
        silent = [node for node, seen in zip(listed, found, strict=True) if not seen]
        if not nodes and None in offers.values() and any(map(_has_neuron_type, silent)):
            return cls(None)  # their devices may be offered in a way that can't be read
        return cls(nodes, pinned_type, map(_type_of, filter(_is_joining, silent)))

    def choose(self, needs: Sequence[Need], families: Sequence[str] = ()) -> Pool:
        """The first family that could meet every need, or `Unsuitable`."""
        wanted = Constraints(tuple(families))
        in_service = [node for node in self.known or () if not node.is_cordoned]
        # A cordon passes, so it is no reason to skip. Such nodes are the last resort.
        for nodes in (in_service, self.known or []):
            reasons = []
            for pool in self._pools(nodes, wanted, needs):
                reason = self._why_not(pool, _nodes_in(pool, nodes), needs)
                if reason is None:
                    return pool
                reasons.append(reason)
        if families and not reasons:
            raise OtherChip(self._describe())
        raise Unsuitable("; ".join(reasons) or self._describe())

    def _pools(self, nodes: list[Node], wanted: Constraints, needs: Sequence[Need]) -> list[Pool]:
        present = {node.instance_type for node in nodes} | self._growing
        of_the_unseen = self.mechanism or DEVICE_PLUGIN
        if self.known is None and not present:
            if not wanted.families:
                return [Pool(likely_types=tuple(_INSTANCE_TYPES), mechanism=of_the_unseen)]
            present = set(_INSTANCE_TYPES)
        present = set(filter(wanted.allows, present))
        allowed = present | set(filter(wanted.allows, _INSTANCE_TYPES))
        # Only older software runs on inf1.
        families = sorted(set(map(family_of, present)), key=lambda name: (name == "inf1", name))
        pools = []
        for family in families:
            types = {name for name in allowed if family_of(name) == family}
            alike = [node for node in nodes if node.instance_type in types]
            for mechanism in MECHANISMS:
                served = [node for node in alike if node.mechanism is mechanism]
                sizes = sorted({node.lnc for node in served}, key=lambda lnc: lnc != 2)
                pools += [_pool_of(family, types, served, lnc) for lnc in sizes]
            if not alike:
                pools.append(_unseen_pool(family, types, needs, of_the_unseen))
        lnc = next((need.lnc for need in needs if need.lnc), None)
        return [pool.at_core_size(lnc) for pool in pools]

    def _why_not(self, pool: Pool, nodes: list[Node], needs: Sequence[Need]) -> str | None:
        if pool.family in _FIXED_CORE_SIZE and any(need.lnc == 2 for need in needs):
            return f"{pool.family} has only logical core size 1"
        is_fixed = pool.lnc and not pool.mechanism.sets_core_size
        if is_fixed and any(need.lnc not in (None, pool.lnc) for need in needs):
            return f"the {pool.family} nodes' launch template has fixed the size at {pool.lnc}"
        if pool.cores is None or not needs:
            return None
        growing = {name for name in self._growing if family_of(name) == pool.family}
        if growing - {node.instance_type for node in nodes}:
            return None
        largest = max(nodes, key=lambda node: node.cores)
        most = largest.devices * pool.cores_per_device or largest.cores
        # A test's own lease may be divided among pods, and so among nodes.
        widest = max(pool.footprint(need) if need.server else 0 for need in needs)
        if widest > most:
            return f"the largest node, {_name(largest)}, has {count(most, 'core')}"
        if sum(map(pool.footprint, needs)) > pool.cores and not growing:
            return f"the {pool.family} nodes have {count(pool.cores, 'core')} in all"
        return None

    def _describe(self) -> str:
        if self.known:
            return f"the cluster has {', '.join(sorted(set(map(_name, self.known))))}"
        if self._pinned_type:
            return f"the pod template selects {self._pinned_type}"
        if self.known is None:
            return "no instance type of that family is known"
        return "no node of the cluster offers Neuron devices, by the device plugin or by DRA"


def _pool_of(family: str, types: set[str], alike: list[Node], lnc: int | None) -> Pool:
    """The pool of those among the nodes that have this core size."""
    nodes = [node for node in alike if node.lnc == lnc]
    per_device = _CORES_PER_DEVICE[family]
    if nodes[0].cores and nodes[0].devices:
        per_device = nodes[0].cores // nodes[0].devices
    return Pool(
        family,
        _selectable(family, types),
        per_device,
        cores=sum(node.cores for node in nodes),
        lnc=lnc,
        avoided=tuple(node.name for node in alike if node.lnc != lnc),
        mechanism=nodes[0].mechanism,
    )


def _unseen_pool(family: str, types: set[str], needs: Sequence[Need], mechanism: Mechanism) -> Pool:
    per_device = _CORES_PER_DEVICE[family]
    if family not in (*_FIXED_CORE_SIZE, UNKNOWN) and any(need.lnc == 1 for need in needs):
        per_device = _PHYSICAL_CORES
    return Pool(family, _selectable(family, types), per_device, mechanism=mechanism)


def _selectable(family: str, types: set[str]) -> tuple[str, ...]:
    """A node of no known family may have no label for its type."""
    return () if family == UNKNOWN else tuple(sorted(types))


def _nodes_in(pool: Pool, nodes: list[Node]) -> list[Node]:
    return [
        node
        for node in nodes
        if family_of(node.instance_type) == pool.family
        and node.instance_type in (pool.instance_types or [node.instance_type])
        and node.mechanism is pool.mechanism
        and node.name not in pool.avoided
    ]


def _name(node: Node) -> str:
    return node.instance_type or node.name


def _type_of(node: Object) -> str:
    label: str = node["metadata"].get("labels", {}).get(INSTANCE_TYPE, "")
    return label.removeprefix(_HYPERPOD)


def _has_neuron_type(node: Object) -> bool:
    return family_of(_type_of(node)) != UNKNOWN


def _is_joining(node: Object) -> bool:
    """Whether a node that offers nothing is a new Neuron node, and so may yet."""
    created = node["metadata"].get("creationTimestamp")
    if not created or not _has_neuron_type(node):
        return False
    age = datetime.now(timezone.utc) - datetime.strptime(created, "%Y-%m-%dT%H:%M:%S%z")
    return age < _TIME_TO_JOIN


def _node_of(node: Object, offers: Mapping[Mechanism, dict[str, Offer] | None]) -> Node | None:
    """None if it offers no devices. `offers` has each mechanism's, by the node's name."""
    name = node["metadata"]["name"]
    is_cordoned = bool(node.get("spec", {}).get("unschedulable"))
    its_own = {way: found[name] for way, found in offers.items() if found and name in found}
    # A device plugin that was removed still shows its capacity for some minutes.
    working = [way for way, offer in its_own.items() if offer.healthy]
    if len(working) > 1 and not is_cordoned:
        raise EngineError(
            f"node {name} runs both the {working[0].name} and the {working[1].name}, and each "
            "gives out devices that the other has given out",
            "Remove one of them from that node, or cordon it.",
        )
    if not its_own:
        return None
    mechanism = (working or list(its_own))[0]
    offer = its_own[mechanism]
    cores = offer.cores
    healthy = offer.healthy
    if cores is None:
        per_device = _CORES_PER_DEVICE[family_of(_type_of(node))]
        cores = offer.devices * per_device
        healthy *= per_device
    is_simulated = SIMULATED in node["metadata"].get("labels", {})
    return Node(
        name, _type_of(node), cores, offer.devices, healthy, is_simulated, is_cordoned, mechanism
    )
