"""Claims, with the real scheduler and kubelet and a stand-in for AWS's DRA driver."""

import pytest
from support.cluster import GRID, SMALL, WITH_NODES
from support.waiting import eventually

from pytest_neuron import VLLM, HTTPServer, LoadError
from pytest_neuron.cli.cluster import check_cluster
from pytest_neuron.runtimes.kubernetes import pending, quota
from pytest_neuron.runtimes.kubernetes.manifest import PodManifest
from pytest_neuron.runtimes.kubernetes.mechanisms import DRA, Request

DEVICE_QUOTA = "neuron.aws.com.deviceclass.resource.k8s.io/devices"


def take(harness, cluster, device):
    """Starts a neighbour's pod on one device."""
    ours = harness.allocator.cluster
    manifest = PodManifest(ours, "neighbour", cluster.bare, ours.nodes.choose([]))
    manifest.run(["sleep", "600"])
    manifest.ask_for(Request(1, of_devices=True, device_ids=(device,)))
    manifest.submit(ours)
    return lambda: ours.watch.state(manifest.name).node


def idle(cluster, **fields):
    return HTTPServer("sleep 600", port=1, image=cluster.bare, **fields)


@pytest.mark.cluster(dra=GRID)
def test_devices_come_connected_around_a_neighbour_and_a_leak_is_seen_beside_another(
    cluster, on_cluster, monkeypatch
):
    harness = on_cluster(WITH_NODES, release_timeout=0)
    eventually(take(harness, cluster, 1))
    cluster.plant("leak")
    with_only_the_role = on_cluster()
    of_no_family = with_only_the_role.launch(idle(cluster, cores=3), wait=False)
    server = harness.launch(VLLM("org/model", image=cluster.vllm, flavor="nxdi", cores=8))
    assert server.lease.cores == tuple(range(16, 24))
    server.assert_cores_in_use()
    pod = with_only_the_role.supervisor.status.workload
    eventually(lambda: pod.grant)
    # It asked for two devices, since one might have had only two cores.
    assert (pod.grant.cores, pod.grant.spare) == ((8, 9, 10), (11, 12, 13, 14, 15))
    of_no_family.stop(wait=False)

    # It waits for a device of the server's, so no probe can have all four.
    is_placed = take(harness, cluster, 7)
    harness.supervisor.status.workload.stop(1, 60)
    eventually(is_placed)
    # The claim has been freed, or that pod would not have its device.
    monkeypatch.setattr(DRA, "lag", 0)
    (leak,) = harness.end()
    assert f"cores 16-19 of {cluster.node} is still marked" in leak


@pytest.mark.cluster(dra=SMALL)
@pytest.mark.usefixtures("_no_probes")
def test_a_claim_waits_for_a_quota_unless_in_vain_and_the_drivers_refusal_is_named(
    cluster, on_cluster, monkeypatch, request
):
    monkeypatch.setattr(pending, "TIME_FOR_AN_AUTOSCALER", 1)
    monkeypatch.setattr(pending, "TIME_FOR_A_DRIVER", 0)
    monkeypatch.setattr(pending, "_FIRST_LOOK_AT_EVENTS", 0.5)
    monkeypatch.setattr(quota, "TIME_TO_MAKE_ROOM", 0)
    admin = cluster.admin
    rule = {"metadata": {"name": "devices"}, "spec": {"hard": {DEVICE_QUOTA: "1"}}}
    admin.call("POST", admin.path("resourcequotas"), rule)
    request.addfinalizer(lambda: admin.call("DELETE", admin.path("resourcequotas")))
    eventually(lambda: admin.call("GET", admin.path("resourcequotas", "devices"))["status"])

    holder = on_cluster(WITH_NODES)
    holder.launch(idle(cluster, cores=1), wait=False)
    eventually(lambda: holder.allocator.cluster.grants)
    cluster.plant("refuse")
    harness = on_cluster(WITH_NODES)
    beside_its_own = holder.launch(idle(cluster, cores=1), wait=False)
    too_wide = on_cluster(WITH_NODES).launch(idle(cluster, devices=2), wait=False)
    server = harness.launch(idle(cluster, cores=1), wait=False)
    with pytest.raises(LoadError, match=r"(?s)quota-exceeded.*can never fit"):
        too_wide.assert_loaded()
    with pytest.raises(LoadError, match=r"(?s)quota-exceeded.*beside this worker's own"):
        beside_its_own.assert_loaded()
    eventually(lambda: "exceeded quota" in str(harness.supervisor.status.workload.pending(0)))
    admin.call("DELETE", admin.path("resourcequotas"))
    with pytest.raises(LoadError, match=r"(?s)admission-refused.*stand-in was told to refuse"):
        server.assert_loaded()


@pytest.mark.cluster(dra=SMALL)
def test_a_leak_is_seen_though_the_node_prepares_the_probes_claim_only_at_its_second_try(
    cluster, on_cluster
):
    cluster.plant("leak")
    harness = on_cluster(WITH_NODES, release_timeout=0)
    harness.launch(VLLM("org/model", image=cluster.vllm, flavor="nxdi", cores=2))
    cluster.plant("refuse-once")
    (leak,) = harness.end()
    assert "is still marked" in leak


@pytest.mark.cluster(dra=SMALL)
def test_the_doctor_finds_dra_with_and_without_the_nodes(cluster, on_cluster):
    def findings(*context):
        checks = check_cluster(on_cluster(*context).settings, None)
        return {check.name: (check.status, check.detail) for check in checks}

    seen = findings(WITH_NODES)
    assert seen["DRA driver"] == ("ok", "inf2.24xlarge: 1 node, 4 cores")
    assert {status for status, _ in seen.values()} == {"ok"}
    unseen = findings()
    assert unseen["pod"][0] == "ok"
    assert unseen["devices"][1].endswith("pods will ask the DRA driver")
