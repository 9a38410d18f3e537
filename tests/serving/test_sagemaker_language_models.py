"""vLLM and TGI behind real boto3 and a stand-in for AWS. Real vLLM is behind it in tests/real."""

import json
import re
import shlex
import threading

import pytest
from support.attaching import attach_fixture  # noqa: F401
from support.sagemaker import COMPONENT, NAME, event, parts_of, sagemaker_fixture  # noqa: F401

from pytest_neuron import TGI, VLLM, HTTPServer, LoadError, NoEvidence, RequestError
from pytest_neuron.checks import repeating
from pytest_neuron.checks.traffic import Call
from pytest_neuron.errors import InputError

URL = f"sagemaker://{NAME}"
MODEL = "org/model"
SHAPE = {"cores": 2, "batch_size": 4, "sequence_length": 256}
STARTED = "INFO:     Application startup complete.\n"
CRASH = "RuntimeError: Engine core initialization failed. See root cause above.\n"
pytestmark = pytest.mark.usefixtures("sagemaker")


def built(batch_size):
    return (
        f"{MODEL} is not a neuron model, but a cached configuration is available using instance "
        f"type inf2, batch size = {batch_size}, sequence length = 256, tp = 2, dtype = bfloat16.\n"
    )


@pytest.fixture
def harness(sagemaker, harness):
    """It detaches before the stand-in's variables go."""
    return harness


@pytest.fixture
def vllm(sagemaker, harness):
    server = harness.launch(VLLM(MODEL, flavor="optimum", **SHAPE))
    sagemaker.host(server, SM_ON_MODEL=MODEL)
    return server


@pytest.fixture
def tgi(sagemaker, harness):
    server = harness.launch(TGI(MODEL, **SHAPE))
    sagemaker.host(server, MODEL_ID=MODEL)
    return server


@pytest.mark.parametrize(("kind", "path"), [(VLLM, ""), (TGI, f"/{COMPONENT}")])
def test_it_answers_as_it_does_here(request, sagemaker, attach, kind, path):
    here = request.getfixturevalue(kind.kind)
    sagemaker.component = {} if path else None
    server = attach(kind(MODEL, url=URL + path, **SHAPE))

    server.assert_loaded()
    assert "InvokeEndpointWithResponseStream" not in sagemaker.calls
    assert server.generate("Grüß 世界", 6) == here.generate("Grüß 世界", 6)
    assert server.chat("Hello", 6) == here.chat("Hello", 6)
    assert sagemaker.calls.count("InvokeEndpointWithResponseStream") == 2
    server.assert_loaded(messages="Hello")
    assert server.benchmark(max_tokens=4, requests=4, concurrency=2).answered == 4
    assert server.generate(server.prompt_of(20), 1).prompt_tokens == 20
    with pytest.raises(RequestError) as refused:
        server.generate("Hi", 4, stream=False, best_of=1, top_p=7)
    assert refused.value.status in (400, 422)

    server.assert_selected(batch_size=4, sequence_length=256)
    with pytest.raises(AssertionError, match="selected batch_size 4, not 8"):
        server.assert_batch_size(8)
    for unseen in (server.measure_batch_size, lambda: server.assert_batch_consistent(["a", "b"])):
        with pytest.raises(NoEvidence, match="only POST /invocations, and not GET /metrics"):
            unseen()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "unseen"), [(VLLM, "/metrics"), (TGI, "/info")])
def test_a_check_that_needs_another_route_is_not_judged(request, attach, harness, kind, unseen):
    request.getfixturevalue(kind.kind)
    attach(kind(MODEL, url=URL, **SHAPE)).check("loaded", "settings", "lengths", "cancellation")
    said = "\n".join(event.text for event in harness.emitted("NotJudged"))
    assert re.search(f"only POST /invocations, and not GET {unseen}", said)
    assert not re.search("loaded:|settings:", said)


def test_a_test_s_own_stream_is_the_container_s(attach, vllm):
    body = {"prompt": "Hi", "max_tokens": 3, "stream": True}
    server = attach(VLLM(MODEL, url=URL))
    with server.post("/invocations", json=body, stream=True) as reply:
        lines = [line for line in reply.iter_lines() if line]
    assert reply.headers["Content-Type"].startswith("text/event-stream")
    assert (len(lines), lines[-1]) == (4, b"data: [DONE]")
    assert server.post("/invocations", json=body).text.endswith("data: [DONE]\n\n")


def test_a_stream_that_ends_badly_is_no_answer_and_is_not_repeated(sagemaker, attach, vllm):
    server = attach(VLLM(MODEL, url=URL))
    payload = json.dumps({"Message": "the model took too long"}).encode()
    error = event(payload, {":message-type": "exception", ":exception-type": "ModelStreamError"})
    endings = {
        "the model took too long": [error],
        "broke off": [],
        "[Cc]hecksum": [error[:-1] + b"?"],
    }
    for words, ending in endings.items():
        sagemaker.events_of = lambda pieces, ending=ending: [next(parts_of(pieces)), *ending]
        with pytest.raises(RequestError, match=words):
            server.generate("Hi", 8)
    assert sagemaker.calls.count("InvokeEndpointWithResponseStream") == len(endings)


def test_a_stream_of_empty_parts_ends_at_the_deadline(sagemaker, attach, vllm, monkeypatch):
    server = attach(VLLM(MODEL, url=URL))
    monkeypatch.setattr("pytest_neuron.probes.generation.TOKEN_TIMEOUT", 0.5)
    has_left = threading.Event()

    def for_ever(pieces):
        try:
            while not has_left.wait(0.02):
                yield from parts_of([b""])
        finally:
            has_left.set()

    sagemaker.events_of = for_ever
    with pytest.raises(RequestError, match=r"gave no token for 0\.5 s"):
        server.generate("Hi")
    assert has_left.wait(60)


def test_the_hosted_variables_and_the_reply_must_both_show_the_model(sagemaker, attach, vllm):
    with pytest.raises(AssertionError, match="serves org/model, and the spec's model is org/other"):
        attach(VLLM("org/other", url=f"{URL}?model=ranker")).assert_loaded()
    with pytest.raises(NoEvidence, match=r"can't be compared with /models/m.*\?model=NAME"):
        attach(VLLM("/models/m", url=URL)).assert_loaded()
    attach(VLLM("/models/m", url=f"{URL}?model=ranker")).assert_loaded()
    with pytest.raises(AssertionError, match="the URL's model is other"):
        attach(VLLM(MODEL, url=f"{URL}?model=other")).assert_loaded()
    sagemaker.model["Environment"]["SM_ON_MODEL"] = "org/other"
    with pytest.raises(AssertionError, match="`org/other` does not exist"):
        attach(VLLM("org/other", url=URL)).assert_loaded()
    sagemaker.denied = {"DescribeModel"}
    with pytest.raises(NoEvidence, match="can't be compared"):
        attach(VLLM(MODEL, url=URL)).assert_loaded()


def test_two_variables_that_name_two_models_prove_neither(sagemaker, attach, harness):
    sagemaker.model["Environment"] |= {"MODEL_ID": MODEL, "HF_MODEL_ID": "org/other"}
    attach(TGI(MODEL, url=URL))
    with pytest.raises(NoEvidence, match="can't be compared"):
        harness.kind.other_model()


def test_every_instance_must_show_the_shape_however_old_its_start(sagemaker, attach):
    sagemaker.created = sagemaker.changed = sagemaker.created - 86400
    sagemaker.instances = 2
    sagemaker.log(built(4) + STARTED, "i-a", ago=80000)
    sagemaker.log(built(8), "i-b", ago=100)
    sagemaker.log("GET /ping", "i-a")
    server = attach(VLLM(MODEL, url=URL))
    with pytest.raises(NoEvidence, match="the end of the start of AllTraffic/i-b is not in it"):
        server.assert_batch_size(4)
    sagemaker.log(STARTED, "i-b")
    with pytest.raises(AssertionError, match="4 in AllTraffic/i-a, 8 in AllTraffic/i-b"):
        server.assert_batch_size(4)
    server.assert_selected(sequence_length=256)


def test_an_instance_that_logs_only_requests_is_waited_for(sagemaker, attach):
    sagemaker.created -= 100
    sagemaker.log("Exporting model to neuron with config: {'batch_size': 8}\nConnected", ago=50)
    server = attach(TGI(MODEL, url=URL))
    with pytest.raises(NoEvidence, match="0 of 1 instances have logged lately"):
        server.assert_batch_size(8)
    server.post("/invocations", json={"inputs": "Hi"})
    sagemaker.late_readings = 3
    sagemaker.log("Success")
    server.assert_batch_size(8)


def test_hosted_variables_that_override_or_cap_a_build_count(sagemaker, attach):
    sagemaker.log(built(8) + STARTED)
    sagemaker.log("Exporting model to neuron with config: {'batch_size': 8}\nConnected")
    sagemaker.model["Environment"] |= {"SM_ON_MAX_NUM_SEQS": "2", "MAX_CONCURRENT_REQUESTS": "2"}
    with pytest.raises(NoEvidence, match="--max_num_seqs overrides"):
        attach(VLLM(MODEL, url=URL)).assert_batch_size(8)
    with pytest.raises(AssertionError, match="capped at 2"):
        attach(TGI(MODEL, url=URL)).assert_batch_size(8)


def test_a_crash_counts_unless_the_container_has_started_since(sagemaker, attach):
    sagemaker.log(CRASH + built(4) + STARTED)
    attach(VLLM(MODEL, url=URL)).assert_batch_size(4)
    sagemaker.log(CRASH)
    with pytest.raises(
        LoadError, match=r"(?s)gave up on AllTraffic/i-now.*BATCH_SIZE: 4 here, not"
    ):
        attach(VLLM(MODEL, url=URL, **SHAPE))


@pytest.mark.parametrize(
    ("path", "component", "words"),
    [
        ("", {}, f"Name one in its URL, as in {URL}/COMPONENT"),
        ("/typo", {}, "Could not find inference component"),
        (
            f"/{COMPONENT}",
            {"InferenceComponentStatus": "Failed", "FailureReason": "no room"},
            "no room",
        ),
        (f"/{COMPONENT}", {"FailureReason": "an alarm"}, "rolled back after a failed update"),
    ],
)
def test_a_component_that_does_not_serve_says_why(sagemaker, attach, path, component, words):
    sagemaker.component = component
    with pytest.raises(LoadError, match=words):
        attach(VLLM(MODEL, url=URL + path))


def test_a_component_s_own_container_names_its_model(sagemaker, attach, harness):
    container = {"Environment": {"SM_ON_MODEL": "org/other"}}
    sagemaker.component = {"Specification": {"Container": container}}
    server = attach(VLLM(MODEL, url=f"{URL}/{COMPONENT}"))
    assert "it serves org/other" in harness.kind.other_model()

    request = harness.kind.model_client.request("Hi", 1, {})
    words = shlex.split(repeating.command(server, Call(request), copies=1))
    assert words[:5] == ["aws", "sagemaker-runtime", "invoke-endpoint", "--endpoint-name", NAME]
    assert words[words.index("--inference-component-name") + 1] == COMPONENT
    assert json.loads(words[words.index("--body") + 1]) == request.options["json"]


def test_no_other_kind_attaches():
    with pytest.raises(InputError, match="only VLLM, TGI and TorchServe attach"):
        HTTPServer(url=URL, ready_path="/")
