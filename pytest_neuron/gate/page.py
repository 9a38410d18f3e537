"""A run as one HTML page that needs no other file and runs no script."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from pytest_neuron.core.records import ImageRecord, Report, ServerRecord, TestRecord, accelerator_on
from pytest_neuron.gate.distributions import draw_distributions
from pytest_neuron.gate.history import History
from pytest_neuron.gate.markup import escape
from pytest_neuron.gate.plots import draw_history, package_changes
from pytest_neuron.gate.report import FAILED, time_of
from pytest_neuron.gate.result import Comparison
from pytest_neuron.gate.tables import (
    EVIDENCE,
    FIGURES,
    FINDINGS,
    OTHER_PACKAGES,
    Exhibit,
    Row,
    Table,
    exhibits,
    headline,
    link_to,
    tables,
)
from pytest_neuron.gate.timeline import draw_timelines
from pytest_neuron.util.ranges import format_ids

_LONG_TABLES = (FIGURES, OTHER_PACKAGES)
_ROWS_IN_VIEW = 20
_EXHIBITS_IN_VIEW = 5
_PAGE = """\
<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Neuron test run</title><style>{style}</style></head><body>
{body}
</body></html>
"""


def render(
    report: Report,
    comparison: Comparison | None,
    history: History | None = None,
    base: Report | None = None,
    folder: Path = Path(),
) -> str:
    """Gives the page of a run, with its comparison, history and baseline if it has them.

    Its links to logs start at `folder`.
    """
    parts = list(_heading(report, base))
    compared = []
    findings = []
    if comparison:
        verdict = f"Against the baseline: {headline(comparison)}"
        parts.append(f'<p class="banner {escape(comparison.verdict)}">{escape(verdict)}</p>')
        compared = tables(comparison)
        findings = comparison.findings
    else:
        warnings = list(report["warnings"])
        if history:
            warnings += history.warnings
        compared = [Table("Warnings", (), [(text,) for text in warnings])]

    first = [table for table in compared if table.title not in _LONG_TABLES]
    last = list(_run_tables(report))
    last += [table for table in compared if table.title in _LONG_TABLES]
    for table in first:
        if table.rows:
            parts.append(_table(table))
        if comparison and table.title == FINDINGS:
            parts += _evidence(exhibits(comparison), folder)
    parts += draw_distributions(report, base, findings)
    if history:
        parts += draw_history(history, findings)
        last.append(package_changes(history))
    parts += draw_timelines(report)
    parts += [_table(table) for table in last if table.rows]
    style = Path(__file__).with_name("page.css").read_text()
    return _PAGE.format(style=style, body="\n".join(parts))


def _heading(report: Report, base: Report | None) -> Iterator[str]:
    outcomes = Counter(test["outcome"] for test in report["tests"])
    counts = ", ".join(f"{number} {outcome}" for outcome, number in outcomes.items())
    hosts = []
    for host in report["hosts"]:
        instance_type = host["instance_type"] or f"no {accelerator_on(host).title} hardware"
        hosts.append(f"{instance_type} (driver {host['driver_version'] or 'unknown'})")
    yield f"<h1>Neuron test run of {time_of(report['started'])}</h1>"
    yield f"<p>{escape(', '.join(hosts))}: {escape(counts or 'no tests')}</p>"
    if base:
        yield f"<p>The baseline's run is of {time_of(base['started'])}.</p>"
    if report["simulated"]:
        yield '<p class="banner">Simulated host: this is not a hardware result.</p>'
    if not report["complete"]:
        yield '<p class="banner">This run was interrupted, or stopped early.</p>'


def _evidence(shown: list[Exhibit], folder: Path) -> Iterator[str]:
    if not shown:
        return
    blocks = [_exhibit(exhibit, folder) for exhibit in shown]
    yield f"<h2>{EVIDENCE}</h2>"
    yield from blocks[:_EXHIBITS_IN_VIEW]
    rest = blocks[_EXHIBITS_IN_VIEW:]
    if rest:
        yield f"<details><summary>{len(rest)} more</summary>{''.join(rest)}</details>"


def _exhibit(exhibit: Exhibit, folder: Path) -> str:
    rows = []
    if exhibit.error:
        error = escape("\n".join(exhibit.error))
        rows.append(("error", f"<pre>{error}</pre>"))
    for log in exhibit.logs:
        text, url = link_to(log, folder)
        rows.append((log.label, f'<a href="{url}">{escape(text)}</a>'))
    if exhibit.commands:
        commands = (f'<pre class="command">{escape(one)}</pre>' for one in exhibit.commands)
        rows.append(("repeat", "".join(commands)))
    items = "".join(f"<dt>{escape(name)}</dt><dd>{content}</dd>" for name, content in rows)
    return f"<h3>{escape(exhibit.title)}</h3><dl>{items}</dl>"


def _table(table: Table) -> str:
    """Folds the end of a long table away, so that the sections below it can be found."""
    text = f"<h2>{escape(table.title)}</h2>"
    text += _rows(table.heads, table.rows[:_ROWS_IN_VIEW])
    rest = table.rows[_ROWS_IN_VIEW:]
    if rest:
        text += f"<details><summary>{len(rest)} more</summary>{_rows(table.heads, rest)}</details>"
    return text


def _rows(heads: Row, rows: list[Row]) -> str:
    if not heads:
        items = "".join(f"<li>{escape(text)}</li>" for (text,) in rows)
        return f"<ul>{items}</ul>"
    lines = [_row(heads, "th")]
    lines += [_row(row, "td") for row in rows]
    body = "\n".join(lines)
    return f'<div class="scroll"><table>{body}</table></div>'


def _row(row: Row, tag: str) -> str:
    cells = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
    return f"<tr>{cells}</tr>"


def _run_tables(report: Report) -> Iterator[Table]:
    cores = f"{accelerator_on(*report['hosts']).core}s"
    messages = report["leaks"] + report["problems"]
    yield Table("Problems", (), [(text,) for text in messages])
    yield Table(
        "Servers",
        ("server", cores, "load", "asked", "selected", "cache", "release"),
        [_server_row(server) for server in sorted(report["servers"], key=_is_well)],
    )
    shown = [test for test in report["tests"] if test["neuron"] or test["outcome"] in FAILED]
    shown.sort(key=lambda test: (test["outcome"] not in FAILED, test["outcome"] == "passed"))
    yield Table(
        "Tests that use Neuron, or failed",
        ("test", "outcome", cores, "seconds", "message"),
        [_test_row(test) for test in shown],
    )
    yield Table(
        "Images",
        ("image", "id", "SDK", "packages"),
        [_image_row(image) for image in report["images"]],
    )


def _is_well(server: ServerRecord) -> bool:
    return not server["diagnosis"] and server["release"] != "held"


def _server_row(server: ServerRecord) -> Row:
    load = "not loaded"
    if server["age_seconds"] is not None:
        load = f"reused ({server['age_seconds']:.0f} s old)"
    elif server["load_seconds"] is not None:
        load = f"{server['load_seconds']:.1f} s"
    elif server["diagnosis"] and server["diagnosis"]["cause"]:
        load = server["diagnosis"]["cause"]
    return (
        server["name"],
        format_ids(server["cores"]),
        load,
        _lines(server["asked"]),
        _lines(server["selected"]),
        server["cache"] or "",
        server["release"] or "",
    )


def _test_row(test: TestRecord) -> Row:
    seconds = sum(test["seconds"].values())
    cores = format_ids(test["cores"])
    return test["id"], test["outcome"], cores, f"{seconds:.1f}", test["message"] or ""


def _image_row(image: ImageRecord) -> Row:
    return image["name"], image["id"][:19], image["sdk"] or "unknown", _lines(image["packages"])


def _lines(values: Mapping[str, object]) -> str:
    return "\n".join(f"{name} {value}" for name, value in values.items())
