"""Keeps a report from standing for more than its run did."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Sequence
from importlib import metadata

import pytest

from pytest_neuron.core.records import Report
from pytest_neuron.errors import InputError
from pytest_neuron.gate import report as report_file
from pytest_neuron.plugin import options
from pytest_neuron.plugin.sdk_skips import package_wanted_by
from pytest_neuron.settings import read_settings
from pytest_neuron.util.files import shorten

# pytest's options under which neither a test nor a fixture runs.
_ONLY_LOOKING = (
    "help",
    "version",
    "markers",
    "cacheshow",
    "collectonly",
    "setupplan",
    "showfixtures",
    "show_fixtures_per_test",
)


def only_looks(config: pytest.Config) -> bool:
    """Tells whether pytest was asked for a listing, and not for a run."""
    # Before the conftests are read, only the first reading of the command line is there.
    readings = (config.known_args_namespace, config.option)
    return any(getattr(reading, name, None) for reading in readings for name in _ONLY_LOOKING)


def replace_old_report(config: pytest.Config) -> None:
    """Writes an incomplete report, so that last night's can't stand in for a run that dies."""
    if only_looks(config) or _is_a_worker(config):
        return
    # Only these two, since a mistake in another setting also ends the run.
    given = options.gather(config)
    try:
        settings = read_settings({name: given[name] for name in given.keys() & {"report", "plan"}})
        if settings.report and not settings.plan:
            report_file.save(settings.report, _empty_report())
    except (InputError, OSError):
        # The run meets the same trouble when it is configured, and reports it then.
        return


def _is_a_worker(config: pytest.Config) -> bool:
    # A run that a worker's test starts inherits the variable, but seldom has workers of its own.
    flags = vars(config.known_args_namespace)
    distributes = bool(flags.get("numprocesses") or flags.get("tx"))
    return distributes and "PYTEST_XDIST_WORKER" in os.environ


def _empty_report() -> Report:
    return Report(
        tool=report_file.TOOL,
        format=report_file.FORMAT,
        version=metadata.version("pytest-neuron"),
        started=time.time(),
        finished=time.time(),
        complete=False,
        exit_status=None,
        simulated=False,
        hosts=[],
        images=[],
        tests=[],
        fixtures=[],
        servers=[],
        skipped_files={},
        timeline=[],
        leaks=[],
        problems=[],
        warnings=[],
        repeat=None,
        gated_as=None,
    )


class Collected:
    """A pytest plugin that notes what the run set out to do, in this process or its workers."""

    def __init__(self) -> None:
        # Why each file or folder skipped itself, and so has no tests.
        self.skipped_files: dict[str, str] = {}
        self._tests: set[str] = set()
        self._has_errors = False
        # The SDK's package that each file or test skipped for want of.
        self._wanted: dict[str, str] = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._has_errors = True
        elif isinstance(report.longrepr, tuple):
            reason = report.longrepr[2].removeprefix("Skipped: ")
            self.skipped_files[report.nodeid] = shorten(reason, 400)
            self._note_wanted_package(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.skipped:
            self._note_wanted_package(report)

    def _note_wanted_package(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        package = package_wanted_by(report)
        if package:
            self._wanted[report.nodeid] = package

    def sdk_skips(self) -> list[str]:
        """A sentence for each file or test that skipped for want of a Neuron SDK package."""
        return [
            f"{nodeid} skipped for want of {package}; install that, or leave it out of the run"
            for nodeid, package in sorted(self._wanted.items())
        ]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._tests.update(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._tests.update(ids)

    def is_covered_by(self, finished: Collection[str]) -> bool:
        """Tells whether everything was collected, and these tests are all of it."""
        return not self._has_errors and self._tests.issubset(finished)
