"""`VLLM` on simulated GPUs, and the references that it writes there for Neuron."""

import json
import re

import pytest
from support.images import CHECKOUT

from pytest_neuron import TGI, VLLM, LoadError
from pytest_neuron.errors import InputError
from pytest_neuron.kinds.images import choose_image
from pytest_neuron.kinds.vllm.arguments import for_neuron_only

GPUS = "p5.48xlarge"


@pytest.fixture
def harness(harness_for):
    return harness_for(sim=GPUS)


def test_it_runs_vllm_s_own_image_with_a_rank_on_each_gpu(harness):
    server = harness.launch(VLLM("org/m", cores=2, batch_size=4, sequence_length=512))
    server.assert_loaded()
    server.assert_cores_in_use()
    server.assert_selected(batch_size=4, sequence_length=512, tensor_parallel=2)
    launch = harness.launched
    assert launch.image_name.startswith("vllm/vllm-openai:v")
    assert "--num-gpu-blocks-override" not in launch.command
    assert launch.is_in_a_cache(launch.env["VLLM_CACHE_ROOT"])
    server.stop()
    server.assert_cores_released()
    assert harness.warnings == []


def test_another_batch_size_fails(harness):
    spec = VLLM("org/m", cores=1, batch_size=4, env={"NEURON_SIM_FAULT": "wrong-batch-size"})
    with pytest.raises(AssertionError, match="selected batch_size 8, not 4"):
        harness.launch(spec).assert_batch_size(4)


def test_a_build_that_runs_on_the_cpu_is_a_fault_without_any_assertion(harness):
    harness.launch(VLLM("org/m", cores=1, env={"NEURON_SIM_FAULT": "cpu-fallback"}))
    (fault,) = harness.faults()
    assert "did not take" in fault


@pytest.mark.parametrize(
    "spec",
    [VLLM("org/m", command="optimum-cli neuron serve --model org/m"), TGI("org/m", image="mine")],
    ids=["optimum", "tgi"],
)
def test_a_neuron_build_that_no_name_gives_away_is_not_started(harness, spec):
    with pytest.raises(LoadError, match="runs on Neuron, and this host is nvidia"):
        harness.open(spec, families=("nvidia",)).launch(spec)


def test_an_argument_for_neuron_is_refused(harness):
    spec = VLLM("org/m", args=["--additional-config", '{"override_neuron_config": {}}'])
    with pytest.raises(InputError, match=r"the --additional-config of .* is for Neuron"):
        harness.launch(spec)


@pytest.mark.parametrize(
    ("words", "refused"),
    [
        ("--override_neuron_config={}", True),
        ("--additional-config.neuron_config.x 1", True),
        ('--kv-transfer-config {"kv_connector":"NeuronNixlConnector"}', True),
        ("--device neuron", True),
        ("--sequence_length 8", True),
        ("--additional-config={} aws-neuron/m", False),
        ("--served-model-name neuron --device cuda", False),
    ],
)
def test_which_arguments_are_for_neuron(words, refused):
    assert bool(for_neuron_only(words.split())) == refused


def test_a_swap_of_the_image_for_neuron_does_not_reach_gpus():
    spec = VLLM("org/m")
    swaps = {choose_image(spec, None, {}).name: "mirror/vllm"}
    assert choose_image(spec, "inf2", swaps).name == "mirror/vllm"
    assert choose_image(spec, "nvidia", swaps) == choose_image(spec, "nvidia", {})


@pytest.mark.slow
def test_the_manual_s_suites_write_on_gpus_and_check_on_trainium(runs, monkeypatch):
    page = (CHECKOUT / "docs/guides/gpu-references.md").read_text()
    # Here the stand-ins play both sides.
    page = page.replace("real=True", "real=False")
    one_spec, two_specs = re.findall(r"(?ms)^```python\n(.*?)^```", page)
    runs.pytester.makepyfile(test_one=one_spec, test_two=two_specs)
    monkeypatch.setenv("NEURON_SIM_TOKEN_SECONDS", "0")
    path = runs.pytester.path / "references/qwen3.json"

    runs.sim = GPUS
    runs.run("--neuron-update-references").assert_outcomes(passed=2, skipped=1)
    written = path.read_text()
    assert re.fullmatch(r"vllm/vllm-openai:\S+ on NVIDIA GPUs", json.loads(written)["made_by"])

    runs.sim = "trn1.32xlarge"
    runs.run().assert_outcomes(passed=2, skipped=1)
    monkeypatch.setenv("NEURON_SIM_FAULT", "drift")
    result = runs.run("test_one.py")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*does not match *qwen3.json*on NVIDIA GPUs*"])
    assert path.read_text() == written
