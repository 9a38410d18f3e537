"""`pytest-neuron compare` and `pytest-neuron report`."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path

from pytest_neuron.cli.outcome import WELL, Outcome
from pytest_neuron.core.records import Report
from pytest_neuron.errors import InputError
from pytest_neuron.gate import compare as comparing
from pytest_neuron.gate import page, tables
from pytest_neuron.gate.again import BASELINE, CANDIDATE
from pytest_neuron.gate.evidence import StoredRun, gather
from pytest_neuron.gate.history import History, read_history
from pytest_neuron.gate.policy import Policy
from pytest_neuron.gate.policy import load as load_policy
from pytest_neuron.gate.report import load
from pytest_neuron.gate.result import Comparison
from pytest_neuron.util.files import write_atomically


def compare(arguments: argparse.Namespace) -> Outcome:
    """Judges a candidate's run against a baseline's."""
    if arguments.markdown:
        _refuse_to_overwrite(arguments.markdown, arguments.base, arguments.new, arguments.policy)
    new = load(arguments.new)
    base = load(arguments.base)
    policy = policy_from(arguments.policy)
    result = comparing.compare(base, new, policy, history_from(arguments.history, new))
    add_evidence(result, (base, arguments.base), (new, arguments.new))
    if arguments.markdown:
        write(arguments.markdown, tables.as_markdown(result, arguments.markdown.parent))
    return Outcome(result.exit_code, tables.as_text(result), as_data(result))


def report(arguments: argparse.Namespace) -> Outcome:
    """Writes a run's page, and judges the run if it is given a baseline."""
    _refuse_to_overwrite(arguments.output, arguments.run, arguments.base, arguments.policy)
    run = load(arguments.run)
    history = history_from(arguments.history, run)
    result = None
    base = None
    if arguments.base:
        base = load(arguments.base)
        result = comparing.compare(base, run, policy_from(arguments.policy), history)
        add_evidence(result, (base, arguments.base), (run, arguments.run))
    write(arguments.output, page.render(run, result, history, base, arguments.output.parent))

    lines = [f"wrote {arguments.output}"]
    data: dict[str, object] = {"page": str(arguments.output), "comparison": None}
    exit_code = WELL
    if result:
        lines[0] += f"; {tables.headline(result)}"
        data["comparison"] = as_data(result)
        exit_code = result.exit_code
    if history:
        lines += history.warnings
    return Outcome(exit_code, "\n".join(lines), data)


def add_evidence(result: Comparison, base: tuple[Report, Path], new: tuple[Report, Path]) -> None:
    """Each side is a report, with the file that it was read from."""
    result.evidence = gather(
        result.standing, StoredRun(CANDIDATE, *new), StoredRun(BASELINE, *base)
    )


def policy_from(path: Path | None) -> Policy:
    """Reads `--policy`, or gives the defaults."""
    if path is None:
        return Policy()
    return load_policy(path)


def history_from(folder: Path | None, latest: Report) -> History | None:
    """Reads `--history`, if it was given."""
    if folder is None:
        return None
    return read_history(folder, latest)


def as_data(result: Comparison) -> dict[str, object]:
    """Gives a comparison as `--json` prints it."""
    return {"verdict": result.verdict, **dataclasses.asdict(result)}


def write(path: Path, text: str) -> None:
    """Writes one of the command's outputs."""
    try:
        write_atomically(path, text)
    except OSError as error:
        raise InputError(f"can't write {path}: {error.strerror}") from None


def _refuse_to_overwrite(output: Path, *inputs: Path | None) -> None:
    if any(path and path.resolve() == output.resolve() for path in inputs):
        raise InputError(f"{output} is also an input, and would be overwritten; name another file")
