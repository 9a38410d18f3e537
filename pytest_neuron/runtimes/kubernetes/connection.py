"""Calls to one namespace of a cluster. The client is an extra, so it is imported late.

Objects are plain JSON: the client's typed methods are slow to import, and refuse valid manifests.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from decimal import Decimal
from http import HTTPStatus
from typing import IO, Any, TypeVar

import urllib3

from pytest_neuron.errors import InputError
from pytest_neuron.runtimes.kubernetes.channels import Channels, copy_output
from pytest_neuron.runtimes.kubernetes.kubeconfig import open_client
from pytest_neuron.runtimes.kubernetes.retries import ClusterError as ClusterError
from pytest_neuron.runtimes.kubernetes.retries import Retries

Object = dict[str, Any]
Result = TypeVar("Result")

CONTAINER = "main"
TIMEOUT = 30.0
_CHANNELS = "v4.channel.k8s.io"
_LONGEST_OUTPUT = 1 << 24
_GROUPS = {"jobs": "apis/batch/v1", "resourceclaimtemplates": "apis/resource.k8s.io/v1"}
# However little time is left, an attempt gets this long.
_LEAST_TIMEOUT = 5.0
# Each may run a program, such as AWS's command line.
_PAUSE_BETWEEN_LOGINS = 2.0
_RENEW = "Renew the context's credentials."
_GRANT = "If a right is missing, grant the Role in pytest-neuron's ci/kubernetes-role.yaml."
_MISSING_RIGHT = re.compile(r"cannot \w+ resource")


@dataclass(frozen=True)
class Output:
    """What a command in a pod printed, and the cluster's words if it failed."""

    data: bytes
    problem: str | None


class Connection:
    """A named context and namespace. The current context is never used.

    Each call is tried again through passing faults, for `patience` seconds. A call to a pod also
    ends once it `is_moot`.
    """

    def __init__(self, context: str, namespace: str) -> None:
        self.context = context
        self.namespace = namespace
        self._files = os.environ.get("KUBECONFIG") or "~/.kube/config"
        self._client = open_client(self._files, context)
        self._logging_in = threading.Lock()
        self._next_login = 0.0
        self.retries = Retries()
        # By the name of a pod: what has kept it out of reach since it was last reached.
        self.outages: dict[str, ClusterError] = {}

    def __str__(self) -> str:
        return f"{self.context}/{self.namespace}"

    def path(self, resource: str, *more: str) -> str:
        group = _GROUPS.get(resource, "api/v1")
        return "/".join(["", group, "namespaces", self.namespace, resource, *more])

    def call(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        patience: float | None = None,
        **query: object,
    ) -> Object:
        if method == "POST":
            query["fieldValidation"] = "Strict"

        def attempt(time_left: float) -> Object:
            timeout = _timeout_for(time_left)
            with self._explaining(method, path):
                response = self._send(method, path, body, query, (timeout, timeout))
                answer: Object = json.loads(response.data)
            return answer

        return self.retries.run(attempt, patience)

    def create(self, resource: str, body: Object, patience: float | None = None) -> Object | None:
        """Make an object whose name is ours alone. None if an attempt that got no answer did."""
        try:
            return self.call("POST", self.path(resource), body, patience)
        except ClusterError as error:
            if error.status == HTTPStatus.CONFLICT and not error.is_passing:
                return None
            raise

    def stream(
        self, path: str, silence: float | None, patience: float | None = None, **query: object
    ) -> Any:
        """A response that goes on. `silence` is how long it may say nothing."""

        def attempt(time_left: float) -> Any:
            with self._explaining("GET", path):
                return self._send("GET", path, None, query, (_timeout_for(time_left), silence))

        return self.retries.run(attempt, patience)

    def _send(
        self,
        method: str,
        path: str,
        body: Object | None,
        query: Object,
        timeouts: tuple[float, float | None],
    ) -> Any:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = self._serialize(method, path, list(query.items()), {"Content-Type": kind}, body)
        response = self._client.call_api(*request, _request_timeout=timeouts).response
        if response.status >= 400:
            raise self._refusal(method, path, response.status, response.data, response.headers)
        return response

    def _serialize(
        self,
        method: str,
        path: str,
        query: Sequence[tuple[str, object]],
        headers: dict[str, str],
        body: Object | None = None,
    ) -> Any:
        return self._client.param_serialize(
            method,
            path,
            query_params=list(query),
            header_params=headers,
            body=body,
            auth_settings=["BearerToken"],
        )

    def _refusal(
        self, method: str, path: str, status: int, body: bytes, headers: Any
    ) -> ClusterError:
        try:
            words = json.loads(body)["message"]
        except (ValueError, KeyError, TypeError):
            words = body.decode(errors="replace")
        way_out = _GRANT if _MISSING_RIGHT.search(words) else ""
        if status == HTTPStatus.UNAUTHORIZED:
            way_out = _RENEW
            self._log_in_again()
        problem = f"the cluster {self.context} refused {method} {path}: {words[:1000] or status}"
        return ClusterError(problem, way_out, status, headers.get("retry-after"))

    def _log_in_again(self) -> None:
        """Read the kubeconfig anew: a token in it may have been replaced, or revoked early."""
        with self._logging_in, contextlib.suppress(InputError, ClusterError):
            if time.monotonic() < self._next_login:
                return
            try:
                client = open_client(self._files, self.context)
            finally:
                self._next_login = time.monotonic() + _PAUSE_BETWEEN_LOGINS
            if client.configuration.host == self._client.configuration.host:
                self._client = client

    @contextlib.contextmanager
    def _explaining(self, method: str, path: str) -> Iterator[None]:
        from kubernetes.client import ApiException

        try:
            yield
        except (urllib3.exceptions.HTTPError, OSError, ValueError, ApiException) as error:
            raise self._silence(method, path, getattr(error, "reason", None) or error) from None

    def _silence(self, method: str, path: str, why: object) -> ClusterError:
        return ClusterError(
            f"the cluster {self.context} gave no answer to {method} {path} ({why})",
            f"Check that this machine reaches {self._client.configuration.host}.",
        )

    def channels(
        self,
        pod: str,
        action: str,
        query: Sequence[tuple[str, object]],
        is_moot: Callable[[], bool] = lambda: False,
    ) -> Channels:
        """Open a pod's `exec` or `portforward`."""
        attempt = functools.partial(self._open_channels, pod, action, query)
        return self._reach(pod, attempt, None, is_moot)

    def _reach(
        self,
        pod: str,
        attempt: Callable[[float], Result],
        patience: float | None,
        is_moot: Callable[[], bool],
    ) -> Result:
        def note(error: ClusterError) -> None:
            self.outages[pod] = error

        result = self.retries.run(attempt, patience, is_moot, note)
        self.outages.pop(pod, None)
        return result

    def _open_channels(
        self, pod: str, action: str, query: Sequence[tuple[str, object]], time_left: float
    ) -> Channels:
        import websocket
        from kubernetes.stream import ws_client

        path = self.path("pods", pod, action)
        request = self._serialize("GET", path, query, {"sec-websocket-protocol": _CHANNELS})
        _, url, headers, *_ = request
        url = ws_client.get_websocket_url(url)
        # The client has no timeout for this.
        shake_hands = functools.partial(
            ws_client.create_websocket, self._client.configuration, url, headers
        )
        failures = (websocket.WebSocketException, OSError, futures.TimeoutError)
        try:
            opened = _on_a_thread(shake_hands).result(_timeout_for(time_left))
        except websocket.WebSocketBadStatusException as error:
            body = error.resp_body or b""
            raise self._refusal("GET", path, error.status_code, body, error.resp_headers) from None
        except failures as error:
            raise self._silence("GET", path, str(error) or "timed out") from None
        if action == "exec":
            opened.settimeout(TIMEOUT)
        return Channels(opened, failures)

    def run(
        self,
        pod: str,
        command: Sequence[str],
        patience: float | None = None,
        is_moot: Callable[[], bool] = lambda: False,
        container: str = CONTAINER,
    ) -> Output:
        """Run a short command in a pod, as `run_into` does."""
        printed = io.BytesIO()
        problem = self.run_into(
            printed, pod, command, _LONGEST_OUTPUT, patience, is_moot, container
        )
        return Output(printed.getvalue(), problem)

    def run_into(
        self,
        file: IO[bytes],
        pod: str,
        command: Sequence[str],
        limit: int | None = None,
        patience: float | None = None,
        is_moot: Callable[[], bool] = lambda: False,
        container: str = CONTAINER,
    ) -> str | None:
        """Write the output of a command that may be repeated. Says what went wrong, if anything.

        Raises `ClusterError` if a passing fault lasts, since that tells nothing of the pod.
        """
        query: list[tuple[str, object]] = [("container", container), ("stdout", True)]
        query += [("command", word) for word in command]

        def attempt(time_left: float) -> str | None:
            file.seek(0)
            file.truncate()
            with contextlib.closing(self._open_channels(pod, "exec", query, time_left)) as channels:
                return copy_output(channels, file, limit)

        try:
            return self._reach(pod, attempt, patience, is_moot)
        except ClusterError as error:
            if error.is_passing and not is_moot():
                raise
            return error.problem

    def close(self) -> None:
        self.retries.close()
        self._client.close()


def quantity(text: str) -> Decimal:
    """The number that an amount such as `250m` or `2Gi` stands for."""
    from kubernetes.utils import parse_quantity

    return Decimal(parse_quantity(text))


def _timeout_for(time_left: float) -> float:
    return max(_LEAST_TIMEOUT, min(time_left, TIMEOUT))


def _on_a_thread(function: Callable[[], Result]) -> futures.Future[Result]:
    """Call a function that may never return. An executor's thread would hold up the exit."""
    future: futures.Future[Result] = futures.Future()

    def call() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future
