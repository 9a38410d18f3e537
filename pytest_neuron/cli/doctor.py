"""`pytest-neuron doctor`: whether this host can run Neuron tests, and what to fix if not."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import platform
import stat
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from pytest_neuron.backend.host_allocator import runtime_name
from pytest_neuron.backend.local_host import select_host
from pytest_neuron.cli.caches import check_caches
from pytest_neuron.cli.checks import check_versions
from pytest_neuron.cli.cluster import check_cluster
from pytest_neuron.cli.cores import outside_the_ledger
from pytest_neuron.cli.host import settings_of
from pytest_neuron.cli.outcome import FINDING, WELL, Outcome
from pytest_neuron.errors import EngineError, LeaseError
from pytest_neuron.hardware.checks import FAIL, OK, WARN, Check
from pytest_neuron.hardware.inventory import Inventory
from pytest_neuron.hardware.protocol import BrokenDriver, Driver
from pytest_neuron.leasing.host import LocalHost
from pytest_neuron.leasing.ledger import Ledger
from pytest_neuron.runtimes.packages import installed
from pytest_neuron.settings import Settings

_LISTED_PACKAGES = ("pytest-neuron", "pytest", "pytest-xdist", "docker")


def doctor(arguments: argparse.Namespace) -> Outcome:
    """Check the host, and with --image try a real holder on it."""
    settings = settings_of(arguments)
    checks = [_software(), *_from_the_project(settings)]
    if settings.runtime == "kubernetes":
        checks += check_cluster(settings, arguments.image)
    else:
        checks += _check_host(settings, arguments.image)

    lines = []
    exit_code = WELL
    for check in checks:
        lines.append(f"{check.status:<5}{check.name}: {check.detail}")
        if check.fix and check.status != OK:
            lines.append(f"     fix: {check.fix}")
        if check.status == FAIL:
            exit_code = FINDING
    data = {"checks": [dataclasses.asdict(check) for check in checks]}
    return Outcome(exit_code, "\n".join(lines), data)


def _check_host(settings: Settings, image: str | None) -> list[Check]:
    try:
        host = select_host(settings, os.urandom(8).hex())
    except BrokenDriver as error:
        return [Check("driver", FAIL, error.problem, error.way_out)]
    with contextlib.closing(host):
        return _examine(host, settings, image)


def _software() -> Check:
    parts = [f"{name} {metadata.version(name)}" for name in _LISTED_PACKAGES]
    parts.append(f"Python {platform.python_version()}")
    parts.append(f"{platform.system()} {platform.release()}")
    return Check("software", OK, ", ".join(parts))


def _from_the_project(settings: Settings) -> Iterator[Check]:
    for setting in settings.given.values():
        if setting.in_file:
            yield Check("setting", OK, f"{setting.origin} = {' '.join(setting.values)}")


def _examine(host: LocalHost, settings: Settings, image: str | None) -> list[Check]:
    if host.inventory is None:
        fix = (
            f"Use an instance with {settings.accelerator.title}'s driver loaded, or simulate one "
            f"with --neuron-sim={host.hardware.example}."
        )
        return [Check("driver", FAIL, host.hardware.why_none(), fix)]
    if image:
        settings = dataclasses.replace(settings, runtime="docker")
    checks = [
        *_hardware(host, host.inventory, settings),
        _state(host),
        check_caches(settings, host),
    ]
    if runtime_name(settings, host) == "docker":
        checks += _engine(host)
    elif not host.paths.simulated:
        checks.append(check_versions(host.inventory, installed()))
    if image and not any(check.status == FAIL for check in checks):
        from pytest_neuron.cli.trial import try_image

        checks += try_image(host, settings, image)
    return checks


def _hardware(host: LocalHost, inventory: Inventory, settings: Settings) -> Iterator[Check]:
    facts = [
        host.title,
        f"driver {inventory.driver_version or 'of unknown version'}",
        *host.hardware.describe(inventory, host.allowed),
    ]
    yield Check("driver", OK, ", ".join(facts))
    driver = host.hardware.open_driver(inventory, settings.ignore_evidence)
    with contextlib.closing(driver):
        evidence = list(driver.check_evidence(host.allowed))
        yield from driver.check_devices(host.allowed)
        yield from _cores_in_use(host, driver)
    yield from evidence


def _cores_in_use(host: LocalHost, driver: Driver) -> Iterator[Check]:
    try:
        state = Ledger(host.paths.state_dir).peek()
    except LeaseError:
        return  # the check of the state directory says why
    for slots, use, why in outside_the_ledger(driver, state):
        if use == "busy" and slots & host.allowed:
            fix = "End the holder. If there is none, reload the driver."
            yield Check(driver.inventory.name(slots), WARN, f"in use: {why}", fix)


def _state(host: LocalHost) -> Check:
    path = host.paths.state_dir
    fix = f"`sudo install -d -m 0777 {path}`, or give every run another --neuron-state-dir."
    try:
        with Ledger(path).change() as state:
            mode = path.stat().st_mode
    except LeaseError as error:
        return Check("state", FAIL, str(error), "See the message.")
    if mode & stat.S_ISVTX:
        return Check("state", FAIL, f"{path} is sticky", fix)
    if not os.access(path, os.W_OK):
        return Check("state", FAIL, f"{path} is not writable", fix)
    if state.blocks and host.inventory:
        blocked = host.inventory.name(state.blocked)
        return Check("state", FAIL, f"{blocked} blocked", "`pytest-neuron reap`")
    if not mode & (stat.S_IWOTH | stat.S_IWGRP):
        detail = f"other users can't write to {path}, so their runs will fail"
        return Check("state", WARN, detail, fix)
    return Check("state", OK, str(path))


def _engine(host: LocalHost) -> Iterator[Check]:
    from pytest_neuron.runtimes.docker.connection import DockerConnection

    state_dir = host.paths.state_dir
    try:
        with contextlib.closing(DockerConnection()) as engine:
            rootless = ", rootless," if engine.is_rootless else ""
            yield Check("engine", OK, f"{engine.name}{rootless} at {engine.address}")
            if engine.own_container:
                yield _runner_in_a_container(state_dir, engine.host_path(state_dir))
    except EngineError as error:
        yield Check("engine", FAIL, error.problem, error.way_out or "Restart the engine.")


def _runner_in_a_container(state_dir: Path, on_the_host: str | None) -> Check:
    name = "runner in a container"
    fix = f"Mount {state_dir} from the host in every runner, or they will double-book cores."
    if on_the_host:
        return Check(name, OK, f"the state directory is the host's {on_the_host}", fix)
    return Check(name, FAIL, "the state directory is private to this container", fix)
