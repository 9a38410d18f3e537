import subprocess
import sys

import pytest
from support.specs import fault
from support.trees import write
from support.waiting import is_running

from pytest_neuron import TGI, VLLM, HTTPServer, LoadError, TorchServe
from pytest_neuron.core.log import Log
from pytest_neuron.serving import failure


def failure_of(harness, spec):
    with pytest.raises(LoadError) as caught:
        harness.launch(spec)
    caught.value.server.assert_cores_released()
    return caught.value


def script(text, **options):
    return HTTPServer(["sh", "-c", text], port=None, env={"PORT": "{port}"}, **options)


@pytest.mark.parametrize(
    ("spec", "cause", "shown"),
    [
        (VLLM("m", args="--no-such-flag"), "invalid-arguments", "exited with code 2"),
        (VLLM("/no/such/model"), "model-not-found", "/no/such/model"),
        (VLLM("m", env=fault("worker-crash")), "worker-crash", "KeyError: 'lm_head.weight'"),
        (VLLM("m", env=fault("compile-race")), "compile-race", "context_encoding_model_0.hlo"),
        (
            TGI("m", cores=8, tensor_parallel="auto", env={"HF_NUM_CORES": 4}),
            "unsupported-parallelism",
            "Unsupported topology",
        ),
        (VLLM("m", flavor="native"), "driver-runtime-mismatch", "trn2 and later"),
        (VLLM("m", env=fault("misspelt")), "invalid-arguments", "stuck-core"),
        (TGI("m", env=fault("crash-loop")), "collectives-init-failure", "TOP_SP"),
        (TGI("m", env={"HF_NUM_CORES": 8}), "no-cached-model", "available cores 2"),
        (TorchServe("m", env=fault("crash-loop")), "collectives-init-failure", "crash loop"),
        (TorchServe("absent.mar"), "model-not-found", "absent.mar"),
        (HTTPServer(["no-such-program", "{port}"]), "missing-dependency", "no-such-program"),
        (script("kill -9 $$"), "host-out-of-memory", "signal 9"),
        (script("kill -SEGV $$"), "worker-crash", "signal 11"),
        (script("echo goodbye"), None, "exited with code 0"),
    ],
    ids=str,
)
def test_a_fact_ends_the_wait_and_the_cause_is_named(harness, spec, cause, shown):
    error = failure_of(harness, spec)
    assert error.diagnosis.cause == cause
    assert shown in str(error)
    assert error.diagnosis.remedy
    assert len(str(error).splitlines()) <= 20


def test_a_terminal_line_ends_the_wait_before_the_exit(harness, short_tmp):
    write(
        short_tmp,
        "bin/vllm",
        "#!/bin/sh\necho 'ERROR EngineCore failed to start.'; sleep 600",
        0o755,
    )
    harness.remove_stand_ins()
    spec = VLLM("m", env={"PATH": f"{short_tmp}/bin:/usr/bin:/bin"})
    assert "gave up: ERROR EngineCore failed to start." in str(failure_of(harness, spec))


def test_lines_that_only_look_bad_end_nothing(harness):
    text = f"""echo 'Traceback (most recent call last):'; echo 'Core(s) not available'; echo Killed
        exec {sys.executable} -m http.server --bind 127.0.0.1 $PORT"""
    harness.launch(script(text, ready_path="/")).assert_loaded()


def test_a_time_out_says_which_phase_stalled(harness):
    server = harness.launch(VLLM("m", env=fault("hang")), wait=False)
    server.wait_for_log("Sharding weights")
    harness.launched.load_timeout = 0.01
    stalled = r"not ready in 0.01 s: it was still loading, with its log silent for \d+ s"
    with pytest.raises(LoadError, match=stalled) as caught:
        server.assert_loaded()
    assert "load_timeout" in caught.value.diagnosis.remedy


def test_a_probe_that_is_never_answered_does_not_outlast_the_deadline(harness):
    deaf = (
        "import os, socket, time; s = socket.create_server(('127.0.0.1', "
        "int(os.environ['PORT']))); time.sleep(600)"
    )
    spec = HTTPServer([sys.executable, "-c", deaf], env={"PORT": "{port}"}, load_timeout=0.5)
    assert "was not ready in 0.5 s" in str(failure_of(harness, spec))


def test_whoever_took_the_cores_is_named(harness_for, outsider):
    harness = harness_for(release_timeout=0)
    stack = harness.lease(2)
    holder = outsider(harness.root, "0-1")
    with pytest.raises(LoadError, match=f"cores 0-1 held now by pid {holder.pid}") as caught:
        stack.launch(VLLM("m"))
    assert (caught.value.diagnosis.cause, caught.value.diagnosis.category) == (
        "cores-unavailable",
        "infrastructure",
    )


def test_a_known_conflict_explains_a_failed_runtime_start(harness_for):
    write(harness_for().root, "sys/module/neuron/version", "2.29.0.0")
    harness = harness_for()
    text = (
        "echo 'ERROR NRT:nrt_infodump NRT version: 2.31.24.0'; echo 'Failure: NRT_FAILURE in "
        "nrt_init()'; exit 1"
    )
    diagnosis = failure_of(harness, script(text)).diagnosis
    assert diagnosis.cause == "driver-runtime-mismatch"
    assert "drivers from 2.29 need runtime 2.33" in diagnosis.evidence


@pytest.mark.parametrize(("compiling", "cause"), [(False, "stale-compile-lock"), (True, None)])
def test_a_lock_is_stale_only_if_no_compiler_runs(
    harness, monkeypatch, short_tmp, compiling, cause
):
    monkeypatch.setattr(failure, "all_pids", list)  # other tests' compilers
    compiler = write(short_tmp, "neuronx-cc", "#!/bin/sh\necho compiling; sleep 600", 0o755)
    text = 'echo "Another process must be compiling x, been waiting for: 0.0 minutes"; '
    spec = script(text + ('"$CC" "$VERB"' if compiling else "echo compiling; sleep 600"))
    spec = type(spec)(spec.command, env={**spec.env, "CC": compiler, "VERB": "compile"})
    server = harness.launch(spec, wait=False)
    server.wait_for_log("^compiling")
    harness.launched.load_timeout = 0.01
    with pytest.raises(LoadError) as caught:
        server.assert_loaded()
    assert caught.value.diagnosis.cause == cause


def test_a_server_that_exits_behind_a_lock_is_not_blamed_on_the_lock(harness):
    text = "echo 'Another process must be compiling x'; echo 'FATAL: odd shapes'; exit 1"
    diagnosis = failure_of(harness, script(text)).diagnosis
    assert (diagnosis.category, diagnosis.evidence) == (None, "FATAL: odd shapes")


def test_a_stand_in_gets_no_saved_command(harness):
    error = failure_of(harness, TGI("m", env=fault("worker-crash")))
    assert "by hand" not in str(error), "a stand-in is gone by the time that anyone reads this"


def test_the_saved_command_starts_the_same_server(harness):
    command = ["sh", "-c", 'echo "$0 of $SIZE"; exit 1', "it's $(odd)", "{port}"]
    spec = HTTPServer(command, env={"SIZE": "3", "HF_TOKEN": "planted-token"})
    path = str(failure_of(harness, spec)).rpartition("by hand:  sh ")[2].strip()
    again = subprocess.run(["sh", path], capture_output=True, text=True, timeout=60)
    assert again.stdout == "it's $(odd) of 3\n"
    with open(path) as saved:
        assert "planted-token" not in saved.read()


def test_a_child_with_no_tag_and_no_parent_goes_with_its_server(harness, tmp_path):
    script = f"env -i sleep 600 & echo $! > {tmp_path}/pid; exit 1 # {{port}}"
    with pytest.raises(LoadError, match="exited with code 1"):
        harness.launch(HTTPServer(["sh", "-c", script]))
    assert not is_running(int((tmp_path / "pid").read_text()))


def test_a_relative_path_is_told_about_the_working_folder(harness):
    with pytest.raises(LoadError, match="set workdir"):
        harness.launch(HTTPServer([sys.executable, "app.py", "{port}"]))


def test_a_missing_model_s_reply_that_overtakes_the_log_waits_for_the_cause(
    harness, held_back_log, monkeypatch
):
    wait_for = Log.wait_for
    monkeypatch.setattr(Log, "wait_for", lambda *args: held_back_log.set() or wait_for(*args))
    assert failure_of(harness, TorchServe("absent.mar")).diagnosis.cause == "model-not-found"


@pytest.mark.parametrize(
    "line", ["listening", '127.0.0.1 - - [03/Feb/2031 04:05:06] "GET /errors HTTP/1.1" 200 -']
)
def test_a_harmless_last_line_is_no_evidence(harness, line):
    error = failure_of(harness, script(f"echo '{line}'; exit 1"))
    assert error.diagnosis.evidence == ""
    assert "evidence: no line of the log explains it" in str(error)
    error = failure_of(harness, script(f"echo 'cannot map it'; echo '{line}'; exit 1"))
    assert error.diagnosis.evidence == "cannot map it"
