"""Keeps a run's workers from each holding one pod, and waiting for ever for a second.

A test with a single pod holds nothing while it waits, so the scheduler's queue is all it needs.
Tests with several share out the cluster's cores here first. If the nodes can't be read, they take
turns.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from pytest_neuron.runtimes.kubernetes.pool import Pool
from pytest_neuron.util.waiting import backoff


def folder_of(run: str) -> Path:
    """Where the processes of a run leave word for each other."""
    return Path(tempfile.gettempdir(), f"pytest-neuron-room-{run}")


class Room:
    """Reserves cores among a run's processes. Each is a locked byte, so a death frees it."""

    def __init__(self, run: str) -> None:
        self._folder = folder_of(run)
        self._held = contextlib.ExitStack()
        self._is_held = False

    def reserve(self, pool: Pool, cores: int, timeout: float, on_wait: Callable[[], None]) -> bool:
        """Wait for room, and say if it came in time. A process with some never waits for more."""
        for _ in backoff(timeout, first=0.05, longest=0.5):
            if self._is_held or self._try_to_reserve(pool, cores):
                self._is_held = True
                return True
            on_wait()
        return False

    def _try_to_reserve(self, pool: Pool, cores: int) -> bool:
        import fcntl

        total = pool.cores or 1
        cores = min(cores, total)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(self._folder / pool.family, os.O_RDWR | os.O_CREAT, 0o600)
        for start in range(0, total - cores + 1, cores):
            with contextlib.suppress(BlockingIOError, PermissionError):
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, cores, start)
                self._held.callback(os.close, descriptor)
                return True
        os.close(descriptor)
        return False

    def leave(self) -> None:
        self._held.close()
        self._is_held = False

    def remove(self) -> None:
        """Remove the files of the locks, at the end of the run."""
        shutil.rmtree(self._folder, ignore_errors=True)
