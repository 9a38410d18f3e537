"""The gate on gaps, goodput, failed requests and a client that fell behind."""

import copy

import pytest
from support.reports import SPEED, judged, not_judged, sample, timings

from pytest_neuron.gate import page
from pytest_neuron.gate.compare import compare
from pytest_neuron.gate.policy import Policy

WORK = {
    "path": None,
    "concurrency": 0,
    "rate": 2,
    "input_tokens": 512,
    "fresh_prompts": True,
    "request_digest": "a",
    "request_bytes": 2,
    "tokens": 8,
    "reply_bytes": 0,
}
FIGURES = {"answered": 100, "failed": 0, "gaps": [0.01] * 700, "fell_behind": False, "work": WORK}


def runs(base=(), **new):
    pair = sample(), sample()
    pair[1]["started"] += 1
    for report, changes in zip(pair, (dict(base), new), strict=True):
        timings(report).update(copy.deepcopy(FIGURES | changes))
    return pair


def good(requests):
    return {"ttft=1": {"requests": requests, "per_second": requests / 50}}


def test_stalls_between_tokens_are_found_though_no_mean_moved():
    assert judged(*runs()) == (0, [])
    result = compare(*runs(gaps=([0.005] * 19 + [0.105]) * 35), Policy())
    assert "gap between tokens tail: 35 of 700 gaps" in result.findings[0].detail


@pytest.mark.parametrize(
    ("was", "now", "verdict"),
    [(100, 95, (0, [])), (100, 70, (1, ["slower"])), (50, 40, (2, [])), (0, 0, (0, []))],
)
def test_goodput(was, now, verdict):
    assert judged(*runs({"goodput": good(was)}, goodput=good(now))) == verdict


def test_goodput_that_only_one_run_took_is_listed():
    assert "goodput(ttft=1) was taken in only one run" in not_judged(*runs(goodput=good(1)))


@pytest.mark.parametrize(
    ("was", "now", "verdict"),
    [(0, 1, (1, ["failing"])), (5, 30, (1, ["failing"])), (5, 15, (2, [])), (5, 6, (0, []))],
)
def test_failed_requests(was, now, verdict):
    assert judged(*runs({"failed": was}, failed=now)) == verdict


def test_a_candidate_that_answered_nothing_is_a_regression():
    nothing = {"latency": [], "first_token": [], "per_token": [], "gaps": []}
    base, new = runs(answered=0, failed=100, **nothing)
    assert judged(base, new) == (1, ["failing"])
    assert "0 answered, 100 failed" in page.render(new, None)


def test_a_lucky_round_hides_no_failure():
    base, new = runs(failed=9)
    timings(new)["rounds"] = [timings(base) | {"latency": [0.001] * 20}]
    assert judged(base, new) == (1, ["failing"])


@pytest.mark.parametrize("side", [0, 1])
def test_a_client_that_fell_behind_is_measured_again_and_not_judged(side):
    pair = runs()
    benchmark = timings(pair[side])
    kept_up = copy.deepcopy(benchmark)
    benchmark |= {"fell_behind": True, "latency": [0.001] * 20}
    result = compare(*pair, Policy())
    assert (result.exit_code, result.findings) == (2, [])
    assert result.worth_measuring_again == [pair[1]["tests"][SPEED]["id"]]
    benchmark["rounds"] = [kept_up]
    assert judged(*pair) == (0, [])


@pytest.mark.parametrize("other", [{"rate": 1}, {"input_tokens": 8}, {"fresh_prompts": False}])
def test_a_lighter_load_is_other_work(other):
    assert judged(*runs(work=WORK | other)) == (2, [])


def test_an_older_report_compares_with_a_warning():
    result = compare(sample(), runs()[1], Policy())
    assert result.exit_code == 0
    assert any("repeated one prompt" in text for text in result.warnings)


def test_the_page_draws_each_timing_beside_the_baseline_s():
    base, new = runs(gaps=[0.02] * 700)
    text = page.render(new, compare(base, new, Policy()), base=base)
    assert text.count('<figure class="slower">') == text.count('<polyline class="baseline"') == 4
    assert "gap between tokens, ms</b><br>p50 20, p99 20, longest 20<br>baseline: p50 10," in text
    assert 'class="baseline"' not in page.render(new, None)
