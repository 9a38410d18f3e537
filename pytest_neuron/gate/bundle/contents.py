"""Reads the files that go into a bundle. It takes only those that a run is known to write."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pytest_neuron.core import evidence_files as names
from pytest_neuron.core.records import Report, ServerRecord
from pytest_neuron.gate.evidence import StoredRun, Used
from pytest_neuron.util.redaction import Redactor

LIMIT_MB = 256
LONGEST_TEXT_MB = 16
INFODUMP = "infodump.txt"
# Only variables and flags. A log has many other settings with such names, as in eos_token=.
_SETTING = re.compile(r"(?<![\w-])(?:[A-Z][A-Z0-9_]{0,63}=|--[\w-]{1,64}[= ])\S{1,4096}")


class Contents:
    """The files of a bundle by their names in it, and what was left out."""

    def __init__(self) -> None:
        self.left_out: list[str] = []
        self._texts: dict[str, str] = {}
        self._graphs: dict[str, bytes] = {}
        # By the launch's id. None where its folder was not found.
        self._places: dict[str, str | None] = {}
        self._room = LIMIT_MB << 20
        # The run masked what it knew. This knows only its own variables, and what it reads.
        self.redact = Redactor(os.environ)

    def add_launch(self, run: StoredRun, used: Used) -> None:
        server = used.server
        if server["id"] in self._places:
            return
        folder = run.folder_of(server)
        if folder is None:
            self._places[server["id"]] = None
            self.left_out.append(f"the {run.side}'s log of {server['name']}: {_why_absent(server)}")
            return
        side = f"{run.side}-again" if used.is_again else run.side
        place = f"{side}/{re.sub(r'[^A-Za-z0-9._-]', '-', self.redact(folder.name))}"
        self._places[server["id"]] = place
        self._add(folder / names.LOG, f"{place}/{names.LOG}")
        log = self._texts.get(f"{place}/{names.LOG}", "")
        infodump = [line for line in log.split("\n") if "nrt_infodump" in line]
        if infodump:
            self._texts[f"{place}/{INFODUMP}"] = "\n".join([*infodump, ""])
        for path in _beside_the_log(folder):
            self._add(path, f"{place}/{path.relative_to(folder)}")

    def add_packages(self, side: str, report: Report) -> None:
        lines = []
        for image in report["images"]:
            packages = image["packages"] | (image["other_packages"] or {})
            lines.append(f"# {image['name']} {image['id']}")
            lines += [f"{name} {version}" for name, version in sorted(packages.items())]
        if lines:
            self._texts[f"{side}/packages.txt"] = "\n".join([*lines, ""])

    def text_of(self, server: ServerRecord, name: str) -> tuple[str, str] | None:
        """Gives one of a launch's files, if it is packed: its name in the bundle, and its text."""
        packed = f"{self._places.get(server['id'])}/{name}"
        return (packed, self._texts[packed]) if packed in self._texts else None

    def masked_files(self) -> dict[str, bytes]:
        """Call when all are added, since one file may show what is a secret in another."""
        files = {
            name: self.redact(text).encode(errors="replace") for name, text in self._texts.items()
        }
        for name, graph in self._graphs.items():
            text = graph.decode(errors="replace")
            if self.redact(text) == text:
                files[name] = graph
            else:
                self.left_out.append(f"{name}: it holds a secret, and masking would spoil it")
        return files

    def _add(self, path: Path, name: str) -> None:
        try:
            with _open_plain_file(path) as file:
                problem = self._read(file, name)
        except OSError as error:
            problem = "it is a link" if path.is_symlink() else error.strerror
        if problem:
            self.left_out.append(f"{name}: {problem}")

    def _read(self, file: BinaryIO, name: str) -> str | None:
        size = os.fstat(file.fileno()).st_size
        is_graph = names.is_graph(os.path.basename(name))
        wanted = size if is_graph else min(size, LONGEST_TEXT_MB << 20)
        if wanted > self._room:
            return f"its {size >> 20} MB would take the bundle past {LIMIT_MB} MB"
        self._room -= wanted
        if is_graph:
            self._graphs[name] = file.read(size)
            return None
        data = file.read(size) if wanted == size else _start_and_end(file, size, wanted // 2)
        text = data.decode(errors="replace")
        for setting in set(_SETTING.findall(text)):
            self.redact.add_flags([setting])
        self._texts[name] = text
        if wanted < size:
            return f"all but the first and the last {LONGEST_TEXT_MB // 2} MB"
        return None


def _why_absent(server: ServerRecord) -> str:
    if server["log"]:
        return "its folder is gone, or is not this run's"
    return "the run kept none"


def _beside_the_log(folder: Path) -> Iterator[Path]:
    for name in (names.SERVE, names.REQUESTS, names.NEURON_LS):
        if os.path.lexists(folder / name):
            yield folder / name
    for entry in _entries_of(folder / names.COMPILER):
        if entry.name == names.COMPILER_NOTES:
            yield entry
        for path in _entries_of(entry):
            if names.is_the_compilers(path.name):
                yield path


def _entries_of(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        if not folder.is_symlink():
            return sorted(folder.iterdir())
    return []


def _open_plain_file(path: Path) -> BinaryIO:
    """Follows no link, and does not wait for a pipe."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(0, "it is not a plain file")
    return open(descriptor, "rb")


def _start_and_end(file: BinaryIO, size: int, each: int) -> bytes:
    """Keeps whole lines, since half a secret can't be masked."""
    start = file.read(each).rpartition(b"\n")[0]
    file.seek(size - each)
    end = file.read(each).partition(b"\n")[2]
    return b"\n".join([start, b"[the middle of this file is left out]", end])
