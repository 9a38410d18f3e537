import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap

from pytest_neuron.gate.report import load
from pytest_neuron.leasing.ledger import Ledger
from support.waiting import eventually

PRELUDE = """\
import json, os, pathlib, subprocess, sys, threading, time
import pytest
from pytest_neuron import *

HERE = pathlib.Path(__file__).parent

def tell(name, value=True):
    (HERE / f"{name}.draft").write_text(json.dumps(value))
    (HERE / f"{name}.draft").rename(HERE / f"{name}.told")

def hear(name):
    deadline = time.monotonic() + 120
    while not (HERE / f"{name}.told").exists():
        assert time.monotonic() < deadline, f"never heard {name}"
        time.sleep(0.02)
    return json.loads((HERE / f"{name}.told").read_text())

def fault(name, **more):
    return {"NEURON_SIM_FAULT": name, **more}

"""


class Runs:
    """Inner runs. Their tests `tell` and `hear` each other, and the outer test, through files."""

    def __init__(self, pytester, folder):
        self.pytester, self.folder, self.sim = pytester, folder, "trn1.32xlarge"
        self.mailbox = pytester.path
        # For a host other than the simulated one.
        self.host_flags = None
        self._children = []

    @property
    def host(self):
        return self.folder / "state" / f"simulated-{self.sim}"

    @property
    def flags(self):
        host = self.host_flags or [f"--neuron-sim={self.sim}"]
        return [*host, f"--neuron-state-dir={self.folder / 'state'}"]

    def write(self, source, name="test_it"):
        return self.pytester.makepyfile(**{name: PRELUDE + textwrap.dedent(source)})

    def run(self, *args):
        return self.pytester.runpytest(*self.flags, *args)

    def run_apart(self, *args):
        # Just under the suite's own limit. Three real servers may be sharing two CPUs.
        return self.pytester.runpytest_subprocess(*self.flags, *args, timeout=570)

    def start(self, *args, python=sys.executable, through=(), **options):
        """In the background, in a process group of its own, as a CI job is."""
        child = subprocess.Popen(
            [*through, python, "-m", "pytest", "-p", "no:cacheprovider", *self.flags, *args],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
            **options,
        )
        self._children.append(child)
        return child

    def command(self, *args, **options):
        command = [sys.executable, "-m", "pytest_neuron.cli", *args, *self.flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)

    def report(self, *args, apart=False, name="report.json"):
        result = (self.run_apart if apart else self.run)(f"--neuron-report={name}", *args)
        return result, load(self.pytester.path / name)

    def hear(self, name):
        path = self.mailbox / f"{name}.told"
        eventually(path.exists, 120)
        return json.loads(path.read_text())

    def tell(self, name):
        (self.mailbox / f"{name}.draft").write_text("true")
        (self.mailbox / f"{name}.draft").rename(self.mailbox / f"{name}.told")

    def ledger(self):
        return Ledger(self.host / "state").peek()

    def close(self):
        for child in self._children:
            if child.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            child.stdout.close()
