"""Groups as pods, and a job as a server's model, on a real cluster."""

import signal
import textwrap
import threading

import pytest
from support.cluster import WITH_NODES
from support.waiting import eventually

from pytest_neuron import VLLM, Group, HTTPServer, Job, JobError, LoadError
from pytest_neuron.runtimes.kubernetes import gathering

pytestmark = pytest.mark.cluster

FILE_SERVER = "python3 -u -m http.server {port} --directory /"


@pytest.fixture
def bare(cluster, images):
    return cluster.load(images.with_file_tools(images.bare))


@pytest.mark.usefixtures("_compose")
def test_a_compose_file_s_volumes_files_names_and_health_checks(
    cluster, on_cluster, with_volume, volume, bare, tmp_path
):
    text = f"""
        services:
          write:
            image: {bare}
            command: [sh, -c, "cat /note > /data/note"]
            volumes: [data:/data]
            configs: [note]
          Web_1:
            image: {bare}
            user: "65534"
            command: python3 -m http.server 8080 --directory /
            expose: [8080]
            volumes: [data:/data:ro]
            networks: {{front: {{aliases: [web.internal]}}}}
            healthcheck: {{test: "test -s /data/note", interval: 1s}}
            depends_on: {{write: {{condition: service_completed_successfully}}}}
        volumes: {{data: }}
        networks: {{front: }}
        configs: {{note: {{content: made}}}}
        """
    (tmp_path / "compose.yaml").write_text(textwrap.dedent(text))
    harness = on_cluster(kube_template=with_volume)
    group = harness.launch(Group.from_compose(tmp_path, "Web_1"))
    group.assert_loaded()
    assert group.get("/data/note").text == "made"
    hosts = group.get("/etc/hosts").text.split()
    assert {"Web_1", "web.internal", "localhost"} <= set(hosts)
    assert "write" not in hosts
    assert len(volume.folders()) == 1
    assert harness.end() == []
    assert (cluster.pods(), volume.folders(), harness.warnings) == ([], [], [])


def test_the_member_that_fails_is_named_and_later_stages_never_run(cluster, on_cluster):
    good = HTTPServer(FILE_SERVER, image=cluster.bare, ready_path="/", cores=1)
    bad = HTTPServer(["sh", "-c", "echo no such flag; exit 3"], port=1, image=cluster.bare, cores=0)
    with pytest.raises(LoadError, match="exited with code 3") as failed:
        on_cluster().launch(Group({"bad": bad}, {"later": good}))
    group = failed.value.server
    assert failed.value.member == "bad"
    assert (group["bad"].logs, group["later"].logs) == ("no such flag\n", "")
    assert cluster.pods() == []
    group.assert_cores_released()


def test_a_member_that_finds_no_node_is_named_and_none_runs(cluster, on_cluster):
    small = HTTPServer(FILE_SERVER, image=cluster.bare, ready_path="/", cores=2)
    wide = HTTPServer(FILE_SERVER, image=cluster.bare, ready_path="/", cores=3)
    with pytest.raises(LoadError, match="Insufficient") as failed:
        on_cluster(lease_timeout=0).launch(Group({"small": small}, {"wide": wide}))
    assert (failed.value.member, failed.value.diagnosis.cause) == ("small", "unschedulable")
    assert failed.value.server["wide"].logs == ""
    assert cluster.pods() == []


def test_a_part_is_given_back_in_time_though_no_rival_is_seen(cluster, on_cluster, monkeypatch):
    monkeypatch.setattr(gathering, "LONGEST_HOLD", 0.1)
    monkeypatch.setattr(gathering, "LOOK_FOR_RIVALS_EVERY", 0.3)
    monkeypatch.setattr(gathering, "SHORTEST_PAUSE", 0)
    wide = HTTPServer(FILE_SERVER, image=cluster.bare, ready_path="/", cores=3)
    harness = on_cluster(lease_timeout=3600)
    group = harness.launch(Group({"a": wide, "b": wide}), wait=False)
    placed = set()

    def has_tried_twice():
        placed.update(pod.name for pod in cluster.pods() if pod.node)
        return len(placed) > 1

    eventually(has_tried_twice)
    group.stop()
    group.assert_cores_released()
    assert cluster.pods() == []


@pytest.mark.usefixtures("_no_probes")
def test_two_runs_that_each_hold_half_both_get_their_turn(cluster, on_cluster, monkeypatch):
    monkeypatch.setattr(gathering, "LOOK_FOR_RIVALS_EVERY", 0.3)
    monkeypatch.setattr(gathering, "SHORTEST_PAUSE", 0.3)
    create_pod = gathering.Gathering._create_pod
    both_have_half = threading.Event()

    def create_in_step(self, launch):
        if self.pods:
            assert both_have_half.wait(120)
        return create_pod(self, launch)

    monkeypatch.setattr(gathering.Gathering, "_create_pod", create_in_step)
    half = HTTPServer(FILE_SERVER, image=cluster.bare, ready_path="/", cores=2)
    groups = []
    for _ in range(2):
        harness = on_cluster(lease_timeout=3600)
        groups.append(harness.launch(Group({"a": half, "b": half}), wait=False))
        eventually(lambda: sum(bool(pod.node) for pod in cluster.pods()) == len(groups))
    both_have_half.set()
    first, second = groups
    first.assert_loaded()
    assert second["a"].logs == ""
    first.stop(wait=False)
    second.assert_loaded()
    assert sorted(second.lease.cores) == [0, 1, 2, 3]


@pytest.mark.usefixtures("_no_probes")
def test_a_job_leaves_its_server_a_model_that_is_too_large_to_copy(
    cluster, on_cluster, with_volume, volume, images
):
    image = cluster.load(images.with_file_tools(images.imitation("nxdi")))
    script = "echo {} > {out}/config.json; python3 -c 'print(bytes(10**6))' > {out}/weights"
    harness = on_cluster(WITH_NODES, kube_template=with_volume)
    export = Job(["sh", "-c", script], image=image, cores=0)
    server = harness.launch(VLLM(export, image=image, cores=1, flavor="nxdi"))
    server.assert_loaded()
    weights = harness.supervisor.status.workload.read_file(f"{server.model}/weights")
    assert len(weights) > 4 * 10**6
    server.stop()
    assert volume.folders() == []


def test_a_job_that_fails_leaves_nothing_on_the_volume(
    cluster, on_cluster, with_volume, volume, bare
):
    export = Job(["sh", "-c", "echo half > {out}/weights; exit 3"], image=bare, cores=0)
    with pytest.raises(JobError, match="exited with code 3"):
        on_cluster(kube_template=with_volume).launch(VLLM(export, image=bare, cores=1))
    assert (cluster.pods(), volume.folders()) == ([], [])


def test_nothing_of_a_group_outlives_a_killed_run(cluster, cluster_runs, with_volume, volume, bare):
    cluster_runs.write(
        f"""
        from pytest_neuron.runtimes.kubernetes import anchor
        anchor.CREDIT = 6

        SCRIPT = "echo made > {{shared}}/file; echo written; exec sleep 600"
        LOADS = HTTPServer(["sh", "-c", SCRIPT], port=1, image="{bare}", cores=1)

        @pytest.mark.neuron(cores=2)
        def test_it(neuron_launch):
            group = neuron_launch(Group({{"loads": LOADS}}, {{"waits": LOADS}}), wait=False)
            group.wait_for_log("written")
            tell("started")
            hear("never")
        """
    )
    run = cluster_runs.start(f"--neuron-kube-template={with_volume}")
    cluster_runs.hear("started")
    assert (len(cluster.pods()), len(volume.folders())) == (3, 1)
    run.send_signal(signal.SIGKILL)
    eventually(lambda: not any(map(cluster.made, ("pods", "secrets", "jobs"))), 120)
    assert volume.folders() == []
