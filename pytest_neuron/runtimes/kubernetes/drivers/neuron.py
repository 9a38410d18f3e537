"""Neuron's driver marks each core that a process has taken."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from pathlib import Path

from pytest_neuron.core.readiness import Failure
from pytest_neuron.core.variables import LNC_VARIABLE
from pytest_neuron.errors import EngineError
from pytest_neuron.runtimes.kubernetes import scripts
from pytest_neuron.runtimes.kubernetes.drivers.base import Driver, Run
from pytest_neuron.runtimes.kubernetes.families import PHYSICAL_CORES
from pytest_neuron.runtimes.kubernetes.grant import Grant, read_grant
from pytest_neuron.runtimes.kubernetes.mechanisms import Request
from pytest_neuron.runtimes.kubernetes.nodes import Nodes


class NeuronDriver(Driver):
    """Asked by the image's own Python."""

    nodes = Nodes
    is_pinned_by_the_cluster = True

    def __init__(self, mark_probe: Path, has_known_marks: Callable[[str | None], bool]) -> None:
        """`mark_probe` is the script that asks the driver for its marks.

        `has_known_marks` says whether those of a driver's version count before any has been seen.
        """
        self._mark_probe = mark_probe
        self._has_known_marks = has_known_marks
        self._nodes_seen_marked: set[str] = set()

    def read_grant(self, text: str, node: str) -> Grant | None:
        return read_grant(text, node)

    def fault_in(self, grant: Grant, request: Request) -> Failure | None:
        """Its runtime refuses cores that are missing or taken, but not ids of another size."""
        has_sizes = grant.devices[0].physical_cores == PHYSICAL_CORES
        if not has_sizes or request.lnc in (None, grant.lnc):
            return None
        return Failure(
            f"has logical core size {grant.lnc}, and the cluster gave it cores of size "
            f"{request.lnc}",
            evidence=f"at that size it would run on {grant}",
            remedy=f"Take {LNC_VARIABLE} out of the image and --neuron-kube-template. Choose the "
            "size with lnc=.",
        )

    def marks(self, run: Run, grant: Grant) -> dict[int, bool]:
        program = Path(__file__).with_name("marks_in_pod.py").read_text()
        command = ["sh", "-c", scripts.PYTHON, program, self._mark_probe.read_text()]
        command += [f"{device.index}:{device.physical_cores}" for device in grant.devices]
        output = run(command)
        said = output.data.decode(errors="replace").strip().rpartition("\n")[2]
        if not output.problem:
            with contextlib.suppress(ValueError, TypeError):
                marks = _by_slot(grant, json.loads(said))
                if any(marks.values()):
                    self._nodes_seen_marked.add(grant.node)
                return marks
        raise EngineError(said or output.problem or "it printed nothing")

    def trusts_marks(self, grant: Grant) -> bool:
        return grant.node in self._nodes_seen_marked or self._has_known_marks(grant.driver_version)


def _by_slot(grant: Grant, marks: list[list[bool]]) -> dict[int, bool]:
    found: dict[int, bool] = {}
    for device, of_device in zip(grant.devices, marks, strict=True):
        found |= dict(enumerate(of_device, device.minor * device.physical_cores))
    return found
