"""`pytest-neuron status` and `pytest-neuron reap`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
import operator
import os
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from pytest_neuron.backend.local_host import select_host
from pytest_neuron.cli.host import settings_of
from pytest_neuron.cli.outcome import FINDING, WELL, Outcome
from pytest_neuron.core.accelerators import Accelerator
from pytest_neuron.errors import InputError
from pytest_neuron.hardware.inventory import Inventory
from pytest_neuron.hardware.protocol import Driver
from pytest_neuron.keeping.registry import KeeperRegistry
from pytest_neuron.leasing.host import LocalHost
from pytest_neuron.leasing.ledger import Ledger
from pytest_neuron.leasing.recovery import Recheck, Recovery
from pytest_neuron.leasing.server_notes import servers_of
from pytest_neuron.leasing.state import LedgerState
from pytest_neuron.runtimes.sweep import sweep
from pytest_neuron.util.files import aligned
from pytest_neuron.util.ranges import count, format_ids, parse_ids
from pytest_neuron.util.waiting import backoff

_WAY_OUT = (
    "End what holds them, and run this again. As a last resort, reload the driver. "
    "See docs/guides/runner.md"
)


class HostView(NamedTuple):
    """A host as a command finds it: its ledger, what that holds now, and its driver."""

    host: LocalHost
    ledger: Ledger
    state: LedgerState
    driver: Driver


@contextlib.contextmanager
def view_host(arguments: argparse.Namespace) -> Iterator[HostView]:
    """Open the host that the arguments name, without taking part in its ledger."""
    settings = settings_of(arguments)
    with contextlib.closing(select_host(settings, os.urandom(8).hex())) as host:
        if host.inventory is None:
            raise InputError(
                f"{host.hardware.why_none()}. For a simulated host, give --neuron-sim and "
                "--neuron-state-dir"
            )
        ledger = Ledger(host.paths.state_dir)
        state = ledger.peek()
        driver = host.hardware.open_driver(host.inventory, settings.ignore_evidence)
        with contextlib.closing(driver):
            driver.share_trust(state.trusted_marks)
            yield HostView(host, ledger, state, driver)


class _Use(NamedTuple):
    """What some slots are being used for."""

    slots: int
    state: str
    holder: str | None = None
    since: float | None = None


_FREE = _Use(0, "free")


def outside_the_ledger(driver: Driver, state: LedgerState) -> Iterator[tuple[int, str, str]]:
    """Cores that the ledger calls free and the driver doesn't: their slots, state and reason."""
    booked = state.leased | state.blocked
    for device in driver.inventory.devices:
        slots = device.slots & ~booked
        if not slots:
            continue
        fault = driver.fault_of(device)
        if fault:
            yield slots, "failed", fault
            booked |= slots
    unbooked = driver.inventory.slots & ~booked
    if driver.find_outsiders(unbooked, booked).slots:
        for device in driver.inventory.devices:
            taken = driver.find_outsiders(device.slots & unbooked, booked)
            if taken.slots:
                yield taken.slots, "busy", f"{taken.holder}, outside any lease"
                unbooked &= ~taken.slots
    marked = (driver.marks(unbooked) or 0) & unbooked
    if marked:
        yield marked, "busy", "marked by the driver, with no holder to be seen"


def status(arguments: argparse.Namespace) -> Outcome:
    """Show who has each core, where the servers are, and who is waiting."""
    with view_host(arguments) as (host, ledger, state, driver):
        inventory = driver.inventory
        cores = _describe_cores(inventory, _uses(driver, state))
        servers = [server for owner in state.owners for server in servers_of(ledger.dir, owner)]
    waiting = _describe_waiting(inventory, state)

    lines = [
        f"{host.title}, state in {host.paths.state_dir}",
        *_table(cores, inventory.accelerator),
        *map(str, servers),
    ]
    lines += inventory.left_out
    for request in waiting:
        wanted = count(request["cores"], inventory.accelerator.core)
        lines.append(
            f"waiting for {wanted} since {_when(request['since'])}: "
            f"{request['label']} ({request['owner']})"
        )
    # A folder that can't be trusted is no reason to withhold the cores.
    with contextlib.suppress(InputError):
        lines += KeeperRegistry().describe_those_out_of_reach()
    data = {
        "instance_type": inventory.instance_type,
        "simulated": host.paths.simulated,
        "cores": cores,
        "servers": [dataclasses.asdict(server) for server in servers],
        "waiting": waiting,
    }
    exit_code = WELL
    if state.blocked & inventory.slots or any(core["state"] == "failed" for core in cores):
        exit_code = FINDING
    return Outcome(exit_code, "\n".join(lines), data)


def _uses(driver: Driver, state: LedgerState) -> list[_Use]:
    uses = []
    for claim in state.claims.values():
        uses.append(_Use(claim.slots, "leased", state.holder_of(claim), claim.since))
    for block in state.blocks:
        uses.append(_Use(block.slots, "blocked", str(block), block.since))
    for slots, use, reason in outside_the_ledger(driver, state):
        uses.append(_Use(slots, use, reason))
    return uses


def _describe_cores(inventory: Inventory, uses: list[_Use]) -> list[dict[str, Any]]:
    cores = []
    for core in inventory.core_ids(inventory.slots):
        slots = inventory.slots_of_cores((core,))
        use = next((use for use in uses if use.slots & slots), _FREE)
        cores.append(
            {
                "core": core,
                "device": inventory.devices_of(slots)[0].index,
                "state": use.state,
                "holder": use.holder,
                "since": use.since,
            }
        )
    return cores


def _describe_waiting(inventory: Inventory, state: LedgerState) -> list[dict[str, Any]]:
    waiting = [claim for claim in state.claims.values() if not claim.granted]
    waiting.sort(key=lambda claim: claim.ticket)
    return [
        {
            "label": claim.label,
            "owner": str(state.owners[claim.owner]),
            "cores": sum(want.size for want in claim.wants) // inventory.lnc,
            "since": claim.since,
        }
        for claim in waiting
    ]


def _table(cores: list[dict[str, Any]], accelerator: Accelerator) -> list[str]:
    """A row for each run of cores that are in the same use."""
    rows = [(f"{accelerator.core}s", f"{accelerator.device}s", "state", "since", "holder")]
    use_of = operator.itemgetter("state", "holder", "since")
    for (use, holder, since), alike in itertools.groupby(cores, use_of):
        group = list(alike)
        core_ids = format_ids(core["core"] for core in group)
        device_ids = format_ids(core["device"] for core in group)
        rows.append((core_ids, device_ids, use, _when(since), holder or ""))
    if accelerator.core == accelerator.device:
        return aligned([row[1:] for row in rows])
    return aligned(rows)


def _when(moment: float | None) -> str:
    if not moment:
        return ""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def reap(arguments: argparse.Namespace) -> Outcome:
    """Clean up after dead runs, and free the blocked cores that are seen free."""
    dry_run = arguments.dry_run
    with view_host(arguments) as (_, ledger, state, driver):
        inventory = driver.inventory
        forgotten = 0
        if arguments.forget is not None:
            forgotten = _slots_to_forget(arguments.forget, driver, state)
        if dry_run:
            recovery = Recovery(driver, sweep)
            checks = [recovery.recheck(block, state, touch=False) for block in state.blocks]
        else:
            driver.forget_faults(forgotten)
            checks = _clean_up(ledger, state, driver)
            if forgotten:
                _forget(ledger, forgotten)

    lines = []
    entries = []
    for check in checks:
        still_blocked = check.slots & ~forgotten
        result = _describe_result(check, still_blocked, dry_run)
        entries.append(
            {
                "cores": inventory.core_ids(check.block.slots),
                "reason": check.block.reason,
                "result": result,
                "found": check.why,
                "blocked": inventory.core_ids(still_blocked),
            }
        )
        named = inventory.name(still_blocked or check.block.slots)
        if result == "stay blocked" and len(inventory.core_ids(still_blocked)) == 1:
            result = "stays blocked"
        line = f"{named} {result}: {check.block.reason}"
        if check.why:
            line += f"; {check.why}"
        lines.append(line)

    exit_code = WELL
    if any(entry["blocked"] for entry in entries):
        exit_code = FINDING
        if not dry_run:
            lines.append(_WAY_OUT)
    text = "\n".join(lines) or "nothing to clean up"
    return Outcome(exit_code, text, {"dry_run": dry_run, "blocks": entries})


def _describe_result(check: Recheck, still_blocked: int, dry_run: bool) -> str:
    if not still_blocked:
        result = "forgotten" if check.slots else "freed"
        if dry_run:
            return f"would be {result}"
        return result
    if not dry_run:
        return "stay blocked"
    if check.block.kind == "orphaned":
        return "would be cleaned up"
    return "would stay blocked"


def _clean_up(ledger: Ledger, state: LedgerState, driver: Driver) -> list[Recheck]:
    """Recover what can be recovered, and return the last check of each block."""
    if not state.blocks:
        return []
    # This writes down the blocks of runs that have just died.
    with ledger.change() as state:
        pass
    checks: dict[float, Recheck] = {}
    # The cores of a server that was just stopped take a moment to come back.
    for _ in backoff(3, first=0.2):
        latest = Recovery(driver, sweep, any_user=os.getuid() == 0).recover(ledger, state)
        for check in latest:
            checks[check.block.since] = check
        if not any(check.slots and check.block.kind == "orphaned" for check in latest):
            break
        state = ledger.peek()
    return list(checks.values())


def _forget(ledger: Ledger, slots: int) -> None:
    with ledger.change() as state:
        for block in state.blocks:
            block.slots &= ~slots
        state.blocks = [block for block in state.blocks if block.slots]


def _slots_to_forget(text: str, driver: Driver, state: LedgerState) -> int:
    inventory = driver.inventory
    if text.strip().lower() == "all":
        return inventory.slots
    try:
        slots = inventory.slots_of_cores(parse_ids(text))
    except InputError as error:
        raise InputError(f"--forget={text[:40]}: {error}") from None
    if not (slots & state.blocked or any(map(driver.fault_of, inventory.devices_of(slots)))):
        raise InputError(
            f"--forget={text[:40]}: none of those {inventory.accelerator.core}s is blocked; "
            "see `pytest-neuron status`"
        )
    return slots
