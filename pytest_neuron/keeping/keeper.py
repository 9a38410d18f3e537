"""A keeper: serves one run at a time, and between runs minds whether to give up its cores."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Concatenate, ParamSpec, TypeVar

from pytest_neuron.backend.backend import Backend
from pytest_neuron.core.events import Reporter
from pytest_neuron.core.values import Release
from pytest_neuron.errors import InputError, LeaseError
from pytest_neuron.keeping.kept_launch import KeptLaunch, KeptServer
from pytest_neuron.keeping.messages import (
    Leased,
    LeaseOutcome,
    News,
    Orders,
    Prepared,
    Refusal,
    User,
)
from pytest_neuron.keeping.registry import PROTOCOL, KeeperDir, Note
from pytest_neuron.kinds.job import Job
from pytest_neuron.leasing import keepers
from pytest_neuron.util.procs import pid_namespace

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

# Its first user is on the way, unless that has died.
_TIME_FOR_A_FIRST_USER = 60.0
_WANTED = Refusal("its cores were wanted", has_ended=True, is_routine=True)
_RELAUNCHED = "this run has launched it before, and each launch gets a server of its own"


class Keeper:
    """A run calls its public methods through a `Link`, each on the thread of its connection."""

    def __init__(self, orders: Orders, reporter: Reporter) -> None:
        self._orders = orders
        self._place = KeeperDir(orders.place)
        settings = dataclasses.replace(orders.settings, log_dir=orders.place / "logs")
        self._backend = Backend(settings, lambda: orders.run, reporter, lambda: orders.signatures)
        # Held while the keeper changes hands, or ends.
        self._lock = threading.RLock()
        self._launch: KeptLaunch | None = None
        self._user: User | None = None
        self._last_run = orders.run
        self._idle_until = time.monotonic() + _TIME_FOR_A_FIRST_USER
        self._outcome: LeaseOutcome | None = None
        # True while it waits for cores, or runs a job.
        self.is_starting = False

    @property
    def has_ended(self) -> bool:
        return self._outcome is not None

    # A run's use.

    def serves(self, ticket: str | None) -> bool:
        user = self._user
        return user is not None and user.ticket == ticket

    def begin_use(self, user: User) -> Leased | Refusal:
        # Without the lock first, since a user's job may hold that for an hour.
        in_use = Refusal(f"another run is using {self._place.name}", False, is_routine=True)
        if self._user:
            return in_use
        with self._lock:
            if self._user:
                return in_use
            if self.has_ended:
                return Refusal("it has just ended", has_ended=True)
            refusal = self._why_give_up() or self._why_stale(user)
            if refusal:
                self.end(refusal.reason, refusal.is_routine)
                return refusal
            if self._launch and user.run == self._last_run:
                outcome = self.end(_RELAUNCHED)
                return Refusal(_RELAUNCHED, has_ended=True, settlements=outcome.settlements)
            self._serve(user)
            try:
                return self._lease()
            except BaseException:
                self.end("it got no cores")
                raise

    def _why_stale(self, user: User) -> Refusal | None:
        if self._launch is None:
            return None
        is_cleared = user.clears_cache and user.run != self._orders.run
        if is_cleared and any(
            isinstance(one, Job) and one.cache for one in self._orders.spec._parts()
        ):
            return Refusal("--cache-clear runs its job again", has_ended=True)
        reason = self._launch.why_stale(user)
        return Refusal(reason, has_ended=True) if reason else None

    def _lease(self) -> Leased:
        if self._launch:
            self._write_note()
            return dataclasses.replace(self._launch.leased(), waited=0.0)
        label = f"kept server {self._place.name}"
        with self._starting():
            self._launch = KeptLaunch(
                self._orders.spec, self._orders.constraints, self._backend, label
            )
        self._write_note()
        return self._launch.leased()

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        self.is_starting = True
        try:
            yield
        finally:
            self.is_starting = False

    def _serve(self, user: User | None) -> None:
        if self._user:
            self._idle_until = time.monotonic() + self._user.idle_limit
        if user:
            self._last_run = user.run
        self._user = user
        leases = self._backend.local.leases
        process = user.process if user else None
        keepers.note_user(leases.ledger.dir, leases.client.owner.id, process)

    def launch(self) -> tuple[list[Prepared], float | None]:
        """Its servers, and their age in seconds if they had been started before."""
        with self._lock:
            assert self._launch
            age = self._launch.age
            if age is None:
                with self._starting():
                    self._launch.launch()
                self._write_note()
            return [server.prepared() for server in self._launch.servers], age

    def ask(
        self,
        index: int,
        method: Callable[Concatenate[KeptServer, Arguments], Value],
        /,
        *arguments: Arguments.args,
        **named: Arguments.kwargs,
    ) -> Value:
        """Call a method of one of its servers."""
        assert self._launch
        return method(self._launch.servers[index], *arguments, **named)

    def halt(self, index: int, grace: float) -> str | None:
        """End one of its servers. Says what is left."""
        assert self._launch
        supervisor = self._launch.servers[index].supervisor
        with self._lock:
            supervisor.halt(grace)
        return supervisor.status.leftover

    def release(self, index: int) -> Release:
        """Wait for the driver to show one server's cores free."""
        assert self._launch
        with self._lock:
            return self._launch.servers[index].supervisor.stop(grace=0)

    def follow(self, index: int, offset: int) -> Iterator[News]:
        assert self._launch
        return self._launch.servers[index].news(offset)

    def is_worth_keeping(self) -> bool:
        return self._launch is not None and self._launch.why_lost() is None

    def end_use(self, user: User) -> LeaseOutcome | None:
        """None if its servers are kept."""
        with self._lock:
            if self._user == user and not self.has_ended:
                self._serve(None)
                reason = self._launch.why_lost() if self._launch else "it got no cores"
                if reason:
                    self.end(reason, is_routine=True)
            return self._outcome

    # Between runs.

    def look_around(self) -> None:
        if self._user:
            return
        with self._lock:
            if self._user or self.has_ended:
                return
            refusal = self._why_give_up()
            if refusal:
                self.end(refusal.reason, refusal.is_routine)

    def _why_give_up(self) -> Refusal | None:
        death = self._launch.describe_death() if self._launch else None
        if death:
            return Refusal(death, has_ended=True)
        if time.monotonic() >= self._idle_until:
            return Refusal("it was idle for too long", has_ended=True)
        if not self._place.is_still_held_by(self._orders.lock):
            return Refusal("its temporary folder was removed", has_ended=True)
        if self._launch and self._must_yield():
            return _WANTED
        return None

    def _must_yield(self) -> bool:
        leases = self._backend.local.leases
        this_one = leases.client.owner.id
        try:
            state = leases.ledger.peek()
        except LeaseError:
            return False
        # A cleaner may have taken the file that shows it idle.
        idle = keepers.idle_keepers(leases.ledger.dir, state) | {this_one}
        return this_one in keepers.who_must_yield(state, idle)

    def stop(self, reason: str) -> LeaseOutcome:
        """End it, unless a run is using it."""
        # Without the lock first, since a user's job may hold that for an hour.
        self._check_idle()
        with self._lock:
            self._check_idle()
            return self.end(reason)

    def _check_idle(self) -> None:
        user = self._user
        if user:
            pid = user.process.rpartition(":")[2]
            raise InputError(f"it is in use by pid {pid}; let that run end first")

    def end(self, reason: str, is_routine: bool = False) -> LeaseOutcome:
        """Stop its servers, check their release, and give back what is free. Can be repeated."""
        with self._lock:
            if self._outcome is None:
                outcome = LeaseOutcome([], None)
                try:
                    if self._launch:
                        self._write_note(reason, is_routine)
                        outcome = self._launch.close()
                finally:
                    self._outcome = outcome
            return self._outcome

    def leave(self) -> None:
        """Leave the ledger. What has not been given back goes to the watchdog."""
        self._backend.close()

    def _write_note(self, ended: str = "", is_routine: bool = False) -> None:
        assert self._launch
        if not self._place.is_still_held_by(self._orders.lock):
            return
        supervisors = [server.supervisor for server in self._launch.servers]
        on_the_host = [one.launch for one in supervisors if not one.launch.image]
        note = Note(
            key=self._orders.key,
            label=self._orders.spec._name(),
            state_dir=self._backend.host.key,
            run=self._last_run,
            pid=os.getpid(),
            cores=list(self._launch.leased().devices.cores),
            logs={one.name: str(one.log.path) for one in supervisors},
            ended=ended,
            is_routine=is_routine,
            pid_namespace=pid_namespace(),
            ports=[port for launch in on_the_host for port in launch.ports],
            protocol=PROTOCOL,
        )
        with contextlib.suppress(OSError):
            self._place.write_note(note)
