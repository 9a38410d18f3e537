"""Pods get whole GPUs, and their release passes only on what nvidia-smi shows."""

from types import SimpleNamespace

import pytest
from support.cluster import WITH_NODES

from pytest_neuron import HTTPServer, Job, NeuronError
from pytest_neuron.cli.cluster import check_cluster
from pytest_neuron.core.accelerators import NVIDIA
from pytest_neuron.core.values import Need
from pytest_neuron.errors import EngineError, InputError, Unsuitable
from pytest_neuron.runtimes.kubernetes.connection import Output
from pytest_neuron.runtimes.kubernetes.drivers.nvidia import NvidiaDriver
from pytest_neuron.runtimes.kubernetes.gpu_nodes import GpuNodes
from pytest_neuron.runtimes.kubernetes.mechanisms import Request
from pytest_neuron.runtimes.kubernetes.release import ReleaseCheck
from pytest_neuron.runtimes.kubernetes.share import Share

GPUS = "nvidia.com/gpu"
SHARING = "nvidia.com/gpu.sharing-strategy"
DRIVER = NvidiaDriver()
SERVE = "import chip, http.server as h; chip.claim(); h.test(h.SimpleHTTPRequestHandler)"


def node(name, gpus, labels=None):
    amounts = {GPUS: str(gpus)}
    status = {"capacity": amounts, "allocatable": amounts}
    return {"metadata": {"name": name, "labels": labels or {}}, "status": status}


@pytest.fixture
def with_nodes(api, on_api):
    def make(*nodes, **settings):
        api.script["GET nodes"] = [{"items": list(nodes)}]
        return on_api(accelerator=NVIDIA, **settings)

    return make


@pytest.fixture
def bare(cluster, images):
    return cluster.load(images.for_gpus(images.bare))


def manifest_of(harness, **fields):
    spec = HTTPServer("serve {port}", image="it", **fields)
    (supervisor,) = harness.open(spec).prepare(spec)
    return supervisor.launch.build(supervisor.log.redact)


def variables_of(container):
    return {one["name"]: one["value"] for one in container["env"] if "VISIBLE" in one["name"]}


def test_a_pod_asks_for_gpus_and_keeps_off_nodes_that_share_them(with_nodes):
    harness = with_nodes(node("whole", 4), node("old", 8, {"nvidia.com/gpu.replicas": "2"}))
    manifest = manifest_of(harness, cores=3, env={"NVIDIA_VISIBLE_DEVICES": "all"})
    assert manifest.container["resources"]["limits"] == {GPUS: "3"}
    assert variables_of(manifest.container) == {"CUDA_VISIBLE_DEVICES": "0,1,2"}
    assert [one["key"] for one in manifest.spec["tolerations"]] == [GPUS]
    affinity = manifest.spec["affinity"]["nodeAffinity"]
    (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert term["matchFields"] == [{"key": "metadata.name", "operator": "NotIn", "values": ["old"]}]
    unshared = {"key": SHARING, "operator": "NotIn", "values": ["time-slicing", "mps"]}
    assert unshared in term["matchExpressions"]


def test_a_pod_with_no_cores_is_given_no_gpu_whatever_it_asks(with_nodes, template):
    path = template(initContainers=[{"name": "fetch", "image": "cuda"}])
    harness = with_nodes(node("whole", 4), kube_template=path)
    manifest = manifest_of(harness, cores=0, env={"NVIDIA_VISIBLE_DEVICES": "all"})
    assert GPUS not in str(manifest.container)
    for container in (manifest.container, manifest.spec["initContainers"][0]):
        assert variables_of(container)["NVIDIA_VISIBLE_DEVICES"] == "void"


def test_a_template_may_not_ask_for_gpus(with_nodes, template):
    path = template({"resources": {"limits": {GPUS: 1}}})
    with pytest.raises(InputError, match="each spec asks for its own"):
        with_nodes(kube_template=path)


@pytest.mark.parametrize(
    ("labels", "why"),
    [
        ({SHARING: "time-slicing"}, "time-slicing"),
        ({SHARING: "mps"}, "MPS"),
        ({"nvidia.com/gpu.replicas": "4"}, "time-slicing"),
        ({"nvidia.com/gpu.slices.gi": "1"}, "MIG"),
        ({"cloud.google.com/gke-gpu-sharing-strategy": "time-sharing"}, "time-slicing"),
    ],
)
def test_a_node_whose_gpus_are_not_whole_is_left_out(with_nodes, labels, why):
    nodes = with_nodes(node("big", 16, labels)).allocator.cluster.nodes
    with pytest.raises(Unsuitable, match=f"offers whole GPUs.*big is left out, since {why}"):
        nodes.choose([Need(1)])


def test_a_server_s_gpus_must_be_on_one_node(with_nodes):
    harness = with_nodes(node("a", 2, {SHARING: "none"}), node("b", 2))
    with pytest.raises(Unsuitable, match="the largest node has 2 GPUs"):
        manifest_of(harness, cores=3)
    with pytest.raises(Unsuitable, match="4 GPUs in all"):
        harness.allocator.cluster.nodes.choose([Need(5)])


def test_a_cordoned_node_s_gpus_are_shared_out_only_as_a_last_resort(with_nodes):
    cordoned = node("cordoned", 4) | {"spec": {"unschedulable": True}}
    nodes = with_nodes(node("in service", 2), cordoned).allocator.cluster.nodes
    assert [nodes.choose([Need(gpus)]).cores for gpus in (2, 3)] == [2, 6]


def report(used="1 MiB", minor=5, reserved="<reserved>480 MiB</reserved>", mig="N/A"):
    return (
        f"<nvidia_smi_log><gpu><minor_number>{minor}</minor_number>"
        f"<mig_mode><current_mig>{mig}</current_mig></mig_mode><processes/>"
        f"<fb_memory_usage>{reserved}<used>{used}</used></fb_memory_usage></gpu></nvidia_smi_log>"
    )


def marks(text, problem=None):
    grant = DRIVER.read_grant("grant gpu=5\ngrant end=\n", "node")
    return DRIVER.marks(lambda _: Output(text.encode(), problem), grant)


def test_memory_alone_shows_a_gpu_in_use():
    assert [marks(report(used)) for used in ("1 MiB", "520 MiB")] == [{5: False}, {5: True}]


@pytest.mark.parametrize(
    ("text", "problem", "message"),
    [
        ("Failed to initialize NVML", "exit code 255", "failed: Failed to initialize NVML"),
        ("No devices were found", None, "printed 'No devices"),
        (report(minor=4), None, "does not list /dev/nvidia5"),
        (report("GPU is lost"), None, "used memory as 'GPU is lost'"),
        (report(reserved=""), None, "counts its own memory"),
        (report(mig="Enabled"), None, "MIG is on"),
    ],
)
def test_what_shows_no_memory_shows_no_free_gpu(text, problem, message):
    with pytest.raises(EngineError, match=message):
        marks(text, problem)


def test_a_pod_that_sees_a_neighbour_s_gpu_does_not_go_on():
    grant = DRIVER.read_grant("grant gpu=0\ngrant gpu=1\ngrant end=\n", "node")
    assert DRIVER.fault_in(grant, Request(2, of_devices=True)) is None
    assert "1 GPU and was given 2" in str(DRIVER.fault_in(grant, Request(1, of_devices=True)))
    assert DRIVER.read_grant("grant gpu=0\n", "node") is None


def test_nor_is_that_gpu_s_memory_taken_for_a_leak():
    grant = DRIVER.read_grant("grant gpu=0\ngrant gpu=1\ngrant end=\n", "node")
    cluster = SimpleNamespace(
        driver=DRIVER,
        grant_of=lambda _: grant,
        marks=lambda *_: {0: False, 1: True},
        trusts_marks=bool,
        live_servers=lambda _: (),
        remove=lambda *_: None,
    )
    share = Share.of(Need(1), GpuNodes(None).choose([]), "a test")
    check = ReleaseCheck(cluster, "it", share, grant, bool)
    check._start_probe = lambda _: "probe"
    release = check.run(0)
    assert release.verdict == "unverified"
    assert "asked for 1 GPU and was given 2" in release.explain()


@pytest.mark.slow
@pytest.mark.cluster
def test_a_release_is_checked_on_the_pod_s_own_gpus(cluster, on_cluster, bare):
    harness = on_cluster(accelerator=NVIDIA)
    command = ["python3", "-c", SERVE, "{port}"]
    spec = HTTPServer(command, image=bare, ready_path="/", cores=2)
    cluster.plant("last-first")
    server = harness.launch(spec)
    server.assert_cores_in_use()
    assert server.lease.cores == (1, 2)
    # The first probe now gets GPUs 0 and 1.
    cluster.remove_fault("last-first")
    server.stop()
    server.assert_cores_released()
    (reading,) = harness.supervisor.portion.release.findings
    assert reading.detail.endswith(f"saw GPUs 1-2 of {cluster.node} idle")


@pytest.mark.slow
@pytest.mark.cluster
@pytest.mark.usefixtures("_no_probes")
def test_a_pod_that_got_no_gpu_fails_with_the_likely_cause(cluster, on_cluster, bare):
    cluster.plant("no-gpu")
    job = Job(["sleep", "600"], image=bare, cores=1)
    with pytest.raises(NeuronError, match=r"(?s)asked for 1 GPU and was given 0.*runtimeClassName"):
        on_cluster(accelerator=NVIDIA).run(job)


@pytest.mark.cluster
def test_the_doctor_counts_the_gpus(cluster, on_cluster):
    checks = check_cluster(on_cluster(WITH_NODES, accelerator=NVIDIA).settings, None)
    assert {check.status for check in checks} == {"ok"}
    assert "1 node, 3 GPUs" in str(checks[-1])
