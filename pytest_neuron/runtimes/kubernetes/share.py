"""A pod's share of the cluster: what it asks for, and later what it got."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from pytest_neuron.core.devices import Devices, Node
from pytest_neuron.core.values import Need
from pytest_neuron.core.variables import LNC_VARIABLE
from pytest_neuron.runtimes.kubernetes.grant import Grant
from pytest_neuron.runtimes.kubernetes.nodes import DEVICES, Pool, request_for


@dataclass(frozen=True)
class Share(Devices):
    """A pod's cores. `cores` is empty until it has shown them. `cores_seen` only counts them."""

    pool: Pool = dataclasses.field(default_factory=Pool)
    resource: str = ""
    amount: int = 0
    must_be_real: bool = False
    # The test or the fixture that it is for.
    taker: str = ""

    @classmethod
    def of(cls, need: Need, pool: Pool, taker: str, must_be_real: bool = False) -> Share:
        pool.check_core_size(need)
        resource, amount = request_for(need)
        return cls(
            family=pool.family,
            driver_version=None,
            lnc=need.lnc or pool.lnc or 1,
            cores=(),
            cores_seen=tuple(range(pool.width(need))),
            nodes=(),
            are_whole=resource == DEVICES,
            variables={LNC_VARIABLE: str(need.lnc)} if need.lnc else {},
            pool=pool,
            resource=resource,
            amount=amount,
            must_be_real=must_be_real,
            taker=taker,
        )

    def given(self, grant: Grant | None) -> Share:
        if grant is None:
            return self
        nodes = []
        for device in grant.devices:
            on_the_node = f"/dev/neuron{device.minor}"
            in_the_pod = f"/dev/neuron{device.index}"
            nodes.append(Node(device.minor, Path(on_the_node), on_the_node, in_the_pod))
        return dataclasses.replace(
            self,
            cores=grant.cores,
            nodes=tuple(nodes),
            lnc=grant.lnc,
            driver_version=grant.driver_version,
        )
