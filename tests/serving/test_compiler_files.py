"""What a failed compile leaves is kept beside the server's log."""

import pytest
from support.compiles import LAYOUTS, NXD, NXD_FILES, kept_in

from pytest_neuron import HTTPServer, Job, JobError, LoadError
from pytest_neuron.serving import compiler_files

FAIL = "echo 'RuntimeError: neuronx-cc failed with 70'; exit 1"


def fail(harness, script, **env):
    env = {"HF_TOKEN": "planted-token", "PORT": "{port}", **env}
    with pytest.raises(LoadError) as caught:
        harness.launch(HTTPServer(["sh", "-c", script], env=env))
    return str(caught.value)


def in_the_work_folder(script):
    return f'mkdir "$BASE_COMPILE_WORK_DIR"; cd "$BASE_COMPILE_WORK_DIR"; {script}'


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_failed_compile_s_log_command_and_graph_are_kept(harness, tmp_path, layout):
    script, files = LAYOUTS[layout]
    message = fail(harness, script, SHARED=str(tmp_path))
    assert kept_in(harness.settings.log_dir)[0] == files
    assert f"compiler: {harness.supervisor.log.path.with_name('compiler')}" in message


def test_a_job_s_are_kept_too(harness):
    with pytest.raises(JobError):
        harness.run(Job(["sh", "-c", NXD], env={"HF_TOKEN": "planted-token"}))
    assert kept_in(harness.settings.log_dir)[0] == NXD_FILES


@pytest.mark.slow
def test_they_are_kept_for_a_server_that_a_keeper_started(runs):
    runs.write(f"""
        ENV = dict(HF_TOKEN="planted-token", PORT="{{port}}")

        @pytest.mark.neuron_server(HTTPServer(["sh", "-c", {NXD!r}], env=ENV))
        def test_it(): pass
    """)
    runs.report("--neuron-keep", "--neuron-log-dir=logs")[0].assert_outcomes(errors=1)
    logs = runs.pytester.path / "logs"
    assert kept_in(logs)[0] == NXD_FILES
    assert "neuronx-cc failed" in next(logs.glob("*/serve.sh")).read_text()


def test_what_is_too_large_or_holds_a_secret_is_named_and_left_out(harness, monkeypatch):
    monkeypatch.setattr(compiler_files, "LIMIT_MB", 10)
    make = (
        "truncate -s 3M large.hlo.pb; echo $HF_TOKEN > secret.hlo.pb; ln -s /bin/sh command.txt;"
        "yes line | head -c 9000000 > log-neuron-cc.txt; echo the end >> log-neuron-cc.txt"
    )
    fail(harness, in_the_work_folder(f"{make}; {FAIL}"))
    files, notes = kept_in(harness.settings.log_dir)
    (log,) = files.values()
    assert (log[:5], log[-8:], len(log) <= 8 << 20) == ("line\n", "the end\n", True)
    assert notes.splitlines()[1:] == [
        "1/log-neuron-cc.txt has only the last 8 MB",
        "1/large.hlo.pb is left out: its 3 MB would pass the limit of 10 MB",
        "1/secret.hlo.pb is left out: it holds a secret, and masking that would spoil it",
    ]


@pytest.mark.parametrize(
    "script", ["touch graph.hlo; exit 1", f"touch -d yesterday graph.hlo; {FAIL}"]
)
def test_nothing_is_kept_for_another_failure_or_of_an_earlier_compile(harness, script):
    assert "compiler:" not in fail(harness, in_the_work_folder(script))
    assert not list(harness.settings.log_dir.glob("*/compiler"))
