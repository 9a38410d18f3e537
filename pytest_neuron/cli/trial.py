"""Tries what the plugin has only inferred about hardware, with a real holder in a real image."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from pytest_neuron.backend.backend import Backend
from pytest_neuron.cli import holder
from pytest_neuron.cli.checks import check_versions
from pytest_neuron.core.events import Reporter
from pytest_neuron.core.values import Constraints, Need, SourceReading
from pytest_neuron.errors import EngineError, NeuronError
from pytest_neuron.hardware.checks import FAIL, OK, WARN, Check
from pytest_neuron.kinds.http import HTTPServer
from pytest_neuron.leasing.host import LocalHost
from pytest_neuron.leasing.portion import LocalPortion
from pytest_neuron.runtimes.docker.connection import DockerConnection
from pytest_neuron.runtimes.docker.device_check import check_devices
from pytest_neuron.runtimes.docker.launch import DockerLaunch
from pytest_neuron.serving.supervisor import Supervisor
from pytest_neuron.settings import Settings
from pytest_neuron.util.ranges import format_ids

_REPORT = "Please report this output."
_SIMULATED_RUNTIME = "/opt/pytest-neuron/chip.py"
_STATUS_OF = {True: OK, None: WARN, False: FAIL}


def try_image(host: LocalHost, settings: Settings, image: str) -> list[Check]:
    """Start the image's runtime on one core, stop it, and check what the driver showed."""
    shown: set[str] = set()

    def progress(text: str) -> None:
        step = text.partition(" (")[0]
        if step not in shown:
            shown.add(step)
            print(step, file=sys.stderr)

    run = os.urandom(8).hex()
    backend = Backend(settings, lambda: run, Reporter(lambda event: None, progress))
    # The doctor closes the host itself.
    backend.local.known_machine = dataclasses.replace(host, close=lambda: None)
    checks = []
    with contextlib.closing(backend):
        try:
            for check in _trial(backend, _holder(host, image)):
                checks.append(check)  # one at a time, to keep those before an error
        except NeuronError as error:
            fix = f"If the image works by hand: {_REPORT}"
            checks.append(Check("holder", FAIL, str(error), fix))
        for stack in backend.stacks:
            stack.close()
    return checks


def _holder(host: LocalHost, image: str) -> HTTPServer:
    script = 'exec "$(command -v python || command -v python3)" -c "$0" "$@"'
    command = ["sh", "-c", script, Path(holder.__file__).read_text(), "{port}"]
    command.append(host.paths.accelerator.name)
    volumes = {}
    if host.paths.ioctl:
        volumes[host.paths.ioctl.with_name("chip.py")] = f"{_SIMULATED_RUNTIME}:ro"
        command.append(_SIMULATED_RUNTIME)
    return HTTPServer(command, cores=1, image=image, volumes=volumes, docker={"entrypoint": [""]})


def _trial(backend: Backend, spec: HTTPServer) -> Iterator[Check]:
    image = backend.preparer_for(spec).pull(spec)
    # The last core has the most to be renumbered.
    last_core = Need(cores=backend.host.cores[-1:])
    on_this_chip = Constraints((str(backend.host.family),))
    stack = backend.open(None, last_core, on_this_chip, "pytest-neuron doctor").own
    assert stack
    docker = backend.local.docker
    backend.allocator.declare_runtime(docker.address)
    launch = docker.prepare(stack.allocation.id, image, stack.allocation.devices)
    driver = backend.local.leases.driver
    yield check_versions(driver.inventory, launch.packages())
    yield _check_cache_is_shared(launch, backend.local.cache_dir)
    if not backend.host.simulated:
        devices = _check_devices(docker.engine, launch)
        yield devices
        if devices.status == FAIL:
            return

    slots = driver.inventory.slots_of_cores(stack.lease.cores)
    marks_before = driver.marks(slots)
    stack.launch(spec)
    supervisor = stack.supervisors[-1]
    portion = supervisor.portion
    inside = format_ids(portion.devices.cores_seen)
    given = portion.devices
    node = given.nodes[0].in_a_container
    where = f"{given}, as {given.accelerator.core} {inside} of {node} in the container"
    yield Check("holder", OK, f"the runtime started on {where}")

    marks = driver.marks(slots)
    placement = portion.observe(supervisor.kind.access.workload, None)
    detail = f"{placement.on_its_cores.detail}; others: {placement.on_no_others.detail}"
    if marks is not None and marks_before is not None:
        new = marks & ~marks_before
        detail += f"; newly marked: {driver.inventory.name(new) if new else 'nothing'}"
    yield Check("container numbering", _STATUS_OF[placement.holds], detail, _REPORT)
    yield from _check_release(supervisor)


def _check_cache_is_shared(launch: DockerLaunch, cache_dir: Path) -> Check:
    name = "shared folders"
    fix = "Put --neuron-cache-dir on a folder that pytest shares with the engine."
    try:
        cache_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        is_shared = launch.can_share(cache_dir)
    except OSError as error:
        return Check(name, FAIL, f"can't write to {cache_dir}: {error.strerror}", fix)
    if is_shared:
        return Check(name, OK, f"the engine sees {cache_dir}")
    detail = f"the engine can't see {cache_dir}, so nothing is cached, and no job has an output"
    return Check(name, FAIL, detail, fix)


def _check_devices(engine: DockerConnection, launch: DockerLaunch) -> Check:
    name = "container devices"
    try:
        check_devices(engine, launch.programs, launch.tag, launch.devices, {})
    except EngineError as error:
        return Check(name, FAIL, error.problem, error.way_out or _REPORT)
    return Check(name, OK, "a container gets the leased device, by its minor number, and no other")


def _check_release(supervisor: Supervisor) -> Iterator[Check]:
    portion = supervisor.portion
    assert isinstance(portion, LocalPortion)
    is_ours = portion.is_ours(supervisor.status.workload)
    running = portion.monitor.read(is_ours)
    began = time.monotonic()
    release = supervisor.stop(grace=5)
    seconds = time.monotonic() - began
    stopped = portion.monitor.read(is_ours)
    for during, after in zip(running.findings, stopped.findings, strict=True):
        yield _check_source(during, after)
    status = OK if release.verdict == "free" else FAIL
    detail = f"{release.verdict}, {seconds:.1f} s after the stop began"
    yield Check("release", status, detail, _REPORT)


def _check_source(during: SourceReading, after: SourceReading) -> Check:
    name = f"release by {during.source}"
    detail = f"running: {during.detail}; stopped: {after.detail}"
    if during.held is True and after.held is False:
        return Check(name, OK, detail)
    if during.held is None:
        return Check(name, WARN, detail, "The other sources are used.")
    return Check(name, FAIL, detail, f"Use --neuron-ignore-evidence={during.source}. {_REPORT}")
