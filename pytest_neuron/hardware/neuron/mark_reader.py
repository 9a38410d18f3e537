"""Runs `mark_probe.py` as a child, and asks it questions with a time limit."""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from pytest_neuron.hardware.neuron.neuron_ls import abandon
from pytest_neuron.util.waiting import wait_readable

TIMEOUT = 10.0
# For each further look at an answer that is already late.
_TIMEOUT_WHEN_LATE = 1.0


class MarkReader:
    """The child process that opens device nodes for us. It starts at its first question."""

    def __init__(self, ioctl: Path | None) -> None:
        self._ioctl = ioctl
        self._child: subprocess.Popen[bytes] | None = None
        self._owes_an_answer = False

    def ask(self, **question: object) -> Any:
        """The answer, a `ValueError` with the child's complaint, or a `TimeoutError`.

        A child that is late is kept: on a loaded host, a new one would be just as slow to start.
        """
        child = self.start()
        assert child.stdin
        try:
            if self._owes_an_answer:
                self._receive(child, min(TIMEOUT, _TIMEOUT_WHEN_LATE))
            self._owes_an_answer = True
            child.stdin.write(json.dumps(question).encode() + b"\n")
            answer = self._receive(child, TIMEOUT)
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
            command = [sys.executable, "-IS", str(Path(__file__).with_name("mark_probe.py"))]
            if self._ioctl:
                command.append(str(self._ioctl))
            self._child = subprocess.Popen(
                command,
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
            raise TimeoutError(f"the driver gave no answer in {TIMEOUT:g} s")
        line = child.stdout.readline()
        self._owes_an_answer = False
        if not line:
            raise ValueError("the probe died")
        return json.loads(line)
