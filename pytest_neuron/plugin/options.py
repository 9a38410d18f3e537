"""The plugin's names, and each setting as a flag, a variable and an ini key, in that order."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_neuron.settings import Given

MARKERS = {
    "neuron": "(cores=None, devices=None, family=None, lnc=None, real=False, own_process=False): "
    "lease Neuron cores for this test, or skip it where they can't be had",
    "neuron_server": "(spec): the server that the neuron_server fixture gives, shared by all "
    "tests that name an equal spec",
}
FIXTURES = frozenset(
    f"neuron_{name}"
    for name in ("host", "lease", "server", "launch", "factory", "container", "check")
)
# The name of each one's value (None for a switch), and its help.
OPTIONS = {
    "accelerator": ("neuron|nvidia", "The sort of hardware to lease. Default: neuron."),
    "devices": ("IDS", "Devices that this run may use, such as 0-7, 0-3,8 or all. Default: all."),
    "cores": ("IDS", "The same limit, in logical cores."),
    "require": (
        None,
        "Fail if a Neuron test skips for want of hardware, none runs, or a release is unverified.",
    ),
    "sim": ("INSTANCE", "Run on a simulated host, such as trn1.32xlarge."),
    "runtime": (
        "docker|process|kubernetes",
        "Where servers run. Default: docker, or process when simulated.",
    ),
    "kube_context": ("NAME", "The kubeconfig's context to run pods in. There is no default."),
    "kube_namespace": ("NAME", "The namespace to run pods in. There is no default."),
    "kube_template": ("FILE", "A Pod that every pod starts from, for its volumes and scheduler."),
    "image": (
        "NAME=IMAGE",
        "Use IMAGE for a kind (vllm, tgi, torchserve) or in place of an image. Repeatable.",
    ),
    "attach": (
        "NAME=URL",
        "Test the server that runs at URL, in place of starting a kind or a model. Repeatable.",
    ),
    "keep": (None, "Leave shared servers running after the run, and use those that are."),
    "keep_idle": ("SECONDS", "How long a kept server waits for its next run. Default: 1800."),
    "reorder": (
        "true|false",
        "Whether to move tests that share a server next to each other. Default: true.",
    ),
    "worker_cores": (
        "N",
        "Lease N cores for the life of each test process, to use the runtime inside pytest.",
    ),
    "lease_timeout": ("SECONDS", "How long to wait for cores that other runs hold. Default: 1800."),
    "load_timeout": ("SECONDS", "How long a server may take to be ready. Default: 3600."),
    "release_timeout": ("SECONDS", "How long cores may stay held after a stop. Default: 120."),
    "progress": ("SECONDS", "The time between progress lines; 0 turns them off. Default: 30."),
    "live_logs": (None, "Print each server's log as it is written."),
    "cache_dir": ("DIR", "The compile and model caches. Default: ~/.cache/pytest-neuron."),
    "log_dir": ("DIR", "Where failed servers' logs are kept. Default: a temporary folder."),
    "report": ("FILE", "Write the run as JSON, for `pytest-neuron compare` and `report`."),
    "update_references": (
        None,
        "Have assert_matches write its reference, from a server that you trust.",
    ),
    "plan": (None, "Print what would start, and run nothing."),
    "root": ("DIR", "Where the host's dev, sys and opt/aws/neuron are. Default: /."),
    "state_dir": (
        "DIR",
        "Leases and blocked cores, for all users of the host. Default: /var/tmp/pytest-neuron.",
    ),
    "ignore_evidence": (
        "SOURCE",
        "Don't use marks, pids or memory as evidence of who holds a core. Repeatable.",
    ),
}
_REPEATABLE = ("image", "attach", "ignore_evidence")


def declare(parser: pytest.Parser) -> None:
    """Add every flag and ini key."""
    group = parser.getgroup("neuron", "model servers on AWS Neuron")
    for name, (metavar, text) in OPTIONS.items():
        flag = _flag(name)
        key = f"neuron_{name}"
        if metavar:
            group.addoption(flag, dest=key, help=text, action="append", metavar=metavar)
        else:
            group.addoption(flag, dest=key, help=text, action="append_const", const="true")
        parser.addini(key, f"As {flag}.", type="linelist", default=None)


def _flag(name: str) -> str:
    return f"--neuron-{name.replace('_', '-')}"


def _flagged(config: pytest.Config, name: str) -> list[str] | None:
    # Before the conftests are read, only this first reading of the command line has them.
    values: list[str] | None = getattr(config.known_args_namespace, f"neuron_{name}", None)
    if values and name not in _REPEATABLE:
        return values[-1:]
    return values


def _in_file(config: pytest.Config, name: str) -> list[str] | None:
    key = f"neuron_{name}"
    try:
        value = config.getini(key)
    except (pytest.UsageError, TypeError):
        value = _in_toml(config, key)
    if value is None:
        return None
    if isinstance(value, dict):
        return [f"{left}={right}" for left, right in value.items()]
    if isinstance(value, list):
        return [str(item) for item in value]
    return [str(value)]


def _in_toml(config: pytest.Config, key: str) -> Any:
    """pytest's own TOML gives a key one type, and people write 3, "0-7" and [0, 1] alike."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib  # pytest's own dependency

    assert config.inipath
    document = tomllib.loads(config.inipath.read_text("utf-8-sig"))
    if config.inipath.name == "pyproject.toml":
        document = document["tool"]
    table = document["pytest"]
    return table.get("ini_options", table)[key]


def is_set(config: pytest.Config, name: str) -> bool:
    """Whether a setting was given anywhere, without reading its value."""
    return (
        _flagged(config, name) is not None
        or f"PYTEST_NEURON_{name.upper()}" in os.environ
        or _in_file(config, name) is not None
    )


def gather(config: pytest.Config) -> dict[str, Given]:
    """Each setting that was given, from the place that counts most."""
    from pytest_neuron.settings import from_variables

    variables = from_variables(os.environ)
    given = {}
    for name in OPTIONS:
        setting = _find(config, name, variables.get(name))
        if setting is not None:
            given[name] = setting
    return given


def standing_origin(config: pytest.Config, name: str) -> str | None:
    """Where a setting comes from, unless that is the command line of this very run."""
    given = gather(config).get(name)
    flag = _flag(name)
    if given is None or any(str(word).startswith(flag) for word in config.invocation_params.args):
        return None
    if given.origin != flag:
        return given.origin
    if flag in os.environ.get("PYTEST_ADDOPTS", ""):
        return f"{flag} in PYTEST_ADDOPTS"
    if any(word.startswith(flag) for word in config.getini("addopts")):
        return f"{flag} in addopts"
    return None


def _find(config: pytest.Config, name: str, variable: Given | None) -> Given | None:
    from pytest_neuron.settings import LIMITS, Given

    values = _flagged(config, name)
    if values is not None:
        return Given(values, _flag(name), config.invocation_params.dir)

    if variable and (name in LIMITS or not variable.is_blank):
        return variable

    values = _in_file(config, name)
    if values is None:
        return None
    base = config.invocation_params.dir
    if config.inipath:
        base = config.inipath.parent
    uncommented = [value.partition(" #")[0].partition(" ;")[0] for value in values]
    return Given(uncommented, f"neuron_{name}", base, in_file=True)
