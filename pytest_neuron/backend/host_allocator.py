"""The cores of the machine that pytest runs on. Each part opens at its first use.

Imports are late here too: a run that only skips, on any system, loads none of them.
"""

from __future__ import annotations

import contextlib
import functools
import os
import platform
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_neuron.backend.allocator import Fit, HostInfo
from pytest_neuron.backend.local_host import select_host, user_cache_dir
from pytest_neuron.core.allocator import Allocation
from pytest_neuron.core.events import Reporter
from pytest_neuron.core.no_cores import NoAllocation
from pytest_neuron.core.values import Constraints, Need
from pytest_neuron.errors import OtherChip, hide_expected
from pytest_neuron.kinds.spec import Spec
from pytest_neuron.leasing.host import LocalHost
from pytest_neuron.settings import Settings

if TYPE_CHECKING:
    from pytest_neuron.backend.watchdog import Watchdog
    from pytest_neuron.core.runtime import Runtime
    from pytest_neuron.leasing.allocator import LocalLeases
    from pytest_neuron.runtimes.docker.runtime import DockerRuntime

__tracebackhide__ = hide_expected


class HostAllocator:
    """An `Allocator` for this machine, or a simulated one."""

    def __init__(
        self,
        settings: Settings,
        run_id: Callable[[], str],
        reporter: Reporter,
        announce: Callable[[HostInfo], None],
        at_close: contextlib.ExitStack,
    ) -> None:
        """`at_close` is closed after `stop_leasing`, and before `close`."""
        self._settings = settings
        self._run_id = run_id
        self._reporter = reporter
        self._announce = announce
        # None until something has had reason to look at it.
        self.known_machine: LocalHost | None = None
        self._leases: LocalLeases | None = None
        self._at_close = at_close

    # The host.

    @property
    def is_open(self) -> bool:
        return self.known_machine is not None

    @property
    def machine(self) -> LocalHost:
        if self.known_machine is None:
            ask_tool = not self._settings.plan
            self.known_machine = select_host(self._settings, self._run_id(), ask_tool)
            self._announce(self.host())
            inventory = self.known_machine.inventory
            if inventory and inventory.tool_problem:
                self._reporter.warn(f"{inventory.tool_problem}; going by sysfs alone")
            for why in inventory.left_out if inventory else ():
                self._reporter.warn(why)
        return self.known_machine

    def host(self) -> HostInfo:
        machine = self.machine
        inventory = machine.inventory
        return HostInfo(
            key=str(machine.paths.state_dir),
            name=platform.node(),
            instance_type=machine.instance_type,
            simulated=machine.paths.simulated,
            width=len(machine.cores),
            family=inventory.family if inventory else None,
            driver_version=inventory.driver_version if inventory else None,
            devices=machine.devices,
            cores=machine.cores,
        )

    @property
    def cache_dir(self) -> Path:
        return cache_dir_of(self._settings, self.known_machine)

    # Its cores.

    def check(self, needs: Sequence[Need], constraints: Constraints, for_pytest: bool) -> Fit:
        machine = self.machine
        inventory = machine.inventory
        if inventory:
            names = (inventory.family, inventory.instance_type or "")
            if not any(map(constraints.allows, names)):
                raise OtherChip(f"this host is {machine.instance_type}")
        machine.wants(needs)
        assert inventory
        lnc = next((need.lnc for need in needs if need.lnc), inventory.lnc)
        return Fit(sum(machine.hardware.check_size(need, inventory) for need in needs), lnc)

    def check_spec(self, spec: Spec, family: str | None) -> None:
        """Every spec can be launched here."""

    def allocate(
        self,
        needs: Sequence[Need],
        constraints: Constraints,
        label: str,
        wait: bool,
        on_queued: Callable[[], None],
    ) -> Sequence[Allocation]:
        return self.leases.allocate(needs, label, wait, on_queued)

    def without_cores(self) -> Allocation:
        return NoAllocation(self.leases.client.owner.id, self._settings.accelerator)

    def declare_runtime(self, address: str) -> None:
        self.leases.declare_runtime(address)

    def is_live(self, tag: str) -> bool:
        return self.leases.is_live(tag)

    @property
    def leases(self) -> LocalLeases:
        """This process's place in the ledger, which a watchdog minds."""
        if self._leases is None:
            self._leases = self._open_leases()
        return self._leases

    def _open_leases(self) -> LocalLeases:
        from pytest_neuron.backend.watchdog import Watchdog
        from pytest_neuron.leasing.allocator import LocalLeases
        from pytest_neuron.runtimes.sweep import sweep

        settings = self._settings
        leases = LocalLeases(self.machine, settings, self._run_id(), self._reporter, sweep)
        try:
            self._watchdog: Watchdog = Watchdog(
                self.machine.paths,
                leases.client.owner.id,
                leases.client.fifo,
                settings.ignore_evidence,
                settings.release_timeout,
            )
        except OSError as error:
            raise leases.ledger.dir.explain(error) from None
        self._at_close.callback(leases.driver.close)
        leases.driver.warm_up()
        return leases

    # Its runtimes.

    @property
    def runtime_name(self) -> str:
        return runtime_name(self._settings, self.machine)

    @functools.cached_property
    def runtime(self) -> Runtime[Any]:
        if self.runtime_name == "docker":
            return self.docker
        from pytest_neuron.runtimes.process.runtime import ProcessRuntime

        paths = self.machine.paths
        if not paths.simulated:
            return ProcessRuntime(self.cache_dir)
        from pytest_neuron.simulator.host import PACKAGES

        return ProcessRuntime(self.cache_dir, paths.stand_ins, PACKAGES)

    @functools.cached_property
    def docker(self) -> DockerRuntime:
        """It also backs `neuron_container`, wherever servers run."""
        from pytest_neuron.runtimes.docker.runtime import DockerRuntime

        state_dir = self.machine.paths.state_dir
        runtime = DockerRuntime(self.cache_dir)
        self._at_close.callback(runtime.close)
        if runtime.engine.host_path(state_dir) is None:
            self._reporter.warn(
                f"pytest runs in a container, and {state_dir} is not mounted from the host, so it "
                "CANNOT keep cores from runs in other containers. Mount that folder in all of them."
            )
        return runtime

    # The end.

    def stop_leasing(self, is_finished: bool) -> None:
        leases = self._leases
        self._leases = None
        if leases is None:
            return
        if leases.for_life and is_finished:
            self._watchdog.hand_over_at_exit()
        elif is_finished and leases.client.close():
            self._watchdog.dismiss()
        else:
            self._watchdog.hand_over(leases.client)
            self._at_close.callback(self._watchdog.await_clean_up, leases.client)

    def close(self, ends_the_run: bool) -> None:
        if self.known_machine:
            self.known_machine.close()


def runtime_name(settings: Settings, host: LocalHost) -> str:
    if settings.runtime:
        return settings.runtime
    return "process" if host.paths.simulated else "docker"


def cache_dir_of(settings: Settings, host: LocalHost | None) -> Path:
    if settings.cache_dir:
        return settings.cache_dir
    if host and host.inventory and host.paths.simulated:
        return host.paths.root.with_name(f"cache-{os.getuid()}")
    return user_cache_dir()
