"""`pytest-neuron prune`, and the doctor's line on the caches."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_neuron.backend.host_allocator import cache_dir_of
from pytest_neuron.backend.local_host import select_host
from pytest_neuron.cli.host import settings_of
from pytest_neuron.cli.outcome import FINDING, WELL, Outcome
from pytest_neuron.errors import EngineError, InputError
from pytest_neuron.hardware.checks import OK, WARN, Check
from pytest_neuron.leasing.host import LocalHost
from pytest_neuron.leasing.ledger import Ledger
from pytest_neuron.serving.store import COMPILE_CACHE, JOB_OUTPUT, Entry, disk_usage, entries_in
from pytest_neuron.settings import Settings
from pytest_neuron.util.files import aligned
from pytest_neuron.util.ranges import count
from pytest_neuron.util.tags import is_under

_DAY = 86400
_SECONDS_IN = {
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), _DAY),
    **dict.fromkeys(("w", "week", "weeks"), 7 * _DAY),
}
_AGE = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) *([a-z]+)")


def prune(arguments: argparse.Namespace) -> Outcome:
    """Remove the compile caches and job outputs that have not been used for a time."""
    unused_since = time.time() - _seconds(arguments.older_than)
    settings = settings_of(arguments)
    with contextlib.closing(select_host(settings, os.urandom(8).hex(), ask_tool=False)) as host:
        cache_dir = cache_dir_of(settings, host)
        pruner = _Pruner(Ledger(host.paths.state_dir), unused_since)
        entries = list(entries_in(cache_dir))
        treat = pruner.consider if arguments.dry_run else pruner.remove
        old = [entry for entry in entries if pruner.is_old(entry)]
        trouble = None if arguments.dry_run else _reclaim(cache_dir, old)
        results = [_describe(entry, treat) for entry in old]

    gone = [result for result in results if result["result"] in ("removed", "would remove")]
    freed = sum(result["bytes"] for result in gone)
    verb = "would remove" if arguments.dry_run else "removed"
    lines = aligned([_row(result) for result in results])
    lines.append(
        f"{verb} {len(gone)} of {count(len(entries), 'folder')} in {cache_dir}: {_size(freed)}"
    )
    exit_code = WELL
    if any(result["error"] for result in results):
        exit_code = FINDING
        if trouble:
            lines.append(f"A container's files could not be given back: {trouble}.")
        lines.append("If another user's files are there, run this as root.")
    data = {
        "dry_run": arguments.dry_run,
        "cache_dir": str(cache_dir),
        "bytes": freed,
        "folders": results,
    }
    return Outcome(exit_code, "\n".join(lines), data)


def _reclaim(cache_dir: Path, entries: list[Entry]) -> str | None:
    """Take back what killed containers wrote. Says what kept it from that."""
    from pytest_neuron.runtimes.docker.ownership import reclaim_in_cache

    if os.getuid() == 0:
        return None
    try:
        for entry in entries:
            with contextlib.suppress(OSError):  # another prune has taken it
                reclaim_in_cache(cache_dir, entry.path)
    except EngineError as error:
        return error.problem
    return None


def _seconds(text: str) -> float:
    found = _AGE.fullmatch(text.strip().lower())
    if not found or found[2] not in _SECONDS_IN:
        raise InputError(
            f"--older-than={text[:40]}: expected a number and a unit, such as 14d, 2w or 12h"
        )
    return float(found[1]) * _SECONDS_IN[found[2]]


class _Pruner:
    """Decides about each entry, and says what became of it."""

    def __init__(self, ledger: Ledger, unused_since: float) -> None:
        self._ledger = ledger
        self._unused_since = unused_since

    def is_old(self, entry: Entry) -> bool:
        return entry.last_used() <= self._unused_since

    def consider(self, entry: Entry) -> str:
        return "in use" if self._is_wanted(entry) else "would remove"

    def remove(self, entry: Entry) -> str:
        return "removed" if entry.remove_unless(self._is_wanted) else "in use"

    def _is_wanted(self, entry: Entry) -> bool:
        state = self._ledger.peek()
        holders = [*state.claims, *(block.tag for block in state.blocks)]

        def is_live(tag: str) -> bool:
            return any(is_under(tag, holder) for holder in holders)

        return entry.is_in_use(is_live) or not self.is_old(entry)


def _describe(entry: Entry, treat: Callable[[Entry], str]) -> dict[str, Any]:
    described = {
        "kind": entry.kind,
        "path": str(entry.path),
        "bytes": disk_usage(entry.path),
        "last_used": entry.last_used() or None,
        "error": None,
    }
    try:
        described["result"] = treat(entry)
    except OSError as error:
        described["result"] = "can't remove"
        described["error"] = error.strerror or str(error)
    return described


def _row(result: dict[str, Any]) -> tuple[str, ...]:
    day = "half removed"
    if result["last_used"]:
        day = time.strftime("last used %Y-%m-%d", time.localtime(result["last_used"]))
    where = result["path"]
    if result["error"]:
        where += f" ({result['error']})"
    return result["result"], result["kind"], _size(result["bytes"]), day, where


def check_caches(settings: Settings, host: LocalHost) -> Check:
    """How much room the caches take."""
    cache_dir = cache_dir_of(settings, host)
    sizes = {COMPILE_CACHE: 0, JOB_OUTPUT: 0}
    try:
        for entry in entries_in(cache_dir):
            sizes[entry.kind] += disk_usage(entry.path)
    except OSError as error:
        fix = "Give each user a --neuron-cache-dir of their own."
        return Check("caches", WARN, f"can't read {cache_dir}: {error.strerror}", fix)
    parts = [f"{_size(size)} of {kind}s" for kind, size in sizes.items()]
    parts.append(f"{_size(disk_usage(cache_dir / 'models'))} of downloaded models")
    return Check("caches", OK, f"{', '.join(parts)}, in {cache_dir}")


def _size(size: int) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size / 1e3:.0f} kB"
