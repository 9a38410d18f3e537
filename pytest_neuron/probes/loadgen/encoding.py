"""Turns requests into bytes once, so that sending one again costs almost nothing."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import requests

from pytest_neuron.core import evidence_files
from pytest_neuron.errors import InputError, hide_expected
from pytest_neuron.probes.client import Client, RemoteEndpoint
from pytest_neuron.probes.generation import Request

__tracebackhide__ = hide_expected

_BODY = ("json", "data", "files")
# Options that come down to bytes in a request's head.
_HEAD = ("headers", "params", "cookies")
_PLAIN = frozenset((*_BODY, *_HEAD, "timeout", "stream"))
# Each request's own body decides these.
_FRAMING = ("content-length", "transfer-encoding")


@dataclass(frozen=True)
class Head:
    """All of a request but its body."""

    # Its lines, up to the value of Content-Length. None if only `requests` can send it.
    lines: bytes | None
    # The same, as options for `requests`.
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Encoded:
    """A request that is ready to be sent."""

    request: Request
    head: Head
    body: bytes


class Encoder:
    """Encodes the requests for one server."""

    def __init__(self, client: Client) -> None:
        self._client = client
        # Asked for at the first request, since a server that has ended has no address.
        self.endpoint = functools.cache(client.endpoint)
        # By the request's id, which stays its own since the value holds on to it.
        self._encoded: dict[int, Encoded] = {}
        self._json_heads: dict[str, Head] = {}

    def encode(self, request: Request) -> Encoded:
        encoded = self._encoded.get(id(request))
        if encoded is None:
            try:
                head, body = self._head_and_body(request)
            except (TypeError, ValueError) as error:
                raise InputError(f"POST {request.path} can't be sent: {error}") from None
            if not self._encoded and self._client.journal:
                self._client.note("POST", request.path, request.options)
                self._client.journal.note(evidence_files.AFTER_A_LOAD)
            encoded = Encoded(request, head, body)
            self._encoded[id(request)] = encoded
        return encoded

    def _head_and_body(self, request: Request) -> tuple[Head, bytes]:
        others = {name: value for name, value in request.options.items() if name not in _BODY}
        given = {name: request.options.get(name) for name in _BODY}
        if given["json"] is None or given["data"] or given["files"]:
            prepared = self._prepare(request.path, others, given)
            return self._head_of(prepared, others), _bytes_of(prepared.body)
        # Preparing takes longer than sending, so requests that differ only in JSON share a head.
        key = repr((request.path, others))
        if key not in self._json_heads:
            prepared = self._prepare(request.path, others, {"json": {}})
            self._json_heads[key] = self._head_of(prepared, others)
        return self._json_heads[key], json.dumps(given["json"], allow_nan=False).encode()

    def _prepare(
        self, path: str, others: Mapping[str, Any], body: Mapping[str, Any]
    ) -> requests.PreparedRequest:
        options = {name: others.get(name) for name in _HEAD}
        usual = {"Accept": "*/*", "Accept-Encoding": "identity", "User-Agent": "pytest-neuron"}
        headers = {**usual, **self._client.headers, **(options["headers"] or {})}
        # In `requests`, None takes a header away.
        options["headers"] = {name: value for name, value in headers.items() if value is not None}
        url = f"{self.endpoint().url}/{path.lstrip('/')}"
        return requests.Request("POST", url, **options, **body).prepare()

    def _head_of(self, prepared: requests.PreparedRequest, others: Mapping[str, Any]) -> Head:
        headers = {
            name: value for name, value in prepared.headers.items() if name.lower() not in _FRAMING
        }
        endpoint = self.endpoint()
        has_own_transport = isinstance(endpoint, RemoteEndpoint) and endpoint.transport
        options = {**others, "headers": headers}
        if has_own_transport or not others.keys() <= _PLAIN:
            return Head(None, options)
        lines = [f"POST {prepared.path_url} HTTP/1.1".encode()]
        if "Host" not in prepared.headers:
            lines.append(b"Host: " + _host_in(str(prepared.url)).encode())
        lines += [_latin(name) + b": " + _latin(value) for name, value in headers.items()]
        return Head(b"\r\n".join([*lines, b"Content-Length: "]), options)


def _host_in(url: str) -> str:
    authority = url.split("/")[2]
    return authority.rpartition("@")[2]


def _latin(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode("latin-1")


def _bytes_of(body: Any) -> bytes:
    """A file or an iterator is read here, since it could be sent only once."""
    if hasattr(body, "read"):
        body = body.read()
    if isinstance(body, str):
        return body.encode()
    if isinstance(body, bytes | bytearray | memoryview):
        return bytes(body)
    return b"".join(map(_bytes_of, body or ()))
