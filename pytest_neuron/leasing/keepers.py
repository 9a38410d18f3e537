"""Keepers as the ledger sees them: ordinary owners, each with a file that says whom it serves."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection

from pytest_neuron.leasing.placement import fit
from pytest_neuron.leasing.state import LedgerState
from pytest_neuron.leasing.statedir import StateDir
from pytest_neuron.util.procs import pid_namespace
from pytest_neuron.util.ranges import union


def this_process() -> str:
    return f"{pid_namespace()}:{os.getpid()}"


def note_user(folder: StateDir, keeper: str, process: str | None) -> None:
    """With None, the keeper is idle."""
    with contextlib.suppress(OSError):
        folder.write(_file_of(keeper), (process or "").encode())


def idle_keepers(folder: StateDir, state: LedgerState) -> set[str]:
    return {owner for owner in state.owners if folder.read(_file_of(owner)) == b""}


def parties(folder: StateDir, state: LedgerState) -> dict[str, str]:
    """For each keeper in use, who gives its cores back: an owner, or a process that is none."""
    owners = {f"{owner.pid_namespace}:{owner.pid}": owner.id for owner in state.owners.values()}
    served = {}
    for owner in state.owners:
        process = (folder.read(_file_of(owner)) or b"").decode(errors="replace")
        if process:
            served[owner] = owners.get(process, process)
    return served


def who_must_yield(state: LedgerState, idle: Collection[str]) -> set[str]:
    """The idle keepers whose cores are wanted. All come to the same answer, so no more go."""
    claims = sorted(state.claims.values(), key=lambda claim: claim.ticket)
    firm = state.blocked | union(claim.slots for claim in claims if claim.owner not in idle)
    wanted = 0
    for claim in claims:
        if claim.granted:
            continue
        place = claim.reserved
        if not place or place & firm:
            place = union(fit(claim.wants, firm | wanted, claim.per_device) or (place,))
        wanted |= place
    return {claim.owner for claim in claims if claim.owner in idle and claim.slots & wanted}


def _file_of(owner: str) -> str:
    return f"{os.path.basename(owner)}.serves"
