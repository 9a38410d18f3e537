import contextlib
import gzip
import os
import subprocess
import sys

import pytest
from support.trees import make_tree, write
from support.waiting import eventually

from pytest_neuron import TGI
from pytest_neuron.simulator import chip


def leak(harness_for):
    harness = harness_for(release_timeout=0)
    harness.launch(TGI("leaky", env={"NEURON_SIM_FAULT": "stuck-core"}))
    assert harness.end()


@pytest.mark.slow
def test_status_shows_holders_outsiders_and_waiters(command, harness, outsider, runs):
    harness.lease((2, 3))
    holder = outsider(harness.root, "9")
    runs.write("@pytest.mark.neuron(cores='2-2')\ndef test_waits(): pass")
    runs.start()
    eventually(lambda: len(runs.ledger().claims) == 2)
    code, shown = command("status", "--json")
    states = {core["core"]: core["state"] for core in shown["cores"] if core["state"] != "free"}
    assert (code, len(shown["cores"]), states) == (0, 32, {2: "leased", 3: "leased", 9: "busy"})
    assert [waiter["label"] for waiter in shown["waiting"]] == ["test_it.py::test_waits"]
    text = command("status")[1]
    assert all(
        part in text
        for part in ("2-3 ", "a test (", f"pid {holder.pid}", "waiting for 1 core since")
    )


@pytest.mark.slow
def test_a_blocked_core_is_a_finding_until_it_is_forgotten(command, harness_for):
    leak(harness_for)
    assert (command("status")[0], command("doctor")[0]) == (1, 1)
    code, text = command("reap")
    assert (code, "cores 0-1 stay blocked: leaked by tgi leaky" in text) == (1, True)
    assert "reload the driver" in text
    assert command("reap", "--forget=7")[0] == 2
    assert command("reap", "--forget=0-1", "--dry-run")[0] == 0
    assert command("reap", "--forget=0", "--dry-run")[1].startswith("core 1 would stay blocked")
    assert command("reap", "--forget=0", "--json")[1]["blocks"][0]["blocked"] == [1]
    assert (command("reap", "--forget=all")[0], command("reap")) == (
        0,
        (0, "nothing to clean up\n"),
    )


def test_without_hardware_status_cannot_judge_and_doctor_says_what_to_do(
    command, monkeypatch, tmp_path
):
    monkeypatch.delenv("PYTEST_NEURON_SIM")
    code, shown = command("status", "--json", f"--neuron-root={tmp_path}")
    assert (code, "no Neuron device" in shown["error"]) == (2, True)
    write(tmp_path, "sys/devices/virtual/dmi/id/product_name", "inf2.xlarge")
    code, text = command("doctor", f"--neuron-root={tmp_path}")
    assert (code, "fix: Run `sudo modprobe neuron`" in text) == (1, True)


@pytest.mark.slow
def test_doctor_gives_each_problem_its_fix(command, monkeypatch, short_tmp):
    assert command("doctor")[0] == 0
    monkeypatch.delenv("PYTEST_NEURON_SIM")
    monkeypatch.setenv("DOCKER_HOST", "unix:///nowhere.sock")
    (short_tmp / "state").chmod(0o1777)
    root = make_tree(short_tmp / "root", counters=False)
    code, shown = command("doctor", "--json", f"--neuron-root={root}")
    failed = {check["name"]: check["fix"] for check in shown["checks"] if check["status"] == "FAIL"}
    assert (code, list(failed)) == (1, ["release check", "state", "engine"])
    assert all(failed.values())


@pytest.mark.slow
def test_a_device_whose_reset_failed_is_a_finding(command, harness):
    chip.reset(str(harness.root / "dev/neuron3"), fail=True)
    code, text = command("doctor")
    assert code == 1
    assert "FAIL device 3: its reset failed" in text
    assert "neuron3/reset" in text
    code, shown = command("status", "--json")
    assert code == 1
    assert [core["core"] for core in shown["cores"] if core["state"] == "failed"] == [6, 7]


@pytest.mark.slow
def test_doctor_names_a_device_with_no_process_slot_left(command, harness):
    with contextlib.ExitStack() as stack:
        for _ in range(16):
            stack.callback(os.close, chip.attach(str(harness.root / "dev/neuron2")))
        code, text = command("doctor")
    assert code == 1
    assert "FAIL device 2: all its process slots are taken" in text


@pytest.mark.parametrize("driver", ["2.24.7.0", "2.99.0.0"])
def test_a_mark_with_no_holder_is_shown_on_a_fresh_ledger(command, harness, driver):
    write(harness.root, "sys/module/neuron/version", f"{driver}\n")
    (harness.root / "dev/neuron1").write_bytes(chip.SLOT.pack(0) + chip.SLOT.pack(float("inf")))
    cores = command("status", "--json")[1]["cores"]
    assert [core["core"] for core in cores if core["state"] == "busy"] == [3]
    assert "warn core 3: in use" in command("doctor")[1]


def test_doctor_tries_its_assumptions_with_a_holder(command, images):
    code, text = command("doctor", "--image", images.bare)
    assert code == 0, text
    assert "the runtime started on core 31, as core 1 of /dev/neuron0" in text
    assert all(f"ok   release by {source}" in text for source in ("marks", "pids", "memory"))


def test_doctor_reports_a_holder_on_the_wrong_core(command, images):
    wrong = images.derive(
        images.bare,
        {"/usr/local/bin/python": '#!/bin/sh\nNEURON_RT_VISIBLE_CORES=0 exec python3 "$@"\n'},
    )
    code, text = command("doctor", "--image", wrong)
    assert (code, "FAIL container numbering" in text, "newly marked: core 30" in text) == (
        1,
        True,
        True,
    )


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_diagnose_a_file_or_standard_input(command, tmp_path, pack):
    log = pack(b"OSError: [Errno 28] No space left on device HF_TOKEN=planted-token\n")
    (tmp_path / "log").write_bytes(log)
    code, shown = command("diagnose", "--json", str(tmp_path / "log"))
    assert (code, shown["cause"], shown["category"]) == (1, "disk-full", "infrastructure")
    assert shown["evidence"].endswith("HF_TOKEN=***")
    piped = subprocess.run(
        [sys.executable, "-m", "pytest_neuron.cli", "diagnose"], input=log, capture_output=True
    )
    assert (piped.returncode, b"remedy:" in piped.stdout) == (1, True)


@pytest.mark.parametrize(
    ("content", "code", "said"),
    [
        (b"all is well\n", 0, "nothing in it names a known cause"),
        (b"", 2, "is empty"),
        (None, 2, "can't read"),
    ],
)
def test_diagnose_with_nothing_to_name(command, tmp_path, content, code, said):
    if content is not None:
        (tmp_path / "log").write_bytes(content)
    result = command("diagnose", str(tmp_path / "log"))
    assert (result[0], said in result[1]) == (code, True)
