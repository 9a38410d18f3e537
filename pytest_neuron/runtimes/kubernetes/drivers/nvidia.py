"""A GPU has no mark, so memory in use stands for one.

The list of processes would prove nothing, since it leaves out those of other pods.
"""

from __future__ import annotations

import re
from xml.etree import ElementTree

from pytest_neuron.core.accelerators import IDLE_GPU_BYTES, NVIDIA
from pytest_neuron.core.readiness import Failure
from pytest_neuron.errors import EngineError
from pytest_neuron.runtimes.kubernetes.drivers.base import Driver, Run
from pytest_neuron.runtimes.kubernetes.gpu_nodes import GpuNodes
from pytest_neuron.runtimes.kubernetes.grant import Device, Grant, Words, facts_in
from pytest_neuron.runtimes.kubernetes.mechanisms import Request
from pytest_neuron.util.ranges import count


class GpuGrant(Grant):
    """A GPU's id is the number of its node in /dev, which is the same in every pod."""

    accelerator = NVIDIA
    words = Words("given out memory on", "idle", "holding memory", "it has no other GPU")


class NvidiaDriver(Driver):
    """Asked by `nvidia-smi`, which NVIDIA's runtime puts into a pod that has GPUs."""

    nodes = GpuNodes
    is_pinned_by_the_cluster = False

    def read_grant(self, text: str, node: str) -> Grant | None:
        lines = facts_in(text)
        facts = dict(lines)
        if "end" not in facts:
            return None
        minors = sorted(int(value) for name, value in lines if name == "gpu" and value.isdecimal())
        devices = tuple(Device(minor, minor, physical_cores=1) for minor in minors)
        return GpuGrant(node, devices, 1, tuple(minors), bool(facts.get("simulated")), None)

    def fault_in(self, grant: Grant, request: Request) -> Failure | None:
        """Nothing else would stop a server that runs on a CPU, or on a neighbour's GPU."""
        if len(grant.cores) == request.amount:
            return None
        return Failure(
            f"asked for {count(request.amount, 'GPU')} and was given {len(grant.cores)}",
            evidence=f"its /dev has {grant}",
            remedy="If NVIDIA's runtime is not the nodes' default, name its runtimeClassName in "
            "--neuron-kube-template. Set no NVIDIA_VISIBLE_DEVICES there, and use no shared GPUs.",
        )

    def marks(self, run: Run, grant: Grant) -> dict[int, bool]:
        output = run(["nvidia-smi", "-q", "-x"])
        said = output.data.decode(errors="replace").strip()[:200]
        if output.problem:
            raise EngineError(f"nvidia-smi failed: {said or output.problem}")
        try:
            gpus = ElementTree.fromstring(output.data).findall("gpu")
        except ElementTree.ParseError:
            raise EngineError(f"nvidia-smi printed {said!r}") from None
        by_minor = {gpu.findtext("minor_number"): gpu for gpu in gpus}
        marks = {}
        for minor in grant.cores:
            if str(minor) not in by_minor:
                raise EngineError(f"nvidia-smi does not list /dev/nvidia{minor}")
            marks[minor] = _used_bytes(by_minor[str(minor)]) > IDLE_GPU_BYTES
        return marks

    def trusts_marks(self, grant: Grant) -> bool:
        return True


def _used_bytes(gpu: ElementTree.Element) -> int:
    if gpu.findtext("mig_mode/current_mig") == "Enabled":
        raise EngineError("MIG is on, so the pod has only a slice of a GPU")
    if gpu.find("fb_memory_usage/reserved") is None:
        raise EngineError("this driver counts its own memory as used")
    stated = gpu.findtext("fb_memory_usage/used", "")
    used = re.fullmatch(r"([0-9]+) MiB", stated)
    if not used:
        raise EngineError(f"nvidia-smi gives the used memory as {stated[:40]!r}")
    return int(used[1]) << 20
