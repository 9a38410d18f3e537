"""Draws each benchmark and metric over the nights of a history."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from pytest_neuron.gate import versions
from pytest_neuron.gate.history import History, Night, Series
from pytest_neuron.gate.markup import caption, drawing, escape
from pytest_neuron.gate.report import time_of
from pytest_neuron.gate.result import Finding
from pytest_neuron.gate.tables import Row, Table

_MOST_PLOTS = 500
_WIDTH = 340
_HEIGHT = 112
_LEFT = 50
_RIGHT = _WIDTH - 8
_TOP = 10
_BOTTOM = _HEIGHT - 22
# The least share of its values that an axis spans, so that noise doesn't look like a cliff.
_LEAST_SPAN = 0.2


def draw_history(history: History, findings: list[Finding]) -> Iterator[str]:
    """Gives the page's section on the history. Plots with findings come first."""
    if not history.series or len(history.nights) < 2:
        return
    slower = {(finding.test, finding.benchmark) for finding in findings if finding.benchmark}
    moved = {(finding.test, None) for finding in findings if finding.change == "metric"}
    flagged = slower | moved
    ordered = sorted(
        history.series, key=lambda series: (series.test, series.benchmark) not in flagged
    )
    yield f"<h2>History of {len(history.nights)} runs</h2>"
    yield (
        "<p>Timings are medians, in red where the benchmark has a finding. "
        "A dashed line marks a run whose packages changed.</p>"
    )
    yield _marks(history)
    yield '<div class="plots">'
    for series in ordered[:_MOST_PLOTS]:
        yield _plot(history, series, (series.test, series.benchmark) in slower)
    yield "</div>"
    if len(ordered) > _MOST_PLOTS:
        yield f"<p>{len(ordered) - _MOST_PLOTS} more are judged, and not drawn.</p>"


def package_changes(history: History) -> Table:
    """Lists what changed before each marked run, the latest first."""
    rows: list[Row] = [(_day(history.nights[index]), text) for index, text in _changes(history)]
    return Table("Package changes over the history", ("run", "changes"), rows[::-1])


def _changes(history: History) -> Iterator[tuple[int, str]]:
    for index, (before, after) in enumerate(itertools.pairwise(history.nights), 1):
        changed = versions.changes(before.versions, after.versions)
        if changed:
            yield index, "\n".join(f"{name} {was} -> {now}" for name, was, now in changed)


def _marks(history: History) -> str:
    """Defines the marks once, for every plot to use."""
    lines = []
    for index, text in _changes(history):
        x = _x(history, index)
        title = escape(f"{_day(history.nights[index])}\n{text}")
        lines.append(
            f'<line class="mark" x1="{x:.1f}" x2="{x:.1f}" y1="{_TOP}" y2="{_BOTTOM}">'
            f"<title>{title}</title></line>"
        )
    return f'<svg class="defs"><defs><g id="marks">{"".join(lines)}</g></defs></svg>'


def _plot(history: History, series: Series, is_slower: bool) -> str:
    label = series.name
    scale = 1
    if series.benchmark is not None:
        label = f"{series.benchmark} {series.name}, ms"
        scale = 1000
    values = {
        index: scale * value
        for index, value in enumerate(history.values_of(series))
        if not math.isnan(value)
    }
    low, high = _axis(min(values.values()), max(values.values()))
    points = [
        (_x(history, index), _BOTTOM - (value - low) / (high - low) * (_BOTTOM - _TOP))
        for index, value in values.items()
    ]
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    last_x, last_y = points[-1]
    shapes = [
        f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{_TOP}" y2="{_TOP}"/>',
        f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{_BOTTOM}" y2="{_BOTTOM}"/>',
        caption(_LEFT - 6, _TOP + 4, f"{high:.4g}", "end"),
        caption(_LEFT - 6, _BOTTOM + 4, f"{low:.4g}", "end"),
        caption(_LEFT, _HEIGHT - 5, _day(history.nights[0]), "start"),
        caption(_RIGHT, _HEIGHT - 5, _day(history.nights[-1]), "end"),
        '<use href="#marks"/>',
        f'<polyline points="{path}"/>',
        f'<circle cx="{last_x:.1f}" cy="{last_y:.1f}" r="3"/>',
    ]
    latest = values[max(values)]
    title = f"<b>{escape(label)}</b>: {latest:.4g}<br>{escape(series.test)}"
    image = drawing(shapes, _WIDTH, _HEIGHT, f"{label} over the runs")
    style = "slower" if is_slower else "steady"
    return f'<figure class="{style}"><figcaption>{title}</figcaption>{image}</figure>'


def _axis(low: float, high: float) -> tuple[float, float]:
    least = _LEAST_SPAN * max(abs(low), abs(high))
    if not least:
        return 0.0, 1.0
    margin = max(0.0, least - (high - low)) / 2
    return low - margin, high + margin


def _x(history: History, index: int) -> float:
    return _LEFT + (_RIGHT - _LEFT) * index / (len(history.nights) - 1)


def _day(night: Night) -> str:
    return time_of(night.started).partition(" ")[0]
