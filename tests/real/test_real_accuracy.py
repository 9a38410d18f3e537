"""The rules of accuracy on SmolLM2, in real vLLM. `benchmarks/accuracy.py` has more builds."""

import pytest
from support.smol_builds import DAMAGED, HARMLESS, judge, suite, without_logprobs

from pytest_neuron.probes.prompts import DEFAULT_PROMPTS

# The fewest prompts that are judged together. Six tokens leave each verdict a wide margin.
QUESTIONS = f"{DEFAULT_PROMPTS[::2]}, 6"
MATCHES = f"neuron_server.assert_matches('smol.json', {QUESTIONS})"
DOES_NOT_MATCH = f"with pytest.raises(AssertionError, match='the mean gap'): {MATCHES}"
RECORDS_A_CHAT = "neuron_server.record_outputs(messages=['What is a compiler?'], max_tokens=3)"


@pytest.mark.timeout(1200)
def test_rounding_passes_and_damage_fails(runs, images, real_servers):
    def record(changes, then, *flags):
        image = images.for_gpus(images.real_vllm(real_servers))
        runs.write(suite(image, real_servers, changes, QUESTIONS, then))
        result, report = runs.report("--neuron-runtime=docker", *flags)
        result.assert_outcomes(passed=1)
        return report

    # The reference is written on a simulated GPU, and judges servers on simulated cores.
    runs.sim = "p5.48xlarge"
    fp32 = record(HARMLESS["fp32"], f"{MATCHES}; {RECORDS_A_CHAT}", "--neuron-update-references")
    assert "on NVIDIA GPUs" in (runs.pytester.path / "smol.json").read_text()
    runs.sim = "trn1.32xlarge"
    base = record({}, MATCHES)
    skipped = record(DAMAGED["skipped-layer"], DOES_NOT_MATCH)

    *_, chat = fp32["tests"][0]["generations"].values()
    assert [len(choice["top"]) for choice in chat["logprobs"]] == [5, 5, 5]
    # The gate compares only runs of one sort of host. All three really ran on this CPU.
    fp32["hosts"] = base["hosts"]
    fp32["tests"][0]["host"] = base["tests"][0]["host"]
    for new, standing in ((fp32, set()), (skipped, {"drift"})):
        by_gap = judge(base, new)
        by_splits = judge(without_logprobs(base), without_logprobs(new))
        for result, measure in ((by_gap, "mean gap in logprobs"), (by_splits, "splits per")):
            assert {finding.change for finding in result.standing} == standing
            assert not result.doubts
            assert any(figure.name.startswith(measure) for figure in result.figures)
        # Or the harmless build would be the baseline again, and would prove nothing.
        first = DEFAULT_PROMPTS[0]
        assert base["tests"][0]["generations"][first] != new["tests"][0]["generations"][first]


def test_an_embedding_server_is_checked_and_recorded(runs, images, real_servers):
    runs.write(
        f"""
        MODEL, IMAGE = {str(real_servers / "models/smol")!r}, {images.real_vllm(real_servers)!r}
        ARGS = "--enforce-eager --runner pooling --convert embed"
        SPEC = VLLM(MODEL, image=IMAGE, batch_size=3, sequence_length=512, args=ARGS)

        @pytest.mark.neuron_server(SPEC)
        def test_it(neuron_server):
            neuron_server.assert_loaded()
            tell("vectors", neuron_server.record_embeddings(["a cat", "tax law"]))
            tell("together", neuron_server.embed(["a cat", "tax law"]))
            assert neuron_server.measure_batch_size() == 3
            neuron_server.assert_batch_consistent(["a cat", "tax law"])
            assert len(neuron_server.benchmark(requests=3, warmup=0).latencies) == 3
            neuron_server.kill()
        """
    )
    result, report = runs.report("--neuron-runtime=docker")
    result.assert_outcomes(passed=1)
    cat, law = runs.hear("vectors")
    assert len(cat) == 576
    assert cat != law
    assert runs.hear("together") == [pytest.approx(cat), pytest.approx(law)]
    assert report["tests"][0]["vectors"]["a cat"]["values"] == pytest.approx(cat, rel=1e-6)
