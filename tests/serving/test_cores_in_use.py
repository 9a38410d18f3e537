"""Whether a server is on its cores and on no others, and what becomes of others that it took."""

import sys

import pytest
from support.specs import fault
from support.trees import make_tree, set_listing, set_memory

from pytest_neuron import TGI, HTTPServer, NoEvidence
from pytest_neuron.hardware.inventory import Span
from pytest_neuron.hardware.neuron.discovery import discover
from pytest_neuron.hardware.neuron.driver import Driver
from pytest_neuron.hardware.neuron.occupancy import Occupancy

TAKER = """
import http.server, os, sys
sys.path.insert(0, os.environ["NEURON_SIM_ROOT"] + "/opt/aws/neuron/lib")
import chip
chip.claim([4, 5], linger=float(sys.argv[2]))
http.server.test(http.server.SimpleHTTPRequestHandler, port=int(sys.argv[1]), bind="127.0.0.1")
"""
OURS, THEIRS = 500, 600


@pytest.mark.parametrize(
    ("own", "memory", "pids", "neighbours", "holds", "said"),
    [
        ((0, 1), [0, 1], {0: [OURS]}, 0, True, "on none"),
        ((0, 1), [0, 1], None, 0, True, "on none"),
        ((0, 1), [0, 1, 4], {0: [OURS], 2: [THEIRS]}, 0, True, "on none"),
        ((0,), [0, 1], {0: [OURS, THEIRS]}, 0b10, True, "on none"),
        ((0, 1), [0], {0: [OURS]}, 0, False, "core 1 not taken"),
        ((1,), [0], {0: [OURS]}, 0, False, "core 1 not taken"),
        ((0, 1), [0, 1], {0: [THEIRS]}, 0, False, "not attached to device 0"),
        ((0,), [0, 1], {0: [OURS]}, 0, False, "also on core 1, not leased"),
        ((0,), [0, 1], {0: [OURS]}, 0b10, True, "on none"),
        ((0, 1), [0, 1, 4], {0: [OURS], 2: [OURS]}, 0, False, "also on core 4, not leased"),
        ((0, 1), None, {0: [OURS], 2: [OURS]}, 0, False, "also attached to device 2"),
        ((0,), [0, 1], {0: [OURS, THEIRS]}, 0, None, "core 1 came into use"),
        ((0,), [0, 1], None, 0b10, None, "core 1 came into use"),
        ((0, 1), [0, 1, 4], None, 0, None, "core 4 came into use"),
        ((0,), None, {0: [OURS]}, 0, None, "doesn't say on which cores"),
        ((0, 1), None, None, 0, None, "not installed"),
    ],
)
def test_on_a_hand_written_host(tmp_path, own, memory, pids, neighbours, holds, said):
    make_tree(tmp_path, counters=memory is not None)
    if pids is not None:
        set_listing(tmp_path, {})
    inventory = discover(tmp_path, {})
    span = Span(inventory, inventory.slots_of_cores(own), 1)
    driver = Driver(inventory, ignore=["marks"])
    occupancy = Occupancy(driver, span, inventory.slots, lambda: neighbours)
    for core in memory or ():
        set_memory(tmp_path, core // 2, core % 2, 1 << 20)
    if pids is not None:
        set_listing(tmp_path, pids)
    placement = occupancy.look(span, lambda pid: pid == OURS)
    assert placement.holds is holds
    assert said in placement.explain()
    assert bool(occupancy.strayed) == ("also on" in placement.explain())


@pytest.mark.parametrize(
    ("was_leased", "is_leased", "pids", "holds"),
    [
        (True, False, [OURS], False),
        (True, False, [OURS, THEIRS], None),
        (True, False, None, None),
        (True, True, [OURS], True),
        (True, True, None, True),
        (False, False, [OURS], None),
        (False, False, [OURS, THEIRS], True),
    ],
)
def test_a_core_that_was_busy_before_the_start_and_was_never_seen_free(
    tmp_path, was_leased, is_leased, pids, holds
):
    make_tree(tmp_path)
    if pids:
        set_listing(tmp_path, {0: pids})
    set_memory(tmp_path, 0, 1, 1 << 20)
    inventory = discover(tmp_path, {})
    span = Span(inventory, 0b01, 1)
    neighbours = 0b10 if was_leased else 0
    driver = Driver(inventory, ignore=["marks"])
    occupancy = Occupancy(driver, span, inventory.slots, lambda: neighbours)
    neighbours = 0b10 if is_leased else 0
    set_memory(tmp_path, 0, 0, 1 << 20)
    assert occupancy.look(span, lambda pid: pid == OURS).holds is holds
    assert bool(occupancy.strayed) == (holds is False)


@pytest.mark.parametrize("cores", [1, 2])
def test_without_pids_a_stray_core_is_no_pass(harness_for, cores):
    harness = harness_for("inf2.24xlarge", ignore_evidence=("pids",))
    server = harness.launch(TGI("m", cores=cores, env=fault("stray-core")))
    with pytest.raises(NoEvidence, match=f"core {cores} came into use since its start"):
        server.assert_cores_in_use()


def test_a_neighbour_that_was_there_first_raises_no_doubt(harness_for, outsider):
    harness = harness_for("inf2.24xlarge", ignore_evidence=("pids",))
    outsider(harness.root, "1")
    server = harness.launch(TGI("m", cores=1))
    server.assert_cores_in_use()
    server.stop()
    assert harness.emitted("ServerChanged")[-1].record["took_cores"] is True


def taker(linger):
    return HTTPServer([sys.executable, "-c", TAKER, "{port}", linger], cores=1, ready_path="/")


def test_cores_outside_the_lease_that_stay_held_are_a_leak_and_are_blocked(harness_for):
    harness = harness_for("inf2.24xlarge", release_timeout=0)
    server = harness.launch(taker(linger=600))
    server.stop()
    with pytest.raises(AssertionError, match="it also took cores 4-5, not leased, and still held"):
        server.assert_cores_released()
    assert len(harness.end()) == 1
    assert harness.lease((4, 5), wait=False) is None


def test_cores_outside_the_lease_that_come_back_are_a_fault_but_no_leak(harness):
    server = harness.launch(taker(linger=0))
    server.stop()
    server.assert_cores_released()
    assert harness.faults()[0].endswith("also took cores 4-5, outside its lease")
