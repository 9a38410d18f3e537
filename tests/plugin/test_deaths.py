"""Whatever ends a run, its servers go, and only then do their cores return."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest
from support.mishaps import delete_at_once, suspend
from support.waiting import eventually, is_running, locked_slots

from pytest_neuron.gate.report import load

SUITE = """
    def test_it(neuron_launch):
        server = neuron_launch(VLLM("m", image=IMAGE, env=fault(FAULT)), wait=False)
        server.wait_for_log("Sharding weights")
        if "hang" not in FAULT:
            server.assert_loaded()
        tell("pid", os.getpid())
        hear("never")
"""


def start(runs, *flags, fault="", image=None):
    runs.write(f"\n    FAULT, IMAGE = {fault!r}, {image!r}{SUITE}")
    child = runs.start(*flags, *["--neuron-runtime=docker"] * bool(image))
    owner = runs.hear("pid")
    (server,) = set(eventually(lambda: locked_slots(runs.host / "root")).values())
    return child, owner, server


def watchdog_of(owner):
    children = Path(f"/proc/{owner}/task/{owner}/children").read_text().split()
    return next(
        int(pid) for pid in children if b"watchdog" in Path(f"/proc/{pid}/cmdline").read_bytes()
    )


def assert_cleaned_up(runs, server):
    def cores_are_back():
        state = runs.ledger()
        assert not state.blocks
        return not state.claims

    eventually(cores_are_back)
    assert not is_running(server)
    eventually(lambda: not list(runs.folder.glob("neuron-*")))


@pytest.fixture(params=["process", "docker"])
def image(request):
    return (
        request.getfixturevalue("images").imitation("nxdi") if request.param == "docker" else None
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "fault"), [(signal.SIGKILL, ""), (signal.SIGTERM, "hang"), (signal.SIGINT, "")]
)
def test_a_signal_to_the_job(runs, image, number, fault):
    child, _, server = start(runs, "--neuron-report=r.json", fault=fault, image=image)
    os.killpg(child.pid, number)
    child.communicate(timeout=60)  # nothing of ours keeps the job's output open
    assert_cleaned_up(runs, server)
    assert load(runs.pytester.path / "r.json")["complete"] is False


@pytest.mark.slow
def test_a_server_that_ignores_sigterm_keeps_its_lease_until_it_is_killed(runs):
    child, _, server = start(runs, fault="ignore-sigterm")
    child.kill()
    assert_cleaned_up(runs, server)


def test_servers_go_even_if_the_state_directory_was_deleted(runs, image):
    child, _, server = start(runs, image=image)
    # A run that still ran could put its records back before the kill.
    suspend(child.pid)
    delete_at_once(runs.host / "state")
    child.kill()
    assert eventually(lambda: not is_running(server))


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["job", "controller", "worker"])
def test_under_xdist(runs, victim):
    child, worker, server = start(runs, "-n1")
    if victim == "job":
        os.killpg(child.pid, signal.SIGINT)
    else:
        os.kill(worker if victim == "worker" else child.pid, signal.SIGKILL)
    assert_cleaned_up(runs, server)
    assert child.wait(60) != 0


@pytest.mark.slow
@pytest.mark.parametrize("method", ["signal", "thread"])
def test_pytest_timeout(runs, method):
    pytest.importorskip("pytest_timeout")
    runs.write(
        f"""
        @pytest.fixture
        def loading(neuron_launch):
            server = neuron_launch(VLLM("m", env=fault("hang")), wait=False)
            tell("server", int(server.wait_for_log(r"pid=(\\d+)")[1]))
            return server

        @pytest.mark.timeout(0.1, method={method!r}, func_only=True)
        def test_it(loading): loading.assert_loaded()
        """
    )
    assert runs.run_apart("-p", "pytest_timeout").ret == 1
    assert_cleaned_up(runs, runs.hear("server"))


@pytest.mark.slow
def test_a_forked_child_does_not_keep_a_dead_run_s_servers_alive(runs):
    runs.write(
        """
        def test_it(neuron_launch):
            server = neuron_launch(VLLM("m"))
            if os.fork() == 0:
                hear("over")
                os._exit(0)
            tell("server", int(server.wait_for_log(r"pid=(\\d+)")[1]))
            os.kill(os.getpid(), 9)
        """
    )
    runs.start()
    server = runs.hear("server")
    eventually(lambda: not is_running(server))
    # The child inherited the cores, and may yet take them.
    assert runs.ledger().accounted_for
    runs.tell("over")
    assert_cleaned_up(runs, server)


def kill_with_its_watchdog(child, owner):
    os.kill(watchdog_of(owner), signal.SIGKILL)
    child.kill()
    child.wait()


def test_if_the_watchdog_died_too_the_next_run_cleans_up_and_touches_nothing_else(runs, image):
    runs.sim = "inf2.xlarge"
    child, owner, server = start(runs, image=image)
    kill_with_its_watchdog(child, owner)
    assert [block.kind for block in eventually(lambda: runs.ledger().blocks)] == ["orphaned"]
    assert is_running(server)
    with subprocess.Popen(["sleep", "600"], env={"PYTEST_NEURON_TAG": "another.1.1"}) as other:
        runs.write("@pytest.mark.neuron_server(TGI('m'))\ndef test_it(): pass")
        runs.run().assert_outcomes(passed=1)
        assert other.poll() is None
        other.kill()
    assert_cleaned_up(runs, server)


@pytest.mark.slow
def test_reap_cleans_up_but_not_in_a_dry_run(runs):
    child, owner, server = start(runs)
    kill_with_its_watchdog(child, owner)
    eventually(lambda: runs.ledger().blocks)
    dry = runs.command("reap", "--dry-run")
    assert (dry.returncode, is_running(server)) == (1, True)
    assert "cores 0-1 would be cleaned up: left by a dead run" in dry.stdout
    done = runs.command("reap")
    assert (done.returncode, done.stdout[:16]) == (0, "cores 0-1 freed:")
    assert_cleaned_up(runs, server)


@pytest.mark.slow
def test_a_nested_run_s_servers_go_with_it(runs):
    runs.write(f"\n    FAULT, IMAGE = '', None{SUITE}", "inner")
    runs.write(
        """
        @pytest.mark.neuron
        def test_outer():
            with subprocess.Popen([sys.executable, "-m", "pytest", "inner.py"]) as child:
                hear("killed")
        """
    )
    child = runs.start()
    inner = runs.hear("pid")
    (server,) = set(locked_slots(runs.host / "root").values())
    os.kill(watchdog_of(inner), signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        os.kill(inner, signal.SIGKILL)
    runs.tell("killed")
    assert child.wait(60) == 0
    assert_cleaned_up(runs, server)


@pytest.mark.slow
def test_cores_wait_for_a_dead_run_s_child_that_has_not_taken_them_yet(runs):
    runs.write(
        """
        @pytest.mark.neuron(cores=2)
        def test_it():
            tell("child", subprocess.Popen(["sleep", "600"], stdout=-3, stderr=-3).pid)
            hear("never")
        """
    )
    run = runs.start("--neuron-release-timeout=0")
    child = runs.hear("child")
    try:
        run.kill()
        eventually(lambda: runs.ledger().blocks)
        assert f"pid {child}, started by one of its tests" in runs.command("reap").stdout
        assert is_running(child)
    finally:
        os.kill(child, signal.SIGKILL)
    eventually(lambda: not is_running(child))
    runs.command("reap")
    assert not runs.ledger().blocks


@pytest.mark.slow
def test_a_worker_that_ignores_sigint_still_follows_its_controller(runs):
    runs.pytester.makeconftest("import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)")
    child, worker, server = start(runs, "-n1")
    child.kill()
    assert_cleaned_up(runs, server)
    assert not is_running(worker)


@pytest.mark.slow
@pytest.mark.parametrize(
    "where",
    ["CoreMonitor.__init__", "CoreMonitor.read", "LedgerClient.release"],
    ids=["after the grant", "in the release check", "giving back"],
)
def test_a_timer_costs_only_its_own_test_and_no_cores(runs, where):
    runs.write(
        f"""
        from pytest_neuron.hardware.neuron.release import CoreMonitor
        from pytest_neuron.leasing.client import LedgerClient

        def ring(*args, **options):
            {where} = REAL
            pytest.fail("Timeout")
        REAL, {where} = {where}, ring

        @pytest.mark.neuron(cores="0-1")
        def test_timed(): pass
        def test_plain(): pass
        @pytest.mark.neuron(cores="0-1")
        def test_next(): pass
        """
    )
    _, report = runs.report("--neuron-lease-timeout=1", apart=True)
    assert [test["outcome"] == "passed" for test in report["tests"]] == [False, True, True]
    assert not runs.ledger().claims


@pytest.mark.slow
def test_a_timer_in_the_wait_for_a_stuck_core_is_not_charged_to_the_next_test(runs):
    runs.write(
        """
        from pytest_neuron.plugin.progress import Progress

        def ring(self, text):
            if "to be released" in text and not (HERE / "rang.told").exists():
                tell("rang")
                pytest.fail("Timeout")
        Progress.show = ring
        """,
        "conftest",
    )
    runs.write(
        """
        def test_stuck(neuron_launch): neuron_launch(TGI("m", env=fault("stuck-core")))
        def test_plain(): pass
        """
    )
    result = runs.run_apart("--neuron-release-timeout=1h")
    result.assert_outcomes(passed=2, errors=1)
    result.stdout.fnmatch_lines(["*ERROR at teardown of test_stuck*", "*wait was cut short*"])
    assert runs.ledger().blocks
