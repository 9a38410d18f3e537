"""What needs no pod: settings, templates, nodes, manifests, and the reading of what pods say."""

import dataclasses
import functools
import re
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import urllib3
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support.images import CHECKOUT

from pytest_neuron import TGI, VLLM, Group, HTTPServer, Job, LoadError
from pytest_neuron.cli.cluster import RIGHTS
from pytest_neuron.core.log import Log
from pytest_neuron.core.readiness import Failure
from pytest_neuron.core.values import Constraints, Need
from pytest_neuron.errors import EngineError, InputError, NoEvidence, Unsuitable
from pytest_neuron.runtimes.kubernetes import deadlock, pending, retries, runtime, troubles
from pytest_neuron.runtimes.kubernetes.connection import ClusterError
from pytest_neuron.runtimes.kubernetes.families import INSTANCE_TYPE
from pytest_neuron.runtimes.kubernetes.grant import read_grant
from pytest_neuron.runtimes.kubernetes.images import Contents
from pytest_neuron.runtimes.kubernetes.logs import LogReader
from pytest_neuron.runtimes.kubernetes.mechanisms import DRA
from pytest_neuron.runtimes.kubernetes.mechanisms.device_plugin import DEVICES
from pytest_neuron.runtimes.kubernetes.nodes import Node, Nodes
from pytest_neuron.runtimes.kubernetes.pool import Pool
from pytest_neuron.runtimes.kubernetes.room import Room
from pytest_neuron.runtimes.kubernetes.template import Template
from pytest_neuron.runtimes.kubernetes.watch import PodState
from pytest_neuron.serving.reuse import fingerprint_of
from pytest_neuron.util.redaction import Redactor, SecretText, redact

FLAGS = ("--neuron-runtime=kubernetes", "--neuron-kube-context=it", "--neuron-kube-namespace=tests")
MIXED = [
    Node("a", "inf1.xlarge", 4, 1, 4, False),
    Node("b", "inf2.xlarge", 2, 1, 2, False),
    Node("c", "trn1n.32xlarge", 32, 16, 32, False),
]


@pytest.fixture
def kubeconfig(tmp_path, monkeypatch):
    """Writes one whose cluster is a closed port on loopback."""
    monkeypatch.setattr(retries, "LITTLE_PATIENCE", 0)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        cluster = {"server": f"https://127.0.0.1:{closed.getsockname()[1]}"}

        def write(user=None):
            config = {
                "current-context": "it",
                "clusters": [{"name": "it", "cluster": cluster}],
                "users": [{"name": "it", "user": user or {"token": "not-a-real-token"}}],
                "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            }
            (tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))

        write()
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        yield write


@pytest.fixture
def prepare(kubeconfig, harness_for, monkeypatch):
    """Prepares a spec for a cluster of `MIXED` nodes, and gives the pod that would be made."""
    monkeypatch.setattr(Nodes, "read", lambda *_: Nodes(MIXED))
    monkeypatch.setattr(runtime, "look_into", lambda *_: Contents("id", env={"BUILT_IN": "1"}))

    def prepare(spec, families=(), **settings):
        harness = harness_for(
            runtime="kubernetes", kube_context="it", kube_namespace="tests", **settings
        )
        stack = harness.open(spec, families=families)
        (supervisor,) = stack.prepare(spec)
        return supervisor.launch.build(supervisor.log.redact)

    return prepare


# Settings.


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (FLAGS[:1], "The current context is never used, because it may be production."),
        (FLAGS[:2], "needs --neuron-kube-context and --neuron-kube-namespace*"),
        ((*FLAGS, "--neuron-kube-namespace=../x"), "expected a namespace's name*"),
        ((*FLAGS, "--neuron-kube-context=other"), "has no context other; it has it"),
        ((*FLAGS, "--neuron-devices=0"), "--neuron-devices is about this machine's cores*"),
        ((*FLAGS, "--neuron-keep"), "no pod outlives its run*"),
        (FLAGS, "the cluster it gave no answer*Check that this machine reaches https://127.0.0.1*"),
    ],
)
def test_a_mistake_is_one_line(pytester, kubeconfig, flags, complaint):
    result = pytester.runpytest(*flags)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"ERROR: *{complaint}"])


def test_a_failed_login_is_not_passed_over(pytester, kubeconfig):
    program = {"command": "sh", "args": ["-c", "echo the session has expired >&2; exit 1"]}
    kubeconfig({"exec": {"apiVersion": "client.authentication.k8s.io/v1beta1", **program}})
    result = pytester.runpytest(*FLAGS)
    result.stderr.fnmatch_lines(["*context it got no credentials*the session has expired*"])


def test_what_the_extra_installs_is_named(pytester, kubeconfig, monkeypatch):
    monkeypatch.setitem(sys.modules, "kubernetes", None)
    extra = re.search(r'(?m)^kubernetes = \["(.*)"\]', (CHECKOUT / "pyproject.toml").read_text())[1]
    assert f"pip install '{extra}'" in pytester.runpytest(*FLAGS).stderr.str()


def test_the_doctor_asks_for_just_the_rights_of_the_role():
    role = next(yaml.safe_load_all((CHECKOUT / "ci/kubernetes-role.yaml").read_text()))
    granted = {}
    for rule in role["rules"]:
        granted |= dict.fromkeys(rule["resources"], (*rule["apiGroups"], tuple(rule["verbs"])))
    assert granted == RIGHTS | DRA.rights


def test_the_docs_list_every_cause():
    text = (CHECKOUT / "docs/guides/kubernetes.md").read_text()
    assert [cause for cause in troubles.CAUSES if f"| `{cause}` |" not in text] == []


# The template.


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("kind: Deployment\nspec: {}", "it is a Deployment; give a Pod"),
        ("nodeSelector: {a: b}", "unknown field `nodeSelector`"),
        ("", "Expected `object`"),
        ("spec: {containers: [{}, {}]}", "several containers"),
        ("spec: {containers: [{env: {A: b}}]}", r"Expected `array`.*containers\[0\].env"),
        ("spec: {resourceClaims: [{}], containers: [{resources: {claims: [{}]}}]}", "its own"),
        ("spec: {hostPID: true}", "hostPID is refused"),
        ("spec: {containers: [{args: [x]}]}", "args is refused"),
        ("spec: {containers: [{resources: {limits: {aws.amazon.com/neuron: 1}}}]}", "its own"),
    ],
)
def test_a_bad_template_is_refused(tmp_path, text, complaint):
    (tmp_path / "pod.yaml").write_text(text)
    with pytest.raises(InputError, match=complaint):
        Template.read(tmp_path / "pod.yaml")


def test_a_template_as_editors_and_kubectl_save_it(tmp_path):
    text = "---\r\nmetadata:\r\n  creationTimestamp: null\r\nspec:\r\n  priority: 5\r\n"
    text += "  volumes:\r\n  containers:\r\n  - name: x\r\n    resources: {}\r\nstatus: {}\r\n"
    (tmp_path / "pod.yaml").write_text(text, encoding="utf-16")
    assert Template.read(tmp_path / "pod.yaml").pod()["spec"]["priority"] == 5


@pytest.mark.parametrize(
    ("spec", "unknown"),
    [
        ("volumes: [{name: m, persistentVolumeClaim: {claimName: m}}]", ["volume m"]),
        ("volumes: [{name: m, hostPath: {path: /m}}, {name: t, emptyDir: {}}]", ["volume m"]),
        ("initContainers: [{name: fetch}]", ["init container fetch"]),
        ("containers: [{envFrom: [{configMapRef: {name: flags}}]}]", ["envFrom"]),
        ("containers: [{env: [{name: A, valueFrom: {configMapKeyRef: {}}}]}]", ["variable A"]),
        ("containers: [{env: [{name: A, value: b}], envFrom: [{secretRef: {}}]}]", []),
    ],
)
def test_what_a_template_takes_from_the_cluster_cannot_be_known(spec, unknown):
    assert Template({"spec": yaml.safe_load(spec)}).outside_sources() == unknown


def test_no_output_is_reused_with_a_volume_of_the_template(prepare, harness_for, template):
    path = template(volumes=[{"name": "models", "hostPath": {"path": "/models"}}])
    harness = harness_for(
        runtime="kubernetes", kube_context="it", kube_namespace="tests", kube_template=path
    )
    job = Job("export /models {out}", image="it", cores=1, cache=True)
    allocation = harness.open(job).allocation
    taken = fingerprint_of(job, harness.backend.preparer_for(job), allocation, {})
    assert "the pod template's volume models can't be checked" in taken.change_to(taken)


# Nodes and manifests.


@pytest.mark.parametrize(
    ("nodes", "need", "families", "family"),
    [
        (MIXED, Need(2), (), "inf2"),
        (MIXED, Need(4, server=True), (), "trn1"),
        (MIXED, Need(2), ("trn1n",), "trn1"),
        (MIXED, Need(devices=1), ("inf1",), "inf1"),
        (None, Need(64), (), "unknown"),
        (None, Need(2, lnc=2), ("inf2", "trn2"), "trn2"),
    ],
)
def test_the_family_is_settled_first(nodes, need, families, family):
    assert Nodes(nodes).choose([need], families).family == family


@pytest.mark.parametrize(
    ("nodes", "need", "families", "reason"),
    [
        (Nodes([]), Need(1), (), "no node of the cluster offers .* by DRA"),
        (Nodes(MIXED), Need(1), ("trn2",), "the cluster has inf1.xlarge, inf2.xlarge, trn1n"),
        (Nodes(MIXED), Need(devices=2, server=True), ("inf2",), "inf2.xlarge, has 2 cores"),
        (Nodes(None, "inf2.xlarge"), Need(1), ("trn1",), "the pod template selects inf2.xlarge"),
    ],
)
def test_what_no_node_can_meet(nodes, need, families, reason):
    with pytest.raises(Unsuitable, match=reason):
        nodes.choose([need], families)


def test_the_family_chooses_nodes_and_the_image_within_the_templates_own_rules(prepare, template):
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    terms = [{"matchExpressions": [{"key": zone, "operator": "Exists"}]} for zone in "ab"]
    path = template(affinity={"nodeAffinity": {required: {"nodeSelectorTerms": terms}}})
    spec = VLLM("org/model", cores=2, flavor="nxdi")
    manifest = prepare(spec, ("trn1",), kube_template=path)
    assert manifest.container["image"] == spec._kind_class.default_image(spec, "trn1")
    terms = manifest.spec["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"]
    types = ["trn1.2xlarge", "ml.trn1.2xlarge", "trn1.32xlarge", "ml.trn1.32xlarge"]
    types += ["trn1n.32xlarge", "ml.trn1n.32xlarge"]
    ours = {"key": INSTANCE_TYPE, "operator": "In", "values": types}
    assert [term["matchExpressions"][1] for term in terms] == [ours, ours]
    assert "NEURON_RT_VISIBLE_CORES" not in str(manifest.container["env"])


def test_the_native_plugin_gets_whole_devices(prepare, monkeypatch):
    trn2 = [Node("d", "trn2.48xlarge", 64, 16, 64, False)]
    monkeypatch.setattr(Nodes, "read", lambda *_: Nodes(trn2))
    spec = VLLM("org/model", cores=8, flavor="native")
    manifest = prepare(spec)
    assert manifest.container["resources"]["limits"] == {DEVICES: "2"}
    assert {"name": "NEURON_VISIBLE_DEVICES", "value": "0-7"} in manifest.container["env"]
    with pytest.raises(InputError, match="give it whole devices"):
        prepare(dataclasses.replace(spec, cores=2))


@pytest.mark.parametrize("spec", [TGI("m", cores=2), VLLM("m", cores=2, flavor="optimum")])
def test_servers_that_misread_a_list_of_cores_get_whole_devices(prepare, spec):
    assert prepare(spec).container["resources"]["limits"] == {DEVICES: "1"}


def test_what_a_pod_cannot_do_is_refused_by_name(prepare, tmp_path):
    (tmp_path / "model").mkdir()
    with (tmp_path / "model/weights").open("wb") as weights:
        weights.truncate(1 << 40)
    server = HTTPServer("serve {port}", image="it", cores=1)
    kept = dataclasses.replace(server, volumes={"volume:kept": "/kept"})
    refused = {
        "can't choose its cores": dataclasses.replace(server, cores="0-1"),
        "{shared} must be on a volume.*has no volume called shared.*claimName": Group(
            {"a": dataclasses.replace(server, args="{shared}")}
        ),
        "too much to copy.*Put it on a volume": VLLM(tmp_path / "model", flavor="nxdi", cores=1),
        "Docker's volume kept": Group({"a": kept}),
        "image's health check": dataclasses.replace(server, docker={"healthcheck": {"test": []}}),
        "no docker option ulimits": dataclasses.replace(server, docker={"ulimits": []}),
        "can't remove its image's BUILT_IN": dataclasses.replace(server, env={"BUILT_IN": None}),
        "the model of .* must be on a volume": VLLM(
            Job("export {out}", image="it", cores=1), cores=1
        ),
    }
    for complaint, spec in refused.items():
        with pytest.raises(InputError, match=complaint):
            prepare(spec)


def test_a_named_volume_is_refused_before_its_pod_is_made(prepare, harness_for):
    harness = harness_for(runtime="kubernetes", kube_context="it", kube_namespace="tests")
    spec = HTTPServer("serve {port}", image="it", cores=1, volumes={"volume:kept": "/kept"})
    with pytest.raises(InputError, match="Docker's volume kept"):
        harness.launch(spec)


@pytest.mark.parametrize("source", [{"emptyDir": {}}, {"hostPath": {"path": "/mnt"}}])
def test_a_volume_that_pods_may_not_share_is_refused(prepare, template, source):
    path = template(volumes=[{"name": "shared", **source}])
    group = Group({"a": HTTPServer("serve {port} {shared}", image="it", cores=1)})
    with pytest.raises(InputError, match="volume shared is no claim"):
        prepare(group, kube_template=path)


def test_the_members_of_a_group_get_the_default_image_of_their_nodes(prepare, harness_for):
    harness = harness_for(runtime="kubernetes", kube_context="it", kube_namespace="tests")
    replica = VLLM("m", cores=2, flavor="nxdi")
    group = Group({"a": replica, "b": replica})
    images = {
        one.launch.image_name for one in harness.open(group, families=("trn1",)).prepare(group)
    }
    assert images == {prepare(replica, families=("trn1",)).container["image"]}


def test_a_volume_inside_one_of_the_template_is_not_dropped(prepare, template, tmp_path):
    path = template({"volumeMounts": [{"name": "shared", "mountPath": "/models/"}]})
    server = HTTPServer("serve {port}", image="it", cores=1, volumes={tmp_path: "/models/conf"})
    with pytest.raises(InputError, match="/models/conf would lie inside a volume"):
        prepare(server, kube_template=path)


def test_a_short_secret_with_a_plain_name_is_not_in_the_pods_spec(prepare):
    env = {"PIN": SecretText("4711")}
    manifest = prepare(HTTPServer("serve {port}", image="it", cores=1, env=env))
    (variable,) = [one for one in manifest.container["env"] if one["name"] == "PIN"]
    assert manifest.secret[variable["valueFrom"]["secretKeyRef"]["key"]] == b"4711"


def test_the_templates_secrets_are_masked(prepare, template):
    fetch = {"name": "fetch", "args": ["--token", "of-the-init-container"]}
    env = [{"name": "DB_PASSWORD", "value": "of-the-server"}, {"name": "A", "value": "no-secret"}]
    path = template({"env": env}, initContainers=[fetch])
    manifest = prepare(HTTPServer("serve {port}", image="it", cores=1), kube_template=path)
    shown = redact(yaml.safe_dump(manifest.pod))
    assert "no-secret" in shown
    assert "of-the-" not in shown


def test_the_plugins_own_pods_state_little_of_each_amount(prepare, template):
    resources = {"requests": {"cpu": 8}, "limits": {"memory": "64Gi", "hugepages-2Mi": "1Gi"}}
    path = template({"resources": resources})
    manifest = prepare(HTTPServer("serve {port}", image="it", cores=1), kube_template=path)
    manifest.run(["sleep", "1"])
    little = {"requests": {"cpu": "250m"}, "limits": {"memory": "256Mi"}}
    assert manifest.container["resources"] == little


def test_a_pod_whose_creation_got_no_answer_is_deleted(prepare, harness_for, monkeypatch):
    harness = harness_for(runtime="kubernetes", kube_context="it", kube_namespace="tests")
    cluster = harness.allocator.cluster
    deleted = []
    monkeypatch.setattr(cluster.watch, "start", lambda: None)
    monkeypatch.setattr(cluster, "delete", lambda name, *_: deleted.append(name))
    with pytest.raises(EngineError, match="gave no answer"):
        cluster.create_pod({"metadata": {"name": "in-doubt"}})
    assert deleted == ["in-doubt"]


@pytest.mark.parametrize(
    ("status", "verdict"), [(None, "unverified"), (504, "unverified"), (403, "free")]
)
def test_only_a_refusal_shows_that_a_pod_never_had_cores(
    prepare, harness_for, monkeypatch, status, verdict
):
    def fail(pod):
        raise ClusterError("it went wrong", status=status)

    harness = harness_for(runtime="kubernetes", kube_context="it", kube_namespace="tests")
    monkeypatch.setattr(harness.allocator.cluster, "create_pod", fail)
    with pytest.raises(LoadError, match="it went wrong"):
        harness.launch(HTTPServer("serve {port}", image="some/image", cores=1))
    assert harness.supervisor.stop(grace=0).verdict == verdict


def test_a_fixtures_server_does_not_serve_a_test_of_another_family(prepare, harness_for):
    harness = harness_for(runtime="kubernetes", kube_context="it", kube_namespace="tests")
    check = functools.partial(harness.backend.check_shared, TGI("m", cores=2), Constraints())
    check(Constraints(("inf2", "trn1")), "fixture shared")
    with pytest.raises(InputError, match=r"has family=trn1, but fixture shared .* an earlier test"):
        check(Constraints(("trn1",)), "fixture shared")


@pytest.mark.parametrize("spec", [TGI("m", cores=2), VLLM("m", command="vllm serve m", cores=2)])
def test_a_failed_look_into_the_image_is_a_load_error(prepare, harness_for, monkeypatch, spec):
    def fail(*_):
        raise troubles.failure_of("image-pull-failed", "could not get its image", "ErrImagePull")

    monkeypatch.setattr(runtime, "look_into", fail)
    harness = harness_for(runtime="kubernetes", kube_context="it", kube_namespace="tests")
    with pytest.raises(LoadError, match=r"cause: +image-pull-failed"):
        harness.launch(spec)


def test_an_image_is_looked_into_only_by_a_method_and_only_once(prepare, harness_for, monkeypatch):
    looks = []

    def look(_cluster, image, *_):
        looks.append(image)
        return Contents("sha256:1", "/app", {"BUILT_IN": "1"})

    monkeypatch.setattr(runtime, "look_into", look)
    harness = harness_for(runtime="kubernetes", kube_context="it", kube_namespace="tests")
    spec = HTTPServer("serve {port}", image="own", cores=1)
    (supervisor,) = harness.open(spec).prepare(spec)
    launch = supervisor.launch
    assert (launch.image.env, looks) == ({}, [])
    assert (launch.inherited(), launch.folder()) == ({"BUILT_IN": "1"}, "/app")
    assert (launch.image.id, looks) == ("sha256:1", ["own"])


# What pods say.


def said(visible, *devices):
    lines = [f"visible={visible}", "lnc=", "simulated="]
    lines += [f"device={index} {minor} {cores}" for index, minor, cores in devices]
    return "".join(f"grant {line}\n" for line in (*lines, "end="))


@given(
    st.integers(0, 28), st.integers(1, 4), st.sampled_from([2, 4, 8]), st.booleans(), st.booleans()
)
def test_a_pods_cores_are_found_however_it_numbers_them(first, size, physical, renamed, from_0):
    each = 4 if physical == 8 else physical
    cores = tuple(range(first, first + size))
    minors = sorted({core // each for core in cores})
    devices = [(at if renamed else minor, minor, physical) for at, minor in enumerate(minors)]
    shift = minors[0] * each * from_0
    visible = ",".join(str(core - shift) for core in cores)
    assert read_grant(said(visible, *devices), "node").cores == cores


@pytest.mark.parametrize(
    "text",
    [
        "",
        said("0"),
        said("0", (0, 1, 0)),
        said("9", (0, 1, 2)),
        said("0", (0, 1, 2), (1, 2, 2)),
        said("all", (0, 1, 2)),
        said("", (0, 1, 2))[:-8],
    ],
)
def test_cores_are_never_guessed(text):
    assert read_grant(text, "node") is None


def test_a_node_that_an_autoscaler_is_starting_is_waited_for(monkeypatch):
    monkeypatch.setattr(pending, "TIME_FOR_AN_AUTOSCALER", -1)
    condition = {"type": "PodScheduled", "message": "1 node(s) had untolerated taint"}
    state = PodState({"metadata": {"uid": "1"}, "spec": {}, "status": {"conditions": [condition]}})

    def second_look(reason):
        events = SimpleNamespace(path=str, call=lambda *_, **__: {"items": [{"reason": reason}]})
        wait = pending.Wait(events, 3600, 3600)
        wait.judge(state)
        return wait.judge(state)

    assert str(second_look("Nominated")) == "waiting for a node (1 node(s) had untolerated taint)"
    with pytest.raises(Failure, match="can't be scheduled"):
        second_look("FailedScheduling")


def pods_of(*descriptions):
    """Each is a process, `holds` or `wants`, and a number of cores."""
    pods = []
    for number, description in enumerate(descriptions):
        process, verb, cores = description.split()
        metadata = {
            "name": str(number),
            "creationTimestamp": "2026-01-01T00:00:00Z",
            "ownerReferences": [{"uid": process}],
            "annotations": {deadlock.FAMILY: "inf2", deadlock.TAKER: f"fixture {process}"},
        }
        metadata["annotations"] |= {deadlock.CORES: cores, deadlock.POOL: Pool("inf2").key}
        spec = {}
        if verb == "holds":
            spec["nodeName"] = "node"
        pods.append(PodState({"metadata": metadata, "spec": spec}))
    return pods


@pytest.mark.parametrize(
    ("pods", "victims"),
    [
        (["a holds 2", "a wants 4"], ["1"]),
        (["a holds 2", "b holds 2", "a wants 2", "b wants 2"], ["3"]),
        (["a holds 2", "b holds 2", "b wants 1", "a wants 1", "c wants 1"], ["3"]),
        (["a holds 2", "b holds 2", "a wants 2"], []),
        (["a holds 1", "b holds 1", "a wants 3", "b wants 2"], []),
        (["a holds 4", "b wants 4"], []),
    ],
)
def test_of_the_holders_that_wait_in_vain_one_gives_up(pods, victims):
    pods = pods_of(*pods)
    pool = Pool("inf2", cores=4)
    found = {pod.name: deadlock.describe_deadlock(pod.name, pods, pool) for pod in pods}
    assert [name for name, text in found.items() if text] == victims
    assert all("fixture a holds 2 cores" in found[name] for name in victims)


def test_pods_of_another_mechanism_are_in_no_deadlock_with_these():
    pods = pods_of("a holds 2", "a wants 4")
    assert deadlock.describe_deadlock("1", pods, Pool("inf2", cores=4, mechanism=DRA)) is None


def read_log(tmp_path, *answers):
    """Each answer is the chunks of one connection. All but the last then break."""
    left = list(answers)

    def chunks():
        yield from left.pop(0)
        if left:
            raise urllib3.exceptions.ProtocolError

    response = SimpleNamespace(stream=chunks, close=lambda: None)
    connection = SimpleNamespace(path=lambda *_: "", stream=lambda *_, **__: response)
    log = Log(tmp_path / "logs/log", Redactor())
    LogReader(connection, "pod", log).follow(lambda seconds: not left)
    return log


def test_a_log_is_whole_after_a_break_or_says_that_it_is_not(tmp_path):
    assert read_log(tmp_path, [b"one\nt"], [b"on", b"e\ntwo\n"]).text() == "one\ntwo\n"
    with pytest.raises(NoEvidence, match="rotated"):
        read_log(tmp_path, [b"one\n"], [b"nine\nten\n"]).text()


@pytest.mark.parametrize(("cores", "fits"), [(4, True), (3, False), (None, False)])
def test_workers_with_several_pods_take_no_more_than_there_is(short_tmp, cores, fits):
    other_worker = (
        "from pytest_neuron.runtimes.kubernetes.room import Pool, Room\n"
        f"print(Room('run').reserve(Pool(cores={cores}), 2, 0, bool))"
    )
    room = Room("run")
    assert room.reserve(Pool(cores=cores), 2, 0, bool)
    assert subprocess.check_output([sys.executable, "-c", other_worker]).strip() == b"%a" % fits
    room.leave()
