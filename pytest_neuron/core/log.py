"""A server's log: cleaned, kept on disk, and never whole in memory unless asked for."""

from __future__ import annotations

import contextlib
import io
import os
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from pytest_neuron.errors import NoEvidence
from pytest_neuron.util.files import ESCAPES
from pytest_neuron.util.redaction import Redactor

_LONGEST_LINE = 1 << 18
_BLOCK = 1 << 20
# How far a pattern may reach back over the edge of a block.
_OVERLAP = 1 << 14
# After this many seconds of silence, a line with no end is taken to be whole, as a prompt is.
_QUIET = 3.0


class Log:
    """What a server has printed, which can be searched and waited for while it grows."""

    def __init__(self, path: Path, redact: Redactor) -> None:
        self.path = path
        # Each is called with whole lines, on the thread that reads the server's output.
        self.listeners: list[Callable[[str], None]] = []
        # Where a log has several instances' lines: whose the listeners are being given.
        self.origin = ""
        # How many bytes are those of a start that had ended before this log was made.
        self.inherited_size = 0
        # Whether the listeners are being given such lines.
        self.is_inheriting = False
        # Where another process has more of the log: gives its lines that match, if it can.
        self.search_the_original: Callable[[re.Pattern[str]], str | None] = lambda pattern: None
        # For a log that is fetched on demand: fetches it; how many wait for more of it; and why
        # its last lines can't be had just now.
        self.catch_up: Callable[[], None] = lambda: None
        self.waiters = 0
        self.lag: str | None = None
        self.last_output = time.monotonic()
        self.problem: str | None = None
        self.redact = redact
        self._changed = threading.Condition()
        self._writes = 0
        self._closed = False
        self._partial = b""
        self._size = 0
        # What could not be written, of which the end is kept.
        self._unsaved = b""
        self._loss: str | None = None
        # Why nothing will ever be in it.
        self.unavailable: str | None = None
        self._file = path
        self._let_go: Callable[[], object] = lambda: None
        try:
            self._create_file()
        except OSError as error:
            self.problem = error.strerror

    def _create_file(self) -> None:
        """For its owner alone, and held open so that a cleaner of temporary files takes nothing."""
        self.path.parent.parent.mkdir(parents=True, exist_ok=True)
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        self._let_go = weakref.finalize(self, os.close, descriptor)
        if sys.platform == "linux":
            self._file = Path(f"/proc/self/fd/{descriptor}")

    def note_loss(self, why: str) -> None:
        """Some of the server's output will never arrive."""
        if not self._loss:
            self._loss = why

    def make_unavailable(self, why: str) -> None:
        self.unavailable = why
        self.close()

    def check_whole(self) -> None:
        """Raise `NoEvidence` if any text is missing, since a search of the rest proves nothing."""
        if self.unavailable:
            raise NoEvidence(self.unavailable)
        if self.lag:
            raise NoEvidence(self.lag)
        with self._changed:
            try:
                if self._size and self._file.stat().st_size < self._size:
                    self.note_loss("its file was cut short")
            except OSError as error:
                self.note_loss(f"its file can't be read ({error.strerror})")
        if self._loss:
            raise NoEvidence(
                f"part of the log is lost: {self._loss}. What is left is in {self.path}; "
                "--neuron-log-dir chooses the place."
            )

    @property
    def size(self) -> int:
        return self._size

    def write_from(self, origin: str, lines: str) -> None:
        """Write whole lines of one instance, under its name if the last were another's."""
        with self._changed:
            if origin != self.origin:
                self.origin = origin
                lines = f"==> {origin} <==\n{lines}"
            self.write(lines.encode())

    def inherit(self, chunk: bytes) -> None:
        """Save the clean, masked log of a start that has ended. No listener hears of it."""
        with self._changed:
            self._save(chunk)
            self.inherited_size = self._size

    def recall(self, lines: str) -> None:
        """Give the listeners some of the lines that were inherited."""
        with self._changed:
            self.is_inheriting = True
            for listener in self.listeners:
                listener(lines)
            self.is_inheriting = False

    def end_line(self) -> None:
        """End an unfinished line, so that what follows is not joined to it."""
        with self._changed:
            if self._partial:
                self.write(b"\n")

    def write(self, chunk: bytes) -> None:
        with self._changed:
            self.last_output = time.monotonic()
            data = self._partial + chunk
            # A final \r may be the first half of \r\n.
            cut = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
            if len(data) - cut > _LONGEST_LINE:
                # Mask before cutting and hold some back, so that no token is cut in two.
                data = self._clean(data).encode()
                cut = len(data) - 4096
            self._partial = data[cut:]
            self._append(data[:cut])

    def close(self) -> None:
        with self._changed:
            last_line = self._partial
            if last_line:
                last_line += b"\n"
            self._partial = b""
            self._closed = True
            self._append(last_line)
            # A run may have thousands of logs, so only a deleted one stays open.
            with contextlib.suppress(OSError):
                if self._file.samefile(self.path):
                    self._file = self.path
                    self._let_go()

    def text(self) -> str:
        self.catch_up()
        text = "".join(self.blocks())
        self.check_whole()
        return text

    def blocks(self, start: int = 0, end: int | None = None) -> Iterator[str]:
        """The log from a byte offset, in pieces that end at a line's end where they can."""
        with self._changed:
            if end is None:
                end = self._size
            rest = self._unsaved.decode(errors="replace") + self._clean(self._partial)
            try:
                file: BinaryIO = self._file.open("rb")
            except OSError:
                file = io.BytesIO()  # check_whole tells of that
        with contextlib.suppress(OSError), file:
            file.seek(start)
            while file.tell() < end:
                left = end - file.tell()
                data = file.read(min(_BLOCK, left))
                if not data:
                    break
                data += file.readline(min(_LONGEST_LINE, left - len(data)))
                yield data.decode(errors="replace")
        yield rest

    def read(self, start: int, size: int) -> bytes:
        """Bytes of the saved log, as far as they can be read."""
        with contextlib.suppress(OSError), self._changed, self._file.open("rb") as file:
            file.seek(start)
            return file.read(size)
        return b""

    def find_all(self, pattern: re.Pattern[str], start: int = 0) -> Iterator[re.Match[str]]:
        """The matches of a pattern that stays within one line.

        Without a `start` they are for evidence, and not for counting: one may come more or less
        often than it was logged.
        """
        lines = None if start else self.search_the_original(pattern)
        if lines is not None:
            yield from pattern.finditer(self.redact(lines))
            start = self.inherited_size
        for block in self.blocks(start):
            yield from pattern.finditer(block)

    def wait_for(
        self, pattern: re.Pattern[str], timeout: float, over: Callable[[], bool] = lambda: False
    ) -> re.Match[str] | None:
        """The first match, past or to come.

        One that runs to the end of an unfinished line may change with the next character. So it
        counts only once the log is quiet, which may be a little after the timeout.
        """
        deadline = time.monotonic() + timeout
        start = 0
        before = ""
        while True:
            with self._changed:
                if self._closed or over():
                    deadline = min(deadline, time.monotonic())
                writes = self._writes
                end = self._size
                searched_at = time.monotonic()
            found = None
            window = before
            for block in self.blocks(start, end):
                before = _last_lines(window)
                window = before + block
                found = pattern.search(window)
                if found and not _may_go_on(found):
                    return found
            start = end
            with self._changed:
                is_unchanged = self._writes == writes
                if found and is_unchanged and time.monotonic() >= self.last_output + _QUIET:
                    return found
                give_up_at = deadline
                if found:
                    give_up_at += _QUIET
                if searched_at >= give_up_at:
                    return None
                if is_unchanged:
                    self._changed.wait(min(give_up_at - time.monotonic(), 0.5))

    @contextlib.contextmanager
    def awaited(self) -> Iterator[None]:
        """Meanwhile, a log that is fetched on demand is kept up to date."""
        with self._changed:
            self.waiters += 1
        try:
            yield
        finally:
            with self._changed:
                self.waiters -= 1

    def paused(self) -> contextlib.AbstractContextManager[object]:
        """No listener is called while this is held."""
        return self._changed

    def wait_until(self, holds: Callable[[], bool], timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(holds, timeout)

    def wait_quiet(self, quiet: float, at_most: float) -> None:
        """Let a traceback that is being printed finish."""
        deadline = time.monotonic() + at_most
        with self._changed:
            while not self._closed:
                left = min(deadline, self.last_output + quiet) - time.monotonic()
                if left <= 0:
                    return
                self._changed.wait(left)

    def tail(self, lines: int) -> list[str]:
        text = "".join(self.blocks(max(0, self._size - _OVERLAP)))
        return [line for line in text.splitlines() if line.strip()][-lines:]

    def _clean(self, data: bytes) -> str:
        if b"\x1b" in data:
            data = ESCAPES.sub(b"", data)
        text = data.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")
        return self.redact(text)

    def _append(self, data: bytes) -> None:
        text = self._clean(data)
        if text:
            self._save(text.encode())
            for listener in self.listeners:
                listener(text)
        self._writes += 1
        self._changed.notify_all()

    def _save(self, data: bytes) -> None:
        """A full disk must not stop the reading, or the server would block on its output."""
        if not self.problem:
            try:
                with self._file.open("ab") as file:
                    file.write(data)
                self._size += len(data)
                return
            except OSError as error:
                self.problem = error.strerror
        if len(self._unsaved) + len(data) > _BLOCK:
            self.note_loss(f"it could not be saved ({self.problem})")
        self._unsaved = (self._unsaved + data)[-_BLOCK:]


def _last_lines(text: str) -> str:
    """The end of a text, from the start of a line, so that `^` matches only where it should."""
    if len(text) <= _OVERLAP:
        return text
    end = text[-_OVERLAP:]
    return end[end.find("\n") + 1 :]


def _may_go_on(found: re.Match[str]) -> bool:
    """Whether a match runs to the end of a line that is not finished."""
    text = found.string
    return bool(text) and found.end() == len(text) and not text.endswith("\n")


def line_of(found: re.Match[str]) -> str:
    """The line that a match lies in, cut down around it."""
    text = found.string
    start = max(text.rfind("\n", 0, found.start()) + 1, found.start() - 120)
    end = text.find("\n", found.end())
    if end < 0:
        end = len(text)
    return text[start : min(end, found.end() + 200)].strip()
