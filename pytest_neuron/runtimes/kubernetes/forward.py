"""A port on this machine's loopback that leads to a port of a pod."""

from __future__ import annotations

import contextlib
import logging
import socket
import threading
from collections.abc import Callable

from pytest_neuron.runtimes.kubernetes.channels import Channels
from pytest_neuron.runtimes.kubernetes.connection import ClusterError, Connection

_DATA = 0
_ERROR = 1
# After this, the server may be the one that speaks first.
_TIME_TO_SPEAK = 0.1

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
        # The cluster's last refusal, which a client sees only as a dropped connection.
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
                answers = threading.Thread(target=_to_client, args=(channels, client), daemon=True)
                answers.start()
                _to_pod(client, channels)
                answers.join()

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


def _to_pod(client: socket.socket, channels: Channels) -> None:
    with contextlib.suppress(OSError):
        while data := client.recv(1 << 16):
            if not channels.send(_DATA, data):
                return  # the answer so far is still to be passed on
    channels.interrupt()


def _to_client(channels: Channels, client: socket.socket) -> None:
    # Each channel's first message only repeats the port.
    unopened = {_DATA, _ERROR}
    with contextlib.suppress(OSError):
        for channel, data in channels:
            if channel in unopened:
                unopened.remove(channel)
            elif channel == _DATA:
                client.sendall(data)
            else:
                break
    with contextlib.suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)
