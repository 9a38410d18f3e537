"""Finds what a person needs next for each finding: the error, the logs, and a command."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pytest_neuron.core import evidence_files
from pytest_neuron.core.records import Report, ServerRecord, TestRecord
from pytest_neuron.gate.fixtures import users_of
from pytest_neuron.gate.outcomes import sides_of
from pytest_neuron.gate.result import THE_RUN, Evidence, Finding, SavedLog

_TAG = re.compile(r"[0-9a-f]{8}[\w.-]*")


@dataclass(frozen=True)
class Used:
    """A launch that a finding is about."""

    server: ServerRecord
    # Whether it was in a round that the gate added.
    is_again: bool = False


class StoredRun:
    """A report, and the place where it lies now."""

    def __init__(self, side: str, report: Report, path: Path) -> None:
        self.side = side
        self.report = report
        self.path = path.absolute()
        self._sides = sides_of(report)

    def test(self, name: str) -> TestRecord | None:
        """Gives the test of this id. For a fixture's id, it gives a test that sets that up."""
        if name in self._sides:
            return self._sides[name].test
        return next(iter(users_of(name, self.report)), None)

    def used_by(self, name: str) -> list[Used]:
        """Gives the launches of a test or a fixture, those that failed first."""
        used = [Used(server) for server in self._servers_of(name)]
        for owner in [self.test(name), *self._fixture(name)]:
            if owner:
                used += [Used(server, is_again=True) for server in owner["servers_again"] or ()]
        distinct = {one.server["id"]: one for one in used}
        return sorted(distinct.values(), key=lambda one: not one.server["diagnosis"])

    def _fixture(self, name: str) -> list[TestRecord]:
        return [fixture for fixture in self.report["fixtures"] or () if fixture["id"] == name]

    def _servers_of(self, name: str) -> list[ServerRecord]:
        servers = self.report["servers"]
        if name in self._sides:
            return self._sides[name].servers + self._sides[name].jobs
        if name == THE_RUN:
            of_tests = {key for test in self.report["tests"] for key in test["servers"]}
            return [
                server
                for server in servers
                if server["release"] == "held"
                or (server["diagnosis"] and server["id"] not in of_tests)
            ]
        keys = {key for fixture in self._fixture(name) for key in fixture["servers"]}
        return [server for server in servers if server["id"] in keys]

    def folder_of(self, server: ServerRecord) -> Path | None:
        """Gives the folder of a launch's log, also if it has been moved along with the report.

        A report may name any path. So the folder must bear the launch's own random id, and
        belong to the report's owner.
        """
        if not server["log"] or not _TAG.fullmatch(server["id"]):
            return None
        written = PurePosixPath(server["log"]).parent
        if not written.name.endswith(f"-{server['id'][-20:]}"):
            return None
        places = [self.path.parent.joinpath(*written.parts[-levels:]) for levels in (2, 3, 1)]
        for folder in (*places, Path(written)):
            with contextlib.suppress(OSError, ValueError):
                status = folder.lstat()
                owners = (self.path.stat().st_uid, os.geteuid())
                if stat.S_ISDIR(status.st_mode) and status.st_uid in owners:
                    return folder.absolute()
        return None


def gather(findings: Iterable[Finding], new: StoredRun, base: StoredRun | None) -> list[Evidence]:
    """Gives an entry for each test that has a finding, if anything is known of it."""
    entries = []
    for name in dict.fromkeys(finding.test for finding in findings):
        test = new.test(name)
        logs = [log for run in (new, base) if run for log in _logs_of(name, run)]
        repeat = test["repeat"] if test else new.report["repeat"]
        error = error_of(name, new)
        if error or logs or repeat:
            entries.append(Evidence(name, error, tuple(logs), repeat))
    return entries


def error_of(name: str, run: StoredRun) -> str | None:
    """Gives the lines that show why a test's server failed, or else what it logged."""
    for used in run.used_by(name):
        diagnosis = used.server["diagnosis"]
        if diagnosis and diagnosis["evidence"]:
            return diagnosis["evidence"]
    test = run.test(name)
    return test["logged_exception"] if test else None


def _logs_of(name: str, run: StoredRun) -> Iterator[SavedLog]:
    for used in run.used_by(name):
        folder = run.folder_of(used.server)
        if folder is None:
            continue
        side = f"{run.side}, again" if used.is_again else run.side
        yield SavedLog(side, str(folder / evidence_files.LOG))
        if os.path.isdir(folder / evidence_files.COMPILER):
            yield SavedLog("compiler", str(folder / evidence_files.COMPILER))
