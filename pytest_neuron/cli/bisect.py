"""`pytest-neuron bisect`: finds the image or the packages that turned the gate red."""

from __future__ import annotations

import argparse
import contextlib
import functools
import hashlib
import json
import os
import signal
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from pytest_neuron.bisection.changes import Change, Difference, Snapshot
from pytest_neuron.bisection.contents import Spool, read_contents
from pytest_neuron.bisection.journal import Journal, open_journal
from pytest_neuron.bisection.search import (
    MOST_TRIALS,
    Culprits,
    Verdict,
    find_boundary,
    find_culprits,
)
from pytest_neuron.bisection.symptoms import describe
from pytest_neuron.cli.bisect_trials import CantTell, Orders, Trial, Trials, say
from pytest_neuron.cli.compare import policy_from
from pytest_neuron.cli.gate import check_orders
from pytest_neuron.cli.outcome import CANT_JUDGE, WELL, Outcome
from pytest_neuron.cli.project import find_project
from pytest_neuron.errors import EngineError, InputError
from pytest_neuron.runtimes.docker.trial_images import TrialImages
from pytest_neuron.util.ranges import count


@dataclass
class _Answer:
    """How a search ended."""

    is_found: bool
    # The last line, after "culprit:" or "can't tell:".
    text: str
    # The images or the changes that it came down to.
    suspects: list[str] = field(default_factory=list)
    is_smallest: bool = False
    # The gate that showed the finding with them.
    proof: Trial | None = None
    # The files of no package, if they are among them.
    other_files: list[str] = field(default_factory=list)


def bisect(arguments: argparse.Namespace) -> Outcome:
    """Confirms both ends, searches between them, and proves the answer."""
    orders = _orders_from(arguments)
    line = _line_of(orders, arguments.between)
    with (
        _stopping_as_on_ctrl_c(),
        _docker(is_needed=arguments.packages) as docker,
        open_journal(arguments.out, _digest_of(orders, line)) as journal,
    ):
        note = journal.resume(lambda image: docker.id_of(image) if docker else None)
        if note:
            say(note)
        trials = Trials(orders, journal)
        try:
            trials.confirm_ends()
            if docker and arguments.packages:
                answer = _search_packages(orders, trials, journal, docker)
            else:
                answer = _search_images(line, trials)
        except CantTell as error:
            answer = _Answer(False, str(error))
        except KeyboardInterrupt:
            say("interrupted; run the same command again to go on")
            raise
        if trials.has_gaps:
            say("not every trial could be judged; the same command goes on from those that were")
        journal.progress.is_finished = not trials.has_gaps
        journal.save()
    return _outcome_of(answer, journal)


def _orders_from(arguments: argparse.Namespace) -> Orders:
    if len(arguments.good) > 1 or len(arguments.bad) > 1:
        raise InputError("give --good and --bad once; name other images with -- --neuron-image=...")
    check_orders(arguments.good + arguments.bad, arguments.pytest_args)
    name, good = _parts_of(arguments.good[0])
    bad_name, bad = _parts_of(arguments.bad[0])
    if name != bad_name:
        raise InputError(f"--good is for {name} and --bad for {bad_name}; give both one NAME")
    policy_from(arguments.policy)
    return Orders(name, good, bad, arguments.pytest_args, arguments.policy)


def _parts_of(pair: str) -> tuple[str, str]:
    name, _, image = pair.partition("=")
    return name.strip(), image.strip()


def _line_of(orders: Orders, between: list[str]) -> list[str]:
    """Gives all the images, from the good one to the bad one."""
    middle = [text.strip().removeprefix(f"{orders.name}=").strip() for text in between]
    for image in middle:
        if len(image.split()) != 1 or "=" in image or "," in image:
            raise InputError(f"--between takes one image, and not {image!r}; repeat it for each")
    line = [orders.good, *middle, orders.bad]
    for image in line:
        if line.count(image) > 1:
            raise InputError(f"{image} is named twice; name each image once")
    return line


def _digest_of(orders: Orders, line: list[str]) -> str:
    """Covers the arguments, and the settings that would change a run as they do."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("PYTEST_NEURON_") or name == "PYTEST_ADDOPTS"
    }
    project = find_project(Path.cwd())
    command = [metadata.version("pytest-neuron"), os.getcwd(), orders.name, line]
    settings = [orders.pytest_args, variables, project, policy_from(orders.policy)]
    text = json.dumps([command, settings], sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()


@contextlib.contextmanager
def _stopping_as_on_ctrl_c() -> Iterator[None]:
    """Has SIGTERM, too, remove the trial image."""
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)


@contextlib.contextmanager
def _docker(is_needed: bool) -> Iterator[TrialImages | None]:
    """A list of images can be searched with no engine, as on a cluster or the simulator."""
    docker = None
    try:
        docker = TrialImages()
    except EngineError as error:
        if is_needed:
            raise InputError(f"--packages builds images, but {error.problem}") from None
    if docker is None:
        yield None
        return
    with contextlib.closing(docker):
        docker.remove_leftovers()
        try:
            yield docker
        finally:
            with contextlib.suppress(EngineError):
                for problem in docker.remove_leftovers():
                    say(problem)


def _search_images(line: list[str], trials: Trials) -> _Answer:
    def trial(place: int) -> Verdict:
        image = line[place]
        return trials.verdict(image, f"{image} ({place} of {len(line) - 2})", image)

    last_good, first_bad = find_boundary(len(line), trial)
    suspects = line[last_good + 1 : first_bad + 1]
    if len(suspects) > 1:
        text = f"the first bad image is one of {', '.join(suspects)}; all but the last were skipped"
        return _Answer(False, text, suspects)
    culprit = line[first_bad]
    proof = trials.confirm(Verdict.BAD, culprit, culprit)
    trials.confirm(Verdict.GOOD, line[last_good], line[last_good])
    say(f"the last good image is {line[last_good]}; --packages can search between the two")
    return _Answer(True, culprit, suspects, is_smallest=True, proof=proof)


def _search_packages(
    orders: Orders, trials: Trials, journal: Journal, docker: TrialImages
) -> _Answer:
    good = _id_that_ran(orders.good, journal, docker)
    bad = _id_that_ran(orders.bad, journal, docker)
    # It has no name, so not even a kill leaves it behind.
    with tempfile.TemporaryFile(dir=journal.trials) as file:
        say(f"reading the files of {orders.good}")
        with docker.files_of(good) as stream:
            before = Snapshot(read_contents(stream), docker.config_of(good))
        say(f"reading the files of {orders.bad}")
        spool = Spool(file, before.contents)
        with docker.files_of(bad) as stream:
            after = Snapshot(read_contents(stream, spool), docker.config_of(bad))
        difference = Difference(before, after, spool)
        changes = difference.changes
        if not changes:
            raise CantTell("the two images have the same files and the same config")
        say(f"the images differ in {count(len(changes), 'change')}:")
        for change in changes:
            say(f"  {change.text}")

        def build(chosen: list[Change]) -> contextlib.AbstractContextManager[str]:
            return docker.built(good, *difference.mix(chosen))

        def trial(members: frozenset[int]) -> Verdict:
            chosen = [changes[place] for place in sorted(members)]
            title = f"{len(chosen)} of {len(changes)} changes: {_listed(chosen)}"
            return trials.verdict(str(sorted(members)), title, functools.partial(build, chosen))

        culprits = find_culprits(len(changes), trial)
        chosen = [changes[place] for place in sorted(culprits.members)]
        title = f"the mix with {_listed(chosen)}"
        proof = trials.confirm(Verdict.BAD, title, functools.partial(build, chosen))
        # Not the good image itself: a mix differs from that in more, such as its cold cache.
        trials.confirm(Verdict.GOOD, "the mix with no change", functools.partial(build, []))
    return _answer_with(chosen, culprits, proof)


def _id_that_ran(image: str, journal: Journal, docker: TrialImages) -> str:
    image_id = journal.progress.images.get(image)
    if image_id is None or docker.id_of(image_id) is None:
        raise CantTell(f"--packages needs tests that run {image} in this host's Docker engine")
    return image_id


def _listed(changes: list[Change]) -> str:
    names = [change.package.name if change.package else change.text for change in changes]
    if len(names) > 6:
        names[3:-2] = ["..."]
    return ", ".join(names)


def _answer_with(chosen: list[Change], culprits: Culprits, proof: Trial) -> _Answer:
    suspects = [change.text for change in chosen]
    has_a_package = any(change.package for change in chosen)
    text = " and ".join(suspects)
    if culprits.gave_up:
        text = f"after {MOST_TRIALS} trials, the smallest bad set is {text}"
    elif not has_a_package:
        text = f"no package explains it; it comes with the remainder: {text}"
    elif not culprits.needs_all:
        text += "; this may not be the smallest set, since smaller ones were skipped"
    elif len(chosen) > 1:
        text += ", only together"
    is_found = has_a_package and not culprits.gave_up
    other_files = [path for change in chosen if not change.package for path in change.paths]
    return _Answer(is_found, text, suspects, culprits.needs_all, proof, other_files)


def _outcome_of(answer: _Answer, journal: Journal) -> Outcome:
    ends = journal.progress.ends
    explained = []
    unexplained = []
    page = None
    if ends and answer.proof:
        shown = answer.proof.shown
        explained = [describe(shown[symptom]) for symptom in ends.sought if symptom in shown]
        unexplained = [text for symptom, text in ends.findings if symptom not in shown]
        page = str(answer.proof.folder / "report.html")

    lines = [f"explained: {text}" for text in explained]
    lines += [f"not explained: {text}" for text in unexplained]
    if page:
        lines.append(f"proof: {page}")
    lines.append(f"{count(journal.progress.runs, 'run')} of pytest, in {journal.trials}")
    verdict = "culprit" if answer.is_found else "can't tell"
    lines.append(f"{verdict}: {' '.join(answer.text.splitlines())}")
    data = {
        "found": answer.is_found,
        "answer": answer.text,
        "suspects": answer.suspects,
        "smallest": answer.is_smallest,
        "other_files": answer.other_files,
        "explained": explained,
        "unexplained": unexplained,
        "proof": page,
        "runs": journal.progress.runs,
    }
    return Outcome(WELL if answer.is_found else CANT_JUDGE, "\n".join(lines), data)
