"""`pytest-neuron bisect --between`, with the real gate. Stored reports play the runs."""

import contextlib
import io
import itertools
import json
import re
from pathlib import Path

import pytest
from support.packaged import archive_of, wheel
from support.reports import BATCH, SPEED, sample, slow_down, timings

from pytest_neuron.cli import bisect as command
from pytest_neuron.cli.gate import Gate
from pytest_neuron.cli.main import main
from pytest_neuron.errors import EngineError
from pytest_neuron.gate.report import save
from pytest_neuron.util.locking import locked

ENDS = ["--good=vllm=v0", "--bad=vllm=v8"]
LINE = [*ENDS, *(f"--between=v{number}" for number in range(1, 8))]


class World:
    """Plays the runs, and the engine that knows the images' ids."""

    def __init__(self):
        self.runs = []
        self.ids = {f"v{number}": f"sha256:{number}" for number in range(9)}
        self.behave = lambda report, version: None
        self._clock = itertools.count(1)

    def run(self, gate, side, stem, flags):
        image = gate._images[side][0].partition("=")[2]
        only = [flag.partition("=")[2] for flag in flags if flag.startswith("--neuron-only")]
        self.runs.append((image, only))
        report = sample()
        report["started"] += next(self._clock)
        for server in report["servers"]:
            server |= {"image": image, "image_id": self.ids[image]}
        timings(report).update(latency=[0.1] * 20, first_token=[], per_token=[])
        self.behave(report, int(image[1:]))
        report["tests"] = [test for test in report["tests"] if not only or test["id"] in only]
        used = {key for test in report["tests"] for key in test["servers"]}
        report["servers"] = [server for server in report["servers"] if server["id"] in used]
        save(stem.with_suffix(".json"), report)
        return 0

    def id_of(self, image):
        return self.ids.get(image)

    def remove_leftovers(self):
        return []

    def close(self):
        pass


@pytest.fixture
def world(tmp_path, monkeypatch):
    world = World()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Gate, "_pytest", lambda *args: world.run(*args))
    monkeypatch.setattr(command, "TrialImages", lambda: world)
    return world


@pytest.fixture
def bisect(world, capsys):
    """Gives the exit code and the last line, and keeps all that was printed."""

    def run(*words):
        code = main(["bisect", *(words or LINE)])
        run.out, run.err = capsys.readouterr()
        return code, run.out.strip().rpartition("\n")[2]

    return run


def crash(report, line="RuntimeError: no kernel for op 12", category=None):
    test = report["tests"][BATCH]
    test |= {"outcome": "error", "message": "LoadError: exited with code 1", "category": category}
    diagnosis = {"cause": None, "category": category, "evidence": line, "remedy": ""}
    failed = report["servers"][0] | {"id": "failed", "load_seconds": None, "diagnosis": diagnosis}
    report["servers"].append(failed)
    test["servers"] = ["failed"]


def crashes_from(first, but=None):
    """`but` has another crash's arguments for some versions."""

    def behave(report, version):
        if version in (but or {}):
            crash(report, **but[version])
        elif version >= first:
            crash(report, f"[pid {version}] RuntimeError: no kernel")

    return behave


@pytest.mark.parametrize("first", [1, 5, 8])
def test_it_names_the_first_bad_image_and_reruns_only_the_test_with_the_finding(
    world, bisect, first
):
    world.behave = crashes_from(first)
    assert bisect() == (0, f"culprit: v{first}")
    assert world.runs[:2] == [("v0", []), ("v8", [])]
    assert [only for _, only in world.runs[2:]] == [[sample()["tests"][BATCH]["id"]]] * 8
    assert [image for image, _ in world.runs[-2:]] == [f"v{first}", f"v{first - 1}"]


@pytest.mark.parametrize("other", [{"line": "ImportError: x"}, {"category": "infrastructure"}])
def test_an_image_that_fails_otherwise_is_skipped(world, bisect, other):
    world.behave = crashes_from(7, but={4: other})
    assert bisect() == (0, "culprit: v7")
    assert "skip: another finding" in bisect.err


def test_lines_that_differ_only_in_their_ranks_and_counts_are_the_same_finding(world, bisect):
    line = "[rank 1] it died [3 times]\n[rank 2] it died\nKeyError: x"
    same = {"line": "[rank 0] it died\nKeyError: x"}
    other = {"line": "[rank 0] it died\nImportError: y"}
    world.behave = crashes_from(9, but={8: {"line": line}, 6: same, 5: same, 4: other})
    assert "one of v4, v5;" in bisect()[1]


def test_a_crash_is_the_same_whichever_of_its_streams_was_read_first(world, bisect):
    wrappers = [
        "(EngineCore_DP0 pid=7) ERROR [core.py:1] EngineCore failed to start.",
        "RuntimeError: Engine core initialization failed. See root cause above.",
    ]

    def behave(report, version):
        wrappers.reverse()
        if version >= 4:
            error = "KeyError: x" if version > 5 else "ImportError: y"
            crash(report, "\n".join([error, *wrappers]))
            name = report["servers"][-1]["name"]
            report["tests"][BATCH]["message"] = f"LoadError: {name} gave up: {wrappers[0]}"

    world.behave = behave
    assert "one of v4, v5, v6;" in bisect()[1]


def test_the_search_for_a_crash_spends_no_run_on_a_slowdown_that_it_hides(world, bisect):
    def behave(report, version):
        slow_down(report, 3 if version >= 2 else 1)
        if version >= 5:
            report["tests"][SPEED] |= {"outcome": "failed", "message": "no", "benchmarks": {}}

    world.behave = behave
    assert bisect() == (0, "culprit: v5")
    assert len(world.runs) == 10


def test_a_request_that_fails_on_another_exception_is_another_finding(world, bisect):
    def behave(report, version):
        logged = "KeyError: x" if version >= 7 else "ImportError: y"
        if version in (4, 7, 8):
            failure = {"outcome": "failed", "message": "HTTP 500", "logged_exception": logged}
            report["tests"][BATCH] |= failure

    world.behave = behave
    assert bisect() == (0, "culprit: v7")
    assert "HTTP 500; ImportError: y" in bisect.err


def test_a_skip_beside_the_first_bad_image_leaves_it_open(world, bisect):
    world.behave = crashes_from(5, but={4: {"line": "ImportError: x"}})
    assert bisect(*LINE, "--json")[0] == 2
    answer = json.loads(bisect.out)
    assert (answer["found"], answer["suspects"]) == (False, ["v4", "v5"])


def test_a_finding_that_the_culprit_lacks_is_listed(world, bisect):
    def behave(report, version):
        if version >= 2:
            report["tests"][BATCH] |= {"outcome": "failed", "message": "early"}
        if version >= 6:
            report["tests"][SPEED] |= {"outcome": "failed", "message": "late"}

    world.behave = behave
    assert bisect() == (0, "culprit: v2")
    explained, unexplained = bisect.out.splitlines()[:2]
    assert (explained[:10], explained[-5:]) == ("explained:", "early")
    assert (unexplained[:14], unexplained[-4:]) == ("not explained:", "late")


def test_a_finding_that_needs_the_other_tests_is_sought_in_the_whole_suite(world, bisect):
    world.behave = lambda report, version: version > 2 and not world.runs[-1][1] and crash(report)
    assert bisect() == (0, "culprit: v3")


@pytest.mark.parametrize(
    ("crashes", "why"),
    [
        (lambda run, version: False, "v8 passes the gate"),
        (lambda run, version: run == 2, "v8 did not show the same finding twice"),
        (lambda run, version: version == 8 or run == 5, "v0 was not good"),
        # By chance, in the search's first trial.
        (lambda run, version: version == 8 or run == 6, "v4 was not bad"),
        # The host breaks for good.
        (lambda run, version: version == 8 or run >= 6, "v0 was not good"),
    ],
)
def test_a_finding_that_does_not_follow_the_image_names_no_culprit(world, bisect, crashes, why):
    world.behave = lambda report, version: crashes(len(world.runs), version) and crash(report)
    code, last = bisect()
    assert code == 2
    assert last.startswith(f"can't tell: {why}")


def test_a_slowdown_is_measured_against_fresh_baselines_so_a_busy_moment_misleads_nothing(
    world, bisect
):
    def behave(report, version):
        is_busy = version == 4 and [image for image, _ in world.runs].count("v4") == 1
        slow_down(report, 3 if version >= 6 or is_busy else 1)

    world.behave = behave
    assert bisect() == (0, "culprit: v6")
    images = [image for image, _ in world.runs]
    assert images[images.index("v4") - 1] == "v0"
    assert images.count("v6") >= 8


def test_a_trial_whose_speed_was_not_judged_is_not_good(world, bisect):
    def behave(report, version):
        slow_down(report, 3 if version >= 4 else 1)
        if version == 4:
            timings(report)["latency"] = []

    world.behave = behave
    assert bisect() == (
        2,
        "can't tell: the first bad image is one of v4, v5; all but the last were skipped",
    )


@pytest.fixture
def interrupted(world, bisect):
    def behave(report, version):
        if len(world.runs) == 7:
            raise KeyboardInterrupt
        crashes_from(5)(report, version)

    world.behave = behave
    assert bisect() == (2, "")
    assert "run the same command again" in bisect.err
    world.behave = crashes_from(5)
    world.runs.clear()


def test_it_goes_on_after_ctrl_c_but_not_after_its_end(world, bisect, interrupted):
    assert bisect() == (0, "culprit: v5")
    assert [image for image, _ in world.runs] == ["v6", "v5", "v5", "v4"]
    assert bisect() == (0, "culprit: v5")
    assert len(world.runs) == 4 + 10


@pytest.mark.parametrize("change", ["v0", "v4", "arguments", "policy", "variable", "journal"])
def test_it_starts_afresh_after_a_change(world, bisect, interrupted, monkeypatch, change):
    more = []
    if change in world.ids:
        world.ids[change] = "sha256:rebuilt"
    elif change == "arguments":
        more = ["--", "-x"]
    elif change == "policy":
        Path("policy.yaml").write_text("slowdown: 50%")
        more = ["--policy=policy.yaml"]
    elif change == "variable":
        monkeypatch.setenv("PYTEST_NEURON_DEVICES", "0")
    else:
        next(Path("neuron-bisect").glob("*.json")).write_text('{"imag')
    assert bisect(*LINE, *more) == (0, "culprit: v5")
    assert len(world.runs) == 10


def test_another_command_loses_no_trial_and_no_progress(world, bisect, interrupted):
    reports = {path: path.read_text() for path in Path("neuron-bisect").glob("trials/*/*.json")}
    assert bisect(*LINE, "--", "-x") == (0, "culprit: v5")
    assert "the unfinished bisect here had other arguments" in bisect.err
    assert bisect() == (0, "culprit: v5")
    assert len(world.runs) == 10 + 4
    assert reports == {path: path.read_text() for path in reports} != {}


def no_engine():
    raise EngineError("no Docker engine answers")


def test_an_outage_of_the_engine_loses_no_progress(world, bisect, interrupted, monkeypatch):
    with monkeypatch.context() as outage:
        outage.setattr(command, "TrialImages", no_engine)
        outage.setattr(world, "behave", lambda report, _: crash(report, category="infrastructure"))
        assert bisect()[0] == 2
    assert "the same command goes on" in bisect.err
    world.runs.clear()
    assert bisect() == (0, "culprit: v5")
    assert len(world.runs) == 4


def test_an_outage_in_the_last_check_is_named_and_loses_no_progress(world, bisect):
    def behave(report, version):
        if len(world.runs) == 10:
            crash(report, "the engine is down", category="infrastructure")
        else:
            crashes_from(5)(report, version)

    world.behave = behave
    assert re.match("can't tell: v4 could not be judged: .*the engine is down", bisect()[1])
    assert bisect() == (0, "culprit: v5")
    assert len(world.runs) == 10 + 2


def test_it_goes_on_where_a_cluster_knows_images_by_other_ids(world, bisect, request, monkeypatch):
    world.ids = {name: name for name in world.ids}
    monkeypatch.setattr(world, "id_of", lambda image: "sha256:local")
    request.getfixturevalue("interrupted")
    assert bisect() == (0, "culprit: v5")
    assert len(world.runs) == 4


def test_a_tag_that_moves_meanwhile_ends_it(world, bisect):
    def behave(report, version):
        crashes_from(5)(report, version)
        if version == 5:
            world.ids["v5"] = "sha256:rebuilt"

    world.behave = behave
    assert bisect() == (2, "can't tell: v5 became another image during the bisect; run it again")


def test_only_packages_need_an_engine(world, bisect, monkeypatch):
    monkeypatch.setattr(command, "TrialImages", no_engine)
    assert bisect(*ENDS, "--packages")[0] == 2
    assert "--packages builds images, but no Docker engine answers" in bisect.err
    assert not world.runs
    world.behave = crashes_from(5)
    assert bisect() == (0, "culprit: v5")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--good=v0", "--bad=v8", "--packages"], "is not NAME=IMAGE"),
        (["--good=vllm=v0", "--bad=tgi=v8", "--packages"], "give both one NAME"),
        ([*LINE, "--good=tgi=v1"], "give --good and --bad once"),
        ([*LINE, "--between=vllm=v8"], "v8 is named twice"),
        ([*ENDS, "--between=v1,v2"], "--between takes one image"),
        ([*ENDS, "--between="], "--between takes one image"),
        ([*LINE, "--policy=absent.yaml"], "can't read the policy file"),
        ([*LINE, "--out=."], "has other files in it"),
        ([*LINE, "--out=trials/mine.txt"], "--out needs a folder"),
        ([*LINE, "--out=trials"], "another bisect is using"),
        ([*LINE, "--", "--neuron-report=mine.json"], "drop --neuron-report"),
    ],
)
def test_bad_arguments_are_refused_before_any_run(world, bisect, words, complaint):
    Path("trials").mkdir()
    Path("trials/mine.txt").touch()
    Path("bisect.json").touch()
    with locked("trials", timeout=0):
        assert bisect(*words)[0] == 2
    assert complaint in bisect.err
    assert not world.runs
    assert Path("trials/mine.txt").exists()


class Engine(World):
    """Has two images of files. A trial's image is v8's twin if `is_bad` holds for its mix."""

    def __init__(self, good, bad, is_bad):
        super().__init__()
        self.files = {"sha256:0": good, "sha256:8": bad}
        self.ids |= {image_id: image_id for image_id in self.files}
        self.is_bad = is_bad
        self.behave = crashes_from(5, but={4: {"line": "ImportError: x"}})

    def files_of(self, image):
        return io.BytesIO(archive_of(self.files[image]))

    def config_of(self, image):
        return {"Env": []}

    def built(self, base, delete, prune, archive, config):
        verdict = self.is_bad(b"".join(archive))
        return contextlib.nullcontext({True: "v5", False: "v1", None: "v4"}[verdict])


@pytest.mark.parametrize(
    ("is_bad", "code", "last"),
    [
        (
            lambda mix: b"serve.sh" in mix,
            2,
            "can't tell: no package explains it; it comes with the remainder: "
            "1 file of no package (/serve.sh)",
        ),
        (
            lambda mix: b"a-2" in mix and (b"b-2" in mix or None),
            0,
            "culprit: a 1 -> 2 and b 1 -> 2; this may not be the smallest set, "
            "since smaller ones were skipped",
        ),
        (lambda mix: False, 2, "can't tell: the mix with a, b, 1 file of no package (/serve.sh) "),
        # Every new image has it, as when only the good one's cache is warm.
        (lambda mix: True, 2, "can't tell: the mix with no change was not good"),
    ],
)
def test_the_last_line_says_how_far_the_packages_explain_it(
    bisect, monkeypatch, is_bad, code, last
):
    good, bad = (wheel("/site", "a", one) | wheel("/site", "b", one) for one in "12")
    engine = Engine(good, bad | {"/serve.sh": ""}, is_bad)
    monkeypatch.setattr(Gate, "_pytest", lambda *args: engine.run(*args))
    monkeypatch.setattr(command, "TrialImages", lambda: engine)
    outcome = bisect(*ENDS, "--packages")
    assert (outcome[0], outcome[1][: len(last)]) == (code, last)
