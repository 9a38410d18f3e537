"""What nodes offer and what pods ask for, under the device plugin and under DRA."""

from types import SimpleNamespace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support.api_server import refusal

from pytest_neuron import TGI, VLLM, HTTPServer
from pytest_neuron.cli.cluster import check_cluster
from pytest_neuron.core.values import Need
from pytest_neuron.errors import EngineError, Unsuitable
from pytest_neuron.runtimes.kubernetes import runtime
from pytest_neuron.runtimes.kubernetes.families import INSTANCE_TYPE
from pytest_neuron.runtimes.kubernetes.grant import Device, Grant, read_grant
from pytest_neuron.runtimes.kubernetes.images import Contents
from pytest_neuron.runtimes.kubernetes.mechanisms import DEVICE_PLUGIN, DRA
from pytest_neuron.runtimes.kubernetes.mechanisms.device_plugin import CORES, DEVICES
from pytest_neuron.runtimes.kubernetes.pool import Pool
from pytest_neuron.runtimes.kubernetes.release import ReleaseCheck
from pytest_neuron.runtimes.kubernetes.share import Share

VISIBLE = "NEURON_RT_VISIBLE_CORES"
LNC = "NEURON_LOGICAL_NC_CONFIG"


def node(instance_type, name="node", devices=0, healthy=True, **spec):
    """`devices` are the device plugin's, of two cores each."""
    amounts = {CORES: str(2 * devices), DEVICES: str(devices)}
    status = {"capacity": amounts, "allocatable": amounts if healthy else {}}
    metadata = {"name": name, "labels": {INSTANCE_TYPE: instance_type}}
    return {"metadata": metadata, "spec": spec, "status": status}


def slice_of(devices, node="node", generation=1, kind="neuron_device", **fields):
    device = {"attributes": {"resourceType": {"string": kind}}, **fields}
    pool = {"name": node, "generation": generation}
    return {"spec": {"nodeName": node, "pool": pool, "devices": [device] * devices}}


@pytest.fixture
def cluster_of(api, on_api, monkeypatch):
    """Makes a harness for a cluster of these nodes and ResourceSlices."""
    monkeypatch.setattr(runtime, "look_into", lambda *_: Contents("id"))

    def make(nodes, *slices):
        api.script["GET nodes"] = [{"items": nodes}]
        api.script.setdefault("GET resourceslices", [{"items": slices}])
        return on_api()

    return make


def launch_of(harness, spec):
    (supervisor,) = harness.open(spec).prepare(spec)
    launch = supervisor.launch
    launch.manifest = launch.build(supervisor.log.redact)
    return launch


def claim_of(launch):
    return launch.manifest.objects["resourceclaimtemplates"]["spec"]["spec"]["devices"]


def env_of(launch):
    return {one["name"]: one.get("value") for one in launch.manifest.container["env"]}


def server(**fields):
    return HTTPServer("serve {port}", image="it", **fields)


# What nodes offer.


def test_a_cluster_may_have_both_on_different_nodes(cluster_of):
    nodes = [node("trn1.2xlarge", "old", devices=1), node("trn1.32xlarge")]
    harness = cluster_of(nodes, slice_of(16))
    assert launch_of(harness, server(cores=1)).manifest.container["resources"] == {
        "limits": {CORES: "1"}
    }
    wide = launch_of(harness, server(cores=8))
    assert wide.manifest.container["resources"] == {"claims": [{"name": "neurons"}]}


def test_both_on_one_node_are_refused_until_it_is_cordoned_or_the_plugin_has_gone(cluster_of):
    with pytest.raises(EngineError, match="node runs both the device plugin and the DRA driver"):
        cluster_of([node("inf2.xlarge", devices=1)], slice_of(1))
    assert cluster_of([node("inf2.xlarge", devices=1, unschedulable=True)])
    harness = cluster_of([node("inf2.xlarge", devices=1, healthy=False)])
    assert harness.allocator.cluster.nodes.choose([]).mechanism is DRA


def test_only_the_newest_slices_count_and_a_tainted_device_is_unhealthy(cluster_of):
    sick = slice_of(1, generation=2, taints=[{"effect": "NoSchedule"}])
    noted = slice_of(5, generation=2, taints=[{"effect": "None"}])
    whole = slice_of(1, generation=2, kind="neuron_node")
    harness = cluster_of([node("inf2.24xlarge")], sick, slice_of(6), noted, whole)
    (seen,) = harness.allocator.cluster.nodes.known
    assert (seen.devices, seen.cores, seen.healthy_cores) == (6, 12, 10)


def test_nothing_skips_for_devices_that_may_not_be_read(api, cluster_of):
    api.script["GET resourceslices"] = [refusal(403)]
    nodes = cluster_of([node("trn2.48xlarge")]).allocator.cluster.nodes
    assert nodes.choose([Need(2)], ["trn2"]).family == "trn2"


def test_needs_are_counted_in_whole_devices(cluster_of):
    nodes = cluster_of([node("trn2.3xlarge")], slice_of(1)).allocator.cluster.nodes
    assert nodes.choose([Need(8, lnc=1, server=True)]).lnc == 1
    for needs in ([Need(8, server=True)], [Need(1), Need(1)]):
        with pytest.raises(Unsuitable, match="4 cores"):
            nodes.choose(needs)


@pytest.mark.parametrize(
    ("nodes", "may_claim", "name", "words"),
    [
        ([node("trn2.48xlarge", "bare")], True, "devices", "or its device plugin, but never both"),
        ([node("trn2.48xlarge")], False, "rights", "may not create resourceclaimtemplates"),
    ],
)
def test_the_doctors_advice(api, cluster_of, monkeypatch, nodes, may_claim, name, words):
    def may(_cluster, _verb, _group, resource):
        return may_claim or resource != "resourceclaimtemplates"

    monkeypatch.setattr("pytest_neuron.cli.cluster._may", may)
    api.script["GET version"] = [{"gitVersion": "v1.34.2"}]
    checks = check_cluster(cluster_of(nodes, slice_of(16)).settings, None)
    (check,) = [one for one in checks if one.name == name]
    assert check.status == "FAIL"
    assert words in check.detail + check.fix


# What pods ask for.


@pytest.mark.parametrize(
    ("need", "devices", "lnc", "visible"),
    [
        ({"cores": 1}, 1, 2, "0"),
        ({"cores": 4}, 1, 2, None),
        ({"cores": 8}, 4, 2, "0-7"),
        ({"cores": 8, "env": {LNC: "1"}}, 1, 1, None),
        ({"devices": 5}, 8, 2, "0-19"),
        ({"devices": 16}, 16, 2, None),
    ],
)
def test_a_claim_on_trainium_is_for_a_connected_group(cluster_of, need, devices, lnc, visible):
    launch = launch_of(cluster_of([node("ml.trn2.48xlarge")], slice_of(16)), server(**need))
    claim = claim_of(launch)
    (request,) = claim["requests"]
    assert request["exactly"]["count"] == devices
    assert '"trn2.48xlarge"' in request["exactly"]["selectors"][0]["cel"]["expression"]
    groups = [one["matchAttribute"] for one in claim.get("constraints", ())]
    assert groups == [f"resource.aws.com/devicegroup{devices}_id"] * (devices > 1)
    assert claim["config"][0]["opaque"]["parameters"]["logicalNeuronCore"] == lnc
    assert env_of(launch).get(VISIBLE) == visible


def test_a_claim_on_inferentia_is_for_neighbours(cluster_of):
    launch = launch_of(cluster_of([node("inf2.48xlarge")], slice_of(12)), server(devices=3))
    claim = claim_of(launch)
    assert claim.keys() == {"requests"}
    alternatives = claim["requests"][0]["firstAvailable"]
    rules = [one["selectors"][0]["cel"]["expression"] for one in alternatives]
    assert len(rules) == 8
    assert [rule.rpartition(" in ")[2] for rule in rules[:2]] == ["[0, 1, 2]", "[3, 4, 5]"]


def test_the_native_plugin_gets_part_of_a_claimed_device_by_its_own_variable(cluster_of):
    harness = cluster_of([node("trn2.3xlarge")], slice_of(1))
    env = env_of(launch_of(harness, VLLM("org/model", cores=2, flavor="native")))
    assert (env["NEURON_VISIBLE_DEVICES"], env.get(VISIBLE)) == ("0-1", None)


def test_the_script_of_a_pod_makes_its_claim_too(cluster_of):
    launch = launch_of(cluster_of([node("inf2.xlarge")], slice_of(1)), server(cores=1))
    text = launch.as_script().partition("<<'END OF THE POD'\n")[2].removesuffix("END OF THE POD")
    template, pod = yaml.safe_load_all(text)
    (claim,) = pod["spec"]["resourceClaims"]
    assert template["metadata"] == {"name": claim["resourceClaimTemplateName"]}


def test_two_whole_devices_of_trn1_become_the_four_that_the_extension_takes(cluster_of):
    harness = cluster_of([node("trn1.32xlarge", devices=16)])
    launch = launch_of(harness, TGI("org/model", cores=4))
    assert launch.manifest.container["resources"]["limits"] == {DEVICES: "4"}
    assert env_of(launch)[VISIBLE] == "0-3"


def test_a_pod_with_spare_cores_shows_which_are_in_use():
    lines = ["visible=0", "used=1", "lnc=", "device=0 4 2", "device=1 5 2", "end="]
    grant = read_grant("".join(f"grant {line}\n" for line in lines), "node")
    assert (grant.cores, grant.spare) == ((8,), (9, 10, 11))


# The release check.


class Torus:
    """A trn1.32xlarge as the release check sees it. Its scheduler gives out only whole groups."""

    def __init__(self, taken, leaked, order):
        self.taken = set(taken)
        self.leaked = leaked
        self.order = order

    def place(self, request):
        """Returns a probe, which here is its grant."""
        size = request.amount
        groups = [request.device_ids]
        if not request.device_ids:
            firsts = [first for first in self.order if first % size == 0]
            groups = [range(first, first + size) for first in firsts if size in (1, 4, 8, 16)]
        for group in groups:
            if self.taken.isdisjoint(group):
                self.taken.update(group)
                return grant_of(group)
        return None

    def marks(self, _probe, grant):
        return {slot: slot == self.leaked for slot in grant.slots_of()}

    def as_cluster(self):
        return SimpleNamespace(
            grant_of=lambda probe: probe,
            driver=SimpleNamespace(fault_in=lambda *_: None),
            marks=self.marks,
            trusts_marks=bool,
            live_servers=lambda _: (),
            remove=lambda *_: None,
        )


def grant_of(devices, used=None):
    cores = tuple(2 * device + core for device in devices for core in (0, 1))
    nodes = tuple(Device(index, minor, 2) for index, minor in enumerate(devices))
    spare = cores[used:] if used else ()
    return Grant("node", nodes, 1, cores[:used], False, "2.28", spare)


@pytest.mark.parametrize("mechanism", [DEVICE_PLUGIN, DRA], ids=["device-plugin", "dra"])
@given(
    size=st.sampled_from([1, 4, 8, 16]),
    core=st.integers(0, 31),
    leaks=st.booleans(),
    neighbours=st.sets(st.integers(0, 15)),
    order=st.permutations(range(16)),
)
def test_probes_find_a_leak_on_any_device_that_no_neighbour_has(
    mechanism, size, core, leaks, neighbours, order
):
    device = core // 2
    first = device - device % size
    devices = range(first, first + size)
    neighbours -= {device}
    torus = Torus(neighbours, core if leaks else None, order)
    share = Share.of(Need(devices=size), Pool("trn1", mechanism=mechanism), "a test")
    # All but its first core are spare, and a leak counts there too.
    check = ReleaseCheck(torus.as_cluster(), "it", share, grant_of(devices, used=1), bool)
    check._start_probe = torus.place
    clean = "free" if neighbours.isdisjoint(devices) else "unverified"
    assert check.run(0).verdict == ("held" if leaks else clean)
