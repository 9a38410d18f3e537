"""Groups that are wider than one node, with real nginx and real Dynamo."""

import pytest
from support import dynamo
from support.cluster import WITH_NODES
from support.cluster_extras import second_node
from support.images import CHECKOUT

from pytest_neuron import Dynamo, Group, HTTPServer

pytestmark = pytest.mark.cluster


def nodes_of(cluster):
    """Of the pods that have cores."""
    pods = [pod for pod in cluster.pods() if "pytest-neuron/taker" in pod.annotations]
    return sorted(pod.node for pod in pods)


@pytest.fixture(scope="module")
def real(images, real_servers):
    return {
        "nginx": images.nginx(real_servers),
        "vllm": images.imitation("optimum"),
        "dynamo": dynamo.image_with_the_tokenizer(images, real_servers),
    }


@pytest.fixture(scope="module")
def second(_cluster, real, pytestconfig):
    join = pytestconfig.getoption("cluster_join")
    if not join:
        pytest.skip("needs --cluster-join (see ci/cluster.sh)")
    with second_node(_cluster, join, real.values()) as name:
        yield name


@pytest.mark.usefixtures("_compose")
def test_the_manual_s_replicas_behind_nginx(cluster, second, on_cluster, real):
    cluster.plant("one-device")
    variables = {"VLLM_IMAGE": real["vllm"], "NGINX_IMAGE": real["nginx"]}
    harness = on_cluster(WITH_NODES)
    spec = Group.from_compose(CHECKOUT / "examples/compose/replicas", variables=variables)
    group = harness.launch(spec)
    assert nodes_of(cluster) == [cluster.node, second]
    group.assert_loaded()
    group.assert_batch_size(4)
    group.assert_cores_in_use()
    assert len(group.lease.cores) == 4

    # What answers from now on has crossed from one node to the other.
    supervisors = zip(group, harness.backend.stacks[-1].supervisors, strict=True)
    pods = {name: supervisor.status.workload for name, supervisor in supervisors}
    near, far = "llm-a", "llm-b"
    if pods[far].state.node == pods["proxy"].state.node:
        near, far = far, near
    group[near].kill()
    group[near].assert_cores_released()
    for _ in range(2):
        assert group.generate("Hello").text
    hosts = pods["proxy"].read_file("/etc/hosts").decode()
    listed = [line.partition("#")[0] for line in hosts.splitlines()]
    assert [name for name in group if f" {name} " in "".join(listed)] == [far, "proxy"]


@pytest.mark.usefixtures("_no_probes")
def test_dynamo_s_prefill_and_decode(cluster, second, on_cluster, with_volume, real):
    def mocker(cores, batch_size):
        command = f"{dynamo.MOCKER} --max-num-seqs {batch_size}"
        return HTTPServer(command, image=real["dynamo"], cores=cores, load_timeout=120)

    harness = on_cluster(WITH_NODES, kube_template=with_volume)
    group = harness.launch(Dynamo(prefill=mocker(2, 1), decode=mocker(4, 8)))
    assert nodes_of(cluster) == [cluster.node, second]
    group.assert_loaded()
    group["prefill"].assert_batch_size(1)
    group["decode"].assert_batch_size(8)
    group.assert_cores_in_use()
    assert len(set(dynamo.workers_that_answer(group).values())) == 2
    group.stop()
    assert [group[name].exit_code for name in group] == [0, 0, 0]
