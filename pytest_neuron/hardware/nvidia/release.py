"""Judges from NVML whether a holder let go of its GPUs."""

from __future__ import annotations

from pytest_neuron.core.values import Release, SourceReading
from pytest_neuron.hardware.inventory import Span
from pytest_neuron.hardware.monitor import IsOurs, Monitor
from pytest_neuron.hardware.nvidia.readings import Gpus, Reading, faults_in


class GpuMonitor(Monitor):
    """A GPU is leased whole and idle, so whatever is on it afterwards holds it."""

    def __init__(self, gpus: Gpus, span: Span) -> None:
        super().__init__(span, baseline=None)
        self._gpus = gpus
        # Whether the holder would be in the list of processes, if it were there.
        self._would_be_listed = gpus.lists_every_process

    def calibrate(self, loaded: bool = False) -> None:
        if not self._would_be_listed:
            readings = self._gpus.read(self.span.slots)
            self._would_be_listed = any(reading.processes for reading in readings)

    def read(self, is_ours: IsOurs, ask_all: bool = True) -> Release:
        readings = self._gpus.read(self.span.slots)
        findings = (self._judge_pids(readings), _judge_memory(readings))
        holders = tuple(dict.fromkeys(one for each in readings for one in each.processes or ()))
        fault = faults_in(readings)
        if fault or any(finding.held for finding in findings):
            return Release("held", findings, holders, fault=fault)
        if any(reading.has_error for reading in readings):
            return Release("unverified", findings, in_doubt=True)
        if any(finding.held is False for finding in findings):
            return Release("free", findings)
        return Release("unverified", findings)

    def fault(self) -> str | None:
        return faults_in(self._gpus.read(self.span.slots))

    def _judge_pids(self, readings: list[Reading]) -> SourceReading:
        listed = [
            f"{process} on GPU {reading.device.index}"
            for reading in readings
            for process in reading.processes or ()
        ]
        if listed:
            return SourceReading("pids", True, ", ".join(listed))
        for reading in readings:
            if reading.processes is None:
                return SourceReading("pids", None, reading.silent["pids"])
        if self._would_be_listed:
            return SourceReading("pids", False, "no process listed")
        return SourceReading("pids", None, "none listed, which in a container proves nothing")


def _judge_memory(readings: list[Reading]) -> SourceReading:
    in_use = [
        f"{reading.memory >> 20} MiB in use on GPU {reading.device.index}"
        for reading in readings
        if reading.memory and reading.has_memory_in_use
    ]
    if in_use:
        return SourceReading("memory", True, ", ".join(in_use))
    for reading in readings:
        if reading.memory is None:
            return SourceReading("memory", None, reading.silent["memory"])
    return SourceReading("memory", False, "idle")
