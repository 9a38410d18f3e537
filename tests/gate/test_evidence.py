"""Each finding leads to an error, to logs, and to a command."""

import html
import json
import re
import shlex
from pathlib import Path
from urllib.parse import unquote

import pytest
from support.reports import BATCH, SPEED, fail, give_log, slow_down

from pytest_neuron.cli.main import main
from pytest_neuron.gate import page, rounds
from pytest_neuron.gate.evidence import StoredRun
from pytest_neuron.gate.report import load, save
from pytest_neuron.plugin.report.repeat import RepeatCommands

COMMAND = "python -m pytest 'a.py::t[<b>  ``` | *]' " + "-x " * 200


def test_every_output_has_the_error_the_logs_and_the_command(base, new, tmp_path, capsys):
    gate = tmp_path / "a (gate)"
    logs = [give_log(new, gate, "candidate"), give_log(base, gate, "baseline")]
    fail(new)
    new["tests"][BATCH] |= {"logged_exception": "KeyError: '<u>'", "repeat": COMMAND}
    files = [str(gate / "base.json"), str(gate / "new.json")]
    save(Path(files[0]), base)
    save(Path(files[1]), new)

    assert main(["compare", *files, f"--markdown={tmp_path}/summary.md"]) == 1
    text = capsys.readouterr().out
    assert main(["report", files[1], "--base", files[0], "-o", f"{tmp_path}/page.html"]) == 1
    markdown = (tmp_path / "summary.md").read_text()
    shown = (tmp_path / "page.html").read_text()

    assert all(str(log) in text for log in logs)
    for links in (re.findall(r"\]\((\S+)\)", markdown), re.findall('href="([^#"]+)"', shown)):
        assert [tmp_path / unquote(link) for link in links] == logs
    for output in (text, markdown, html.unescape(shown)):
        assert "KeyError: '<u>'" in output
        assert COMMAND in output
    assert f"````sh\n{COMMAND}\n````" in markdown
    assert "<u>" not in shown


def test_the_page_has_both_dates(base, new):
    base["started"] = 86400 * 365
    new["started"] = 1e200
    shown = page.render(new, None, base=base)
    assert "run of 9999-12-31 23:59 UTC" in shown
    assert "1971-01-01 00:00 UTC" in shown


def test_an_added_round_s_logs_belong_to_its_test(base, new, tmp_path):
    slow_down(new, 2)
    base["servers"][0]["id"] = base["tests"][SPEED]["servers"][0] = "0123456789ab.1.1"
    first = give_log(new, tmp_path, "candidate")
    again = give_log(base, tmp_path / "measured-again", "1-candidate")
    name = new["tests"][SPEED]["id"]
    rounds.add_rounds(new, base, [name])
    save(tmp_path / "new.json", new)
    run = StoredRun("candidate", load(tmp_path / "new.json"), tmp_path / "new.json")
    found = [(run.folder_of(used.server), used.is_again) for used in run.used_by(name)]
    assert found == [(first.parent, False), (again.parent, True)]


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("tests -n auto --dist=load --junitxml j.xml -p no:doctest", "-p no:doctest"),
        ("-n4 --neuron-update-references --neuron-report r.json -m slow tests", "-m slow"),
        ("tests --ignore tests --neuron-image a=b --neuron-keep", "--ignore tests"),
        ("-x tests --override-ini=api_key=hunter22 -o MY_TOKEN=hunter22", None),
    ],
)
def test_a_command_keeps_the_options_that_a_test_may_need(pytester, given, kept):
    pytester.mkdir("tests")
    commands = RepeatCommands(pytester.parseconfig(*given.split()), {"vllm": "a", "tgi": "b"})
    command = commands.of_test("tests/a.py::t", {"a"}, ())
    assert "hunter22" not in command
    if kept:
        start = "python -m pytest tests/a.py::t --neuron-require --neuron-image=vllm=a"
        assert command == f"{start} {kept}"


@pytest.mark.slow
def test_a_command_passes_only_if_its_test_does(runs, monkeypatch):
    runs.write(
        """
        @pytest.mark.neuron_server(TGI("a/b"))
        def test_by_kind(neuron_server): pass

        @pytest.mark.neuron_server(TGI("a/b", image="old"))
        @pytest.mark.parametrize("turn", [1, 2])
        def test_by_name(neuron_server, turn):
            if "SKIP" in os.environ:
                pytest.skip()
        """
    )
    _, report = runs.report("--neuron-image=tgi=new", "--neuron-image=old=new")
    command = shlex.split(report["tests"][-1]["repeat"])[3:]
    assert runs.pytester.runpytest(*command).ret == 0
    monkeypatch.setenv("SKIP", "")
    result = runs.pytester.runpytest(*command)
    result.assert_outcomes(skipped=1)
    assert result.ret == 1


@pytest.mark.slow
def test_each_command_runs_its_own_test_and_holds_no_secret(runs, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "planted-token")
    runs.pytester.makeini("[pytest]")
    runs.write(
        """
        @pytest.mark.xdist_group("g")
        @pytest.mark.parametrize("text", ["it's $(x) *", "a::b[c]@d", "\\n\u00e9", "planted-token"])
        def test_odd(text): pass
        """,
        name="sub/test_it",
    )
    monkeypatch.chdir("sub")
    runs.run("-n1", "--dist=loadgroup", "--neuron-report=all.json", "test_it.py")
    *tests, secret = load(Path("all.json"))["tests"]
    assert shlex.split(secret["repeat"])[3] == "test_it.py::test_odd"
    assert len(tests) == 3
    for test in tests:
        runs.pytester.runpytest(*shlex.split(test["repeat"])[3:], "--neuron-report=one.json")
        ran = json.loads(Path("one.json").read_text())["tests"]
        assert [one["id"] for one in ran] == [test["id"].removesuffix("@g")]
