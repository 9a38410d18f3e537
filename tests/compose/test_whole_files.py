"""Group.from_compose up to the start: what real Compose reads, and what becomes of that."""

import textwrap

import pytest

from pytest_neuron import TGI, VLLM, Group, Job
from pytest_neuron.errors import InputError
from pytest_neuron.keeping.finder import key_of
from pytest_neuron.kinds.roles import Condition

SECRET = "s3cr3t-0123456789"
LLM = "{image: v, command: vllm serve org/m, devices: [/dev/neuron0]}"
MARKED = """
    @pytest.mark.neuron_server(Group.from_compose("compose.yaml"))
    def test_marked(): pass

    @pytest.mark.neuron_server(Group.from_compose("compose.yaml"))
    def test_marked_alike(): pass
"""


@pytest.fixture
def read(_compose, tmp_path):
    def read(text, files=None, **arguments):
        for name, content in {"compose.yaml": text, **(files or {})}.items():
            (tmp_path / name).write_text(textwrap.dedent(content))
        group = Group.from_compose(tmp_path, **arguments)
        group._members()
        return group

    return read


def test_a_project_of_several_files_is_read_as_it_is_deployed(read):
    main = """
        include: [store.yaml]
        services:
          llm:
            extends: {file: base.yaml, service: llm}
            deploy: {replicas: 2, placement: {constraints: [node.role == manager]}}
            depends_on: {export: {condition: service_completed_successfully}}
          export: {image: v, command: [sh, -c, "echo $$HOME {port}"], devices: [/dev/neuron0]}
          proxy:
            image: caddy:${TAG}
            command: ["{http.request.host}", $MY_TOKEN]
            ports: ["80:8080"]
            depends_on:
              llm: {condition: service_started}
              store: {condition: service_healthy}
              debug: {condition: service_started, required: false}
          metrics: {image: m, profiles: [metrics], healthcheck: {test: "true", interval: 1m0.5s}}
          debug: {image: d, profiles: [debug]}
    """
    files = {
        "store.yaml": "services: {store: {image: redis}}",
        "base.yaml": f"services: {{llm: {LLM}}}",
        "compose.override.yaml": """
            services: {llm: {environment: {NEURON_RT_NUM_CORES: 1, VLLM_API_KEY: $MY_TOKEN}}}
        """,
        ".env": f"TAG=old\nMY_TOKEN={SECRET}\n",
    }
    group = read(main, files, profiles="metrics", variables={"TAG": "new"})
    members = group._members()
    assert list(members) == ["export", "metrics", "store", "llm-1", "llm-2", "proxy"]
    assert [need.cores for need in group._needs()] == [None, 1, 1]
    assert members["export"]._is_job
    assert members["export"].command[-1] == "echo $HOME {port}"
    assert members["metrics"].docker["healthcheck"]["interval"] == 60_500_000_000
    proxy = members[group.entry]
    assert (proxy.image, proxy.port, proxy.api) == ("caddy:new", 8080, "openai")
    assert proxy.api_key == SECRET
    assert SECRET not in repr((group, members, group._roles()))
    assert dict(group._roles()["proxy"].waits_for) == {
        "llm-1": Condition.STARTED,
        "llm-2": Condition.STARTED,
        "store": Condition.HEALTHY,
    }


def test_stock_servers_are_told_from_other_programs_in_their_images(read):
    text = """
        services:
          vllm-script: {image: x, command: [bash, -c, "cd /m && vllm serve org/m -tp 2"]}
          vllm-flags: {image: vllm/vllm-openai, command: --model org/m}
          vllm-word: {image: vllm/vllm-openai, command: org/m --port 1}
          vllm-variables: {image: x, environment: {SM_ON_MODEL: org/m}}
          vllm-stated: {image: x, command: ./start.sh}
          tgi-image: {image: hf/text-generation-inference:3, environment: {MODEL_ID: org/m}}
          tgi-variables: {image: x, environment: {MODEL_ID: org/m, MAX_TOTAL_TOKENS: 128}}
          torchserve-image: {image: aws/pytorch-inference-neuronx:2, command: serve}
          service-proxy: {image: vllm/vllm-openai, command: python3 proxy.py --model org/m}
          service-router: {image: vllm/vllm-router, command: --port 80}
          service-entrypoint: {image: vllm/vllm-openai, entrypoint: bench, command: --model m}
          service-serve: {image: ollama, command: serve}
          job-stated: {image: x}
    """
    services = {"vllm-stated": {"kind": VLLM, "model": "org/m"}, "job-stated": {"kind": Job}}
    group = read(text, entry="vllm-flags", services=services)
    kinds = {name: member.kind for name, member in group._members().items()}
    assert kinds == {name: name.partition("-")[0] for name in kinds}
    assert group._needs() == []


def alone(keys, top=""):
    return f"services: {{a: {{image: x, {keys}}}}}\n{top}"


WAITS = "b: {image: x, depends_on: {a: {condition: service_%s}}}"
REFUSED = [
    ("services:\n  a: [", {}, "Compose refuses it: .*did not find expected"),
    (alone("depends_on: [b]"), {}, 'undefined service "b"'),
    (alone(f"environment: {{A: '{SECRET}${{'}}"), {}, "invalid interpolation .*environment.A"),
    (alone("env_file: open.env"), {}, "open.env: line 2: unterminated"),
    (alone("env_file: odd.env"), {}, "odd.env: line 1: unexpected character"),
    (alone("privileged: true"), {}, r"service a: privileged .*ignore=\['privileged'\]"),
    (alone("network_mode: host"), {}, "network_mode can't be honoured"),
    (alone("ipc: 'container:b'"), {}, "ipc: container:b can't be honoured"),
    (alone("volumes: ['/dev:/dev']"), {}, "devices that are not leased"),
    (alone("networks: [n]", "networks: {n: {internal: true}}"), {}, "internal of the network n"),
    (alone("secrets: [s]", "secrets: {s: {external: true}}"), {}, "s under secrets is external"),
    (alone("secrets: [s]", "secrets: {s: {environment: NOPE}}"), {}, "NOPE, which is not set"),
    (
        alone("deploy: {resources: {reservations: {devices: [{capabilities: [tpu]}]}}}"),
        {},
        "devices that are not NVIDIA's GPUs can't be honoured",
    ),
    (alone("devices: [/dev/neuron0]"), {}, "nothing would show that it has loaded"),
    (alone("command: vllm serve m --host localhost"), {}, "listens on localhost"),
    (alone("scale: 101"), {}, "101 containers, and the limit is 100"),
    (alone("profiles: [p]"), {}, "no service; does it need profiles"),
    (alone("user: me"), {"services": {"a": {"ignore": "env_file"}}}, "of all services or none"),
    (alone("user: me"), {"entry": "b"}, "entry= names 'b', which is not one of: a"),
    (alone("user: me"), {"services": {"b": {}}}, "services= names 'b'"),
    (alone("user: me"), {"services": {"a": {"core": 1}}}, "takes no 'core'"),
    (alone("user: me"), {"services": {"a": {"kind": "vllm"}}}, "kind='vllm' is not VLLM"),
    ("services: {a: {build: .}}", {}, "`build` can't be honoured"),
    ("services: {a: {image: x}, b: {image: x}}", {}, "say with entry= .*: a, b"),
    (f"services: {{a: {LLM}, b: {LLM}}}", {"entry": "a"}, "a and b would compete .* /dev/neuron0"),
    (
        f"services: {{a: {{image: x}}, {WAITS % 'completed_successfully'}}}",
        {"entry": "a"},
        "it is a job, and takes no requests",
    ),
    (
        f"services: {{a: {{image: x, healthcheck: {{disable: true}}}}, {WAITS % 'healthy'}}}",
        {"entry": "b"},
        "its check is disabled",
    ),
]


@pytest.mark.parametrize(("text", "arguments", "words"), REFUSED, ids=[row[2] for row in REFUSED])
def test_a_refusal_is_one_line_that_names_its_cause_and_no_secret(read, text, arguments, words):
    files = {"open.env": f'A="{SECRET}\n', "odd.env": f"A$={SECRET}\n"}
    with pytest.raises(InputError, match=words) as refusal:
        read(text, files, **arguments)
    assert "\n" not in str(refusal.value)
    assert SECRET not in str(refusal.value)


def test_the_ways_out_of_a_refusal_work(read):
    text = f"services: {{a: {LLM}, b: {LLM}, c: {{image: x, privileged: true, build: .}}}}"
    services = {
        "a": {"cores": 1},
        "b": {"cores": 1},
        "c": {"kind": TGI, "model": "m", "ignore": "privileged"},
    }
    group = read(text, entry="a", services=services)
    assert [need.cores for need in group._needs()] == [1, 1, None]


def test_a_folder_with_no_file_does_not_borrow_its_parent_s(read, tmp_path):
    read(alone("user: me"))
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="it has no compose file"):
        Group.from_compose(tmp_path / "empty")._members()


def test_any_edit_gives_a_kept_group_another_key(read, harness):
    def key(keys, secret=SECRET):
        top = "secrets: {s: {environment: S}}"
        group = read(alone(f"secrets: [s], {keys}", top), variables={"S": secret})
        return key_of(group, group._needs(), 1, harness.backend)

    keys = [key("user: me"), key("user: you"), key("user: me, container_name: bee")]
    assert len({*keys, key("user: me", secret="another")}) == 4
    assert key("user: me") == keys[0]


def test_the_file_is_read_once_and_only_for_a_selected_test(runs, calls_of_compose):
    runs.write(MARKED + "\n    def test_other(): pass")
    runs.run("-k", "other").assert_outcomes(passed=1, deselected=2)
    assert calls_of_compose() == ""

    result = runs.run()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*test_marked: *there is no file *compose.yaml"])

    (runs.pytester.path / "compose.yaml").write_text(f"services: {{llm: {LLM}}}")
    result = runs.run("--neuron-plan", "--neuron-runtime=docker")
    result.stdout.fnmatch_lines(["start group of */compose.yaml on *, from v", "1 shared server*"])
    assert calls_of_compose().count("config") == 1

    result = runs.run("-rs")
    result.assert_outcomes(passed=1, skipped=2)
    result.stdout.fnmatch_lines(["*needs --neuron-runtime=docker*"])


def test_only_an_external_volume_keeps_a_group_from_being_reused(read):
    top = "volumes: {own: {}, theirs: {external: true}}"
    group = read(alone("volumes: ['own:/a', 'theirs:/b']", top))
    problems = group.inputs(in_container=True).problems()
    assert problems == ["the named volume theirs can't be checked for changes"]
