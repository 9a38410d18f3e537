"""A run's connection to one keeper."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from pytest_neuron.core.events import Event, Reporter
from pytest_neuron.errors import InputError, hide_expected
from pytest_neuron.keeping.keeper import Keeper
from pytest_neuron.keeping.messages import Call, CallResult, Leased, Refusal, User
from pytest_neuron.keeping.registry import KeeperDir
from pytest_neuron.keeping.wire import Channel, KeeperSilent, connect_to
from pytest_neuron.util.procs import pid_namespace, send
from pytest_neuron.util.redaction import redact

__tracebackhide__ = hide_expected

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

# A keeper that is at work shows it every second.
LONGEST_SILENCE = 30.0


class Link:
    """Each call has a connection of its own, so any thread may make one."""

    def __init__(self, place: KeeperDir, reporter: Reporter) -> None:
        self.place = place
        self._reporter = reporter
        self._note = place.read_note()
        self._use: Channel | None = None
        self._ticket: str | None = None

    def call(
        self,
        method: Callable[Concatenate[Keeper, Arguments], Value],
        *arguments: Arguments.args,
        **_: Arguments.kwargs,
    ) -> Value:
        """Run a method in the keeper, with arguments by position. May raise `KeeperGone` too."""
        with contextlib.closing(self._open(method, *arguments)) as channel:
            return cast(Value, self._await_answer(channel))

    def follow(self, index: int, offset: int) -> Channel:
        """A connection on which one server's `News` arrive."""
        return self._open(Keeper.follow, index, offset)

    def _open(self, method: Callable[..., object], *arguments: object) -> Channel:
        if self._note and self._note.why_out_of_reach:
            raise InputError(self._note.why_out_of_reach)
        channel = connect_to(self.place, LONGEST_SILENCE)
        try:
            channel.send(Call(method, arguments, self._ticket, redact.secrets))
        except BaseException:
            channel.close()
            raise
        return channel

    def receive(self, channel: Channel) -> Any:
        """A silent keeper is killed, since it would never give up its cores. Its watchdog does."""
        try:
            return channel.receive()
        except KeeperSilent:
            note = self._note
            if note is None or note.pid_namespace != pid_namespace():
                raise
            send([note.pid], signal.SIGKILL)
            silence = f"was silent for {LONGEST_SILENCE:g} s"
            raise KeeperSilent(f"its keeper, pid {note.pid}, {silence} and was killed") from None

    def _await_answer(self, channel: Channel) -> Any:
        while True:
            message = self.receive(channel)
            if isinstance(message, CallResult):
                break
            if isinstance(message, Event):
                self._reporter.emit(message)
            elif isinstance(message, str):
                self._reporter.progress(message)
        if message.error:
            raise message.error
        return message.value

    def begin_use(self, user: User) -> Leased | Refusal:
        """The keeper serves this process until `end_use`, or until this process dies."""
        self._use = self._open(Keeper.begin_use, user)
        try:
            answer: Leased | Refusal = self._await_answer(self._use)
        except BaseException:
            self.end_use()
            raise
        self._ticket = user.ticket
        self._note = self.place.read_note()
        return answer

    def end_use(self) -> None:
        if self._use:
            self._use.close()
            self._use = None
