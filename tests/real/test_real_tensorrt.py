"""Real `dynamo.trtllm` over a stand-in engine, in containers on simulated GPUs."""

import re
import runpy
import shutil
from pathlib import Path

import pytest
from support import dynamo
from support.images import CHECKOUT

EXAMPLE = "test_tensorrt_draft_model.py"


@pytest.fixture
def run_example(runs, images, real_servers):
    shutil.copytree(CHECKOUT / "examples", runs.pytester.path, dirs_exist_ok=True)
    (runs.pytester.path / "models").mkdir()
    (runs.pytester.path / "models/llama").symlink_to(real_servers / "models/smol")
    runs.sim = "p5.48xlarge"

    def run(**env):
        theirs = runpy.run_path(EXAMPLE)["WORKER"].image
        ours = dynamo.image_with_tensorrt(images, real_servers, **env)
        flags = ["--neuron-runtime=docker", f"--neuron-image={theirs}={ours}"]
        result, report = runs.report(EXAMPLE, *flags, "--neuron-load-timeout=90")
        assert not runs.ledger().leased
        (worker,) = [server for server in report["servers"] if server["cores"]]
        assert len(worker["cores"]) == 2
        assert worker["release"] == "free"
        return result, worker

    return run


def test_the_example_passes(run_example):
    result, _ = run_example()
    result.assert_outcomes(passed=1)


def test_a_length_that_the_engine_cut_is_not_taken_from_the_card(run_example):
    result, _ = run_example(STAND_IN_CACHE_TOKENS="1024")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        ["*selected sequence_length 1024, not 4096", "*asked: *4096", "*TRT-LLM*max_seq_len=1024,*"]
    )


def test_the_worker_s_type_error_is_named_and_its_ranks_give_the_gpus_back(run_example):
    result, worker = run_example(STAND_IN_FAULT="no-draft-folder")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*LoadError: worker0: *", "*evidence: TypeError: *NoneType*"])
    log = Path(re.search(r"log: +(\S+)", result.stdout.str())[1]).read_text()
    # Both ranks held a GPU when their parent died, and had warned of something harmless.
    assert log.count("has its GPU") == 2
    assert "incompatible" in log
    assert "incompatible" not in worker["diagnosis"]["evidence"]
