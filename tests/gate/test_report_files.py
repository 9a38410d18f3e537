import copy
import html.parser
import json
import re
import tracemalloc
import typing

import pytest
from support.images import CHECKOUT
from support.reports import FORMAT_1, judged, not_judged, sample, timings

from pytest_neuron.cli.main import main
from pytest_neuron.core import records
from pytest_neuron.errors import InputError
from pytest_neuron.gate import report, usage
from pytest_neuron.gate.history import Series, read_history

FIRST_RELEASE = FORMAT_1.with_name("report-first-release.json")
# Commit 0c7cb60 wrote these. Only the folder in a log's path was changed.
SECOND_RELEASE = FORMAT_1.with_name("second-release")
STORED = [
    FORMAT_1,
    FIRST_RELEASE,
    SECOND_RELEASE / "baseline.json",
    SECOND_RELEASE / "candidate.json",
]
HOSTILE = '<script>alert(1)</script><img src=x onerror=1> | [a](http://b) `c` @d "\x1b[2J\n# e'


def added_to(stored, opened):
    """The values of the keys that opening added. All else must be as it was stored."""
    added = []
    if isinstance(stored, dict):
        added += [opened[key] for key in opened.keys() - stored.keys()]
        for key, value in stored.items():
            added += added_to(value, opened[key])
    elif isinstance(stored, list):
        for pair in zip(stored, opened, strict=True):
            added += added_to(*pair)
    elif isinstance(stored, float):
        assert opened == pytest.approx(stored, rel=1e-14)
    else:
        assert opened == stored
    return added


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.name)
def test_a_stored_report_opens_whole_and_what_it_lacks_is_unknown(path, tmp_path):
    run = report.load(path)
    assert set(added_to(json.loads(path.read_text()), run)) in ({None}, {None, "unknown"})
    outline = report.load_outline(path)
    assert outline["servers"] == run["servers"]
    for brief, whole in zip(outline["tests"], run["tests"], strict=True):
        assert (brief["metrics"], brief["benchmarks"]) == (whole["metrics"], whole["benchmarks"])
    report.save(tmp_path / "again.json", run)
    assert report.load(tmp_path / "again.json") == run


def test_the_second_release_s_runs_get_the_verdict_that_it_gave(monkeypatch, capsys):
    monkeypatch.chdir(SECOND_RELEASE)
    flags = ["--history=history", "--policy=policy.yaml", "--json"]
    assert main(["compare", "baseline.json", "candidate.json", *flags]) == 1
    given = json.loads((SECOND_RELEASE / "verdict.json").read_text())
    assert not any(added_to(given, json.loads(capsys.readouterr().out)))


def test_the_second_release_s_history_opens_whole():
    history = read_history(
        SECOND_RELEASE / "history", report.load(SECOND_RELEASE / "candidate.json")
    )
    assert history.warnings == []
    assert history.values_of(Series("test_night.py::test_speed", "accuracy")) == [0.9, 0.89, 0.5]


@pytest.mark.parametrize(
    "damage",
    [
        lambda run: run["servers"][0].pop("kind"),
        lambda run: run["images"].append({"name": "i"}),
        lambda run: timings(run).update(latency="slow"),
        lambda run: run["tests"][0].update(metrics=[]),
    ],
)
def test_what_a_history_reads_is_checked(tmp_path, damage):
    run = sample()
    damage(run)
    report.save(tmp_path / "run.json", run)
    with pytest.raises(InputError, match="is damaged"):
        report.load_outline(tmp_path / "run.json")


def test_unknown_caps_and_use_of_cores_are_not_taken_for_none():
    known = report.load(SECOND_RELEASE / "baseline.json")
    known["servers"][0] |= {"caps": {"batch_size": 1}, "took_cores": True}
    unknown = copy.deepcopy(known) | {"started": 1}
    del unknown["servers"][0]["caps"], unknown["servers"][0]["took_cores"]
    report.upgrade(unknown)
    assert judged(unknown, known) == judged(known, unknown) == (0, [])

    unknown["servers"][0] |= {"caps": {}, "took_cores": None}
    assert judged(unknown, known) == (1, ["selected"])
    assert judged(known, unknown) == (2, [])


def test_a_new_report_lacks_no_key(runs):
    runs.write("def test_it(): assert False")
    _, run = runs.report()
    assert run == json.loads((runs.pytester.path / "report.json").read_text())
    assert (run["tests"][0]["leaks"], run["tests"][0]["vectors"]) == ([], {})


def test_a_troubled_run_of_the_first_release_is_shown_and_judged(tmp_path):
    path = FIRST_RELEASE
    run = report.load(path)
    assert main(["report", str(path), "-o", str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text()
    assert all(test["id"] in page for test in run["tests"] if test["neuron"])

    later = run | {"started": run["started"] + 1}
    # One of its servers failed to load for the host's sake, and that excuses nothing.
    assert judged(run, later) == (2, ["failing"])
    assert "fails in both runs: assert 1 == 2" in not_judged(run, later)


def test_the_documentation_names_every_field():
    kinds = [kind for kind in vars(records).values() if typing.is_typeddict(kind)]
    fields = {name for kind in kinds for name in kind.__annotations__}
    named = re.findall(r"`(\w+)`", (CHECKOUT / "docs/reference/report.md").read_text())
    assert "load_seconds" in fields
    assert fields <= set(named)


def test_a_small_report_takes_little_memory():
    sample()
    tracemalloc.start()
    try:
        sample()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10_000_000


def test_keys_of_a_later_release_are_kept(tmp_path):
    run = sample() | {"later": [1.5]}
    run["tests"][0]["later"] = {"a": None}
    report.save(tmp_path / "run.json", run)
    assert report.load(tmp_path / "run.json") == run


def test_text_that_is_not_unicode_is_read_back(tmp_path):
    run = sample()
    run["tests"][0]["outputs"] = {"\udc80": "\ud83d"}
    report.save(tmp_path / "run.json", run)
    assert report.load(tmp_path / "run.json") == run


@pytest.mark.slow
def test_a_run_under_xdist_records_everything(runs):
    runs.write(
        """
        @pytest.mark.neuron_server(VLLM("m", batch_size=2))
        def test_it(neuron_server, request):
            neuron_server.record_outputs(["Hi", "Hi"], max_tokens=2)
            neuron_server.benchmark(max_tokens=1, requests=2, name="tiny")
            values = {"accuracy": 0.5, "note": "text", "nan": float("nan")}
            request.node.user_properties += values.items()

        @pytest.mark.xfail
        def test_expected(): assert False
        """
    )
    _, run = runs.report("-n2")
    test, expected = sorted(run["tests"], key=lambda test: not test["neuron"])
    (server,) = run["servers"]
    assert (test["outcome"], expected["outcome"], test["metrics"]) == (
        "passed",
        "xfailed",
        {"accuracy": 0.5},
    )
    assert (list(test["outputs"]), len(test["benchmarks"]["tiny"]["latency"])) == (
        ["Hi", "Hi #2"],
        2,
    )
    assert (test["servers"], test["cores"], test["release"]) == ([server["id"]], [0, 1], "free")
    assert (server["asked"], server["selected"]["batch_size"], server["cache"]) == (
        {"batch_size": 2},
        2,
        "compiled",
    )
    assert {"starting", "serving", "stopping", "releasing"} <= server["phases"].keys()
    activities = [segment["activity"] for segment in run["timeline"]]
    assert activities == ["waiting", "loading", "testing", "releasing"]


def test_where_the_time_went():
    def segment(activity, cores, start, end):
        return {"activity": activity, "cores": cores, "start": start, "end": end}

    timeline = [segment("loading", [0, 1], 0, 2), segment("testing", [0, 1], 2, 5)]
    timeline += [segment("waiting", [0, 1, 2, 3], 1, 5), segment("testing", [0, 1, 2, 3], 5, 10)]
    used = usage.shares({"hosts": [{"cores": [0, 1, 2, 3]}], "timeline": timeline})
    assert used.shares == {
        "testing": 0.65,
        "loading": 0.1,
        "releasing": 0,
        "waiting": 0.2,
        "idle": 0.05,
    }


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (FORMAT_1.read_text()[:200], "is damaged, or is not JSON"),
        ("", "is damaged"),
        ('{"tests": []}', "is not a report"),
        ("[" * 100_000, "is damaged"),
        (json.dumps(sample() | {"format": 2}), "has format 2.*upgrade"),
        (json.dumps(sample() | {"tests": [{"id": "a"}]}), r"missing.*`outcome`.*tests\[0\]"),
        (
            json.dumps(sample() | {"started": float("nan")}),
            "is damaged.*started",
        ),
        (json.dumps(sample() | {"started": 1e305}), "is damaged.*started"),
        (json.dumps(sample() | {"started": 10**400}), "is damaged.*started"),
        (json.dumps(sample() | {"started": True}), "is damaged.*started"),
        (json.dumps(sample() | {"tests": [3], "servers": "a"}), r"is damaged.*tests\[0\]"),
    ],
    ids=range(11),
)
def test_a_damaged_foreign_or_newer_report(tmp_path, capsys, text, complaint):
    (tmp_path / "new.json").write_text(text)
    assert main(["compare", str(FORMAT_1), str(tmp_path / "new.json")]) == 2
    assert re.search(complaint, capsys.readouterr().err)


def test_an_output_never_overwrites_an_input(tmp_path):
    (run := tmp_path / "run.json").write_text(FORMAT_1.read_text())
    assert main(["report", str(run), "-o", str(run)]) == 2
    assert run.read_text() == FORMAT_1.read_text()


def test_names_and_logs_stay_text_in_every_output(tmp_path, capsys, monkeypatch):
    run = sample()
    run["tests"][0] |= {"id": HOSTILE, "outcome": "failed", "message": HOSTILE}
    run["servers"][0]["name"] = run["timeline"][0]["label"] = run["hosts"][0]["driver_version"] = (
        HOSTILE
    )
    run["warnings"] = [HOSTILE]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "new.json").write_text(json.dumps(run), "utf-16")

    assert main(["compare", str(FORMAT_1), "new.json", "--markdown", "summary.md"]) == 1
    assert "\x1b" not in capsys.readouterr().out
    markdown = (tmp_path / "summary.md").read_text()
    assert markdown.startswith("## Neuron gate: REGRESSION: 2 findings (simulated)")
    assert not re.search(r"[<`@\[\x1b]|^# e|://", markdown, re.MULTILINE)

    assert main(["report", "new.json", "--base", str(FORMAT_1), "-o", "page.html", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["comparison"]["verdict"] == "regression"
    tags, texts = [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert not {name for name, _ in tags} & {"script", "img", "link", "a"}
    assert any(name == "rect" for name, _ in tags)
    assert any(text.startswith("<script>alert(1)</script>") for text in texts)


def test_any_kind_of_number_is_a_metric_and_a_repeated_one_is_numbered(runs):
    runs.write(
        """
        import decimal, fractions
        class Float64(float): pass

        def test_it(record_property):
            for value in Float64(0.25), fractions.Fraction(1, 2), decimal.Decimal(2), True, "3":
                record_property("x", value)
        """
    )
    assert runs.report()[1]["tests"][0]["metrics"] == {"x": 0.25, "x #2": 0.5, "x #3": 2}
