"""Dynamo's workers: a user's own command, or Dynamo's worker for vLLM."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from pytest_neuron.core.launch import Launch
from pytest_neuron.core.readiness import NotReady
from pytest_neuron.errors import InputError, NoEvidence
from pytest_neuron.kinds import flags, placeholders, tensorrt
from pytest_neuron.kinds.base import ServerKind
from pytest_neuron.kinds.commands import script_of
from pytest_neuron.kinds.dynamo import discovery
from pytest_neuron.kinds.dynamo.discovery import AGGREGATED, ROLE_FLAG, Registration
from pytest_neuron.kinds.http import HTTPKind, HTTPServer
from pytest_neuron.kinds.language_model import LanguageModelSpec
from pytest_neuron.kinds.spec import Spec
from pytest_neuron.kinds.vllm import builds, evidence
from pytest_neuron.kinds.vllm.kind import VLLM, VLLMKind
from pytest_neuron.probes.access import ServerAccess
from pytest_neuron.probes.evidence import Reading, Source, cache_source
from pytest_neuron.probes.model_client import ModelClient

KIND = "dynamo"
PYTHON = "python3"
_STATES_A_ROLE = re.compile(rf"{ROLE_FLAG}|--is-(prefill|decode)-worker")
_VLLM_STARTS = re.compile("Initializing a V1 LLM engine")
_OWN_COMMAND = "HTTPServer('python3 -m dynamo.BACKEND ...')"


def _note_the_model(kind: ServerKind[Any], registration: Registration) -> None:
    """Take a worker's model from its card, once it has one."""
    card = registration.card
    if card:
        kind.model = card.name
        kind.served = card.source


class CommandWorkerKind(HTTPKind):
    """A worker that the user's command starts. Its port has only Dynamo's status pages."""

    last_line_of_a_start = discovery.SERVES

    def __init__(self, spec: CommandWorker, launch: Launch, access: ServerAccess) -> None:
        super().__init__(spec, launch, access)
        # It has no usual request: only the front end can ask it.
        self.model_client = ModelClient(self.client)
        self._registration = Registration(spec.role, launch, access, self.client)

    def configure(self) -> None:
        discovery.join(self.launch)
        self.launch.env[discovery.SYSTEM_PORT] = placeholders.PORT
        if self._runs_tensorrt:
            # Unlike trtllm-serve, Dynamo leaves the engine silent about its settings.
            self.launch.set_default(tensorrt.LOG_LEVEL, "INFO")
        super().configure()

    def ready(self) -> NotReady | None:
        not_ready = self._check_log() or self._registration.check()
        _note_the_model(self, self._registration)
        return not_ready

    def _engine_sources(self) -> list[Source]:
        if self._runs_tensorrt:
            return super()._engine_sources()
        # A script may start any engine. A compiled shape comes before the scheduler's limit.
        shapes = [*evidence.nxdi_sources(self.log, dict), *evidence.native_sources(self.log)]
        in_the_log = [source for source in shapes if source.gives == ("batch_size",)]
        card = dataclasses.replace(self._registration.source(), read=self._card_unless_an_echo)
        return [*in_the_log, tensorrt.source(self.log), card]

    def _card_unless_an_echo(self) -> Reading:
        """The card's settings, if this worker is known to take them from its built engine."""
        card = self._registration.card
        is_vllm = "dynamo.vllm" in self.launch.command or any(self.log.find_all(_VLLM_STARTS))
        if card and not card.is_mocker and not is_vllm:
            raise NoEvidence(
                "it may only repeat the request, unless the worker is vLLM or the mocker; give "
                "the worker an evidence= function that reads its engine's log"
            )
        return self._registration.settings()

    def caps(self) -> Reading:
        return self._registration.settings()


class _WorkerClient(ModelClient):
    """Sends nothing, since only the front end can ask a worker."""

    def require_own_answer(self, path: str | None, options: Mapping[str, Any]) -> NoReturn:
        raise InputError("a worker takes no requests; send them to the group")


class VLLMWorkerKind(VLLMKind):
    """`dynamo.vllm`, with the arguments that `vllm serve` would have had."""

    has_stand_in = False
    names_its_model_in = "`source_path` in its card"
    last_line_of_a_start = discovery.SERVES

    def __init__(self, spec: VLLMWorker, launch: Launch, access: ServerAccess) -> None:
        super().__init__(spec, launch, access)
        self.model_client = _WorkerClient(self.client)
        self._registration = Registration(spec.role, launch, access, self.client)

    @classmethod
    def default_image(cls, spec: LanguageModelSpec, family: str | None) -> None:
        """Name none, since vLLM's images don't have Dynamo."""

    def _find_flavor(self) -> str:
        return builds.flavor_of(self.launch.packages(), self.launch.image_name or "this host")

    def configure(self) -> None:
        super().configure()
        if self.flavor == "optimum":
            raise InputError("optimum-neuron's vLLM has its own command, which Dynamo can't run")
        launch = self.launch
        _vllm, _serve, model, *words = launch.command
        words = flags.without(words, "--host", "--port")
        launch.command = [PYTHON, "-m", "dynamo.vllm", "--model", model, *words]
        launch.main_process = None
        discovery.join(launch)
        launch.env[discovery.SYSTEM_PORT] = str(self.port)

    def ready(self) -> NotReady | None:
        not_ready = self._registration.check()
        _note_the_model(self, self._registration)
        return not_ready

    def sources(self) -> list[Source]:
        if self.flavor == "upstream":
            return [self._registration.source(), cache_source(self.log)]
        return super().sources()

    def caps(self) -> Reading:
        return self._registration.settings()


@dataclass(frozen=True, repr=False, kw_only=True)
class CommandWorker(HTTPServer):
    """An `HTTPServer` in a role."""

    kind = KIND
    _kind_class = CommandWorkerKind  # type: ignore[assignment]

    role: str

    def _has_a_port(self) -> bool:
        return True


@dataclass(frozen=True, repr=False, kw_only=True)
class VLLMWorker(VLLM):
    """A `VLLM` in a role."""

    kind = KIND
    _kind_class = VLLMWorkerKind  # type: ignore[assignment]

    role: str


def as_worker(spec: object, role: str) -> Spec:
    """The member that runs a user's spec as a worker."""
    if not isinstance(spec, VLLM | HTTPServer):
        raise InputError(
            f"a {type(spec).__name__} can't register as a worker; give VLLM(...), or {_OWN_COMMAND}"
        )
    for name in discovery.OWN_VARIABLES:
        if name in spec.env:
            raise InputError(f"the plugin sets {name} for each member; leave it out of env")
    if spec.url:
        raise InputError("a worker can't have a url; attach to the front end with HTTPServer")
    fields = {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec)}
    fields["args"] = (*spec.args, *_naming_the_role(spec, role))
    fields["role"] = role
    if isinstance(spec, HTTPServer):
        if spec.api or spec.ready_text or spec.ready_path not in (None, "/health"):
            raise InputError(
                "a worker is ready once it has registered; leave out api, ready_path and ready_text"
            )
        return CommandWorker(**fields)
    if spec.command is not None:
        raise InputError(f"a VLLM worker takes no command; use args, or give {_OWN_COMMAND}")
    worker = VLLMWorker(**fields)
    worker._set("_made_in", spec._made_in)
    return worker


def _naming_the_role(spec: VLLM | HTTPServer, role: str) -> list[str]:
    """The flags that name a role. A shell's script, or an image's own command, takes none."""
    words = [str(word) for word in (*(spec.command or ()), *spec.args)]
    is_closed = script_of(words) is not None or (isinstance(spec, HTTPServer) and not words)
    if role == AGGREGATED or is_closed or any(map(_STATES_A_ROLE.search, words)):
        return []
    return [ROLE_FLAG, role]
