"""Calls to one namespace of a cluster. Only this file uses the client, which is an extra.

Objects are plain JSON: the client's typed methods are slow to import, and refuse valid manifests.
"""

from __future__ import annotations

import contextlib
import io
import json
import logging
import logging.handlers
import os
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import IO, Any

import urllib3

from pytest_neuron.errors import EngineError, InputError
from pytest_neuron.util.redaction import redact

Object = dict[str, Any]

CONTAINER = "main"
TIMEOUT = 30.0
_CHANNELS = "v4.channel.k8s.io"
_STDOUT = 1
_STATUS = 3
_LONGEST_OUTPUT = 1 << 24
_GROUPS = {"jobs": "apis/batch/v1", "resourceclaimtemplates": "apis/resource.k8s.io/v1"}
_WAYS_OUT = {
    401: "Renew the context's credentials.",
    403: "If a right is missing, grant the Role in pytest-neuron's ci/kubernetes-role.yaml.",
}


class ClusterError(EngineError):
    """The cluster refused a call, or gave no answer. Then `status` is None."""

    def __init__(self, problem: str, way_out: str = "", status: int | None = None) -> None:
        super().__init__(problem, way_out)
        self.status = status

    @property
    def is_in_doubt(self) -> bool:
        """Whether the call may have taken effect, and only its answer was lost."""
        return self.status is None or self.status >= HTTPStatus.INTERNAL_SERVER_ERROR


class Channels:
    """A websocket to a pod. Each message belongs to a numbered channel."""

    def __init__(self, websocket: Any, failures: tuple[type[Exception], ...]) -> None:
        self._websocket = websocket
        self._failures = failures

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        """Ends when the connection does, for whatever reason."""
        with contextlib.suppress(*self._failures):
            while message := self._websocket.recv():
                yield message[0], message[1:]

    def send(self, channel: int, data: bytes) -> bool:
        """Send data on a channel. False once the connection has ended."""
        try:
            self._websocket.send_binary(bytes([channel]) + data)
        except self._failures:
            return False
        return True

    def interrupt(self) -> None:
        """Wake a thread that is reading."""
        connection = self._websocket.sock
        if connection:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._websocket.shutdown()


@dataclass(frozen=True)
class Output:
    """What a command in a pod printed, and the cluster's words if it failed."""

    data: bytes
    problem: str | None


class Connection:
    """A named context and namespace. The current context is never used."""

    def __init__(self, context: str, namespace: str) -> None:
        self.context = context
        self.namespace = namespace
        self._client = _open_client(context)

    def __str__(self) -> str:
        return f"{self.context}/{self.namespace}"

    def path(self, resource: str, *more: str) -> str:
        group = _GROUPS.get(resource, "api/v1")
        return "/".join(["", group, "namespaces", self.namespace, resource, *more])

    def call(self, method: str, path: str, body: Object | None = None, **query: object) -> Object:
        if method == "POST":
            query["fieldValidation"] = "Strict"
        with self._explaining(method, path):
            answer: Object = json.loads(self._send(method, path, body, query, TIMEOUT).data)
        return answer

    def stream(self, path: str, silence: float | None, **query: object) -> Any:
        """A response that goes on. `silence` is how long it may say nothing."""
        with self._explaining("GET", path):
            return self._send("GET", path, None, query, silence)

    def _send(
        self, method: str, path: str, body: Object | None, query: Object, silence: float | None
    ) -> Any:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = self._serialize(method, path, list(query.items()), {"Content-Type": kind}, body)
        response = self._client.call_api(*request, _request_timeout=(TIMEOUT, silence)).response
        if response.status >= 400:
            raise self._refusal(method, path, response.status, response.data)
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

    def _refusal(self, method: str, path: str, status: int, body: bytes) -> ClusterError:
        try:
            words = json.loads(body)["message"]
        except (ValueError, KeyError, TypeError):
            words = body.decode(errors="replace")
        problem = f"the cluster {self.context} refused {method} {path}: {words[:1000]}"
        return ClusterError(problem, _WAYS_OUT.get(status, ""), status)

    @contextlib.contextmanager
    def _explaining(self, method: str, path: str) -> Iterator[None]:
        from kubernetes.client import ApiException

        try:
            yield
        except (urllib3.exceptions.HTTPError, OSError, ValueError, ApiException) as error:
            why = getattr(error, "reason", None) or error
            raise ClusterError(
                f"the cluster {self.context} gave no answer to {method} {path} ({why})",
                f"Check that this machine reaches {self._client.configuration.host}.",
            ) from None

    def channels(self, pod: str, action: str, query: Sequence[tuple[str, object]]) -> Channels:
        """Open a pod's `exec` or `portforward`."""
        import websocket
        from kubernetes.stream import ws_client

        path = self.path("pods", pod, action)
        request = self._serialize("GET", path, query, {"sec-websocket-protocol": _CHANNELS})
        _, url, headers, *_ = request
        url = ws_client.get_websocket_url(url)
        failures = (websocket.WebSocketException, OSError)
        try:
            opened = ws_client.create_websocket(self._client.configuration, url, headers)
        except websocket.WebSocketBadStatusException as error:
            raise self._refusal("GET", path, error.status_code, error.resp_body or b"") from None
        except failures as error:
            raise ClusterError(f"the cluster gave no answer to GET {path} ({error})") from None
        if action == "exec":
            opened.settimeout(TIMEOUT)
        return Channels(opened, failures)

    def run(self, pod: str, command: Sequence[str]) -> Output:
        """Run a short command in a pod."""
        printed = io.BytesIO()
        problem = self.run_into(printed, pod, command, _LONGEST_OUTPUT)
        return Output(printed.getvalue(), problem)

    def run_into(
        self, file: IO[bytes], pod: str, command: Sequence[str], limit: int | None = None
    ) -> str | None:
        """Write a command's output to a file. Says what went wrong, if anything did."""
        query: list[tuple[str, object]] = [("container", CONTAINER), ("stdout", True)]
        query += [("command", word) for word in command]
        try:
            channels = self.channels(pod, "exec", query)
        except ClusterError as error:
            return error.problem
        with contextlib.closing(channels):
            for channel, data in channels:
                if channel == _STDOUT:
                    file.write(data)
                if limit and file.tell() > limit:
                    return "it printed too much"
                if channel == _STATUS and data:
                    problem: str | None = json.loads(data).get("message")
                    return problem
        return "the connection ended before the command did"

    def close(self) -> None:
        self._client.close()


def _open_client(context: str) -> Any:
    try:
        from kubernetes import client, config
    except ImportError:
        raise InputError(
            "--neuron-runtime=kubernetes needs the client: pip install 'kubernetes>=37,<38'"
        ) from None
    import yaml

    files = os.environ.get("KUBECONFIG") or "~/.kube/config"
    configuration = client.Configuration()
    try:
        with _logged_errors() as errors:
            config.load_kube_config(files, context, configuration, persist_config=False)
    except config.ConfigException:
        raise InputError(_why_no_context(files, context)) from None
    except (yaml.YAMLError, OSError, AttributeError, KeyError, TypeError) as error:
        # The error's own text may quote a token.
        raise InputError(
            f"{files} can't be read as a kubeconfig ({type(error).__name__}); check it with "
            "`kubectl config view`"
        ) from None
    if errors:
        redact.add_env(os.environ)
        said = redact(errors[0].getMessage())
        raise ClusterError(f"context {context} got no credentials: {said}", "Log in again.")
    # A proxy drops a silent connection, and a compile is silent for long.
    configuration.keep_alive = True
    configuration.retries = urllib3.Retry(total=2, read=0)
    configuration.connection_pool_maxsize = 64
    return client.ApiClient(configuration)


@contextlib.contextmanager
def _logged_errors() -> Iterator[list[logging.LogRecord]]:
    """Collect the client's logged errors. If its credentials fail, it only logs that."""
    handler = logging.handlers.BufferingHandler(capacity=1000)
    handler.setLevel(logging.ERROR)
    handler.addFilter(lambda record: record.module == "kube_config")
    logging.getLogger().addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logging.getLogger().removeHandler(handler)


def _why_no_context(files: str, context: str) -> str:
    from kubernetes.config import ConfigException, kube_config

    try:
        merged = kube_config.KubeConfigMerger(files).config
    except ConfigException:
        merged = None
    if merged is None:
        return f"there is no kubeconfig at {files}; set KUBECONFIG"
    names = [one["name"] for one in merged.value["contexts"]]
    if context in names:
        return f"context {context} in {files} is incomplete, or names a file that is missing"
    return f"{files} has no context {context}; it has {', '.join(names) or 'none'}"
