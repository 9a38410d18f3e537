"""the cost of ten times the size; 10 would be linear"""

import contextlib
import os
import statistics
import threading
import time
from collections import defaultdict
from types import SimpleNamespace

from benchmarks.tools import run_pytest, scratch
from pytest_neuron.hardware.inventory import Want
from pytest_neuron.leasing.ledger import Ledger
from pytest_neuron.leasing.placement import Claim
from pytest_neuron.leasing.state import Owner
from pytest_neuron.plugin.xdist.scheduler import LoadScheduling

SUITE = """
import pytest
from pytest_neuron import VLLM
SPECS = [VLLM(f"model-{{n}}", cores=(1, 2, 8, 16)[n % 4]) for n in range({tests} // 5)]

@pytest.mark.parametrize("neuron_server", SPECS, indirect=True)
@pytest.mark.parametrize("n", range(5))
def test_it(neuron_server, n): pass
"""
TIMER = """
import time, pytest

@pytest.hookimpl(wrapper=True)
def pytest_collection():
    began = time.process_time()
    result = yield
    open("seconds", "w").write(str(time.process_time() - began))
    return result
"""


def collecting(scale):
    with scratch() as folder:
        (folder / "test_it.py").write_text(SUITE.format(tests=1000 * scale))
        (folder / "conftest.py").write_text(TIMER)
        run_pytest(folder, "--neuron-sim=trn1.32xlarge", "--neuron-plan")
        return float((folder / "seconds").read_text())


class Worker:
    shutting_down = False

    def __init__(self):
        self.gateway, self.send_runtest_some = SimpleNamespace(id=id(self)), lambda tests: None

    def shutdown(self):
        self.shutting_down = True


def scheduling(scale):
    tests, queued = 1000 * scale, threading.Event()
    queued.set()
    units = [((1, 2, 8, 16)[n % 4], list(range(n, n + 5))) for n in range(0, tests, 5)]
    fleet = SimpleNamespace(
        units=units,
        queued=defaultdict(lambda: queued),
        host_of=str,
        known_seconds=dict,
        cores_per_worker=lambda: 2,
    )
    read = {"tx": ["popen"] * 16}.get
    scheduler = LoadScheduling(SimpleNamespace(getvalue=read, getoption=read), None, fleet)
    collection, began = [*map(str, range(tests))], time.process_time()
    for worker in [Worker() for _ in range(16)]:
        scheduler.add_node(worker)
        scheduler.add_node_collection(worker, collection)
    scheduler.schedule()
    while scheduler.has_pending:
        for worker, queue in scheduler.node2pending.items():
            if queue:
                scheduler.mark_test_complete(worker, queue[0])
    return time.process_time() - began


def leasing(scale):
    """One release and one request, on a full host, of 128 cores at the larger size."""
    slots, waiters = (128, 64) if scale == 10 else (13, 6)
    with scratch() as folder, contextlib.ExitStack() as stack:
        ledger, numbers = Ledger(folder), iter(range(10**6))
        for owner in range(slots + waiters):
            stack.callback(os.close, ledger.dir.open_fifo(str(owner)))

        def ask(state, owner):
            size = 1 + (number := next(numbers)) % 2
            want = Want(size, sum(1 << start for start in range(0, slots - size + 1, size)))
            state.owners[owner] = Owner(owner, "run", 1, "user", 1)
            state.claims[owner] = Claim(owner, owner, number, (want,), "a test", 0, 8)

        for owner in range(slots + waiters):
            with ledger.change() as state:
                if sum(not claim.granted for claim in state.claims.values()) < waiters:
                    ask(state, str(owner))
        began = time.process_time()
        for _ in range(100):
            with ledger.change() as state:
                oldest = min(
                    (c for c in state.claims.values() if c.granted), key=lambda c: c.ticket
                )
                ask(state, oldest.owner)
        return (time.process_time() - began) / 100


def main(options):
    for what, measure in (
        ("collecting and planning 10,000 marked tests", collecting),
        ("scheduling them", scheduling),
        ("a change to the ledger with 128 cores and 64 waiters", leasing),
    ):
        pairs = [(measure(1), measure(10)) for _ in range(5)]
        small, large = (statistics.median(times) for times in zip(*pairs, strict=True))
        print(f"  {what}: {large / small:.1f} ({large * 1000:.1f} ms)", flush=True)
