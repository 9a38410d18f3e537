"""Runs `neuron-ls` and reads its JSON."""

from __future__ import annotations

import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_neuron.core.values import Process
from pytest_neuron.errors import NeuronError
from pytest_neuron.hardware.child import abandon
from pytest_neuron.util.locking import locked

TIMEOUT = 15.0
_TRIES = 3


class ToolError(NeuronError):
    """`neuron-ls` is absent, hung, failed, or printed something unknown."""


class ToolTimeout(ToolError):
    """`neuron-ls` is waiting for a device, as it does during a reset. It may answer next time."""


@dataclass(frozen=True)
class Listed:
    """One device, as `neuron-ls` describes it."""

    index: int
    logical_cores: int
    lnc: int
    first_core: int | None
    links: tuple[int, ...]
    instance_type: str | None
    processes: tuple[Process, ...]


def parse(text: str) -> dict[int, Listed]:
    """The devices in the tool's JSON, by their index."""
    try:
        entries = json.loads(text)
        if not isinstance(entries, list):
            raise TypeError("the top level is not an array")
        return {listed.index: listed for listed in map(_device, entries)}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ToolError(f"neuron-ls printed JSON of an unknown shape ({error!r})") from None


def without_arguments(text: str) -> str:
    """The tool's JSON, fit to pass on. Other users' command lines may hold their secrets."""
    entries = json.loads(text)
    for entry in entries:
        for process in entry.get("neuron_processes") or ():
            process["command"] = str(process.get("command") or "").partition(" ")[0]
    return json.dumps(entries, indent=2) + "\n"


def _device(entry: dict[str, Any]) -> Listed:
    # A key with no value may be missing or null.
    core_ids = entry.get("neuroncore_ids") or ()
    lnc = entry.get("logical_neuroncore_config") or 1
    links = entry.get("connected_to") or ()
    processes = entry.get("neuron_processes") or ()
    instance_type = None
    if entry.get("instance_type"):
        instance_type = str(entry["instance_type"])
    first_core = min(map(_whole, core_ids), default=None)
    return Listed(
        index=_whole(entry["neuron_device"]),
        logical_cores=_whole(entry["nc_count"], least=1),
        lnc=_whole(lnc, least=1),
        first_core=first_core,
        links=tuple(sorted(map(_whole, links))),
        instance_type=instance_type,
        processes=tuple(map(_process, processes)),
    )


def _process(entry: dict[str, Any]) -> Process:
    return Process(
        pid=_whole(entry["pid"]),
        command=str(entry.get("command") or ""),
        uses_runtime=entry.get("neuron_runtime_version") != "NA",
    )


def _whole(value: object, least: int = 0) -> int:
    if not isinstance(value, int) or value < least:
        raise ValueError(f"{value!r} is not a whole number from {least}")
    return value


class NeuronLs:
    """Runs the tool, one call at a time on a host.

    Each call takes one of every device's 16 process slots, so many at once can fail a start.
    """

    def __init__(self, root: Path) -> None:
        # Its folder is often missing from PATH. Another root must never reach this host's tool.
        self._stock = root / "opt/aws/neuron/bin/neuron-ls"
        self.path: str | None = None
        if self._stock.is_file():
            self.path = str(self._stock)
        elif root == Path("/"):
            self.path = shutil.which("neuron-ls")
        self._flags = ["--json-output", "--show-all-procs"]
        # What it printed at its last good call.
        self.output: str | None = None

    def devices(self) -> dict[int, Listed]:
        if self.path is None:
            raise ToolError(f"neuron-ls is not installed ({self._stock})")
        for _ in range(_TRIES):
            code, out, err = self._run(self.path)
            if "unknown flag" in (out + err)[:200].lower():
                self._flags = ["--json-output"]
            elif code == 0:
                listed = parse(out)
                self.output = out
                return listed
        raise ToolError(f"neuron-ls failed with exit code {code}: {_last_words(out, err)}")

    def _run(self, path: str) -> tuple[int, str, str]:
        try:
            with locked(path, timeout=4 * TIMEOUT):
                return run_briefly([path, *self._flags], TIMEOUT)
        except (subprocess.TimeoutExpired, TimeoutError):
            raise ToolTimeout(f"neuron-ls gave no answer in {TIMEOUT:g} s") from None
        except OSError as error:
            raise ToolError(f"neuron-ls can't be run: {error}") from None


def _last_words(out: str, err: str) -> str:
    for text in (err, out):
        lines = text.strip().splitlines()
        if lines:
            return lines[-1][:200]
    return "no output"


def run_briefly(command: list[str], timeout: float) -> tuple[int, str, str]:
    """Like `subprocess.run`, which would wait for ever on a child that is stuck in the driver."""
    child = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        out, err = child.communicate(timeout=timeout)
    except BaseException:
        abandon(child)
        raise
    return child.returncode, out.decode(errors="replace"), err.decode(errors="replace")
