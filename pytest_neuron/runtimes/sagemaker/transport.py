"""Carries requests to an endpoint as invocations, which boto3 signs."""

from __future__ import annotations

import io
import json
import threading
import time
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import requests
import requests.adapters
import urllib3
from botocore.eventstream import ParserError
from botocore.exceptions import BotoCoreError, ClientError, EventStreamError, ReadTimeoutError

from pytest_neuron.errors import BrokenOff, NoEvidence, NotOffered, hide_expected
from pytest_neuron.probes.deadline import Deadline
from pytest_neuron.probes.hosting import INVOCATIONS
from pytest_neuron.runtimes.sagemaker import clients
from pytest_neuron.util.urls import HostedAddress

__tracebackhide__ = hide_expected

# SageMaker gives a container 60 s, and then answers by itself.
_LONGEST_INVOCATION = 70.0
_FROM_THE_CONTAINER = ("ModelError", "ModelStreamError")
_NOT_RETRIED = ". A timed request is not retried, since the pause would count as latency"


class Invoker:
    """Invokes one endpoint, or one of its inference components."""

    def __init__(self, address: HostedAddress) -> None:
        self.url = address.url
        self.used_at = 0.0
        self._target = {"EndpointName": address.endpoint}
        if address.component:
            self._target["InferenceComponentName"] = address.component
        self._lock = threading.Lock()
        # By their time limit, which boto3 takes for a client and not for a call.
        self._clients: dict[float, Any] = {}
        # Now, or the first request's time would include it.
        self._client(_LONGEST_INVOCATION)

    def invoke(
        self, request: requests.PreparedRequest, timeout: float, deadline: Deadline | None
    ) -> urllib3.HTTPResponse:
        """The container's answer. It is a stream if the request's JSON asks for one."""
        client = self._client(min(timeout, _LONGEST_INVOCATION))
        self.used_at = time.time()
        arguments = {**self._target, "Body": request.body or b""}
        if _asks_for_a_stream(request.body):
            arguments |= _from_headers(request, client, "InvokeEndpointWithResponseStream")
            answer = client.invoke_endpoint_with_response_stream(**arguments)
            parts = _Parts(answer)
            if deadline:
                deadline.watch(parts)
            return _response(HTTPStatus.OK, parts, {"Content-Type": answer.get("ContentType", "")})
        arguments |= _from_headers(request, client, "InvokeEndpoint")
        answer = client.invoke_endpoint(**arguments)
        metadata = answer["ResponseMetadata"]
        body = io.BytesIO(answer["Body"].read())
        return _response(metadata["HTTPStatusCode"], body, metadata["HTTPHeaders"])

    def _client(self, timeout: float) -> Any:
        with self._lock:
            if timeout not in self._clients:
                client = clients.open_client("sagemaker-runtime", timeout)
                client.meta.events.register("after-call", _keep_the_response)
                self._clients[timeout] = client
            return self._clients[timeout]

    def close(self) -> None:
        with self._lock:
            for client in self._clients.values():
                client.close()


def _keep_the_response(http_response: Any, parsed: dict[str, Any], **_: Any) -> None:
    """An event stream can't be closed while it is read, and its socket can."""
    parsed["raw"] = http_response.raw


class _Parts(io.RawIOBase):
    """A container's reply, from an event stream. A part may end anywhere, even in a character."""

    def __init__(self, answer: dict[str, Any]) -> None:
        self._raw = answer["raw"]
        self._events = iter(answer["Body"])
        self._unread = b""

    def read(self, size: int = -1) -> bytes:
        """What has arrived, as soon as there is any."""
        if size < 0:
            return self.readall()
        while not self._unread:
            try:
                event = next(self._events, None)
            except (EventStreamError, ParserError) as error:
                raise BrokenOff(f"POST {INVOCATIONS} broke off: {error}") from None
            if event is None:
                return b""
            self._unread = event.get("PayloadPart", {}).get("Bytes", b"")
        data = self._unread[:size]
        self._unread = self._unread[size:]
        return data

    read1 = read

    def shutdown(self, how: int) -> None:
        # A reply that has ended has given its connection to other requests.
        connection = self._raw.connection
        if connection and connection.sock:
            connection.sock.shutdown(how)

    def close(self) -> None:
        self._raw.close()
        super().close()


class InvocationAdapter(requests.adapters.HTTPAdapter):
    """A transport of `requests` for sagemaker:// URLs."""

    def __init__(self, invoker: Invoker, deadline: Deadline | None, is_timed: bool) -> None:
        super().__init__()
        self._invoker = invoker
        self._deadline = deadline
        self._is_timed = is_timed

    def send(self, request: requests.PreparedRequest, *_: Any, **options: Any) -> requests.Response:
        path = urlsplit(str(request.url).removeprefix(self._invoker.url)).path
        if (request.method, path) != ("POST", INVOCATIONS):
            raise NotOffered(
                f"SageMaker passes on only POST {INVOCATIONS}, and not {request.method} {path}"
            )
        timeout = options.get("timeout")
        if isinstance(timeout, tuple):
            timeout = timeout[1]
        timeout = timeout or _LONGEST_INVOCATION
        try:
            with clients.retrying_for(0 if self._is_timed else timeout):
                response = self._invoker.invoke(request, timeout, self._deadline)
        except clients.AWS_ERRORS as error:
            response = self._response_to(error)
        return self.build_response(request, response)

    def _response_to(self, error: BotoCoreError | ClientError) -> urllib3.HTTPResponse:
        """The container's own error, or SageMaker's failure to get an answer from it."""
        # As a status, these would pass for the server's refusal of a bad request.
        if clients.was_not_let_in(error) or _is_sagemakers_refusal(error):
            why = clients.explain(error)
            note = _NOT_RETRIED if self._is_timed else ""
            raise NoEvidence(f"the request did not reach the server: {why}{note}") from None
        if isinstance(error, ReadTimeoutError):
            raise requests.ReadTimeout(error) from None
        if not isinstance(error, ClientError):
            raise requests.ConnectionError(error) from None
        # A container that gave no answer has the status 0.
        status = error.response.get("OriginalStatusCode") or 0
        text = error.response.get("OriginalMessage", "")
        if status < HTTPStatus.MULTIPLE_CHOICES:
            status = max(clients.status_of(error), HTTPStatus.FAILED_DEPENDENCY)
            text = str(error)
        return _response(status, io.BytesIO(text.encode()), {})


def _is_sagemakers_refusal(error: Exception) -> bool:
    """Such as of a body that is too large, a missing right, or an endpoint that has gone."""
    if not isinstance(error, ClientError) or clients.code_of(error) in _FROM_THE_CONTAINER:
        return False
    return clients.status_of(error) < HTTPStatus.INTERNAL_SERVER_ERROR


def _asks_for_a_stream(body: object) -> bool:
    if isinstance(body, str):
        body = body.encode()
    if not isinstance(body, bytes) or b'"stream"' not in body:
        return False
    try:
        fields = json.loads(body)
    except ValueError:
        return False
    return isinstance(fields, dict) and fields.get("stream") is True


def _from_headers(request: requests.PreparedRequest, client: Any, operation: str) -> dict[str, str]:
    """The operation's arguments for which the request has a header."""
    shape = client.meta.service_model.operation_model(operation).input_shape
    arguments = {}
    for name, member in shape.members.items():
        header = member.serialization.get("name")
        if member.serialization.get("location") == "header" and header in request.headers:
            arguments[name] = request.headers[header]
    return arguments


def _response(status: int, body: Any, headers: dict[str, str]) -> urllib3.HTTPResponse:
    return urllib3.HTTPResponse(body, headers, status, preload_content=False)
