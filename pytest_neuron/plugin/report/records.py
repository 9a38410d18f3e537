"""Turns events and pytest's reports into the records of the run's report."""

from __future__ import annotations

from typing import Any

import pytest

from pytest_neuron.core import events
from pytest_neuron.core.records import (
    BenchmarkRecord,
    HostRecord,
    ImageRecord,
    SegmentRecord,
    ServerRecord,
    TestRecord,
)
from pytest_neuron.gate import report as report_file
from pytest_neuron.plugin.report.failures import failure_of
from pytest_neuron.runtimes import packages
from pytest_neuron.serving.history import Wrong
from pytest_neuron.util.files import shorten


class Records:
    """The hosts, images, servers and tests of one run."""

    def __init__(self) -> None:
        # By name and key, and by the id of each worker on them.
        self.hosts: dict[tuple[str, str], HostRecord] = {}
        self.host_of: dict[str, HostRecord] = {}
        self.tests: dict[str, TestRecord] = {}
        self.fixtures: dict[str, TestRecord] = {}
        self.servers: dict[str, ServerRecord] = {}
        # By name and id, since a tag may move, and an image may have two.
        self.images: dict[tuple[str, str], ImageRecord] = {}
        self.timeline: list[SegmentRecord] = []
        self._benchmarks: dict[str, BenchmarkRecord] = {}

    def test(self, nodeid: str) -> TestRecord:
        if nodeid not in self.tests:
            self.tests[nodeid] = report_file.new_test(nodeid)
        return self.tests[nodeid]

    def _fixture(self, name: str) -> TestRecord:
        if name not in self.fixtures:
            self.fixtures[name] = report_file.new_test(name) | {"neuron": True}
        return self.fixtures[name]

    def _host_name(self, worker: str) -> str | None:
        if worker not in self.host_of:
            return None
        return self.host_of[worker]["name"]

    def add_event(self, worker: str, event: events.Event, test: str | None) -> None:
        host = self._host_name(worker)
        if isinstance(event, events.HostFound):
            self._add_host(worker, event)
        elif isinstance(event, events.ImageUsed):
            self._add_image(event.record)
        elif isinstance(event, events.ServerChanged):
            self.servers[event.record["id"]] = event.record | {"host": host}
        elif isinstance(event, events.LeaseEnded):
            for segment in event.segments:
                self.timeline.append(segment | {"host": host})
        elif isinstance(event, events.FaultFound) and event.wrong == Wrong.LEAK.value:
            if event.test:
                _add_leak(self.test(event.test), event.text)
        elif isinstance(event, events.NotJudged) and test:
            _add_not_judged(self.test(test), event.text)
        elif isinstance(event, events.Recorded) and test:
            owner = self._fixture(event.fixture) if event.fixture else self.test(test)
            _add_recording(owner, event)
            if isinstance(event, events.BenchmarkRan):
                self._benchmarks[event.key] = event.record
        elif isinstance(event, events.GoodputTaken) and event.key in self._benchmarks:
            goodput = self._benchmarks[event.key]["goodput"]
            assert goodput is not None
            goodput[event.limits] = event.record

    def _add_host(self, worker: str, event: events.HostFound) -> None:
        name = event.record["name"]
        key = (name, event.key)
        if key not in self.hosts:
            namesakes = sum(1 for other, _ in self.hosts if other == name)
            if namesakes:
                name += f"#{namesakes + 1}"
            self.hosts[key] = event.record | {"name": name}
        # A cluster may turn out to be simulated only when a pod runs.
        self.hosts[key]["simulated"] |= event.record["simulated"]
        self.host_of[worker] = self.hosts[key]

    def _add_image(self, image: ImageRecord) -> None:
        main, others = packages.split(image["packages"])
        key = (image["name"], image["id"])
        self.images[key] = image | {
            "packages": main,
            "other_packages": others,
        }

    def images_of(self, test: TestRecord) -> set[str | None]:
        keys = [key for key in test["servers"] + (test["jobs"] or []) if key in self.servers]
        return {self.servers[key]["image"] for key in keys} | set(test["containers"] or ())

    def add_report(self, report: pytest.TestReport) -> None:
        test = self.test(report.nodeid)
        test["seconds"][report.when] = round(report.duration, 4)
        outcome = outcome_of(report)
        if outcome and test["outcome"] not in report_file.FAILED:
            test["outcome"] = outcome
            test["message"] = _message(report)
        if report.failed:
            assert test["failures"] is not None
            test["failures"].append(failure_of(report, _message(report)))
        test["logged_exception"] = test["logged_exception"] or vars(report).get("neuron_logged")
        _add_metrics(test, report)
        facts = getattr(report, "neuron", None)
        if facts:
            test["host"] = self._host_name(getattr(report, "worker_id", ""))
            _add_facts(test, facts, report.failed)
            for name, servers in facts["fixtures"].items():
                fixture = self._fixture(name)
                fixture["servers"] = servers
                if fixture["outcome"] not in report_file.PASSED:
                    fixture["outcome"] = test["outcome"]


def _add_leak(test: TestRecord, text: str) -> None:
    assert test["leaks"] is not None
    test["release"] = "held"
    test["leaks"].append(text)


def _add_not_judged(test: TestRecord, text: str) -> None:
    assert test["not_judged"] is not None
    if text not in test["not_judged"]:
        test["not_judged"].append(text)


def _add_recording(test: TestRecord, event: events.Recorded) -> None:
    if isinstance(event, events.BenchmarkRan):
        test["benchmarks"][event.name] = event.record
    elif isinstance(event, events.VectorRecorded):
        assert test["vectors"] is not None
        test["vectors"][event.name] = event.record
    elif isinstance(event, events.OutputRecorded):
        test["outputs"][event.name] = event.text
        assert test["generations"] is not None
        test["generations"][event.name] = event.generation


def _add_metrics(test: TestRecord, report: pytest.TestReport) -> None:
    attached = vars(report)
    if "neuron_metrics" not in attached:
        return
    test["metrics"] = attached["neuron_metrics"]
    test["non_numbers"] = attached.get("neuron_non_numbers", {})


def _add_facts(test: TestRecord, facts: dict[str, Any], has_failed: bool) -> None:
    test["neuron"] = True
    test["cores"] = facts["cores"] or test["cores"]
    test["servers"] = facts["servers"] or test["servers"]
    test["jobs"] = facts["jobs"] or test["jobs"]
    test["containers"] = facts["containers"] or test["containers"]
    test["fixtures"] = list(facts["fixtures"]) or test["fixtures"]
    if test["release"] != "held":
        test["release"] = facts["release"] or test["release"]
    if has_failed and not test["cause"]:
        test["cause"] = facts["cause"]
        test["category"] = facts["category"]


def outcome_of(report: pytest.TestReport) -> str | None:
    """None for a report that says nothing of how its test ended."""
    if hasattr(report, "wasxfail"):
        return "xfailed" if report.skipped else "xpassed"
    if report.failed:
        return "error" if report.when in ("setup", "teardown") else "failed"
    # A subtest's report has a `context`, and its skip is not the test's.
    if hasattr(report, "context"):
        return None
    if report.skipped:
        return "skipped"
    if report.passed and report.when == "call":
        return "passed"
    return None


def _message(report: pytest.TestReport) -> str | None:
    crash = getattr(report.longrepr, "reprcrash", None)
    if isinstance(report.longrepr, tuple):
        text = report.longrepr[2].removeprefix("Skipped: ")
    elif crash:
        text = crash.message
    else:
        # Not `longreprtext`, which under xdist begins with a line about the worker.
        text = str(report.longrepr or "")
    if not text:
        return None
    return shorten(text, 2000)
