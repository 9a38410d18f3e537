"""Runs servers as pods."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

from pytest_neuron.core.devices import Devices
from pytest_neuron.core.launch import Image
from pytest_neuron.core.log import Log
from pytest_neuron.core.runtime import Endpoint, Exit, Pending, Runtime, Target, Workload
from pytest_neuron.errors import InputError
from pytest_neuron.runtimes.kubernetes import troubles
from pytest_neuron.runtimes.kubernetes.cluster import Cluster
from pytest_neuron.runtimes.kubernetes.commons import PodCommons
from pytest_neuron.runtimes.kubernetes.connection import ClusterError
from pytest_neuron.runtimes.kubernetes.folders import SharedFolder
from pytest_neuron.runtimes.kubernetes.images import Contents, look_into
from pytest_neuron.runtimes.kubernetes.launch import PodLaunch, share_of
from pytest_neuron.runtimes.kubernetes.pool import Pool
from pytest_neuron.runtimes.kubernetes.workload import Pod
from pytest_neuron.util.tags import is_under


class KubernetesRuntime(Runtime[PodLaunch]):
    """Starts each server as one bare pod."""

    queues_for_cores = True

    def __init__(self, cluster: Cluster, progress: Callable[[str], None]) -> None:
        self._cluster = cluster
        self._progress = progress
        self._contents: dict[str, Contents] = {}
        # All that it has started, by tag.
        self.pods: dict[str, Pod] = {}
        # The group of each member, by its tag.
        self._groups: dict[str, PodCommons] = {}
        self._jobs_models: dict[Path, SharedFolder] = {}

    @property
    def address(self) -> str:
        return f"kubernetes:{self._cluster.connection}"

    def unknown_inputs(self) -> list[str]:
        return [f"the pod template's {one}" for one in self._cluster.template.outside_sources()]

    def image(self, name: str | None, timeout: float, progress: Callable[[str], None]) -> Image:
        """Name the image. Only the pod's node can pull it."""
        if not name:
            raise InputError("this spec has no default image, and a pod needs one: give it image=")
        self._cluster.anchor.spec_image = name
        # Nothing shows whether it has an entrypoint. Those of the vendors whose kinds ask do.
        return Image(name, name, has_entrypoint=True)

    def prepare(self, tag: str, image: Image | None, devices: Devices) -> PodLaunch:
        assert image
        share = share_of(devices)
        look = functools.partial(self._contents_of, image.name, share.pool)
        return PodLaunch(tag, image, share, self._cluster, look, self._jobs_models)

    def _contents_of(self, image: str, pool: Pool) -> Contents:
        if image not in self._contents:
            timeout = self._cluster.settings.load_timeout
            self._contents[image] = look_into(self._cluster, image, pool, timeout, self._progress)
        return self._contents[image]

    def commons(self, tag: str) -> PodCommons:
        return PodCommons(self._cluster, self._groups)

    def place(self, launch: PodLaunch) -> Pending | None:
        return self._groups[launch.tag].place(launch)

    def start(self, launch: PodLaunch, log: Log, on_end: Callable[[Exit], None]) -> Workload:
        group = self._groups.get(launch.tag)
        start = group.start if group else self._start_alone
        self.pods[launch.tag] = start(launch, log, on_end)
        return self.pods[launch.tag]

    def _start_alone(self, launch: PodLaunch, log: Log, on_end: Callable[[Exit], None]) -> Pod:
        launch.refuse_named_volumes()
        manifest = launch.build(log.redact)
        launch.manifest = manifest
        launch.facts["pod"] = manifest.name
        try:
            manifest.submit(self._cluster)
        except ClusterError as error:
            if error.is_in_doubt:
                self._cluster.doubts[launch.tag] = "whether it had made the pod"
            raise troubles.failure_after(error, "could not be started") from None
        return Pod(self._cluster, manifest.name, launch, log, on_end)

    def route(self, launch: PodLaunch, target: Target) -> Endpoint:
        """A pod is reached at its own address, since our forward is on this machine."""
        if target.tag:
            return Endpoint(self.pods[target.tag].state.status["podIP"], target.port)
        if target.endpoint.is_loopback:
            raise InputError(
                f"a pod can't reach {target.endpoint.url}, which is on this machine; "
                "attach to the server by an address that the cluster reaches too"
            )
        return target.endpoint

    def sweep(self, tag: str, grace: float) -> str | None:
        """Stop this process's pods under a tag. The cluster removes what a dead one left."""
        pods = [pod for own, pod in self.pods.items() if is_under(own, tag)]
        patience = self._cluster.settings.release_timeout
        for pod in pods:
            if not pod.state.is_gone:
                pod.begin_stop(grace, patience)
        leftovers = [pod.stop(grace, patience) for pod in pods]
        for member, group in list(self._groups.items()):
            if is_under(member, tag):
                leftovers.append(group.withdraw(member))
        return "; ".join(filter(None, leftovers)) or None

    def close(self) -> None:
        for pod in self.pods.values():
            pod.close_ports()
