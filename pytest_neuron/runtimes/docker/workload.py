"""A started container."""

from __future__ import annotations

import contextlib
import io
import os
import tarfile
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import docker

from pytest_neuron.core.launch import Launch
from pytest_neuron.core.log import Log
from pytest_neuron.core.runtime import Endpoint, Exit, Health, StoredFile, Workload
from pytest_neuron.runtimes.docker.connection import FAILURES, DockerConnection, reason
from pytest_neuron.runtimes.docker.stop_script import STOP_SCRIPT
from pytest_neuron.util import procs
from pytest_neuron.util.waiting import backoff

_LARGEST_FILE = 1 << 24
_LONGEST_READ = 30.0
_BROKE = "the connection to the engine broke"

_Members = Generator[tuple[tarfile.TarFile, tarfile.TarInfo], None, None]


def close_output(output: Any) -> None:
    with contextlib.suppress(*FAILURES, AttributeError, ValueError):
        # The stream's own close() leaves the response for the garbage collector to complain about.
        output._response.close()


class Container(Workload):
    """Follows one container's output and exit on a thread, through any outage of the engine."""

    def __init__(
        self,
        engine: DockerConnection,
        details: dict[str, Any],
        output: Any,
        launch: Launch,
        log: Log,
        on_end: Callable[[Exit], None],
    ) -> None:
        super().__init__(on_end)
        self._engine = engine
        self._details = details
        self._launch = launch
        self._log = log
        self._id: str = details["Id"]
        self._abandoned = False
        threading.Thread(target=self._follow, args=(output,), daemon=True).start()

    def _follow(self, output: Any) -> None:
        self._read(output)
        exit = self._await_exit()
        self._log.close()
        self._end(exit)

    def _read(self, output: Any) -> None:
        try:
            for chunk in output:
                self._log.write(chunk)
        except FAILURES:
            self._log.note_loss(_BROKE)
        finally:
            close_output(output)

    def _await_exit(self) -> Exit:
        """Ask the engine for the exit, since a broken connection looks like the log's end."""
        api = self._engine.quick
        while not self._abandoned:
            with contextlib.suppress(*FAILURES):
                api.wait(self._id, timeout=1)
            try:
                state = api.inspect_container(self._id)["State"]
                if not state["Running"]:
                    return Exit(state["ExitCode"], state["OOMKilled"])
                # A container may close its output as it exits, but not for this long.
                self._log.note_loss(_BROKE)
                self._read_again()
            except docker.errors.NotFound:
                break
            except FAILURES:
                time.sleep(0.5)
        return Exit(None)

    def _read_again(self) -> None:
        api = self._engine.quick
        output = api.attach(self._id, stream=True)
        try:
            # The engine never ends the output of a container that had exited before the attach.
            # `_has_exited` won't do: it takes a silent engine for a running container.
            if api.inspect_container(self._id)["State"]["Running"]:
                self._read(output)
        finally:
            close_output(output)

    def _has_exited(self) -> bool:
        try:
            return not self._engine.quick.inspect_container(self._id)["State"]["Running"]
        except FAILURES as error:
            return isinstance(error, docker.errors.NotFound)

    def endpoint(self, port: int) -> Endpoint:
        # A container that has already exited has no ports; nothing listens on port 0.
        host, reached_at = self._engine.reach(self._details, port) or ("127.0.0.1", 0)
        return Endpoint(host, reached_at)

    def listens_alone(self, port: int) -> bool:
        """The engine keeps a container's port for it, for as long as it runs."""
        return True

    def processes(self) -> dict[int, str] | None:
        if self.has_ended:
            return {}
        try:
            rows = self._engine.quick.top(self._id, ps_args="-ww -o pid,args")["Processes"]
        except FAILURES:
            return None
        return {int(row[0]): row[-1] for row in rows or ()}

    def pids(self) -> set[int]:
        """The engine's own list won't do: podman and an engine in a sidecar number them anew."""
        return {pid for pid in procs.all_pids() if self._id in procs.cgroups_of(pid)}

    def read_file(self, path: str) -> bytes | None:
        api = self._engine.quick
        try:
            chunks, status = api.get_archive(self._id, os.path.join(self._launch.folder(), path))
            if status.get("linkTarget"):
                # A snapshot in the hub's cache is all links. The engine follows them to the end.
                b"".join(chunks)
                chunks, status = api.get_archive(self._id, status["linkTarget"])
            if status["size"] > _LARGEST_FILE:
                return None
            return _only_file(b"".join(chunks))
        except (*FAILURES, tarfile.TarError):
            return None

    def list_files(self, path: str, depth: int, seconds: float) -> list[StoredFile]:
        deadline = time.monotonic() + seconds
        parent = os.path.dirname(path.rstrip("/"))
        files = []
        with self._archive_of(path, deadline) as members:
            for _, member in members:
                if member.isfile() and member.name.count("/") <= depth:
                    name = os.path.join(parent, member.name)
                    files.append(StoredFile(name, member.size, member.mtime))
        return files

    def read_part(self, path: str, start: int, size: int) -> bytes | None:
        with self._archive_of(path, time.monotonic() + _LONGEST_READ) as members:
            for archive, member in members:
                file = archive.extractfile(member) if member.isfile() else None
                if file is None:
                    break
                for skipped in range(0, start, _LARGEST_FILE):
                    file.read(min(_LARGEST_FILE, start - skipped))  # a download can't seek
                return file.read(size)
        return None

    @contextlib.contextmanager
    def _archive_of(self, path: str, deadline: float) -> Iterator[_Members]:
        """The engine lists a folder only by sending all of it. Any error ends the block."""

        def members() -> _Members:
            chunks, _ = self._engine.quick.get_archive(self._id, path)
            stream = io.BufferedReader(_Chunks(chunks, deadline))
            with stream, tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as archive:
                for member in archive:
                    yield archive, member

        with (
            contextlib.suppress(*FAILURES, tarfile.TarError),
            contextlib.closing(members()) as each,
        ):
            yield each

    def health(self) -> Health | None:
        try:
            state = self._engine.quick.inspect_container(self._id)["State"]
        except FAILURES:
            return None
        if not state["Running"]:
            return None  # the engine calls every container that has ended unhealthy
        if not state.get("Health"):
            return Health("unchecked")
        checks = state["Health"]["Log"]
        if not checks:
            return Health(state["Health"]["Status"], "no check has ended yet")
        said = checks[-1]["Output"].strip() or "no output"
        output = f"its latest check gave code {checks[-1]['ExitCode']}, with {said}"
        return Health(state["Health"]["Status"], output)

    def stop(self, grace: float, patience: float) -> str | None:
        if grace > 0 and not self.has_ended:
            with contextlib.suppress(*FAILURES):
                self._ask_to_stop()
                self._ended.wait(grace)
        problem = None
        for _ in backoff(patience, first=0.2):
            try:
                self._kill_and_remove()
                return None
            except FAILURES as error:
                problem = reason(error)
        self._abandoned = True
        return f"the engine did not remove container {self._id[:12]} ({problem})"

    def _ask_to_stop(self) -> None:
        api = self._engine.quick
        main = self._launch.main_process
        if main:
            with contextlib.suppress(docker.errors.APIError):
                command = ["sh", "-c", STOP_SCRIPT]
                script = api.exec_create(self._id, command, environment={"MAIN": main})
                api.exec_start(script["Id"], detach=True)
                return
        api.kill(self._id, self._details["Config"].get("StopSignal") or "SIGTERM")

    def _kill_and_remove(self) -> None:
        api = self._engine.quick
        if not self.has_ended:
            with contextlib.suppress(docker.errors.APIError):  # it has just exited
                api.kill(self._id)
            self._ended.wait(5)
        with contextlib.suppress(docker.errors.NotFound):
            api.remove_container(self._id, force=True, v=True)


class _Chunks(io.RawIOBase):
    """A download as a file, which ends early at a deadline."""

    def __init__(self, chunks: Any, deadline: float) -> None:
        self._chunks = chunks
        self._deadline = deadline
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest and time.monotonic() < self._deadline:
            self._rest = memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size


def _only_file(tar: bytes) -> bytes | None:
    with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
        member = archive.getmembers()[0]
        if not member.isfile():
            return None
        file = archive.extractfile(member)
        return file.read() if file else None
