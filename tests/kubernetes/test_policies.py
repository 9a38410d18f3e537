"""Pods in a namespace that has rules, on a real cluster."""

import contextlib
import re

import pytest
import yaml
from support.cluster import NAMESPACE
from support.images import CHECKOUT
from support.waiting import eventually

from pytest_neuron import VLLM, Group, HTTPServer, Job, LoadError
from pytest_neuron.runtimes.kubernetes import gathering, quota
from pytest_neuron.runtimes.kubernetes.connection import ClusterError

pytestmark = pytest.mark.cluster


def file_server(cluster, **fields):
    command = "python3 -m http.server {port}"
    return HTTPServer(command, image=cluster.bare, ready_path="/", **{"cores": 0} | fields)


def diagnosis_of(server):
    with pytest.raises(LoadError) as caught:
        server.assert_loaded()
    return caught.value.diagnosis


def await_refusal(cluster, words, **container):
    """Admission hears of a new rule a little later."""
    spec = {"containers": [{"name": "it", "image": "it", **container}]}
    pod = {"metadata": {"name": "trial"}, "spec": spec}

    def is_refused():
        try:
            cluster.admin.call("POST", cluster.admin.path("pods"), pod, dryRun="All")
        except ClusterError as error:
            return words in error.problem
        return False

    eventually(is_refused, 120)


@pytest.fixture
def impose(cluster):
    """Adds an object to the namespace, for this test."""
    with contextlib.ExitStack() as undo:

        def add(resource, **spec):
            cluster.admin.create(resource, {"metadata": {"name": "rule"}, "spec": spec})
            undo.callback(cluster.admin.call, "DELETE", cluster.admin.path(resource, "rule"))

        yield add


@pytest.fixture
def _restricted(cluster):
    def enforce(level):
        labels = {"pod-security.kubernetes.io/enforce": level}
        path = f"/api/v1/namespaces/{NAMESPACE}"
        cluster.admin.call("PATCH", path, {"metadata": {"labels": labels}})

    enforce("restricted")
    await_refusal(cluster, "violates PodSecurity")
    yield
    enforce(None)


@pytest.mark.usefixtures("_restricted")
def test_the_guides_template_suits_the_restricted_level(cluster, on_cluster, tmp_path):
    with pytest.raises(LoadError, match=r"(?s)violates PodSecurity.*securityContext"):
        on_cluster().launch(file_server(cluster))

    guide = (CHECKOUT / "docs/guides/kubernetes.md").read_text()
    (text,) = [one for one in re.findall(r"(?s)```yaml\n(.*?)```", guide) if "runAsNonRoot" in one]
    (tmp_path / "pod.yaml").write_text(text)
    harness = on_cluster(kube_template=tmp_path / "pod.yaml")
    server = harness.launch(VLLM("org/model", image=cluster.vllm, cores=1))
    server.assert_loaded()
    server.assert_cores_in_use()
    server.stop()
    assert server.exit_code == 0
    server.assert_cores_released()

    write = "import os, sys; print(os.getuid(), file=open(sys.argv[1] + '/user', 'w'))"
    job = Job(["python3", "-c", write, "{out}"], image=cluster.bare, cores=0)
    user = yaml.safe_load(text)["spec"]["securityContext"]["runAsUser"]
    assert (harness.open(job).run(job).output / "user").read_text() == f"{user}\n"


def test_the_plugins_own_pods_meet_a_limit_ranges_minimum(cluster, on_cluster, template, impose):
    impose("limitranges", limits=[{"type": "Container", "min": {"memory": "300Mi"}}])
    await_refusal(cluster, "minimum memory", resources={"requests": {"memory": "1Mi"}})
    path = template({"resources": {"requests": {"memory": "300Mi"}}})
    server = on_cluster(kube_template=path).launch(file_server(cluster, cores=1))
    server.stop()
    server.assert_cores_released()


def test_a_limit_ranges_default_is_named_when_it_kills(cluster, on_cluster, impose):
    impose("limitranges", limits=[{"type": "Container", "max": {"memory": "64Mi"}}])
    await_refusal(cluster, "maximum memory", resources={"limits": {"memory": "1Gi"}})
    hog = ["python3", "-c", "import time; time.sleep(1); b'x' * 2**28"]
    server = on_cluster().launch(HTTPServer(hog, port=1, image=cluster.bare, cores=0), wait=False)
    assert "64Mi, which is the default of the namespace's" in diagnosis_of(server).evidence


def test_a_pod_waits_for_a_quota_unless_it_can_never_fit(cluster, on_cluster, impose, monkeypatch):
    monkeypatch.setattr(quota, "TIME_TO_MAKE_ROOM", 0)
    impose("resourcequotas", hard={"limits.memory": "300Mi"})
    await_refusal(cluster, "exceeded quota", resources={"limits": {"memory": "1Gi"}})
    spec = file_server(cluster, docker={"mem_limit": "200m"})
    one, other = on_cluster(lease_timeout=3600), on_cluster(lease_timeout=3600)
    first = one.launch(spec)
    second = other.launch(spec, wait=False)
    eventually(lambda: "exceeded quota" in str(other.supervisor.status.workload.pending(0)))

    too_large = diagnosis_of(
        one.launch(file_server(cluster, docker={"mem_limit": "1g"}), wait=False)
    )
    assert too_large.cause == "quota-exceeded"
    assert "can never fit" in too_large.evidence
    assert "beside this worker's own" in diagnosis_of(one.launch(spec, wait=False)).evidence

    first.stop()
    second.assert_loaded()


def test_two_that_each_hold_half_of_a_quota_do_not_wait_for_ever(
    cluster, on_cluster, impose, monkeypatch
):
    monkeypatch.setattr(quota, "TIME_TO_MAKE_ROOM", 0)
    monkeypatch.setattr(quota, "_LONGEST_PAUSE", 0.2)
    impose("resourcequotas", hard={"limits.memory": "400Mi"})
    await_refusal(cluster, "exceeded quota", resources={"limits": {"memory": "1Gi"}})
    half = file_server(cluster, docker={"mem_limit": "200m"})
    one, other = (on_cluster(run="same", lease_timeout=3600) for _ in range(2))
    one.launch(half)
    others = other.launch(half)
    earlier = one.launch(half, wait=False)
    eventually(lambda: "exceeded quota" in str(one.supervisor.status.workload.pending(0)))
    later = diagnosis_of(other.launch(half, wait=False))
    assert later.cause == "quota-exceeded"
    assert "whose workers all wait for the quota" in later.evidence
    earlier.stop()
    others.stop()

    # A group gives its half back instead, though it sees no rival.
    monkeypatch.setattr(gathering, "_SHORTER_UNDER_A_QUOTA", 10**6)
    monkeypatch.setattr(gathering, "LOOK_FOR_RIVALS_EVERY", 0.1)
    monkeypatch.setattr(gathering, "SHORTEST_PAUSE", 3600)
    third = on_cluster(lease_timeout=3600)
    third.launch(Group({"a": half, "b": half}), wait=False)
    eventually(lambda: third.allocator.cluster._turns)
    other.launch(half).assert_loaded()
