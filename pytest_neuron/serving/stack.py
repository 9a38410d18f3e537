"""All that one test, or one shared spec, has started on its cores."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_neuron.core.allocator import Allocation, Portion
from pytest_neuron.core.commons import Commons
from pytest_neuron.core.events import Reporter
from pytest_neuron.core.joined import JoinedAllocation
from pytest_neuron.core.no_cores import NoPortion
from pytest_neuron.core.runtime import Guest
from pytest_neuron.core.values import Settlement
from pytest_neuron.errors import EngineError, InputError, hide_expected
from pytest_neuron.kinds.group import Group
from pytest_neuron.kinds.spec import Spec
from pytest_neuron.serving.history import History, Released, Wrong
from pytest_neuron.serving.lease import Lease, assert_free

if TYPE_CHECKING:
    from pytest_neuron.serving.jobs import JobResult
    from pytest_neuron.serving.preparation import Preparer
    from pytest_neuron.serving.server import Server
    from pytest_neuron.serving.supervisor import Supervisor

__tracebackhide__ = hide_expected


class Stack:
    """Starts servers on one allocation, and at its end stops them all in reverse order."""

    def __init__(
        self,
        allocation: Allocation,
        preparer: Callable[[Spec], Preparer],
        reporter: Reporter,
        release_timeout: float,
    ) -> None:
        """`preparer` is asked only at a launch, since a test with none needs no runtime."""
        self.allocation = allocation
        self.supervisors: list[Supervisor] = []
        self.lease = Lease(allocation.devices, allocation.environment, self._assert_released)
        # That of the test's own use of the cores.
        self.history = History("the test")
        self.is_closed = False
        self.is_abandoned = False
        self._preparer = preparer
        self._reporter = reporter
        self._release_timeout = release_timeout
        self._guests: list[Guest] = []
        self._commons: list[Commons] = []
        # Those of the last launch: one, or one for each member of a group.
        self.latest: list[Supervisor] = []

    def launch(self, spec: Spec, wait: bool = True) -> Server:
        from pytest_neuron.serving.start import start  # a test that only leases never loads it

        self.latest = self.prepare(spec)
        return start(spec, self.latest, wait)

    def prepare(self, spec: Spec) -> list[Supervisor]:
        """Run the jobs that make its models, and make all else ready to start."""
        if isinstance(spec, Group):
            return self._prepare_group(spec)
        output = self._make_model(spec, self.allocation)
        return [self._prepare(spec, spec._name(), self.allocation, output)]

    def run(self, job: Spec, against: Server | None = None) -> JobResult:
        """Run a job to its end, and check the release of its cores. Raises `JobError`."""
        return self._run(job, self.allocation, is_a_model=False, against=against)

    def _run(
        self, job: Spec, allocation: Allocation, is_a_model: bool, against: Server | None = None
    ) -> JobResult:
        from pytest_neuron.kinds.job import Job
        from pytest_neuron.serving.jobs import JobRun

        assert isinstance(job, Job)
        prepare = functools.partial(self._prepare, job, job._name(), allocation)
        return JobRun(job, self._preparer(job), allocation, prepare, against).result(is_a_model)

    def _make_model(self, spec: Spec, allocation: Allocation) -> Path | None:
        job = spec._job()
        if job is None:
            return None
        self._preparer(spec)  # a spec that it refuses is refused before the job has run
        return self._run(job, allocation, is_a_model=True).output

    def _prepare_group(self, group: Group) -> list[Supervisor]:
        from pytest_neuron.serving.group.wiring import wire

        members = group._members()
        allocations = self._allocations_for(members)
        self._commons.append(self._preparer(group).open_commons(self.allocation.new_tag()))
        outputs = {name: self._output_of(members[name], allocations[name]) for name in members}
        prepared: dict[str, Supervisor] = {}
        try:
            # On a test's own cores, the widest are the hardest to place.
            for name in sorted(members, key=lambda name: -_width_of(members[name])):
                holder = f"{name}: {members[name]}"
                prepared[name] = self._prepare(
                    members[name], holder, allocations[name], outputs[name]
                )
            wire(group, {name: prepared[name].context for name in members}, self._commons[-1])
        except BaseException:
            for supervisor in prepared.values():
                supervisor.stop()
            raise
        in_order = [prepared[name] for name in members]
        self.supervisors[-len(in_order) :] = in_order
        return in_order

    def _allocations_for(self, members: Mapping[str, Spec]) -> dict[str, Allocation]:
        """Each member's own part of a lease that was taken for the group, or else all of it."""
        allocations = dict.fromkeys(members, self.allocation)
        if isinstance(self.allocation, JoinedAllocation):
            with_cores = [name for name, member in members.items() if member._needs()]
            allocations.update(zip(with_cores, self.allocation.parts, strict=True))
        return allocations

    def _output_of(self, member: Spec, allocation: Allocation) -> Path | None:
        """The folder that a member writes, or that its job has written for it."""
        if not member._is_job:
            return self._make_model(member, allocation)
        outputs = self._preparer(member).outputs
        tag = allocation.new_tag()
        return outputs.begin(outputs.folder_of(tag, outlasts_the_run=False), tag) / "out"

    def _prepare(
        self, spec: Spec, holder: str, allocation: Allocation, output: Path | None
    ) -> Supervisor:
        self.end_what_has_ended()
        preparer = self._preparer(spec)
        image = preparer.pull(spec)
        portion = self._portion_for(spec, holder, allocation, in_container=image is not None)
        try:
            supervisor = preparer.prepare(spec, image, portion, output)
        except BaseException:
            allocation.withdraw(portion)
            raise
        self.supervisors.append(supervisor)
        return supervisor

    def end_what_has_ended(self) -> None:
        """Its cores may be wanted again."""
        for earlier in self.supervisors:
            status = earlier.status
            if (
                status.is_halted
                or earlier.is_in_the_way
                or (status.failure and status.was_attempted)
            ):
                earlier.stop()

    def _portion_for(
        self, spec: Spec, holder: str, allocation: Allocation, in_container: bool
    ) -> Portion:
        if not spec._needs():
            accelerator = allocation.devices.accelerator
            return NoPortion(allocation.new_tag(), holder, bool(spec.url), accelerator)
        need = spec._own_need()
        if self._has_running_guest():
            needed = need.describe(allocation.devices.accelerator)
            raise InputError(
                f"{spec} needs {needed}, and a container has all of this test's "
                f"{allocation.devices} in use; stop what runs there"
            )
        # A restart gets the same cores.
        same = [one.portion for one in self.supervisors if one.spec == spec]
        return allocation.portion(need, holder, in_container, same)

    def add_guest(self, guest: Guest) -> None:
        self._guests.append(guest)

    def _has_running_guest(self) -> bool:
        return any(guest.is_running for guest in self._guests)

    def check_empty(self) -> None:
        """Raise unless a container can have all the cores."""
        has_server = any(not one.status.is_halted for one in self.supervisors)
        if has_server or self._has_running_guest():
            raise InputError(
                f"a container holds all of this test's {self.allocation.devices}, and something "
                "already runs there; stop that first, or beside neuron_server ask for more with "
                "@pytest.mark.neuron(cores=N)"
            )

    def _assert_released(self) -> None:
        devices = self.allocation.devices
        running = [one.name for one in self.supervisors if one.status.is_running]
        if self._has_running_guest():
            running.append("a container")
        if running:
            raise AssertionError(f"{running[0]} still runs on {devices}; stop it first")
        release = self.allocation.await_free(self._release_timeout)
        assert_free(release, "this test", devices, self._show)

    def _show(self, wrong: Wrong) -> None:
        for history in self.histories:
            history.show(wrong)

    @property
    def histories(self) -> list[History]:
        return [*(one.history for one in self.supervisors), self.history]

    def close(self) -> list[Settlement]:
        """Stop everything, and give back the cores that are seen free.

        If a timer cuts this short, another call finishes it.
        """
        leftover = None
        if not self.is_closed:
            self.allocation.begin_closing()
            leftover = self._stop_all()
            self._close_commons()
        settlements = [*self.allocation.close(leftover), *self._leftovers_without_cores()]
        by_tag = {one.portion.tag: one.history for one in self.supervisors}
        for settlement in settlements:
            by_tag.get(settlement.tag or "", self.history).add_once(Released(settlement))
        self.is_closed = True
        return settlements

    def _close_commons(self) -> None:
        while self._commons:
            try:
                self._commons.pop().close()
            except EngineError as error:
                self._reporter.warn(str(error))

    def _leftovers_without_cores(self) -> Iterator[Settlement]:
        """The allocation tells only of those that had cores."""
        for supervisor in self.supervisors:
            portion = supervisor.portion
            leftover = supervisor.status.leftover
            if leftover and isinstance(portion, NoPortion) and portion.release:
                text = f"{supervisor.name} could not be stopped: {leftover}"
                yield Settlement(portion.tag, portion.release, text)

    def _stop_all(self) -> str | None:
        # All go before any is judged: their releases lag together, and one may have strayed.
        for supervisor in reversed(self.supervisors):
            supervisor.halt()
        leftovers = [guest.remove() for guest in self._guests]
        for supervisor in reversed(self.supervisors):
            supervisor.stop()
        return "; ".join(filter(None, leftovers)) or None

    def abandon(self) -> None:
        """The run was interrupted, and the watchdog takes over."""
        self.is_abandoned = True
        for supervisor in self.supervisors:
            supervisor.abandon()
        self.allocation.abandon()


def _width_of(member: Spec) -> float:
    """Only for ordering. Exact ids go first, and a device has at least two cores."""
    if not member._needs():
        return 0
    need = member._own_need()
    if isinstance(need.cores, tuple) or isinstance(need.devices, tuple):
        return math.inf
    return need.cores or 2 * (need.devices or 1)
