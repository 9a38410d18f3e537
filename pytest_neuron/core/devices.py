"""Leased cores, described for the workload that will use them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_neuron.core.accelerators import NEURON, NVIDIA, Accelerator
from pytest_neuron.core.variables import (
    CORE_COUNT_VARIABLE,
    CORES_VARIABLE,
    GPU_ORDER_VARIABLE,
    GPUS_VARIABLE,
    PINNING_VARIABLES,
)
from pytest_neuron.util.ranges import count, format_ids, name_ids

# Variables to set, and with None those to remove.
Environment = dict[str, str | None]


@dataclass(frozen=True)
class Node:
    """One device's file."""

    index: int
    # As this process sees it, as the host names it, and as a container should.
    path: Path
    on_the_host: str
    in_a_container: str
    # A GPU's only name that is the same for every process.
    uuid: str | None = None


@dataclass(frozen=True)
class Devices:
    """Consecutive cores, and the devices that they are on."""

    family: str
    driver_version: str | None
    lnc: int
    # The ids that `neuron-ls` shows, and the same cores as the workload numbers them.
    # A pod's `cores` are empty until it runs.
    cores: tuple[int, ...]
    cores_seen: tuple[int, ...]
    nodes: tuple[Node, ...]
    are_whole: bool
    # What the workload needs besides the ids.
    variables: Mapping[str, str]
    accelerator: Accelerator = field(default=NEURON, kw_only=True)

    @property
    def uuids(self) -> tuple[str, ...]:
        return tuple(node.uuid for node in self.nodes if node.uuid)

    def pinning(self, variable: str = CORES_VARIABLE, cores: int | None = None) -> Environment:
        """The variables that keep a workload on these cores, or on the first of them."""
        ids = self.cores_seen[:cores]
        env: Environment
        if self.accelerator == NVIDIA:
            # CUDA reads no ranges, and older vLLM no UUIDs. An empty value hides every GPU.
            env = {GPUS_VARIABLE: ",".join(map(str, ids)), GPU_ORDER_VARIABLE: "PCI_BUS_ID"}
        else:
            env = dict.fromkeys((*PINNING_VARIABLES, CORE_COUNT_VARIABLE))
            env[variable] = format_ids(ids)
        env.update(self.variables)
        return env

    def __str__(self) -> str:
        noun = self.accelerator.core
        if not self.cores and self.cores_seen:
            return count(len(self.cores_seen), noun)
        if not self.cores:
            return f"no {noun}s"
        return name_ids(noun, self.cores)


NO_DEVICES = Devices("unknown", None, 1, (), (), (), are_whole=False, variables={})


def no_devices(accelerator: Accelerator) -> Devices:
    """For a workload that must see none of this sort."""
    return replace(NO_DEVICES, accelerator=accelerator)
