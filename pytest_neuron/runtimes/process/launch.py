"""The launch of a host process. Nothing is mounted, and ports are shared with the whole host."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import random
import re
import shlex
import shutil
import socket
import tempfile
from collections.abc import Mapping
from pathlib import Path

from pytest_neuron.core.devices import Devices, Environment
from pytest_neuron.core.launch import Launch
from pytest_neuron.errors import EngineError
from pytest_neuron.runtimes.launches import files_as_script
from pytest_neuron.runtimes.packages import everything
from pytest_neuron.util.redaction import is_secret
from pytest_neuron.util.tags import is_under

# Below the ephemeral range, where an outgoing connection could take a port before its server does.
_PORTS = range(20000, 32000)
_WORKSPACE_PREFIX = "neuron-"
# Of the variables that a process inherits, these are likely to change what it does.
_OF_THE_SDK = re.compile("(NEURON|NKI|XLA|VLLM)_")


class ProcessLaunch(Launch):
    """A command, its variables, and a private folder to run it in."""

    listen_on = "127.0.0.1"

    def __init__(
        self,
        tag: str,
        devices: Devices,
        packages: Mapping[str, str],
        named_volumes: Path,
        stand_ins: Path | None,
    ) -> None:
        super().__init__(tag, None, devices, str(make_workspace(tag)))
        self.has_stand_ins = stand_ins is not None
        self._installed = packages
        self._named_volumes = named_volumes
        self._stand_ins = stand_ins
        self._reservations: list[socket.socket] = []

    @property
    def software_id(self) -> str:
        software = json.dumps([self.image_name, self._installed], sort_keys=True)
        return hashlib.sha256(software.encode()).hexdigest()

    def exact_software_id(self) -> str:
        software = json.dumps([self.software_id, everything()], sort_keys=True)
        return hashlib.sha256(software.encode()).hexdigest()

    def _list_packages(self) -> dict[str, str]:
        return dict(self._installed)

    def _add_named_volume(self, name: str, target: str, read_only: bool) -> None:
        self.add_volume(str(self._named_volumes / os.path.basename(name)), target)

    def _add_empty_volume(self, target: str) -> None:
        self.add_volume(tempfile.mkdtemp(prefix="volume-", dir=self.workspace), target)

    def mount(self, source: Path, target: str, read_only: bool = True) -> str:
        return str(source)

    def seen(self, text: str) -> str:
        sources = {volume.target: volume.source for volume in self.volumes}
        if not sources:
            return text
        longest_first = sorted(sources, key=len, reverse=True)
        targets = "|".join(map(re.escape, longest_first))
        pattern = rf"""(?<![^\s=:,"'<>])({targets})(?=$|[/\s:,"';&|)])"""
        return re.sub(pattern, lambda found: sources[found[1]], text)

    def port(self, usual: int) -> int:
        """A port that no other run will pick while this server loads.

        vLLM shares its port silently (SO_REUSEPORT), so a clash would mean a neighbour's answers.
        """
        for port in random.SystemRandom().sample(_PORTS, 200):
            with contextlib.suppress(OSError), socket.socket() as trial:
                if self._reserve(port):
                    trial.bind((self.listen_on, port))
                    self.ports.append(port)
                    self.stands_for[port] = usual
                    return port
        raise EngineError(f"found no free port from {_PORTS.start} to {_PORTS.stop}")

    def claim_port(self, port: int) -> bool:
        # Whatever has the port would answer for our server.
        with socket.socket() as trial:
            is_taken = trial.connect_ex((self.listen_on, port)) == 0
        if is_taken or not self._reserve(port):
            return False
        self.ports.append(port)
        return True

    def _reserve(self, port: int) -> bool:
        # An abstract socket has the same scope as the port, and goes when its process does.
        reservation = socket.socket(socket.AF_UNIX)
        try:
            reservation.bind(f"\0pytest-neuron-port-{port}")
        except OSError:
            reservation.close()
            return False
        self._reservations.append(reservation)
        return True

    def use_stand_in(self, flavor: str) -> None:
        if self._stand_ins:
            path = self.variable("PATH") or os.defpath
            self.env["PATH"] = f"{self._stand_ins / flavor}:{path}"

    @property
    def cwd(self) -> str:
        return self.workdir or self.workspace

    def own_variables(self) -> Environment:
        """What the process gets on top of this one's environment."""
        return {
            "TMPDIR": self.workspace,
            "TEMP": self.workspace,
            # The model builder empties this when it starts.
            "BASE_COMPILE_WORK_DIR": f"{self.workspace}/nxd_model/",
            # vLLM renames its processes, which would otherwise overwrite the tag that /proc shows.
            "SPT_NOENV": "1",
            **self.env,
        }

    def current_folder(self) -> str:
        return self.cwd

    def compile_folder(self) -> str:
        return self.own_variables()["BASE_COMPILE_WORK_DIR"] or super().compile_folder()

    def as_script(self) -> str:
        return self._script(self.own_variables())

    def as_portable_script(self) -> str:
        inherited = {name: value for name, value in os.environ.items() if _OF_THE_SDK.match(name)}
        variables = {**inherited, **self.own_variables()}
        if self._stand_ins and str(self._stand_ins) in (variables.get("PATH") or ""):
            del variables["PATH"]
        return self._script(
            {name: value for name, value in variables.items() if not self.is_in_a_cache(value)}
        )

    def _script(self, variables: Environment) -> str:
        unset = []
        assignments = []
        for name, value in variables.items():
            if value is None:
                unset.append(f"--unset={name}")
            elif not is_secret(name):
                assignments.append(f"{name}={value}")
        sources = [volume.source for volume in self.volumes]
        empty_volumes = [source for source in sources if source.startswith(self.workspace)]
        lines = [
            shlex.join(["mkdir", "-p", self.workspace, *empty_volumes]),
            *files_as_script(self),
            f"cd {shlex.quote(self.cwd)}",
            shlex.join(["env", *unset, *assignments, *self.command]),
        ]
        return "\n".join(lines)

    def discard(self) -> None:
        while self._reservations:
            self._reservations.pop().close()
        shutil.rmtree(self.workspace, ignore_errors=True)


def make_workspace(tag: str) -> Path:
    workspace = Path(tempfile.gettempdir(), _WORKSPACE_PREFIX + tag)
    workspace.mkdir(mode=0o700)
    return workspace


def remove_workspaces(tag: str) -> None:
    """Remove the folders of all launches under a tag."""
    for path in Path(tempfile.gettempdir()).glob(f"{_WORKSPACE_PREFIX}*"):
        if is_under(path.name.removeprefix(_WORKSPACE_PREFIX), tag):
            shutil.rmtree(path, ignore_errors=True)
