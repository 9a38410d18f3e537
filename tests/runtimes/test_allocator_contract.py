"""What the backend may expect of any allocator. A new one joins the `place` fixture."""

import dataclasses

import pytest
from support.cluster import SMALL, WITH_NODES

from pytest_neuron import VLLM
from pytest_neuron.core.values import Constraints, Need
from pytest_neuron.errors import InputError, OtherChip, Unsuitable

ANYWHERE = Constraints()


@dataclasses.dataclass
class Place:
    """Two inf2 devices of two cores each, and a server for one of those cores."""

    harness: object
    spec: VLLM

    @property
    def allocator(self):
        return self.harness.backend.allocator

    def allocate(self, *needs):
        return self.allocator.allocate(needs, ANYWHERE, "a test", True, lambda: None)


@pytest.fixture(
    params=[
        "host",
        pytest.param("cluster", marks=pytest.mark.cluster, id="device-plugin"),
        pytest.param("cluster", marks=pytest.mark.cluster(dra=SMALL), id="dra"),
    ]
)
def place(request, harness_for):
    spec = VLLM("org/model", cores=1, flavor="nxdi")
    if request.param == "host":
        return Place(harness_for(SMALL, devices=(0, 1), runtime="process", release_timeout=1), spec)
    cluster = request.getfixturevalue("cluster")
    harness = harness_for(**cluster.settings(WITH_NODES), release_timeout=1)
    return Place(harness, dataclasses.replace(spec, image=cluster.vllm))


def test_it_passes_only_what_it_could_serve_when_idle(place):
    def check(*needs, families=()):
        return place.allocator.check(needs, Constraints(families), for_pytest=False)

    assert place.allocator.host().width == 4
    assert check(Need(devices=1), Need(2)).width == 4
    for needs in ([Need(5)], [Need(devices=3)], [Need(4), Need(1)], [Need(1, lnc=2)]):
        with pytest.raises(Unsuitable):
            check(*needs)
    with pytest.raises(OtherChip):
        check(Need(1), families=("trn1",))


def test_each_need_gets_an_allocation_of_its_own_width(place):
    first, second = place.allocate(Need(1), Need(devices=1))
    assert first.id != second.id
    assert [len(one.devices.cores_seen) for one in (first, second)] == [1, 2]
    assert first.devices.family == "inf2"
    for allocation in (first, second, first):
        assert [one for one in allocation.close(None) if one.release.verdict != "free"] == []


def test_portions_stay_within_their_allocation(place):
    (allocation,) = place.allocate(Need(2))
    taken = allocation.portion(Need(2), "the first", False)
    with pytest.raises(InputError, match="the second"):
        allocation.portion(Need(1), "the second", False)
    allocation.withdraw(taken)
    again = allocation.portion(Need(1), "the second", False)
    assert again.tag != taken.tag
    allocation.withdraw(again)
    allocation.close(None)


@pytest.mark.slow
def test_live_servers_share_no_core_and_only_the_one_that_leaks_is_held(place):
    leaky = dataclasses.replace(place.spec, env={"NEURON_SIM_FAULT": "stuck-core"})
    tidy, leaking = [place.harness.launch(spec, wait=False) for spec in (place.spec, leaky)]
    for server in (tidy, leaking):
        server.assert_loaded()
        server.assert_cores_in_use()
    (core,) = leaking.lease.cores
    assert len(tidy.lease.cores) == 1
    assert core not in tidy.lease.cores

    tidy.stop()
    tidy.assert_cores_released()
    (leak,) = place.harness.end()
    assert f"did not release core {core}" in leak
