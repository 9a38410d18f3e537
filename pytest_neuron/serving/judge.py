"""Decides whether what happened to a server fails a test or the run. Nothing else does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from pytest_neuron.core.values import Constraints, Release, Settlement
from pytest_neuron.serving.history import (
    Attached,
    Died,
    History,
    OtherModel,
    Ready,
    Released,
    Seen,
    ServerEvent,
    Shown,
    Started,
    StartEnded,
    UseBegan,
    UseFailed,
    Wrong,
)
from pytest_neuron.settings import Settings
from pytest_neuron.util.ranges import count

AnEvent = TypeVar("AnEvent")

_IF_NO_SOURCE = (
    "`pytest-neuron doctor` says how to mend each source. To run without them, name them in "
    "--neuron-ignore-evidence."
)


@dataclass(frozen=True)
class RunPolicy:
    """What the run's settings mean for a verdict."""

    # --neuron-require, under which a doubt fails too.
    requires_proof: bool = False
    # There a neighbour may take released cores before anyone has looked at them.
    is_on_a_cluster: bool = False
    # The sources of evidence on the cores that the user has turned off.
    ignored_sources: frozenset[str] = frozenset()

    @classmethod
    def of(cls, settings: Settings) -> RunPolicy:
        return cls(
            requires_proof=settings.require,
            is_on_a_cluster=settings.runtime == "kubernetes",
            ignored_sources=frozenset(settings.ignore_evidence),
        )


@dataclass(frozen=True)
class Fault:
    """Something that is wrong. Without `fails` it is a doubt, which the summary warns of."""

    wrong: Wrong
    text: str
    fails: bool = True


def judge(history: History, policy: RunPolicy) -> list[Fault]:
    """The faults that the latest test to use a server answers for."""
    events = list(history.events)
    name = history.name
    caught = _caught(events)
    faults: list[Fault] = []
    if Wrong.DEATH not in caught:
        faults += _death(events)
    faults += _other_model(name, events)
    faults += _use_of_cores(name, events)
    faults += _hardware(name, events, policy)
    faults += _releases(events, policy)
    # Held cores are lost to every later test, whoever expected that.
    return [one for one in faults if one.wrong is Wrong.LEAK or one.wrong not in caught]


def has_done_wrong(history: History) -> bool:
    """Whether the server itself has had a fault, also one that its test expected."""
    events = list(history.events)
    faults = [*_other_model(history.name, events), *_use_of_cores(history.name, events)]
    return bool(faults or _last(Died, events))


def is_faultless(history: History, release: Release, policy: RunPolicy) -> bool:
    """Whether a workload that has been stopped gives no cause to fail a test."""
    released = Released(Settlement(None, release, history.name))
    faults = [*judge(history, policy), *_releases([released], policy)]
    return not any(fault.fails or policy.requires_proof for fault in faults)


def _caught(events: Sequence[ServerEvent]) -> set[Wrong]:
    """What the latest test was shown, and went on from. A death has to be caught only once."""
    caught: set[Wrong] = set()
    death_is_known = False
    for event in events:
        if isinstance(event, Shown):
            caught.add(event.wrong)
        elif isinstance(event, UseFailed):
            caught.clear()
        elif isinstance(event, UseBegan):
            death_is_known |= Wrong.DEATH in caught
            caught.clear()
        elif isinstance(event, StartEnded):
            death_is_known = True
    if death_is_known:
        caught.add(Wrong.DEATH)
    return caught


def _last(kind: type[AnEvent], events: Sequence[ServerEvent]) -> AnEvent | None:
    for event in reversed(events):
        if isinstance(event, kind):
            return event
    return None


def _death(events: Sequence[ServerEvent]) -> Iterator[Fault]:
    died = _last(Died, events)
    if died:
        yield Fault(Wrong.DEATH, died.explain())


def _other_model(name: str, events: Sequence[ServerEvent]) -> Iterator[Fault]:
    other = _last(OtherModel, events)
    if other:
        yield Fault(Wrong.MODEL, f"{name} served another model: {other.detail}")


def _use_of_cores(name: str, events: Sequence[ServerEvent]) -> Iterator[Fault]:
    started = _last(Started, events)
    seen = _last(Seen, events)
    if started is None or seen is None:
        return
    taken = seen.sighting.cores_taken
    # One that never loaded may have ended before it came to its cores.
    if _last(Ready, events) and taken is not None and taken < started.least_cores:
        noun = started.accelerator.core
        text = f"{name} is a {started.accelerator.build} build, and did not take {started.cores}"
        if taken:
            text += f": it took {count(taken, noun)}, and was asked for {started.least_cores}"
        else:
            text += f", so it ran on the CPU. If it needs no {noun}s, give its spec cores=0"
        yield Fault(Wrong.OFF_CORES, text)
    if seen.sighting.strays:
        yield Fault(Wrong.STRAYS, f"{name} also took {seen.sighting.strays}, outside its lease")


def _hardware(name: str, events: Sequence[ServerEvent], policy: RunPolicy) -> Iterator[Fault]:
    """The plugin chooses the hardware of any other server than an attached one."""
    attached = _last(Attached, events)
    use = _last(UseBegan, events)
    if attached is None or use is None or use.constraints == Constraints():
        return
    wanted = use.constraints
    others = [one for one in attached.instance_types if not _suits(one, wanted)]
    if others:
        yield Fault(Wrong.HARDWARE, f"the test needs {wanted}, and {name} runs on {others[0]}")
        return
    unproven = wanted
    if attached.instance_types:
        unproven = Constraints(lnc=wanted.lnc)
    if unproven != Constraints():
        text = (
            f"{name} is attached, so nothing shows that it meets the marker's {unproven}. "
            "Deselect the test, or take that out of its marker"
        )
        yield Fault(Wrong.HARDWARE, text, fails=policy.requires_proof)


def _suits(instance_type: str, wanted: Constraints) -> bool:
    return instance_type.startswith(("inf", "trn")) and wanted.allows(instance_type)


def _releases(events: Sequence[ServerEvent], policy: RunPolicy) -> Iterator[Fault]:
    for event in events:
        if not isinstance(event, Released):
            continue
        settlement = event.settlement
        release = settlement.release
        if release.verdict == "held":
            yield Fault(Wrong.LEAK, settlement.text)
        elif release.verdict != "free":
            text = f"the release of {settlement.text} is unverified:\n{release.explain()}"
            if _may_stay_unverified(release, policy):
                yield Fault(Wrong.UNVERIFIED, text, fails=False)
            else:
                yield Fault(Wrong.UNVERIFIED, f"{text}\n{_IF_NO_SOURCE}")


def _may_stay_unverified(release: Release, policy: RunPolicy) -> bool:
    silent = {finding.source for finding in release.findings if finding.held is None}
    return policy.is_on_a_cluster or (silent <= policy.ignored_sources and not release.in_doubt)
