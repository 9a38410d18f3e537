"""Servers and jobs as pods, on a real cluster, with only the rights of the Role."""

import json

import pytest
import requests
from support.cluster import WITH_NODES
from support.images import archive_of
from support.waiting import eventually

from pytest_neuron import TGI, VLLM, HTTPServer, Job, JobError, LoadError, NoEvidence, TorchServe
from pytest_neuron.errors import InputError
from pytest_neuron.runtimes.kubernetes import pending, release, scripts
from pytest_neuron.runtimes.kubernetes.connection import ClusterError
from pytest_neuron.runtimes.kubernetes.mechanisms.device_plugin import CORES, DEVICES

pytestmark = pytest.mark.cluster

FILE_SERVER = "python3 -u -m http.server {port} --directory /"
TOKEN = "not-a-real-token-$(HOME)"


def file_server(cluster, **fields):
    return HTTPServer(FILE_SERVER, image=cluster.bare, ready_path="/", **{"cores": 0} | fields)


def diagnosis_of(server):
    with pytest.raises(LoadError) as caught:
        server.assert_loaded()
    diagnosis = caught.value.diagnosis
    return diagnosis.cause, diagnosis.evidence


def test_vllm_is_recognised_checked_and_released_on_the_last_device(cluster, on_cluster):
    harness = on_cluster(WITH_NODES)
    cluster.plant("last-first")
    server = harness.launch(VLLM("org/model", image=cluster.vllm, cores=1, batch_size=4))
    assert server.flavor == "nxdi"
    assert (server.lease.cores, server.lease.devices) == ((3,), (1,))
    server.assert_loaded()
    server.assert_batch_size(4)
    assert server.measure_batch_size() == 4
    assert server.benchmark(max_tokens=4, requests=8, concurrency=2).answered == 8
    server.assert_cores_in_use()
    assert requests.get(f"{server.url}/health", timeout=60).status_code == 200
    (pod,) = [one.pod for one in cluster.pods() if "-server-" in one.name]
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {CORES: "1"}
    assert "inf2.24xlarge" in json.dumps(pod["spec"]["affinity"])

    # Now the first probe is given the other device, which shows nothing of this core.
    cluster.remove_fault("last-first")
    server.stop()
    assert server.exit_code == 0
    server.assert_cores_released()
    release = harness.supervisor.portion.release
    first_probe = f"-probe-{harness.allocator.cluster.owner}-3 "
    assert first_probe not in release.explain()
    assert release.explain().endswith(f"saw core 3 of {cluster.node} unmarked")
    assert "waiting for a node" in harness.emitted("ServerChanged")[-1].record["phases"]


def test_tgi_behind_its_entrypoint(cluster, on_cluster, images):
    image = cluster.load(images.imitation("neuron"))
    server = on_cluster().launch(TGI("org/model", image=image, cores=2, batch_size=4))
    server.assert_loaded()
    server.assert_batch_size(4)
    server.stop()
    server.assert_cores_released()


def test_secrets_and_files_arrive_but_not_in_the_pods_spec(cluster, on_cluster, template, tmp_path):
    (tmp_path / "app/deep").mkdir(parents=True)
    (tmp_path / "app/deep/data").write_bytes(b"\0\xff")
    (tmp_path / "models").mkdir()
    (tmp_path / "models/local").write_text("not copied")
    volume = {"name": "models", "emptyDir": {}}
    mount = {"name": "models", "mountPath": "/models"}
    harness = on_cluster(kube_template=template({"volumeMounts": [mount]}, volumes=[volume]))
    script = f'echo "$1" > /app/flag; echo "$HF_TOKEN" > /app/variable; exec {FILE_SERVER}'
    check = ["CMD", "sh", "-c", 'echo "$0" > /app/check', TOKEN]
    spec = HTTPServer(
        ["sh", "-c", script, "sh", "--api-key=another-secret"],
        image=cluster.bare,
        ready_path="/",
        cores=0,
        env={"HF_TOKEN": TOKEN},
        docker={"healthcheck": {"test": check, "interval": 10**9}},
        volumes={tmp_path / "app": "/app", tmp_path / "models": "/models"},
    )
    server = harness.launch(spec)
    assert server.get("/app/variable").text == f"{TOKEN}\n"
    eventually(lambda: server.get("/app/check").text == f"{TOKEN}\n")
    assert server.get("/app/flag").text == "--api-key=another-secret\n"
    assert server.get("/app/deep/data").content == b"\0\xff"
    assert server.get("/models/").ok
    assert not server.get("/models/local").ok
    shown = json.dumps([one.pod for one in cluster.pods()]) + harness.launched.as_script()
    assert "not-a-real-token" not in shown
    assert "another-secret" not in shown

    harness.close()
    eventually(lambda: not (cluster.made("secrets") or cluster.made("jobs")), 120)


def test_a_job_shows_its_device_however_short_and_its_output_comes_back(cluster, on_cluster):
    harness = on_cluster()
    with pytest.raises(JobError, match="exited with code 3") as caught:
        harness.run(Job(["sh", "-c", "echo /dev/neuron*; exit 3"], image=cluster.bare, devices=1))
    assert caught.value.result.logs == "/dev/neuron0\n"
    ended = harness.emitted("ServerChanged")[-1].record
    assert (ended["cores"], ended["release"]) == ([0, 1], "free")

    write = "import sys; open(sys.argv[1] + '/made', 'wb').write(bytes(range(256)) * 10**5)"
    job = Job(["python3", "-c", write, "{out}"], image=cluster.bare, cores=0)
    result = harness.open(job).run(job)
    assert (result.output / "made").read_bytes() == bytes(range(256)) * 10**5


def test_a_job_reaches_the_pod_that_it_is_run_against(cluster, on_cluster):
    harness = on_cluster()
    server = harness.launch(file_server(cluster))
    fetch = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).status)"
    job = Job(["python3", "-c", fetch, "{server.url}"], image=cluster.bare, cores=0)
    assert harness.open(job).run(job, server).logs == "200\n"

    forwarded = harness.launch(HTTPServer(url=server.url, ready_path="/"))
    with pytest.raises(InputError, match="a pod can't reach"):
        harness.open(job).run(job, forwarded)


def test_the_clusters_troubles_are_named_in_its_own_words(cluster, on_cluster):
    harness = on_cluster(lease_timeout=0)
    cluster.plant("refuse")
    hog = ["python3", "-c", "import time; time.sleep(1); b'x' * 2**28"]
    specs = {
        # The node's own loopback.
        "image-pull-failed": HTTPServer("x", port=1, image="127.0.0.1:1/absent:1", cores=0),
        "unschedulable": file_server(cluster, cores=5),
        "admission-refused": file_server(cluster, devices=1, cores=None),
        "host-out-of-memory": HTTPServer(
            hog, port=1, image=cluster.bare, cores=0, docker={"mem_limit": "64m"}
        ),
    }
    stack = harness.lease(8)
    servers = [stack.launch(spec, wait=False) for spec in specs.values()]
    causes, evidence = zip(*map(diagnosis_of, servers), strict=True)
    assert list(causes) == list(specs)
    assert "127.0.0.1:1/absent:1" in evidence[0]
    assert f"Insufficient {CORES}" in evidence[1]
    assert "UnexpectedAdmissionError" in evidence[2]
    assert "the stand-in was told to refuse" in evidence[2]
    assert "OOMKilled, with a memory limit of 64Mi" in evidence[3]


def test_a_pod_that_no_node_would_take_fails_without_waiting_for_cores(
    cluster, on_cluster, template, monkeypatch
):
    monkeypatch.setattr(pending, "TIME_FOR_AN_AUTOSCALER", 0.5)
    harness = on_cluster(lease_timeout=3600, kube_template=template(schedulerName="absent"))
    server = harness.launch(file_server(cluster), wait=False)
    assert diagnosis_of(server) == ("unschedulable", "the scheduler absent has said nothing of it")


def test_a_queued_pod_is_not_timed_and_an_evicted_one_says_so(cluster, on_cluster):
    """With the usual taint on the node, too."""
    harness = on_cluster()
    cluster.patch_node({"spec": {"taints": [{"key": DEVICES, "effect": "NoSchedule"}]}})
    first = harness.launch(file_server(cluster, cores=3))
    supervisor = harness.supervisor
    with pytest.raises(AssertionError, match="the driver has not marked cores 0-2"):
        first.assert_cores_in_use()
    second = harness.launch(file_server(cluster, cores=4), wait=False)
    eventually(lambda: "Insufficient" in str(harness.supervisor.status.workload.pending(0)))

    name = supervisor.status.workload.name
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    cluster.admin.call("POST", cluster.admin.path("pods", name, "eviction"), eviction)
    second.assert_loaded()
    assert "was evicted after it was ready" in harness.faults(supervisor)[0]
    assert "EvictionByEvictionAPI" in supervisor.diagnostics.diagnosis.evidence
    phases = harness.supervisor.context.phases.seconds()
    assert second.load_seconds < sum(phases.values()) - phases["waiting for a node"] + 0.01
    with pytest.raises(NoEvidence, match=f"has cores 0-2 of {cluster.node} now"):
        first.assert_cores_released()


def test_a_pod_that_meets_a_leak_names_the_pod_before_it(cluster, on_cluster):
    cluster.plant("leak")
    stack = on_cluster(release_timeout=0).lease(4)
    spec = VLLM("org/model", image=cluster.vllm, cores=4, tensor_parallel=1)
    stack.launch(spec).stop(wait=False)
    cause, evidence = diagnosis_of(stack.launch(spec, wait=False))
    assert cause == "cores-unavailable"
    assert f"pod {stack.supervisors[0].status.workload.name} had it last" in evidence
    assert "did not release cores 0-3" in stack.close()[-1].text


def test_cores_are_not_free_while_a_probe_has_them(cluster, on_cluster, monkeypatch):
    harness = on_cluster()
    delete = harness.allocator.cluster.delete

    def delete_all_but_probes(pod, *more):
        if pod.startswith("neuron-probe-"):
            raise ClusterError("no answer")
        delete(pod, *more)

    monkeypatch.setattr(harness.allocator.cluster, "delete", delete_all_but_probes)
    monkeypatch.setattr(release, "_TIME_TO_GO", 0)
    server = harness.launch(file_server(cluster, cores=1))
    server.stop()
    with pytest.raises(NoEvidence, match="a probe still has cores"):
        server.assert_cores_released()


def test_a_death_is_known_before_the_cluster_tells_of_it(cluster, on_cluster):
    harness = on_cluster()
    harness.launch(file_server(cluster))
    pod = harness.supervisor.status.workload.name
    cluster.admin.run(pod, ["sh", "-c", scripts.KILL])
    eventually(lambda: cluster.admin.run(pod, ["sh", "-c", "true"]).problem)
    assert "after it was ready" in harness.faults()[0]


def test_a_server_that_hangs_up_is_not_taken_for_an_outage(cluster, on_cluster):
    harness = on_cluster()
    server = harness.launch(file_server(cluster))
    # Python's file server raises on a null in a path, and closes the connection.
    with pytest.raises(requests.ConnectionError, match="without response"):
        server.get("/%00")
    assert harness.supervisor.status.workload.outage() is None


def test_an_unknown_drivers_marks_count_once_one_was_seen(cluster, on_cluster):
    cluster.set_driver("3.0.1.0")
    harness = on_cluster()
    idle = harness.launch(file_server(cluster, cores=1))
    with pytest.raises(NoEvidence, match="not been seen to work"):
        idle.assert_cores_in_use()
    idle.stop()
    with pytest.raises(NoEvidence, match=r"not been seen to work with its driver \(3.0.1.0\)"):
        idle.assert_cores_released()

    busy = harness.launch(VLLM("org/model", image=cluster.vllm, cores=1))
    busy.assert_cores_in_use()
    busy.stop()
    busy.assert_cores_released()


def test_a_failed_init_container_is_named(cluster, on_cluster, template):
    script = "echo the bucket is empty; exit 4"
    fetch = {"name": "fetch", "image": cluster.bare, "command": ["sh", "-c", script]}
    harness = on_cluster(kube_template=template(initContainers=[fetch]))
    cause, evidence = diagnosis_of(harness.launch(file_server(cluster), wait=False))
    assert cause == "pod-not-created"
    assert "init container fetch exited with 4" in evidence
    assert "the bucket is empty" in evidence


def test_two_workers_that_wait_for_each_others_pods(cluster, on_cluster, monkeypatch):
    monkeypatch.setattr(pending, "TIME_FOR_AN_AUTOSCALER", 0.5)
    first = on_cluster(WITH_NODES, run="same", lease_timeout=3600, release_timeout=0)
    second = on_cluster(WITH_NODES, run="same", lease_timeout=3600, release_timeout=0)
    spec = file_server(cluster, cores=2)
    first.launch(spec)
    its_own = second.launch(spec)
    # Pods of one second are ordered by name, and so by their process.
    if first.allocator.cluster.owner > second.allocator.cluster.owner:
        first, second = second, first
    earlier = first.launch(spec, wait=False)
    cause, evidence = diagnosis_of(second.launch(spec, wait=False))
    assert cause == "cores-deadlocked"
    assert "the nodes have 4 cores, and a test holds 2 cores, a test holds 2 cores" in evidence
    its_own.stop(wait=False)
    earlier.assert_loaded()


def test_a_missing_right_is_named(cluster, harness_for):
    harness = harness_for(**cluster.settings() | {"kube_namespace": "default"})
    with pytest.raises(LoadError, match=r'(?s)cannot list resource "pods".*kubernetes-role.yaml'):
        harness.launch(file_server(cluster))


def test_real_torchserve_with_a_worker_on_each_core(
    cluster, on_cluster, images, real_servers, tmp_path
):
    archive = tmp_path / "store" / "tiny.mar"
    archive.parent.mkdir()
    archive.write_bytes(archive_of())
    image = cluster.load(images.real_torchserve(real_servers))
    harness = on_cluster()
    # With core 0 taken, the pod's ids are 1 and 2, which nobody could know beforehand.
    harness.launch(file_server(cluster, cores=1))
    server = harness.launch(TorchServe(archive, image=image, cores=2, workers=2, batch_size=4))
    server.assert_loaded()
    server.assert_selected(batch_size=4, workers=2)
    assert server.measure_batch_size() == 4
    assert server.lease.cores == (1, 2)
    server.assert_cores_in_use()
    server.stop()
    assert server.exit_code == 0
    server.assert_cores_released()
