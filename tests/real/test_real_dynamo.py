"""Real Dynamo with its mocker workers, in containers on simulated cores."""

import functools
import re

import pytest
from support import dynamo
from support.dynamo import workers_that_answer
from support.healthy import assert_no_false_alarm
from support.images import CHECKOUT

from pytest_neuron import Dynamo, LoadError


@pytest.fixture
def mocker(images, real_servers):
    return functools.partial(dynamo.mocker, dynamo.image_of(images, real_servers), real_servers)


@pytest.fixture
def harness(harness_for):
    return harness_for(runtime="docker")


def test_two_replicas(harness, mocker):
    worker = mocker("--max-num-seqs 4", env={"DYN_NAMESPACE": "my-team_a"})
    group = harness.launch(Dynamo(worker=worker, replicas=2))
    group.assert_loaded()
    group.assert_batch_size(4)
    group.assert_cores_in_use()
    assert group.model == "org/smol"
    assert group.generate("Hello", 3).tokens == 3
    assert len({workers_that_answer(group)["decode_worker_id"] for _ in range(2)}) == 2

    group["worker0"].stop()
    group["worker0"].assert_cores_released()
    assert group.get("/health").ok
    with pytest.raises(AssertionError, match="counts 1 of 2 aggregated workers"):
        group["frontend"].assert_loaded()
    assert group.chat("Hello", 3).tokens == 3
    group.stop()
    group.assert_cores_released()
    for name in ("worker0", "worker1", "frontend"):
        assert_no_false_alarm(group[name].logs)
    assert harness.warnings == []


def test_prefill_and_decode_each_show_their_own_batch_size(harness, mocker):
    spec = Dynamo(prefill=mocker("--max-num-seqs 1"), decode=mocker("--max-num-seqs 8"))
    group = harness.launch(spec)
    group.assert_loaded()
    group["prefill"].assert_batch_size(1)
    group["decode"].assert_batch_size(8)
    with pytest.raises(AssertionError, match=r"(?s)prefill: .* 1, not 8.*max_num_seqs = 1"):
        group.assert_batch_size(8)
    assert len(set(workers_that_answer(group).values())) == 2
    group.stop()
    group.assert_cores_released()
    for name in ("prefill", "decode", "frontend"):
        assert_no_false_alarm(group[name].logs)


def test_a_worker_that_dies_before_it_registers_is_named(harness, mocker):
    with pytest.raises(LoadError) as failed:
        harness.launch(Dynamo(prefill=mocker(), decode=mocker("--model-path /tmp")))
    assert failed.value.member == "decode"
    assert "unable to extract config.json" in failed.value.diagnosis.evidence
    failed.value.server.assert_cores_released()


def test_a_worker_in_another_role_ends_the_start(harness, mocker):
    with pytest.raises(LoadError, match="registered as decode, and not as aggregated"):
        harness.launch(Dynamo(worker=mocker("--disaggregation-mode decode")))


def test_the_manual_s_example_passes_in_a_keeper(runs, images, real_servers):
    (example,) = re.findall(
        r"(?ms)^```py\n(.*?)^```", (CHECKOUT / "docs/guides/groups.md").read_text()
    )
    runs.pytester.makepyfile(example)
    (runs.pytester.path / "models").symlink_to(real_servers / "models")
    image = f"--neuron-image=dynamo={dynamo.image_of(images, real_servers)}"
    result = runs.run("--neuron-runtime=docker", image, "--neuron-keep", "--neuron-load-timeout=90")
    result.assert_outcomes(passed=1)
    assert not runs.ledger().leased
