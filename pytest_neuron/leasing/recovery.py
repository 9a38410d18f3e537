"""Looks at blocked cores again, cleaning up after dead runs on the way."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import shutil
from pathlib import Path

from pytest_neuron.core.runtime import Sweep
from pytest_neuron.errors import LeaseError
from pytest_neuron.hardware.inventory import Span
from pytest_neuron.hardware.protocol import Driver
from pytest_neuron.leasing.children import may_take_cores, started_by_tests
from pytest_neuron.leasing.ledger import Ledger
from pytest_neuron.leasing.state import Block, LedgerState
from pytest_neuron.util import procs
from pytest_neuron.util.ranges import format_ids
from pytest_neuron.util.tags import HOST_ADDRESS, LEASE_VARIABLE, is_under

GRACE = 4.0


@dataclasses.dataclass(frozen=True)
class Recheck:
    """What another look at a block showed."""

    block: Block
    # The slots that stay blocked, and why.
    slots: int
    why: str = ""


@dataclasses.dataclass(frozen=True)
class Recovery:
    """Frees blocked cores once they are seen free."""

    driver: Driver
    sweep: Sweep
    # For root, who can end what another user's run left.
    any_user: bool = False

    def recover(self, ledger: Ledger, state: LedgerState) -> list[Recheck]:
        """Free what is seen free. The looking is slow, so it is done outside the ledger's lock."""
        blocks = [block for block in state.blocks if not _is_forged(block, ledger)]
        rechecks = [self.recheck(block, state) for block in blocks]
        with ledger.change() as current:
            for recheck in rechecks:
                for block in current.blocks:
                    if (block.since, block.slots) == (recheck.block.since, recheck.block.slots):
                        block.slots = recheck.slots
                        block.note = recheck.why
            current.blocks = [block for block in current.blocks if block.slots]
        return rechecks

    def recheck(self, block: Block, state: LedgerState, touch: bool = True) -> Recheck:
        """Without `touch`, what a dead run left is only looked for."""
        if block.slots & ~self.driver.inventory.slots:
            noun = self.driver.inventory.accelerator.core
            return Recheck(block, block.slots, f"this process can't see those {noun}s")
        if block.kind == "leaked" and block.baseline:
            return self._recheck_leak(block)
        left = self._clean_up(block, touch)
        if left:
            return Recheck(block, block.slots, left)
        neighbours = state.accounted_for & ~block.slots
        taken = self.driver.find_outsiders(block.slots, neighbours)
        if taken.slots:
            return Recheck(block, taken.slots, f"held by {taken.holder}")
        return Recheck(block, 0)

    def _recheck_leak(self, block: Block) -> Recheck:
        baseline = {slot: used for slot, used in block.baseline}  # noqa: C416
        span = Span(self.driver.inventory, block.slots, 1)
        monitor = self.driver.monitor(span, baseline)
        release = monitor.read(set(block.pids).__contains__, ask_all=False)
        findings = release.findings
        if release.verdict == "held":
            findings = tuple(finding for finding in findings if finding.held)
        why = "; ".join(map(str, findings))
        if release.verdict == "free":
            return Recheck(block, 0, why)
        return Recheck(block, block.slots, why)

    def _clean_up(self, block: Block, touch: bool) -> str | None:
        """End what the block's owner left running. Says what is still there."""
        owner = block.owner
        if owner is None:
            return None
        is_theirs = owner.uid != os.getuid()
        may_end = self.any_user or not is_theirs
        left = self.sweep(block.tag, owner.runtimes, GRACE, touch and may_end)
        ran_processes = HOST_ADDRESS in owner.runtimes
        if not left and is_theirs and ran_processes and procs.hidden_processes_of(owner.uid):
            left = "its processes can't be examined"
        if left and not may_end:
            return (
                f"{left}; only {owner.user}'s next run, or `sudo pytest-neuron reap`, can clean up"
            )
        if left:
            return left
        heirs = _heirs_of(block)
        if heirs:
            return f"pid {format_ids(heirs)}, started by one of its tests, is still pinned to them"
        return None


def _heirs_of(block: Block) -> list[int]:
    """Children of a dead run's tests. They aren't ours to end, and may yet take the cores."""
    heirs = set(started_by_tests(block.tag))
    for pid in procs.all_pids():
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
            lease = json.loads(procs.variable_of(pid, LEASE_VARIABLE))
            if is_under(lease["lease"], block.tag) and lease["slots"] & block.slots:
                heirs.add(pid)
    return sorted(filter(may_take_cores, heirs))


def end_nested_run(folder: Path, sweep: Sweep) -> str | None:
    """End what a run inside a test left, given that run's state. Says what is still there."""
    left = []
    with contextlib.suppress(LeaseError):
        state = Ledger(folder).peek()
        owners = [*state.owners.values(), *(block.owner for block in state.blocks if block.owner)]
        left = [sweep(owner.id, owner.runtimes, GRACE) for owner in owners]
    shutil.rmtree(folder, ignore_errors=True)
    return "; ".join(filter(None, left)) or None


def _is_forged(block: Block, ledger: Ledger) -> bool:
    """A block may name a live owner's whole tag only if someone wrote it there."""
    return bool(block.tag) and "." not in block.tag and ledger.dir.is_alive(block.tag)
