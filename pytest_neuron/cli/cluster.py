"""The doctor's checks of a Kubernetes cluster. They run nothing in it."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping

from pytest_neuron.backend.cluster_host import open_cluster
from pytest_neuron.core.values import Need
from pytest_neuron.errors import EngineError, InputError
from pytest_neuron.hardware.checks import FAIL, OK, WARN, Check
from pytest_neuron.runtimes.kubernetes.cluster import Cluster
from pytest_neuron.runtimes.kubernetes.connection import ClusterError
from pytest_neuron.runtimes.kubernetes.discovery import find_mechanism
from pytest_neuron.runtimes.kubernetes.manifest import PodManifest
from pytest_neuron.runtimes.kubernetes.mechanisms import Mechanism
from pytest_neuron.runtimes.kubernetes.nodes import Node
from pytest_neuron.runtimes.kubernetes.pool import Pool
from pytest_neuron.runtimes.kubernetes.quota import is_over_quota
from pytest_neuron.settings import Settings
from pytest_neuron.util.ranges import count

# What every run needs of ci/kubernetes-role.yaml: each resource's group, and its verbs.
RIGHTS = {
    "pods": ("", ("create", "list", "watch", "delete")),
    "pods/log": ("", ("get",)),
    "pods/exec": ("", ("get", "create")),
    "pods/portforward": ("", ("get", "create")),
    "secrets": ("", ("create",)),
    "events": ("", ("list",)),
    "jobs": ("batch", ("create", "patch", "delete")),
}
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


def check_cluster(settings: Settings, image: str | None) -> list[Check]:
    if image:
        raise InputError("--image tries this machine's cores; on a cluster, run a test instead")
    checks = []
    try:
        with contextlib.closing(open_cluster(settings, os.urandom(8).hex())) as cluster:
            for check in _examine(cluster):
                checks.append(check)
    except EngineError as error:
        checks.append(Check("cluster", FAIL, error.problem, error.way_out))
    return checks


def _examine(cluster: Cluster) -> Iterator[Check]:
    version = cluster.connection.call("GET", "/version")["gitVersion"]
    yield Check("cluster", OK, f"{cluster.connection}, Kubernetes {version}")
    nodes = cluster.nodes.known
    mechanisms = list(dict.fromkeys(node.mechanism for node in nodes or ()))
    needed = dict(RIGHTS)
    for mechanism in mechanisms:
        needed |= mechanism.rights
    rights = _rights(cluster, needed)
    yield rights
    if rights.status == OK:
        yield _pod(cluster, mechanisms)
    if not nodes:
        yield _no_nodes(cluster)
        return
    for mechanism in mechanisms:
        served = [node for node in nodes if node.mechanism is mechanism]
        yield _devices(mechanism, served, cluster.settings.accelerator.core)


def _missing(cluster: Cluster, needed: Mapping[str, tuple[str, tuple[str, ...]]]) -> list[str]:
    missing = []
    for name, (group, verbs) in needed.items():
        missing += [f"{verb} {name}" for verb in verbs if not _may(cluster, verb, group, name)]
    return missing


def _rights(cluster: Cluster, needed: Mapping[str, tuple[str, tuple[str, ...]]]) -> Check:
    missing = _missing(cluster, needed)
    if missing:
        fix = "Grant the Role in pytest-neuron's ci/kubernetes-role.yaml."
        return Check("rights", FAIL, f"this user may not {', '.join(missing)}", fix)
    return Check("rights", OK, "this user has all that a run needs")


def _may(cluster: Cluster, verb: str, group: str, name: str) -> bool:
    resource, _, subresource = name.partition("/")
    attributes = {
        "namespace": cluster.connection.namespace,
        "verb": verb,
        "group": group,
        "resource": resource,
        "subresource": subresource,
    }
    review = cluster.connection.call("POST", _REVIEWS, {"spec": {"resourceAttributes": attributes}})
    return bool(review["status"]["allowed"])


def _pod(cluster: Cluster, mechanisms: list[Mechanism]) -> Check:
    """A dry run meets the namespace's policies and quotas, and the template's mistakes."""
    try:
        for mechanism in mechanisms or [find_mechanism(cluster)]:
            _dry_run(cluster, Pool(mechanism=mechanism))
    except ClusterError as error:
        if is_over_quota(error):
            return Check("pod", WARN, error.problem, "A pod waits until the quota has room for it.")
        fix = "Change --neuron-kube-template to suit. If images are restricted, name one in it."
        return Check("pod", FAIL, error.problem, error.way_out or fix)
    noun = cluster.settings.accelerator.core
    return Check("pod", OK, f"the cluster would admit a pod with one {noun}")


def _dry_run(cluster: Cluster, pool: Pool) -> None:
    manifest = PodManifest(cluster, "doctor", cluster.anchor.image, pool)
    manifest.ask_for(pool.request_for(Need(cores=1)))
    for resource, body in {**manifest.objects, "pods": manifest.pod}.items():
        cluster.connection.call("POST", cluster.connection.path(resource), body, dryRun="All")


def _no_nodes(cluster: Cluster) -> Check:
    name = "devices"
    if cluster.nodes.known is not None:
        return Check(name, FAIL, *cluster.nodes.why_there_is_none())
    text = "no node's devices could be looked at"
    fix = "To have needs checked against the nodes, grant ci/kubernetes-nodes-role.yaml."
    missing = _missing(cluster, cluster.nodes.rights)
    if missing:
        text += f", and DRA can't be used, since this user may not {', '.join(missing)}"
        fix += " For DRA, grant ci/kubernetes-role.yaml."
    elif cluster.nodes.mechanism:
        text += f"; pods will ask the {cluster.nodes.mechanism.name}"
    return Check(name, WARN, text, fix)


def _devices(mechanism: Mechanism, nodes: list[Node], noun: str) -> Check:
    name = mechanism.name
    by_type = defaultdict(list)
    for node in nodes:
        by_type[node.instance_type or "of no stated type"].append(node)
    listed = []
    for instance_type, alike in sorted(by_type.items()):
        cores = count(sum(node.cores for node in alike), noun)
        listed.append(f"{instance_type}: {count(len(alike), 'node')}, {cores}")
    sick = [node.name for node in nodes if node.healthy_cores < node.cores]
    if sick:
        listed.append(f"unhealthy {noun}s on {', '.join(sick)}")
        return Check(name, WARN, "; ".join(listed), f"Read the {name}'s log on those nodes.")
    return Check(name, OK, "; ".join(listed))
