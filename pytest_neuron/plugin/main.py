"""The plugin proper: it puts the parts together, and has the hooks for the run as a whole."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import pytest

from pytest_neuron.backend.backend import Backend
from pytest_neuron.core.events import Event, Planned, Reporter, Warned, Whereabouts
from pytest_neuron.core.values import Constraints, Need
from pytest_neuron.errors import DriverError, NeuronError
from pytest_neuron.plugin import masking, options, sdk_skips
from pytest_neuron.plugin.gated import GatedRun
from pytest_neuron.plugin.leases import Leases
from pytest_neuron.plugin.live_logs import LiveLogs
from pytest_neuron.plugin.log_sections import LogSections
from pytest_neuron.plugin.own_process.choice import choose
from pytest_neuron.plugin.planning import Plan
from pytest_neuron.plugin.progress import Progress
from pytest_neuron.plugin.relay import Relay
from pytest_neuron.plugin.report import failures, metrics
from pytest_neuron.plugin.report.results import Results
from pytest_neuron.plugin.report.summary import describe_host
from pytest_neuron.plugin.role import Role
from pytest_neuron.plugin.runtest import RuntestHooks
from pytest_neuron.plugin.worker_cores import WorkerCores
from pytest_neuron.plugin.xdist import worker
from pytest_neuron.serving.lease import Host
from pytest_neuron.settings import (
    LIMITS,
    Settings,
    Suite,
    read_settings,
    refuse_a_standing_simulator,
    refuse_a_standing_update,
)
from pytest_neuron.util.redaction import redact
from pytest_neuron.util.stamps import erase_stamp

if TYPE_CHECKING:
    from pytest_neuron.checks.run import Check
    from pytest_neuron.diagnosis.signatures import Signature
    from pytest_neuron.plugin.own_signatures import OwnSignatures

_MOST_WORKERS = 16


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except NeuronError as error:
        raise pytest.UsageError(" ".join(redact(str(error)).split("\n"))) from None


def _suite_of(config: pytest.Config) -> Suite:
    return Suite(
        root=str(config.rootpath),
        test_files=("conftest.py", *config.getini("python_files")),
        clears_cache=getattr(config.known_args_namespace, "cacheclear", False),
    )


def _backend_class(settings: Settings) -> type[Backend]:
    if not settings.keep:
        return Backend
    from pytest_neuron.keeping.backend import KeepingBackend

    return KeepingBackend


class NeuronPlugin:
    """One pytest process's plugin. Making it opens nothing and starts nothing."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._gated = GatedRun.of(config)
        with as_usage_error():
            if self._gated:
                settings = self._gated.settings(config)
            else:
                settings = read_settings(options.gather(config))
        self._settings = dataclasses.replace(settings, suite=_suite_of(config))
        self._variables = worker.own_variables()
        self._role = Role(config)
        self._relay = Relay()
        self._progress = Progress(config, self._settings.progress, self._relay.emit)
        self._progress.may_redraw = not self._settings.live_logs
        self._live_logs = LiveLogs(config, self._relay.emit)
        show_log = self._live_logs.show if self._settings.live_logs else None
        watchers: list[Callable[[Whereabouts], None]] = [self._progress.note]
        reporter = Reporter(self.emit, self._progress.show, show_log, watchers, self._own_checks)
        backend_class = _backend_class(self._settings)
        self._backend = backend_class(self._settings, self._role.run_id, reporter, self._signatures)
        self._plan = Plan()
        self._has_named_host = False
        self.worker_cores = WorkerCores(config, self._backend, self._role)
        leases = Leases(self._backend, self._relay.emit)
        self._leases = leases
        self.runtest = RuntestHooks(self._plan, leases, self._backend, self._progress, self._relay)
        # None in a worker, whose controller has the results.
        self.results: Results | None = None
        self._was_cut_short = False
        config.add_cleanup(lambda: self._backend.close(ends_the_run=not self._role.is_worker))
        # A fixture that fails in its teardown keeps the later hooks from running.
        config.add_cleanup(self.pytest_sessionfinish_after_fixtures)

    def emit(self, event: Event) -> None:
        if isinstance(event, Warned) and event.at_once:
            self._progress.announce(f"warning: {event.text}")
        self._relay.emit(event)

    def _own_checks(self) -> list[Check]:
        from pytest_neuron.plugin.checks import own_checks

        test = self.runtest.factory.test
        return own_checks(test.ihook if test else self._config.hook)

    def _signatures(self) -> list[Signature]:
        return self._own_signatures.read()

    @functools.cached_property
    def _own_signatures(self) -> OwnSignatures:
        from pytest_neuron.plugin.own_signatures import OwnSignatures

        return OwnSignatures(self._config)

    # Coming to life.

    def before_conftests(self) -> None:
        """A conftest may import the runtime, so a worker's own cores are leased before any."""
        self._role.is_early = True
        try:
            self.worker_cores.lease()
        finally:
            self._role.is_early = False

    def activate(self) -> None:
        """Register the hooks, and connect the events to the results. Can be repeated."""
        if self._relay.is_connected:
            return
        config = self._config
        config.pluginmanager.register(self, "neuron-session")
        masking.register(config)
        if self._gated:
            config.pluginmanager.register(self._gated, "neuron-gated")
        if self._settings.report:
            config.pluginmanager.register(metrics, "neuron-metrics")
            config.pluginmanager.register(failures, "neuron-failures")
        if self._settings.require:
            config.pluginmanager.register(sdk_skips, "neuron-sdk-skips")
        if self._role.is_worker:
            self._progress.is_remote = True
            link = worker.XdistWorker(config, self._variables, self.runtest.stop_early)
            self._relay.connect(link.send)
            return
        with as_usage_error():
            refuse_a_standing_simulator(self._settings, options.standing_origin(config, "sim"))
            origin = options.standing_origin(config, "update_references")
            refuse_a_standing_update(self._settings, origin)
        if self._settings.live_logs:
            self._live_logs.print_here()
        self.results = Results(config, self._settings, self._gated)
        config.pluginmanager.register(self.results, "neuron-results")
        self._relay.connect(functools.partial(self.results.receive, ""))
        if self._settings.plan:
            config.option.dist = "no"
        if self._settings.given and not self._role.has_remote_workers:
            with as_usage_error():
                self._check_host()

    def _check_host(self) -> None:
        """Refuse settings that don't suit the host, before any worker starts."""
        workers = len(getattr(self._config.option, "tx", None) or ()) or 1
        limits = [self._settings.given.get(name) for name in LIMITS]
        try:
            self.worker_cores.check(workers)
        except DriverError:
            # A broken driver troubles only runs that name its devices, or turn out to need it.
            if any(limit and not limit.in_file for limit in limits):
                raise

    def running_tests(self) -> RuntestHooks:
        """The hooks around each test, which only a run with a Neuron test pays for."""
        self.activate()
        if not self._config.pluginmanager.is_registered(self.runtest):
            self._config.pluginmanager.register(self.runtest, "neuron-runner")
            self._config.pluginmanager.register(self.runtest.timer, "neuron-timer")
            sections = LogSections(self._backend, self.runtest.servers_of)
            self._config.pluginmanager.register(sections, "neuron-log-sections")
        return self.runtest

    def suitable_workers(self) -> int | None:
        """For `-n auto`."""
        with as_usage_error(), contextlib.suppress(DriverError):
            if self._backend.host.width:
                return max(1, min(_MOST_WORKERS, self.worker_cores.most_workers()))
        return None

    def plan(self, items: list[pytest.Item]) -> None:
        """Decide what each test needs, and put the tests that share a server together."""
        self.activate()
        self.worker_cores.lease()  # xdist may have turned out not to distribute
        with as_usage_error():
            if self.worker_cores.error:
                raise self.worker_cores.error
            self._plan.fill(items, self._backend)
            apart = choose(self._plan.requirements, self._settings.worker_cores)
        self._give_own_processes(apart)
        if self._plan.requirements:
            self.running_tests()
            self._plan.bind_to_servers(items, worker.schedules_by_group(self._config))
        if self._role.is_worker:
            self.emit(Planned(self._plan.units(items)))

    def _give_own_processes(self, items: set[pytest.Item]) -> None:
        if items.isdisjoint(self._plan.widths):
            return  # none of them will run
        from pytest_neuron.plugin.own_process.parent import OwnProcesses

        hooks = OwnProcesses(items, self._leases, self._backend, self.host)
        self._config.pluginmanager.register(hooks)

    def host(self) -> Host:
        """The value of the `neuron_host` fixture."""
        self.activate()
        host = self._backend.host
        if host.family is None:
            with self.running_tests().skipping_if_unsuitable():
                self._backend.check([Need()], Constraints(), for_pytest=True)
        inventory = self._backend.local.machine.inventory
        assert inventory
        return Host(
            inventory.instance_type,
            inventory.family,
            host.devices,
            host.cores,
            host.driver_version,
            host.simulated,
        )

    # Hooks.

    def pytest_report_header(self) -> str | None:
        if self._has_named_host or not self._backend.allocator.is_open:
            return None
        self._has_named_host = True
        return f"neuron: {describe_host(self._backend.record_of(self._backend.host))}"

    def pytest_report_collectionfinish(self, config: pytest.Config) -> str | None:
        if config.option.verbose < 0:
            return None
        return self.pytest_report_header()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if not self._settings.plan or session.testsfailed:
            return None
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal:
            terminal.section("neuron plan")
            for line in self._plan.describe(session.items, self._settings):
                terminal.write_line(line)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> None:
        try:
            if exitstatus != pytest.ExitCode.INTERRUPTED:
                self.runtest.end_all()
        finally:
            self.runtest.verdicts.judge_the_unused()
            # Now, so that the report tells what was left to the watchdog.
            if self._backend.stacks:
                self._was_cut_short = True
                self._backend.stop_leasing()
            if not self._role.is_worker:
                self._backend.report_what_stays()

    @pytest.hookimpl(trylast=True, specname="pytest_sessionfinish")
    def pytest_sessionfinish_after_fixtures(self) -> None:
        """While pytest bears a test's stamp, the watchdog keeps that test's cores for it."""
        if self._was_cut_short:
            erase_stamp()
