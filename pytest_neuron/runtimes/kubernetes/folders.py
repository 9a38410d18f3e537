"""Folders that pods share, on a volume of the template."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator

from pytest_neuron.core.readiness import Failure, Reason
from pytest_neuron.errors import EngineError, InputError
from pytest_neuron.runtimes.kubernetes import troubles
from pytest_neuron.runtimes.kubernetes.cluster import Cluster
from pytest_neuron.runtimes.kubernetes.connection import ClusterError, Object
from pytest_neuron.runtimes.kubernetes.images import await_start
from pytest_neuron.runtimes.kubernetes.manifest import PodManifest
from pytest_neuron.runtimes.kubernetes.pool import Pool
from pytest_neuron.runtimes.kubernetes.template import Template
from pytest_neuron.runtimes.kubernetes.watch import PodState

VOLUME = "shared"
# With any other source, two pods may each see a folder of their own.
_SOURCES = {"persistentVolumeClaim", "nfs"}
# The plugin writes nowhere else on the volume.
_TOP = "pytest-neuron"
_MOUNTED_AT = "/tmp/pytest-neuron-folders"
_TIME_TO_REMOVE = 120
_NO_FOLDER = f"got no folder on the volume {VOLUME}"
# After a killed run, the other pods may write until their own grace has passed.
_REMOVE_AT_THE_END = """
remove() {
  tries=0
  until problem=$(rm -rf "$1" 2>&1); do
    tries=$((tries + 1))
    [ "$tries" -lt 35 ] || { echo "$problem" > /dev/termination-log; exit 1; }
    sleep 1
  done
  exit 0
}
trap 'remove "$1"' TERM
while :; do sleep 3600 & wait $!; done
"""
# The users of the pods' images may differ.
_MAKE = 'umask 0; mkdir -p "$@" 2>&1 || :'


def shared_volume(template: Template, needed_for: str) -> Object:
    """The template's volume for what passes between pods. Raises `InputError` without one."""
    volumes = template.pod()["spec"].get("volumes", ())
    volume: Object | None = next((one for one in volumes if one["name"] == VOLUME), None)
    if volume and volume.keys() & _SOURCES:
        return volume
    lack = f"the pod template has no volume called {VOLUME}"
    if volume:
        lack = f"the template's volume {VOLUME} is no claim and no NFS export"
    raise InputError(
        f"{needed_for} must be on a volume that pods share, and {lack}. Put this under `volumes` "
        f"in --neuron-kube-template, with a claim that is ReadWriteMany: "
        f"{{name: {VOLUME}, persistentVolumeClaim: {{claimName: YOUR-CLAIM}}}}"
    )


@contextlib.contextmanager
def _naming_refusals() -> Iterator[None]:
    try:
        yield
    except ClusterError as error:
        raise troubles.failure_after(error, _NO_FOLDER) from None


class SharedFolder:
    """A folder that starts empty, with a subfolder for each use.

    A small pod looks after it, and removes it when that pod is deleted. So it goes after a killed
    run too.
    """

    def __init__(self, cluster: Cluster, needed_for: str) -> None:
        self._cluster = cluster
        self._volume = shared_volume(cluster.template, needed_for)
        self._name = f"{cluster.run}-{os.urandom(4).hex()}"
        self._path = f"{_MOUNTED_AT}/{self._name}"
        self._pod: str | None = None
        self._is_made = False
        self.subfolders: set[str] = set()

    def mount(self, manifest: PodManifest, subfolder: str, target: str, read_only: bool) -> None:
        path = f"{_TOP}/{self._name}/{subfolder}"
        manifest.mount(VOLUME, target, subPath=path, readOnly=read_only)

    def begin(self, image: str, pool: Pool) -> None:
        """Create its pod, on a node where the pull will be of use."""
        manifest = PodManifest(self._cluster, "folder", image, pool)
        manifest.run(["sh", "-c", _REMOVE_AT_THE_END, "sh", self._path])
        manifest.spec["terminationGracePeriodSeconds"] = _TIME_TO_REMOVE
        manifest.drop_volumes()
        manifest.spec["volumes"] = [self._volume]
        manifest.mount(VOLUME, _MOUNTED_AT, subPath=_TOP)
        with _naming_refusals():
            manifest.submit(self._cluster)
        self._pod = manifest.name

    @property
    def state(self) -> PodState:
        """That of its pod, once it has begun."""
        assert self._pod
        return self._cluster.watch.state(self._pod)

    def make(self, timeout: float, on_wait: Callable[[str], None]) -> None:
        """Wait for its pod, and make the subfolders. May raise `Failure`."""
        assert self._pod
        await_start(self._cluster, self._pod, timeout, on_wait)
        self._is_made = True
        paths = [f"{self._path}/{subfolder}" for subfolder in sorted(self.subfolders)]
        with _naming_refusals():
            output = self._cluster.run_in(self._pod, ["sh", "-c", _MAKE, "sh", *paths])
        problem = output.data.decode(errors="replace").strip() or output.problem
        if problem:
            raise Failure(
                _NO_FOLDER,
                Reason.NOT_STARTED,
                evidence=problem,
                remedy="Its image needs sh, mkdir and rm. If its user may not write to the "
                "volume, give the template a securityContext with an fsGroup.",
            )

    def remove(self) -> None:
        """Raises `EngineError` if something is left. Can be repeated."""
        pod = self._pod
        if pod is None:
            return
        self._pod = None
        watch = self._cluster.watch
        self._cluster.delete(pod, _TIME_TO_REMOVE)
        problem = f"pod {pod} is still removing it"
        if watch.wait(pod, lambda state: state.is_gone, _TIME_TO_REMOVE):
            state = watch.state(pod)
            ended = state.container("terminated") or {}
            if ended.get("exitCode") == 0 or not self._is_made:
                return
            problem = troubles.words_of(ended) or f"pod {pod} has gone"
        raise EngineError(f"{_TOP}/{self._name} may be left on the volume {VOLUME} ({problem})")
