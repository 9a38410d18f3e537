"""Jobs: programs that run on cores to their end, such as an export or a training run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from pytest_neuron.core.readiness import Failure, NotReady
from pytest_neuron.core.runtime import Exit
from pytest_neuron.errors import InputError
from pytest_neuron.kinds import flags, placeholders
from pytest_neuron.kinds.base import ServerKind
from pytest_neuron.kinds.commands import name_of_command
from pytest_neuron.kinds.deployments.deployed import Deployed, DeploymentReader
from pytest_neuron.kinds.spec import Spec, Words, check_seconds, split_words
from pytest_neuron.probes.evidence import Source, cache_source
from pytest_neuron.util.redaction import redact

_OUT_IN_A_CONTAINER = "/opt/pytest-neuron/out"
_TORCHRUN_PORT = 29500
_STILL_RUNS = NotReady("it still runs")


class JobKind(ServerKind["Job"]):
    """A job is ready when it has exited with 0."""

    needs_packages = False
    has_stand_in = False
    first_phase = "running"
    overdue = "did not finish"
    time_limit = "the job's timeout"

    def configure(self) -> None:
        spec = self.spec
        launch = self.launch
        assert launch.output
        launch.load_timeout = spec.timeout or launch.load_timeout
        # It replaces the entrypoint: some never end, and some hide the exit code.
        launch.command = [launch.seen(str(word)) for word in (*spec.command, *spec.args)]
        values: dict[str, object] = {placeholders.HOST: launch.listen_on}
        if placeholders.mentions(launch, placeholders.PORT):
            values[placeholders.PORT] = launch.port(_TORCHRUN_PORT)
        if placeholders.mentions(launch, placeholders.OUT):
            values[placeholders.OUT] = self._mount_output()
        placeholders.fill_in(launch, values)
        launch.pin()
        if any("optimum-cli" in word for word in launch.command):
            self.flavor = "optimum"

    def _mount_output(self) -> str:
        output = self.launch.output
        assert output
        if not self.launch.can_share(output):
            raise InputError(
                f"{self.spec} can't write to {output}, which the engine can't see; "
                "put --neuron-cache-dir on a folder that pytest shares with the engine"
            )
        return self.launch.mount(output, _OUT_IN_A_CONTAINER, read_only=False)

    def check_chip(self, packages: Mapping[str, str]) -> None:
        """What is installed says nothing about what the command runs."""

    def is_accelerated(self, packages: Mapping[str, str]) -> bool:
        # A compiler needs no cores, and a short job may end between two looks.
        return False

    def failure_at(self, exit: Exit) -> Failure | None:
        if exit.code == 0:
            return None
        return super().failure_at(exit)

    def ready(self) -> NotReady | None:
        exit = self.access.workload.exit
        if exit and exit.code == 0:
            return None
        return _STILL_RUNS

    def sources(self) -> list[Source]:
        return [cache_source(self.log)]


class JobReader(DeploymentReader):
    """Refuses every file."""

    def arguments_from(self, service: Deployed) -> dict[str, Any]:
        raise InputError("only a server can be read from a file; give Job its command and image")


@dataclass(frozen=True, repr=False)
class Job(Spec):
    """A command that runs to its end. `{out}` in it is a folder for what it makes."""

    kind = "job"
    _kind_class = JobKind
    _reader = JobReader()
    _is_job = True

    command: Words = ()
    _: KW_ONLY
    timeout: float | None = None
    # Whether later runs may reuse its output.
    cache: bool = False

    def _normalise(self) -> None:
        super()._normalise()
        self._set("command", split_words(self.command or ()))
        if not self.command:
            raise InputError('give a command, as in Job("optimum-cli export neuron ... {out}")')
        check_seconds("timeout", self.timeout)
        if not isinstance(self.cache, bool):
            raise InputError(f"cache={self.cache!r} is not True or False")

    def _name(self) -> str:
        name = name_of_command(self.command) or "command"
        # A suite's exports differ by their models. To Python, -m is a module.
        model_flags = ("--model", "-m") if name.startswith("optimum-cli") else ("--model",)
        model = name_of_command([flags.value_of(self._words(), *model_flags) or ""])
        if model and model not in name.split():
            name += f" {model}"
        return redact(f"{self.kind} {name}")
