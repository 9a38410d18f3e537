"""Adds to a failed test's report what its servers logged during that test."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING

import pytest

from pytest_neuron.backend.backend import Backend
from pytest_neuron.util.files import printable, shorten

if TYPE_CHECKING:
    from pytest_neuron.core.log import Log
    from pytest_neuron.serving.supervisor import Supervisor

_MOST_LINES = 50
_LONGEST_LINE = 500
_MOST_READ = 1 << 20
# A line about a request may arrive after the answer to it.
_LAG = 0.1
_LONGEST_WAIT = 1.0


class LogSections:
    """Notes how long each log is when a test begins, and shows the rest if it fails."""

    def __init__(
        self, backend: Backend, servers_of: Callable[[pytest.Item], list[Supervisor]]
    ) -> None:
        self._backend = backend
        self._servers_of = servers_of
        self._size_before: dict[Log, int] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        logs = [one.log for stack in self._backend.stacks for one in stack.supervisors]
        self._size_before = {log: log.size for log in logs}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not report.failed:
            return report
        for server in self._servers_of(item):
            _add_differences(report, server)
        servers = [one for one in self._servers_of(item) if _is_worth_showing(one)]
        _let_logs_catch_up([one.log for one in servers if one.status.is_running])
        for server in servers:
            log = server.log
            start = max(self._size_before.get(log, 0), log.inherited_size)
            text = _excerpt(log, start)
            if text:
                server.diagnostics.keep_log()
                exception = _exception_in(log, start)
                vars(report)["neuron_logged"] = vars(report).get("neuron_logged") or exception
                report.sections.append((f"Captured log of {server.diagnostics.label}", text))
        return report


def _add_differences(report: pytest.TestReport, server: Supervisor) -> None:
    """Show how a hosted model differs from its spec, unless the failure itself has."""
    differs = server.launch.facts.get("differs")
    if differs and "differs:" not in report.longreprtext:
        title = f"How the hosted model differs from {server.diagnostics.label}"
        report.sections.append((title, printable(differs)))


def _is_worth_showing(server: Supervisor) -> bool:
    """The error of a failed start has the end of the log already."""
    failed_to_start = server.status.failure and not server.status.has_loaded
    return not (failed_to_start or server.log.unavailable)


def _let_logs_catch_up(logs: list[Log]) -> None:
    if not logs:
        return
    deadline = time.monotonic() + _LONGEST_WAIT
    time.sleep(_LAG)
    for log in logs:
        log.wait_quiet(_LAG, deadline - time.monotonic())


def _exception_in(log: Log, start: int) -> str | None:
    """The first real exception after a byte offset, such as the one behind a status of 500."""
    from pytest_neuron.diagnosis.scanner import Scanner

    scanner = Scanner()
    scanner.feed(log.read(start, _MOST_READ))
    exception = scanner.first_exception()
    return exception and log.redact.even_in_pieces(exception)


def _excerpt(log: Log, start: int) -> str:
    """The last lines after a byte offset."""
    read_from = max(start, log.size - _MOST_READ)
    lines = [line for line in "".join(log.blocks(read_from)).split("\n") if line.strip()]
    shown = [shorten(line, _LONGEST_LINE) for line in lines[-_MOST_LINES:]]
    # A line that is still being written may end in half a secret.
    text = log.redact.even_in_pieces("\n".join(shown))
    if read_from > start or len(lines) > _MOST_LINES:
        text = f"[earlier lines are in {log.path}]\n{text}"
    return printable(text)
