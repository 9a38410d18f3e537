"""Runs servers as host processes, for hosts with no container engine."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from pytest_neuron.core.commons import MemberSetup
from pytest_neuron.core.devices import Devices
from pytest_neuron.core.launch import Image
from pytest_neuron.core.log import Log
from pytest_neuron.core.runtime import Exit, Runtime, Workload
from pytest_neuron.errors import EngineError
from pytest_neuron.runtimes.packages import installed
from pytest_neuron.runtimes.process.launch import ProcessLaunch, make_workspace, remove_workspaces
from pytest_neuron.runtimes.process.sweep import sweep
from pytest_neuron.runtimes.process.workload import HostProcess
from pytest_neuron.util.stamps import Starter, stamper
from pytest_neuron.util.tags import HOST_ADDRESS, TAG_VARIABLE


class ProcessRuntime(Runtime[ProcessLaunch]):
    """Starts the host's own programs, or the simulator's stand-ins for them."""

    def __init__(
        self, cache_dir: Path, stand_ins: Path | None = None, packages: dict[str, str] | None = None
    ) -> None:
        """`stand_ins` has a folder of programs for each flavor, which pass for `packages`."""
        self.stand_ins = stand_ins
        self._named_volumes = cache_dir / "volumes"
        self._packages = installed() if packages is None else packages

    @property
    def address(self) -> str:
        return HOST_ADDRESS

    def image(self, name: str | None, timeout: float, progress: Callable[[str], None]) -> None:
        return None

    def prepare(self, tag: str, image: Image | None, devices: Devices) -> ProcessLaunch:
        return ProcessLaunch(tag, devices, self._packages, self._named_volumes, self.stand_ins)

    def start(self, launch: ProcessLaunch, log: Log, on_end: Callable[[Exit], None]) -> Workload:
        for name, text in launch.files.items():
            Path(launch.workspace, name).write_text(text)
        merged = {**os.environ, **launch.own_variables(), TAG_VARIABLE: launch.tag}
        env = {name: value for name, value in merged.items() if value is not None}
        try:
            child = subprocess.Popen(
                launch.command,
                env=env,
                cwd=launch.cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                start_new_session=True,
                preexec_fn=stamper(Starter.PLUGIN, launch.tag),
            )
        except OSError as error:
            raise EngineError(_why_not_started(error, launch.command[0])) from None
        return HostProcess(child, launch, log, on_end)

    def commons(self, tag: str) -> ProcessCommons:
        return ProcessCommons(tag)

    def sweep(self, tag: str, grace: float) -> str | None:
        return sweep(tag, self.address, time.monotonic() + grace, touch=True)


class ProcessCommons:
    """`Commons` whose members meet on loopback, each at a port of its own."""

    def __init__(self, tag: str) -> None:
        self._tag = tag
        self._folder = str(make_workspace(tag))

    def admit(self, launch: ProcessLaunch, name: str, setup: MemberSetup) -> str:
        return launch.listen_on

    def shared_folder(self) -> str:
        return self._folder

    def close(self) -> None:
        remove_workspaces(self._tag)


def _why_not_started(error: OSError, program: str) -> str:
    culprit = error.filename or program
    if isinstance(error, FileNotFoundError) and culprit == program:
        return f"{program}: command not found"
    return f"{culprit}: {error.strerror}"
