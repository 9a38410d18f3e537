"""An overall time limit for a request. The one in `requests` starts again at every read."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from typing import Protocol


class Connection(Protocol):
    """A socket, or what stands for one."""

    def shutdown(self, how: int, /) -> None: ...


class Deadline:
    """Cuts the connections that it watches when its time is up, which ends a blocked read."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.has_passed = False
        self._end = time.monotonic() + seconds
        self._sockets: list[Connection] = []
        self._finished = threading.Event()
        self._lock = threading.Lock()

    def __enter__(self) -> Deadline:
        threading.Thread(target=self._wait_and_cut, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._finished.set()

    def restart(self) -> None:
        """Give the request its whole time again, because it has made progress."""
        self._end = time.monotonic() + self.seconds

    def watch(self, connection: Connection) -> None:
        with self._lock:
            self._sockets.append(connection)
        if self.has_passed:
            self.cut()

    def _wait_and_cut(self) -> None:
        while time.monotonic() < self._end:
            if self._finished.wait(self._end - time.monotonic()):
                return
        self.cut()

    def cut(self) -> None:
        """Cuts its connections now."""
        with self._lock:
            self.has_passed = True
            for connection in self._sockets:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
