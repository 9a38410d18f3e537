"""What each cause looks like in a log, in one file for each program.

To teach it a new message, add a phrase to a row, and a line to tests/data/failure_lines.txt.
A phrase is plain text, in any case, in which `*` stands for anything on the same line.
"""

from __future__ import annotations

from pytest_neuron.diagnosis.signatures import (
    compiler,
    cuda,
    hub,
    neuron_models,
    other_servers,
    pytorch,
    runtime,
    system,
    tgi,
    torchserve,
    transformers,
    vllm,
)
from pytest_neuron.diagnosis.signatures.rows import Program, Signature

__all__ = ["ALL", "Signature"]

ALL = Program.joined(
    runtime.PROGRAM,
    compiler.PROGRAM,
    neuron_models.PROGRAM,
    hub.PROGRAM,
    transformers.PROGRAM,
    pytorch.PROGRAM,
    cuda.PROGRAM,
    vllm.PROGRAM,
    tgi.PROGRAM,
    torchserve.PROGRAM,
    other_servers.PROGRAM,
    system.PROGRAM,
)
