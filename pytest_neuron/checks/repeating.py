"""Writes the shell command that repeats a check's request."""

from __future__ import annotations

import shlex
import tempfile
from collections.abc import Mapping

from pytest_neuron.checks.traffic import Call
from pytest_neuron.serving.server import Server
from pytest_neuron.util.urls import SAGEMAKER, hosted_address

# A longer body goes into a file.
_LONGEST_IN_LINE = 1000


def command(server: Server, call: Call, copies: int) -> str:
    """A line with `curl` or `aws`, which sends `copies` of the request at once. It holds no key."""
    import requests

    options = call.request.options
    parts = {name: options.get(name) for name in ("json", "data", "files", "params")}
    url = f"{server.url}/{call.request.path.lstrip('/')}"
    request = requests.Request("POST", "http://server", **parts).prepare()
    body = request.body or b""
    body = body.encode() if isinstance(body, str) else body
    headers = {**request.headers, **(options.get("headers") or {})}
    if server.url.startswith(SAGEMAKER):
        return _at_once(_invocation(server, headers, body), copies)
    words = ["curl", "-sN", url + request.path_url.removeprefix("/")]
    for name, value in headers.items():
        if name.lower() in ("content-type", "accept"):
            words += ["-H", f"{name}: {value}"]
    if call.leave_after is not None:
        words += ["--max-time", f"{call.leave_after:.3f}"]
    words += _body(server, body)
    line = shlex.join(words)
    if "Authorization" in server._kind.client.headers:
        line += ' -H "Authorization: Bearer $API_KEY"'
    if call.leave_at_token:
        # An empty line follows each event.
        line += f" | head -n {2 * call.leave_at_token}"
    return _at_once(line, copies)


def _invocation(server: Server, headers: Mapping[str, str], body: bytes) -> str:
    """AWS's command can't stream, so it shows the whole reply at its end."""
    address = hosted_address(server.url)
    words = ["aws", "sagemaker-runtime", "invoke-endpoint", "--endpoint-name", address.endpoint]
    if address.component:
        words += ["--inference-component-name", address.component]
    for name, value in headers.items():
        if name.lower() == "content-type":
            words += ["--content-type", value]
    flag, text = _body(server, body)
    if flag == "--data-binary":
        text = f"fileb://{text.removeprefix('@')}"
    words += ["--cli-binary-format", "raw-in-base64-out", "--body", text, "/dev/stdout"]
    return shlex.join(words)


def _at_once(line: str, copies: int) -> str:
    if copies > 1:
        return f"for i in $(seq {copies}); do {line} & done; wait"
    return line


def _body(server: Server, body: bytes) -> list[str]:
    text = body.decode(errors="surrogateescape")
    if len(text) <= _LONGEST_IN_LINE and text.isprintable():
        return ["--data-raw", text]
    masked = server._log.redact(text).encode(errors="surrogateescape")
    # A log's folder is kept after a failure, and an attached server has none.
    folder = None if server._log.unavailable else server._log.path.parent
    try:
        with tempfile.NamedTemporaryFile(prefix="request-", dir=folder, delete=False) as file:
            file.write(masked)
    except OSError:
        return ["--data-raw", text]
    return ["--data-binary", f"@{file.name}"]
