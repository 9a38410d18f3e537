"""The one way from a spec to its cores, whoever asks and wherever they are.

Imports are late here: a run that only skips, on any system, loads none of them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pytest_neuron.backend.allocator import Allocator, Fit, HostInfo
from pytest_neuron.backend.host_allocator import HostAllocator
from pytest_neuron.core.accelerators import NEURON
from pytest_neuron.core.events import (
    AttachmentUsed,
    ContainerUsed,
    HostFound,
    OtherChipNeeded,
    Reporter,
    SwapUsed,
)
from pytest_neuron.core.joined import JoinedAllocation
from pytest_neuron.core.no_cores import NoAllocation
from pytest_neuron.core.records import HostRecord
from pytest_neuron.core.values import Constraints, Need, name_needs
from pytest_neuron.errors import InputError, OtherChip, Unsuitable, hide_expected
from pytest_neuron.kinds import suitability
from pytest_neuron.kinds.attached import name_in
from pytest_neuron.kinds.spec import Spec
from pytest_neuron.settings import Settings

if TYPE_CHECKING:
    from pytest_neuron.core.allocator import Allocation, Tracker
    from pytest_neuron.core.runtime import Runtime
    from pytest_neuron.diagnosis.signatures import Signature
    from pytest_neuron.runtimes.docker.testcontainer import NeuronContainer
    from pytest_neuron.serving.preparation import Preparer
    from pytest_neuron.serving.stack import Stack

__tracebackhide__ = hide_expected

AnyStack = TypeVar("AnyStack", bound="Stack")


@dataclasses.dataclass(frozen=True)
class Stacks:
    """Empty stacks on the cores of a spec, and on those for the caller's own use."""

    server: Stack | None = None
    own: Stack | None = None


def needs_of(spec: Spec | None, constraints: Constraints) -> list[Need]:
    """The cores that a spec gets under a test's marker."""
    needs = spec._needs() if spec else []
    others = {need.lnc for need in needs if need.lnc} - {constraints.lnc}
    if constraints.lnc and others:
        raise InputError(
            f"the neuron marker says lnc={constraints.lnc}, and the spec's env says {min(others)}"
        )
    return [dataclasses.replace(need, lnc=need.lnc or constraints.lnc) for need in needs]


class Backend:
    """Everything that one process leases and starts."""

    def __init__(
        self,
        settings: Settings,
        run_id: Callable[[], str],
        reporter: Reporter,
        signatures: Callable[[], Sequence[Signature]] = tuple,
    ) -> None:
        self.settings = settings
        self._run_id = run_id
        self._reporter = reporter
        self._signatures = signatures
        self._at_close = contextlib.ExitStack()
        # For what only this machine can do. The settings refuse all of that on a cluster.
        self.local = HostAllocator(settings, run_id, reporter, self._announce, self._at_close)
        self.allocator: Allocator = self.local
        if settings.runtime == "kubernetes":
            from pytest_neuron.backend.cluster_host import ClusterAllocator

            self.allocator = ClusterAllocator(settings, run_id, reporter, self._announce)
        self._stacks: list[Stack] = []
        # By the scheme of an attached server's URL, and the chip.
        self._preparers: dict[tuple[str | None, str], Preparer] = {}

    @property
    def host(self) -> HostInfo:
        return self.allocator.host()

    @property
    def cache_dir(self) -> Path:
        return self.local.cache_dir

    def record_of(self, host: HostInfo) -> HostRecord:
        packages = {}
        if self.settings.report:
            from pytest_neuron.runtimes.packages import installed

            packages = installed()
        record = HostRecord(
            name=host.name,
            instance_type=host.instance_type,
            driver_version=host.driver_version,
            devices=list(host.devices),
            cores=list(host.cores),
            simulated=host.simulated,
            packages=packages,
        )
        if self.settings.accelerator != NEURON:
            record["accelerator"] = self.settings.accelerator.name
        return record

    def _announce(self, host: HostInfo) -> None:
        self._reporter.emit(HostFound(host.key, self.record_of(host)))

    # Whether it can be served.

    def attached(self, spec: Spec) -> Spec:
        """The spec, with the URL that --neuron-attach has for it."""
        name = name_in(spec, self.settings.attach)
        if name is None:
            return spec
        self._reporter.emit(AttachmentUsed(name))
        return dataclasses.replace(spec, url=self.settings.attach[name])

    def check_runtime(self, spec: Spec, constraints: Constraints) -> None:
        """Raise `Unsuitable` for a spec that this run can't start, whatever cores it has."""
        why = spec._why_not(self.allocator.runtime_name)
        if why:
            raise Unsuitable(why)
        with self._noting_other_chips():
            suitability.check_spec(spec, constraints, self.settings)

    @contextlib.contextmanager
    def _noting_other_chips(self) -> Iterator[None]:
        """A gate lists the tests for another chip as not judged, and doesn't fail for them."""
        try:
            yield
        except OtherChip as why:
            self._reporter.emit(OtherChipNeeded(str(why)))
            raise

    def check(
        self, needs: Sequence[Need], constraints: Constraints, for_pytest: bool = False
    ) -> Fit:
        """Raises `Unsuitable` with the reason to skip: what was needed, and what is here."""
        accelerator = self.settings.accelerator
        with self._noting_other_chips():
            suitability.check_marker(needs, constraints, accelerator)
        host = self.host
        if constraints.real and host.instance_type and host.simulated:
            raise Unsuitable(f"needs real {accelerator.title} hardware; this host is simulated")
        try:
            return self.allocator.check(needs, constraints, for_pytest)
        except Unsuitable as why:
            needed = name_needs(needs, accelerator) or "a host"
            if constraints.families and accelerator == NEURON:
                needed += f" on {' or '.join(constraints.families)}"
            reason = f"needs {accelerator.title}: {needed}; {why}"
            if isinstance(why, OtherChip):
                self._reporter.emit(OtherChipNeeded(reason))
            raise Unsuitable(reason) from None

    def check_shared(self, spec: Spec, first: Constraints, now: Constraints, label: str) -> None:
        """Refuse a server that was launched under one test's marker, and fails another's."""
        if spec.url or first == now:
            return
        wanted = self.check(needs_of(spec, now), now)
        given = self.check(needs_of(spec, first), first)
        is_unproven = now.real and given.may_be_simulated
        if given.lnc != wanted.lnc or is_unproven or not all(map(now.allows, given.instance_types)):
            raise InputError(
                f"this test's marker has {now}, but {label} launched {spec} for an earlier test, "
                f"with {first}; give all the tests that share it the same marker"
            )

    # Its cores.

    def open(
        self,
        spec: Spec | None,
        own: Need | None,
        constraints: Constraints,
        label: str,
        wait: bool = True,
        on_queued: Callable[[], None] = lambda: None,
        sees_the_load: bool = False,
    ) -> Stacks:
        """Take the cores of a spec and those for the caller's own use, all at once.

        Without `wait` there are no stacks unless the cores are free now. With neither a spec nor
        a need, the caller's stack can only attach. A caller that `sees_the_load` wants the server
        before it is ready. Raises `Unsuitable`.
        """
        if spec is None and own is None:
            return Stacks(own=self._stack_on(NoAllocation()))
        for_server = needs_of(spec, constraints)
        needs = [*for_server, own] if own else for_server
        if spec:
            self.check_runtime(spec, constraints)
        if own or (spec and not spec.url):
            self.check(needs, constraints)
        if spec:
            self.preparer_for(spec).pull(spec)  # a pull takes minutes, and no cores
        allocations: Sequence[Allocation] = ()
        if needs:
            allocations = self.allocator.allocate(needs, constraints, label, wait, on_queued)
            if not allocations:
                return Stacks()
        return Stacks(
            server=self._stack_for(spec, allocations[: len(for_server)]) if spec else None,
            own=self._stack_on(allocations[-1]) if own else None,
        )

    def open_for_fixture(
        self,
        fixture: str,
        need: Need | None,
        constraints: Constraints,
        label: str,
        on_queued: Callable[[], None],
    ) -> Stack:
        """Take the cores for a spec that a fixture has yet to make. It may use them too."""
        stack = self.open(None, need, constraints, label, on_queued=on_queued).own
        assert stack
        return stack

    def _stack_for(self, spec: Spec, allocations: Sequence[Allocation]) -> Stack:
        if spec.url:
            return self._stack_on(NoAllocation())
        if not allocations:
            return self._stack_on(self.allocator.without_cores())
        allocation = allocations[0] if len(allocations) == 1 else JoinedAllocation(allocations)
        allocation.open_to_the_test = False
        return self._stack_on(allocation)

    def _stack_on(self, allocation: Allocation) -> Stack:
        from pytest_neuron.serving.stack import Stack

        preparer_for = functools.partial(self.preparer_for, family=allocation.devices.family)
        stack = Stack(allocation, preparer_for, self._reporter, self.settings.release_timeout)
        return self.adopt(stack)

    def adopt(self, stack: AnyStack) -> AnyStack:
        """Count a stack among this process's own."""
        self._stacks.append(stack)
        return stack

    @property
    def stacks(self) -> list[Stack]:
        """Those that are still open."""
        return [stack for stack in self._stacks if not stack.is_closed]

    def take_closed(self) -> list[Stack]:
        """Those that have been closed since the last call."""
        closed = [stack for stack in self._stacks if stack.is_closed]
        self._stacks = [stack for stack in self._stacks if stack not in closed]
        return closed

    # What is started on them.

    def preparer_for(self, spec: Spec, family: str | None = None) -> Preparer:
        """The one whose runtime starts the spec's server, or attaches to it.

        `family` is that of its lease, since a cluster may have several.
        """
        self.allocator.check_spec(spec, family)
        family = self.host.family or family or "unknown"
        scheme = spec.url.partition(":")[0] if spec.url else None
        if (scheme, family) not in self._preparers:
            tracker = None if scheme else self.allocator
            runtime = _attach_runtime(scheme) if scheme else self.allocator.runtime
            self._preparers[scheme, family] = self.open_preparer(runtime, tracker, family)
        return self._preparers[scheme, family]

    def open_preparer(
        self, runtime: Runtime[Any], tracker: Tracker | None, family: str
    ) -> Preparer:
        """There is no `tracker` for a runtime that starts nothing."""
        from pytest_neuron.serving.outputs import Outputs
        from pytest_neuron.serving.preparation import Preparer

        outputs = Outputs(self.cache_dir / "jobs", self._run_id(), self.allocator.is_live)
        self._at_close.callback(outputs.close)
        preparer = Preparer(
            runtime,
            tracker,
            family,
            self.settings,
            self.cache_dir,
            Path(tempfile.gettempdir(), f"pytest-neuron-logs-{self._run_id()[:12]}"),
            self._signatures(),
            self._reporter,
            outputs,
        )
        self._at_close.callback(preparer.remove_unwanted_logs)
        return preparer

    def make_container(
        self, stack: Stack, image: str, command: str | list[str] | None
    ) -> NeuronContainer:
        """A container that the test starts, on all of the stack's cores."""
        from pytest_neuron.runtimes.docker.testcontainer import GuestContainer, NeuronContainer

        docker = self.local.docker
        swaps = self.settings.image

        def before_start(container: NeuronContainer) -> None:
            stack.check_empty()
            timeout = self.settings.load_timeout
            found = docker.image(container.image, timeout, self._reporter.progress)
            self._reporter.emit(ContainerUsed(found.name, found.id))
            self.allocator.declare_runtime(docker.address)
            if image in swaps:
                self._reporter.emit(SwapUsed(image))

        tag = stack.allocation.new_tag()
        devices = stack.allocation.lend_to_container()
        chosen = swaps.get(image, image)
        container = NeuronContainer(chosen, command, devices, tag, docker.engine, before_start)
        stack.add_guest(GuestContainer(container, tag, docker.address))
        return container

    # The end.

    def stop_leasing(self) -> None:
        """Whatever has not been given back goes to the watchdog."""
        unfinished = self.stacks
        self._stacks = []
        for stack in unfinished:
            stack.abandon()
        self.allocator.stop_leasing(is_finished=not unfinished)

    def report_what_stays(self) -> None:
        """At the run's end, tell of what was asked to outlive it. By default nothing is."""

    def close(self, ends_the_run: bool = True) -> None:
        """A worker's end is not the run's: another may still want its jobs' outputs."""
        try:
            with self._at_close:
                self.stop_leasing()
            if ends_the_run and os.path.isdir(self.cache_dir / "jobs"):
                from pytest_neuron.serving.outputs import remove_outputs_of_run

                remove_outputs_of_run(self.cache_dir / "jobs", self._run_id())
        finally:
            self.allocator.close(ends_the_run)


def _attach_runtime(scheme: str) -> Runtime[Any]:
    from pytest_neuron.runtimes.attach.runtime import AttachRuntime
    from pytest_neuron.runtimes.sagemaker.runtime import SageMakerRuntime

    if scheme == "sagemaker":
        return SageMakerRuntime()
    return AttachRuntime()
