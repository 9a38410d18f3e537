"""What every way of handing devices to pods has to answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from pytest_neuron.runtimes.kubernetes.connection import Connection, Object
from pytest_neuron.runtimes.kubernetes.grant import Grant

# The numbers of devices that AWS connects on a Trainium node. No node has more than the last.
GROUP_SIZES = (1, 4, 8, 16)


@dataclass(frozen=True)
class Offer:
    """What one node has for pods."""

    devices: int
    # None where only devices are counted.
    cores: int | None
    # Of the cores, or else of the devices.
    healthy: int


@dataclass(frozen=True)
class Request:
    """What one pod asks for: so many whole devices, or so many single cores."""

    amount: int
    of_devices: bool
    family: str = ""
    # Empty for any.
    instance_types: tuple[str, ...] = ()
    # None to leave it as it is.
    lnc: int | None = None
    # The very devices, for a probe. Empty for any.
    device_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class Wording:
    """A request, as the parts of a pod and the objects that go with it."""

    limits: Mapping[str, str] = field(default_factory=dict)
    # Entries for the pod's `resourceClaims`, all of which its container uses.
    claims: Sequence[Object] = ()
    # To be made before the pod, by their resource.
    objects: Mapping[str, Object] = field(default_factory=dict)


class Mechanism(Protocol):
    """One way in which nodes offer devices, and pods ask for them."""

    name: str
    # Whether a pod can have a part of a device.
    gives_single_cores: bool
    # Whether each pod chooses its logical core size. If not, its node's is fixed.
    sets_core_size: bool
    # What it needs beyond the rights of every run: each resource's group, and its verbs.
    rights: Mapping[str, tuple[str, tuple[str, ...]]]
    # The scheduler has no codes for its reasons. These say that other pods have the devices.
    no_room: tuple[str, ...]
    # The seconds for which the devices of a pod that has gone may still count as taken.
    lag: float

    def offers(self, connection: Connection, nodes: Sequence[Object]) -> dict[str, Offer] | None:
        """Read what the nodes offer in this way, by their names. None without the right to."""

    def round_up(self, devices: int, family: str) -> int:
        """The fewest devices, and at least so many, that a pod can have connected."""

    def word(self, request: Request, pod: str) -> Wording:
        """Put the request of the pod of this name as the cluster takes it."""

    def probes(self, request: Request, grant: Grant) -> list[Request]:
        """What probes ask for, in turn, to see the devices that a request was granted."""


def next_group_size(devices: int) -> int:
    return next((size for size in GROUP_SIZES if size >= devices), devices)
