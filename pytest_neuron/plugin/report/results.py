"""Gathers what happened in every process of the run, and gives the verdict on it."""

from __future__ import annotations

import threading
import time
from importlib import metadata
from pathlib import Path
from time import monotonic
from typing import Any

import pytest

from pytest_neuron.core import events
from pytest_neuron.core.records import Report
from pytest_neuron.errors import InputError
from pytest_neuron.gate import report as report_file
from pytest_neuron.plugin.gated import GatedRun
from pytest_neuron.plugin.report import summary
from pytest_neuron.plugin.report.completeness import Collected, only_looks
from pytest_neuron.plugin.report.records import Records, outcome_of
from pytest_neuron.plugin.report.repeat import RepeatCommands
from pytest_neuron.plugin.report.size import SizeLimit
from pytest_neuron.serving.history import Wrong
from pytest_neuron.settings import Settings
from pytest_neuron.util.ranges import count

_CLEAN_EXITS = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
_ORDERLY_EXITS = (*_CLEAN_EXITS, pytest.ExitCode.TESTS_FAILED)
# Until so much has been written, the report is saved after each test.
_FREE_BYTES = 5_000_000
# From then on, the run takes at least this many times as long as its saves.
_RUN_PER_SAVE = 50


class Results:
    """The controller's view of the run. Only it can set the exit status, out of `xfail`'s reach."""

    def __init__(self, config: pytest.Config, settings: Settings, gated: GatedRun | None) -> None:
        self._config = config
        self._gated = gated
        self._settings = settings
        self._started = time.time()
        # Events arrive on execnet's threads.
        self._lock = threading.RLock()
        self._records = Records()
        self.host_of = self._records.host_of
        self._warnings: dict[str, None] = {}
        self._remarks: list[str] = []
        self._leaks: list[str] = []
        self._problems: list[str] = []
        self._faults: list[events.FaultFound] = []
        # The tests during which each one was used.
        self._swaps_used: dict[str, set[str | None]] = {}
        self._attachments_used: set[str] = set()
        self._hardware_skips: dict[str, str] = {}
        self._reasons_of_other_chips: set[str] = set()
        self._a_neuron_test_ran = False
        self._next_save = 0.0
        self._bytes_written = 0
        self._size_limit = SizeLimit()
        self._session: pytest.Session | None = None
        self._final: Report | None = None
        self._is_dry = settings.plan or only_looks(config)
        self._collected = Collected()
        config.pluginmanager.register(self._collected)
        # An earlier night's report must not stand in for a run that dies.
        if settings.report and not self._is_dry:
            problem = self._save(settings.report, self._report(None))
            if problem:
                raise pytest.UsageError(problem)

    def receive(self, worker: str, event: events.Event, test: str | None) -> None:
        with self._lock:
            if isinstance(event, events.Recorded) and test and self._settings.report:
                refusal = self._size_limit.refusal_of(event, test)
                if refusal:
                    self._stop_for(refusal, is_here=not worker)
                    return
            self._records.add_event(worker, event, test)
            if isinstance(event, events.Warned):
                self._warnings[event.text] = None
            elif isinstance(event, events.Remarked):
                self._remarks.append(event.text)
            elif isinstance(event, events.FaultFound):
                self._add_fault(event)
            elif isinstance(event, events.SwapUsed):
                self._swaps_used.setdefault(event.name, set()).add(test)
            elif isinstance(event, events.AttachmentUsed):
                self._attachments_used.add(event.name)
            elif isinstance(event, events.OtherChipNeeded):
                self._reasons_of_other_chips.add(event.reason)

    def _stop_for(self, problem: str, is_here: bool) -> None:
        """Ends a run whose report would be of no use. A test in this process fails on the spot."""
        # Under xdist, the controller's loop has a flag of its own.
        loop: Any = self._config.pluginmanager.get_plugin("dsession") or self._session
        if loop and not loop.shouldstop:
            loop.shouldstop = "the report is full"
            self._problems.append(problem)
        if is_here:
            raise InputError(problem)

    def pytest_collection(self, session: pytest.Session) -> None:
        self._session = session

    def _add_fault(self, fault: events.FaultFound) -> None:
        if fault.wrong == Wrong.LEAK.value:
            self._leaks.append(fault.text)
        elif fault.fails and fault.test is None:
            self._problems.append(fault.text)
        else:
            self._faults.append(fault)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        facts = getattr(report, "neuron", None)
        path = self._settings.report
        if not (facts or path or report.nodeid in self._records.tests):
            return
        with self._lock:
            self._records.add_report(report)
            if facts and facts["hardware_skip"]:
                self._hardware_skips[report.nodeid] = facts["hardware_skip"]
            if facts and report.when == "call" and outcome_of(report) != "skipped":
                self._a_neuron_test_ran = True
            if path and report.when != "call" and monotonic() >= self._next_save:
                self._save(path, self._report(None))

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._is_dry:
            return
        with self._lock:
            self._problems += self._hidden_faults()
            self._judge()
            is_complete = self._is_complete(session)
            if (self._problems or self._leaks) and session.exitstatus in _CLEAN_EXITS:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
            self._final = self._report(int(session.exitstatus), is_complete)
            if self._settings.report:
                self._add_repeats(self._final)
            problem = self._settings.report and self._save(self._settings.report, self._final)
            if problem:
                self._problems.append(problem)
                session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def _add_repeats(self, report: Report) -> None:
        """At the end, when all of the run's secrets are known."""
        swaps = self._settings.image
        used = {name: image for name, image in swaps.items() if name in self._swaps_used}
        # An image that could not be pulled was never used.
        unused = {name: image for name, image in swaps.items() if image not in used.values()}
        commands = RepeatCommands(self._config, used | unused)
        report["repeat"] = commands.of_the_run()
        # Only the test that starts a shared server is seen to use its swap.
        starters: dict[str, str] = {}
        for test in report["tests"]:
            users = {test["id"], *(starters.setdefault(key, test["id"]) for key in test["servers"])}
            names = [name for name, tests in self._swaps_used.items() if tests & users]
            test["repeat"] = commands.of_test(test["id"], self._records.images_of(test), names)

    def _is_complete(self, session: pytest.Session) -> bool:
        if session.shouldstop or session.shouldfail or session.exitstatus not in _ORDERLY_EXITS:
            return False
        tests = self._records.tests.values()
        finished = [test["id"] for test in tests if test["outcome"] != "unfinished"]
        return self._collected.is_covered_by(finished)

    def _hidden_faults(self) -> list[str]:
        """Those whose test did not end as failed, since another plugin had the last word."""
        tests = self._records.tests
        failed = {key for key, test in tests.items() if test["outcome"] in report_file.FAILED}
        faults = [fault for fault in self._faults if fault.fails and fault.test not in failed]
        return [f"in {fault.test}, {fault.text}" for fault in faults]

    def _judge(self) -> None:
        """What is a warning in any run fails one with --neuron-require."""
        doubts = self._doubts()
        if not self._settings.require:
            self._warnings |= dict.fromkeys(doubts)
            return
        doubts += self._collected.sdk_skips()
        doubts += self._wanted_hardware()
        if not (self._a_neuron_test_ran or self._config.getoption("setuponly", False)):
            has_errors = any(test["outcome"] == "error" for test in self._records.tests.values())
            doubts.append("no Neuron test ran" + (" past its set-up" if has_errors else ""))
        self._problems += [report_file.UNMET + doubt for doubt in doubts]

    def _wanted_hardware(self) -> list[str]:
        """A gate lists the tests for other chips as not judged, so they don't fail its runs."""
        skips = self._hardware_skips
        others = self._reasons_of_other_chips
        for_this_chip = {nodeid: why for nodeid, why in skips.items() if why not in others}
        if not for_this_chip and (self._gated or not skips):
            return []
        skips = for_this_chip or skips
        nodeid, why = min(skips.items())
        text = f"{count(len(skips), 'test')} skipped for want of hardware, such as {nodeid} ({why})"
        if not for_this_chip:
            text += report_file.FOR_OTHER_CHIPS
        return [text]

    def _unused_swaps(self) -> dict[str, str]:
        swaps = self._settings.image
        if self._gated is None:
            return {name: image for name, image in swaps.items() if name not in self._swaps_used}
        if self._gated.only:
            return {}
        # Only the gate's own count, and a spec may have come by one under any name.
        used = {swaps[name] for name in self._swaps_used}
        return {name: image for name, image in self._gated.images.items() if image not in used}

    def _doubts(self) -> list[str]:
        doubts = []
        for name, image in self._unused_swaps().items():
            doubts.append(f"--neuron-image={name}={image} was not used by any server")
        for name in self._settings.attach.keys() - self._attachments_used:
            doubts.append(f"--neuron-attach={name}=... fits the kind or the model of no server")
        alike: dict[str, dict[str, None]] = {}
        for fault in self._faults:
            if not fault.fails:
                alike.setdefault(fault.wrong, {})[fault.text] = None
        for first, *others in alike.values():
            doubts.append(f"{first}\n  (and {len(others)} more like it)" if others else first)
        return doubts

    def _report(self, exit_status: int | None, complete: bool = False) -> Report:
        records = self._records
        hosts = list(records.hosts.values())
        return Report(
            tool=report_file.TOOL,
            format=report_file.FORMAT,
            version=metadata.version("pytest-neuron") if self._settings.report else "",
            started=self._started,
            finished=time.time(),
            complete=complete,
            exit_status=exit_status,
            simulated=any(host["simulated"] for host in hosts),
            hosts=hosts,
            images=list(records.images.values()),
            tests=list(records.tests.values()),
            fixtures=list(records.fixtures.values()),
            servers=list(records.servers.values()),
            skipped_files=self._collected.skipped_files,
            timeline=records.timeline,
            leaks=self._leaks,
            problems=self._problems,
            warnings=list(self._warnings),
            repeat=None,
            gated_as=None,
        )

    def _save(self, path: Path, report: Report) -> str | None:
        """As the run goes, for one that is killed. Says what went wrong."""
        began = monotonic()
        try:
            self._bytes_written += report_file.save(path, report)
        except OSError as error:
            return f"--neuron-report: can't write {path}: {error.strerror}"
        if self._bytes_written > _FREE_BYTES:
            self._next_save = began + _RUN_PER_SAVE * (monotonic() - began)
        return None

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._final:
            summary.write(terminalreporter, self._final, self._remarks, self._settings.report)
