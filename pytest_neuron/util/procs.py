"""Finds and ends the processes that the plugin started, by the tag in their environment."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_neuron.util.stamps import Starter, bears_stamp
from pytest_neuron.util.tags import TAG_VARIABLE, is_under
from pytest_neuron.util.waiting import backoff


@dataclass(frozen=True)
class _Stat:
    """The fields of /proc/PID/stat that place a process in a family."""

    parent: int
    session: int
    started: int


class Family:
    """Tagged or stamped processes, their sessions and their descendants.

    A process group is not enough: TGI's shards leave theirs. A member stays one when it loses its
    parent, and is told from a later process with its pid by its start time.
    """

    def __init__(self, prefix: str, leader: int | None = None) -> None:
        self._prefix = prefix
        self._members: dict[int, int] = {}
        self._strangers: set[tuple[int, int]] = set()
        self._session = leader
        if leader and (stat := _stat(leader)):
            self._members[leader] = stat.started

    def alive(self) -> set[int]:
        stats = {pid: stat for pid in all_pids() if pid != os.getpid() and (stat := _stat(pid))}
        found = {pid for pid, stat in stats.items() if self._is_member(pid, stat)}
        # A session outlives its leader, and its id can't be reused until it is empty.
        in_session = {pid for pid, stat in stats.items() if stat.session == self._session}
        if in_session and (self._session in found or self._session not in stats):
            found |= in_session
        else:
            self._session = None
        while more := {
            pid
            for pid, stat in stats.items()
            if pid not in found and (stat.parent in found or stat.session in found)
        }:
            found |= more
        self._members = {pid: stats[pid].started for pid in found}
        return found

    def _is_member(self, pid: int, stat: _Stat) -> bool:
        if self._members.get(pid) == stat.started:
            return True
        if (pid, stat.started) in self._strangers:
            return False
        if bears_stamp(pid, Starter.PLUGIN, self._prefix):
            return True
        environment = _read(pid, "environ")
        if is_under(_value(environment, TAG_VARIABLE), self._prefix):
            return True
        if environment:  # it is empty for a moment during exec
            self._strangers.add((pid, stat.started))
        return False

    def wait(self, timeout: float) -> set[int]:
        """Those who are still there after `timeout`."""
        for _ in backoff(timeout, first=0.005, longest=0.1):
            if not (left := self.alive()):
                break
        return left

    def end(self, grace: float, patience: float) -> set[int]:
        """SIGTERM, then SIGKILL. Returns those who outlast even that."""
        if not (left := self.alive()):
            return left
        if grace > 0:
            send(left, signal.SIGTERM)
            self.wait(grace)
        for _ in backoff(patience, first=0.005, longest=0.2):
            if not (left := self.alive()):
                break
            send(left, signal.SIGKILL)
        return left


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def all_pids() -> Iterator[int]:
    return (int(name) for name in os.listdir("/proc") if name.isdigit())


def command_line(pid: int) -> str:
    return _read(pid, "cmdline").replace(b"\0", b" ").decode(errors="replace").strip()


def cgroups_of(pid: int) -> str:
    return _read(pid, "cgroup").decode(errors="replace")


def parent_of(pid: int) -> int | None:
    """None once the process has ended."""
    stat = _stat(pid)
    return stat.parent if stat else None


def start_of(pid: int) -> int | None:
    """Tells a process from a later one with its pid. None once it has ended."""
    stat = _stat(pid)
    return stat.started if stat else None


def variable_of(pid: int, name: str) -> str:
    return _value(_read(pid, "environ"), name)


def is_in_the_host_pid_namespace() -> bool:
    """The kernel gives its first namespace a fixed number."""
    return pid_namespace() == "pid:[4026531836]"


def has_open(paths: Iterable[Path]) -> bool:
    """Whether this process has one of these files open."""
    wanted = {os.path.realpath(path) for path in paths}
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}") in wanted:
                return True
    return False


def hidden_processes_of(uid: int) -> bool:
    """Whether that user has processes whose environment this one may not read."""
    for pid in all_pids():
        with contextlib.suppress(OSError):
            mine = os.access(f"/proc/{pid}/environ", os.R_OK)
            if not mine and os.stat(f"/proc/{pid}").st_uid == uid and _stat(pid):
                return True
    return False


def _value(environment: bytes, name: str) -> str:
    _, _, rest = (b"\0" + environment).partition(f"\0{name}=".encode())
    return rest.partition(b"\0")[0].decode(errors="replace")


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _stat(pid: int) -> _Stat | None:
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    # A zombie holds nothing, unless its other threads are still on their way out.
    if len(fields) < 20 or (fields[0] in (b"Z", b"X") and int(fields[17]) <= 1):
        return None
    return _Stat(parent=int(fields[1]), session=int(fields[3]), started=int(fields[19]))


def pid_namespace() -> str:
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""
