"""Who is on a GPU, and whether it came back. NVML is the real bindings', on the fake library."""

import pytest
from support.gpus import befall, mend, node_of, server
from support.waiting import eventually

from pytest_neuron import LoadError, NoEvidence
from pytest_neuron.errors import LeaseError
from pytest_neuron.hardware.nvidia import discovery

ON_THE_CPU = "pass"


@pytest.mark.parametrize(
    ("words", "source"), [("", "pids"), ("unlisted", "memory"), ("integrated", "pids")]
)
def test_a_server_is_seen_on_its_gpu_and_then_off_it(root, open_run, words, source):
    befall(root, 0, words)
    run = open_run()
    launched = run.launch(server())
    launched.assert_cores_in_use()
    placement = run.supervisor.portion.observe(run.supervisor.status.workload, None)
    assert source in placement.on_its_cores.detail
    launched.stop()
    launched.assert_cores_released()


def test_a_server_on_half_of_its_gpus_is_caught(open_run):
    launched = open_run().launch(server("chip.claim([0])", cores="0-1"))
    with pytest.raises(AssertionError, match="its own GPUs: GPU 1 not taken"):
        launched.assert_cores_in_use()


def test_a_stranger_on_its_gpu_is_not_taken_for_the_server(root, open_run, outsider):
    launched = open_run(release_timeout=0).launch(server(ON_THE_CPU))
    stranger = outsider(root, "0")
    with pytest.raises(NoEvidence, match=f"GPU 0 is used by pid {stranger.pid}"):
        launched.assert_cores_in_use()


def test_a_stray_is_caught_on_a_gpu_that_a_neighbour_uses_too(open_run):
    run = open_run()
    run.launch(server(cores="1-1"))
    launched = run.launch(server("chip.claim([0, 1])"))
    assert "also took GPU 1" in run.faults()[0]
    with pytest.raises(AssertionError, match="also on GPU 1, not leased"):
        launched.assert_cores_in_use()
    launched.stop()


def test_without_pids_a_busy_neighbour_may_hide_a_stray(root, open_run, outsider):
    befall(root, 0, "unlisted")
    befall(root, 1, "unlisted")
    outsider(root, "1")
    with pytest.raises(NoEvidence, match="GPU 1 is in use, and nothing says by whom"):
        open_run().launch(server()).assert_cores_in_use()


@pytest.mark.parametrize("words", ["", "unlisted", "integrated", "numa"])
def test_an_outsider_blocks_a_gpu_until_it_ends(root, open_run, outsider, words):
    befall(root, 0, words)
    stranger = outsider(root, "0")
    run = open_run(devices=(0,))
    assert run.lease(1, wait=False) is None
    holder = "doesn't list here, with 521 MiB" if words == "unlisted" else f"pid {stranger.pid}"
    assert holder in run.ledger().blocks[0].reason
    stranger.kill()
    stranger.wait()
    assert run.lease(1).lease.cores == (0,)


def test_memory_alone_is_a_leak(open_run):
    run = open_run(devices=(0,), release_timeout=0)
    run.launch(server("chip.claim(linger=3600)"))
    (leak,) = run.end()
    assert "did not release GPU 0" in leak
    assert "521 MiB in use on GPU 0" in leak
    with pytest.raises(LeaseError, match="the GPUs that this test needs are blocked"):
        run.lease(1)


def test_where_pages_outlast_their_process_memory_is_no_leak(root, open_run):
    befall(root, 0, "numa")
    launched = open_run().launch(server("chip.claim(linger=3600)"))
    launched.stop()
    launched.assert_cores_released()


def test_an_empty_list_alone_proves_nothing(root, open_run):
    befall(root, 0, "unlisted integrated")
    launched = open_run().launch(server())
    launched.stop()
    with pytest.raises(NoEvidence, match="none listed, which in a container proves nothing"):
        launched.assert_cores_released()


def test_a_gpu_that_cannot_be_read_is_not_free(root, open_run):
    run = open_run(devices=(0,), release_timeout=0)
    stack = run.lease(1)
    befall(root, 0, "unreadable")
    assert [one.release.verdict for one in stack.close()] == ["unverified"]
    assert run.lease(1, wait=False) is None
    assert "Unknown Error" in run.ledger().blocks[0].reason


def test_a_call_that_hangs_is_given_up_and_later_asked_again(root, open_run, monkeypatch):
    run = open_run(devices=(0,))
    run.lease(1).close()
    monkeypatch.setattr(run.allocator.driver._nvml, "_own_timeout", 0.05)
    befall(root, 0, "hangs")
    assert run.lease(1, wait=False) is None
    assert "gave no answer in 0.05 s" in run.ledger().blocks[0].reason
    monkeypatch.setattr(run.allocator.driver._nvml, "_own_timeout", discovery._TIME_TO_ANSWER)
    mend(root, 0, "hangs")
    assert eventually(lambda: run.lease(1, wait=False))


@pytest.mark.parametrize(("words", "cause"), [("xid=79", "Xid 79 on"), ("lost", "the loss of")])
def test_a_fault_is_named_at_once_and_blocks_the_gpu(root, open_run, words, cause):
    run = open_run(release_timeout=3600)
    launched = run.launch(server())
    befall(root, 0, words)
    named = f"out of order after {cause} GPU 0"
    with pytest.raises(AssertionError, match=named):
        launched.assert_cores_in_use()
    assert named in run.end()[0]
    with pytest.raises(LeaseError, match=named):
        run.lease((0,))
    assert run.lease((1,))


def test_a_later_run_knows_of_an_xid_that_it_did_not_hear(root, open_run):
    first = open_run()
    stack = first.lease((0,))
    befall(root, 0, "xid=48")
    stack.close()
    with pytest.raises(LeaseError, match="Xid 48 on GPU 0"):
        open_run().lease((0,))


def test_an_xid_that_is_the_programs_fault_blocks_nothing(root, open_run):
    run = open_run()
    stack = run.lease((0,))
    befall(root, 0, "xid=13 xid=31 xid=43")
    assert [one.release.verdict for one in stack.close()] == ["free"]


def test_a_fault_is_the_cause_of_a_failed_start(root, open_run):
    dies = f"print('xid=79', file=open({str(node_of(root, 0))!r}, 'a'), flush=True); sys.exit(1)"
    with pytest.raises(LoadError, match="the driver reports Xid 79 on GPU 0") as caught:
        open_run().launch(server(dies))
    assert caught.value.diagnosis.cause == "hardware-error"
