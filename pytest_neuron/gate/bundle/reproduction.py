"""Words the steps that show a finding with no plugin, from the scripts that its run saved."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator

from pytest_neuron.core import evidence_files as names
from pytest_neuron.core.records import BenchmarkRecord, ServerRecord, TestRecord
from pytest_neuron.gate.bundle.case import Case
from pytest_neuron.gate.bundle.contents import Contents
from pytest_neuron.gate.evidence import StoredRun
from pytest_neuron.gate.report import tests_and_fixtures
from pytest_neuron.gate.result import Finding
from pytest_neuron.gate.rounds import answered
from pytest_neuron.gate.tables import fenced

# An issue on GitHub holds 65,536 characters.
_LONGEST_SCRIPT = 10_000
# The lines of a script of requests that name the server, and wait for it.
_OPENING = slice(2, 4)
_SHOWN_BY_THE_START = ("selected", "load_time")


def steps(case: Case, finding: Finding, contents: Contents) -> Iterator[str]:
    """Gives paragraphs of Markdown."""
    server = main_server(case.new, finding)
    serve = server and contents.text_of(server, names.SERVE)
    if not server or not serve:
        yield "TODO: the run saved no command for this finding. Say how to start the server."
        return
    name, script = serve
    yield f"Start the server with `sh {name}`. Its paths are those of the host that ran it."
    if len(script) <= _LONGEST_SCRIPT:
        yield fenced(script.partition("\n")[2].strip(), "sh")
    requests = contents.text_of(server, names.REQUESTS)
    if requests and finding.change not in _SHOWN_BY_THE_START:
        yield from _requests(case, finding, *requests)
    before = case.base and main_server(case.base, finding)
    good = before and contents.text_of(before, names.SERVE)
    if good:
        yield f"To compare, `sh {good[0]}` starts the baseline's server."


def main_server(run: StoredRun, finding: Finding) -> ServerRecord | None:
    """Picks the one that the finding names, or that failed, or else the test's first."""
    servers = [used.server for used in run.used_by(finding.test)]
    named = [server for server in servers if finding.detail.startswith(f"{server['name']}:")]
    return next(iter(named or servers), None)


def _requests(case: Case, finding: Finding, name: str, script: str) -> Iterator[str]:
    lines = script.split("\n")
    sent = lines[_OPENING.stop :]
    benchmark = _benchmark_of(case.new, finding)
    marker = names.AFTER_A_FAILURE
    if benchmark and benchmark["work"]:
        marker = f"{names.AFTER_A_BENCHMARK} {benchmark['work']['request_digest']}"
    request = _with_a_changed_answer(case, finding, sent) or _last_before(marker, sent)
    if request and len(request) <= _LONGEST_SCRIPT:
        yield "In another shell, send:"
        yield fenced("\n".join([*lines[_OPENING], request]), "sh")
    if benchmark:
        yield _describe_load(benchmark)
    yield f"`sh {name}` sends the run's requests in their order, but only one of each load."


def _owner(run: StoredRun, finding: Finding) -> TestRecord | None:
    owners = (one for one in tests_and_fixtures(run.report) if one["id"] == finding.test)
    return next(owners, None)


def _benchmark_of(run: StoredRun, finding: Finding) -> BenchmarkRecord | None:
    owner = _owner(run, finding)
    return owner["benchmarks"].get(finding.benchmark or "") if owner else None


def _with_a_changed_answer(case: Case, finding: Finding, sent: list[str]) -> str | None:
    new = _owner(case.new, finding)
    base = case.base and _owner(case.base, finding)
    if finding.change != "drift" or not new or not base:
        return None
    before = base["outputs"]
    changed = [name for name, text in new["outputs"].items() if before.get(name, text) != text]
    # The one that the finding quotes comes first.
    changed.sort(key=lambda prompt: repr(prompt[:20])[1:-1] not in finding.detail)
    for prompt in changed:
        as_written = shlex.quote(json.dumps(prompt))[1:-1]
        for line in sent:
            if as_written in line:
                return line
    return None


def _last_before(marker: str, sent: list[str]) -> str | None:
    if marker in sent:
        sent = sent[: sent.index(marker)]
    return next((line for line in reversed(sent) if line and not line.startswith("#")), None)


def _describe_load(benchmark: BenchmarkRecord) -> str:
    text = f"The times are of {answered(benchmark)} such requests"
    work = benchmark["work"]
    if work and work["rate"]:
        text += f", {work['rate']:g} a second"
    elif work:
        text += f", {work['concurrency']} at a time"
    if work and work["fresh_prompts"]:
        text += ". Each prompt began differently, so that no prefix cache had it"
    return f"{text}."
