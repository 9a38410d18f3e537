"""A server as a compose file or a manifest describes it, and what reading either has in common."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from pytest_neuron.core.launch import host_file
from pytest_neuron.core.variables import (
    CORE_COUNT_VARIABLE,
    GPUS_VARIABLE,
    HOOK_DEVICES,
    HOOK_GPUS,
    PINNING_VARIABLES,
)
from pytest_neuron.errors import InputError, hide_expected
from pytest_neuron.kinds import flags
from pytest_neuron.kinds.commands import Invocation, with_variables
from pytest_neuron.util.ranges import parse_ids
from pytest_neuron.util.redaction import redact
from pytest_neuron.util.words import split_line

__tracebackhide__ = hide_expected


@dataclass(frozen=True, kw_only=True)
class Deployed:
    """What the file states, with the caller's `command=`, `env=` and `model=` applied."""

    # If not empty, it replaces the image's own.
    entrypoint: list[str] = field(repr=False)
    args: list[str] = field(repr=False)
    env: Mapping[str, Any] = field(repr=False)
    volumes: Mapping[str, str]
    workdir: str | None
    model: str | os.PathLike[str] | None
    stated_ports: Sequence[int]

    @property
    def as_written(self) -> list[str]:
        """The command that its container is given."""
        return [*self.entrypoint, *self.args]

    @property
    def command(self) -> list[str]:
        """The command with its script's variables replaced, for reading."""
        return with_variables(self.as_written, self.env)

    def host_file(self, path: str) -> Path | None:
        return host_file(os.path.join(self.workdir or "/", path), self.volumes)

    def ports(self) -> list[int]:
        return list(self.stated_ports)

    def common_arguments(self) -> dict[str, Any]:
        """Returns the arguments that every kind of spec takes."""
        replaced_by_lease = (*PINNING_VARIABLES, HOOK_DEVICES, GPUS_VARIABLE, HOOK_GPUS)
        env = {name: value for name, value in self.env.items() if name not in replaced_by_lease}
        return {
            "command": self.as_written,
            "env": env,
            "volumes": self.volumes,
            "workdir": self.workdir,
        }

    def model_arguments(self, in_command: str | None, otherwise: str | None) -> dict[str, Any]:
        """Returns the model and the port. `otherwise` is the model when the command names none."""
        if self.entrypoint[:1] == [in_command]:
            in_command = None  # it is a program
        stated = in_command or otherwise or ""
        is_known = not re.search(r"[$`]", stated)
        if not (is_known or self.model):
            raise InputError(
                f"its model is unknown, since the file doesn't settle {redact(stated)!r:.80}; "
                "pass model=..., or the variable in env="
            )
        if self.model and is_known and in_command not in (None, "", os.fspath(self.model)):
            raise InputError(
                f"its command serves {in_command}, which model= can't change; "
                "pass command= too, or env= if a variable names it"
            )
        model = self.model or in_command or otherwise
        if not model:
            message = "it names no model that can be found; pass model=..."
            if any(word[:1].isspace() for word in self.command):
                message += " Note that a backslash does not join lines in a compose command"
            raise InputError(message)

        arguments: dict[str, Any] = {"model": model}
        if len(self.stated_ports) == 1:
            arguments["port"] = self.stated_ports[0]
        return arguments

    def cores_in_variables(self) -> int | None:
        """How many cores its variables let it see, if they say."""
        for name in PINNING_VARIABLES:
            if self.env.get(name):
                return count_ids(name, self.env[name])
        return flags.number(self.env.get(CORE_COUNT_VARIABLE))


class DeploymentReader:
    """Finds in a deployment's file what only one kind of server can find there."""

    # Whether the spec needs the file's probe, since its kind can't tell by itself when it is ready.
    takes_ready_path: ClassVar[bool] = False

    def arguments_from(self, service: Deployed) -> dict[str, Any]:
        """The arguments of the spec, beside those that every kind takes."""
        return service.model_arguments(None, None)

    def invocation_in(self, command: Sequence[str]) -> Invocation | None:
        """Where a command starts the server; None for a kind that has no program of its own."""
        return None

    def cores_for(self, service: Deployed) -> int | None:
        """How many cores a compose service's own settings call for."""
        return flags.number(service.env.get("HF_NUM_CORES"))


def ignored(overrides: dict[str, Any]) -> list[str]:
    """Takes `ignore=` out of the overrides."""
    ignore = overrides.pop("ignore", None) or []
    if isinstance(ignore, str):
        return [ignore]
    return list(ignore)


def added_to(stated: Mapping[str, Any], overrides: dict[str, Any], key: str) -> dict[str, Any]:
    """Takes a mapping out of the overrides, and lays it over what the file states."""
    added = overrides.pop(key, {})
    if not isinstance(added, Mapping):
        raise InputError(f"{key}= takes a mapping")
    return {**stated, **added}


def has_its_command(entrypoint: Sequence[str], overrides: Mapping[str, Any]) -> bool:
    """Whether any of the command is the file's, or its image's."""
    return bool(entrypoint) or not overrides.get("command")


def words_of(command: Any) -> list[str]:
    if isinstance(command, str):
        return split_line(command)
    return [str(word) for word in command or ()]


def count_ids(variable: str, value: object) -> int:
    try:
        return len(parse_ids(str(value)))
    except InputError as error:
        raise InputError(f"{variable}: {error}") from None
