"""A pod's share of the cluster: what it asks for, and later what it got."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from pytest_neuron.core.devices import Devices, Node
from pytest_neuron.core.values import Need
from pytest_neuron.core.variables import LNC_VARIABLE
from pytest_neuron.runtimes.kubernetes.families import UNKNOWN
from pytest_neuron.runtimes.kubernetes.grant import Grant
from pytest_neuron.runtimes.kubernetes.mechanisms import Request
from pytest_neuron.runtimes.kubernetes.pool import Pool


@dataclass(frozen=True)
class Share(Devices):
    """A pod's cores. `cores` is empty until it has shown them. `cores_seen` only counts them."""

    pool: Pool = dataclasses.field(default_factory=Pool)
    # None for a pod with no cores.
    request: Request | None = None
    # Whether its devices may have more cores than it is to use.
    has_spare_cores: bool = False
    must_be_real: bool = False
    # The test or the fixture that it is for.
    taker: str = ""

    @classmethod
    def of(cls, need: Need, pool: Pool, taker: str, must_be_real: bool = False) -> Share:
        pool = pool.at_core_size(need.lnc)
        pool.check_core_size(need)
        request = pool.request_for(need)
        width = pool.width(need)
        # A device of no known family may have more cores than was assumed.
        is_guessed = request.of_devices and bool(need.cores) and pool.family == UNKNOWN
        return cls(
            family=pool.family,
            driver_version=None,
            lnc=need.lnc or pool.lnc or 1,
            cores=(),
            cores_seen=tuple(range(width)),
            nodes=(),
            are_whole=not need.cores,
            variables={LNC_VARIABLE: str(need.lnc)} if need.lnc else {},
            pool=pool,
            request=request,
            has_spare_cores=is_guessed or pool.cores_in(request) > width,
            must_be_real=must_be_real,
            taker=taker,
            accelerator=pool.accelerator,
        )

    def on_whole_devices(self) -> Share:
        """The same cores, on devices that no other pod has."""
        if self.request is None or self.request.of_devices:
            return self
        width = len(self.cores_seen)
        request = self.pool.whole_devices_for(width)
        has_spare_cores = self.pool.cores_in(request) > width
        return dataclasses.replace(self, request=request, has_spare_cores=has_spare_cores)

    def given(self, grant: Grant | None) -> Share:
        if grant is None:
            return self
        nodes = []
        for device in grant.devices:
            on_the_node = f"/dev/{self.accelerator.name}{device.minor}"
            in_the_pod = f"/dev/{self.accelerator.name}{device.index}"
            nodes.append(Node(device.minor, Path(on_the_node), on_the_node, in_the_pod))
        return dataclasses.replace(
            self,
            cores=grant.cores,
            nodes=tuple(nodes),
            lnc=grant.lnc,
            driver_version=grant.driver_version,
        )
