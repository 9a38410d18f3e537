"""Around each Neuron test: lease its cores, keep or stop its server, and check the release."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from pytest_neuron.backend.backend import Backend
from pytest_neuron.core.values import Constraints, Need, name_needs
from pytest_neuron.errors import InputError, Unsuitable, hide_expected
from pytest_neuron.kinds.spec import Spec
from pytest_neuron.leasing.children import belonging_to
from pytest_neuron.plugin import reporting
from pytest_neuron.plugin.factory import Factory
from pytest_neuron.plugin.failed_starts import FailedStarts
from pytest_neuron.plugin.launchers import FixtureLauncher
from pytest_neuron.plugin.leases import Leases
from pytest_neuron.plugin.ownership import Ownership
from pytest_neuron.plugin.pins import pin_to
from pytest_neuron.plugin.planning import Plan
from pytest_neuron.plugin.progress import Progress
from pytest_neuron.plugin.relay import Relay
from pytest_neuron.plugin.requirements import Requirement
from pytest_neuron.plugin.timers import TestTimer
from pytest_neuron.plugin.verdicts import Verdicts

if TYPE_CHECKING:
    from pytest_neuron.serving.jobs import JobResult
    from pytest_neuron.serving.launcher import Launcher
    from pytest_neuron.serving.lease import Lease
    from pytest_neuron.serving.server import Server
    from pytest_neuron.serving.stack import Stack
    from pytest_neuron.serving.supervisor import Supervisor

__tracebackhide__ = hide_expected

_STOPPING = "the run is stopping"
_TIME_TO_DIE = 0.3


class RuntestHooks:
    """The hooks around each test, and the values of the fixtures."""

    def __init__(
        self, plan: Plan, leases: Leases, backend: Backend, progress: Progress, relay: Relay
    ) -> None:
        self._plan = plan
        self._leases = leases
        self._backend = backend
        self._progress = progress
        self._relay = relay
        self._failed_starts = FailedStarts()
        self._is_stopping = False
        self.timer = TestTimer()
        self.verdicts = Verdicts(backend, relay.emit)
        self._ownership = Ownership(relay, self.verdicts)
        self.factory = Factory(backend, self.timer, self.verdicts)
        # These four are about the test that has cores now.
        self._item: pytest.Item | None = None
        self._facts = self._new_facts()
        self._pins = contextlib.ExitStack()
        self._is_pinned = False

    def _new_facts(self) -> reporting.Facts:
        return reporting.Facts(self.verdicts.stacks, self.verdicts.supervisors)

    def stop_early(self) -> None:
        """The run is ending, so start nothing more. Called from another thread."""
        self._is_stopping = True
        self._progress.interrupt = lambda: pytest.skip(_STOPPING)

    def skip_for_hardware(self, why: str) -> NoReturn:
        self._facts.skipped = why
        pytest.skip(why)

    @contextlib.contextmanager
    def skipping_if_unsuitable(self) -> Iterator[None]:
        try:
            yield
        except Unsuitable as why:
            self.skip_for_hardware(str(why))

    # Set-up.

    def set_up(self, item: pytest.Item) -> None:
        """Lease a test's cores, if it has asked for any."""
        requirement = self._plan.requirements.get(item)
        constraints = requirement.constraints if requirement else Constraints()
        self.factory.test = item
        self.factory.constraints = constraints
        self.verdicts.begin_test(item.nodeid, constraints)
        if requirement and not item.config.getoption("setupplan", False):
            self._begin(item, requirement)

    def _begin(self, item: pytest.Item, requirement: Requirement) -> None:
        if self._is_stopping:
            item.session.shouldstop = item.session.shouldstop or _STOPPING
            pytest.skip(_STOPPING)
        self._leases.drop_what_is_stale(requirement)
        self._item = item
        self._relay.attribute_to(item.nodeid)
        self._progress.begin(item.nodeid)
        self._failed_starts.raise_again(requirement.server_key, item)
        with self.skipping_if_unsuitable():
            self._facts.waited = self._leases.take(requirement, item.nodeid)
        for stack in self._leases.stacks:
            self.verdicts.use_stack(stack)
        self._is_pinned = bool(requirement.needs)
        if self._is_pinned:
            pin_to(self._leases.stacks[0].allocation, until=self._pins)

    def _stack_of(self, item: pytest.Item) -> Stack:
        if self._item is not item or not self._leases.stacks:
            # A fixture that was asked for by name, which collection could not see.
            requirement = self._plan.requirements.get(item, Requirement())
            if not (requirement.own or requirement.server):
                requirement = dataclasses.replace(requirement, own=Need())
            self._plan.requirements[item] = requirement
            with self.skipping_if_unsuitable():
                requirement.check(self._backend)
            self._begin(item, requirement)
        return self._leases.stacks[0]

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: Any, request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        # A namesake elsewhere in the suite may still be alive.
        self._stop_server_from(fixturedef.argname)
        with contextlib.ExitStack() as meanwhile:
            meanwhile.enter_context(self.factory.setting_up(fixturedef))
            if fixturedef.scope != "function" and self._item:
                meanwhile.enter_context(self._ownership.setting_up(fixturedef, request, self._item))
            if fixturedef.scope != "function" and self._is_pinned:
                # What it starts is meant to outlive this test.
                meanwhile.enter_context(belonging_to(None))
            return (yield)

    def servers_of(self, item: pytest.Item) -> list[Supervisor]:
        """Those that the running test has used, and those that its fixtures have launched."""
        stacks = self.factory.stacks_of(getattr(item, "fixturenames", ()))
        launched = [one for stack in stacks for one in stack.supervisors]
        return list(dict.fromkeys([*self._facts.supervisors, *launched]))

    # The fixtures.

    def lease(self, item: pytest.Item) -> Lease:
        return self._stack_of(item).lease

    def launcher(self, item: pytest.Item) -> Launcher:
        if not self._plan.requirements.get(item, Requirement()).only_attaches:
            stack = self._stack_of(item)
        attached = contextlib.ExitStack()
        item.addfinalizer(attached.close)

        def launch(spec: Spec, wait: bool) -> Server:
            spec = self._backend.attached(spec)
            if spec.url:
                return attached.enter_context(self.factory.launch(spec, wait))
            self._check_can_start(item, spec)
            if spec._needs():
                self._check_own(item, "neuron_launch")
            with self._starting(spec, stack):
                return stack.launch(spec, wait)

        def run(job: Spec, against: Server | None) -> JobResult:
            if not job._needs():
                return self.factory.run(job, against)
            self._check_can_start(item, job)
            self._check_own(item, "neuron_launch")
            with self._starting(job, stack):
                return stack.run(job, against)

        return FixtureLauncher("neuron_launch", launch, run)

    def factory_launcher(self) -> Launcher:
        return FixtureLauncher("neuron_factory", self.factory.launch, self.factory.run)

    def container_maker(self, item: pytest.Item) -> Callable[..., Any]:
        stack = self._stack_of(item)

        def make(image: str, command: str | list[str] | None = None) -> Any:
            self._check_own(item, "neuron_container")
            return self._backend.make_container(stack, image, command)

        return make

    def _check_can_start(self, item: pytest.Item, spec: Spec) -> None:
        requirement = self._plan.requirements[item]
        with self.skipping_if_unsuitable():
            self._backend.check_runtime(spec, requirement.constraints)
        if spec.url or not requirement.only_attaches:
            return
        if requirement.lacks:
            self.skip_for_hardware(requirement.lacks)
        raise InputError(f"{spec} has no url, and the marker says cores=0; ask for its cores")

    def _check_own(self, item: pytest.Item, fixture: str) -> None:
        if self._item is not item:
            raise InputError(f"this {fixture} belongs to {item.nodeid}, whose lease has ended")
        if not self._leases.own:
            raise InputError(
                f"{fixture} has no cores: the shared server has all that this test leased. "
                "Ask for more with @pytest.mark.neuron(cores=N)"
            )

    @contextlib.contextmanager
    def _starting(self, spec: Spec, stack: Stack) -> Iterator[None]:
        known = len(stack.supervisors)
        try:
            yield
        except Unsuitable as why:
            accelerator = self._backend.settings.accelerator
            needed = name_needs(spec._needs(), accelerator)
            self.skip_for_hardware(f"needs {accelerator.title}: {needed}; {why}")
        finally:
            self.verdicts.use_servers(stack.supervisors[known:])
            self._progress.clear()

    def shared_server(self, request: pytest.FixtureRequest) -> Server:
        from pytest_neuron.serving.jobs import JobError
        from pytest_neuron.serving.server import LoadError

        item = request.node
        shared = self._leases.shared
        named = self._plan.requirements.get(item, Requirement()).server
        if named is None or shared is None:
            raise InputError("the neuron_server fixture needs @pytest.mark.neuron_server(spec)")
        spec = self._backend.attached(_spec_of(named, request))
        if shared.server and shared.spec == spec:
            self.verdicts.use_servers(shared.stack.latest)
            return shared.server

        self._check_can_start(item, spec)
        key = (shared.fixture, spec) if shared.fixture else shared.key
        self._failed_starts.raise_again(key, item)
        self._stop_shared_server()
        try:
            with self.timer.paused(), self._starting(spec, shared.stack):
                shared.server = shared.stack.launch(spec)
                shared.spec = spec
        except (LoadError, JobError) as error:
            self._failed_starts.remember(key, error, item, shared.fixture)
            raise
        return shared.server

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        """Its next run may need the cores, or put another model behind an equal spec."""
        self._failed_starts.forget_those_of(fixturedef.argname)
        self._stop_server_from(fixturedef.argname)
        self.factory.end_with(fixturedef)

    def _stop_server_from(self, fixture: str) -> None:
        if self._leases.shared and self._leases.shared.fixture == fixture:
            self._stop_shared_server()

    def _stop_shared_server(self) -> None:
        shared = self._leases.shared
        if shared is None or shared.server is None:
            return
        shared.server = None
        for supervisor in reversed(shared.stack.latest):
            supervisor.stop()

    # The call.

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        shared = self._leases.shared
        was_due = shared and self._item is item and isinstance(item, pytest.Function)
        if shared and was_due and set(shared.stack.supervisors).isdisjoint(self._facts.supervisors):
            raise InputError(
                "the marker's server was not started, because the suite has its own fixture "
                "called neuron_server; rename that one, or have it take neuron_server"
            )
        fixtures = getattr(item, "fixturenames", ())
        with self.skipping_if_unsuitable():
            self.factory.check_shared(fixtures)
        for stack in self.factory.stacks_of(fixtures):
            self.verdicts.use_stack(stack)
            self.verdicts.use_servers(stack.supervisors)
        result = yield
        self.verdicts.raise_faults()
        return result

    # Teardown.

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, None, None]:
        self.verdicts.is_in_teardown = True
        try:
            yield
        except (KeyboardInterrupt, pytest.exit.Exception):
            raise
        except BaseException:
            self._finish(item, nextitem)
            raise
        self._finish(item, nextitem)
        self.verdicts.raise_faults()

    def _finish(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        """After the test's own fixtures are torn down, since they may be using the cores."""
        self._progress.interrupt = None
        next_key = self._plan.server_key_of(nextitem)
        try:
            self._pins.close()
            self._leases.give_back(next_key)
        except pytest.fail.Exception as timer:
            # pytest-timeout's. Finish now, or the next test would pay for this one.
            self._leases.give_back(next_key)
            self.verdicts.raise_faults(f"The wait was cut short: {timer}")
            raise
        finally:
            if item in self._plan.requirements:
                reporting.add_properties(item, self._backend.host, self._facts)
        self.factory.end_with(item)

    def end_all(self) -> None:
        self._pins.close()
        self._leases.end_all()
        self.factory.end_all()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        facts = self._facts
        self._progress.clear()
        self._leases.tell_queued()
        for reason in self.factory.skips:
            if report.skipped and reason in str(report.longrepr):
                facts.skipped = reason
        if facts.skipped and isinstance(report.longrepr, tuple):
            # pytest would name the line of the plugin that skipped.
            path, line, _ = item.reportinfo()
            report.longrepr = (str(path), (line or 0) + 1, report.longrepr[2])
        if call.excinfo:
            self._judge_the_exception(call.when, call.excinfo.value)
        faults = self.verdicts.end_phase()
        if item in self._plan.requirements or facts.skipped or faults:
            facts.skipped = facts.skipped or self._plan.skips.get(item)
            if self._item is item and call.when != "teardown":
                self._ownership.note_fixtures_of(item)
            facts.used = self._ownership.facts()
            reporting.annotate(report, call, facts, faults)
        if call.when == "teardown":
            self._item = None
            self._is_pinned = False
            self.verdicts.end_test()
            self._ownership.end_test()
            self._facts = self._new_facts()
            self._relay.attribute_to(None)
        return report

    def _judge_the_exception(self, phase: str, error: BaseException) -> None:
        is_a_skip = isinstance(error, pytest.skip.Exception)
        # A request that was just cut off may be the first sign of a death.
        may_be_dying = phase == "call" and not (is_a_skip or isinstance(error, AssertionError))
        self.verdicts.judge_an_exception(_TIME_TO_DIE if may_be_dying else 0, is_a_skip)


def _spec_of(named: Spec | str, request: pytest.FixtureRequest) -> Spec:
    if isinstance(named, Spec):
        return named
    spec = request.getfixturevalue(named)
    if not isinstance(spec, Spec) or spec._is_job:
        raise InputError(
            f"fixture {named} returned {type(spec).__name__}, and not a spec such as VLLM(...)"
        )
    return spec
