"""Starts a group's members in their order, and watches them all until the last is ready."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

from pytest_neuron.core.readiness import Failure, Reason
from pytest_neuron.core.runtime import Pending
from pytest_neuron.errors import hide_expected
from pytest_neuron.kinds.group import Group
from pytest_neuron.kinds.roles import Condition
from pytest_neuron.serving.group.health import HealthWatch
from pytest_neuron.serving.status import ServerState
from pytest_neuron.serving.supervisor import Supervisor

__tracebackhide__ = hide_expected

# The news of an exit may overtake that of the death which caused it.
_LAG_OF_A_DEATH = 0.3
_LOOK_EVERY = 0.25
# For an entry that loads no model itself, from when all the others are ready.
_TIME_TO_ANSWER = 120.0


class GroupStart:
    """The start goes on while the test does something else. Its first failure ends it."""

    def __init__(self, group: Group, members: Mapping[str, Supervisor]) -> None:
        self._members = members
        self._name = group._name()
        self._roles = group._roles()
        self._entry = members[group.entry]
        self._health = HealthWatch(members, self._roles)
        self._asking_since: float | None = None
        self._pending: Pending | None = None
        self._begun: list[str] = []
        # The members that have failed or been stopped, in that order.
        self._lost = [name for name, member in members.items() if member.status.failure]
        self._news = threading.Event()
        self._is_over = threading.Event()
        # None unless every member became ready.
        self.load_seconds: float | None = None
        for name, member in members.items():
            member.on_change = functools.partial(self._hear_of, name)

    def begin(self) -> None:
        for member in self._members.values():
            member.diagnostics.report()
        threading.Thread(target=self._run, daemon=True).start()

    def _hear_of(self, name: str, state: ServerState) -> None:
        if state is not ServerState.READY and name not in self._lost:
            self._lost.append(name)
        self._news.set()

    def _run(self) -> None:
        try:
            if not self._wait_for(self._all_have_their_places):
                return
            began = time.monotonic()
            if self._wait_for(self._advance) and self._wait_for(self._entry_answers):
                self.load_seconds = time.monotonic() - began
        except BaseException as error:
            unexpected = Failure(f"could not be started: {error!r}", Reason.UNEXPECTED)
            unexpected.__cause__ = error
            self._entry.fail(unexpected)
        finally:
            self._is_over.set()

    def _wait_for(self, is_done: Callable[[], bool]) -> bool:
        """False if a member is lost first."""
        while not self._lost:
            self._news.clear()
            if is_done():
                break
            self._news.wait(_LOOK_EVERY)
        return not self._lost

    def _all_have_their_places(self) -> bool:
        """No member starts before all can, so that no group runs on half of its cores."""
        answers = [member.take_its_place() for member in self._members.values()]
        self._pending = next(filter(None, answers), None)
        return self._pending is None

    def _advance(self) -> bool:
        """Begin those that need wait no longer. Says whether all are ready and healthy."""
        self._health.look(self._begun)
        for name, role in self._roles.items():
            if name in self._begun or self._lost:
                continue
            if all(self._has_reached(other, condition) for other, condition in role.waits_for):
                self._begun.append(name)
                self._members[name].begin()
        for member in self._loading():
            member.mind_the_deadline()
        all_are_ready = all(self._has_reached(name, Condition.READY) for name in self._members)
        return all_are_ready and not self._health.pending

    def _has_reached(self, name: str, condition: Condition) -> bool:
        status = self._members[name].status
        if condition is Condition.STARTED:
            return status.workload is not None
        if condition is Condition.HEALTHY:
            return name not in self._health.pending
        return status.state is ServerState.READY

    def _entry_answers(self) -> bool:
        entry = self._entry
        if self._asking_since is None:
            self._asking_since = time.monotonic()
        not_ready = entry.kind.ready_with_peers()
        limit = min(entry.launch.load_timeout, _TIME_TO_ANSWER)
        limit = entry.spec.load_timeout or limit
        if not_ready and time.monotonic() > self._asking_since + limit:
            text = f"gave no good answer for {limit:g} s"
            remedy = f"{not_ready.remedy} If it was only slow, raise its load_timeout."
            entry.fail(Failure(text, evidence=not_ready.text, remedy=remedy.strip()))
        return not_ready is None

    def _loading(self) -> list[Supervisor]:
        begun = [self._members[name] for name in self._begun]
        return [member for member in begun if member.status.state is ServerState.STARTING]

    @property
    def has_failed(self) -> bool:
        return self._is_over.is_set() and self.load_seconds is None

    def wait(self) -> None:
        """Returns once every member is ready, or one never will be."""
        while not self._is_over.wait(1):
            loading = self._loading()
            if self._pending:
                self._entry.reporter.progress(f"{self._name}: {self._pending}")
            elif loading:
                context = loading[0].context
                text = f"{context.name} on {context.portion.devices}: {context.phases.current}"
                if len(loading) > 1:
                    text += f" (and {len(loading) - 1} more)"
                loading[0].reporter.progress(text)
            else:
                awaited = ", ".join(self._health.pending) or self._entry.name
                self._entry.reporter.progress(f"waiting for {awaited} to be healthy")

    def first_lost(self) -> str:
        """The member that ended the start."""
        first = self._lost[0]
        if not self._may_be_an_effect(first):
            return first
        time.sleep(_LAG_OF_A_DEATH)
        for member in self._loading():
            member.mind_the_deadline()
        failed = [name for name in self._lost if self._members[name].status.failure]
        return next((name for name in failed if not self._may_be_an_effect(name)), first)

    def _may_be_an_effect(self, name: str) -> bool:
        """It exited with 0, or its time ran out while it waited for another's compile."""
        status = self._members[name].status
        if status.failure and status.failure.reason is Reason.TIMED_OUT:
            return not status.was_attempted
        return status.exit is not None and status.exit.code == 0

    def give_up(self, culprit: str) -> None:
        """Kill every member at once. What befalls the others now is no news of its own."""
        for name, member in self._members.items():
            if name != culprit:
                member.call_off()
        with ThreadPoolExecutor(len(self._members)) as pool:
            halts = [pool.submit(member.halt, 0) for member in self._members.values()]
        for halt in halts:
            halt.result()
