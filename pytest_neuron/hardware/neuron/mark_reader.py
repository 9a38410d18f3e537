"""Runs `mark_probe.py` as a child."""

from __future__ import annotations

from pathlib import Path

from pytest_neuron.hardware.child import Child


class MarkReader(Child):
    """The child process that opens device nodes for us."""

    def __init__(self, ioctl: Path | None) -> None:
        arguments = [str(ioctl)] if ioctl else []
        super().__init__(Path(__file__).with_name("mark_probe.py"), arguments)
