"""The websockets of a pod's `exec` and `portforward`."""

from __future__ import annotations

import contextlib
import json
import socket
from collections.abc import Iterator
from typing import IO, Any

from pytest_neuron.runtimes.kubernetes.retries import ClusterError

_STDOUT = 1
_STATUS = 3


class Channels:
    """A websocket to a pod. Each message belongs to a numbered channel."""

    def __init__(self, websocket: Any, failures: tuple[type[Exception], ...]) -> None:
        self._websocket = websocket
        self._failures = failures
        self._is_interrupted = False
        # Whether it ended, though neither side had closed it.
        self.was_cut = False

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        """Ends when the connection does, for whatever reason."""
        websocket = self._websocket
        try:
            while message := websocket.recv():
                yield message[0], message[1:]
        except self._failures:
            # The library fails too if it can't answer the other side's closing frame.
            was_closed = websocket.sock and not websocket.connected
            self.was_cut = not (was_closed or self._is_interrupted)

    def send(self, channel: int, data: bytes) -> bool:
        """Send data on a channel. False once the connection has ended."""
        try:
            self._websocket.send_binary(bytes([channel]) + data)
        except self._failures:
            return False
        return True

    def interrupt(self) -> None:
        """Wake a thread that is reading."""
        self._is_interrupted = True
        connection = self._websocket.sock
        if connection:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._websocket.shutdown()


def copy_output(channels: Channels, file: IO[bytes], limit: int | None) -> str | None:
    """Write what a command prints, and say what went wrong with it, if anything."""
    for channel, data in channels:
        if channel == _STDOUT:
            file.write(data)
        if limit and file.tell() > limit:
            return "it printed too much"
        if channel == _STATUS and data:
            problem: str | None = json.loads(data).get("message")
            return problem
    raise ClusterError("the connection to the pod ended before its command did")
