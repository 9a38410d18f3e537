import contextlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_neuron.core.values import Need
from pytest_neuron.errors import Unsuitable
from pytest_neuron.hardware.inventory import Device, Inventory, Span
from pytest_neuron.hardware.neuron.pinning import devices_of
from pytest_neuron.hardware.neuron.topology import want_for
from pytest_neuron.util.ranges import bits, format_ids, run_of

PHYSICAL = {"inf1": 4, "inf2": 2, "trn1": 2, "trn2": 8, "trn3": 8}


def host(family, minors=range(16)):
    size = PHYSICAL[family]
    devices = tuple(
        Device(i, m, Path(f"/dev/neuron{i}"), Path(), run_of(m * size, size), i * size, ())
        for i, m in enumerate(minors)
    )
    return Inventory(Path("/"), None, family, None, size, 2 if size == 8 else 1, devices)


def places(inventory, need, devices=None):
    allowed = inventory.slots_of_devices(devices) if devices else inventory.slots
    want = want_for(need, inventory, allowed)
    spans = (run_of(start, want.size) for start in bits(want.starts))
    return [format_ids(inventory.core_ids(slots, need.lnc)) for slots in spans]


@pytest.mark.parametrize(
    ("inventory", "need", "expected"),
    [
        (host("trn1"), Need(8, server=True), ["0-7", "8-15", "16-23", "24-31"]),
        (host("trn1"), Need(16, server=True), ["0-15", "16-31"]),
        (host("trn1", range(2)), Need(2, server=True), ["0-1", "2-3"]),
        (host("trn1"), Need(24), ["0-23", "8-31"]),
        (host("trn1", range(3)), Need(4), ["0-3", "2-5"]),
        (host("trn1", range(2)), Need(4, server=True, group=2), ["0-3"]),
        (host("trn1"), Need((3, 4)), ["3-4"]),
        (host("trn1"), Need(devices=(2, 3)), ["4-7"]),
        (host("inf2", range(6)), Need(8, server=True), ["0-7", "2-9", "4-11"]),
        (host("trn2", range(1)), Need(2, server=True), ["0-1", "2-3"]),
        (host("trn2", range(1)), Need(4, lnc=1, server=True), ["0-3", "4-7"]),
        (host("trn3", range(8)), Need(16, server=True), ["0-15", "16-31"]),
        (host("trn2", range(4)), Need(8, server=True), ["0-7", "8-15"]),
        (host("trn3", range(4)), Need(12, server=True), ["0-11", "4-15"]),
        (host("trn2", range(2)), Need(6, server=True), ["0-5"]),
        (host("trn1", range(2)), Need(4, server=True, collective=False), ["0-3"]),
        (host("trn1", range(2)), Need(3, server=True, group=2), ["0-2"]),
        # Where no aligned place exists, any other is tried.
        (host("trn1", range(2, 6)), Need(8, server=True), ["0-7"]),
        (host("trn2", range(1, 3)), Need(8, server=True), ["0-7"]),
        (host("trn1"), Need((1, 2), server=True), ["1-2"]),
        (host("inf2"), Need((1, 2, 3, 4), server=True), ["1-4"]),
        # A container that was given the host's devices 2 to 7: only 4-7 are a group.
        (host("trn1", range(2, 8)), Need(8, server=True), ["4-11"]),
    ],
)
def test_places(inventory, need, expected):
    assert places(inventory, need) == expected


@pytest.mark.parametrize(
    ("inventory", "need", "devices", "reason"),
    [
        (
            host("trn1"),
            Need(4, server=True),
            None,
            "trn1 can't run a server on 4 cores, only on 1, 2, 8, 16, 32",
        ),
        (host("trn1"), Need(24, server=True), None, "can't run a server on 24"),
        (host("trn1"), Need(16), (0, 1), r"may use cores 0-3 \(devices 0-1\)"),
        (host("trn1"), Need((4, 5)), (0, 1), "may use cores 0-3"),
        (host("trn1"), Need(lnc=2), None, "only logical core size 1"),
        (host("inf2", [0, 5]), Need(4), None, "no 4 of them are consecutive"),
    ],
)
def test_what_can_never_work_says_why(inventory, need, devices, reason):
    with pytest.raises(Unsuitable, match=reason):
        places(inventory, need, devices)


@given(
    st.sampled_from(sorted(PHYSICAL)),
    st.sets(st.integers(0, 15), min_size=1).map(tuple) | st.just(tuple(range(16))),
    st.integers(1, 32),
    st.booleans(),
)
def test_every_place_is_allowed_consecutive_and_of_the_size_asked(family, devices, cores, server):
    inventory = host(family)
    allowed = inventory.slots_of_devices(devices)
    with contextlib.suppress(Unsuitable):
        want = want_for(Need(cores, server=server), inventory, allowed)
        for start in bits(want.starts):
            ids = inventory.core_ids(slots := run_of(start, want.size))
            assert not slots & ~allowed
            assert ids == tuple(range(ids[0], ids[0] + cores))


@given(st.sampled_from(sorted(PHYSICAL)), st.integers(0, 15), st.integers(1, 16))
def test_consecutive_cores_are_refused_only_at_the_sizes_that_trn1_refuses(family, first, cores):
    inventory = host(family)
    allowed = inventory.slots_of_cores(tuple(range(first, first + cores)))
    need = Need(cores, server=True)
    if family == "trn1" and cores not in (1, 2, 8, 16):
        with pytest.raises(Unsuitable, match="trn1 can't run"):
            want_for(need, inventory, allowed)
    else:
        assert want_for(need, inventory, allowed).starts == allowed & -allowed


def test_two_needs_that_fit_only_unaligned_are_served(harness_for):
    harness = harness_for("inf2.24xlarge")
    harness.host.allowed = 0b111111
    leases = harness.allocator.allocate([Need(3, server=True), Need(3)], "a test")
    assert sorted(lease.devices.cores for lease in leases) == [(0, 1, 2), (3, 4, 5)]


def test_in_a_container_devices_are_renamed_and_cores_renumbered():
    inventory = host("trn2", [12, 13])
    span = Span(inventory, inventory.slots_of_cores((6, 7)), 2)
    inside = devices_of(span, in_container=True)
    names = [(node.on_the_host, node.in_a_container) for node in inside.nodes]
    assert names == [("/dev/neuron13", "/dev/neuron0")]
    assert inside.pinning()["NEURON_RT_VISIBLE_CORES"] == "2-3"
    on_host = devices_of(span, in_container=False).pinning()
    assert (on_host["NEURON_RT_VISIBLE_CORES"], on_host["NEURON_LOGICAL_NC_CONFIG"]) == ("6-7", "2")
    assert on_host["NEURON_RT_NUM_CORES"] is None
