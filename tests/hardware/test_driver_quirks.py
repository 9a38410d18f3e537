"""What the real driver does that a plain reading of its counters would get wrong."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.trees import (
    add_root_s_view,
    make_tree,
    set_memory,
    set_reset_failures,
    set_tool,
    sysfs,
    tool_calls,
    write,
)

from pytest_neuron.hardware import child as probe_child
from pytest_neuron.hardware.neuron import neuron_ls
from pytest_neuron.hardware.neuron.discovery import discover
from pytest_neuron.hardware.neuron.driver import Driver
from pytest_neuron.hardware.neuron.outsiders import find_outsiders

KNOWN = "2.24.7.0"
QUEUE = 64 << 20
RUNTIME = 2_621_440


def nobody(pid):
    return False


@pytest.fixture
def host(host_with):
    return host_with(marks=True, driver=KNOWN)


@pytest.mark.parametrize(
    ("instance", "cores", "links", "logical", "neighbours"),
    [
        ("inf2.24xlarge", 2, ["1", "0, 2", "1"], 6, (1,)),
        ("trn2.48xlarge", 8, ["12, 1, 3, 4", "0, 13, 5, 2"], 8, (1, 3, 4, 12)),
    ],
)
def test_a_tree_as_root_sees_it(tmp_path, instance, cores, links, logical, neighbours):
    make_tree(tmp_path, instance, range(len(links)), cores, driver=KNOWN)
    add_root_s_view(tmp_path, links, cores)
    found = discover(tmp_path, {})
    assert found.core_ids(found.slots) == tuple(range(logical))
    assert found.devices[0].links == neighbours
    assert not found.ultraserver
    driver = Driver(found)
    assert set(driver.memory(found.slots).values()) == {0}
    assert not any(map(driver.reset_failed, found.devices))


def test_profiling_queues_are_neither_a_leak_nor_an_outsider(host_with):
    host = host_with(tool=False)
    watch = host.watch(0)
    set_memory(host.root, 0, 0, QUEUE + RUNTIME, notifications=QUEUE)
    assert watch.read(nobody).verdict == "held"
    set_memory(host.root, 0, 0, QUEUE, notifications=QUEUE)
    assert watch.read(nobody).verdict == "free"
    assert not find_outsiders(host.driver, 0b11, 0).slots


def test_a_start_that_frees_the_queues_is_still_seen_to_take_memory(host_with):
    host = host_with(tool=False)
    set_memory(host.root, 0, 0, QUEUE, notifications=QUEUE)
    watch = host.watch(0)
    set_memory(host.root, 0, 0, RUNTIME, notifications=0)
    assert watch.read(nobody).verdict == "held"


def test_memory_is_outvoted_only_by_clear_marks_and_an_empty_device_together(host):
    watch = host.watch(0)
    set_memory(host.root, 0, 0, RUNTIME)
    assert watch.await_release(nobody, 0).verdict == "free"
    host.attach({0: [600]})
    assert watch.await_release(nobody, 0).verdict == "held"
    host.attach({}, devices=[1])
    assert watch.await_release(nobody, 0).verdict == "held"
    host.attach({})
    host.driver.marks_trusted = False
    assert watch.await_release(nobody, 0).verdict == "held"


def test_calls_of_the_tool_never_overlap(tmp_path):
    script = f"cd {tmp_path}; mkdir busy || : > overlapped; sleep 0.05; rmdir busy; echo '[]'"
    set_tool(tmp_path, script)
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda _: neuron_ls.NeuronLs(tmp_path).devices(), range(6)))
    assert answers == [{}] * 6
    assert not (tmp_path / "overlapped").exists()


def test_the_tool_is_not_polled_while_marks_say_held_but_names_the_holder_at_the_end(host):
    watch = host.watch(0, 1)
    host.mark("11")
    host.attach({0: [500]})
    before = tool_calls(host.root)
    release = watch.await_release(None, 0.1)
    assert [holder.pid for holder in release.holders] == [500]
    assert tool_calls(host.root) == before + 1


def test_the_tool_is_not_asked_about_a_device_with_no_mark_and_no_memory(host):
    before = tool_calls(host.root)
    assert host.watch(0).await_release(nobody, 0).verdict == "free"
    assert tool_calls(host.root) == before


REASONS_TO_ASK = {
    "a mark next door": lambda host: host.mark("01"),
    "memory next door": lambda host: set_memory(host.root, 0, 1, RUNTIME),
    "untrusted marks": lambda host: setattr(host.driver, "marks_trusted", False),
    "no counters": lambda host: write(
        host.root, f"{sysfs(0)}/neuron_core1/stats/memory_usage/device_mem/total", ""
    ),
}


@pytest.mark.parametrize("reason", REASONS_TO_ASK)
def test_on_any_other_device_the_tool_still_finds_a_process_of_ours(host, reason):
    watch = host.watch(0)
    unseen = 1 << 23  # past the largest pid
    host.attach({0: [unseen]})
    REASONS_TO_ASK[reason](host)
    assert watch.await_release({unseen}.__contains__, 0).verdict == "held"


def test_a_process_of_ours_that_has_only_opened_the_device_holds_it(host):
    watch = host.watch(0)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        host.attach({0: [child.pid]})
        assert watch.await_release({child.pid}.__contains__, 0).verdict == "held"
        child.communicate(b"\n")
    host.attach({0: [os.getpid()]})
    with open(host.root / "dev/neuron0"):
        assert watch.await_release({os.getpid()}.__contains__, 0).verdict == "held"


def test_root_reads_a_failed_reset_from_sysfs(host):
    write(host.root, f"{sysfs(1)}/reset", "2\n")
    write(host.root, f"{sysfs(0)}/reset", "0\n")
    taken = find_outsiders(host.driver, 0b0111, 0)
    assert (taken.slots, taken.failed) == (0b0100, True)
    assert taken.holder == "a failed reset of device 1"


@pytest.mark.parametrize(("error", "failed"), [("EINVAL", True), ("EBUSY", False), (None, False)])
def test_other_users_confirm_a_counted_failure_by_opening_the_device(host, error, failed):
    if error:
        with open(host.root / "by_hand.py", "a") as driver:
            driver.write(f"def attach(node): raise OSError(errno.{error}, '')")
    set_reset_failures(host.root, 0, 1)
    assert find_outsiders(host.driver, 0b11, 0).failed == failed


@pytest.mark.parametrize(
    ("driver", "taken"), [("2.19.64.0", 1), ("2.29.0.0", 1), ("2.15.9.0", 0), ("2.30.2.0", 0)]
)
def test_on_a_known_driver_a_mark_with_no_holder_counts_from_the_start(host_with, driver, taken):
    host = host_with(marks=True, driver=driver)
    host.mark("10")
    assert find_outsiders(host.driver, 0b11, 0).slots == taken


def test_a_late_probe_is_no_pass_and_is_asked_again(host, monkeypatch):
    watch = host.watch(0)
    stall = write(host.root, "stall", "")
    with monkeypatch.context() as patch:
        patch.setattr(probe_child, "TIMEOUT", 0.05)
        release = watch.await_release(nobody, 0)
    assert release.verdict == "unverified"
    assert "no answer" in release.explain()
    stall.unlink()
    write(host.root, "dev/neuron1", "01")
    monkeypatch.setattr(probe_child, "_TIMEOUT_WHEN_LATE", 60)
    # Not the late answer, which was about device 0.
    assert host.driver.marks(0b1100) == 0b1000
    assert watch.await_release(nobody, 0).verdict == "free"
    assert host.warnings == []


def test_a_late_tool_is_waited_for(host_with, monkeypatch):
    host = host_with()
    watch = host.watch(0, 1)
    set_tool(host.root, "exec sleep 600")
    monkeypatch.setattr(neuron_ls, "TIMEOUT", 0.05)

    def recover():
        monkeypatch.setattr(neuron_ls, "TIMEOUT", 60)
        host.attach({})

    release = watch.await_release(nobody, 60, on_wait=recover)
    assert "pids: none of its processes attached" in release.explain()


@pytest.mark.parametrize(
    ("instance", "mode", "kept"),
    [("trn2.48xlarge", "\n", 0), ("trn2u.48xlarge", "\n", 1), ("trn2x.48xlarge", "4,2,1\n", 1)],
)
def test_on_an_ultraserver_the_probe_never_closes_a_node(host_with, instance, mode, kept):
    root = host_with(instance, cores=8, marks=True).root
    write(root, "sys/class/neuron_device/ultraserver_mode", mode)
    driver = Driver(discover(root, {}), root / "by_hand.py")
    try:
        assert [driver.marks(1), driver.marks(1)] == [0, 0]
        descriptors = Path(f"/proc/{driver._probe.start().pid}/fd").iterdir()
        assert [path.resolve().name for path in descriptors].count("neuron0") == kept
    finally:
        driver.close()
