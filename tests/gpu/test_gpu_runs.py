"""Whole runs and commands on the simulated host with GPUs."""

import re

import pytest
from support.gpus import P5, befall

TABLE = """
OWN = HTTPServer(["true"], cores=1)

@pytest.mark.neuron(family="nvidia")
def test_for_gpus(): pass

@pytest.mark.neuron(family=["nvidia", "trn1"])
def test_for_both(): pass

@pytest.mark.neuron(family="trn1")
def test_neuron_family(): pass

@pytest.mark.neuron(family=["nvidia", "trn1"], lnc=1)
def test_core_size(): pass

@pytest.mark.neuron(family=["nvidia", "trn1"])
@pytest.mark.neuron_server(TGI("m", cores=2))
def test_neuron_image(): pass

@pytest.mark.neuron_server(VLLM("m", cores=2, flavor="nxdi"))
def test_neuron_flavor(): pass

@pytest.mark.neuron_server(VLLM("m", cores=2))
def test_portable_kind(): pass

@pytest.mark.neuron(cores=1)
@pytest.mark.neuron_server(VLLM("m", cores=2))
def test_portable_kind_and_own_cores(): pass

@pytest.mark.neuron_server(OWN)
def test_unknown_server(): pass

@pytest.mark.neuron(family="nvidia")
@pytest.mark.neuron_server(OWN)
def test_unknown_server_for_gpus(): pass

@pytest.mark.neuron
def test_unmarked(): pass
"""


def skips_of(runs):
    runs.write(TABLE)
    result = runs.run("--neuron-plan")
    assert result.ret == 0
    return dict(re.findall(r"skip test_it.py::test_(\w+): (.*)", str(result.stdout)))


def test_by_default_only_the_tests_for_gpus_skip(runs):
    skips = skips_of(runs)
    assert set(skips) == {"for_gpus", "unknown_server_for_gpus"}
    assert skips["for_gpus"].startswith("needs --neuron-accelerator=nvidia")


def test_on_gpus_all_that_may_need_neuron_skips(gpu_runs):
    skips = skips_of(gpu_runs)
    for_neuron = {name for name, why in skips.items() if "--neuron-accelerator=neuron" in why}
    unmarked = {name for name, why in skips.items() if 'neuron(family="nvidia")' in why}
    assert for_neuron == {"neuron_family", "core_size", "neuron_image", "neuron_flavor"}
    assert unmarked == {"portable_kind_and_own_cores", "unknown_server", "unmarked"}
    assert set(skips) == for_neuron | unmarked


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--neuron-accelerator=amd"], "expected neuron or nvidia"),
        (["--neuron-accelerator=neuron"], f"{P5} is no Neuron host"),
        (["--neuron-devices=8"], "names GPU 8, but this host has GPUs 0-7"),
    ],
)
def test_a_bad_option_is_explained(gpu_runs, flags, words):
    gpu_runs.write(TABLE)
    result = gpu_runs.run("--neuron-plan", *flags)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert words in f"{result.stdout}{result.stderr}"


def test_the_summary_and_the_report_say_gpu(gpu_runs):
    gpu_runs.write("""
        @pytest.mark.neuron_server(VLLM("m", cores="4-5"))
        def test_it(neuron_server):
            neuron_server.assert_cores_in_use()
        """)
    result, report = gpu_runs.report()
    result.assert_outcomes(passed=1)
    lines = [f"SIMULATED {P5}, driver *, GPUs 0-7", "server *GPUs *load*", "GPU time over *"]
    result.stdout.fnmatch_lines(lines)
    assert report["hosts"][0]["accelerator"] == "nvidia"
    assert (report["servers"][0]["cores"], report["servers"][0]["release"]) == ([4, 5], "free")


@pytest.mark.slow
def test_the_commands_show_a_fault_until_it_is_forgotten(gpu_runs, harness_for, outsider):
    run = harness_for(P5)
    stack = run.lease((0,))
    befall(run.root, 0, "xid=79")
    stack.close()
    befall(run.root, 7, "mig")
    stranger = outsider(run.root, "3")

    status = gpu_runs.command("status")
    assert status.returncode == 1
    assert re.search(r"(?m)^0 +blocked .*Xid 79 on GPU 0", status.stdout)
    assert re.search(rf"(?m)^3 +busy +pid {stranger.pid}", status.stdout)
    assert "GPU 7 is left out: it is in MIG mode" in status.stdout
    doctor = gpu_runs.command("doctor")
    assert "FAIL GPU 0: out of order after Xid 79" in doctor.stdout
    assert "GPU 0 stays blocked" in gpu_runs.command("reap").stdout
    assert gpu_runs.command("reap", "--forget=0").returncode == 0
    assert gpu_runs.command("doctor").returncode == 0


@pytest.mark.slow
def test_a_gate_judges_runs_on_gpus(gpu_runs):
    gpu_runs.write("""
        @pytest.mark.neuron_server(VLLM("m", cores=1, batch_size=4))
        def test_it(neuron_server):
            neuron_server.assert_batch_size(4)

        @pytest.mark.neuron(family="trn1")
        def test_for_another_chip(): pass
        """)
    sides = ["--baseline", "vllm=today", "--candidate", "vllm=next"]
    gate = gpu_runs.command("gate", *sides, "--out", "gate", "--")
    assert gate.returncode == 0, gate.stdout + gate.stderr
    assert "1 Neuron test compared" in gate.stdout
