"""Copies out what a failed compile left: the compiler's log, its command and its graph.

Each graph is compiled in a folder of its own, which gains a `.neff` file on success.
NxD Inference has those folders under `BASE_COMPILE_WORK_DIR`, and vLLM's native build in its cache.
libneuronxla's own are under `/tmp`, and its error names the one that failed.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from pytest_neuron.core import evidence_files
from pytest_neuron.core.launch import Launch
from pytest_neuron.core.log import Log
from pytest_neuron.core.runtime import StoredFile, Workload

LIMIT_MB = 64
_LONGEST_TEXT_MB = 8
_MOST_COMPILES = 4
# For the search, and again for the copies.
_SECONDS = 30.0
# A file system may round a file's time down.
_CLOCK_SLACK = 2.0
_FAILED = re.compile(
    r"(?:Failed compilation with|Diagnostic logs stored in|cached failed neff|\[F13\d\]|\[NCC_"
    r"|neuronx?-cc (?:compilation )?(?:failed|terminated)|Command '\['neuronx-cc').*"
)
_PATH = re.compile(r"(?<![\w.])/[^\s'\",]{1,1000}(?:\.neff|\.pb|\.hlo|neuron-cc\.txt)")

_Compile = list[StoredFile]


def has_failed_compile(log: Log) -> bool:
    return any(log.find_all(_FAILED))


def save(workload: Workload, launch: Launch, log: Log, since: float) -> Path | None:
    """Gives the folder beside the log that they are in, if there are any. `since` is the start."""
    compiles = _Search(workload, launch, since - _CLOCK_SLACK).failed_compiles(log)
    if not compiles:
        return None
    copier = _Copier(workload, log)
    for number, (folder, files) in enumerate(itertools.islice(compiles.items(), _MOST_COMPILES), 1):
        copier.copy(str(number), folder, files)
    if len(compiles) > _MOST_COMPILES:
        copier.notes.append(f"left out: {len(compiles) - _MOST_COMPILES} more unfinished compiles")
    copier.write(evidence_files.COMPILER_NOTES, log.redact("\n".join([*copier.notes, ""])).encode())
    return copier.folder


class _Search:
    """Finds the folders of the compiles that gave no result, the likeliest culprit first."""

    def __init__(self, workload: Workload, launch: Launch, since: float) -> None:
        self._workload = workload
        self._launch = launch
        self._since = since
        self._deadline = time.monotonic() + _SECONDS

    def failed_compiles(self, log: Log) -> dict[PurePosixPath, _Compile]:
        found = {}
        for folder in itertools.islice(dict.fromkeys(_named_folders(log)), _MOST_COMPILES):
            # Only the folder itself: what lies below /tmp, say, may be anyone's.
            files = _by_compile(self._list(str(folder), depth=2)).get(folder, [])
            if _wanted(files):
                found[folder] = _wanted(files)
        for place in self._usual_places():
            kept = [_name(file) for files in found.values() for file in files]
            if any(map(evidence_files.is_graph, kept)) and any(map(_is_log, kept)):
                break
            for folder, files in self._unfinished_in(place):
                found.setdefault(folder, files)
        return found

    def _usual_places(self) -> Iterator[str]:
        """Those that no other model's server writes to."""
        launch = self._launch
        yield launch.compile_folder()
        yield f"{launch.current_folder().rstrip('/')}/{evidence_files.COMPILER_LOGS[0]}"
        if launch.compile_cache:
            yield launch.compile_cache

    def _unfinished_in(self, place: str) -> list[tuple[PurePosixPath, _Compile]]:
        unfinished = []
        for folder, files in _by_compile(self._list(place, depth=6)).items():
            has_result = any(file.path.endswith(".neff") and file.size for file in files)
            is_new = any(file.modified >= self._since for file in files)
            if is_new and _wanted(files) and not has_result:
                unfinished.append((folder, _wanted(files)))
        # A graph with no log was still waiting for its turn.
        return sorted(unfinished, key=lambda one: not any(_is_log(_name(f)) for f in one[1]))

    def _list(self, path: str, depth: int) -> list[StoredFile]:
        return self._workload.list_files(path, depth, self._deadline - time.monotonic())


def _named_folders(log: Log) -> Iterator[PurePosixPath]:
    for line in itertools.islice(log.find_all(_FAILED), 1000):
        for path in _PATH.findall(line[0]):
            # To list a container's root is to download all of it.
            if _folder_of(path).name:
                yield _folder_of(path)


def _folder_of(path: str) -> PurePosixPath:
    """torch-neuronx has the graph one folder below the rest."""
    folder = PurePosixPath(path).parent
    if path.endswith("/model/graph.hlo"):
        return folder.parent
    return folder


def _by_compile(files: list[StoredFile]) -> dict[PurePosixPath, _Compile]:
    compiles = defaultdict(list)
    for file in sorted(files):
        compiles[_folder_of(file.path)].append(file)
    return compiles


def _name(file: StoredFile) -> str:
    return PurePosixPath(file.path).name


def _is_log(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in evidence_files.COMPILER_LOGS)


def _wanted(files: _Compile) -> _Compile:
    """Gives the texts first, so that a large graph can't crowd them out."""
    wanted = [file for file in files if evidence_files.is_the_compilers(_name(file))]
    return sorted(wanted, key=lambda file: evidence_files.is_graph(_name(file)))


class _Copier:
    """Writes files beside a log, within the limit, and notes what it leaves out."""

    def __init__(self, workload: Workload, log: Log) -> None:
        self.folder = log.path.with_name(evidence_files.COMPILER)
        self.notes: list[str] = []
        self._workload = workload
        self._redact = log.redact
        self._deadline = time.monotonic() + _SECONDS
        self._room = LIMIT_MB << 20

    def copy(self, name: str, source: PurePosixPath, files: _Compile) -> None:
        self.notes.append(f"{name} is from {source}")
        for file in files:
            copy = f"{name}/{_name(file)}"
            problem = self._copy_file(file, copy)
            if problem:
                self.notes.append(f"{copy} {problem}")

    def _copy_file(self, file: StoredFile, copy: str) -> str | None:
        is_graph = evidence_files.is_graph(_name(file))
        size = file.size if is_graph else min(file.size, _LONGEST_TEXT_MB << 20)
        if size > self._room:
            return f"is left out: its {size >> 20} MB would pass the limit of {LIMIT_MB} MB"
        if time.monotonic() > self._deadline:
            return f"is left out: the copies took over {_SECONDS:g} s"
        data = self._workload.read_part(file.path, file.size - size, size)
        if data is None:
            return "is left out: it could not be read"
        if size < file.size:
            data = data.partition(b"\n")[2]  # the cut may have gone through a secret
        text = data.decode(errors="replace")
        masked = self._redact(text)
        if is_graph and masked != text:
            return "is left out: it holds a secret, and masking that would spoil it"
        self._room -= size
        self.write(copy, data if is_graph else masked.encode())
        if size < file.size:
            return f"has only the last {_LONGEST_TEXT_MB} MB"
        return None

    def write(self, name: str, data: bytes) -> None:
        with contextlib.suppress(OSError):
            evidence_files.write(self.folder / name, data)
