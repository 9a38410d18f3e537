"""The nodes that a pod may run on, and what a need comes to there."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from pytest_neuron.core.accelerators import Accelerator, accelerator_of
from pytest_neuron.core.values import Need
from pytest_neuron.errors import InputError
from pytest_neuron.runtimes.kubernetes.families import (
    FIXED_CORE_SIZE,
    PHYSICAL_CORES,
    UNKNOWN,
    USUAL_CORE_SIZE,
)
from pytest_neuron.runtimes.kubernetes.mechanisms import (
    DEVICE_PLUGIN,
    Mechanism,
    Request,
)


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
    # What its nodes' labels must meet: a label, an operator and values.
    rules: tuple[tuple[str, str, tuple[str, ...]], ...] = ()
    # Where no type is required, those that have Neuron devices.
    likely_types: tuple[str, ...] = ()
    mechanism: Mechanism = DEVICE_PLUGIN

    @property
    def accelerator(self) -> Accelerator:
        return accelerator_of(self.family)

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
        if not self.mechanism.sets_core_size or self.family in FIXED_CORE_SIZE:
            return self
        if self.family == UNKNOWN:
            return dataclasses.replace(self, lnc=lnc)
        lnc = lnc or USUAL_CORE_SIZE
        per_device = PHYSICAL_CORES // lnc
        cores = self.cores and self.cores * per_device // self.cores_per_device
        return dataclasses.replace(self, cores_per_device=per_device, cores=cores, lnc=lnc)

    def check_core_size(self, need: Need) -> None:
        """Refuse a size at which the device plugin's ids could name a neighbour's cores."""
        if not need.lnc or need.lnc == self.lnc or self.family in FIXED_CORE_SIZE:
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
