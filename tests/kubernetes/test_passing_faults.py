"""Faults that pass are tried again, and one that lasts is named and never blamed on a server."""

import contextlib
import socket
from types import SimpleNamespace

import pytest
from support.api_server import CLOSE, HANG_UP, LISTEN, SILENCE, Messages, refusal
from support.waiting import eventually

from pytest_neuron import VLLM, Group, HTTPServer, LoadError
from pytest_neuron.core.readiness import Failure
from pytest_neuron.core.values import Need
from pytest_neuron.runtimes.kubernetes import anchor, pending, quota, release, retries, workload
from pytest_neuron.runtimes.kubernetes import cluster as cluster_module
from pytest_neuron.runtimes.kubernetes import connection as connection_module
from pytest_neuron.runtimes.kubernetes import forward as forward_module
from pytest_neuron.runtimes.kubernetes.connection import ClusterError, Connection
from pytest_neuron.runtimes.kubernetes.forward import Forward
from pytest_neuron.runtimes.kubernetes.grant import Device, Grant
from pytest_neuron.runtimes.kubernetes.mechanisms import DRA
from pytest_neuron.runtimes.kubernetes.pool import Pool
from pytest_neuron.runtimes.kubernetes.share import Share
from pytest_neuron.runtimes.kubernetes.watch import PodState, Watch

THROTTLED = refusal(429, "Too many requests, please try again later.")
NO_CERTIFICATE = refusal(500, "error dialing backend: remote error: tls: internal error")
EXISTS = refusal(409, "it already exists", "AlreadyExists")
PASSING = {
    "throttled": THROTTLED,
    "busy": refusal(503),
    "new-node": NO_CERTIFICATE,
    "lost": HANG_UP,
    "expired": refusal(401, "Unauthorized"),
    "conflict": refusal(409, "the object has been modified; please apply your changes"),
}
SUCCESS = b'\3{"status": "Success"}'
VERSION = {"resourceVersion": "1"}
NO_PODS = {"items": [], "metadata": VERSION}
SERVER = HTTPServer("serve {port}", image="registry.example/server:1", cores=1)


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(retries, "_LONGEST_PAUSE", 0.01)
    monkeypatch.setattr(retries, "LITTLE_PATIENCE", 60)


@pytest.fixture
def connection(api):
    with contextlib.closing(Connection("it", "tests")) as opened:
        yield opened


def made(body):
    return body | {"metadata": body["metadata"] | {"uid": "1"}}


def running(body):
    container = {"name": "main", "state": {"running": {"startedAt": "then"}}}
    spec = body["spec"] | {"nodeName": "node"}
    return made(body) | {"spec": spec, "status": {"containerStatuses": [container]}}


@pytest.fixture
def admitting(api):
    """The scripted server takes whatever is made, and its watch tells nothing."""
    api.script |= {"POST": [made], "GET pods": [NO_PODS], "WATCH": [SILENCE], "GET log": [SILENCE]}
    return api


def diagnosis_of(harness, spec):
    with pytest.raises(LoadError) as caught:
        harness.launch(spec)
    return caught.value.diagnosis


# The policy.


@pytest.mark.parametrize("fault", PASSING)
def test_every_sort_of_call_outlasts_a_passing_fault(api, connection, fault):
    faults = [PASSING[fault]] * 2
    api.script["POST secrets"] = [*faults, {"made": True}]
    api.script["GET log"] = [*faults, "text"]
    api.script["GET exec"] = [*faults, Messages([b"\1printed", SUCCESS])]
    api.script["GET portforward"] = [*faults, Messages([b"\0\0\0", b"\0hello", CLOSE])]
    assert connection.create("secrets", {"metadata": {}}) == {"made": True}
    assert connection.stream(connection.path("pods", "it", "log"), 60).data == b'"text"'
    assert connection.run("it", ["true"]).data == b"printed"
    forward = Forward(connection, "it", 80, lambda: False)
    with contextlib.closing(forward), socket.create_connection(("127.0.0.1", forward.port)) as peer:
        assert peer.recv(5) == b"hello"
    assert connection.outages == {}


@pytest.mark.parametrize("status", [400, 403, 404, 422])
def test_a_refusal_of_the_call_itself_is_not_repeated(api, connection, status):
    api.script["POST pods"] = [refusal(status), {}]
    with pytest.raises(ClusterError, match="refused POST"):
        connection.create("pods", {"metadata": {}})


def test_the_clusters_own_pause_is_kept_within_the_callers_time(api, connection, monkeypatch):
    pauses = []
    monkeypatch.setattr(connection.retries._closed, "wait", pauses.append)
    api.script["GET it"] = [refusal(429, Retry_After="7"), refusal(429, Retry_After="900"), {}]
    with pytest.raises(ClusterError, match="tried 2 times"):
        connection.call("GET", "/it", patience=600)
    assert pauses == [7]


def test_a_creation_stays_in_doubt_after_a_later_refusal(api, connection):
    api.script["POST pods"] = [HANG_UP, refusal(403)]
    with pytest.raises(ClusterError) as caught:
        connection.create("pods", {"metadata": {}})
    assert caught.value.is_in_doubt


def test_a_command_that_was_cut_off_starts_afresh(api, connection):
    api.script["GET exec"] = [Messages([b"\1the first half"]), Messages([b"\1whole", SUCCESS])]
    assert connection.run("it", ["cat"]).data == b"whole"


@pytest.mark.parametrize(
    ("messages", "gap", "is_blamed", "is_reset"),
    [
        pytest.param([], 0, True, True, id="cut before the reply"),
        pytest.param([b"\0half"], 3600, True, True, id="cut in the reply"),
        pytest.param([b"\0whole"], 0, False, True, id="cut when idle"),
        pytest.param([CLOSE], 3600, False, False, id="the server hangs up"),
    ],
)
def test_a_request_that_is_cut_off_is_blamed_on_the_cluster_and_not_repeated(
    api, connection, monkeypatch, messages, gap, is_blamed, is_reset
):
    monkeypatch.setattr(forward_module, "_LONGEST_GAP_IN_AN_ANSWER", gap)
    api.script["GET portforward"] = [Messages([b"\0\0\0", LISTEN, *messages])]
    forward = Forward(connection, "it", 80, lambda: False)
    with contextlib.closing(forward), socket.create_connection(("127.0.0.1", forward.port)) as peer:
        peer.sendall(b"request")
        with pytest.raises(ConnectionResetError) if is_reset else contextlib.nullcontext():
            while peer.recv(100):
                pass
    assert bool(forward.refusal and forward.refusal.is_passing) == is_blamed
    assert len(api.queries["GET portforward"]) == 1


def test_a_handshake_that_gets_no_answer_ends(api, connection, monkeypatch):
    monkeypatch.setattr(connection_module, "_LEAST_TIMEOUT", 0.01)
    api.script["GET exec"] = [SILENCE]
    with pytest.raises(ClusterError, match="gave no answer"):
        connection.run("it", ["true"], patience=0)


def test_a_pod_that_has_ended_is_not_waited_for(api, connection):
    api.script["GET exec"] = [NO_CERTIFICATE, Messages([SUCCESS])]
    assert "tls: internal error" in connection.run("it", ["true"], is_moot=lambda: True).problem


def test_a_replaced_token_is_read(api, connection, tmp_path):
    (tmp_path / "kubeconfig").write_text(api.kubeconfig({"token": "renewed"}))
    api.script["GET it"] = [refusal(401), {}]
    connection.call("GET", "/it")
    assert api.tokens == ["Bearer not-a-real-token", "Bearer renewed"]


@pytest.mark.parametrize("forgotten", [refusal(410), {"type": "ERROR", "object": {"code": 410}}])
def test_a_watch_that_the_cluster_has_forgotten_lists_again(api, connection, forgotten):
    later = {"items": [{"metadata": {"name": "new"}}], "metadata": {"resourceVersion": "9"}}
    api.script |= {"GET pods": [NO_PODS, THROTTLED, later], "WATCH": [forgotten, SILENCE]}
    with contextlib.closing(Watch(connection, "ours")) as watch:
        watch.start()
        eventually(lambda: len(api.queries["WATCH pods"]) == 2)
        assert [state.name for state in watch.states()] == ["new"]
    assert api.queries["WATCH pods"][1]["resourceVersion"] == ["9"]


# A run's objects.


def test_what_was_made_with_no_answer_is_not_made_twice(admitting, on_api):
    admitting.script["POST jobs"] = [HANG_UP, EXISTS]
    admitting.script["POST pods"] = [HANG_UP, EXISTS]
    admitting.script["PATCH"] = [{"metadata": {"uid": "of-the-first"}}]
    cluster = on_api().allocator.cluster
    cluster.create_pod({"metadata": {"name": "it"}, "spec": {}})
    jobs, pods = admitting.bodies["POST jobs"], admitting.bodies["POST pods"]
    assert jobs[0]["metadata"]["name"] == jobs[1]["metadata"]["name"]
    assert pods[1]["metadata"]["ownerReferences"][0]["uid"] == "of-the-first"
    assert not cluster.watch.state("it").has_ended


def test_the_owning_job_passes_the_policies_that_the_pods_pass(admitting, on_api, template):
    admitting.script["POST pods"] = [refusal(403)]
    container = {"resources": {"requests": {"cpu": "1"}}, "securityContext": {"runAsUser": 7}}
    diagnosis_of(on_api(kube_template=template(container)), SERVER)
    (job,) = admitting.bodies["POST jobs"]
    (never_run,) = job["spec"]["template"]["spec"]["containers"]
    assert never_run == container | {"name": "main", "image": SERVER.image}


def test_retries_that_run_out_are_the_cause(admitting, on_api, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE", 0)
    admitting.script["POST pods"] = [THROTTLED]
    diagnosis = diagnosis_of(on_api(), SERVER)
    assert (diagnosis.cause, diagnosis.category) == ("cluster-unavailable", "infrastructure")
    assert "Too many requests" in diagnosis.evidence


def test_an_image_out_of_reach_is_not_said_to_lack_python_nor_remembered(
    admitting, on_api, monkeypatch
):
    monkeypatch.setattr(retries, "PATIENCE", 0)
    admitting.script |= {"POST pods": [running], "GET exec": [NO_CERTIFICATE]}
    harness = on_api()
    for _ in range(2):
        diagnosis = diagnosis_of(harness, VLLM("org/model", image="it", cores=1))
        assert diagnosis.cause == "cluster-unavailable"
        assert "tls: internal error" in diagnosis.evidence
    assert len(admitting.bodies["POST pods"]) == 2


# A pod that runs.


@pytest.fixture
def one_pod(admitting):
    """Pods run at once, and show their cores. Their ports take no connection."""
    facts = ("visible=0", "lnc=", "device=0 0 2", "end=")
    grant = "".join(f"grant {fact}\n" for fact in facts).encode()
    admitting.script |= {"POST pods": [running], "GET exec": [Messages([b"\1" + grant, SUCCESS])]}
    return admitting


@pytest.mark.slow
def test_a_server_that_is_out_of_reach_is_not_called_slow(one_pod, on_api, monkeypatch):
    one_pod.script |= {"GET portforward": [NO_CERTIFICATE], "DELETE": [refusal(503)]}
    harness = on_api(release_timeout=0)
    server = harness.launch(SERVER, wait=False)
    eventually(lambda: harness.allocator.cluster.grants)
    one_pod.script["GET exec"] = [NO_CERTIFICATE]
    eventually(lambda: harness.allocator.cluster.connection.outages)
    monkeypatch.setattr(retries, "PATIENCE", 0)
    monkeypatch.setattr(workload, "LITTLE_PATIENCE", 0)
    monkeypatch.setattr(workload, "_LONGEST_EXIT_LAG", 0)
    harness.launched.load_timeout = 0
    with pytest.raises(LoadError, match="tls: internal error") as caught:
        server.assert_loaded()
    assert caught.value.diagnosis.cause == "cluster-unavailable"


def test_expired_credentials_are_no_leak_and_the_pod_goes_after_them(one_pod, on_api, monkeypatch):
    monkeypatch.setattr(retries, "LITTLE_PATIENCE", 0)
    one_pod.script["DELETE"] = [refusal(401, "Unauthorized")]
    harness = on_api()
    harness.launch(SERVER, wait=False)
    eventually(lambda: harness.allocator.cluster.grants)
    monkeypatch.setattr(cluster_module, "LITTLE_PATIENCE", 0.01)
    stopped = harness.supervisor.stop()
    assert stopped.verdict == "unverified"
    assert "Renew the context's credentials" in stopped.explain()
    deleted = []
    one_pod.script["DELETE"] = [lambda _: deleted.append(True) or {}]
    eventually(lambda: deleted)


def test_nor_are_they_a_leak_of_a_member_that_never_ran(admitting, on_api, monkeypatch):
    monkeypatch.setattr(retries, "LITTLE_PATIENCE", 0)
    admitting.script["DELETE"] = [refusal(401, "Unauthorized")]
    harness = on_api()
    harness.launch(Group({"a": SERVER}), wait=False)
    eventually(lambda: harness.allocator.cluster.watch.states())
    stopped = harness.supervisor.stop()
    assert stopped.verdict == "unverified"
    assert "Renew the context's credentials" in stopped.explain()


@pytest.mark.parametrize(
    ("credit", "cause", "words"),
    [(3600, "evicted", "not by the plugin"), (0, "cluster-unavailable", "Renew the context's")],
)
def test_a_pod_that_went_for_want_of_heartbeats_is_not_called_evicted(
    one_pod, on_api, monkeypatch, credit, cause, words
):
    monkeypatch.setattr(retries, "LITTLE_PATIENCE", 0)
    monkeypatch.setattr(anchor, "_ROUNDING", anchor.CREDIT - credit)
    one_pod.script |= {"PATCH": [refusal(401, "Unauthorized")], "GET log": [refusal(404)]}
    harness = on_api(release_timeout=0)
    server = harness.launch(HTTPServer("serve {port}", image="it", cores=0), wait=False)
    cluster = harness.allocator.cluster
    cluster.anchor.reference()  # a heartbeat, if one is overdue
    (state,) = cluster.watch.states()
    cluster.watch._take("DELETED", state.pod | {"metadata": state.pod["metadata"] | VERSION})
    with pytest.raises(LoadError, match=words) as caught:
        server.assert_loaded()
    assert caught.value.diagnosis.cause == cause


def test_no_pod_is_given_to_an_owner_that_has_lapsed(admitting, on_api, monkeypatch):
    owner = on_api().allocator.cluster.anchor
    first = owner.reference()
    monkeypatch.setattr(anchor, "_ROUNDING", anchor.CREDIT)
    admitting.script["PATCH"] = [{}, refusal(404)]
    assert owner.reference() == first
    assert owner.reference()["name"] != first["name"]


@pytest.mark.slow
def test_a_test_that_fails_in_an_outage_has_that_cause(one_pod, runs, monkeypatch):
    one_pod.script |= {"GET portforward": [THROTTLED], "DELETE": [refusal(503)]}
    one_pod.script["POST resourceclaimtemplates"] = [refusal(404)]
    monkeypatch.setattr(workload, "LITTLE_PATIENCE", 0)
    flags = ["--neuron-runtime=kubernetes", "--neuron-kube-context=it"]
    monkeypatch.setattr(type(runs), "flags", [*flags, "--neuron-kube-namespace=tests"])
    monkeypatch.setattr(retries, "PATIENCE", 0)
    runs.write(
        """
        @pytest.mark.neuron(cores=1)
        def test_it(neuron_launch):
            import requests
            spec = HTTPServer("serve {port}", image="it", cores=1)
            requests.get(neuron_launch(spec, wait=False).url, timeout=60)
        """
    )
    result, report = runs.report("--neuron-release-timeout=0")
    result.stdout.fnmatch_lines(["*could not be reached*", "*Too many requests*"])
    (test,) = report["tests"]
    assert (test["cause"], test["category"]) == ("cluster-unavailable", "infrastructure")
    assert not report["leaks"]


# The wait for a pod.


def waiting(reason, message):
    container = {"name": "main", "state": {"waiting": {"reason": reason, "message": message}}}
    pod = {"spec": {"nodeName": "node"}, "status": {"containerStatuses": [container]}}
    return PodState(pod)


@pytest.mark.parametrize(
    "state",
    [
        waiting("ErrImagePull", "429 Too Many Requests - Server message: toomanyrequests"),
        waiting("ErrImagePull", "pull QPS exceeded"),
        waiting("ErrImagePull", "unexpected status: 503 Service Unavailable"),
        waiting("ImagePullBackOff", 'Back-off pulling image "it"'),
    ],
)
def test_a_pull_that_may_yet_succeed_is_left_to_the_kubelet_for_a_time(state, monkeypatch):
    wait = pending.Wait(None, 3600, 3600)
    assert wait.judge(state).phase == pending.CREATING
    monkeypatch.setattr(pending, "TIME_FOR_THE_KUBELET", -1)
    with pytest.raises(Failure, match="of trying") as caught:
        wait.judge(state)
    assert caught.value.evidence.endswith(state.container("waiting")["message"])


@pytest.mark.parametrize(
    "state",
    [
        waiting("ErrImagePull", 'failed to resolve reference "it:429": not found'),
        waiting("ImagePullBackOff", 'Back-off pulling image "it": ErrImagePull: 403 Forbidden'),
    ],
)
def test_a_refused_pull_fails_at_once(state):
    with pytest.raises(Failure, match="could not get its image"):
        pending.Wait(None, 3600, 3600).judge(state)


@pytest.mark.parametrize(
    ("reason", "message"),
    [
        ("CreateContainerConfigError", "failed to sync secret cache: timed out waiting"),
        ("CreateContainerError", "context deadline exceeded"),
        ("CreateContainerError", 'failed to reserve container name "main_it_0"'),
    ],
)
def test_a_busy_node_is_given_time_and_the_template_is_not_blamed(reason, message, monkeypatch):
    wait = pending.Wait(None, 3600, 3600)
    assert wait.judge(waiting(reason, message)).words == f"{reason}: {message}"
    monkeypatch.setattr(pending, "TIME_FOR_THE_KUBELET", -1)
    with pytest.raises(Failure, match="of trying") as caught:
        wait.judge(waiting(reason, message))
    assert caught.value.cause == "cluster-unavailable"


def test_a_missing_secret_fails_at_once():
    state = waiting("CreateContainerConfigError", 'secret "token" not found')
    with pytest.raises(Failure) as caught:
        pending.Wait(None, 3600, 3600).judge(state)
    assert caught.value.cause == "pod-not-created"


def test_a_pod_that_cannot_be_watched_is_not_called_unschedulable(monkeypatch):
    monkeypatch.setattr(pending, "TIME_FOR_AN_AUTOSCALER", -1)
    state = PodState({"spec": {}}, outage=ClusterError("no answer"))
    wait = pending.Wait(SimpleNamespace(), 0, 0)
    assert [wait.judge(state).words for _ in range(2)] == ["no answer"] * 2
    monkeypatch.setattr(retries, "PATIENCE", -1)
    with pytest.raises(Failure) as caught:
        wait.judge(state)
    assert caught.value.cause == "cluster-unavailable"


def test_a_probe_whose_claim_is_held_back_says_so(admitting, on_api, monkeypatch):
    monkeypatch.setattr(pending, "TIME_FOR_AN_AUTOSCALER", 0)
    monkeypatch.setattr(release, "_TIME_TO_START", 0)
    event = {"reason": "FailedResourceClaimCreation", "message": "exceeded quota: devices"}
    admitting.script["GET events"] = [{"items": [event]}]
    share = Share.of(Need(devices=1), Pool("inf2", mechanism=DRA), "a test")
    grant = Grant("node", (Device(0, 0, 2),), 1, (0, 1), False, None)
    cluster = on_api().allocator.cluster
    monkeypatch.setattr(cluster, "remove", lambda *_: None)
    check = release.ReleaseCheck(cluster, "it", share, grant, bool)
    assert "exceeded quota: devices" in check.run(0).explain()


def test_a_pod_that_waits_for_a_quota_is_not_made_after_its_stop(admitting, on_api, monkeypatch):
    monkeypatch.setattr(quota, "_FIRST_PAUSE", 0.001)
    words = "exceeded quota: it, requested: pods=1, used: pods=3, limited: pods=3"
    admitting.script["POST pods"] = [refusal(403, words)]
    harness = on_api()
    server = harness.launch(SERVER, wait=False)
    eventually(lambda: len(admitting.bodies["POST pods"]) > 2)
    server.stop()
    server.assert_cores_released()
    (turn,) = harness.allocator.cluster._turns.values()
    assert not turn._thread.is_alive()
