"""What is in an image. The API doesn't say, so a pod with no cores looks, once it is asked."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pytest_neuron.core.readiness import Failure
from pytest_neuron.errors import EngineError
from pytest_neuron.runtimes import packages
from pytest_neuron.runtimes.kubernetes import scripts, troubles
from pytest_neuron.runtimes.kubernetes.cluster import Cluster
from pytest_neuron.runtimes.kubernetes.connection import ClusterError
from pytest_neuron.runtimes.kubernetes.manifest import PodManifest
from pytest_neuron.runtimes.kubernetes.pending import Wait
from pytest_neuron.runtimes.kubernetes.pool import Pool

# What the pod adds, which is not the image's.
_THE_PODS_OWN = ("HOSTNAME", "KUBERNETES_", "PWD")
_SHOW_SETTINGS = """
import os
print(json.dumps({"workdir": os.getcwd(), "env": dict(os.environ)}))
"""


@dataclass(frozen=True)
class Contents:
    """What a pod found in its image."""

    id: str
    workdir: str = "/"
    env: Mapping[str, str] = field(default_factory=dict)
    packages: dict[str, str] = field(default_factory=dict)
    # Why the packages could not be listed.
    problem: str | None = None


def look_into(
    cluster: Cluster, image: str, pool: Pool, timeout: float, progress: Callable[[str], None]
) -> Contents:
    """Run a pod that reads the image. May raise `Failure`.

    It runs on a node of the pool, where the pull will be of use.
    """
    manifest = PodManifest(cluster, "inspect", image, pool)
    manifest.run(["sleep", "3600"])
    try:
        manifest.submit(cluster)
        try:
            await_start(cluster, manifest.name, timeout, lambda text: progress(f"{image}: {text}"))
            contents = _read(cluster, manifest.name, image)
            if contents.problem:
                _check_its_end(cluster, manifest.name)
            return contents
        finally:
            cluster.discard(manifest.name)
    except ClusterError as error:
        raise troubles.failure_after(error, "could not have its image read") from None


def await_start(
    cluster: Cluster, pod: str, timeout: float, progress: Callable[[str], None]
) -> None:
    """Wait for one of the plugin's own pods to run. May raise `Failure`."""
    wait = Wait(cluster.connection, cluster.settings.lease_timeout, timeout)
    while not cluster.watch.wait(pod, lambda state: state.is_running or state.has_ended, 0.5):
        progress(str(wait.judge(cluster.watch.state(pod))))
    _check_its_end(cluster, pod)


def _check_its_end(cluster: Cluster, pod: str) -> None:
    """Raise if the cluster has ended the pod, which then tells nothing of the image."""
    state = cluster.watch.state(pod)
    if state.has_ended or state.is_being_deleted:
        failure: Failure | None = cluster.exit_of(state).failure
        if failure:
            raise failure


def _read(cluster: Cluster, pod: str, image: str) -> Contents:
    statuses = cluster.watch.state(pod).status.get("containerStatuses") or [{}]
    image_id = statuses[0].get("imageID") or image
    source = Path(packages.__file__).read_text() + _SHOW_SETTINGS
    output = cluster.run_in(pod, ["sh", "-c", scripts.PYTHON, source])
    lines = output.data.decode(errors="replace").splitlines()
    if output.problem or len(lines) < 2:
        said = lines[-1][:200] if lines else output.problem
        return Contents(image_id, problem=f"no Python in {image} could list its packages: {said}")
    try:
        listed = json.loads(lines[-2].removeprefix(packages.MARKER))
        settings = json.loads(lines[-1])
    except ValueError:
        raise EngineError(f"the Python in {image} printed more than its packages") from None
    env = {
        name: value for name, value in settings["env"].items() if not name.startswith(_THE_PODS_OWN)
    }
    return Contents(image_id, settings["workdir"], env, listed)
