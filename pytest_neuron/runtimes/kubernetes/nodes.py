"""The cluster's Neuron nodes, and which family of them a need goes to."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from http import HTTPStatus
from typing import ClassVar

from pytest_neuron.core.values import Constraints, Need
from pytest_neuron.errors import EngineError, OtherChip, Unsuitable
from pytest_neuron.runtimes.kubernetes.connection import ClusterError, Connection, Object
from pytest_neuron.runtimes.kubernetes.families import (
    CORES_PER_DEVICE,
    FIXED_CORE_SIZE,
    HYPERPOD,
    INSTANCE_TYPE,
    INSTANCE_TYPES,
    PHYSICAL_CORES,
    UNKNOWN,
    family_of,
)
from pytest_neuron.runtimes.kubernetes.mechanisms import (
    DEVICE_PLUGIN,
    DRA,
    MECHANISMS,
    Mechanism,
    Offer,
)
from pytest_neuron.runtimes.kubernetes.mechanisms.device_plugin import DEVICES
from pytest_neuron.runtimes.kubernetes.pool import Pool
from pytest_neuron.util.ranges import count

# On nodes whose devices are a stand-in's.
SIMULATED = "pytest-neuron/simulated"
# For a new node to get its device plugin or its DRA driver.
_TIME_TO_JOIN = timedelta(minutes=10)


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
        if family_of(self.instance_type) in (*FIXED_CORE_SIZE, UNKNOWN):
            return None
        if self.mechanism.sets_core_size or not (self.cores and self.devices):
            return None
        return PHYSICAL_CORES * self.devices // self.cores


class Nodes:
    """What is known of the nodes that the template allows."""

    # It keeps other pods off such nodes.
    taint = DEVICES
    # Those that a node which can't be seen may turn out to need.
    rights = DRA.rights
    # The variables of a container that asks for no device.
    without_devices: ClassVar[Mapping[str, str]] = {}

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
        pinned_type = selector.get(INSTANCE_TYPE, "").removeprefix(HYPERPOD) or None
        labels = ",".join(f"{name}={value}" for name, value in selector.items())
        try:
            listed = connection.call("GET", "/api/v1/nodes", labelSelector=labels)["items"]
        except ClusterError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            return cls(None, pinned_type)
        return cls.among(connection, listed, pinned_type)

    @classmethod
    def among(cls, connection: Connection, listed: list[Object], pinned_type: str | None) -> Nodes:
        """Pick those that offer devices."""
        offers = {mechanism: mechanism.offers(connection, listed) for mechanism in MECHANISMS}
        found = [_node_of(node, offers) for node in listed]
        nodes = [node for node in found if node]
        if pinned_type and not nodes:
            return cls(None, pinned_type)  # an autoscaler may start one
        silent = [node for node, seen in zip(listed, found, strict=True) if not seen]
        if not nodes and None in offers.values() and any(map(_has_neuron_type, silent)):
            return cls(None)  # their devices may be offered in a way that can't be read
        return cls(nodes, pinned_type, map(type_of, filter(_is_joining, silent)))

    def why_there_is_none(self) -> tuple[str, str]:
        """What the doctor says where no node can be used, and what to do."""
        fix = (
            "Add a Neuron node, and check the nodeSelector. A node needs AWS's DRA driver or its "
            "device plugin, but never both: each would give out the other's devices."
        )
        return "no node offers Neuron devices", fix

    def choose(self, needs: Sequence[Need], families: Sequence[str] = ()) -> Pool:
        """The first family that could meet every need, or `Unsuitable`."""
        wanted = Constraints(tuple(families))
        for nodes in self._by_preference():
            reasons = []
            for pool in self._pools(nodes, wanted, needs):
                reason = self._why_not(pool, _nodes_in(pool, nodes), needs)
                if reason is None:
                    return pool
                reasons.append(reason)
        if families and not reasons:
            raise OtherChip(self._describe())
        raise Unsuitable("; ".join(reasons) or self._describe())

    def _by_preference(self) -> tuple[list[Node], list[Node]]:
        """The nodes in service, and then all. A cordon passes, so it is no reason to skip."""
        known = self.known or []
        return [node for node in known if not node.is_cordoned], known

    def _pools(self, nodes: list[Node], wanted: Constraints, needs: Sequence[Need]) -> list[Pool]:
        present = {node.instance_type for node in nodes} | self._growing
        of_the_unseen = self.mechanism or DEVICE_PLUGIN
        if self.known is None and not present:
            if not wanted.families:
                return [Pool(likely_types=tuple(INSTANCE_TYPES), mechanism=of_the_unseen)]
            present = set(INSTANCE_TYPES)
        present = set(filter(wanted.allows, present))
        allowed = present | set(filter(wanted.allows, INSTANCE_TYPES))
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
        if pool.family in FIXED_CORE_SIZE and any(need.lnc == 2 for need in needs):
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
    per_device = CORES_PER_DEVICE[family]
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
    per_device = CORES_PER_DEVICE[family]
    if family not in (*FIXED_CORE_SIZE, UNKNOWN) and any(need.lnc == 1 for need in needs):
        per_device = PHYSICAL_CORES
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


def type_of(node: Object) -> str:
    label: str = node["metadata"].get("labels", {}).get(INSTANCE_TYPE, "")
    return label.removeprefix(HYPERPOD)


def is_cordoned(node: Object) -> bool:
    return bool(node.get("spec", {}).get("unschedulable"))


def _has_neuron_type(node: Object) -> bool:
    return family_of(type_of(node)) != UNKNOWN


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
    its_own = {way: found[name] for way, found in offers.items() if found and name in found}
    # A device plugin that was removed still shows its capacity for some minutes.
    working = [way for way, offer in its_own.items() if offer.healthy]
    if len(working) > 1 and not is_cordoned(node):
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
        per_device = CORES_PER_DEVICE[family_of(type_of(node))]
        cores = offer.devices * per_device
        healthy *= per_device
    is_simulated = SIMULATED in node["metadata"].get("labels", {})
    return Node(
        name,
        type_of(node),
        cores,
        offer.devices,
        healthy,
        is_simulated,
        is_cordoned(node),
        mechanism,
    )
