"""Writes a draft with the fields of the bug template in aws-neuron/aws-neuron-sdk."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from pytest_neuron.core.records import Report, ServerRecord
from pytest_neuron.gate import versions
from pytest_neuron.gate.bundle import reproduction
from pytest_neuron.gate.bundle.case import Case
from pytest_neuron.gate.bundle.contents import INFODUMP, Contents
from pytest_neuron.gate.evidence import error_of
from pytest_neuron.gate.report import PASSED, instance_types, time_of
from pytest_neuron.gate.result import Finding
from pytest_neuron.gate.tables import fenced, literal
from pytest_neuron.util.files import printable, shorten

_MOST_FINDINGS = 20
_MOST_FILES = 100
_MOST_INFODUMP = 4000
# People edit the draft, and inside a word an underscore is no markup.
_INNER_UNDERSCORE = re.compile("(?<=[a-zA-Z0-9])&#95;(?=[a-zA-Z0-9])")
# For a title, the kinds of finding whose names mean little outside the gate.
_IN_WORDS = {
    "drift": "other answers",
    "selected": "another setting was selected",
    "load_time": "slower to load",
    "leak": "cores not released",
    "server": "failing",
}


def write_draft(case: Case, contents: Contents, files: Iterable[str]) -> str:
    """The draft is about the first finding, and lists the others. It is not yet masked."""
    return _Draft(case, contents).text(list(files))


class _Draft:
    """Each field is a method that gives paragraphs."""

    def __init__(self, case: Case, contents: Contents) -> None:
        self._case = case
        self._contents = contents
        self._first = case.findings[0]
        self._server = reproduction.main_server(case.new, self._first)

    def text(self, files: list[str]) -> str:
        fields = {
            "Describe the bug": self._description(),
            "Model Name": [self._model()],
            "Describe the workload type": [self._workload()],
            "Instance Type": [self._inline(instance_types(self._case.new.report) or "TODO")],
            "Release version": self._versions(),
            "Reproduction Steps": reproduction.steps(self._case, self._first, self._contents),
            "Regression Issue": self._regression(),
            "Possible Solution": ["_No response_"],
            "Logs/Context/Additional Information": self._context(files),
        }
        paragraphs = [f"# {self._title()}"]
        for label, field in fields.items():
            paragraphs += [f"### {label}", *field]
        return printable("\n\n".join(paragraphs)) + "\n"

    def _inline(self, text: str, limit: int = 500) -> str:
        return _INNER_UNDERSCORE.sub("_", literal(self._one_line(text, limit)))

    def _one_line(self, text: str, limit: int = 500) -> str:
        """Masks first, since a secret that is cut or escaped can't be found again."""
        return shorten(" ".join(self._contents.redact(text).split()), limit)

    def _title(self) -> str:
        finding = self._first
        subject = self._server["name"] if self._server else _name_of(finding)
        what = _IN_WORDS.get(finding.change, finding.change)
        if self._server and self._server["diagnosis"]:
            what = self._server["diagnosis"]["cause"] or what
        return self._inline(f"{subject}: {what} on {instance_types(self._case.new.report)}", 150)

    def _description(self) -> Iterator[str]:
        case = self._case
        if case.new.report["simulated"]:
            yield "**This run was simulated. It shows nothing about Neuron hardware.**"
        if self._first.infrastructure:
            yield "**The cause seems to lie with the host, and not with the SDK.**"
        shown = case.findings[:_MOST_FINDINGS]
        lines = [f"{_name_of(one)} ({one.change}): {one.detail}" for one in shown]
        if len(case.findings) > len(shown):
            lines.append(f"and {len(case.findings) - len(shown)} more")
        yield fenced("\n".join(map(self._one_line, lines)), "text")
        error = error_of(self._first.test, case.new)
        if error:
            yield "The server's log has:"
            yield fenced(error, "text")

    def _model(self) -> str:
        """A server that failed to load has not said what it serves, but the baseline's has."""
        for run in self._case.runs:
            server = reproduction.main_server(run, self._first)
            if server and server["model"]:
                return self._inline(server["model"])
        return self._inline(self._server["name"]) if self._server else "TODO"

    def _workload(self) -> str:
        server = self._server
        if server is None:
            return "TODO"
        if server["kind"] == "job":
            return self._inline(f"A job: {server['name']}. {_settings_of(server)}")
        flavor = f" ({server['flavor']})" if server["flavor"] else ""
        return self._inline(f"Inference, with {server['kind']}{flavor}. {_settings_of(server)}")

    def _versions(self) -> Iterator[str]:
        runs = self._case.runs
        columns = [versions.versions_of(run.report) for run in runs]
        for run, column in zip(runs, columns, strict=True):
            server = reproduction.main_server(run, self._first)
            if server and server["image"]:
                column["image name"] = server["image"]
        rows = [
            (name, *(column.get(name, "none") for column in columns))
            for name in sorted({name for column in columns for name in column}, key=str.lower)
        ]
        heads = ("component", *(run.side for run in runs))
        yield f"Neuron SDK {self._inline(self._sdk(self._case.new.report) or 'release unknown')}"
        table = [heads, ("---",) * len(heads), *rows]
        yield "\n".join(f"| {' | '.join(map(self._inline, row))} |" for row in table)

    def _sdk(self, report: Report) -> str:
        return ", ".join(sorted({image["sdk"] for image in report["images"] if image["sdk"]}))

    def _regression(self) -> Iterator[str]:
        base = self._case.base
        before = base and base.test(self._first.test)
        worked = bool(before and before["outcome"] in PASSED)
        regressed = worked and not self._first.infrastructure
        yield f"- [{'x' if regressed else ' '}] This issue appears to be a regression."
        if not base or not worked:
            yield "No run shows a release in which this worked."
            return
        server = reproduction.main_server(base, self._first)
        sdk = self._sdk(base.report)
        good = [f"Neuron SDK {sdk}"] if sdk else []
        if server and server["image"]:
            good.append(f"the image {server['image']}")
        release = ", in ".join(good) or "the baseline's, as listed above"
        yield self._inline(f"The last release known to be good is {release}.")

    def _context(self, files: list[str]) -> Iterator[str]:
        for run in self._case.runs:
            yield f"The {run.side} began at {time_of(run.report['started'])}."
        infodump = self._server and self._contents.text_of(self._server, INFODUMP)
        if infodump:
            yield "The runtime's infodump:"
            dump = self._contents.redact(infodump[1])
            yield fenced(shorten(dump.strip(), _MOST_INFODUMP), "text")
        if files:
            yield "The attached archive has:"
            more = [f"and {len(files) - _MOST_FILES} more"] if len(files) > _MOST_FILES else []
            yield fenced("\n".join([*files[:_MOST_FILES], *more]), "text")


def _name_of(finding: Finding) -> str:
    """Leaves out a test's parameters, which no report masks."""
    return finding.test.partition("[")[0]


def _settings_of(server: ServerRecord) -> str:
    settings = {"cores": len(server["cores"]), **server["asked"]}
    return "It was given " + ", ".join(f"{name} {value}" for name, value in settings.items()) + "."
