"""A running group, as a test sees it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from pytest_neuron.core.devices import Devices
from pytest_neuron.core.joined import join_devices
from pytest_neuron.errors import InputError, NoEvidence, hide_expected
from pytest_neuron.kinds.group import Group
from pytest_neuron.serving.group.health import assert_healthy
from pytest_neuron.serving.group.start import GroupStart
from pytest_neuron.serving.history import StartEnded, StopAsked
from pytest_neuron.serving.loaded import assert_loaded_unasked
from pytest_neuron.serving.server import LoadError, Server, compile_pattern
from pytest_neuron.serving.supervisor import GRACE, Supervisor
from pytest_neuron.util.waiting import backoff

__tracebackhide__ = hide_expected


class Member(Server):
    """One server of a group. It is ready when the whole group is."""

    def __init__(self, supervisor: Supervisor, await_group: Callable[[], None]) -> None:
        super().__init__(supervisor)
        self._await_group = await_group

    def _await_ready(self) -> None:
        self._await_group()


class GroupServer(Server):
    """Requests go to the entry, and assertions cover the members."""

    def __init__(self, spec: Group, supervisors: Sequence[Supervisor]) -> None:
        self._supervisors = dict(zip(spec._members(), supervisors, strict=True))
        super().__init__(self._supervisors[spec.entry])
        self._spec = spec
        self._name = spec._name()
        self._entry = spec.entry
        self._members = {
            name: Member(supervisor, self._await_ready)
            for name, supervisor in self._supervisors.items()
        }
        self._roles = spec._roles()
        self._start = GroupStart(spec, self._supervisors)
        self._culprit: str | None = None
        self._kind.access.model_of_peers = self._model_of_peers

    @property
    def _devices(self) -> Devices:
        return join_devices([member._devices for member in self._members.values()])

    def __getitem__(self, name: str) -> Server:
        if name not in self._members:
            raise InputError(f"{name!r} is not one of the members: {', '.join(self._members)}")
        return self._members[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def _servers(self) -> list[Member]:
        """The members that are not jobs."""
        members = self._members.values()
        return [member for member in members if not member._supervisor.spec._is_job]

    def _servers_on_cores(self) -> list[Member]:
        on_cores = [member for member in self._servers() if member._supervisor.spec._needs()]
        if not on_cores:
            raise NoEvidence(f"no server of the {self._name} has cores; ask one, as server[NAME]")
        return on_cores

    def _model_of_peers(self) -> str | None:
        """The one model that the members serve, for a proxy that lists none."""
        models = {member.model for member in self._servers() if member.load_seconds is not None}
        models.discard(None)
        return models.pop() if len(models) == 1 else None

    # What it is.

    @property
    def spec(self) -> Group:
        return self._spec

    @property
    def load_seconds(self) -> float | None:
        return self._start.load_seconds

    @property
    def exit_code(self) -> int | None:
        """That of the first member that has died; otherwise the entry's."""
        for member in self._servers():
            if member._status.failure and member.exit_code is not None:
                return member.exit_code
        return super().exit_code

    @property
    def selected(self) -> Mapping[str, Any]:
        raise InputError(f"each member selects its own, as in server[{self._entry!r}].selected")

    @property
    def logs(self) -> str:
        logs = [f"==> {name} <==\n{member.logs}" for name, member in self._members.items()]
        return "".join(logs)

    def wait_for_log(self, pattern: str | re.Pattern[str], timeout: float = 60) -> re.Match[str]:
        """The first match in any member's log."""
        compiled = compile_pattern(pattern)
        logs = [member._log for member in self._members.values()]
        for _ in backoff(timeout, longest=0.25):
            for log in logs:
                found = log.wait_for(compiled, 0)
                if found:
                    return found
            if self._start.has_failed:
                self._await_ready()
        for log in logs:
            log.check_whole()
        lacks = self._what_the_log_lacks()
        raise AssertionError(f"no member logged {compiled.pattern!r} within {timeout:g} s.{lacks}")

    # Its end.

    def stop(self, timeout: float = GRACE, *, wait: bool = True) -> None:
        """Stop the members in reverse order, and wait for their cores."""
        self._supervisor.history.add(StopAsked())
        if wait:
            self._leave(timeout)
            return
        for supervisor in reversed(self._supervisors.values()):
            supervisor.begin_stop(timeout)

    def _leave(self, timeout: float = GRACE) -> None:
        last_first = list(reversed(self._supervisors.values()))
        for supervisor in last_first:
            supervisor.halt(timeout)
        for supervisor in last_first:
            supervisor.stop()

    # Assertions.

    def assert_loaded(self, *, path: str | None = None, **request: Any) -> None:
        """Every member is loaded, and a request through the entry gets an answer."""
        self._await_alive()
        entry = self._members[self._entry]

        def assert_loaded(member: Server) -> None:
            if member is entry:
                member.assert_loaded(path=path, **request)
            elif member._kind.why_it_needs_a_peer():
                assert_loaded_unasked(member._supervisor, member._show)
            else:
                member.assert_loaded(timeout=request.get("timeout"))

        _assert_of_each(sorted(self._servers(), key=lambda one: one is entry), assert_loaded)
        for name, role in self._roles.items():
            if role.has_health_check:
                assert_healthy(self._supervisors[name])

    def assert_selected(self, **settings: Any) -> None:
        self._await_alive()
        for member in self._servers_on_cores():
            member.assert_selected(**settings)

    def assert_cores_in_use(self) -> None:
        self._await_alive()
        _assert_of_each(self._servers_on_cores(), Server.assert_cores_in_use)

    def assert_cores_released(self) -> None:
        _assert_of_each(self._members.values(), Server.assert_cores_released)

    def _assert_alive(self) -> None:
        _assert_of_each(self._servers(), Server._assert_alive)

    # Waits.

    def _begin(self, wait: bool) -> None:
        for member in self._members.values():
            member._lend_to_evidence()
        self._start.begin()
        if wait:
            self._await_ready()

    def _await_ready(self) -> None:
        self._start.wait()
        if self._start.load_seconds is None:
            self._raise_for_the_start()

    def _raise_for_the_start(self) -> NoReturn:
        if self._culprit is None:
            self._culprit = self._start.first_lost()
        supervisor = self._supervisors[self._culprit]
        self._start.give_up(self._culprit)
        failure = supervisor.status.failure
        if failure is None:
            raise AssertionError(f"{self._culprit} was stopped before the {self._name} had loaded")
        diagnostics = supervisor.diagnostics
        supervisor.history.add(StartEnded())
        if failure.__cause__:
            raise failure.__cause__
        message = diagnostics.explain()
        assert diagnostics.diagnosis
        raise LoadError(message, self, diagnostics.diagnosis, self._culprit)


def _assert_of_each(members: Iterable[Server], assertion: Callable[[Server], None]) -> None:
    """Raise one error that tells of them all, since a test that catches it answers for none."""
    errors: list[Exception] = []
    for member in members:
        try:
            assertion(member)
        except (AssertionError, NoEvidence) as error:
            errors.append(error)
    if errors:
        worst = min(errors, key=lambda error: isinstance(error, NoEvidence))
        raise type(worst)("\n".join(map(str, errors)))
