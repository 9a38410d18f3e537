"""A started host process, with all that it goes on to start."""

from __future__ import annotations

import contextlib
import os
import signal
import stat
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from pytest_neuron.core.log import Log
from pytest_neuron.core.runtime import Endpoint, Exit, StoredFile, Workload
from pytest_neuron.runtimes.process.launch import ProcessLaunch
from pytest_neuron.util.procs import Family, command_line, parent_of, send
from pytest_neuron.util.ranges import format_ids
from pytest_neuron.util.waiting import wait_readable

_LARGEST_FILE = 1 << 24
_LISTENING = "0A"
# As /proc/net spells them: any address, and 127.0.0.1 in IPv4 and in IPv6.
_REACHED_BY_LOOPBACK = ("00000000", "0100007F", "0" * 32, "0" * 16 + "FFFF00000100007F")


class HostProcess(Workload):
    """Follows one child's output and exit, each on a thread."""

    def __init__(
        self,
        child: subprocess.Popen[bytes],
        launch: ProcessLaunch,
        log: Log,
        on_end: Callable[[Exit], None],
    ) -> None:
        super().__init__(on_end)
        self._child = child
        self._launch = launch
        self._log = log
        self._family = Family(launch.tag, child.pid)
        self._abandoned = False
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        threading.Thread(target=self._await_exit, daemon=True).start()

    def _read(self) -> None:
        assert self._child.stdout
        with self._child.stdout as output, contextlib.closing(self._log):
            while not self._abandoned:
                if not wait_readable(output.fileno(), 0.5):
                    continue
                chunk = output.read(1 << 16)
                if not chunk:
                    return
                self._log.write(chunk)
            if wait_readable(output.fileno(), 0) and output.read(1):
                self._log.note_loss("output was still arriving after the server's end")

    def _await_exit(self) -> None:
        code = self._child.wait()
        if code < 0:
            code = 128 - code  # as a shell reports a signal
        self._reader.join(0.2)  # its children may keep the pipe open
        self._end(Exit(code))

    def _has_exited(self) -> bool:
        return parent_of(self._child.pid) is None

    def endpoint(self, port: int) -> Endpoint:
        return Endpoint("127.0.0.1", port)

    def listens_alone(self, port: int) -> bool | None:
        return listen_alone(self._family.alive(), port)

    def processes(self) -> dict[int, str]:
        return {pid: command_line(pid) for pid in self._family.alive()}

    def read_file(self, path: str) -> bytes | None:
        with contextlib.suppress(OSError), Path(self._launch.cwd, path).open("rb") as file:
            return file.read(_LARGEST_FILE)
        return None

    def list_files(self, path: str, depth: int, seconds: float) -> list[StoredFile]:
        return list(_files_under(path, depth, time.monotonic() + seconds))

    def read_part(self, path: str, start: int, size: int) -> bytes | None:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            file.seek(start)
            return file.read(size)
        return None

    def stop(self, grace: float, patience: float) -> str | None:
        deadline = time.monotonic() + grace
        # Listed first, so that a child is still known once it has lost its parent.
        running = self.processes()
        if grace > 0 and not self.has_ended:
            send(self._main_processes(running), signal.SIGTERM)
            self._ended.wait(grace)
        grace_for_the_rest = min(deadline - time.monotonic(), 5)
        left = self._family.end(grace_for_the_rest, max(patience, 1))
        self._ended.wait(1)
        self._reader.join(0.5 if left else 5)
        self._abandoned = True
        if left:
            return f"pid {format_ids(left)} outlasted SIGKILL"
        return None

    def _main_processes(self, running: dict[int, str]) -> list[int]:
        main = self._launch.main_process
        named = [pid for pid, line in running.items() if main and main in line]
        return named or [pid for pid in running if pid == self._child.pid]


def _files_under(path: str, depth: int, deadline: float) -> Iterator[StoredFile]:
    with contextlib.suppress(OSError):
        status = os.lstat(path)
        if stat.S_ISREG(status.st_mode):
            yield StoredFile(path, status.st_size, status.st_mtime)
        elif stat.S_ISDIR(status.st_mode) and depth and time.monotonic() < deadline:
            for name in os.listdir(path):
                yield from _files_under(os.path.join(path, name), depth - 1, deadline)


def listen_alone(pids: Iterable[int], port: int) -> bool | None:
    """Whether these processes hold every socket that listens on the port; None if unknown.

    Several can listen at once, as vLLM's do, and the kernel then picks one for each connection.
    """
    others = _listeners(port)
    if not others:
        return None
    is_hidden = False
    for pid in pids:
        try:
            others -= _open_files(pid)
        except PermissionError:
            is_hidden = True
        except OSError:
            continue  # it has just exited
    if not others:
        return True
    # A server that is closing its socket is no stranger.
    if is_hidden or not others & _listeners(port):
        return None
    return False


def _listeners(port: int) -> set[str]:
    """The sockets that a connection to 127.0.0.1 could reach, as /proc/PID/fd names them."""
    found = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(table) as rows:
            next(rows, None)
            for row in rows:
                _, local, _, state, *_, inode = row.split()[:10]
                address, _, local_port = local.partition(":")
                is_reached = int(local_port, 16) == port and address in _REACHED_BY_LOOPBACK
                if state == _LISTENING and is_reached:
                    found.add(f"socket:[{inode}]")
                elif state != _LISTENING and found:
                    break  # listeners come first, and a busy host has many connections
    return found


def _open_files(pid: int) -> set[str]:
    files = set()
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            files.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return files
