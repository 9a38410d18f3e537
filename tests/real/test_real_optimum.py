"""Real optimum-neuron on vLLM 0.11, in a real engine, with the Neuron SDK and the model stubbed.

The stub prints what it was really asked to build. Its hub has builds of 8x1024, 4x1024 and 2x512.
"""

import pytest
from support.healthy import assert_no_false_alarm
from support.optimum_image import OptimumImages, export_to_hub_cache
from support.sagemaker import NAME, sagemaker_fixture  # noqa: F401

from pytest_neuron import VLLM, NoEvidence


@pytest.fixture(scope="module")
def image(engine, real_servers):
    return OptimumImages(engine.client).real_optimum(real_servers)


@pytest.fixture
def model(real_servers):
    return real_servers / "models/smol"


@pytest.fixture
def harness(harness_for):
    return harness_for("inf2.xlarge", runtime="docker", load_timeout=600)


def test_it_loads_answers_proves_its_build_and_frees_its_cores(sagemaker, harness, image, model):
    env = {"SM_ON_SERVED_MODEL_NAME": "smol", "SM_ON_DISABLE_LOG_STATS": ""}
    server = harness.launch(VLLM(str(model), image=image, cores=2, batch_size=4, env=env))

    server.assert_loaded()
    server.assert_cores_in_use()
    assert (server.flavor, server.model) == ("optimum", "smol")
    assert "'disable_log_stats': True" in server.logs
    assert "Paris" in server.generate("The capital of France is", max_tokens=4).text

    assert "stub built 4x1024" in server.logs
    server.assert_selected(batch_size=4, sequence_length=1024, tensor_parallel=2, dtype="bf16")
    with pytest.raises(AssertionError, match="selected batch_size 4, not 8"):
        server.assert_batch_size(8)

    sagemaker.host(server, SM_ON_MODEL="/opt/ml/model", **env)
    assert_answers_alike_when_hosted(harness, server)

    assert_no_false_alarm(server.logs)
    assert harness.end() == []


def assert_answers_alike_when_hosted(harness, server):
    """Its real /invocations and its real log, behind the stand-in for AWS."""
    hosted = harness.launch(VLLM(server.spec.model, url=f"sagemaker://{NAME}?model=ranker"))
    hosted.assert_loaded()
    assert hosted.generate("The capital of", 4) == server.generate("The capital of", 4)
    assert hosted.chat("Hello", 4) == server.chat("Hello", 4)
    result = hosted.benchmark(max_tokens=3, requests=2, warmup=0)
    assert 0 < result.time_to_first_token < result.p50
    hosted.assert_selected(batch_size=4, sequence_length=1024, tensor_parallel=2, dtype="bf16")
    assert hosted.post("/invocations", json={"prompt": "Hi", "model": "other"}).status_code == 404
    # With no name it answers too.
    assert hosted.generate("The capital of", 2, model=None).tokens == 2


def test_a_build_that_vllm_s_flags_override_is_never_taken_as_selected(harness, image, model):
    args = "--max-num-seqs 2 --max-model-len 512"
    server = harness.launch(VLLM(str(model), image=image, cores=2, args=args))

    assert "batch size = 8, sequence length = 1024" in server.logs
    assert "stub built 2x512" in server.logs
    with pytest.raises((AssertionError, NoEvidence)):
        server.assert_batch_size(8)
    with pytest.raises((AssertionError, NoEvidence)):
        server.assert_selected(sequence_length=1024)
    server.assert_selected(tensor_parallel=2)


def test_an_exported_model_in_a_snapshot_of_links_has_evidence(harness, image, model, tmp_path):
    snapshot = export_to_hub_cache(model, tmp_path, "org/smol", batch_size=3, sequence_length=256)
    server = harness.launch(VLLM(str(snapshot), image=image, cores=2))

    assert "stub built 3x256" in server.logs
    server.assert_selected(batch_size=3, sequence_length=256, tensor_parallel=2, dtype="bf16")
    assert server.measure_batch_size(max_tokens=12) == 3
