"""Reads vLLM's arguments as vLLM does: from its command line, and from its --config file."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pytest_neuron.errors import InputError
from pytest_neuron.kinds import flags
from pytest_neuron.kinds.commands import Invocation, read_command

MODULE = "vllm.entrypoints.openai.api_server"
SERVE = ("vllm", "serve")
OPTIMUM = ("optimum-cli", "neuron", "serve")
_PROGRAMS = (SERVE, OPTIMUM, ("python*", "-m", MODULE), ("python*", "-u", "-m", MODULE))
# Each setting's flags. vLLM's own comes first.
FLAGS = {
    "batch_size": ("--max-num-seqs", "--batch-size"),
    "sequence_length": ("--max-model-len", "--sequence-length"),
    "tensor_parallel": ("--tensor-parallel-size", "-tp"),
    "dtype": ("--dtype",),
}
OPTIMUM_FLAGS = {
    "batch_size": "--batch_size",
    "sequence_length": "--sequence_length",
    "tensor_parallel": "--tensor_parallel_size",
}
_TAKE_ONE_VALUE = {
    *(flag for names in FLAGS.values() for flag in names),
    *("--host", "--port", "--config", "--seed", "--block-size", "--revision", "--tokenizer"),
}
# The flags that only Neuron's builds know, and those whose values may be for Neuron alone.
_NEURON_FLAGS = ("--override-neuron-config", "--batch-size", "--sequence-length")
_MAY_NAME_NEURON = ("--additional-config", "--kv-transfer-config", "--device")
_ANOTHER_PROGRAM = re.compile(r"(.*/)?python[0-9.]*|.*\.(sh|py)")


def read_invocation(command: Sequence[object]) -> Invocation:
    if command and command[0] == "serve":
        # The image's entrypoint is `vllm`.
        return read_command(["vllm", *command], _PROGRAMS)
    return read_command(command, _PROGRAMS)


def runs_another_program(invocation: Invocation) -> bool:
    """Whether the command starts something of the user's own, which may start vLLM in any way."""
    if invocation.program or not invocation.arguments:
        return False
    if invocation.script is not None:
        return True
    return bool(_ANOTHER_PROGRAM.fullmatch(invocation.arguments[0]))


def model_in(invocation: Invocation) -> str | None:
    """The model that a command names, by its position or with --model."""
    words = invocation.arguments
    is_first = words and not words[0].lstrip().startswith("-")
    if is_first and not runs_another_program(invocation):
        return words[0]
    return flags.value_of(words, "--model")


def positional_model(words: Sequence[str]) -> str | None:
    """The model among the words after `vllm serve`, unless it might be a flag's value."""
    rest = list(words)
    while rest and rest[0].lstrip().startswith("-"):
        flag = rest.pop(0)
        is_a_switch = bool(rest) and rest[0].startswith("--")
        if "=" in flag or is_a_switch:
            continue
        if flag.replace("_", "-") not in _TAKE_ONE_VALUE:
            return None
        del rest[:1]
    return rest[0] if rest else None


def with_config(words: Sequence[str], on_host: Callable[[str], Path | None]) -> list[str]:
    """The words, after those that their --config file stands for. So the words count last.

    A file that is not on this host adds nothing.
    """
    path = config_file(words, on_host)
    if path is None:
        return list(words)
    return [*_read_config(path), *words]


def config_file(words: Sequence[str], on_host: Callable[[str], Path | None]) -> Path | None:
    """The file of `--config FILE`. vLLM ignores `--config=FILE`."""
    if "--config" not in words:
        return None
    return on_host(flags.value_of(words, "--config") or "")


def _read_config(path: Path) -> list[str]:
    from pytest_neuron.util.yamlfile import Typed, read_yaml  # PyYAML is slow to import

    settings = read_yaml(path, "vLLM --config file", Typed) or {}
    if not isinstance(settings, dict):
        raise InputError(f"the vLLM --config file {path} must be lines of `flag: value`")
    words = []
    for name, value in settings.items():
        if isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        elif isinstance(value, dict):
            words += [f"--{name}", json.dumps(value)]
        elif value is True:
            words += [f"--{name}"]
        elif value is not False:
            words += [f"--{name}", str(value)]
    return words


def settings_in(words: Sequence[str]) -> dict[str, int | str]:
    """The settings that these arguments ask for."""
    asked: dict[str, int | str] = {}
    for name, names in FLAGS.items():
        value = flags.value_of(words, *names)
        if value:
            asked[name] = flags.number(value) or value
    return asked


def for_neuron_only(words: Sequence[str]) -> str | None:
    """The first flag that only a Neuron build would obey."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        # vLLM also takes a key of a JSON value as `--flag.key VALUE`.
        flag, _, key = name.partition(".")
        flag = flag.replace("_", "-")
        setting = key + (value if equals else following)
        if flag in _NEURON_FLAGS or (flag in _MAY_NAME_NEURON and "neuron" in setting.lower()):
            return name
    return None


def degree_in(words: Sequence[str]) -> int | None:
    """The tensor-parallel degree."""
    return flags.number_of(words, *FLAGS["tensor_parallel"])


def replicas_in(words: Sequence[str]) -> int:
    """How many groups of tensor-parallel ranks these arguments start."""
    data_parallel = flags.number_of(words, "--data-parallel-size", "-dp") or 1
    pipeline_parallel = flags.number_of(words, "--pipeline-parallel-size", "-pp") or 1
    return data_parallel * pipeline_parallel


def from_variables(env: Mapping[str, str | None]) -> list[str]:
    """What optimum-neuron's entrypoint makes of SM_ON_* variables. An empty one is a switch."""
    words = []
    for name, value in env.items():
        if name.startswith("SM_ON_") and value is not None:
            words.append("--" + name.removeprefix("SM_ON_").lower())
            if value:
                words.append(value)
    return words
