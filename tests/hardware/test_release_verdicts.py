"""The verdict on a release for each combination of readings, from a driver that is told them."""

import itertools
import os

import pytest
from support.trees import make_tree

from pytest_neuron import NoEvidence
from pytest_neuron.core.values import Process, Release, SourceReading, worst
from pytest_neuron.hardware.choice import hardware_at
from pytest_neuron.hardware.inventory import Span
from pytest_neuron.hardware.neuron.discovery import discover
from pytest_neuron.hardware.neuron.judging import NeuronDriver
from pytest_neuron.hardware.neuron.release import CoreMonitor
from pytest_neuron.hardware.paths import HostPaths
from pytest_neuron.leasing.host import LocalHost
from pytest_neuron.leasing.portion import LocalPortion
from pytest_neuron.serving.history import Wrong
from pytest_neuron.serving.lease import assert_free
from pytest_neuron.util.ranges import bits, union

# Past the largest pid, so that no live process is taken for them.
OURS = Process(1 << 23, "server", uses_runtime=True)
OURS_IDLE = Process(OURS.pid, "server", uses_runtime=False)
STRANGER = Process(OURS.pid + 1, "other", uses_runtime=True)
ONLOOKER = Process(OURS.pid + 2, "neuron-ls", uses_runtime=False)
is_ours = {OURS.pid}.__contains__
# Slots, on a host with two to a device.
SHARED, WHOLE, TWO_DEVICES = 0b10, 0b11, 0b1111


class ToldDriver:
    """Each reading is an attribute, and None is a silent source."""

    memory_is_per_core = True
    pids_are_ours = True
    monitor = NeuronDriver.monitor
    occupancy = NeuronDriver.occupancy
    find_outsiders = NeuronDriver.find_outsiders

    def __init__(self, inventory):
        self.inventory = inventory
        self.silent = dict.fromkeys(["marks", "pids", "memory"], "silent")
        self.late = set()
        self.marks_trusted = True
        self.marks_seen_to_work = False
        self.marks_refuted = False
        self.marked = 0
        self.attached = {0: (), 1: ()}
        self.used = {}

    def _around(self, slots):
        return union(device.slots for device in self.inventory.devices_of(slots))

    def marks(self, slots):
        return None if self.marked is None else self.marked & self._around(slots)

    def processes(self):
        return self.attached

    def memory(self, slots):
        if self.used is None:
            return None
        return {slot: self.used.get(slot, 0) for slot in bits(self._around(slots))}

    def drop_marks(self, why):
        self.marked = None

    def tell(self, **readings):
        vars(self).update(readings)

    def watch(self, slots, **options):
        return CoreMonitor(self, Span(self.inventory, slots, 1), **options)


@pytest.fixture(scope="module")
def inventory(tmp_path_factory):
    return discover(make_tree(tmp_path_factory.mktemp("host"), "trn1.32xlarge"), {})


@pytest.fixture
def driver(inventory):
    return ToldDriver(inventory)


def test_any_source_says_held_and_free_needs_one_that_can_tell(inventory):
    marks = {True: 0b10, False: 0, None: None}
    pids = {True: {0: (OURS,)}, False: {0: ()}, None: None}
    memory = {True: {1: 1}, False: {}, None: None}
    for said in itertools.product([True, False, None], repeat=3):
        driver = ToldDriver(inventory)
        watch = driver.watch(SHARED)
        driver.tell(marked=marks[said[0]], attached=pids[said[1]], used=memory[said[2]])
        expected = "held" if True in said else "free" if False in said else "unverified"
        if said == (False, False, True):
            expected = "free"  # memory with no mark and no client behind it
        release = watch.read(is_ours)
        assert (said, release.verdict, release.in_doubt) == (said, expected, False)
        assert [finding.source for finding in release.findings] == ["marks", "pids", "memory"]


NO_MARKS = {"marked": None}
ONLY_PIDS = {"marked": None, "used": None}
ONLY_MEMORY = {"marked": None, "attached": None}
BY_DEVICE = {**ONLY_MEMORY, "memory_is_per_core": False}
UNTRUSTED = {"marks_trusted": False}
CASES = {
    "a mark next door": (SHARED, is_ours, {"marked": 0b01}, "free"),
    "a mark on one core of many": (TWO_DEVICES, is_ours, {"marked": 0b1000}, "held"),
    "a new untrusted mark": (SHARED, is_ours, {**UNTRUSTED, "marked": 0b10}, "unverified"),
    "untrusted clear marks": (
        WHOLE,
        None,
        {**UNTRUSTED, "attached": None, "used": None},
        "unverified",
    ),
    "late marks": (WHOLE, None, {**NO_MARKS, "late": {"marks"}}, "unverified"),
    "ours, without a runtime": (SHARED, is_ours, {"attached": {0: (ONLOOKER, OURS_IDLE)}}, "held"),
    "a stranger on our device": (WHOLE, is_ours, {"attached": {0: (STRANGER,)}}, "held"),
    "an onlooker on our device": (WHOLE, None, {**ONLY_PIDS, "attached": {0: (ONLOOKER,)}}, "free"),
    "perhaps a neighbour": (
        SHARED,
        None,
        {**ONLY_PIDS, "attached": {0: (STRANGER,)}},
        "unverified",
    ),
    "on the last device": (TWO_DEVICES, None, {"attached": {0: (), 1: (OURS,)}}, "held"),
    "beside an omitted device": (TWO_DEVICES, None, {"attached": {0: (OURS,)}}, "held"),
    "after an omitted device": (TWO_DEVICES, None, {"attached": {1: (OURS,)}}, "held"),
    "an omitted device": (TWO_DEVICES, None, {**ONLY_PIDS, "attached": {0: ()}}, "unverified"),
    "memory and an omitted device": (
        TWO_DEVICES,
        None,
        {"attached": {0: ()}, "used": {2: 1}},
        "held",
    ),
    "memory and a client": (
        SHARED,
        is_ours,
        {"attached": {0: (STRANGER,)}, "used": {1: 1}},
        "held",
    ),
    "memory on the first core": (WHOLE, None, {**ONLY_MEMORY, "used": {0: 1}}, "held"),
    "memory on the last core": (TWO_DEVICES, None, {**ONLY_MEMORY, "used": {3: 1}}, "held"),
    "memory next door": (SHARED, None, {**ONLY_MEMORY, "used": {0: 1}}, "free"),
    "memory of a whole device": (WHOLE, None, {**BY_DEVICE, "used": {1: 1}}, "held"),
    "memory of a shared device": (SHARED, None, BY_DEVICE, "unverified"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_verdict(driver, case):
    slots, ours, readings, verdict = CASES[case]
    watch = driver.watch(slots)
    driver.tell(**readings)
    assert watch.read(ours).verdict == verdict


def test_memory_freed_on_one_core_does_not_excuse_growth_on_another(driver):
    driver.tell(**ONLY_MEMORY, used={0: 0, 1: 9})
    watch = driver.watch(WHOLE)
    driver.used = {0: 1, 1: 0}
    assert watch.read(None).verdict == "held"


def test_memory_counts_from_the_baseline_that_is_given(driver):
    driver.tell(**ONLY_MEMORY, used={0: 5, 1: 1})
    assert driver.watch(WHOLE, baseline={0: 5, 1: 1}).read(None).verdict == "free"
    assert driver.watch(WHOLE, baseline={0: 5}).read(None).verdict == "held"
    assert driver.watch(WHOLE, baseline={}).read(None).verdict == "unverified"


@pytest.mark.parametrize(
    ("before", "verdict"), [(0b01, "unverified"), (0b10, "free"), (None, "free")]
)
def test_an_untrusted_mark_counts_only_if_it_was_clear_before(driver, before, verdict):
    driver.tell(**UNTRUSTED, marked=before)
    watch = driver.watch(SHARED)
    driver.marked = 0b10
    assert watch.read(is_ours).verdict == verdict


@pytest.mark.parametrize(
    ("before", "during", "trusted"),
    [
        (0, 0b10, True),
        (0b01, 0b11, True),
        (0, 0b01, False),
        (0b10, 0b10, False),
        (None, 0b10, False),
    ],
)
def test_marks_earn_trust_only_by_changing_on_the_holder_s_cores(driver, before, during, trusted):
    driver.tell(**UNTRUSTED, marked=before)
    watch = driver.watch(SHARED)
    driver.marked = during
    watch.calibrate()
    assert (driver.marks_trusted, driver.marks_seen_to_work) == (trusted, trusted)


@pytest.mark.parametrize("seen_to_work", [False, True])
def test_clear_marks_are_refuted_only_by_a_loaded_server_s_memory(driver, seen_to_work):
    driver.marks_seen_to_work = seen_to_work
    watch = driver.watch(SHARED)
    watch.calibrate(loaded=True)
    driver.used = {1: 1}
    watch.calibrate()
    assert not driver.marks_refuted
    watch.calibrate(loaded=True)
    assert driver.marks_refuted is True
    assert watch.read(is_ours).verdict == "held"


@pytest.mark.parametrize(
    "readings",
    [
        {"marked": 0b01},
        {"marked": None},
        {"used": {0: 1}},
        {"used": None},
        UNTRUSTED,
    ],
)
def test_the_tool_is_asked_unless_marks_and_memory_both_show_an_idle_device(driver, readings):
    watch = driver.watch(SHARED)
    driver.attached = {0: (OURS,)}
    assert watch.read(is_ours, ask_all=False).verdict == "free"
    driver.tell(**readings)
    assert watch.read(is_ours, ask_all=False).verdict == "held"


def test_the_tool_is_asked_while_a_process_of_the_holder_s_could_be_attached(driver, inventory):
    watch = driver.watch(SHARED)
    for pid in (os.getppid(), os.getpid()):
        driver.attached = {0: (Process(pid, "", uses_runtime=False),)}
        with open(inventory.devices[0].node):
            assert watch.await_release({pid}.__contains__, 0).verdict == "held"


@pytest.mark.parametrize(
    "doubt",
    [
        {"attached": None, "late": {"pids"}, **NO_MARKS},
        {"attached": None, "late": {"pids"}, **ONLY_PIDS},
        {"late": {"marks"}, **NO_MARKS},
        {"marked": 0b10, **UNTRUSTED},
    ],
)
def test_a_reading_in_doubt_is_taken_again(driver, doubt):
    watch = driver.watch(SHARED)
    driver.tell(**doubt)

    def answer():
        driver.tell(late=set(), marks_trusted=True, marked=0b10, attached={0: (OURS,)})
        raise InterruptedError

    with pytest.raises(InterruptedError):
        watch.await_release(is_ours, 60, answer)
    # A wait that was cut short is not begun again, but its verdict is still read.
    release = watch.await_release(is_ours, 3600)
    assert (release.verdict, release.holders) == ("held", (OURS,))


def test_each_wait_outlasts_a_late_source_that_then_says_held(driver):
    watch = driver.watch(SHARED)
    for _ in range(2):
        driver.tell(**NO_MARKS, attached=None, late={"pids"})
        steps = [{"attached": {0: ()}}, {"attached": {0: (OURS,)}, "late": set()}]
        release = watch.await_release(is_ours, 60, lambda steps=steps: driver.tell(**steps.pop()))
        assert (release.verdict, steps) == ("free", [])


def portion_on(driver, slots, in_container=False, progress=lambda text: None):
    span = Span(driver.inventory, slots, 1)
    paths = HostPaths(driver.inventory.root, driver.inventory.root)
    host = LocalHost(paths, hardware_at(paths), driver.inventory)
    return LocalPortion("tag", "a server", span, in_container, driver, host, int, progress)


class Running:
    def __init__(self, *pids):
        self.pids = lambda: set(pids)


def test_a_server_s_processes_are_remembered_for_its_release(driver):
    portion = portion_on(driver, SHARED)
    driver.tell(**NO_MARKS, attached={0: (OURS,)})
    portion.note_processes(Running(OURS.pid))
    portion.note_processes(Running(ONLOOKER.pid))
    portion.is_ours(Running(ONLOOKER.pid))
    release = portion.await_free(0, None)
    assert (release.verdict, portion.release, portion.has_leftover) == ("held", release, False)


@pytest.mark.parametrize("in_container", [False, True])
def test_pids_of_another_namespace_do_not_clear_a_server(driver, in_container):
    driver.tell(**ONLY_PIDS, attached={0: (STRANGER,)}, pids_are_ours=False)
    portion = portion_on(driver, SHARED, in_container)
    assert portion.await_free(0, None).verdict == "unverified"
    portion.note_processes(Running(OURS.pid))
    assert portion.await_free(0, None).verdict == "unverified"


def test_what_outlasts_a_stop_holds_the_cores_whatever_the_driver_says(driver):
    portion = portion_on(driver, WHOLE)
    release = portion.await_free(60, "pid 7 still runs")
    assert (release.verdict, portion.has_leftover) == ("held", True)
    assert release.findings[0] == SourceReading("stop", True, "pid 7 still runs")


def test_a_core_that_was_taken_outside_the_lease_must_be_released_too(driver):
    portion = portion_on(driver, SHARED)
    driver.tell(marked=0b11, attached={0: (OURS,)})
    portion.observe(Running(OURS.pid), None)
    driver.tell(marked=0b01, attached={0: ()})
    assert (portion.await_free(0, None).verdict, portion.stuck_elsewhere) == ("held", 0b01)
    driver.marked = 0
    assert (portion.await_free(0, None).verdict, portion.stuck_elsewhere) == ("free", 0)


def test_a_stray_core_s_release_may_lag(driver):
    portion = portion_on(driver, SHARED, progress=lambda text: driver.tell(marked=0))
    driver.tell(marked=0b11, attached={0: (OURS,)})
    portion.observe(Running(OURS.pid), None)
    driver.tell(marked=0b01, attached={0: ()})
    assert portion.await_free(60, None).verdict == "free"


def test_the_worst_of_several_verdicts_counts():
    assert worst(["free", "held", "unverified"]) == "held"
    assert worst(["free", None, "unverified"]) == "unverified"
    assert worst(["free", None]) == "free"
    assert worst([]) is None


def test_only_a_free_verdict_passes_the_assertion():
    shown = []
    assert_free(Release("free", ()), "a server", "core 0", shown.append)
    with pytest.raises(AssertionError, match="a server did not release core 0"):
        assert_free(Release("held", ()), "a server", "core 0", shown.append)
    with pytest.raises(NoEvidence, match="whether a server released core 0"):
        assert_free(Release("unverified", ()), "a server", "core 0", shown.append)
    assert shown == [Wrong.UNVERIFIED]
