"""A comparison as plain tables, and those as terminal text or Markdown."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from pytest_neuron.gate.result import Comparison, Figure, Finding, LaunchFigure, NotJudged, SavedLog
from pytest_neuron.util.files import aligned, printable, shorten
from pytest_neuron.util.ranges import count

Row = tuple[str, ...]

FINDINGS = "Findings"
EVIDENCE = "Evidence"
FIGURES = "Figures"
OTHER_PACKAGES = "Other changed packages"
_MOST_ROWS = 200
_MOST_ALIKE = 5
# A new base image changes every one of its packages.
_MOST_PACKAGES = 2000
_LONGEST_CELL = 400
# What Markdown would take for markup, a link, an emoji or a mention.
_MARKUP = re.compile(r"[][\\`*_<>|&~$!#@]|:(?=//|\w+:)|(?<=www)\.")


class Table(NamedTuple):
    """Rows of text under a title."""

    title: str
    # Empty for a plain list.
    heads: Row
    rows: list[Row]


class Exhibit(NamedTuple):
    """The evidence of some tests that share their servers."""

    title: str
    error: list[str]
    logs: tuple[SavedLog, ...]
    commands: list[str]


def exhibits(result: Comparison) -> list[Exhibit]:
    """Gives the evidence for the findings, with what is the same for several tests given once."""
    alike = defaultdict(list)
    for one in result.evidence[:_MOST_ROWS]:
        alike[one.error, one.logs].append(one)
    found = []
    for (error, logs), entries in alike.items():
        title = _one_line(entries[0].test)
        if len(entries) > 1:
            title += f", and {count(len(entries) - 1, 'other')}"
        lines = [_one_line(line) for line in (error or "").splitlines()[:_MOST_ALIKE]]
        # A command is neither cut nor tidied, since it must still work.
        commands = dict.fromkeys(printable(one.repeat) for one in entries if one.repeat)
        found.append(Exhibit(title, lines, logs, list(commands)))
    return found


def link_to(log: SavedLog, folder: Path) -> tuple[str, str]:
    """Gives its path from a folder, as text and as a URL. So a moved folder keeps its links."""
    path = os.path.relpath(log.path, folder)
    return printable(path), quote(path, errors="surrogateescape")


def headline(result: Comparison) -> str:
    """Gives the verdict in one line."""
    text = result.verdict.upper()
    if not result.doubts:
        if result.standing:
            text += f": {count(len(result.standing), 'finding')}"
        else:
            text += f": {count(result.compared, 'Neuron test')} compared"
    if result.simulated:
        text += " (simulated)"
    if result.not_judged:
        text += f"; {count(len(result.not_judged), 'thing')} not judged"
    return text


def tables(result: Comparison) -> list[Table]:
    """Gives the tables that have rows, the most important first."""
    doubts: list[Row] = [(doubt,) for doubt in result.doubts]
    findings = [_finding_row(finding) for finding in result.standing]
    not_judged = list(_not_judged_rows(result.not_judged))
    accepted: list[Row] = [
        (finding.test, finding.change, finding.detail, finding.accepted)
        for finding in result.findings
        if finding.accepted
    ]
    figures = [_figure_row(figure) for figure in _without_repeats(result.figures)]
    warnings: list[Row] = [(warning,) for warning in result.warnings]
    found = [
        Table("Why there is no verdict", (), doubts),
        Table(FINDINGS, ("test", "change", "detail"), findings),
        Table("Not judged", ("test", "what"), not_judged),
        Table("Accepted changes", ("test", "change", "detail", "reason"), accepted),
        Table("Warnings", (), warnings),
        Table("Version changes", ("component", "baseline", "candidate"), [*result.versions]),
        Table(OTHER_PACKAGES, ("package", "baseline", "candidate"), [*result.other_versions]),
        Table(FIGURES, ("test", "figure", "baseline", "candidate", "change"), figures),
    ]
    return [_cut(table) for table in found if table.rows]


def _not_judged_rows(notes: list[NotJudged]) -> Iterator[Row]:
    """Gives many tests with one note a single row, so that they don't bury the other notes."""
    tests_of = defaultdict(list)
    for note in notes:
        tests_of[note.text].append(note.test)
    for text, tests in tests_of.items():
        if len(tests) > _MOST_ALIKE:
            yield f"{len(tests)} tests, such as {min(tests)}", text
        else:
            yield from ((test, text) for test in tests)


def _finding_row(finding: Finding) -> Row:
    change = finding.change
    if finding.infrastructure:
        change += " (host)"
    return finding.test, change, finding.detail


def _without_repeats(figures: list[Figure]) -> Iterator[Figure]:
    """Shows a shared server's figure under the first of its tests."""
    shown = set()
    for figure in figures:
        if isinstance(figure, LaunchFigure):
            key = (figure.name, figure.base, figure.new)
            if key in shown:
                continue
            shown.add(key)
        yield figure


def _figure_row(figure: Figure) -> Row:
    change = figure.note
    if not change and figure.base:
        change = f"{(figure.new - figure.base) / abs(figure.base):+.0%}"
    return figure.test, figure.name, f"{figure.base:.4g}", f"{figure.new:.4g}", change


def _cut(table: Table) -> Table:
    most = _MOST_ROWS
    if table.title == OTHER_PACKAGES:
        most = _MOST_PACKAGES
    rows = [tuple(map(_one_line, row)) for row in table.rows[:most]]
    left_out = len(table.rows) - len(rows)
    if left_out:
        blanks = [""] * (len(rows[0]) - 1)
        rows.append((f"and {left_out} more; --json has all", *blanks))
    return table._replace(rows=rows)


def _one_line(cell: str) -> str:
    return printable(shorten(" ".join(cell.split()), _LONGEST_CELL))


def as_text(result: Comparison) -> str:
    """Lays a comparison out for a terminal."""
    lines = [headline(result)]
    for table in tables(result):
        rows = table.rows
        if table.heads:
            rows = [table.heads, *rows]
        lines += ["", table.title]
        lines += [f"  {line}" for line in aligned(rows)]
        if table.title == FINDINGS:
            lines += _evidence_as_text(exhibits(result))
    return "\n".join(lines)


def _evidence_as_text(shown: list[Exhibit]) -> Iterator[str]:
    if shown:
        yield from ("", EVIDENCE)
    for exhibit in shown:
        rows = [("error:", line) for line in exhibit.error]
        rows += [(f"{log.label}:", printable(_from_here(log.path))) for log in exhibit.logs]
        rows += [("repeat:", command) for command in exhibit.commands]
        width = max(len(name) for name, _ in rows)
        yield f"  {exhibit.title}"
        yield from (f"    {name:<{width}} {text}" for name, text in rows)


def _from_here(path: str) -> str:
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def as_markdown(result: Comparison, folder: Path = Path()) -> str:
    """Lays a comparison out for a job summary, which is to lie in `folder`."""
    lines = [f"## Neuron gate: {headline(result)}"]
    for table in tables(result):
        lines += ["", f"### {table.title}", ""]
        if table.heads:
            lines.append(_markdown_row(table.heads))
            lines.append(_markdown_row(("---",) * len(table.heads)))
            lines += [_markdown_row(row) for row in table.rows]
        else:
            lines += [f"- {literal(text)}" for (text,) in table.rows]
        if table.title == FINDINGS:
            lines += _evidence_as_markdown(exhibits(result), folder)
    return "\n".join(lines) + "\n"


def _evidence_as_markdown(shown: list[Exhibit], folder: Path) -> Iterator[str]:
    if shown:
        yield from ("", f"### {EVIDENCE}")
    for exhibit in shown:
        yield from ("", f"#### {literal(exhibit.title)}")
        if exhibit.error:
            yield from ("", fenced("\n".join(exhibit.error), "text"))
        if exhibit.logs:
            yield ""
        for log in exhibit.logs:
            text, url = link_to(log, folder)
            yield f"- {log.label}: [{literal(text)}]({url})"
        if exhibit.commands:
            yield from ("", fenced("\n".join(exhibit.commands), "sh"))


def fenced(text: str, language: str) -> str:
    """Makes a block of code that nothing in the text can end."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _markdown_row(row: Row) -> str:
    return f"| {' | '.join(map(literal, row))} |"


def literal(text: str) -> str:
    """Replaces markup with entities, which render as their character and nothing more."""
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", text)
