"""The settings that the plugin and the command line share, and how their values are read."""

from __future__ import annotations

import os
import re
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_neuron.core.accelerators import ACCELERATORS, NEURON, NVIDIA, Accelerator
from pytest_neuron.errors import InputError
from pytest_neuron.util.ranges import parse_ids
from pytest_neuron.util.redaction import redact
from pytest_neuron.util.urls import parse_url

SOURCES = ("marks", "pids", "memory")
DEFAULT_STATE_DIR = Path("/var/tmp/pytest-neuron")
# CI systems set a variable to nothing for "no value". For these settings that would widen the run
# to all of the host, so there it is an error.
LIMITS = ("devices", "cores")

_ABOUT_THIS_HOST = (*LIMITS, "sim", "root", "worker_cores")
_REAL_DEVICES = Path("/dev")
_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")
_SECONDS_IN = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_WEEK = 7 * 86400


@dataclass(frozen=True)
class Given:
    """A value as it was typed, and where."""

    values: Sequence[str]
    origin: str
    # Relative paths start here.
    base: Path
    in_file: bool = False

    @property
    def is_blank(self) -> bool:
        return not "".join(self.values).strip()


@dataclass(frozen=True)
class Suite:
    """What pytest's own options say about the run."""

    root: str = ""
    # The names of its test files, as patterns.
    test_files: tuple[str, ...] = ("conftest.py", "test_*.py", "*_test.py")
    clears_cache: bool = False


@dataclass(frozen=True)
class Settings:
    """The value of every option, read once. `given` says where each came from."""

    accelerator: Accelerator = NEURON
    devices: tuple[int, ...] | None = None
    cores: tuple[int, ...] | None = None
    require: bool = False
    sim: str | None = None
    runtime: str | None = None
    kube_context: str | None = None
    kube_namespace: str | None = None
    kube_template: Path | None = None
    image: Mapping[str, str] = field(default_factory=dict)
    attach: Mapping[str, str] = field(default_factory=dict)
    keep: bool = False
    keep_idle: float = 1800.0
    reorder: bool = True
    worker_cores: int | None = None
    lease_timeout: float = 1800.0
    load_timeout: float = 3600.0
    release_timeout: float = 120.0
    progress: float = 30.0
    live_logs: bool = False
    cache_dir: Path | None = None
    log_dir: Path | None = None
    report: Path | None = None
    update_references: bool = False
    plan: bool = False
    root: Path = Path("/")
    state_dir: Path | None = None
    ignore_evidence: tuple[str, ...] = ()
    given: Mapping[str, Given] = field(default_factory=dict)
    suite: Suite = Suite()
    # For a side of a gate, where a test that passed may yet have a finding.
    keeps_every_log: bool = False


def variable_for(name: str) -> str:
    return f"PYTEST_NEURON_{name.upper()}"


def from_variables(env: Mapping[str, str]) -> dict[str, Given]:
    """The settings that the environment gives."""
    given = {}
    for name in _READERS:
        variable = variable_for(name)
        if variable in env:
            given[name] = Given([env[variable]], variable, Path.cwd())
    return given


def read_settings(given: Mapping[str, Given]) -> Settings:
    """Read what was typed. A bad value is an `InputError` that says where it was given."""
    values: dict[str, Any] = {}
    for name, setting in given.items():
        if setting.is_blank and name not in LIMITS:
            if setting.origin.startswith("--"):
                raise InputError(f"{setting.origin} is empty: give a value or leave it out")
            continue
        try:
            values[name] = _READERS[name](setting)
        except InputError as error:
            shown = redact(" ".join(" ".join(setting.values).split()))[:60]
            raise InputError(f"{setting.origin}={shown}: {error}") from None
    origins = {name: given[name] for name in values}
    if "sim" in values:
        values["accelerator"] = _simulated_accelerator(values, origins)
    settings = Settings(**values, given=origins)
    if settings.sim and settings.root != Path("/"):
        raise InputError(
            f"{given['sim'].origin} and {given['root'].origin} both name a host; give only one"
        )
    if settings.keep:
        _check_keep(settings)
    if settings.runtime == "kubernetes":
        _check_kubernetes(settings)
    return settings


def _simulated_accelerator(values: Mapping[str, Any], given: Mapping[str, Given]) -> Accelerator:
    """The instance type decides. AWS names those with GPUs p5, g6 and so on."""
    implied = NVIDIA if re.match(r"[pg][0-9]", values["sim"]) else NEURON
    if values.get("accelerator", implied) != implied:
        raise InputError(
            f"{given['sim'].origin}={values['sim'][:40]} is no {values['accelerator'].title} host, "
            f"which {given['accelerator'].origin} asks for; give only one of them"
        )
    return implied


def refuse_a_standing_simulator(settings: Settings, origin: str | None) -> None:
    """Raise if a setting meant for laptops would turn a hardware run into a simulated one.

    `origin` is the file's key or the variable that names the simulator, if one does.
    """
    if not (settings.require and settings.sim and origin):
        return
    if any(_REAL_DEVICES.glob(f"{settings.accelerator.name}[0-9]*")):
        hardware = f"{settings.accelerator.title} {settings.accelerator.device}s"
        raise InputError(
            f"{settings.given['require'].origin} on a host with {hardware}, but {origin} "
            "selects the simulator, so no test would touch them. Remove that setting, or put "
            f"--neuron-sim={settings.sim} on the command line if you mean to simulate."
        )


def refuse_a_standing_update(settings: Settings, origin: str | None) -> None:
    """Raise if a file or a variable would have every run write its references, and judge none."""
    if settings.update_references and origin:
        raise InputError(
            f"with {origin}, no run would be judged by its references. Remove that setting, and "
            "put --neuron-update-references on the command line of the run that should write them."
        )


def _check_keep(settings: Settings) -> None:
    clashes = {
        "require": settings.require and "a kept server's release would go unchecked",
        "worker_cores": settings.worker_cores and "a worker's cores go back when it exits",
        "runtime": settings.runtime == "kubernetes" and "no pod outlives its run",
    }
    for name, why in clashes.items():
        if why:
            origins = f"{settings.given['keep'].origin} and {settings.given[name].origin}"
            raise InputError(f"{origins} can't go together, since {why}; leave one out")


def _check_kubernetes(settings: Settings) -> None:
    if not (settings.kube_context and settings.kube_namespace):
        raise InputError(
            "--neuron-runtime=kubernetes needs --neuron-kube-context and --neuron-kube-namespace. "
            "The current context is never used, because it may be production."
        )
    for name in _ABOUT_THIS_HOST:
        setting = settings.given.get(name)
        # In the file, a limit is meant for the runs that use the host.
        if setting and getattr(settings, name, None) and not (name in LIMITS and setting.in_file):
            raise InputError(
                f"{setting.origin} is about this machine's cores, and with "
                "--neuron-runtime=kubernetes the cluster gives out its own; leave it out"
            )


def _text(setting: Given) -> str:
    return ",".join(setting.values).strip().strip("'\"").strip()


def _words(setting: Given) -> list[str]:
    return _text(setting).replace(",", " ").split()


def _ids(setting: Given) -> tuple[int, ...] | None:
    text = _text(setting)
    if not text:
        raise InputError("the value is empty; give ids such as 0-7, or all, or leave it out")
    if text.lower() == "all":
        return None
    return parse_ids(text)


def _switch(setting: Given) -> bool:
    word = _text(setting).lower()
    if word in _TRUE:
        return True
    if word in _FALSE:
        return False
    raise InputError("expected true or false")


def _seconds(setting: Given) -> float:
    expected = "expected seconds from 0 to a week, such as 600, or 10m, or 1h"
    text = _text(setting).lower()
    number = text.rstrip(string.ascii_lowercase + " ")
    unit = text.removeprefix(number).strip()
    try:
        seconds = float(number) * _SECONDS_IN[unit]
    except (ValueError, KeyError):
        raise InputError(expected) from None
    if not 0 <= seconds <= _WEEK:
        raise InputError(expected)
    return seconds


def _worker_cores(setting: Given) -> int:
    text = _text(setting)
    if not (text.isdecimal() and len(text) < 4 and int(text) >= 1):
        raise InputError("expected a count of cores for each worker, such as 2")
    return int(text)


def _path(setting: Given) -> Path:
    return Path(os.path.abspath(setting.base / os.path.expanduser(_text(setting))))


def _root(setting: Given) -> Path:
    path = _path(setting)
    if not path.is_dir():
        raise InputError("no such directory; it should hold the host's dev and sys")
    return path


def _runtime(setting: Given) -> str:
    name = _text(setting).lower()
    if name not in ("docker", "process", "kubernetes"):
        raise InputError("expected docker, process or kubernetes")
    return name


def _accelerator(setting: Given) -> Accelerator:
    name = _text(setting).lower()
    if name not in ACCELERATORS:
        raise InputError(f"expected {' or '.join(ACCELERATORS)}")
    return ACCELERATORS[name]


def _namespace(setting: Given) -> str:
    name = _text(setting)
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name):
        raise InputError("expected a namespace's name, of lower-case letters, digits and hyphens")
    return name


def _pairs(setting: Given, expected: str) -> list[tuple[str, str]]:
    # Spaces separate the pairs, so those around an equals sign go first.
    text = "=".join(part.strip() for part in _text(setting).split("="))
    pairs = []
    for pair in text.replace(",", " ").split():
        name, _, value = pair.partition("=")
        if not name or not value:
            raise InputError(expected)
        # A bare word may be a kind, such as vLLM. Only an image's tag tells capitals apart.
        if name.isalpha():
            name = name.lower()
        pairs.append((name, value))
    return pairs


def _images(setting: Given) -> dict[str, str]:
    expected = "expected NAME=IMAGE, where NAME is vllm, tgi, torchserve or an image"
    swaps: dict[str, str] = {}
    for name, image in _pairs(setting, expected):
        if swaps.setdefault(name, image) != image:
            raise InputError(f"{name} is given two images; keep one")
    return swaps


def _urls(setting: Given) -> dict[str, str]:
    expected = "expected NAME=URL, where NAME is a kind, such as vllm, or a model"
    urls: dict[str, str] = {}
    for name, given in _pairs(setting, expected):
        url = parse_url(given)
        if urls.setdefault(name, url) != url:
            raise InputError(f"{name} is given two URLs; keep one")
    return urls


def _sources(setting: Given) -> tuple[str, ...]:
    names = tuple(word.lower() for word in _words(setting))
    if not set(names) <= set(SOURCES):
        raise InputError(f"expected any of {', '.join(SOURCES)}")
    return names


_READERS: dict[str, Callable[[Given], object]] = {
    "accelerator": _accelerator,
    "devices": _ids,
    "cores": _ids,
    "require": _switch,
    "sim": lambda setting: _text(setting).lower(),
    "runtime": _runtime,
    "kube_context": _text,
    "kube_namespace": _namespace,
    "kube_template": _path,
    "image": _images,
    "attach": _urls,
    "keep": _switch,
    "keep_idle": _seconds,
    "reorder": _switch,
    "worker_cores": _worker_cores,
    "lease_timeout": _seconds,
    "load_timeout": _seconds,
    "release_timeout": _seconds,
    "progress": _seconds,
    "live_logs": _switch,
    "cache_dir": _path,
    "log_dir": _path,
    "report": _path,
    "update_references": _switch,
    "plan": _switch,
    "root": _root,
    "state_dir": _path,
    "ignore_evidence": _sources,
}
