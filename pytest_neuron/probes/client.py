"""Requests to one server: always with a deadline, and never through a proxy."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pytest_neuron.core.runtime import Endpoint
from pytest_neuron.errors import BrokenOff, RequestError, hide_expected
from pytest_neuron.probes.deadline import Deadline
from pytest_neuron.probes.replies import reader
from pytest_neuron.probes.replies.text import excerpt, parse_facts

if TYPE_CHECKING:
    import requests

    from pytest_neuron.probes.journal import Journal

__tracebackhide__ = hide_expected

REQUEST_TIMEOUT = 120.0
PROBE_TIMEOUT = 5.0
# For a test's own request, unless it says how to wait.
LONGEST_REQUEST = 600.0
_LONGEST_PROBE_MB = 8


@dataclass(frozen=True)
class Reply:
    """A server's whole answer. Status 0 is no answer, with the reason as its text."""

    status: int
    text: str

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    def json(self) -> Any:
        """The body's value, fit to print; None if it has none, or the status isn't 200."""
        if self.status != 200:
            return None
        return parse_facts(self.text)

    def describe(self, path: str) -> str:
        if not self.status:
            return self.text
        return f"GET {path} gave {self.status} {excerpt(self.text, 120)}".strip()


@dataclass(frozen=True)
class RemoteEndpoint(Endpoint):
    """Where this process reaches a server elsewhere."""

    remote_url: str
    # The file of authorities that may sign its certificate.
    certificates: str | None = None
    # Makes the transport of `requests` that carries each request, where plain HTTP won't do.
    # It is given the request's deadline, and whether the request is being timed.
    transport: Callable[[Deadline | None, bool], Any] | None = None

    @property
    def url(self) -> str:
        return self.remote_url

    def equip(self, session: requests.Session, deadline: Deadline | None, is_timed: bool) -> None:
        """Give a session what it needs to reach the server."""
        session.verify = self.certificates or True
        if self.transport:
            session.mount(self.url, self.transport(deadline, is_timed))


class Client:
    """Talks to one port of one server."""

    def __init__(
        self,
        address: Callable[[], Endpoint],
        has_ended: Callable[[], bool] = lambda: False,
    ) -> None:
        self._address = address
        self._has_ended = has_ended
        self.headers: dict[str, str] = {}
        # Set where the requests are wanted for a reproduction.
        self.journal: Journal | None = None
        self._timeout: float | None = None
        self._is_timed = False

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """Meanwhile no transport retries a request, since its pause would count as latency."""
        self._is_timed = True
        try:
            yield
        finally:
            self._is_timed = False

    @contextlib.contextmanager
    def allowing(self, seconds: float | None) -> Iterator[None]:
        """Meanwhile, a request for an answer that states no timeout has this one."""
        self._timeout = seconds
        try:
            yield
        finally:
            self._timeout = None

    @property
    def url(self) -> str:
        return self._address().url

    def endpoint(self) -> Endpoint:
        return self._address()

    def require_running(self, request: str) -> None:
        """Raises if the server has ended, since whatever has its port now is a stranger."""
        if self._has_ended():
            raise BrokenOff(f"{request}: the server has ended")

    def listens(self) -> bool:
        endpoint = self._address()
        if isinstance(endpoint, RemoteEndpoint) and endpoint.transport:
            return True
        try:
            socket.create_connection((endpoint.host, endpoint.port), PROBE_TIMEOUT).close()
        except OSError:
            return False
        return True

    def request(self, method: str, path: str, **options: Any) -> requests.Response:
        """A test's own request. `timeout` and `stream` mean what they do in `requests`."""
        import requests

        from pytest_neuron.probes.sessions import LimitedSession, mind_deadline

        if self._has_ended():
            # Whatever has the port now is a stranger.
            raise requests.ConnectionError(f"{method} {path}: the server has ended")
        self.note(method, path, options)
        session = LimitedSession(f"{method} {path}", reader.LONGEST_REPLY_MB)
        if "timeout" in options or options.get("stream"):
            return self._send(session, method, path, options)
        with Deadline(LONGEST_REQUEST) as deadline:
            mind_deadline(session, deadline)
            try:
                return self._send(session, method, path, options, deadline)
            finally:
                if deadline.has_passed:
                    raise requests.Timeout(
                        f"{method} {path}: the reply did not end in {deadline.seconds:g} s; "
                        "pass timeout= or stream=True to wait for as long as it flows"
                    ) from None

    def note(self, method: str, path: str, options: Mapping[str, Any]) -> None:
        """Tell the journal of a request that is about to be sent."""
        if self.journal:
            self.journal.add(method, path, options, self.headers)

    def probe(self, path: str, timeout: float = PROBE_TIMEOUT, method: str = "GET") -> Reply:
        """The answer to a short question, or why there is none."""
        from pytest_neuron.probes.sessions import chunks_of

        options = {"allow_redirects": False}
        body = bytearray()
        try:
            with (
                Deadline(timeout) as deadline,
                self._open(method, path, options, deadline) as reply,
            ):
                for chunk in chunks_of(reply):
                    body += chunk
                    if len(body) > _LONGEST_PROBE_MB << 20:
                        raise reader.too_long(f"{method} {path}", _LONGEST_PROBE_MB)
        except RequestError as error:
            return Reply(0, str(error))
        if self.journal and reply.ok and method == "GET":
            self.journal.ready_path = self.journal.ready_path or f"/{path.lstrip('/')}"
        return Reply(reply.status_code, body.decode(errors="replace"))

    def time_for(self, options: Mapping[str, Any]) -> float:
        """How long the whole reply to a request with these options may take."""
        timeout = options.get("timeout")
        if isinstance(timeout, int | float):
            return timeout
        return self._timeout or REQUEST_TIMEOUT

    @contextlib.contextmanager
    def post(
        self, path: str, options: Mapping[str, Any], deadline: Deadline
    ) -> Iterator[tuple[int, Iterator[bytes]]]:
        """Gives a reply's status, and its bytes as they arrive. They are for the reader."""
        from pytest_neuron.probes.sessions import chunks_of

        with self._open("POST", path, options, deadline) as response:
            yield response.status_code, chunks_of(response)

    @contextlib.contextmanager
    def _open(
        self, method: str, path: str, options: Mapping[str, Any], deadline: Deadline
    ) -> Iterator[requests.Response]:
        """A response whose body is still to be read. Any break becomes a `RequestError`."""
        from pytest_neuron.probes.sessions import (
            BROKEN,
            TIMEOUTS,
            OneServerSession,
            mind_deadline,
            why_broken,
        )

        request = f"{method} {path}"
        self.require_running(request)
        session = OneServerSession(request, _LONGEST_PROBE_MB, self.url)
        mind_deadline(session, deadline)
        options = {"timeout": deadline.seconds, **options, "stream": True}
        late = f"{request} got no answer in {deadline.seconds:g} s"
        broken = f"{request} got no answer"
        try:
            with self._send(session, method, path, options, deadline) as response:
                late = f"{request} began a reply that did not end in {deadline.seconds:g} s"
                broken = f"{request} broke off"
                yield response
        except BROKEN as error:
            if deadline.has_passed or isinstance(error, TIMEOUTS):
                raise RequestError(late, timed_out=True) from None
            raise BrokenOff(f"{broken} ({why_broken(error)})") from None
        # A reply with no stated length looks whole when it is cut.
        if deadline.has_passed:
            raise RequestError(late, timed_out=True)

    def _send(
        self,
        session: requests.Session,
        method: str,
        path: str,
        options: Mapping[str, Any],
        deadline: Deadline | None = None,
    ) -> requests.Response:
        # No idle connections: vLLM's shutdown waits for them.
        headers = {"Connection": "close", **self.headers, **(options.get("headers") or {})}
        arguments: dict[str, Any] = {"timeout": REQUEST_TIMEOUT, **options, "headers": headers}
        endpoint = self._address()
        with session:
            session.trust_env = False
            if isinstance(endpoint, RemoteEndpoint):
                endpoint.equip(session, deadline, self._is_timed)
            return session.request(method, f"{self.url}/{path.lstrip('/')}", **arguments)
