import base64
import dataclasses
import json
import pickle
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from support.images import CHECKOUT

from pytest_neuron import TGI, VLLM, Group, HTTPServer, Job, NeuronError, TorchServe
from pytest_neuron.errors import InputError, Unsuitable

EXAMPLE = CHECKOUT / "examples/manifests/llm.yaml"
NO_TOKEN = {"HF_TOKEN": None}
ONE_CORE = {"limits": {"aws.amazon.com/neuroncore": 1}}
SECRET = "open-sesame-42"


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def pod(in_pod=None, name="llm", **container):
    container = {"name": "server", "image": "i", "resources": ONE_CORE, **container}
    spec = {"containers": [container], **(in_pod or {})}
    return {"kind": "Pod", "metadata": {"name": name}, "spec": spec}


def holder(kind, name="c", namespace=None, **fields):
    return {"kind": kind, "metadata": {"name": name, "namespace": namespace}, **fields}


def variable(name, source, key="k", of="c", **more):
    return {"name": name, "valueFrom": {source: {"name": of, "key": key, **more}}}


def mounting(volume, **mount):
    mounts = [{"name": "v", "mountPath": "/v", **mount}]
    return pod({"volumes": [{"name": "v", **volume}]}, volumeMounts=mounts)


@pytest.fixture
def write(tmp_path):
    def write(*documents):
        texts = [one if isinstance(one, str) else json.dumps(one) for one in documents]
        (tmp_path / "app.yaml").write_text("\n---\n".join(texts))
        return tmp_path / "app.yaml"

    return write


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_the_example_as_people_save_it(tmp_path, encoding, newline):
    text = f"---\n# Source: empty.yaml\n---\n{EXAMPLE.read_text()}---\n"
    (tmp_path / "llm.yaml").write_text(text, encoding, newline=newline)
    spec = VLLM.from_manifest(tmp_path / "llm.yaml", env=NO_TOKEN)
    assert spec == VLLM.from_manifest(EXAMPLE, "llm", env=NO_TOKEN)
    assert spec.command[:3] == ("vllm", "serve", "TinyLlama/TinyLlama-1.1B-Chat-v1.0")
    assert (spec.model, spec.cores, spec.port) == (spec.command[2], 2, 8000)
    ((folder, target),) = spec.volumes.items()
    assert target == "/etc/llm:ro"
    assert "max-num-seqs: 4\n" in Path(folder, "config.yaml").read_text()


@pytest.mark.parametrize("runtime", ["process", "docker"])
def test_the_server_runs_with_the_config_map_s_settings(harness_for, request, runtime):
    more = {}
    if runtime == "docker":
        more["image"] = request.getfixturevalue("images").imitation("nxdi")
    spec = VLLM.from_manifest(EXAMPLE, env=NO_TOKEN, **more)
    server = harness_for(runtime=runtime).launch(spec)
    server.assert_selected(batch_size=4, sequence_length=1024, tensor_parallel=2)


def test_scripts_and_empty_folders_work_for_any_user(harness_for, images, write):
    script = """#!/bin/sh
        echo "user=$(stat -c %u /proc/self/) found=[$(ls -A "$1")]"
        echo ready > "$1/state" && exec python3 -m http.server -d "$1" -b "$2" "$3"
    """
    volumes = [{"name": "app", "configMap": {"name": "c", "defaultMode": 0o700}}, {"name": "work"}]
    workload = pod(
        {"volumes": volumes, "securityContext": {"runAsUser": 1234}},
        image=images.bare,
        command=["/app/start", "/shim", "{host}", "{port}"],
        resources={"limits": {"aws.amazon.com/neuroncore": 1, "cpu": 64, "memory": "1Gi"}},
        readinessProbe={"httpGet": {"path": "/state", "port": 8000}},
        volumeMounts=[
            {"name": "app", "mountPath": "/app/start", "subPath": "run.sh"},
            {"name": "work", "mountPath": "/shim"},
        ],
    )
    spec = HTTPServer.from_manifest(write(holder("ConfigMap", data={"run.sh": script}), workload))
    harness = harness_for(runtime="docker")
    for _ in range(2):
        server = harness.launch(spec)
        assert server.get("/state").text == "ready\n"
        user, found = server.wait_for_log(r"user=(\d+) found=\[(.*)\]").groups()
        assert not found
        assert user == "1234"


@pytest.mark.cluster
def test_it_runs_as_a_pod(harness_for, cluster, write):
    script = """#!/bin/sh
        cat /proc/self/status > /work/status && echo "price=$1 licence=$LICENCE" >> /work/status
        exec python3 -m http.server -d /work
    """
    volumes = [{"name": "app", "configMap": {"name": "c", "defaultMode": 0o700}}, {"name": "work"}]
    workload = pod(
        {"volumes": volumes, "securityContext": {"fsGroup": 77}},
        image=cluster.bare,
        command=["/app/start", "$$(LICENCE)"],
        env=[variable("LICENCE", "secretKeyRef")],
        resources={"limits": {"aws.amazon.com/neuroncore": 1, "cpu": "500m", "memory": "200Mi"}},
        securityContext={"allowPrivilegeEscalation": False},
        readinessProbe={"httpGet": {"path": "/status", "port": 8000}},
        volumeMounts=[{"name": "app", "mountPath": "/app"}, {"name": "work", "mountPath": "/work"}],
    )
    config_map = holder("ConfigMap", data={"start": script})
    path = write(config_map, holder("Secret", stringData={"k": SECRET}), workload)
    server = harness_for(**cluster.settings()).launch(HTTPServer.from_manifest(path))
    status = server.get("/status").text
    assert f"price=$(LICENCE) licence={SECRET}" in status
    assert "NoNewPrivs:\t1" in status
    assert "77" in status.partition("Groups:")[2].splitlines()[0].split()
    pods = json.dumps(cluster.made("pods"))
    assert '"cpu": "500m"' in pods
    assert SECRET not in pods


def test_variables_come_in_the_kubelet_s_order(write):
    encoded = base64.b64encode(b"from data").decode()
    path = write(
        holder("ConfigMap", data={"A": "first", "B": "$(A)", "k": "value"}),
        holder("ConfigMap", namespace="elsewhere", name="other", data={"k": "no"}),
        holder("Secret", data={"S": encoded, "k": encoded}, stringData={"k": "from text"}),
        pod(
            envFrom=[{"configMapRef": {"name": "c"}}, {"prefix": "X_", "secretRef": {"name": "c"}}],
            env=[
                {"name": "EARLY", "value": "$(LATE) $(A) $(GIVEN) $$(A) $(date) $A"},
                {"name": "A", "value": "second"},
                {"name": "GIVEN", "value": "the file's"},
                {"name": "EMPTY", "value": None},
                variable("LATE", "configMapKeyRef"),
                variable("ABSENT", "configMapKeyRef", of="other", optional=True),
            ],
            args=["$(LATE)", "$(A)$(B)"],
        )
        | {"metadata": {"name": "llm", "namespace": "here"}},
    )
    spec = HTTPServer.from_manifest(path, env={"GIVEN": True})
    assert spec.command == ("value", "second$(A)")
    assert "entrypoint" not in spec.docker
    assert dict(spec.env) == {
        "EARLY": "$(LATE) first true $(A) $(date) $A",
        "A": "second",
        "B": "$(A)",
        "k": "value",
        "LATE": "value",
        "EMPTY": "",
        "X_S": "from data",
        "X_k": "from text",
        "GIVEN": "true",
    }


def test_limits_and_rights_become_the_engine_s_options(write):
    in_pod = {
        "hostIPC": True,
        "hostNetwork": False,
        "securityContext": {"runAsUser": 1, "runAsGroup": 2, "fsGroup": 0, "runAsNonRoot": True},
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2G"}}],
    }
    workload = pod(
        in_pod,
        command=["serve"],
        resources={"limits": {"aws.amazon.com/neuron": "2", "cpu": "1500m", "memory": "1.5Gi"}},
        volumeMounts=[{"name": "shm", "mountPath": "/dev/shm/"}],
        securityContext={
            "runAsUser": 7,
            "allowPrivilegeEscalation": False,
            "seccompProfile": {"type": "Unconfined"},
            "capabilities": {"add": ["IPC_LOCK"], "drop": ["ALL"]},
        },
    )
    spec = HTTPServer.from_manifest(write(workload), docker={"hostname": "h"})
    assert (spec.cores, spec.devices) == (None, 2)
    assert dict(spec.docker) == {
        "entrypoint": ("",),
        "hostname": "h",
        "ipc_mode": "host",
        "user": "7:2",
        "shm_size": 2 * 10**9,
        "mem_limit": 3 << 29,
        "cpu_quota": 150_000,
        "cap_add": ("IPC_LOCK",),
        "cap_drop": ("ALL",),
        "group_add": ("0",),
        "security_opt": ("no-new-privileges", "seccomp=unconfined"),
    }


def test_the_lease_is_what_the_container_could_see(write):
    env = [{"name": "NEURON_RT_VISIBLE_CORES", "value": "4-6"}, {"name": "MODEL_ID", "value": "m"}]
    path = write(pod(env=env, resources={"requests": {"aws.amazon.com/neuron": 4}}))
    spec = TGI.from_manifest(path)
    assert (spec.cores, spec.devices, dict(spec.env)) == (3, None, {"MODEL_ID": "m"})
    assert TGI.from_manifest(path, devices=1).cores is None


def test_a_probe_s_named_port_is_the_server_s(write):
    ports = [{"containerPort": 1}, {"containerPort": 2, "name": "web"}]
    path = write(pod(ports=ports, startupProbe={"httpGet": {"path": "/up", "port": "web"}}))
    spec = HTTPServer.from_manifest(path)
    assert (spec.port, spec.ready_path) == (2, "/up")


def test_which_workload_is_chosen(write):
    stateful = holder("StatefulSet", "llm", spec={"template": pod(image="stateful")})
    others = [holder("Service", "llm"), pod(name="cache", resources={})]
    assert HTTPServer.from_manifest(write(*others, stateful)).image == "stateful"
    path = write({"kind": "List", "items": [*others, stateful, pod()]})
    assert HTTPServer.from_manifest(path, "pod/llm").image == "i"
    with pytest.raises(InputError, match=r"several workloads.*: StatefulSet/llm, Pod/llm$"):
        HTTPServer.from_manifest(path, "llm")
    with pytest.raises(InputError, match="'lm'; name one of: Pod/cache, StatefulSet/llm"):
        HTTPServer.from_manifest(path, "lm")
    with pytest.raises(InputError, match="Pod/cache: its container asks for neither"):
        HTTPServer.from_manifest(path, "cache")


def test_one_error_names_all_that_is_refused_and_its_ways_out_work(write, tmp_path):
    workload = pod(
        {
            "hostNetwork": True,
            "initContainers": [{"name": "download"}],
            "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "m"}}],
        },
        env=[{"name": "IP", "valueFrom": {"fieldRef": {}}}, variable("KEY", "secretKeyRef")],
        envFrom=[{"configMapRef": {"name": "settings"}}],
        lifecycle={"postStart": {"exec": {"command": ["true"]}}},
        securityContext={"privileged": True},
        resources={"limits": {"aws.amazon.com/neuron": 1, "vpc.amazonaws.com/efa": 8}},
        readinessProbe={"exec": {}},
        volumeMounts=[{"name": "models", "mountPath": "/models"}],
    )
    workload["spec"]["containers"].insert(0, {"name": "proxy"})
    path = write(workload)
    with pytest.raises(InputError, match=r"app\.yaml, Pod/llm: these can't be honoured") as caught:
        HTTPServer.from_manifest(path)
    ignore = ["hostNetwork", "download", "proxy", "settings", "models", "lifecycle"]
    ignore += ["vpc.amazonaws.com/efa", "privileged"]
    for way_out in (f"ignore={ignore}", "env={'IP'", "env={'KEY'", "ready_path=", "'/models'}"):
        assert way_out in str(caught.value)

    given = {"env": {"IP": None, "KEY": "k"}, "ready_path": "/"}
    assert not HTTPServer.from_manifest(path, ignore=ignore, **given).volumes
    ignore.remove("models")
    volumes = {str(tmp_path): "/models/:ro"}
    spec = HTTPServer.from_manifest(path, ignore=ignore, volumes=volumes, **given)
    assert (spec.volumes, spec.devices) == (volumes, 1)


def test_ignore_drops_only_what_is_refused(write):
    workload = mounting({"emptyDir": {}})
    workload["spec"]["containers"] += [{"name": "v"}, {"name": "image"}]
    spec = HTTPServer.from_manifest(write(workload), ignore=["v", "image"])
    assert (spec.image, list(spec.volumes.values())) == ("i", ["/v"])


def claiming(target, **container):
    volumes = [{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}]
    mounts = [{"name": "v", "mountPath": target}]
    return pod({"volumes": volumes, "schedulerName": "s"}, volumeMounts=mounts, **container)


def test_what_can_t_change_a_result_is_left_out_and_the_plan_lists_it(runs, write, monkeypatch):
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    own_name = {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    workload = claiming(
        "/data",
        args=["org/m"],
        env=[
            variable("HF_TOKEN", "secretKeyRef"),
            {"name": "HF_HOME", "value": "/data/hf"},
            own_name,
        ],
        lifecycle={"preStop": {"httpGet": {"path": "/drain", "port": 1}}},
        securityContext={"privileged": True},
    )
    path = write(workload)
    spec = VLLM.from_manifest(path, ignore="privileged")
    assert (spec.env, spec.volumes) == ({"POD": "llm"}, {})
    runs.write(
        f"""
        @pytest.mark.neuron_server(VLLM.from_manifest({str(path)!r}, ignore="privileged"))
        def test_it(): pass
        """
    )
    line = "  left out of app.yaml: schedulerName, HF_TOKEN, v, HF_HOME, preStop, privileged"
    assert line in runs.run("--neuron-plan").outlines


def test_the_run_s_hub_token_stands_in_for_the_cluster_s(write, monkeypatch):
    env = [variable("HUGGING_FACE_HUB_TOKEN", "secretKeyRef")]
    path = write(pod(env=env, args=["m", "--hf-token=$(HUGGING_FACE_HUB_TOKEN)"]))
    monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
    monkeypatch.setenv("HF_TOKEN", SECRET)
    assert VLLM.from_manifest(path).command == ("m", f"--hf-token={SECRET}")
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(InputError, match="whose Secret is not in the file"):
        VLLM.from_manifest(path)


@pytest.mark.parametrize(
    "container",
    [
        {"args": ["/root/.cache/huggingface/m"]},
        {"args": ["m"], "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}]},
        {"args": ["m"], "env": [{"name": "ARTIFACTS", "value": "/root/.cache/huggingface/a"}]},
    ],
)
def test_a_cache_that_the_server_depends_on_is_still_refused(write, container):
    assert not VLLM.from_manifest(write(claiming("/root/.cache/huggingface", args=["m"]))).volumes
    with pytest.raises(InputError, match="a `persistentVolumeClaim`"):
        VLLM.from_manifest(write(claiming("/root/.cache/huggingface", **container)))


MODEL = [{"name": "MODEL", "value": "org/m"}, {"name": "MORE", "value": "--max-num-seqs 3"}]


@pytest.mark.parametrize("kind", [VLLM, TGI])
def test_a_script_s_variables_are_read_as_its_shell_would(harness, write, kind):
    script = {
        VLLM: 'vllm serve "$MODEL" $MORE --max-model-len ${LENGTH:-256} --no-enable-prefix-caching',
        TGI: "text-generation-launcher --model-id ${MODEL}",
    }[kind]
    path = write(pod(command=["sh", "-c"], args=[script], env=MODEL))
    spec = kind.from_manifest(path)
    assert (spec.model, spec.command[-1]) == ("org/m", script)
    assert HTTPServer.from_manifest(path).command == spec.command
    server = harness.launch(spec)
    server.assert_loaded()
    if kind is VLLM:
        server.assert_selected(batch_size=3, sequence_length=256)


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", "vllm serve $UNSET"],
        ["sh", "-c", "MODEL=org/other; vllm serve $MODEL"],
        ["sh", "-c", "vllm serve '$MODEL'"],
        ["sh", "-c", "vllm serve `cat name`"],
        ["vllm", "serve", "$MODEL"],
        ["/start"],
    ],
)
def test_a_model_that_the_file_doesn_t_settle_is_asked_for(write, command):
    path = write(pod(command=command, env=MODEL))
    with pytest.raises(InputError, match="pass model="):
        VLLM.from_manifest(path)
    assert VLLM.from_manifest(path, model="org/given").model == "org/given"


@pytest.mark.parametrize(
    ("kind", "command", "reason"),
    [
        (HTTPServer, ["sh", "-c", "touch ran"], "only a VLLM, a TGI or a TorchServe"),
        (HTTPServer, ["/v/k"], "only a VLLM, a TGI or a TorchServe"),
        (VLLM, ["/v/k", "vllm", "serve", "m"], "started through `/v/k`"),
        (VLLM, ["/v/vllm", "serve", "m"], "would come from a volume"),
        (VLLM, ["/v/k"], "can't be seen in `/v/k`"),
        (VLLM, ["sh", "-c", ". /v/k; vllm serve m"], "depends on `.`"),
        (TGI, ["/v/tgi-entrypoint.sh"], "would come from a volume"),
        (TorchServe, ["/v/k", "torchserve"], "started through"),
    ],
)
def test_a_file_s_command_never_runs_on_the_host(harness, write, kind, command, reason):
    workload = mounting({"configMap": {"name": "c", "defaultMode": 0o755}})
    workload["spec"]["containers"][0]["command"] = command
    path = write(holder("ConfigMap", data={"k": "#!/bin/sh"}), workload)
    spec = kind.from_manifest(path, **({} if kind is HTTPServer else {"model": "m"}))
    for made in (spec, dataclasses.replace(spec, cores=2), Group({"one": spec})):
        with pytest.raises(Unsuitable, match=f"app.yaml never runs on the host, and .*{reason}"):
            harness.launch(made)


DOUBLING = [{"name": "A", "value": "a"}, *[{"name": "A", "value": "$(A)$(A)"}] * 60]
ALIASES = "a0: &a0 [a, a]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
FILES = holder("ConfigMap", data={"k": "text"})


def items(*paths):
    return {"configMap": {"name": "c", "items": [{"key": "k", "path": path} for path in paths]}}


BAD_FILES = {
    "no Pod, Deployment or StatefulSet; it has no objects": [""],
    "it has RayService/c": [holder("RayService")],
    "line 1: this is no Kubernetes object": ["services: {llm: {image: i}}"],
    "line 2: .*a key must be text.*helm template": ["kind: Pod\nspec: {{ .Values.spec }}"],
    "not valid YAML.*helm template": ["{{- if .Values.on }}\nkind: Pod\n{{- end }}"],
    "over 500,000 values": [ALIASES],
    "over 100 levels": ["&a [*a]"],
    "over the 4 MB limit": ["#" * (5 << 20)],
    "over 2 MB": [pod(env=DOUBLING)],
    "its pod has no containers": [holder("Deployment")],
    r"got `bool` - at `\$.args\[1\]`.*needs them": [
        json.dumps(pod(args=["a", "?"])).replace('"?"', "on")
    ],
    "unknown field `vaule`": [pod(env=[{"name": "A", "vaule": "b"}])],
    "`comand` in the container": [pod(comand=["a"])],
    "'1 GB' is not a quantity": [pod(resources={"limits": {"memory": "1 GB"}})],
    "no whole number": [pod(resources={"limits": {"aws.amazon.com/neuron": "500m"}})],
    "the key k of Secret/c is not base64": [
        holder("Secret", data={"k": SECRET}),
        pod(env=[variable("A", "secretKeyRef")]),
    ],
    "starts with `!` needs quotes": [f"kind: Secret\nstringData:\n  k: !{SECRET}"],
    "not under `volumes`": [pod(volumeMounts=[{"name": "v", "mountPath": "/v"}])],
    "a `hostPath`": [mounting({"hostPath": {"path": "/dev"}})],
    "which is mounted twice": [
        pod(
            {"volumes": [{"name": "v"}]},
            volumeMounts=[
                {"name": "v", "mountPath": "/a", "subPath": "a"},
                {"name": "v", "mountPath": "/all"},
            ],
        )
    ],
    "no ConfigMap c": [mounting({"configMap": {"name": "c"}})],
    "subPath other is not in": [FILES, mounting(items("k"), subPath="other")],
    "'../k' is not a path inside": [FILES, mounting(items("../k"))],
    "a is a file and a folder": [FILES, mounting(items("a", "a/b"))],
    "names the port web": [pod(readinessProbe={"httpGet": {"port": "web"}})],
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(write, message):
    with pytest.raises(InputError, match=f"(?s)app.yaml.*{message}") as caught:
        HTTPServer.from_manifest(write(*BAD_FILES[message]))
    assert SECRET not in str(caught.value)


def test_what_else_can_t_be_read(write, tmp_path):
    with pytest.raises(InputError, match="is a folder; give one file"):
        VLLM.from_manifest(tmp_path)
    with pytest.raises(InputError, match="only a server"):
        Job.from_manifest(write(pod()))
    with pytest.raises(InputError, match="for each member"):
        Group.from_manifest(write(pod()))
    (tmp_path / "cache").touch()
    with pytest.raises(InputError, match="point XDG_CACHE_HOME at"):
        VLLM.from_manifest(EXAMPLE, env=NO_TOKEN)


def test_a_secret_reaches_no_output_whatever_its_variable_is_called(runs, write, monkeypatch):
    monkeypatch.setenv("SUPPLIED", "given-by-the-test")
    workload = pod(
        ports=[{"containerPort": 1}],
        env=[
            variable("LICENCE", "secretKeyRef"),
            variable("OTHER", "secretKeyRef", of="absent"),
            {"name": "MADE", "value": "a $(OTHER) one"},
        ],
    )
    path = write(holder("Secret", stringData={"k": SECRET}), workload)
    command = ["sh", "-c", "echo in=$LICENCE,$LICENCE,$OTHER; exit 3"]
    spec = HTTPServer.from_manifest(path, env={"OTHER": "short"}, command=command)
    copy = pickle.loads(pickle.dumps(dataclasses.replace(spec, cores=2)))
    assert (copy.env["LICENCE"], copy.env["OTHER"]) == (SECRET, "short")
    assert SECRET not in repr(copy)
    assert "short" not in repr(copy)

    runs.write(
        f"""
        ENV = {{"OTHER": os.environ["SUPPLIED"]}}
        SPEC = HTTPServer.from_manifest({str(path)!r}, env=ENV, command={command!r})

        @pytest.mark.neuron_server(SPEC)
        def test_it(neuron_server): pass
        """
    )
    result, report = runs.report("-l", "--neuron-log-dir=logs", "--junitxml=logs/junit.xml")
    result.stdout.fnmatch_lines(["*in=[*][*][*],[*][*][*],[*][*][*]*"])
    files = [file.read_text() for file in Path("logs").rglob("*.*") if file.is_file()]
    assert len(files) >= 3
    for output in (result.stdout.str(), json.dumps(report), *files):
        assert SECRET not in output
        assert "given-by-the-test" not in output


def test_a_model_from_a_secret_must_be_given_openly(write):
    env = [variable("MODEL_ID", "secretKeyRef")]
    path = write(holder("Secret", stringData={"k": "org/private"}), pod(env=env))
    with pytest.raises(InputError, match="its model comes from a Secret"):
        TGI.from_manifest(path)
    assert format(TGI.from_manifest(path, model="org/private")) == "tgi private"


def expanded(text, values):
    """Kubernetes' rule, one character at a time."""
    result = ""
    while text:
        end = text.find(")")
        if text.startswith("$$"):
            piece, length = "$", 2
        elif text.startswith("$(") and end > 0:
            piece, length = values.get(text[2:end], text[: end + 1]), end + 1
        else:
            piece, length = text[0], 1
        result += piece
        text = text[length:]
    return result


WORDS = st.lists(st.sampled_from([*"$()AB \n'é#", "$(A)", "$(B)", "no", "1"])).map("".join)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from("AB"), WORDS), max_size=4), st.lists(WORDS, max_size=3))
def test_any_text_is_expanded_as_the_kubelet_does(write, variables, args):
    values = {}
    for name, text in variables:
        values[name] = expanded(text, values)
    env = [{"name": name, "value": text} for name, text in variables]
    spec = HTTPServer.from_manifest(write(yaml.safe_dump(pod(env=env, args=args))))
    assert dict(spec.env) == values
    assert list(spec.command or ()) == [expanded(word, values) for word in args]


def places_in(value):
    """Each list or mapping, with each of its keys."""
    if isinstance(value, list | dict):
        for key in range(len(value)) if isinstance(value, list) else value:
            yield value, key
            yield from places_in(value[key])


ODD_VALUES = [None, True, -1, 1.5, 10**30, "", "a:b", "/", "\0", [], [[]], [{}], {}, {"name": []}]


@settings(max_examples=150)
@given(st.data())
def test_a_damaged_file_gives_a_spec_or_an_error_of_ours(write, data):
    documents = list(yaml.load_all(EXAMPLE.read_text(), yaml.CSafeLoader))
    places = list(places_in(documents))
    parent, key = places[data.draw(st.integers(0, len(places) - 1))]
    parent[key] = data.draw(st.sampled_from(ODD_VALUES))
    try:
        spec = VLLM.from_manifest(write(*map(json.dumps, documents)), env=NO_TOKEN)
    except NeuronError:
        return
    assert spec.cores == 2 or key == "aws.amazon.com/neuroncore"


def on_gpus(amount, in_pod=None, **container):
    return pod(in_pod, resources={"limits": {"nvidia.com/gpu": amount}}, **container)


@pytest.mark.parametrize("amount", [2, "2", "2000m"])
def test_a_limit_of_gpus_sizes_the_lease(write, amount):
    env = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]
    llm = on_gpus(amount, {"runtimeClassName": "nvidia"}, env=env)
    spec = VLLM.from_manifest(write(pod(name="cache", resources={}), llm), model="org/m")
    assert (spec.devices, spec._origin.family, dict(spec.env)) == (2, "nvidia", {})


def test_a_manifest_for_gpus_can_be_tried_without_them(write):
    spec = VLLM.from_manifest(write(on_gpus(1)), model="m", ignore="nvidia.com/gpu", cores=2)
    assert (spec.cores, spec._origin.family) == (2, None)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"nvidia.com/gpu": 0.5}, "0.5, which is no whole number"),
        ({"nvidia.com/gpu": 1, "aws.amazon.com/neuron": 1}, "beside a Neuron resource"),
        ({"nvidia.com/gpu.shared": 1}, "the resource nvidia.com/gpu.shared"),
        ({"nvidia.com/mig-1g.10gb": 1}, "the resource nvidia.com/mig-1g.10gb"),
    ],
)
def test_only_whole_gpus_are_read(write, limits, message):
    with pytest.raises(InputError, match=message):
        VLLM.from_manifest(write(pod(resources={"limits": limits})), model="org/m")
