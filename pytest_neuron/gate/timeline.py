"""Draws what each core did over a run."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from pytest_neuron.core.records import Report, SegmentRecord, accelerator_on
from pytest_neuron.gate import usage
from pytest_neuron.gate.markup import caption, drawing, escape
from pytest_neuron.util.ranges import format_ids

_ACTIVITIES = ("waiting", "loading", "testing", "releasing", "leaked")
_WIDTH = 1000
_LEFT = 44
_RIGHT = 24
# The page runs no script that could measure text, so this suits a wide font.
_LETTER_WIDTH = 6.6
_LETTER_HEIGHT = 11
_FEWEST_LETTERS = 12
_PADDING = 4
# An axis counts in the largest of these that fits into the run four times.
_UNITS = (("h", 3600), ("min", 60))


class _Box(NamedTuple):
    """Where a bar lies in the chart."""

    left: float
    top: int
    width: float
    height: int


def draw_timelines(report: Report) -> Iterator[str]:
    """Gives the page's section on core time, with a chart for each host."""
    used = usage.shares(report)
    if not used:
        return
    keys = "".join(
        f'<span class="key {name}"><i></i>{name} {used.shares.get(name, 0):.0%}</span>'
        for name in _ACTIVITIES
    )
    noun = accelerator_on(*report["hosts"]).core
    title = f"{noun[0].upper()}{noun[1:]}s by time"
    yield f"<h2>{title}</h2><p>{keys}idle&nbsp;{used.shares['idle']:.0%}</p>"
    first, last = usage.span_of(report["timeline"])
    timeline = list(_with_shared_servers_named(report))
    for host in report["hosts"]:
        if len(report["hosts"]) > 1:
            yield f"<p>{escape(host['name'])}</p>"
        segments = [segment for segment in timeline if segment["host"] == host["name"]]
        yield _Chart(host["cores"], first, last).draw(segments)


def _with_shared_servers_named(report: Report) -> Iterator[SegmentRecord]:
    """Relabels the lease of a server that tests shared, which bears only the first one's id."""
    users = Counter(key for test in report["tests"] for key in test["servers"])
    shared = {server["id"]: server for server in report["servers"] if users[server["id"]] > 1}
    servers_of = {test["id"]: test["servers"] for test in report["tests"]}
    for segment in report["timeline"]:
        named = segment.copy()
        for key in servers_of.get(segment["label"], []):
            if key in shared and set(segment["cores"]) <= set(shared[key]["cores"]):
                named["label"] = f"{shared[key]['name']} ({users[key]} tests)"
        yield named


class _Chart:
    """One host's cores down the side, and time along the bottom."""

    def __init__(self, cores: list[int], first: float, last: float) -> None:
        self._cores = cores
        self._first = first
        self._last = last
        self._row_of = {core: row for row, core in enumerate(cores)}
        self._row_height = max(5, min(18, 400 // max(1, len(cores))))
        self._bottom = self._row_height * len(cores)
        self._scale = (_WIDTH - _LEFT - _RIGHT) / (last - first)

    def draw(self, segments: list[SegmentRecord]) -> str:
        shapes = [*self._time_axis(), *self._core_axis()]
        # Waits come last, to lie over whatever then had those cores.
        for segment in sorted(segments, key=lambda segment: segment["activity"] == "waiting"):
            for box in self._boxes(segment):
                shapes.append(self._bar(segment, box))
                shapes += _label(segment, box)
        image = drawing(shapes, _WIDTH, self._bottom + 20, "What each core was doing")
        return f'<div class="scroll">{image}</div>'

    def _time_axis(self) -> Iterator[str]:
        unit, unit_seconds = _unit_for(self._last - self._first)
        length = (self._last - self._first) / unit_seconds
        decade = 10 ** math.floor(math.log10(length / 8))
        steps = [decade * factor for factor in (1, 2, 5, 10)]
        step = next(step for step in steps if length / step <= 10)
        for number in range(int(length / step) + 1):
            tick = number * step
            x = _LEFT + tick * unit_seconds * self._scale
            yield f'<line x1="{x:.1f}" x2="{x:.1f}" y2="{self._bottom}"/>'
            yield caption(x, self._bottom + 14, f"{tick:g} {unit}", "middle")

    def _core_axis(self) -> Iterator[str]:
        rows_per_label = math.ceil(12 / self._row_height)
        for core in self._cores[::rows_per_label]:
            middle = (self._row_of[core] + 0.5) * self._row_height
            yield caption(_LEFT - 8, middle + 4, str(core), "end")

    def _seconds(self, segment: SegmentRecord) -> float:
        return (segment["end"] or self._last) - segment["start"]

    def _boxes(self, segment: SegmentRecord) -> Iterator[_Box]:
        """Gives a box for each run of neighbouring cores."""
        activity = segment["activity"]
        if activity not in _ACTIVITIES:
            return
        left = _LEFT + (segment["start"] - self._first) * self._scale
        width = max(self._seconds(segment) * self._scale, 0.3)
        if activity == "leaked":
            # A leak at the very end of a run must still be seen.
            width = max(width, 8)
        rows = sorted(self._row_of[core] for core in segment["cores"] if core in self._row_of)
        for _, neighbours in itertools.groupby(enumerate(rows), lambda pair: pair[1] - pair[0]):
            run = [row for _, row in neighbours]
            top = run[0] * self._row_height
            height = len(run) * self._row_height - 1
            if activity == "waiting":
                # Along the lower edge, clear of the labels.
                yield _Box(left, top + height - 3, width, 2)
            else:
                yield _Box(left, top, width, height)

    def _bar(self, segment: SegmentRecord, box: _Box) -> str:
        activity = segment["activity"]
        cores = format_ids(segment["cores"])
        seconds = self._seconds(segment)
        about = f"{segment['label']}: {activity} for {seconds:.1f} s on cores {cores}"
        return (
            f'<rect class="{activity}" x="{box.left:.1f}" y="{box.top}" width="{box.width:.1f}" '
            f'height="{box.height}"><title>{escape(about)}</title></rect>'
        )


def _label(segment: SegmentRecord, box: _Box) -> Iterator[str]:
    """Names a bar's test or server, if there is room."""
    letters = int((box.width - 2 * _PADDING) / _LETTER_WIDTH)
    # Without the test's file.
    name = segment["label"].split("::", 1)[-1]
    if letters < min(len(name), _FEWEST_LETTERS) or box.height < _LETTER_HEIGHT:
        return
    if len(name) > letters:
        # The end tells a test's cases, and a kind's models, apart.
        name = "…" + name[1 - letters :]
    baseline = box.top + box.height / 2 + 4
    yield (
        f'<text class="label {segment["activity"]}" x="{box.left + _PADDING:.1f}" '
        f'y="{baseline:.1f}">{escape(name)}</text>'
    )


def _unit_for(seconds: float) -> tuple[str, int]:
    for name, length in _UNITS:
        if seconds >= 4 * length:
            return name, length
    return "s", 1
