"""TensorRT-LLM, behind `trtllm-serve` or `dynamo.trtllm`: what its engine logs.

Dynamo's card and `/server_info` repeat the request, even after the engine has cut the length.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from pytest_neuron.core.log import Log
from pytest_neuron.errors import NoEvidence
from pytest_neuron.kinds import flags
from pytest_neuron.probes.evidence import Reading, Source, last_line, matches_in

LOG_LEVEL = "TLLM_LOG_LEVEL"
# Under mpirun the processes may outlive this.
TERMINAL_LINE = re.compile("RuntimeError: Executor worker returned error")
SERVES = re.compile("Application startup complete")
_PROGRAM = re.compile(r"\b(?:trtllm-serve|dynamo\.trtllm|tensorrt_llm\.commands\.serve)(?![\w-])")
_FLAGS = {
    "batch_size": ("--max-batch-size",),
    "sequence_length": ("--max-seq-len",),
    "tensor_parallel": ("--tensor-parallel-size", "--tp-size"),
}
# It is logged for a trial cache first, and then for the one that serves.
_EXECUTOR = (
    r"\[TRT-LLM\].{0,80}? max_seq_len=([0-9]{1,9}), max_num_requests=[0-9]{1,9}, "
    r"max_num_tokens=\w{1,9}, max_batch_size=([0-9]{1,9})"
)
# The model's own limit, the engine's arguments, and Dynamo's echo of them.
_A_STATED_LENGTH = (
    r"(?:using inferred value |Setting max_seq_len to |(?<!,) max_seq_len=(?=[0-9]+ \w+=)"
    r"|'max_seq_len': )([0-9]{1,9})"
)
# The executor adds a token for its overlap scheduler, and a few for each draft token.
_MOST_SPARE_TOKENS = 256


def is_run_by(command: Iterable[object]) -> bool:
    return any(_PROGRAM.search(str(word)) for word in command)


def settings_in(words: Sequence[str]) -> dict[str, int]:
    """The settings that these arguments ask for."""
    asked = {name: flags.number_of(words, *names) for name, names in _FLAGS.items()}
    return {name: value for name, value in asked.items() if value}


def source(log: Log) -> Source:
    where = "TensorRT-LLM's last line `max_seq_len=..., max_batch_size=...`"
    gives = ("batch_size", "sequence_length")
    return Source(where, gives, lambda: _read(log), changes=True, outlasts=True)


def _read(log: Log) -> Reading:
    reading = last_line(log, _EXECUTOR, "sequence_length", "batch_size")
    if not reading:
        raise NoEvidence(f"its PyTorch backend logs that with env={{'{LOG_LEVEL}': 'INFO'}}")
    room, line = reading["sequence_length"]
    reading["sequence_length"] = (_without_spare_tokens(room, log), line)
    return reading


def _without_spare_tokens(room: int, log: Log) -> int:
    """The length for which the executor made this much room. An echo can only lower it."""
    stated = {int(found[1]) for found in matches_in(log, _A_STATED_LENGTH)}
    just_below = [length for length in stated if 0 <= room - length <= _MOST_SPARE_TOKENS]
    return min(just_below, default=room)
