"""Follows a pod's log from its first line to its last, through broken connections."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from http import HTTPStatus

import urllib3

from pytest_neuron.core.log import Log
from pytest_neuron.runtimes.kubernetes.connection import (
    CONTAINER,
    TIMEOUT,
    ClusterError,
    Connection,
)

# So much of its start tells a log from the one that replaced it.
_HEAD = 1024
_TRIES_AFTER_THE_END = 5
# The news of an exit lags the end of the log.
_LAG = 5.0


class LogReader:
    """Copies a pod's log. After a break it reads from the start again, and skips what it has."""

    def __init__(self, connection: Connection, pod: str, log: Log) -> None:
        self._connection = connection
        self._path = connection.path("pods", pod, "log")
        self._log = log
        self._head = b""
        self._size = 0

    def follow(self, await_end: Callable[[float], bool]) -> None:
        """Copy the log to its end. `await_end` waits so many seconds at most for the container."""
        tries = _TRIES_AFTER_THE_END
        while tries:
            had_ended = await_end(0)
            try:
                self._read(silence=TIMEOUT if had_ended else None)
            except ClusterError as error:
                problem = str(error)
                is_for_good = error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN)
                if is_for_good or (had_ended and error.is_passing):
                    break
                await_end(1)
            except (urllib3.exceptions.HTTPError, OSError) as error:
                problem = str(error)
                await_end(1)
            else:
                if await_end(_LAG):
                    return
            if had_ended:
                tries -= 1
        self._log.note_loss(problem)

    def _read(self, silence: float | None) -> None:
        response = self._connection.stream(self._path, silence, container=CONTAINER, follow=True)
        position = 0
        with contextlib.closing(response):
            for chunk in response.stream():
                known = self._head[position : position + len(chunk)]
                if not chunk.startswith(known):
                    self._log.note_loss("the node rotated it while the connection was broken")
                    self._head = self._head[:position]
                    self._size = position
                new = chunk[max(0, self._size - position) :]
                position += len(chunk)
                if new:
                    self._head += new[: _HEAD - len(self._head)]
                    self._size = position
                    self._log.write(new)
