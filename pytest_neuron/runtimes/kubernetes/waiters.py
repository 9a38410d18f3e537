"""Tells a run's processes which of their pods wait for a quota. The cluster has no such pods."""

from __future__ import annotations

import contextlib
import os
import time
from decimal import Decimal

import msgspec

from pytest_neuron.runtimes.kubernetes.room import folder_of

# A waiter repeats its word at each refusal, so an older one is that of a process that died.
_LONGEST_SILENCE = 10.0


class Waiter(msgspec.Struct):
    """A pod that a quota has refused."""

    pod: str
    process: str
    since: float
    # By the quota's amounts: the most that other pods may use, if this one is to fit.
    room: dict[str, Decimal]


class Waiters:
    """One file for each."""

    def __init__(self, run: str) -> None:
        self._folder = folder_of(run)

    def join(self, waiter: Waiter) -> list[Waiter]:
        """Say that a pod still waits, and return all that do."""
        found = {}
        with contextlib.suppress(OSError):
            self._folder.mkdir(mode=0o700, exist_ok=True)
            draft = self._folder / f"{waiter.pod}.draft"
            draft.write_bytes(msgspec.json.encode(waiter))
            os.replace(draft, draft.with_suffix(".waits"))
        for path in self._folder.glob("*.waits"):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime < _LONGEST_SILENCE:
                    found[path.stem] = msgspec.json.decode(path.read_bytes(), type=Waiter)
        return list((found | {waiter.pod: waiter}).values())

    def leave(self, pod: str) -> None:
        with contextlib.suppress(OSError):
            (self._folder / f"{pod}.waits").unlink()
