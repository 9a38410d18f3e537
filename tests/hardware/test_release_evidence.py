"""The release check and the look for outsiders, on hand-written trees."""

import pytest
from support.trees import set_memory

from pytest_neuron.hardware.neuron.mark_reader import MarkReader
from pytest_neuron.hardware.neuron.outsiders import find_outsiders


def ours(pid):
    return pid == 500


def test_memory_above_its_earlier_value_is_held(host_with):
    host = host_with(tool=False)
    set_memory(host.root, 0, 0, 4096)
    watch = host.watch(0)
    assert watch.read(ours).verdict == "free"
    set_memory(host.root, 0, 0, 8192)
    assert watch.read(ours).verdict == "held"


def test_a_neighbour_on_the_same_device_is_no_evidence(host_with):
    host = host_with()
    watch = host.watch(0)
    host.attach({0: [600]})
    set_memory(host.root, 0, 1, 1 << 30)
    assert watch.read(ours).verdict == "free"


def test_when_sources_disagree_held_wins_and_all_are_shown(host_with):
    host = host_with()
    watch = host.watch(0)
    host.attach({0: [500, 600]})
    release = watch.read(ours)
    assert (release.verdict, [str(holder) for holder in release.holders]) == (
        "held",
        ["pid 500 (python3)"],
    )
    assert [finding.held for finding in release.findings] == [None, True, False]


def test_on_a_whole_device_any_client_is_a_holder_but_neuron_ls_is_not(host_with):
    host = host_with()
    watch = host.watch(0, 1)
    assert watch.read(None).verdict == "free"
    host.attach({0: [600]})
    assert watch.read(None).verdict == "held"


def test_on_trn2_memory_counts_by_device_and_only_for_a_whole_one(host_with):
    host = host_with("trn2.48xlarge", cores=8, tool=False)
    part, whole = host.watch(0), host.watch(0, 1, 2, 3)
    set_memory(host.root, 0, 4, 1 << 20)
    assert (part.read(ours).verdict, whole.read(ours).verdict) == ("unverified", "held")


def test_with_no_source_the_verdict_is_unverified_and_says_why(host_with):
    release = host_with(tool=False, counters=False).watch(0).read(ours)
    assert release.verdict == "unverified"
    assert all(
        word in release.explain() for word in ("ENOTTY", "not installed", "no usable number")
    )


def test_a_wrapped_counter_is_not_a_holder(host_with):
    host = host_with()
    watch = host.watch(0)
    set_memory(host.root, 0, 0, 2**64 - 4096)
    assert watch.read(ours).verdict == "free"


@pytest.mark.parametrize(("ignored", "verdict"), [((), "held"), (("memory",), "free")])
def test_a_source_can_be_turned_off(host_with, ignored, verdict):
    host = host_with(ignore=ignored)
    watch = host.watch(0)
    set_memory(host.root, 0, 0, 1)
    assert watch.read(ours).verdict == verdict


def test_release_may_lag(host_with):
    host = host_with()
    watch = host.watch(0, 1)
    host.attach({0: [500]})
    assert watch.await_release(ours, 60, on_wait=lambda: host.attach({})).verdict == "free"


def test_marks_count_once_seen_clear_before_a_start_and_set_during_it(host_with):
    host = host_with(marks=True)
    watch = host.watch(0)
    host.mark("10")
    assert watch.read(ours).verdict == "unverified"
    watch.calibrate()
    assert watch.read(ours).verdict == "held"
    host.mark("01")
    assert watch.read(ours).verdict == "free"


def test_marks_that_are_always_set_never_earn_trust_or_block_the_host(host_with):
    host = host_with(marks=True)
    host.mark("11")
    assert not find_outsiders(host.driver, 0b11, 0).slots
    watch = host.watch(0)
    watch.calibrate(loaded=True)
    assert watch.read(ours).verdict == "free"
    assert "used anyway" in host.warnings[0]


def test_marks_that_miss_a_running_server_are_turned_off_with_one_warning(host_with):
    host = host_with(marks=True)
    host.driver.marks_trusted = True
    watch = host.watch(0)
    set_memory(host.root, 0, 0, 1 << 20)
    for _ in range(2):
        watch.calibrate(loaded=True)
    assert (host.driver.marks_trusted, host.driver.marks(1), len(host.warnings)) == (False, None, 1)


@pytest.mark.parametrize(
    ("pids", "memory", "neighbours", "taken"),
    [
        ([700], {}, 0, 0b01),  # somewhere on the device, so perhaps on ours
        ([700], {}, 0b10, 0),  # a leaseholder next door
        ([700], {1: 9}, 0, 0),  # its memory shows where it is
        ([700], {0: 9}, 0b10, 0b01),
        ([], {0: 9}, 0, 0),  # nobody is there
    ],
)
def test_outsiders_are_found_without_marks(host_with, pids, memory, neighbours, taken):
    host = host_with()
    host.attach({0: pids})
    for core, used in memory.items():
        set_memory(host.root, 0, core, used)
    found = find_outsiders(host.driver, 0b01, neighbours)
    assert (found.slots, found.pids) == (taken, (700,) * bool(taken))


def test_a_holder_s_arguments_are_never_shown(host_with):
    host = host_with()
    host.attach({0: [700]})
    assert find_outsiders(host.driver, 0b11, 0).holder == "pid 700 (python3)"


def test_a_client_of_a_shared_device_proves_nothing_when_it_may_be_ours(host_with):
    host = host_with(counters=False)
    watch = host.watch(0)
    host.attach({0: [600]})
    assert (watch.read(ours).verdict, watch.read(None).verdict) == ("free", "unverified")


def test_a_device_that_the_listing_omits_is_not_thereby_free(host_with):
    host = host_with(counters=False)
    watch = host.watch(6, 7)
    host.attach({}, devices=range(2))
    release = watch.read(ours)
    assert (release.verdict, "omits device 3" in release.explain()) == ("unverified", True)


def test_a_mark_next_door_does_not_hide_ours(host_with):
    host = host_with(marks=True, driver="2.16.0.0")
    watch = host.watch(0)
    host.mark("11")
    assert watch.read(ours).verdict == "held"


def test_an_answer_that_leaves_out_a_core_does_not_clear_it(host_with, monkeypatch):
    host = host_with(marks=True, driver="2.24.7.0", tool=False, counters=False)
    watch = host.watch(1)
    monkeypatch.setattr(MarkReader, "ask", lambda probe, **question: [False])
    assert watch.read(ours).verdict == "unverified"


def test_a_listing_that_is_turned_off_clears_nothing(host_with):
    host = host_with(counters=False, ignore=["pids"])
    assert host.watch(0).read(ours).verdict == "unverified"
