"""What counts as evidence from TensorRT-LLM. tests/real/test_real_tensorrt.py runs Dynamo's."""

import json
import os
import re
import sys

import pytest
from support.images import CHECKOUT

from pytest_neuron import Dynamo, HTTPServer, LoadError, NoEvidence
from pytest_neuron.core.log import Log
from pytest_neuron.kinds import tensorrt
from pytest_neuron.kinds.dynamo.discovery import parse_card
from pytest_neuron.probes.evidence import Selected
from pytest_neuron.util.redaction import Redactor

DYNAMO_ECHO = "INFO TensorRT-LLM engine args: {'max_seq_len': 4096, 'max_batch_size': 8}"
OWN_ECHO = "model='m' max_batch_size=8 max_seq_len=4096 max_beam_width=1"
MODEL_LIMIT = "[TRT-LLM] [W] ... the model can support (4090). Setting max_seq_len to 4090."


def executor(length, batch=4):
    return (
        f"[01/02/2027-12:00:00] [TRT-LLM] [RANK 0] [I] max_seq_len={length}, "
        f"max_num_requests={2 * batch}, max_num_tokens=8192, max_batch_size={batch}"
    )


def selected_in(tmp_path, *lines):
    log = Log(tmp_path / "log", Redactor())
    log.write("".join(f"{line}\n" for line in lines).encode())
    return Selected("it", [tensorrt.source(log)])


@pytest.mark.parametrize(
    ("lines", "length"),
    [
        ([DYNAMO_ECHO, executor(512), executor(4097)], 4096),
        ([executor(4103), OWN_ECHO], 4096),
        (["[TRT-LLM] [I] ... using inferred value 8192", executor(8193)], 8192),
        ([DYNAMO_ECHO, executor(4097), executor(1024)], 1024),
        ([executor(4064), OWN_ECHO], 4064),
        ([DYNAMO_ECHO, MODEL_LIMIT, executor(4097)], 4090),
        ([DYNAMO_ECHO, executor(8193)], 8193),
    ],
    ids=["trial", "draft", "inferred", "cut", "cut a little", "model's limit", "overridden"],
)
def test_the_length_is_what_the_last_executor_made_room_for(tmp_path, lines, length):
    assert dict(selected_in(tmp_path, *lines)) == {"batch_size": 4, "sequence_length": length}


def test_echoes_alone_prove_nothing(tmp_path):
    with pytest.raises(NoEvidence, match="TLLM_LOG_LEVEL"):
        selected_in(tmp_path, DYNAMO_ECHO, OWN_ECHO).compare({"sequence_length": 4096}, {})


@pytest.fixture
def trtllm_serve(tmp_path):
    """The spec of a program of that name, which prints these lines and then waits."""

    def spec(*lines):
        script = tmp_path / "trtllm-serve"
        text = "\n".join(lines)
        script.write_text(f"import signal\nprint({text!r}, flush=True)\nsignal.pause()\n")
        command = [sys.executable, script, "m", "--max_batch_size", "8"]
        return HTTPServer(command, cores=1, ready_path=None, ready_log="startup complete")

    return spec


def test_trtllm_serve_s_settings_come_from_its_log(harness, trtllm_serve):
    server = harness.launch(trtllm_serve(executor(4097), OWN_ECHO, "Application startup complete"))
    server.assert_selected(batch_size=4, sequence_length=4096)
    with pytest.raises(AssertionError, match=r"batch_size 4, not 8\n +asked: +8"):
        server.assert_batch_size(8)


@pytest.mark.slow
def test_the_manual_s_example_passes_unless_the_gpus_go_unused(runs, tmp_path, monkeypatch):
    page = (CHECKOUT / "docs/reference/tensorrt-llm.md").read_text()
    runs.pytester.makepyfile(*re.findall(r"(?ms)^```py\n(.*?)^```", page))
    # The stand-in for vLLM speaks the same API.
    program = tmp_path / "trtllm-serve"
    program.write_text(
        f"#!{sys.executable} -u\nimport sys\nfrom pytest_neuron.simulator.vllm import main\n"
        f"print({executor(4096)!r})\nmain('upstream', ['serve', *sys.argv[1:6], '-tp', '2'])\n"
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    runs.sim = "p5.48xlarge"
    runs.run().assert_outcomes(passed=1)

    (suite,) = runs.pytester.path.glob("test_*.py")
    suite.write_text(suite.read_text().replace("    neuron_server.assert_cores_in_use()\n", ""))
    monkeypatch.setenv("NEURON_SIM_FAULT", "cpu-fallback")
    result = runs.run()
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*did not take*"])


def test_a_start_ends_when_the_executor_gives_up_though_its_processes_live(harness, trtllm_serve):
    spec = trtllm_serve("KeyError: 'lm_head'", "RuntimeError: Executor worker returned error")
    with pytest.raises(LoadError, match="gave up") as failed:
        harness.launch(spec)
    assert "lm_head" in failed.value.diagnosis.evidence


@pytest.mark.parametrize(
    ("command", "logged", "length"),
    [
        ("python3 -m dynamo.vllm", "", 4096),
        ("sh start.sh", "Initializing a V1 LLM engine", 4096),
        ("sh start.sh", executor(1024), 1024),
        ("sh start.sh", "", None),
        ("python3 -m dynamo.sglang", "", None),
        ("python3 -m dynamo.trtllm", "", None),
    ],
)
def test_a_card_counts_only_from_a_worker_that_does_not_echo(harness, command, logged, length):
    spec = Dynamo(worker=HTTPServer(command, cores=1))
    worker, _ = harness.open(spec).prepare(spec)
    config = {"context_length": 4096}
    card = {"display_name": "m", "worker_type": "aggregated", "runtime_config": config}
    worker.kind._registration.card = parse_card(json.dumps({"card_json": card}).encode())
    worker.kind.log.write(f"{logged}\n".encode())
    assert Selected("it", worker.kind.sources()).get("sequence_length") == length
