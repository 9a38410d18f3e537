"""Draws the distribution of each benchmark's times, with the baseline's beside it."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_neuron.core.records import Report, RoundRecord
from pytest_neuron.gate import rounds
from pytest_neuron.gate.markup import caption, drawing, escape
from pytest_neuron.gate.report import tests_and_fixtures
from pytest_neuron.gate.result import Finding
from pytest_neuron.probes.loadgen.samples import percentile_of

_MOST_BENCHMARKS = 125
_WIDTH = 340
_HEIGHT = 112
_LEFT = 50
_RIGHT = _WIDTH - 8
_TOP = 10
_BOTTOM = _HEIGHT - 22
_PERCENTS = (0, 1, 2, *range(5, 95, 5), *range(92, 101))

# A benchmark's test and name.
_Key = tuple[str, str]


def draw_distributions(
    report: Report, base: Report | None, findings: list[Finding]
) -> Iterator[str]:
    """Gives the page's section on benchmarks. Those with findings come first."""
    benchmarks = _best_rounds(report)
    if not benchmarks:
        return
    before = _best_rounds(base) if base else {}
    slower = {(finding.test, finding.benchmark) for finding in findings}
    ordered = sorted(benchmarks, key=lambda key: key not in slower)
    legend = "Each curve gives the time within which a share of the samples fell."
    if before:
        legend += " The baseline's is grey and dashed, and a benchmark with a finding is red."
    yield f"<h2>Benchmarks</h2><p>{legend}</p>"
    for key in ordered[:_MOST_BENCHMARKS]:
        test, name = key
        benchmark = benchmarks[key]
        yield f"<p><b>{escape(name)}</b> in {escape(test)}: {_counts(benchmark)}</p>"
        yield '<div class="plots">'
        was = rounds.timings_of(before[key]) if key in before else {}
        for timing, samples in rounds.timings_of(benchmark).items():
            if samples:
                yield _plot(timing, samples, was.get(timing), key in slower)
        yield "</div>"
    if len(ordered) > _MOST_BENCHMARKS:
        yield f"<p>{len(ordered) - _MOST_BENCHMARKS} more are not drawn.</p>"


def _best_rounds(report: Report) -> dict[_Key, RoundRecord]:
    return {
        (test["id"], name): rounds.best_round(benchmark)
        for test in tests_and_fixtures(report)
        for name, benchmark in test["benchmarks"].items()
    }


def _counts(benchmark: RoundRecord) -> str:
    facts = [f"{rounds.answered(benchmark)} answered"]
    if benchmark["failed"]:
        facts.append(f"{benchmark['failed']} failed")
    for limits, goodput in (benchmark["goodput"] or {}).items():
        facts.append(f"goodput({limits}) {goodput['per_second']:.4g} a second")
    if benchmark["fell_behind"]:
        facts.append("the load generator fell behind")
    return escape(", ".join(facts))


def _plot(timing: str, samples: list[float], base: list[float] | None, is_slower: bool) -> str:
    curve = _percentiles(samples)
    base_curve = _percentiles(base) if base else {}
    # One outlier would flatten the rest, so what lies far beyond p99 is cut off.
    top = max(min(one[100], 1.5 * one[99]) for one in (curve, base_curve) if one) or 1.0
    shapes = [
        f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{_TOP}" y2="{_TOP}"/>',
        f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{_BOTTOM}" y2="{_BOTTOM}"/>',
        caption(_LEFT - 6, _TOP + 4, f"{top:.4g}", "end"),
        caption(_LEFT - 6, _BOTTOM + 4, "0", "end"),
        *(caption(_x(percent), _HEIGHT - 5, f"p{percent}", "middle") for percent in (10, 50, 90)),
    ]
    title = f"<b>{timing}, ms</b><br>{_summary(curve)}"
    if base_curve:
        shapes.append(f'<polyline class="baseline" points="{_points(base_curve, top)}"/>')
        title += f"<br>baseline: {_summary(base_curve)}"
    shapes.append(f'<polyline points="{_points(curve, top)}"/>')
    image = drawing(shapes, _WIDTH, _HEIGHT, f"the distribution of {timing}")
    style = "slower" if is_slower else "steady"
    return f'<figure class="{style}"><figcaption>{title}</figcaption>{image}</figure>'


def _percentiles(samples: list[float]) -> dict[int, float]:
    """In milliseconds."""
    ordered = sorted(samples)
    return {percent: 1000 * percentile_of(ordered, percent) for percent in _PERCENTS}


def _summary(curve: dict[int, float]) -> str:
    return f"p50 {curve[50]:.4g}, p99 {curve[99]:.4g}, longest {curve[100]:.4g}"


def _points(curve: dict[int, float], top: float) -> str:
    heights = {percent: min(1, value / top) * (_BOTTOM - _TOP) for percent, value in curve.items()}
    return " ".join(f"{_x(at):.1f},{_BOTTOM - height:.1f}" for at, height in heights.items())


def _x(percent: int) -> float:
    return _LEFT + (_RIGHT - _LEFT) * percent / 100
