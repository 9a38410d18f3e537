"""`pytest-neuron gate`: runs a suite on two sets of images, and gives one verdict."""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

from pytest_neuron.cli.children import wait_for
from pytest_neuron.cli.compare import add_evidence, as_data, history_from, policy_from, write
from pytest_neuron.cli.outcome import CANT_JUDGE, WELL, Outcome
from pytest_neuron.core.records import Report
from pytest_neuron.errors import InputError
from pytest_neuron.gate import page, tables
from pytest_neuron.gate import report as report_file
from pytest_neuron.gate.again import BASELINE, CANDIDATE, measure_again
from pytest_neuron.gate.compare import compare
from pytest_neuron.gate.history import add_to_history
from pytest_neuron.gate.result import VERDICT_FILE, Comparison
from pytest_neuron.util.ranges import count

# pytest's exit codes for a run that reached its end. Failed tests are for the verdict to weigh.
_RAN = (0, 1)


def gate(arguments: argparse.Namespace) -> Outcome:
    """Runs the whole gate, or the one step that `--step` names."""
    _check(arguments)
    images = {BASELINE: arguments.baseline, CANDIDATE: arguments.candidate}
    run = Gate(arguments.out, images, arguments.pytest_args, arguments.policy, arguments.history)
    if arguments.json:
        # Standard output holds the verdict alone.
        run.pytest_output = sys.stderr
    if arguments.step == "judge":
        return run.judge()

    sides = [BASELINE, CANDIDATE]
    if arguments.step:
        sides = [arguments.step]
    for side in sides:
        obstacles = run.try_side(side)
        if obstacles:
            return run.give_up(*obstacles)
    if arguments.step:
        return Outcome(WELL, "", {"report": str(run.report_of(arguments.step))})
    run.measure_again()
    return run.judge()


def _check(arguments: argparse.Namespace) -> None:
    if not arguments.step and not (arguments.baseline and arguments.candidate):
        raise InputError("gate needs --baseline and --candidate, such as --baseline vllm=IMAGE")
    check_orders(arguments.baseline + arguments.candidate, arguments.pytest_args)
    if arguments.history and arguments.history.resolve() == arguments.out.resolve():
        raise InputError("a history holds only earlier reports; give --out another folder")


def check_orders(pairs: list[str], pytest_args: list[str]) -> None:
    """Refuses images and arguments with which no gate can run."""
    for pair in pairs:
        name, _, image = pair.partition("=")
        if not name.strip() or not image.strip():
            raise InputError(f"{pair!r} is not NAME=IMAGE, such as vllm=IMAGE")
    if any(word.partition("=")[0] == "--neuron-report" for word in pytest_args):
        raise InputError("the gate names its own reports; drop --neuron-report, and see --out")


class Gate:
    """One night's gate, and the folder that holds all that it writes."""

    def __init__(
        self,
        out: Path,
        images: dict[str, list[str]],
        pytest_args: list[str],
        policy: Path | None,
        history: Path | None = None,
    ) -> None:
        self._out = out.absolute()
        self._history = history
        self._images = images
        self._pytest_args = pytest_args
        self.pytest_output: TextIO | None = None
        # The ids of the tests to run. With none, it is the whole suite.
        self.only: list[str] = []
        self.before_each_run: Callable[[str], None] = _say
        self._repeats = 0
        self._summary = self._out / "summary.md"
        self._page = self._out / "report.html"

        _make_folder("--out", self._out)
        # An earlier night's verdict must not stand in for this one's.
        _remove(self._summary, self._page, self._out / VERDICT_FILE)
        # These fail now, and not after hours of tests.
        self.policy = policy_from(policy)
        if self._history:
            _make_folder("--history", self._history)

    def report_of(self, side: str) -> Path:
        return self._out / f"{side}.json"

    def try_side(self, side: str) -> list[str]:
        """Runs one side, and says why if that gave nothing to judge."""
        status = self.run_side(side)
        if status not in _RAN:
            return [f"pytest ended the {side} run with exit code {status}", *self.problems_of(side)]
        if not self.report_of(side).exists():
            return [f"pytest ran no tests for the {side}; check the arguments after --"]
        return []

    def run_side(self, side: str) -> int:
        """Runs the suite on one side's images, and gives pytest's exit code."""
        _remove(self.report_of(CANDIDATE), self._out / "measured-again")
        # A candidate's step must know which images it replaces.
        remembered = self._out / "baseline-images.txt"
        if side == BASELINE:
            write(remembered, "\n".join(self._images[BASELINE]))
        elif not self._images[BASELINE] and remembered.exists():
            self._images[BASELINE] = remembered.read_text().splitlines()
        self.before_each_run(f"running the {side}")
        only = [f"--neuron-only={test}" for test in self.only]
        return self._pytest(side, self._out / side, ["--neuron-require", *only])

    def problems_of(self, side: str) -> list[str]:
        """Gives what a run that was cut short said of itself."""
        try:
            problems = report_file.load(self.report_of(side))["problems"]
        except InputError:
            return []
        return [text for text in problems if not text.startswith(report_file.UNMET)]

    def measure_again(self) -> None:
        """Adds rounds of the benchmarks that are unsettled to both reports."""
        base = report_file.load(self.report_of(BASELINE))
        new = report_file.load(self.report_of(CANDIDATE))

        def judge() -> Comparison:
            return compare(base, new, self.policy, history_from(self._history, new))

        if measure_again(base, new, judge, self._run_round):
            report_file.save(self.report_of(BASELINE), base)
            report_file.save(self.report_of(CANDIDATE), new)

    def _run_round(self, side: str, tests: list[str]) -> Report | str:
        self.before_each_run(f"measuring the {side} again: {count(len(tests), 'test')}")
        self._repeats += 1
        stem = self._out / "measured-again" / f"{self._repeats}-{side}"
        status = self._pytest(side, stem, [f"--neuron-only={test}" for test in tests])
        if status not in _RAN:
            return f"pytest ended with exit code {status}"
        return report_file.load(stem.with_suffix(".json"))

    def judge(self) -> Outcome:
        """Gives the verdict as the command's outcome."""
        result = self.verdict()
        text = f"{tables.as_text(result)}\n\nwrote {self._summary} and {self._page}"
        return Outcome(result.exit_code, text, as_data(result))

    def verdict(self) -> Comparison:
        """Compares the two reports, writes the summary and the page, and adds to the history."""
        base = report_file.load(self.report_of(BASELINE))
        new = report_file.load(self.report_of(CANDIDATE))
        history = history_from(self._history, new)
        result = compare(base, new, self.policy, history)
        add_evidence(result, (base, self.report_of(BASELINE)), (new, self.report_of(CANDIDATE)))
        write(self._summary, tables.as_markdown(result, self._out))
        write(self._page, page.render(new, result, history, base, self._out))
        write(self._out / VERDICT_FILE, json.dumps(as_data(result), indent=2))
        if self._history:
            add_to_history(self._history, base, new, result)
        return result

    def give_up(self, *reasons: str) -> Outcome:
        """Ends a night on which there is nothing to compare."""
        result = Comparison(simulated=False, doubts=list(reasons))
        write(self._summary, tables.as_markdown(result))
        return Outcome(CANT_JUDGE, tables.as_text(result), as_data(result))

    def _pytest(self, side: str, stem: Path, flags: list[str]) -> int:
        report = stem.with_suffix(".json")
        logs = stem.with_name(f"{stem.name}-logs")
        _remove(report, logs)
        words = [*flags, f"--neuron-report={report}", f"--neuron-log-dir={logs}"]
        orders = {"baseline": self._images[BASELINE], "own": self._images[side]}
        words += [f"--neuron-gate={json.dumps(orders)}"]
        words += [f"--neuron-image={pair}" for pair in self._images[side]]
        return _run_pytest([*words, *self._pytest_args], self.pytest_output)


def _run_pytest(words: list[str], output: TextIO | None) -> int:
    with subprocess.Popen([sys.executable, "-m", "pytest", *words], stdout=output) as child:
        return wait_for(child)


def _make_folder(option: str, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{option} needs a folder; can't make {folder}: {error.strerror}"
        ) from None


def _remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _say(text: str) -> None:
    print(f"pytest-neuron: {text}", file=sys.stderr, flush=True)
