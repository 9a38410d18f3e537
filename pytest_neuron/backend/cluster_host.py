"""A Kubernetes cluster, in the place of the host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pytest_neuron.backend.allocator import Fit, HostInfo
from pytest_neuron.core.accelerators import NVIDIA
from pytest_neuron.core.allocator import Allocation
from pytest_neuron.core.events import Reporter
from pytest_neuron.core.no_cores import NoAllocation
from pytest_neuron.core.runtime import Runtime
from pytest_neuron.core.values import Constraints, Need
from pytest_neuron.errors import InputError, Unsuitable, hide_expected
from pytest_neuron.hardware.neuron import mark_probe
from pytest_neuron.hardware.neuron.driver import has_known_marks
from pytest_neuron.kinds.images import choose_image
from pytest_neuron.kinds.spec import Spec
from pytest_neuron.runtimes.kubernetes.allocator import ClusterLeases
from pytest_neuron.runtimes.kubernetes.cluster import Cluster
from pytest_neuron.runtimes.kubernetes.drivers.neuron import NeuronDriver
from pytest_neuron.runtimes.kubernetes.drivers.nvidia import NvidiaDriver
from pytest_neuron.runtimes.kubernetes.families import UNKNOWN
from pytest_neuron.runtimes.kubernetes.folders import shared_volume
from pytest_neuron.settings import Settings

__tracebackhide__ = hide_expected


def open_cluster(settings: Settings, run: str) -> Cluster:
    if settings.accelerator == NVIDIA:
        return Cluster(settings, run, NvidiaDriver())
    return Cluster(settings, run, NeuronDriver(Path(mark_probe.__file__), has_known_marks))


class ClusterAllocator:
    """An `Allocator` whose servers are pods. None of this machine's cores is used."""

    runtime_name = "kubernetes"

    def __init__(
        self,
        settings: Settings,
        run_id: Callable[[], str],
        reporter: Reporter,
        announce: Callable[[HostInfo], None],
    ) -> None:
        self._settings = settings
        self._run_id = run_id
        self._reporter = reporter
        self._announce = announce
        # Where the nodes can't be read, only a pod shows it.
        self._ran_on_a_stand_in = False
        self.is_open = False

    @functools.cached_property
    def leases(self) -> ClusterLeases:
        cluster = open_cluster(self._settings, self._run_id())
        self.is_open = True
        self._announce(self._describe(cluster))
        return ClusterLeases(cluster, self._reporter, self._note_simulation)

    def _note_simulation(self) -> None:
        if not self.host().simulated:
            self._ran_on_a_stand_in = True
            self._announce(self.host())

    @property
    def runtime(self) -> Runtime[Any]:
        return self.leases.runtime

    def host(self) -> HostInfo:
        return self._describe(self.leases.cluster)

    def _describe(self, cluster: Cluster) -> HostInfo:
        nodes = cluster.nodes.known or []
        types = sorted({node.instance_type for node in nodes} - {""})
        return HostInfo(
            key="",
            name=str(cluster.connection),
            instance_type=f"Kubernetes ({', '.join(types)})" if types else "Kubernetes",
            simulated=self._ran_on_a_stand_in or any(node.is_simulated for node in nodes),
            width=sum(node.cores for node in nodes),
        )

    def check(self, needs: Sequence[Need], constraints: Constraints, for_pytest: bool) -> Fit:
        if for_pytest:
            raise Unsuitable("it uses cores on pytest's own machine, and a cluster's are in pods")
        nodes = self.leases.cluster.nodes
        pool = nodes.choose(needs, constraints.families)
        return Fit(
            width=sum(map(pool.width, needs)),
            lnc=next((need.lnc for need in needs if need.lnc), None),
            instance_types=pool.instance_types or ("any node",),
            may_be_simulated=nodes.known is None and not constraints.real,
        )

    def check_spec(self, spec: Spec, family: str | None) -> None:
        if family == UNKNOWN:
            for part in spec._parts():
                self._check_default_image(part)
        if spec._job():
            shared_volume(self.leases.cluster.template, f"the model of {spec}")

    def _check_default_image(self, spec: Spec) -> None:
        """Refuse to guess an image that only some chips can run."""
        swaps = self._settings.image
        images = {choose_image(spec, family, swaps).name for family in ("inf2", "trn2")}
        if len(images) > 1 and spec._needs():
            raise InputError(
                f"the default image of {spec} depends on the chip, and the nodes' chip is not "
                'known. Mark the test with its family, as in @pytest.mark.neuron(family="trn2"), '
                "give the spec image=, or grant ci/kubernetes-nodes-role.yaml"
            )

    def allocate(
        self,
        needs: Sequence[Need],
        constraints: Constraints,
        label: str,
        wait: bool,
        on_queued: Callable[[], None],
    ) -> Sequence[Allocation]:
        return self.leases.allocate(needs, constraints, label, wait, on_queued)

    def without_cores(self) -> Allocation:
        return NoAllocation(accelerator=self._settings.accelerator)

    def declare_runtime(self, address: str) -> None:
        """There is no watchdog: the cluster removes what a dead run left."""

    def is_live(self, tag: str) -> bool:
        """A pod writes nothing on this machine."""
        return False

    def stop_leasing(self, is_finished: bool) -> None:
        """What is left goes when the cluster is closed."""

    def close(self, ends_the_run: bool) -> None:
        if not self.is_open:
            return
        try:
            if ends_the_run:
                self.leases.room.remove()
        finally:
            self.leases.close()
