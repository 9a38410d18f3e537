"""The list of checks, and how they are chosen and run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pytest_neuron.checks import (
    answers,
    batching,
    cancellation,
    drain,
    lengths,
    loaded,
    overload,
    probes,
    sampling,
    settings,
)
from pytest_neuron.checks.run import Check, CheckRun, DoesNotApply
from pytest_neuron.errors import InputError, NoEvidence, NotOffered, hide_expected
from pytest_neuron.serving.server import Server

__tracebackhide__ = hide_expected

STOCK = (
    Check("loaded", loaded.check),
    Check("settings", settings.check),
    Check("answers", answers.check),
    Check("lengths", lengths.check, is_harsh=True),
    Check("batching", batching.check, is_harsh=True),
    Check("overload", overload.check, is_harsh=True),
    Check("cancellation", cancellation.check, is_harsh=True),
    Check("sampling", sampling.check, is_harsh=True),
    Check("probes", probes.check),
    Check("drain", drain.check, is_last=True),
)


def all_checks(own: Sequence[Check]) -> list[Check]:
    """The stock checks and a project's own, in the order in which they run."""
    return sorted([*STOCK, *own], key=lambda check: check.is_last)


def find(name: object, checks: Sequence[Check]) -> Check:
    for check in checks:
        if check.name == name:
            return check
    names = ", ".join(check.name for check in checks)
    raise InputError(f"{name!r:.80} is not a check; there are: {names}")


def run_one(
    check: Check, server: Server, is_named: bool, exclusive: bool, request: Mapping[str, Any]
) -> None:
    """Raises `DoesNotApply` for a check that skips."""
    server._await_alive()
    is_attached = any(member.spec.url for member in server._servers())
    may_flood = is_named or exclusive or not is_attached
    run = CheckRun(check.name, server, is_named, may_flood, request)
    if check.is_harsh and not may_flood:
        run.skip(
            f"{check.name} could kill or flood a server that others may be using; ask for it by "
            "name, or pass exclusive=True"
        )
    try:
        check.function(run)
    except NotOffered as why:
        run.not_judged(str(why))
        run.skip(str(why))
    server._assert_alive()


def run_several(
    server: Server, names: Sequence[str], exclusive: bool, request: Mapping[str, Any]
) -> None:
    """Runs the named checks, or else all. One error tells of every check that failed."""
    checks = all_checks(server._supervisor.reporter.own_checks())
    named = [find(name, checks) for name in names]
    chosen = [check for check in checks if check in named or not named]
    skips = {}
    errors: list[Exception] = []
    for check in chosen:
        try:
            run_one(check, server, bool(named), exclusive, request)
        except DoesNotApply as why:
            skips[check.name] = str(why)
        except (AssertionError, NoEvidence) as error:
            errors.append(error)
            if not server._supervisor.is_fit(probe=True):
                break
    if len(skips) == len(chosen):
        raise DoesNotApply("; ".join(skips.values()))
    for name, reason in skips.items():
        CheckRun(name, server, bool(named), False, request).not_judged(f"skipped: {reason}")
    if errors:
        raise _as_one(errors)


def _as_one(errors: Sequence[Exception]) -> Exception:
    if len(errors) == 1:
        return errors[0]
    text = "\n\n".join(map(str, errors))
    if all(isinstance(error, NoEvidence) for error in errors):
        return NoEvidence(text)
    return AssertionError(text)
