"""Notes the requests that one server gets, and writes them as a script for curl."""

from __future__ import annotations

import math
import shlex
import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from pytest_neuron.core import evidence_files
from pytest_neuron.util.redaction import MASK, is_secret

_LIMIT_MB = 2
# Linux takes no longer argument than 128 kB.
_LONGEST_BODY = 100_000
_CURL = "curl -sS --noproxy '*'"
# What `requests` makes a request of. The rest only says how to send it.
_CONTENT = ("json", "data", "params", "headers")


class Journal:
    """The latest requests, in order. Any thread may add one."""

    def __init__(self, redact: Callable[[str], str]) -> None:
        # The first page that gave a good answer to a probe.
        self.ready_path: str | None = None
        self._redact = redact
        self._lines: deque[str] = deque()
        self._size = 0
        self._is_cut = False
        self._lock = threading.Lock()

    def add(
        self, method: str, path: str, options: Mapping[str, Any], headers: Mapping[str, str]
    ) -> None:
        """Notes a request before it is sent. `headers` are those of every request."""
        try:
            line = self._as_curl(method, path, options, headers)
        except (ValueError, TypeError, OSError):
            line = None
        self.note(line or f"# Left out: a request for {self._redact(path)!r} with no short text.")

    def note(self, line: str) -> None:
        with self._lock:
            if self._lines and self._lines[-1] == line:
                return
            self._lines.append(line)
            self._size += len(line)
            while self._size > _LIMIT_MB << 20:
                self._size -= len(self._lines.popleft())
                self._is_cut = True

    def _as_curl(
        self, method: str, path: str, options: Mapping[str, Any], headers: Mapping[str, str]
    ) -> str | None:
        import requests

        # A file or an iterator can be read only once, and that is for the server.
        if options.get("files") or not isinstance(options.get("data") or "", str | bytes | dict):
            return None
        content = {name: options.get(name) for name in _CONTENT}
        given = {**headers, **(content["headers"] or {})}
        content["headers"] = {name: value for name, value in given.items() if value is not None}
        request = requests.Request(method, f"http://server/{path.lstrip('/')}", **content).prepare()
        body = request.body or ""
        if len(body) > _LONGEST_BODY:
            return None
        text = body.decode() if isinstance(body, bytes) else body
        if "\0" in text:
            return None
        words = ["-X", str(request.method)]
        for name, value in request.headers.items():
            if name.lower() != "content-length":
                words += ["-H", f"{name}: {_shown(name, value)}"]
        target = shlex.quote(self._redact(request.path_url))
        line = f'{_CURL} -g "$URL"{target} {shlex.join(map(self._redact, words))}'
        return _with_body(line, self._redact(text))

    def as_script(self, url: str, seconds: float) -> str | None:
        """Gives a script that waits so long for the server, and sends them. None if it got none."""
        with self._lock:
            lines = list(self._lines)
        if all(line == evidence_files.AFTER_A_FAILURE for line in lines):
            return None
        if self._is_cut:
            lines.insert(0, f"# Left out: the requests before the last {_LIMIT_MB} MB.")
        wait = f"{_CURL} --retry {math.ceil(seconds)} --retry-delay 1 --retry-all-errors"
        page = '"$URL"'
        if self.ready_path:
            page = f"--fail {page}{shlex.quote(self._redact(self.ready_path))}"
        opening = [
            "#!/bin/sh",
            "# Waits for the server, and sends the requests of the run, one at a time.",
            f"URL=${{URL:-{shlex.quote(url)}}}",
            f"{wait} {page} >/dev/null 2>&1",
        ]
        return "\n".join([*opening, *lines, ""])


def _with_body(curl: str, body: str) -> str:
    """Keeps a request on one line."""
    if not body:
        return curl
    if "\n" not in body and "\r" not in body:
        return f"{curl} --data-raw {shlex.quote(body)}"
    escaped = body.replace("\\", r"\\").replace("\n", r"\n").replace("\r", r"\r")
    return f"printf %b {shlex.quote(escaped)} | {curl} --data-binary @-"


def _shown(header: str, value: object) -> str:
    """A key that a test gives in a header is one that the redactor may never have met."""
    text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    if not is_secret(header):
        return text
    return f"Bearer {MASK}" if text.startswith("Bearer ") else MASK
