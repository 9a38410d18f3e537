"""Finds out from the scheduler how pods ask for devices, where no node can be looked at.

A namespace's Role can't read a DeviceClass. But the scheduler names the first class of a claim that
does not exist. So a pod that claims Neuron's class, and then one that no cluster has, gets an
answer either way. It can never run.
"""

from __future__ import annotations

from http import HTTPStatus

from pytest_neuron.core.readiness import Failure
from pytest_neuron.errors import EngineError
from pytest_neuron.runtimes.kubernetes import troubles
from pytest_neuron.runtimes.kubernetes.cluster import Cluster
from pytest_neuron.runtimes.kubernetes.connection import ClusterError
from pytest_neuron.runtimes.kubernetes.manifest import PodManifest
from pytest_neuron.runtimes.kubernetes.mechanisms import DEVICE_PLUGIN, DRA, Mechanism, dra
from pytest_neuron.runtimes.kubernetes.pending import Wait
from pytest_neuron.runtimes.kubernetes.pool import Pool
from pytest_neuron.runtimes.kubernetes.watch import PodState

_NO_SUCH_NAME = "question.pytest-neuron.invalid"
# The cluster is too old for DRA, or this user may not use it.
_NO_CLAIMS = (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN)


def find_mechanism(cluster: Cluster) -> Mechanism:
    """Settle the mechanism of the nodes that can't be seen."""
    if cluster.nodes.mechanism is None:
        has_the_class = _NO_SUCH_NAME in _ask_the_scheduler(cluster)
        cluster.nodes.mechanism = DRA if has_the_class else DEVICE_PLUGIN
    return cluster.nodes.mechanism


def _ask_the_scheduler(cluster: Cluster) -> str:
    """Returns its answer, which is empty if no claim can be made here."""
    manifest = _question(cluster)
    cluster.anchor.reference()  # a refusal of this says nothing of claims
    try:
        manifest.submit_objects(cluster)
    except ClusterError as error:
        if error.status in _NO_CLAIMS and not error.is_passing:
            return ""
        raise
    cluster.create_pod(manifest.pod)
    wait = Wait(cluster.connection, cluster.settings.lease_timeout, 0)
    try:
        while not cluster.watch.wait(manifest.name, _has_an_answer, 0.5):
            wait.judge(cluster.watch.state(manifest.name))
    except Failure as failure:
        raise EngineError(
            f"can't tell whether the cluster uses DRA, since a pod {failure}: {failure.evidence}",
            "Grant ci/kubernetes-nodes-role.yaml, so that the nodes can be looked at.",
        ) from None
    finally:
        cluster.discard(manifest.name)
    return troubles.words_of(cluster.watch.state(manifest.name).condition("PodScheduled") or {})


def _question(cluster: Cluster) -> PodManifest:
    manifest = PodManifest(cluster, "question", cluster.anchor.image, Pool())
    manifest.run(["true"])
    # With these, something else could be refused first.
    manifest.drop_volumes()
    manifest.spec.pop("schedulerName", None)
    # Karpenter passes over a pinned pod, even in a version that knows no claims.
    manifest.pin_to(_NO_SUCH_NAME)
    requests = [
        {"name": name, "exactly": {"deviceClassName": device_class}}
        for name, device_class in (("neuron", dra.DRIVER), ("absent", _NO_SUCH_NAME))
    ]
    manifest.add(dra.claim(manifest.name, {"requests": requests}))
    return manifest


def _has_an_answer(state: PodState) -> bool:
    scheduled = state.condition("PodScheduled") or {}
    is_gated = scheduled.get("reason") == "SchedulingGated"
    return state.has_ended or (bool(scheduled) and not is_gated and not state.is_expected)
