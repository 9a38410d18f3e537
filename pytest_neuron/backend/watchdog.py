"""Stops a process's servers when that process dies, however it dies.

The watchdog inherits the owner's FIFO, so the leases stay alive until it has cleaned up.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest_neuron
from pytest_neuron.hardware.choice import hardware_at
from pytest_neuron.hardware.paths import HostPaths
from pytest_neuron.leasing.children import started_by_tests
from pytest_neuron.leasing.client import LedgerClient
from pytest_neuron.leasing.ledger import Ledger
from pytest_neuron.leasing.recovery import GRACE, Recovery
from pytest_neuron.leasing.state import Block
from pytest_neuron.runtimes.sweep import DEFAULT_ENGINE, sweep
from pytest_neuron.util import procs
from pytest_neuron.util.ranges import union
from pytest_neuron.util.tags import HOST_ADDRESS, TAG_VARIABLE
from pytest_neuron.util.waiting import backoff

# A shell does the waiting, so a run that ends well never pays for a second Python.
_WAIT_THEN_RUN = 'trap "" HUP INT TERM; read -r word; [ "$word" = done ] || exec "$@"'
_RUN = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from pytest_neuron.backend.watchdog import clean_up; clean_up(sys.argv[2])"
)


class Watchdog:
    """The process that cleans up after this one."""

    def __init__(
        self, paths: HostPaths, owner: str, fifo: int, ignore: tuple[str, ...], timeout: float
    ) -> None:
        orders = {
            "machine": paths.to_json(),
            "owner": owner,
            "ignore": ignore,
            "timeout": timeout,
        }
        home = str(Path(pytest_neuron.__file__).parent.parent)
        self._log = paths.state_dir / f"{owner}.log"
        listening, self._lifeline = os.pipe()
        self._descriptors = [self._lifeline, fifo]
        # Not our own output: CI would wait for the pipe to close.
        with open(self._log, "xb") as log:
            self._child = subprocess.Popen(
                [
                    "/bin/sh",
                    "-c",
                    _WAIT_THEN_RUN,
                    "pytest-neuron-watchdog",
                    sys.executable,
                    "-c",
                    _RUN,
                    home,
                    json.dumps(orders),
                ],
                stdin=listening,
                stdout=log,
                stderr=log,
                pass_fds=[fifo],
                cwd="/",
                env={name: value for name, value in os.environ.items() if name != TAG_VARIABLE},
                start_new_session=True,
            )
        os.close(listening)
        os.register_at_fork(after_in_child=self._let_go)

    def _let_go(self) -> None:
        """A forked child must not keep a dead owner looking alive."""
        while self._descriptors:
            os.close(self._descriptors.pop())

    def dismiss(self) -> None:
        """There is nothing left to clean up."""
        self._descriptors.clear()
        with contextlib.suppress(OSError):
            os.write(self._lifeline, b"done\n")
        os.close(self._lifeline)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(5)
        self._log.unlink(missing_ok=True)

    def hand_over(self, client: LedgerClient) -> None:
        """Have it begin to clean up now, as if this process had died."""
        self._descriptors.clear()
        client.step_aside()
        os.close(self._lifeline)

    def await_clean_up(self, client: LedgerClient) -> None:
        """Wait briefly for it after `hand_over`, since a container's end would take it along."""
        for _ in backoff(2 * GRACE, longest=0.2):
            if self._child.poll() is not None or _has_done_what_it_can(client):
                break
        self.hand_over_at_exit()

    def hand_over_at_exit(self) -> None:
        self._child.returncode = 0  # it is meant to outlive us, so no warning that it does


def _has_done_what_it_can(client: LedgerClient) -> bool:
    """Whether the servers are gone, and the cores wait for this process or for a test's child."""
    owner = client.owner
    nodes = [device.node for device in client.driver.inventory.devices]
    if not (procs.has_open(nodes) or started_by_tests(owner.id)):
        return False
    return not sweep(owner.id, owner.runtimes, GRACE, touch=False)


def clean_up(text: str) -> None:
    """End what a dead owner started, and give back its cores once they are seen free."""
    orders = json.loads(text)
    paths = HostPaths.from_json(orders["machine"])
    name = orders["owner"]
    ledger = Ledger(paths.state_dir)
    # The servers come first: the ledger may be locked, or its disk full.
    owner = ledger.record_of(name)
    sweep(name, owner.runtimes if owner else [HOST_ADDRESS, DEFAULT_ENGINE], GRACE)
    if not paths.state_dir.exists():
        return
    with ledger.change() as state:
        owner = state.owners.get(name)
        for claim in state.claims_of(name):
            if not claim.granted:
                del state.claims[claim.id]
    hardware = hardware_at(paths)
    inventory = hardware.discover(os.environ, ask_tool=False)
    if owner is None or inventory is None:
        return

    slots = union(claim.slots for claim in state.claims_of(name))
    block = Block(slots, "orphaned", "", time.time(), owner=owner, tag=name)
    with contextlib.closing(hardware.open_driver(inventory, orders["ignore"])) as driver:
        driver.share_trust(state.trusted_marks)
        # This sweeps again, which catches a container that was being created at the death.
        for _ in backoff(orders["timeout"], first=0.1):
            recheck = Recovery(driver, sweep).recheck(block, state)
            if not recheck.slots:
                break
    if recheck.slots:
        # Our exit closes the FIFO, and the ledger then blocks the cores for the next run to retry.
        print(f"could not free {inventory.name(recheck.slots)}: {recheck.why}")
        return
    with ledger.change() as state:
        for claim in state.claims_of(name):
            del state.claims[claim.id]
        state.owners.pop(name, None)
    ledger.forget(name)
