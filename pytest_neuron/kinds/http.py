"""Any other server that speaks HTTP."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from http import HTTPStatus
from typing import Any

from pytest_neuron.core.launch import Launch
from pytest_neuron.core.readiness import Failure, NotReady
from pytest_neuron.errors import InputError, RequestError
from pytest_neuron.kinds import flags, own_evidence, placeholders, tensorrt
from pytest_neuron.kinds.attached import AttachedKind
from pytest_neuron.kinds.base import ServerKind
from pytest_neuron.kinds.commands import name_of_command
from pytest_neuron.kinds.deployments.deployed import Deployed, DeploymentReader
from pytest_neuron.kinds.spec import Spec, Words, check_count, split_words
from pytest_neuron.kinds.tgi import TGIKind
from pytest_neuron.kinds.torchserve.kind import TorchServeKind
from pytest_neuron.kinds.vllm.kind import VLLMKind, VLLMReader
from pytest_neuron.probes.access import ServerAccess
from pytest_neuron.probes.batches import vllm_gauges
from pytest_neuron.probes.client import Client
from pytest_neuron.probes.evidence import Source, cache_source
from pytest_neuron.probes.model_client import ModelClient
from pytest_neuron.probes.openai_api import OpenAIApi
from pytest_neuron.probes.replies.reader import reports_error
from pytest_neuron.util.frozen import FrozenMap
from pytest_neuron.util.redaction import redact


def _marks_of(*kinds: type[ServerKind[Any]]) -> dict[str, tuple[str, ...]]:
    merged: dict[str, tuple[str, ...]] = {}
    for kind in kinds:
        for phase, marks in kind.phase_marks.items():
            merged[phase] = merged.get(phase, ()) + marks
    return merged


class ReadyPathClient(ModelClient):
    """Asks a server of no known API, whose usual request is for its ready path."""

    def __init__(self, client: Client, path: str) -> None:
        super().__init__(client)
        self._path = path

    def require_usual_answer(self) -> None:
        reply = self.client.probe(self._path)
        if not reply.is_success or reports_error(reply.text):
            raise RequestError(reply.describe(self._path), reply.status)


class HTTPKind(ServerKind["HTTPServer"]):
    """A user's own command. It may be one of the stock servers in a wrapper."""

    needs_packages = False
    has_stand_in = False
    phase_marks = _marks_of(VLLMKind, TGIKind, TorchServeKind)

    def __init__(self, spec: HTTPServer, launch: Launch, access: ServerAccess) -> None:
        super().__init__(spec, launch, access)
        self._api = None
        if spec.api:
            # A proxy passes on the name under which the servers behind it answer.
            self._api = OpenAIApi(lambda: self.model, lambda: [access.model_of_peers()])
            self.model_client = ModelClient(self.client, self._api, vllm_gauges(self.client))
        elif spec.ready_path is not None:
            self.model_client = ReadyPathClient(self.client, spec.ready_path)
        self._has_logged_ready = False
        self._runs_tensorrt = tensorrt.is_run_by((*(spec.command or ()), *spec.args))
        if self._runs_tensorrt:
            self.terminal_line = tensorrt.TERMINAL_LINE
            self.last_line_of_a_start = self.last_line_of_a_start or tensorrt.SERVES

    @classmethod
    def for_url(cls, url: str) -> type[ServerKind[Any]]:
        return AttachedHTTP.for_url(url)

    def configure(self) -> None:
        spec = self.spec
        launch = self.launch
        if not spec.command and not launch.image:
            raise InputError("without Docker there is no image to start; give HTTPServer a command")
        launch.command = [launch.seen(str(word)) for word in (*(spec.command or ()), *spec.args)]
        self.port = self._choose_port()
        values = {placeholders.PORT: self.port, placeholders.HOST: launch.listen_on}
        placeholders.fill_in(launch, values)
        launch.keep_entrypoint = True
        launch.pin()
        if spec.api:
            self.use_key(flags.value_of(launch.command, "--api-key"))

    def _choose_port(self) -> int:
        launch = self.launch
        port = self.spec.port
        if placeholders.mentions(launch, placeholders.PORT):
            return launch.port(port or 8000)
        if not port and self.spec.ready_path is None:
            return 0
        if not port and launch.image and len(launch.image.exposed_ports) == 1:
            port = launch.image.exposed_ports[0]
        if not port:
            raise InputError(
                "HTTPServer can't tell its port: write {port} in the command, or give port="
            )
        return placeholders.claim_port(launch, port)

    def check_chip(self, packages: Mapping[str, str]) -> None:
        """Accept any chip, since what is installed says nothing about what the command runs."""

    def is_accelerated(self, packages: Mapping[str, str]) -> bool:
        if self.is_on_gpus:
            return self._runs_tensorrt
        # An image is made for its command, and a host is not.
        return self.launch.image is not None and super().is_accelerated(packages)

    def ready(self) -> NotReady | None:
        path = self.spec.ready_path
        not_ready = self._check_log()
        if not_ready is None and path is not None:
            not_ready = self._check_path(path)
        if not_ready is None and self._api:
            not_ready = self._check_models()
        return not_ready

    def failure_in(self, lines: str) -> Failure | None:
        pattern = self.spec.ready_log
        if pattern and not self._has_logged_ready:
            self._has_logged_ready = bool(re.search(pattern, lines, re.MULTILINE))
        return super().failure_in(lines)

    def _check_log(self) -> NotReady | None:
        if self.spec.ready_log is None or self._has_logged_ready:
            return None
        remedy = "If it is up, make ready_log match a line that it prints, unbuffered."
        return NotReady(f"it has not logged {self.spec.ready_log!r}", remedy=remedy)

    def _check_models(self) -> NotReady | None:
        assert self._api
        listed = self.client.probe("/v1/models")
        if listed.status == HTTPStatus.NOT_FOUND and self.access.model_of_peers():
            self.model = self.access.model_of_peers()
            return None
        try:
            cards = listed.json()["data"]
            self.model = str(cards[0]["id"])
        except (TypeError, LookupError):
            remedy = "With api='openai' it must list a model at /v1/models."
            return NotReady(listed.describe("/v1/models"), remedy=remedy)
        self._api.cards = [card for card in cards if isinstance(card, dict)]
        self.served = self.model
        return None

    def _check_path(self, path: str) -> NotReady | None:
        text = self.spec.ready_text
        reply = self.client.probe(path)
        if reply.status == HTTPStatus.NOT_FOUND:
            remedy = "It answers, but not at that path: set ready_path to one that gives 200."
            return NotReady(reply.describe(path), remedy=remedy)
        if not reply.is_success:
            return self.not_ready_after(reply, path)
        if text and text not in reply.text:
            return NotReady(f"{reply.describe(path)}, without {text!r}")
        return None

    def asked(self) -> dict[str, Any]:
        return tensorrt.settings_in(self.launch.command) if self._runs_tensorrt else {}

    def sources(self) -> list[Source]:
        own = own_evidence.sources(self.spec.evidence, self.access)
        return [*own, *self._engine_sources(), cache_source(self.log)]

    def _engine_sources(self) -> list[Source]:
        return [tensorrt.source(self.log)] if self._runs_tensorrt else []


class AttachedHTTP(AttachedKind["HTTPServer"], HTTPKind):
    """Any other server that someone else runs."""

    def configure(self) -> None:
        super().configure()
        if self.spec.ready_path is None:
            raise InputError("an attached server's log can't be seen, so it needs a ready_path")
        self._has_logged_ready = True


class HTTPReader(DeploymentReader):
    """Takes a command as it stands. It may wrap vLLM, and then has that one's size."""

    takes_ready_path = True

    def arguments_from(self, service: Deployed) -> dict[str, Any]:
        arguments: dict[str, Any] = {"command": service.as_written or None}
        ports = service.ports()
        if ports:
            arguments["port"] = ports[0]
        return arguments

    def cores_for(self, service: Deployed) -> int | None:
        return VLLMReader().cores_for(service)


@dataclass(frozen=True, repr=False)
class HTTPServer(Spec):
    """Any other server. `{host}` and `{port}` in its command or `env` say where to listen."""

    kind = "http"
    _kind_class = HTTPKind
    _reader = HTTPReader()

    command: Words | None = None
    port: int | None = None
    ready_path: str | None = "/health"
    ready_text: str | None = None
    _: KW_ONLY
    ready_log: str | None = None
    api: str | None = None
    evidence: own_evidence.Functions = field(default_factory=dict)

    def _normalise(self) -> None:
        super()._normalise()
        if self.command is not None:
            self._set("command", split_words(self.command))
        self._normalise_readiness()
        self._normalise_api()
        own_evidence.check(self.evidence)
        self._set("evidence", FrozenMap(self.evidence))
        check_count("port", self.port)
        if not (self.command or self.image or self.url):
            raise InputError("give a command, an image, or both; or the url of one that runs")

    def _normalise_readiness(self) -> None:
        if self.ready_path is not None:
            self._set("ready_path", "/" + self.ready_path.lstrip("/"))
        elif not self.ready_log or self.ready_text:
            raise InputError("with ready_path=None, give ready_log, and no ready_text")
        if isinstance(self.ready_log, re.Pattern):
            self._set("ready_log", self.ready_log.pattern)
        try:
            re.compile(self.ready_log or "")
        except re.error as error:
            raise InputError(
                f"ready_log is not a regular expression ({error}); try re.escape"
            ) from None

    def _normalise_api(self) -> None:
        if self.api is None:
            return
        if str(self.api).strip().lower() != "openai":
            raise InputError(f"api={self.api!r} is not known; give 'openai', or leave it out")
        self._set("api", "openai")

    def _has_a_port(self) -> bool:
        names_one = any(placeholders.PORT in text for text in self._texts())
        return bool(self.port or self.ready_path is not None or names_one)

    def _name(self) -> str:
        name = name_of_command(self.command or ())
        return redact(f"{self.kind} {name or self.image or self.url or 'server'}")
