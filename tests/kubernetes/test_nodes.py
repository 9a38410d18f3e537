"""Which nodes a need goes to, and what its pod then says."""

import time

import pytest
from support.api_server import SILENCE, refusal

from pytest_neuron import VLLM, HTTPServer, LoadError
from pytest_neuron.core.values import Need
from pytest_neuron.errors import InputError, Unsuitable
from pytest_neuron.runtimes.kubernetes import runtime
from pytest_neuron.runtimes.kubernetes.families import INSTANCE_TYPE
from pytest_neuron.runtimes.kubernetes.images import Contents
from pytest_neuron.runtimes.kubernetes.manifest import PodManifest
from pytest_neuron.runtimes.kubernetes.mechanisms.device_plugin import CORES, DEVICES

SIZE_ONE = {"name": "NEURON_LOGICAL_NC_CONFIG", "value": "1"}


def node(instance_type, devices, cores, name="node", age=3600, **spec):
    created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - age))
    amounts = {CORES: str(cores), DEVICES: str(devices)} if cores else {}
    labels = {INSTANCE_TYPE: instance_type}
    metadata = {"name": name, "labels": labels, "creationTimestamp": created}
    return {"metadata": metadata, "spec": spec, "status": {"capacity": amounts}}


@pytest.fixture
def with_nodes(api, on_api):
    """Makes a harness for a cluster of these nodes."""

    def make(*nodes, **settings):
        api.script["GET nodes"] = [{"items": list(nodes)}]
        return on_api(**settings)

    return make


def choose(harness, need, *families):
    return harness.allocator.cluster.nodes.choose([need], families)


def manifest_of(harness, spec, *families):
    (supervisor,) = harness.open(spec, families=families).prepare(spec)
    return supervisor.launch.build(supervisor.log.redact)


def term_of(manifest):
    affinity = manifest.spec["affinity"]["nodeAffinity"]
    (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    return term


def server(lnc=None, **amount):
    env = {SIZE_ONE["name"]: str(lnc)} if lnc else {}
    return HTTPServer("serve {port}", image="it", env=env, **amount)


def test_a_hyperpod_node_has_its_family(with_nodes):
    manifest = manifest_of(with_nodes(node("ml.trn1.32xlarge", 16, 32)), server(cores=2), "trn1")
    assert "ml.trn1.32xlarge" in term_of(manifest)["matchExpressions"][0]["values"]


@pytest.mark.parametrize(("lnc", "cores", "size"), [(1, 64, 2), (2, 128, 1)])
def test_a_node_of_another_core_size_will_not_do(with_nodes, lnc, cores, size):
    harness = with_nodes(node("trn2.48xlarge", 16, cores))
    with pytest.raises(Unsuitable, match=f"has fixed the size at {size}"):
        choose(harness, Need(2, lnc=lnc))


@pytest.mark.parametrize(("lnc", "avoided"), [(None, "single"), (2, "single"), (1, "paired")])
def test_a_pod_keeps_to_the_nodes_of_its_core_size(with_nodes, lnc, avoided):
    nodes = node("trn2.48xlarge", 16, 128, "single"), node("trn2.48xlarge", 16, 64, "paired")
    manifest = manifest_of(with_nodes(*nodes), server(lnc, cores=2))
    rule = {"key": "metadata.name", "operator": "NotIn", "values": [avoided]}
    assert term_of(manifest)["matchFields"] == [rule]


def test_servers_and_probes_are_told_of_a_nodes_core_size(with_nodes):
    harness = with_nodes(node("trn2.48xlarge", 16, 128))
    assert SIZE_ONE in manifest_of(harness, server(cores=2)).container["env"]
    probe = PodManifest(harness.allocator.cluster, "probe", "it", choose(harness, Need(2)))
    probe.run(["sleep", "1"])
    assert SIZE_ONE in probe.container["env"]


def test_a_spec_cannot_change_the_core_size_of_its_lease(with_nodes):
    nodes = node("trn2.48xlarge", 16, 128, "single"), node("trn2.48xlarge", 16, 64, "paired")
    with pytest.raises(InputError, match="nodes, which have size 2"):
        with_nodes(*nodes).lease(4).prepare(server(1, cores=2))


def test_on_unseen_nodes_size_one_takes_whole_devices(on_api):
    with pytest.raises(InputError, match="would name a neighbour's cores"):
        manifest_of(on_api(), server(1, cores=2), "trn2")
    manifest = manifest_of(on_api(), server(1, devices=1), "trn2")
    assert manifest.container["resources"]["limits"] == {DEVICES: "1"}


def test_a_cordoned_node_is_the_last_resort(with_nodes):
    cordoned = node("inf2.xlarge", 1, 2, unschedulable=True)
    harness = with_nodes(cordoned, node("trn1.2xlarge", 1, 2))
    assert choose(harness, Need(2)).family == "trn1"
    assert choose(harness, Need(2), "inf2").family == "inf2"


def test_an_autoscaler_may_add_nodes_but_not_widen_one(with_nodes, template):
    path = template(nodeSelector={INSTANCE_TYPE: "inf2.xlarge"})
    harness = with_nodes(node("inf2.xlarge", 1, 2), kube_template=path)
    assert choose(harness, Need(4)).family == "inf2"
    with pytest.raises(Unsuitable, match="the largest node"):
        choose(harness, Need(4, server=True))


def test_a_node_that_is_still_joining_is_waited_for(with_nodes):
    harness = with_nodes(node("trn1.2xlarge", 0, 0, age=5), node("inf2.xlarge", 0, 0))
    assert choose(harness, Need(2)).family == "trn1"
    with pytest.raises(Unsuitable):
        choose(harness, Need(2), "inf2")


def test_no_image_is_guessed_for_an_unknown_chip(on_api, monkeypatch):
    monkeypatch.setattr(runtime, "look_into", lambda *_: Contents("id"))
    spec = VLLM("org/model", cores=2, flavor="nxdi")
    with pytest.raises(InputError, match="depends on the chip"):
        manifest_of(on_api(), spec)
    assert "sdk2.28" in manifest_of(on_api(), spec, "inf2").container["image"]
    assert manifest_of(on_api(image={"vllm": "own"}), spec).container["image"] == "own"


def test_a_pod_without_cores_prefers_the_nodes_that_will_need_its_image(on_api):
    harness = on_api()
    manifest = PodManifest(harness.allocator.cluster, "inspect", "it", choose(harness, Need(2)))
    (preferred,) = manifest.spec["affinity"]["nodeAffinity"].values()
    assert "inf2.xlarge" in preferred[0]["preference"]["matchExpressions"][0]["values"]


@pytest.fixture
def crashing_on(api, with_nodes, monkeypatch):
    """Makes a harness for one node, whose pods show these facts and end at once."""

    def make(only_node, *facts):
        told = "".join(f"grant {fact}\n" for fact in (*facts, "end="))
        ended = {"exitCode": 1, "containerID": "it", "message": told}
        status = {"containerStatuses": [{"name": "main", "state": {"terminated": ended}}]}
        monkeypatch.setattr(runtime, "look_into", lambda *_: Contents("id"))
        api.script |= {
            "POST jobs": [{"metadata": {"uid": "1"}}],
            "POST secrets": [{}],
            "GET pods": [{"items": [], "metadata": {"resourceVersion": "1"}}],
            "WATCH": [SILENCE],
            "POST pods": [lambda pod: pod | {"status": status}],
            "DELETE": [refusal(403)],
            "GET log": ["ERROR NRT:nrt_init failed"],
        }
        harness = with_nodes(only_node)
        monkeypatch.setattr(harness.allocator.cluster, "remove_or_raise", lambda *_: None)
        return harness

    return make


def test_a_node_whose_driver_refuses_the_default_image_is_named(crashing_on):
    facts = ("visible=0,1", "lnc=", "driver=2.29.0.0", "device=0 0 2")
    harness = crashing_on(node("inf2.xlarge", 1, 2), *facts)
    with pytest.raises(LoadError, match=r"driver 2\.29\.0\.0 and the server has runtime 2\.30"):
        harness.launch(VLLM("org/model", flavor="nxdi", cores=2, sequence_length=64))


def test_an_image_or_a_template_cannot_change_the_core_size_either(crashing_on):
    harness = crashing_on(node("trn2.3xlarge", 1, 4), "visible=2", "lnc=1", "device=0 0 8")
    with pytest.raises(LoadError, match=r"(?s)size 1, and .* size 2.*NEURON_LOGICAL_NC_CONFIG"):
        harness.launch(server(cores=1))
