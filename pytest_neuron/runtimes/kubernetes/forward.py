"""A port on this machine's loopback that leads to a port of a pod."""

from __future__ import annotations

import contextlib
import logging
import math
import socket
import struct
import threading
import time
from collections.abc import Callable

from pytest_neuron.runtimes.kubernetes.channels import Channels
from pytest_neuron.runtimes.kubernetes.connection import ClusterError, Connection

_DATA = 0
_ERROR = 1
# After this, the server may be the one that speaks first.
_TIME_TO_SPEAK = 0.1
# A connection that is silent for longer after a reply is idle, and a proxy may well drop it.
_LONGEST_GAP_IN_AN_ANSWER = 2.0
_RESET_AT_THE_CLOSE = struct.pack("ii", 1, 0)

logger = logging.getLogger(__name__)


class Forward:
    """Forwards each connection to a pod's port by itself. A closed port drops the connection."""

    def __init__(
        self, connection: Connection, pod: str, port: int, has_ended: Callable[[], bool]
    ) -> None:
        self._has_ended = has_ended
        self._connection = connection
        self._pod = pod
        self._remote_port = port
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port: int = self._listener.getsockname()[1]
        # The cluster's last refusal or cut, which a client sees only as a dropped connection.
        self.refusal: ClusterError | None = None
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._carry, args=(client,), daemon=True).start()

    def _carry(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            if _hangs_up(client):
                return
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            query = [("ports", self._remote_port)]
            try:
                channels = self._connection.channels(
                    self._pod, "portforward", query, self._has_ended
                )
            except ClusterError as error:
                logger.debug("%s", error)
                self.refusal = error
                return
            self.refusal = None
            with contextlib.closing(channels):
                _Relay(client, channels, self._note_cut).run()

    def _note_cut(self) -> None:
        self.refusal = ClusterError(f"the port-forward to pod {self._pod} was cut during a request")

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def _hangs_up(client: socket.socket) -> bool:
    """One that only tried the port is not worth a call to the cluster."""
    client.settimeout(_TIME_TO_SPEAK)
    try:
        return not client.recv(1, socket.MSG_PEEK)
    except TimeoutError:
        return False
    finally:
        client.settimeout(None)


class _Relay:
    """Carries one connection's bytes, both ways."""

    def __init__(
        self, client: socket.socket, channels: Channels, on_cut: Callable[[], None]
    ) -> None:
        """`on_cut` is called if the way to the pod breaks while the connection is in use."""
        self._on_cut = on_cut
        self._client = client
        self._channels = channels
        # Until when an answer counts as under way.
        self._busy_until = math.inf

    def run(self) -> None:
        answers = threading.Thread(target=self._to_client, daemon=True)
        answers.start()
        self._to_pod()
        answers.join()

    def _to_pod(self) -> None:
        with contextlib.suppress(OSError):
            while data := self._client.recv(1 << 16):
                self._busy_until = math.inf
                if not self._channels.send(_DATA, data):
                    return  # the answer so far is still to be passed on
        self._channels.interrupt()

    def _to_client(self) -> None:
        # Each channel's first message only repeats the port.
        unopened = {_DATA, _ERROR}
        with contextlib.suppress(OSError):
            for channel, data in self._channels:
                if channel in unopened:
                    unopened.remove(channel)
                elif channel == _DATA:
                    self._busy_until = time.monotonic() + _LONGEST_GAP_IN_AN_ANSWER
                    self._client.sendall(data)
                else:
                    break
        with contextlib.suppress(OSError):
            self._hang_up()

    def _hang_up(self) -> None:
        if not self._channels.was_cut:
            self._client.shutdown(socket.SHUT_RDWR)
            return
        if time.monotonic() < self._busy_until:
            self._on_cut()
        # After an orderly end, a reply with no stated length would look whole.
        self._client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_AT_THE_CLOSE)
        self._client.shutdown(socket.SHUT_RD)
