"""What a run needs to know of the driver on its nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from pytest_neuron.core.readiness import Failure
from pytest_neuron.runtimes.kubernetes.connection import Output
from pytest_neuron.runtimes.kubernetes.grant import Grant
from pytest_neuron.runtimes.kubernetes.mechanisms import Request
from pytest_neuron.runtimes.kubernetes.nodes import Nodes

# Runs a command in one pod.
Run = Callable[[Sequence[str]], Output]


class Driver(Protocol):
    """One accelerator's driver."""

    # Reads the nodes that have it.
    nodes: type[Nodes]
    # If not, a pod has the same variables as a container has in Docker.
    is_pinned_by_the_cluster: bool

    def read_grant(self, text: str, node: str) -> Grant | None:
        """Read the output of `SHOW_GRANT`. None unless that tells exactly what the pod has."""

    def fault_in(self, grant: Grant, request: Request) -> Failure | None:
        """Why a pod can't go on with what it was given."""

    def marks(self, run: Run, grant: Grant) -> dict[int, bool]:
        """Whether each physical core of the pod's devices is in use, or `EngineError`."""

    def trusts_marks(self, grant: Grant) -> bool:
        """Whether the lack of a mark on this node shows that a core is free."""
