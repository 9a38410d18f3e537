"""Whole pytest runs on a real cluster."""

import shutil
import signal

import pytest
from support.cluster import SMALL, WITH_NODES
from support.images import CHECKOUT
from support.waiting import eventually

from pytest_neuron.runtimes.kubernetes.nodes import SIMULATED

pytestmark = pytest.mark.cluster


@pytest.fixture
def churn(cluster, cluster_runs, template):
    """Runs the example on a node with one device."""
    shutil.copy(CHECKOUT / "examples/test_pod_churn.py", cluster_runs.pytester.path)
    cluster.plant("one-device")
    slow = template({"env": [{"name": "NEURON_SIM_LOAD_SECONDS", "value": "1"}]})
    return lambda *flags: cluster_runs.report(f"--neuron-kube-template={slow}", *flags)


def test_churn_passes_on_a_healthy_node(churn):
    result, report = churn("--neuron-require")
    assert result.ret == 0
    assert report["simulated"]
    assert [server["cores"] for server in report["servers"]] == [[0], [1], [1], [1], [1]]
    assert {server["release"] for server in report["servers"]} == {"free"}


def test_churn_catches_a_leaked_core(cluster, churn):
    cluster.plant("leak")
    result, report = churn("--neuron-release-timeout=0")
    result.stdout.fnmatch_lines(["E *did not release core 1*", "*is still marked by the driver*"])
    assert "double-booked" not in result.stdout.str()
    assert report["leaks"]


def test_churn_catches_a_core_that_was_given_out_twice(cluster, churn):
    cluster.plant("same-core")
    result, report = churn("--neuron-release-timeout=0")
    result.stdout.fnmatch_lines(
        ["*cause: *cores-double-booked*", "*core 0 of * was given to pod * while pod * had it*"]
    )
    assert not report["leaks"]


def test_workers_share_the_cluster_and_what_no_node_can_do_skips(cluster, cluster_runs):
    cluster.patch_node({"metadata": {"labels": {SIMULATED: "true"}}})
    cluster_runs.write(
        """
        ONE = VLLM("org/one", cores=2, flavor="nxdi")

        @pytest.mark.neuron_server(ONE)
        @pytest.mark.parametrize("again", range(3))
        def test_shared(neuron_server, again):
            tell("one", neuron_server.lease.cores)
            assert set(hear("two")).isdisjoint(neuron_server.lease.cores)

        @pytest.mark.neuron(cores=2, family="inf2")
        def test_beside_it(neuron_launch):
            tell("two", neuron_launch(VLLM("org/two", cores=2)).lease.cores)
            hear("one")

        @pytest.mark.neuron_server(VLLM("org/wide", cores=8))
        def test_wide(): pass

        @pytest.mark.neuron(family="trn1")
        def test_other_family(neuron_launch): pass

        @pytest.mark.neuron(real=True)
        def test_real(neuron_launch): pass

        def test_in_pytest(neuron_lease): pass
        """
    )
    result, report = cluster_runs.report("-n2", "-rs", *cluster.flags(WITH_NODES), apart=True)
    result.assert_outcomes(passed=4, skipped=4)
    result.stdout.fnmatch_lines_random(
        [
            "SIMULATED Kubernetes (inf2.24xlarge), in with-nodes/*",
            "*8 cores; the largest node, inf2.24xlarge, has 4 cores",
            "*on trn1; the cluster has inf2.24xlarge",
            "*needs real Neuron hardware*",
            "*it uses cores on pytest's own machine*",
        ]
    )
    assert [server["release"] for server in report["servers"]] == ["free", "free"]


def test_a_fixtures_pod_is_not_taken_for_one_of_the_tests_family(cluster, cluster_runs):
    cluster_runs.write(
        f"""
        @pytest.fixture(scope="module")
        def server(neuron_factory):
            command = "python3 -m http.server {{port}}"
            spec = HTTPServer(command, image="{cluster.bare}", ready_path="/", cores=1)
            return neuron_factory(spec)

        def test_anywhere(server): pass

        @pytest.mark.neuron(family="trn1")
        def test_on_trn1(server): pass
        """
    )
    result, _ = cluster_runs.report()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*has family=trn1, but fixture server launched * earlier test*"])


@pytest.mark.cluster(dra=SMALL)
def test_the_cluster_cleans_up_after_a_run_that_was_killed(cluster, cluster_runs):
    """Under DRA, where a run makes the most kinds of object."""
    cluster_runs.write(
        f"""
        from pytest_neuron.runtimes.kubernetes import anchor
        anchor.CREDIT = 8

        @pytest.mark.neuron(cores=8)
        def test_it(neuron_launch):
            for cores in (1, 7):  # one runs, and one waits for ever
                env = {{"HF_TOKEN": "not-a-real-token"}}
                spec = HTTPServer("sleep 600", port=1, image="{cluster.bare}", cores=cores, env=env)
                neuron_launch(spec, wait=False)
            tell("started")
            hear("never")
        """
    )
    run = cluster_runs.start()
    cluster_runs.hear("started")
    eventually(lambda: any(pod.is_running for pod in cluster.pods()))
    eventually(lambda: cluster.made("jobs")[0]["spec"]["activeDeadlineSeconds"] > 8)
    assert len(cluster.pods()) == 2
    eventually(lambda: len(cluster.claims()) == 2)
    run.send_signal(signal.SIGKILL)
    resources = ("pods", "secrets", "resourceclaimtemplates", "jobs")
    eventually(lambda: not (any(map(cluster.made, resources)) or cluster.claims()), 120)


def test_the_doctor(cluster, cluster_runs, monkeypatch):
    monkeypatch.setattr(type(cluster_runs), "flags", [])
    well = cluster_runs.command("doctor", *cluster.flags(WITH_NODES))
    assert well.returncode == 0, well.stdout + well.stderr
    assert "ok   rights" in well.stdout
    assert "inf2.24xlarge: 1 node, 4 cores" in well.stdout
    elsewhere = cluster_runs.command("doctor", *cluster.flags(), "--neuron-kube-namespace=default")
    assert elsewhere.returncode == 1
    assert "may not create pods, " in elsewhere.stdout
    assert "warn devices" in elsewhere.stdout
