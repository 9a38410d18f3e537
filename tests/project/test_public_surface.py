"""What users rely on. A name may be added here, but never changed or removed."""

import dataclasses
import inspect

import pytest

import pytest_neuron
from pytest_neuron import TGI
from pytest_neuron.plugin import options

COMMON = (
    "cores devices image env args volumes workdir load_timeout docker ports url api_key command"
)
LANGUAGE = "batch_size flavor sequence_length tensor_parallel dtype"


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_names():
    names = "TGI VLLM TorchServe HTTPServer Server Lease Host Launcher"
    names += " NeuronError LoadError NoEvidence Diagnosis Signature Job JobError JobResult Group"
    names += " Dynamo RequestError"
    assert set(pytest_neuron.__all__) == set(names.split())
    assert all(inspect.isclass(getattr(pytest_neuron, name)) for name in names.split())
    assert set(options.MARKERS) == {"neuron", "neuron_server"}
    fixtures = "host lease server launch factory container check"
    assert {f"neuron_{name}" for name in fixtures.split()} == options.FIXTURES
    flags = """accelerator devices cores require sim runtime kube_context kube_namespace
        kube_template image attach keep keep_idle reorder worker_cores lease_timeout
        load_timeout release_timeout progress live_logs cache_dir log_dir report
        update_references plan root state_dir ignore_evidence"""
    assert list(options.OPTIONS) == flags.split()


@pytest.mark.parametrize(
    ("name", "positional", "keywords"),
    [
        ("VLLM", "model", f"{COMMON} port {LANGUAGE}"),
        ("TGI", "model", f"{COMMON} port {LANGUAGE}"),
        ("TorchServe", "model", f"{COMMON} port batch_size flavor workers pin_workers"),
        ("HTTPServer", "command port ready_path ready_text", f"{COMMON} ready_log api evidence"),
        ("Job", "command", f"{COMMON} timeout cache"),
        ("JobResult", "exit_code output logs", ""),
        ("Signature", "cause phrases remedy category", ""),
        ("Diagnosis", "cause evidence remedy category", ""),
        ("Host", "instance_type family devices cores driver_version simulated", ""),
    ],
)
def test_fields(name, positional, keywords):
    kind = getattr(pytest_neuron, name)
    fields = [field for field in dataclasses.fields(kind) if field.name[0] != "_"]
    assert [field.name for field in fields if not field.kw_only] == positional.split()
    assert {field.name for field in fields} == {*positional.split(), *keywords.split()}
    methods = public(kind) - {field.name for field in fields}
    assert methods <= {"from_compose", "from_manifest", "kind", "inputs", "shape"}


def test_a_server_and_its_lease(harness):
    server = harness.launch(TGI("m"))
    assert public(server.lease) == {"cores", "devices", "env", "assert_cores_released"}
    methods = {
        name: " ".join(
            p.name if p.default is p.empty else f"{p.name}={p.default}"
            for p in inspect.signature(member).parameters.values()
            if p.name != "prompt" or p.default is p.empty
        )
        for name in public(server) - {"management_url"}
        if inspect.ismethod(member := getattr(server, name))
    }
    assert methods == {
        "wait_for_log": "pattern timeout=60",
        "get": "path options",
        "post": "path data=None options",
        "generate": "prompt max_tokens=16 params",
        "chat": "messages max_tokens=16 params",
        "embed": "texts params",
        "prompt_of": "tokens",
        "check": "names exclusive=False request",
        "measure_batch_size": "request",
        # With neither `requests` nor `seconds`, it still sends 20.
        "benchmark": (
            "max_tokens=32 messages=None prompts=None input_tokens=None shared_prefix=False "
            "requests=None seconds=None concurrency=None rate=None warmup=2 name=default path=None "
            "extra=None request"
        ),
        # Given prompts still get 16 tokens.
        "record_outputs": "prompts=None max_tokens=None messages=None",
        "assert_matches": "path prompts=None max_tokens=None messages=None model=None",
        "record_embeddings": "texts",
        "record_values": "name numbers",
        "stop": "timeout=30.0 wait=True",
        "kill": "",
        "assert_loaded": "path=None request",
        "assert_batch_size": "size",
        "assert_selected": "settings",
        # Text still gets a tolerance of 0.25.
        "assert_batch_consistent": "prompts=None max_tokens=16 tolerance=None messages=None params",
        "assert_cores_in_use": "",
        "assert_cores_released": "",
    }
    values = {
        "spec",
        "url",
        "urls",
        "model",
        "flavor",
        "lease",
        "load_seconds",
        "exit_code",
        "selected",
        "logs",
    }
    assert public(server) - methods.keys() == values | {"management_url"}
