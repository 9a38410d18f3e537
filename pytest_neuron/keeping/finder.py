"""Finds a run a keeper for a spec: one that is up and fresh, or else a new one."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest_neuron
from pytest_neuron.backend.backend import Backend, needs_of
from pytest_neuron.core.events import Reporter, Warned
from pytest_neuron.core.values import Constraints, Need, Settlement
from pytest_neuron.errors import InputError, NeuronError, hide_expected
from pytest_neuron.keeping.keeper import Keeper
from pytest_neuron.keeping.link import Link
from pytest_neuron.keeping.messages import Leased, Refusal, User
from pytest_neuron.keeping.registry import KeeperDir, KeeperRegistry, Note
from pytest_neuron.keeping.stack import KeptStack
from pytest_neuron.keeping.wire import KeeperGone, portable_state
from pytest_neuron.kinds.spec import Spec
from pytest_neuron.leasing import keepers
from pytest_neuron.serving.history import Released
from pytest_neuron.serving.reuse import setting_of
from pytest_neuron.util.waiting import backoff

__tracebackhide__ = hide_expected

_TIME_TO_EXIT = 5.0


class Finder:
    """One process's search for one spec."""

    def __init__(
        self, spec: Spec, constraints: Constraints, backend: Backend, reporter: Reporter, run: str
    ) -> None:
        self._spec = spec
        self._constraints = constraints
        self._backend = backend
        self._reporter = reporter
        needs = needs_of(spec, constraints)
        # A keeper that is up already is not asked again whether it suits the test.
        backend.check_runtime(spec, constraints)
        fit = backend.check(needs, constraints)
        self._key = key_of(spec, needs, fit.lnc, backend)
        idle_limit = backend.settings.keep_idle
        ticket = os.urandom(8).hex()
        process = keepers.this_process()
        clears_cache = backend.settings.suite.clears_cache
        self._user = User(ticket, run, process, idle_limit, dict(os.environ), clears_cache)
        # Why the keepers that were looked at won't do. The last is the closest.
        self._reasons: list[str] = []
        # Whether this run has had the spec's server before. It then gets none that is up already.
        self._is_a_relaunch = False
        # The release of that server, if it was stopped for this one.
        self._settlements: list[Settlement] = []

    def open_stack(self) -> KeptStack:
        for text in KeeperRegistry().describe_those_out_of_reach():
            self._reporter.warn(text)
        for place in sorted(KeeperRegistry().places(), key=self._is_from_another_run):
            if self._is_a_relaunch and self._is_from_another_run(place):
                break
            stack = self._try(place)
            if stack:
                return stack
        if self._reasons:
            text = f"{self._spec} is started afresh: {self._reasons[-1]}"
            self._reporter.emit(Warned(text, at_once=True))
        self._free_its_ports()
        stack = self._start_a_keeper()
        for settlement in self._settlements:
            stack.history.add(Released(settlement))
        return stack

    def _is_from_another_run(self, place: KeeperDir) -> bool:
        note = place.read_note()
        return note is None or note.run != self._user.run

    def _try(self, place: KeeperDir) -> KeptStack | None:
        note = place.read_note()
        if note is None or note.why_out_of_reach or note.state_dir != self._backend.host.key:
            return None
        if note.key != self._key:
            self._note_a_namesake(place, note)
            return None
        if not set(note.cores) <= set(self._backend.host.cores):
            self._reasons.append(f"{place.name} is on cores that this run may not use")
            return None
        if note.ended:
            answer: KeptStack | Refusal = Refusal(note.ended, True, note.is_routine)
        else:
            answer = self._use(place)
        if isinstance(answer, KeptStack):
            return answer
        if not (answer.is_routine and note.run == self._user.run):
            self._reasons.append(answer.reason)
        if answer.has_ended:
            self._is_a_relaunch |= note.run == self._user.run
            self._settlements += answer.settlements
            _clear(place)
        return None

    def _note_a_namesake(self, place: KeeperDir, note: Note) -> None:
        """It may be this spec before an edit, or one that other tests still want."""
        if note.label == self._spec._name() and note.run != self._user.run and place.is_alive:
            self._reasons.insert(0, f"{place.name} has another spec, or other settings")

    def _use(self, place: KeeperDir) -> KeptStack | Refusal:
        link = Link(place, self._reporter)
        try:
            answer = link.begin_use(self._user)
        except KeeperGone as error:
            return Refusal(str(error), has_ended=True)
        if isinstance(answer, Leased):
            stack = KeptStack(link, self._user, answer, self._backend, self._reporter)
            return self._backend.adopt(stack)
        link.end_use()
        return answer

    def _free_its_ports(self) -> None:
        """Host processes share the ports, and this spec before an edit may still have them."""
        if self._backend.allocator.runtime_name != "process":
            return
        stated = set()
        for part in self._spec._parts():
            stated |= {getattr(part, "port", None), *part.ports.values()}
        for place, note in KeeperRegistry().kept().items():
            if stated.intersection(note.ports):
                with contextlib.suppress(InputError, KeeperGone):
                    Link(place, self._reporter).call(Keeper.stop, "its port was wanted")
                    _clear(place)

    def _start_a_keeper(self) -> KeptStack:
        from pytest_neuron.keeping.daemon import spawn

        place = spawn(self._spec, self._constraints, self._key, self._backend, self._user.run)
        stack = self._use(place)
        if isinstance(stack, KeptStack):
            return stack
        said = ""
        with contextlib.suppress(OSError):
            said = (place.path / "keeper.log").read_text(errors="replace")[-2000:]
        problem = (
            f"{self._spec} was not started: {stack.reason}; run again, or without --neuron-keep"
        )
        raise NeuronError(f"{problem}\n{said}".strip())


def key_of(spec: Spec, needs: Sequence[Need], lnc: int | None, backend: Backend) -> str:
    """Equal where the same code would start the same spec in the same way."""
    settings = backend.settings
    code = Path(pytest_neuron.__file__)
    same_way = (
        sys.executable,
        code,
        code.stat().st_mtime_ns,
        backend.host.key,
        backend.cache_dir,
        setting_of(settings, on_the_host=backend.allocator.runtime_name == "process"),
        settings.runtime,
        settings.image,
        settings.ignore_evidence,
        os.environ.get("DOCKER_HOST"),
        [os.path.abspath(part.workdir) for part in spec._parts() if part.workdir],
    )
    text = repr(_plain((spec, tuple(needs), lnc, same_way)))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _plain(value: object) -> object:
    """With its secrets, which its own `repr` would mask."""
    if isinstance(value, Spec):
        return _plain(portable_state(value))
    if isinstance(value, Mapping):
        return sorted((str(name), repr(_plain(item))) for name, item in value.items())
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, str):
        return value.encode(errors="replace")
    return value


def _clear(place: KeeperDir) -> None:
    """Let a keeper that has ended exit, so that the next can have its name."""
    for _ in backoff(_TIME_TO_EXIT, longest=0.1):
        if not place.is_alive:
            break
    place.remove_if_dead()
