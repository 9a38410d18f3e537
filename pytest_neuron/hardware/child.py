"""Asks a driver through a child process, with a time limit, since a call may never return."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_neuron.util.waiting import wait_readable

TIMEOUT = 10.0
# For each further look at an answer that is already late.
_TIMEOUT_WHEN_LATE = 1.0


class Child:
    """A script that answers each line of JSON with one. It starts at its first question."""

    def __init__(
        self,
        script: Path,
        arguments: Sequence[str],
        variables: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> None:
        self._command = [sys.executable, "-IS", str(script), *arguments]
        self._variables = variables or {}
        self._own_timeout = timeout
        self._child: subprocess.Popen[bytes] | None = None
        self._owes_an_answer = False

    @property
    def _timeout(self) -> float:
        return self._own_timeout or TIMEOUT

    def ask(self, **question: object) -> Any:
        """The answer, a `ValueError` with the child's complaint, or a `TimeoutError`.

        A child that is late is kept: on a loaded host, a new one would be just as slow to start.
        """
        child = self.start()
        assert child.stdin
        try:
            if self._owes_an_answer:
                self._receive(child, min(self._timeout, _TIMEOUT_WHEN_LATE))
            self._owes_an_answer = True
            child.stdin.write(json.dumps(question).encode() + b"\n")
            answer = self._receive(child, self._timeout)
        except TimeoutError:
            raise
        except BaseException:
            self.close()  # there is no telling which question its next answer would be for
            raise
        if isinstance(answer, str):
            raise ValueError(answer)
        return answer

    def start(self) -> subprocess.Popen[bytes]:
        if self._child is None or self._child.poll() is not None:
            self.close()
            self._child = subprocess.Popen(
                self._command,
                env={**os.environ, **self._variables},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
        return self._child

    def close(self) -> None:
        if self._child:
            abandon(self._child)
        self._child = None
        self._owes_an_answer = False

    def _receive(self, child: subprocess.Popen[bytes], timeout: float) -> Any:
        assert child.stdout
        if not wait_readable(child.stdout.fileno(), timeout):
            raise TimeoutError(f"the driver gave no answer in {self._timeout:g} s")
        line = child.stdout.readline()
        self._owes_an_answer = False
        if not line:
            raise ValueError("the probe died")
        return json.loads(line)


def abandon(child: subprocess.Popen[bytes]) -> None:
    """Kill a child that leads its own process group, waiting only briefly."""
    with contextlib.suppress(OSError):
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(1)
    for pipe in (child.stdin, child.stdout, child.stderr):
        with contextlib.suppress(OSError):
            if pipe:
                pipe.close()
