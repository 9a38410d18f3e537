"""The one way in which tests reach past the public names, to a backend with no pytest around it."""

import os

from pytest_neuron.backend.backend import Backend
from pytest_neuron.core import events
from pytest_neuron.core.accelerators import NEURON, NVIDIA
from pytest_neuron.core.values import Constraints, Need
from pytest_neuron.serving.judge import RunPolicy, judge
from pytest_neuron.settings import Settings
from support.waiting import eventually


class Harness:
    """One leasing process on a simulated host, or on the tree in `root`."""

    def __init__(self, folder, sim="trn1.32xlarge", run=None, **settings):
        defaults = {
            "release_timeout": 30,
            "load_timeout": 240,
            "lease_timeout": 60,
            "sim": None if settings.keys() & {"root", "kube_context"} else sim,
            "state_dir": folder / "state",
            "log_dir": folder / "logs",
            "cache_dir": folder / "cache",
        }
        if sim.startswith("p5"):
            defaults["accelerator"] = NVIDIA
        self.settings = Settings(**defaults | settings)
        self._families = () if self.settings.accelerator == NEURON else ("nvidia",)
        self.progress = []
        self._events = []
        run = run or os.urandom(8).hex()
        reporter = events.Reporter(self._events.append, self.progress.append)
        self.backend = Backend(self.settings, lambda: run, reporter)
        self.allocator = self.backend.allocator.leases
        if self.backend.allocator is not self.backend.local:
            return
        self.host = self.backend.local.machine
        self.root = self.host.paths.root
        self.state_dir = self.host.paths.state_dir
        self.owner = self.allocator.client.owner

    def lease(self, cores=None, wait=True, **need):
        """A stack on cores of its own; None if it would have had to wait."""
        constraints = Constraints(self._families)
        return self.backend.open(None, Need(cores, **need), constraints, "a test", wait).own

    def open(self, spec, **constraints):
        """An empty stack on the spec's cores."""
        constraints.setdefault("families", self._families)
        return self.backend.open(spec, None, Constraints(**constraints), "a test").server

    def launch(self, spec, wait=True):
        return self.open(spec).launch(spec, wait)

    def time_out(self, spec, once_it_says):
        """Launches a server whose time runs out as soon as a probe gives this reason."""
        server = self.launch(spec, wait=False)
        status = self.supervisor.status
        eventually(lambda: once_it_says in status.not_ready.text)
        self.launched.load_timeout = 0.01
        server.assert_loaded()

    def run(self, job):
        """Runs a job on a lease of its own, and gives that back."""
        stack = self.open(job)
        try:
            return stack.run(job)
        finally:
            stack.close()

    def use_runtime(self, runtime):
        self.backend.local.runtime = runtime

    def remove_stand_ins(self):
        self.backend.local.runtime.stand_ins = None

    def ledger(self):
        return self.allocator.ledger.peek()

    @property
    def supervisor(self):
        """That of the latest launch."""
        return self.backend.stacks[-1].supervisors[-1]

    @property
    def launched(self):
        """What the latest launch gave to its runtime."""
        return self.supervisor.launch

    @property
    def kind(self):
        return self.supervisor.kind

    def emitted(self, name):
        """The events of one class."""
        return [event for event in self._events if isinstance(event, getattr(events, name))]

    @property
    def warnings(self):
        return [event.text for event in self.emitted("Warned")]

    def end(self):
        """Ends every lease, and returns the leaks."""
        settlements = [one for stack in self.backend.stacks for one in stack.close()]
        return [one.text for one in settlements if one.release.verdict == "held"]

    def faults(self, supervisor=None):
        """What a test that used this server, or else the latest, would now be failed for."""
        supervisor = supervisor or self.supervisor
        supervisor.take_stock()
        return [fault.text for fault in judge(supervisor.history, RunPolicy())]

    def close(self):
        for stack in self.backend.stacks:
            for supervisor in stack.supervisors:
                supervisor.stop(0)
        self.end()
        self.backend.close()
