"""One server's life: starting, then ready or failed, and at last stopped."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from pytest_neuron.core.events import Reporter
from pytest_neuron.core.readiness import Failure, NotReady, Reason
from pytest_neuron.core.runtime import Exit, Pending, Runtime, Workload
from pytest_neuron.core.values import Release, SourceReading
from pytest_neuron.errors import EngineError, hide_expected
from pytest_neuron.serving.diagnostics import Diagnostics
from pytest_neuron.serving.history import Died, Ready, StartEnded
from pytest_neuron.serving.phases import QUEUED
from pytest_neuron.serving.readiness import ReadinessPoll, check_entrypoint
from pytest_neuron.serving.status import ServerContext, ServerState, Status

__tracebackhide__ = hide_expected

GRACE = 30.0
# A server that is still loading has nothing to finish, and may not be listening yet.
_GRACE_WHILE_LOADING = 5.0
# One that has closed its port may be on its way out, and its exit tells more.
_TIME_TO_EXIT = 1.0

logger = logging.getLogger(__name__)


class Supervisor:
    """Starts one workload, and follows it. The start goes on while the test does something else."""

    def __init__(
        self,
        context: ServerContext,
        status: Status,
        diagnostics: Diagnostics,
        runtime: Runtime[Any],
        reporter: Reporter,
        release_timeout: float,
    ) -> None:
        self.context = context
        self.name = context.name
        self.spec = context.spec
        self.kind = context.kind
        self.launch = context.launch
        self.portion = context.portion
        self.log = context.log
        self.phases = context.phases
        self.status = status
        self.diagnostics = diagnostics
        self.history = diagnostics.history
        self.reporter = reporter
        self._runtime = runtime
        self._release_timeout = release_timeout
        self._poll = ReadinessPoll(context, self._note_not_ready)
        self._changed = threading.Condition()
        # Held while the runtime starts the workload, so that a stop never meets half of one.
        self._starting = threading.Lock()
        # The time that it waits for a node is not part of its load.
        self._pending: Pending | None = None
        self._may_hold_a_place = False
        # Set by a stop that has only begun.
        self._finish_stop: Callable[[], str | None] | None = None
        self.log.listeners.append(self._read)
        # Called once, when its release has been judged.
        self.on_stopped: Callable[[], None] = lambda: None
        # Called with each new state, on any thread. It must not wait.
        self.on_change: Callable[[ServerState], None] = lambda state: None

    # The start.

    def start(self) -> None:
        """Returns once it runs, waits for its turn at the cache, or has failed."""
        self.diagnostics.report()
        self.begin()
        self._wait(until_under_way=True)

    def take_its_place(self) -> Pending | None:
        """For a group's member, before `begin`. Says what it waits for, without waiting."""
        with self._starting:
            if self.status.state is not ServerState.STARTING:
                return None
            try:
                pending = self._runtime.place(self.launch)
            except Failure as failure:
                self._may_hold_a_place = True
                self.fail(failure)
                return None
            if pending:
                self._may_hold_a_place = True
                if pending.phase != self.phases.current:
                    self.phases.enter(pending.phase)
        return pending

    def begin(self) -> None:
        """Start it, without waiting for anything."""
        with self._changed:
            if self.status.state is ServerState.STARTING:
                self.status.began = time.monotonic()
                self.phases.enter("starting")
                threading.Thread(target=self._run, daemon=True).start()

    def mind_the_deadline(self) -> None:
        """For one who waits for the start in another way, since a probe may block its thread."""
        self._is_in_time()

    def wait_until_settled(self) -> None:
        """Returns once it is ready, or never will be."""
        self._wait(until_under_way=False)

    def _wait(self, until_under_way: bool) -> None:
        status = self.status
        phases = self.phases

        def is_over() -> bool:
            if status.state is not ServerState.STARTING:
                return True
            return until_under_way and (status.workload is not None or phases.current == QUEUED)

        # The deadline is minded here too, since a probe may block the other thread.
        while not is_over() and self._is_in_time():
            with self._changed:
                in_a_second = self._changed.wait_for(is_over, min(self._time_left(), 1))
            if not in_a_second:
                where = f"{self.name} on {self.portion.devices}"
                self.reporter.progress(f"{where}: {self._pending or phases.current}")
        if status.failure and status.failure.__cause__:
            self.history.add(StartEnded())
            raise status.failure.__cause__

    def _run(self) -> None:
        try:
            workload = self._start_in_turn()
            if workload is None or not self._await_running(workload):
                return
            ready_at = self._poll.run(workload)
            if ready_at:
                self._become_ready(workload, ready_at)
        except Failure as failure:
            self.fail(failure)
        except EngineError as error:
            self.log.write(f"{error}\n".encode())
            self.fail(Failure(f"could not be started: {error}", Reason.NOT_STARTED))
        except BaseException as error:
            unexpected = Failure(f"could not be started: {error!r}", Reason.UNEXPECTED)
            unexpected.__cause__ = error
            self.fail(unexpected)

    def _start_in_turn(self) -> Workload | None:
        while self._is_in_time():
            with self._starting:
                if self.status.state is not ServerState.STARTING:
                    return None
                if self.context.cache.try_to_begin():
                    return self._start_workload()
            with self._changed:
                if self.status.state is ServerState.STARTING and self.phases.current != QUEUED:
                    self.phases.enter(QUEUED)
                    self._changed.notify_all()
                self._changed.wait(0.05)
        return None

    def _start_workload(self) -> Workload:
        logger.debug("%s: starting on %s", self.name, self.portion.devices)
        self.phases.enter(self.kind.first_phase)
        self.status.began = time.monotonic()
        self.status.was_attempted = True
        self.log.last_output = self.status.began
        workload = self._runtime.start(self.launch, self.log, self._on_end)
        with self._changed:
            self.status.workload = workload
            self.diagnostics.tell_whereabouts()
            self._changed.notify_all()
        return workload

    def _await_running(self, workload: Workload) -> bool:
        """False if it was stopped or has failed meanwhile."""
        last = None
        self._pending = workload.pending(0)
        while self._pending:
            with self._changed:
                if self.status.state is not ServerState.STARTING:
                    return False
                if self._pending.phase != last:
                    last = self._pending.phase
                    self.phases.enter(last)
            pending = workload.pending(0.1)
            if pending is None and self.status.state is ServerState.STARTING:
                self.status.began = time.monotonic()
                if self.phases.current == last:
                    self.phases.enter(self.kind.first_phase)
            self._pending = pending
        return self.status.state is ServerState.STARTING

    def _note_not_ready(self, not_ready: NotReady) -> bool:
        if not_ready != self.status.not_ready:
            text = self.log.redact(not_ready.text)
            logger.debug("%s: not ready: %s", self.name, text)
        self.status.not_ready = not_ready
        return self._is_in_time() and self.status.state is ServerState.STARTING

    def _time_left(self) -> float:
        if self._pending:
            return self.launch.load_timeout
        return self.status.began + self.launch.load_timeout - time.monotonic()

    def _is_in_time(self) -> bool:
        """Fail the start if its deadline has passed."""
        if self._time_left() > 0:
            return True
        silence = time.monotonic() - self.log.last_output
        text = f"{self.kind.overdue} in {self.launch.load_timeout:g} s"
        if not self.log.unavailable:
            text += f": it was still {self.phases.current}, with its log silent for {silence:.0f} s"
        with self._changed:
            if self.status.state is ServerState.STARTING:
                self.fail(Failure(text, Reason.TIMED_OUT))
        return False

    def _become_ready(self, workload: Workload, ready_at: float) -> None:
        if self.status.state is not ServerState.STARTING:
            return
        if workload.exit is None:
            self.portion.calibrate(loaded=True)
            self.portion.glance(workload, self.launch.pinned_cores)
        self.diagnostics.note_model()
        with self._changed:
            if self.status.state is not ServerState.STARTING:
                return
            self.status.load_seconds = ready_at - self.status.began
            self.context.cache.loaded()
            self.phases.enter("serving")
            self.history.add(Ready())
            self._enter(ServerState.READY)
        self.portion.note_processes(workload)

    # Failure.

    def fail(self, failure: Failure) -> None:
        """The first failure stands, and what follows a stop is none."""
        with self._changed:
            if self.status.state in (ServerState.STARTING, ServerState.READY):
                self.history.add(Died(self.diagnostics.explain))
                self.status.failure = failure
                self._enter(ServerState.FAILED)

    def _enter(self, state: ServerState) -> None:
        logger.debug("%s: %s", self.name, state.name.lower())
        self.status.state = state
        self.diagnostics.tell_whereabouts()
        self._changed.notify_all()
        self._poll.interrupt()
        self.on_change(state)

    def _read(self, lines: str) -> None:
        if self.status.state is ServerState.STARTING:
            self.phases.read(lines)
            self._poll.read(lines)
        failure = self.kind.failure_in(lines)
        if failure:
            self.fail(failure)

    def _on_end(self, exit: Exit) -> None:
        failure = exit.failure or self.kind.failure_at(exit)
        if failure:
            self.fail(failure)

    def has_failed(self, patience: float = 0) -> bool:
        """Whether it has ended or given up by itself. `patience` is for one that may be dying."""
        status = self.status
        if status.workload and status.is_running and not status.failure:
            status.workload.wait(patience)
            try:
                check_entrypoint(self.launch, status.workload)
                self._check_port(status.workload)
            except Failure as failure:
                self.fail(failure)
        if status.failure:
            # It may have ended before its start returned.
            with self._starting:
                return True
        return False

    def _check_port(self, workload: Workload) -> None:
        """Raise if the server has gone from inside a shell, or from its URL."""
        kind = self.kind
        # A container's port is the engine's, and stays open.
        if self.launch.image or not kind.port or self.status.state is not ServerState.READY:
            return
        if kind.client.listens() or workload.wait(_TIME_TO_EXIT):
            return
        if not kind.client.listens():
            raise Failure("no longer listens on its port")

    def take_stock(self, patience: float = 0) -> None:
        """Bring its history up to date. `patience` is for one that may be dying."""
        workload = self.status.workload
        if self.has_failed(patience) or self.status.state is not ServerState.READY:
            return
        if workload and self.status.is_running:
            self.portion.glance(workload, self.launch.pinned_cores)
        self.diagnostics.note_hardware()

    def is_fit(self, probe: bool) -> bool:
        """Whether another test can be given this server."""
        if not self.status.is_running or self.status.failure:
            return False
        why = self.why_not_ready() if probe else None
        if why:
            self.reporter.warn(f"{self.name} was replaced, since it was not ready: {why}")
        return why is None

    def why_not_ready(self) -> str | None:
        """Ask a server that has loaded."""
        try:
            not_ready = self.kind.ready()
        except Failure as failure:
            return str(failure)
        return not_ready.text if not_ready else None

    # The stop.

    def stop(self, grace: float = GRACE) -> Release:
        """Stop it if it runs, and wait for the driver to show its cores free. Can be repeated."""
        if self.portion.release:
            return self.portion.release
        self.halt(grace)
        self.phases.enter("releasing")
        release = self.portion.await_free(self._release_timeout, self.status.leftover)
        logger.debug("%s: %s %s", self.name, self.portion.devices, release.verdict)
        self.phases.enter("ended")
        if self.status.failure and self.status.has_loaded:
            self.diagnostics.explain()  # the gate compares deaths, also those that a test expected
        self.diagnostics.save_evidence()
        self.diagnostics.report()
        self.on_stopped()
        return release

    def call_off(self) -> None:
        """It is about to be halted for another's failure, so its own end is no news."""
        self.history.add(StartEnded())
        with self._changed:
            if self.status.state is not ServerState.FAILED:
                self._enter(ServerState.STOPPED)

    def begin_stop(self, grace: float = GRACE) -> None:
        """Ask it to stop, and return. A later `stop` waits for that, and judges its cores."""
        if self.status.is_halted or self._finish_stop:
            return
        self._enter_stopping(grace)
        workload = self.status.workload
        if workload is None:
            self.halt(grace)
            return
        grace = self._take_leave(workload, grace)
        self._finish_stop = workload.begin_stop(grace, self._release_timeout)

    @property
    def is_in_the_way(self) -> bool:
        """Whether a stop that has begun must end before another server can have the cores."""
        return self._finish_stop is not None and not self._runtime.queues_for_cores

    def _enter_stopping(self, grace: float) -> None:
        status = self.status
        # A death whose news is on its way must not pass for the work of this stop.
        # An attached server is someone else's, who may stop it first.
        has_failed = bool(status.failure) if self.launch.url else self.has_failed()
        if has_failed:
            self.diagnostics.note_failure()
        if grace > 0 and status.is_running and status.has_loaded:
            self.diagnostics.take_last_readings()
        with self._changed:
            self._enter(ServerState.STOPPED)
        with self._starting:
            self.phases.enter("stopping")

    def halt(self, grace: float = GRACE) -> None:
        """The first half of a stop: end the server, without judging its cores."""
        status = self.status
        if status.is_halted:
            return
        if self._finish_stop is None:
            self._enter_stopping(grace)
        self.diagnostics.save_evidence()  # a keeper can't be asked after this
        status.leftover = self._end_workload(grace)
        status.is_halted = True
        self.log.close()
        self.diagnostics.note_hardware()
        try:
            self.context.cache.end(gone=not status.leftover)
            if self.launch.output and status.was_attempted and not status.leftover:
                self.launch.reclaim(self.launch.output)
            self.launch.discard()
        except EngineError as error:
            self.reporter.warn(f"the cache or a volume may hold root's files: {error}")

    def _end_workload(self, grace: float) -> str | None:
        """Says what is left."""
        workload = self.status.workload
        if workload is None:
            # A start that failed halfway may have left something.
            has_traces = self.status.was_attempted or self._may_hold_a_place
            return self._runtime.sweep(self.launch.tag, 0) if has_traces else None
        if self._finish_stop is None:
            return workload.stop(self._take_leave(workload, grace), self._release_timeout)
        if grace <= 0:
            workload.stop(0, self._release_timeout)
        return self._finish_stop()

    def _take_leave(self, workload: Workload, grace: float) -> float:
        """Take a last look at it. Returns the grace that it gets."""
        if self.status.is_running:
            self.portion.calibrate()
            self.portion.glance(workload, self.launch.pinned_cores)
            self.portion.note_processes(workload)
        if not self.status.has_loaded:
            return min(grace, _GRACE_WHILE_LOADING)
        return grace

    def abandon(self) -> None:
        """The watchdog will stop it, so a later `stop` has nothing to wait for."""
        with self._changed:
            self._enter(ServerState.STOPPED)
        if self._starting.acquire(timeout=1):
            self._starting.release()
        self.status.is_halted = True
        portion = self.portion
        if portion.release is None:
            portion.release = Release("unverified", (SourceReading("run", None, "interrupted"),))
        self.diagnostics.report()
