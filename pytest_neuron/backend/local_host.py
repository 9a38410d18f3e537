"""Opens the host that pytest runs on, or a simulated one. Nothing else selects the simulator."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import sys
import tempfile
from pathlib import Path

from pytest_neuron.core.accelerators import NEURON
from pytest_neuron.errors import InputError, hide_expected
from pytest_neuron.hardware.paths import HostPaths
from pytest_neuron.leasing.host import LocalHost, open_host
from pytest_neuron.leasing.statedir import make_shared_dir
from pytest_neuron.settings import DEFAULT_STATE_DIR, Settings

__tracebackhide__ = hide_expected


def select_host(settings: Settings, run: str, ask_tool: bool = True) -> LocalHost:
    """The host that the settings name: this one, or a simulated one."""

    accelerator = settings.accelerator

    def find_paths(at_close: contextlib.ExitStack) -> HostPaths:
        if not settings.sim or sys.platform != "linux":
            return HostPaths(settings.root, _ledger_folder(settings), accelerator=accelerator)
        given = settings.given.get("sim")
        origin = given.origin if given else "--neuron-sim"
        state_dir = settings.state_dir
        try:
            if settings.keep and not state_dir:
                state_dir = _lasting_folder()
            paths = _simulate(settings.sim, state_dir, run, at_close)
            return dataclasses.replace(paths, accelerator=accelerator)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
        except OSError as error:
            raise InputError(f"{origin}: can't build the simulated host: {error}") from None

    return open_host(settings, find_paths, ask_tool)


def _ledger_folder(settings: Settings) -> Path:
    """Slots of two sorts mean different things, so each sort has a ledger of its own."""
    folder = settings.state_dir or DEFAULT_STATE_DIR
    if settings.accelerator == NEURON:
        return folder
    return folder / settings.accelerator.name


def _simulate(
    instance: str, state_dir: Path | None, run: str, at_close: contextlib.ExitStack
) -> HostPaths:
    from pytest_neuron.simulator import host

    host.check_instance(instance)
    if state_dir:
        folder = state_dir / f"simulated-{instance}"
        make_shared_dir(folder)
    else:
        folder = _private_folder(run, at_close)
    host.build(instance, folder / "root")
    programs = host.install_programs(folder)
    return HostPaths(folder / "root", folder / "state", True, host.driver_of(instance), programs)


def _lasting_folder() -> Path:
    """For a simulated host that must outlive the run, as its kept servers do."""
    folder = user_cache_dir()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def user_cache_dir() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(caches), "pytest-neuron").absolute()


def _private_folder(run: str, at_close: contextlib.ExitStack) -> Path:
    """The run's processes each hold it, and the last one out removes it."""
    import fcntl

    folder = Path(tempfile.gettempdir(), f"pytest-neuron-sim-{os.path.basename(run)}")
    folder.mkdir(mode=0o755, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)

    @at_close.callback
    def leave() -> None:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)

    return folder
