"""vLLM, in its four builds."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from pytest_neuron.core.accelerators import NEURON, NVIDIA, Accelerator
from pytest_neuron.core.launch import Launch, host_file
from pytest_neuron.core.readiness import Failure, NotReady
from pytest_neuron.errors import EngineError, InputError, NoEvidence
from pytest_neuron.kinds import flags
from pytest_neuron.kinds.base import PhaseMarks, ServerKind, wrong_chip
from pytest_neuron.kinds.commands import Invocation
from pytest_neuron.kinds.deployments.deployed import Deployed, DeploymentReader
from pytest_neuron.kinds.language_model import (
    AttachedLanguageModel,
    LanguageModelKind,
    LanguageModelSpec,
    Parallelism,
)
from pytest_neuron.kinds.vllm import arguments, buckets, builds, evidence
from pytest_neuron.kinds.vllm.hosted import HostedVLLM
from pytest_neuron.kinds.vllm.launch import VLLMLaunch
from pytest_neuron.probes.access import ServerAccess
from pytest_neuron.probes.batches import vllm_gauges
from pytest_neuron.probes.client import Reply
from pytest_neuron.probes.evidence import Reading, Source, cache_source, config_file, normalise
from pytest_neuron.probes.model_client import ModelClient
from pytest_neuron.probes.openai_api import OpenAIApi
from pytest_neuron.util.urls import SAGEMAKER

_ECHOED_CAP = re.compile(r"non-default args: .{0,20000}?'max_num_seqs': ([0-9]{1,9})")


class VLLMKind(LanguageModelKind):
    """vLLM's OpenAI-compatible server."""

    terminal_line = evidence.TERMINAL_LINE
    last_line_of_a_start = re.compile(r"Starting vLLM (?:API )?server|Application startup complete")
    phase_marks: ClassVar[PhaseMarks] = {"loading": ("Initializing a V1 LLM engine",)}
    names_its_model_in = "`root` in GET /v1/models"

    def __init__(self, spec: LanguageModelSpec, launch: Launch, access: ServerAccess) -> None:
        super().__init__(spec, launch, access)
        self._api = OpenAIApi(lambda: self.model, lambda: [self._wanted])
        self.model_client = ModelClient(self.client, self._api, vllm_gauges(self.client))
        self._longest_request: int | None = None

    @classmethod
    def default_image(cls, spec: LanguageModelSpec, family: str | None) -> str | None:
        return builds.default_image(spec.flavor, family)

    @classmethod
    def accelerators(cls, spec: LanguageModelSpec) -> tuple[Accelerator, ...]:
        if spec.flavor in (None, "upstream"):
            return (NEURON, NVIDIA)
        return (NEURON,)

    @classmethod
    def for_url(cls, url: str) -> type[ServerKind[Any]]:
        return HostedVLLM if url.startswith(SAGEMAKER) else AttachedVLLM

    def configure(self) -> None:
        self.flavor = self.spec.flavor or self._find_flavor()
        command = VLLMLaunch(self.spec, self.flavor, self.launch)
        command.configure()
        self._words = command.words
        if self.is_on_gpus:
            self._refuse_neuron_arguments()
        self._wanted = command.model
        self.port = command.port
        self.model = flags.value_of(self._words, "--served-model-name") or self._wanted
        key = flags.value_of(self._words, "--api-key") or self.launch.variable("VLLM_API_KEY")
        self.use_key(key)

    def _refuse_neuron_arguments(self) -> None:
        """vLLM would ignore some of them, and test another configuration without a word."""
        flag = arguments.for_neuron_only(self._words)
        if flag:
            raise InputError(
                f"the {flag} of {self.spec} is for Neuron, and this run uses GPUs. Leave it out, "
                "or give the spec its Neuron flavor, which skips on GPUs"
            )

    def _find_flavor(self) -> str:
        image = self.launch.image_name
        if self.launch.has_stand_ins:
            program = arguments.read_invocation(self.spec.command or ()).program
            if "neuron" in program or arguments.from_variables(self.launch.env):
                return "optimum"
            usual = "upstream" if self.is_on_gpus else "nxdi"
            return builds.flavor_by_name(image or "") or usual
        try:
            return builds.flavor_of(self.launch.packages(), image or "this host")
        except EngineError as error:
            raise InputError(
                f"can't tell which vLLM this is ({error}); {builds.SAY_WHICH}"
            ) from None

    @property
    def uses_neuronx(self) -> bool:
        return self.flavor != "upstream"

    def is_accelerated(self, packages: Mapping[str, str]) -> bool:
        return self.uses_neuronx or self.is_on_gpus

    def check_chip(self, packages: Mapping[str, str]) -> None:
        if self.flavor == "native" and self.launch.devices.family in ("inf1", "inf2", "trn1"):
            runs_on = "trn2 and later (use the nxdi or optimum flavor here)"
            raise wrong_chip(self.launch, self.flavor, runs_on)
        super().check_chip(packages)

    def doubts(self, packages: Mapping[str, str]) -> list[str]:
        doubts = super().doubts(packages)
        family = self.launch.devices.family
        on_chip = builds.why_not_on_chip(self.flavor, self.launch.image_name, packages, family)
        if on_chip:
            doubts.insert(0, on_chip)
        has_length = flags.value_of(self._words, "--max-model-len", "--config")
        if self.flavor == "nxdi" and not has_length:
            doubts.append(
                "it names no length, and the NxDI plugin 0.2 has no default. Give sequence_length="
            )
        return doubts

    def cache_variables(self) -> dict[str, str]:
        if self.is_on_gpus:
            # torch.compile's graphs.
            return {"VLLM_CACHE_ROOT": "vllm"}
        if self.flavor != "native":
            return {}
        # It keeps compiled kernels apart from their index, and fails if only one of them lasts.
        return {
            "VLLM_CACHE_ROOT": "vllm",
            "NKI_COMPILE_CACHE_URL": "nki",
            "NEURON_LIBTORCH_CACHE_ROOT": "libtorch",
        }

    def asked(self) -> dict[str, Any]:
        return arguments.settings_in(self._words)

    def ready(self) -> NotReady | None:
        health = self.client.probe("/health")
        if not self._is_healthy(health):
            return self.not_ready_after(health, "/health")
        return self._read_models(self.client.probe("/v1/models"))

    def _is_healthy(self, health: Reply) -> bool:
        return health.status == 200

    def _read_models(self, listed: Reply) -> NotReady | None:
        if listed.status in (401, 403):
            proof = f"{listed.describe('/v1/models')}; give its key as api_key=, or VLLM_API_KEY"
            raise Failure(
                "refuses the plugin's requests", cause="invalid-arguments", evidence=proof
            )
        try:
            cards = listed.json()["data"]
            self._read_card(self._own_card(cards))
            self._api.cards = cards
        except (TypeError, LookupError, AttributeError):
            return NotReady(listed.describe("/v1/models"))
        return None

    def _own_card(self, cards: list[dict[str, Any]]) -> dict[str, Any]:
        return cards[0]

    def _read_card(self, card: dict[str, Any]) -> None:
        self.model = str(card["id"])
        self.served = card.get("root")
        # `id` is the model itself only where no other name was asked for.
        if not self.served and flags.value_of(self._words, "--served-model-name") is None:
            self.served = self.model
        self._longest_request = flags.number(card.get("max_model_len"))

    def why_it_needs_a_peer(self) -> str | None:
        # A model that only embeds logs the same line as a prefill server.
        transfers = any(re.match("--kv[-_]transfer", word) for word in self._words)
        if self.flavor != "native" or not transfers:
            return None
        role = evidence.role_in_a_transfer(self.log)
        return role and f"it is a {role}-only server"

    def caps(self) -> Reading:
        """The scheduler's limits. An echo does show these, though not what was built."""
        caps: Reading = {}
        echo = next(self.log.find_all(_ECHOED_CAP), None)
        cap = int(echo[1]) if echo else flags.number_of(self._words, "--max-num-seqs")
        if cap:
            caps["batch_size"] = (cap, "--max-num-seqs")
        if self._longest_request:
            caps["sequence_length"] = (self._longest_request, "max_model_len in GET /v1/models")
        return caps

    def hazards(self, selected: Mapping[str, Any]) -> list[str]:
        if self.flavor != "nxdi" or not self._longest_request:
            return []
        return buckets.overruns(selected, self._longest_request)

    def sources(self) -> list[Source]:
        # An attached server of no stated flavor may have a shape, which only its log shows.
        if self.flavor in ("nxdi", None):
            sources = evidence.nxdi_sources(self.log, self._artifacts)
        elif self.flavor == "native":
            sources = evidence.native_sources(self.log)
        elif self.flavor == "optimum":
            revision = flags.value_of(self._words, "--revision")
            sources = evidence.optimum_sources(self.log, self._words)
            sources.append(self._exported_config(self._wanted, revision))
        else:
            sources = evidence.upstream_sources(self.client, self._measured)
        return [*sources, cache_source(self.log)]

    def _artifacts(self) -> Reading:
        saved = self._saved_config(self.launch.variable("NEURON_COMPILED_ARTIFACTS"))
        return config_file(saved) | buckets.nxdi_buckets(saved)

    def _measured(self) -> Reading:
        try:
            return {"batch_size": self.measure_batch_size()}
        except NoEvidence:
            return {}


class AttachedVLLM(AttachedLanguageModel, VLLMKind):
    """A vLLM that someone else runs, which may be behind a gateway."""

    def configure(self) -> None:
        super().configure()
        self.flavor = self.spec.flavor
        command = arguments.read_invocation(self.spec.command or ())
        self._use_stated_key(command.arguments, "VLLM_API_KEY")

    def _is_healthy(self, health: Reply) -> bool:
        # A gateway may pass on only the paths under /v1.
        return health.status in (200, 403, 404)

    def _read_models(self, listed: Reply) -> NotReady | None:
        if not listed.is_success:
            return self.not_ready_after(listed, "/v1/models")
        return super()._read_models(listed)

    def _own_card(self, cards: list[dict[str, Any]]) -> dict[str, Any]:
        """Pick the spec's model, since a gateway lists those of many servers."""
        named = [card for card in cards if self._wanted in (card.get("id"), card.get("root"))]
        return (named or cards)[0]


def _words_of(service: Deployed) -> list[str]:
    """The arguments that vLLM would read, with those of its variables and its config file."""
    words = arguments.from_variables({name: str(value) for name, value in service.env.items()})
    words += arguments.read_invocation(service.command).arguments
    return arguments.with_config(words, service.host_file)


class VLLMReader(DeploymentReader):
    """Finds vLLM's model and size in its arguments, variables and config file."""

    def invocation_in(self, command: Sequence[str]) -> Invocation:
        return arguments.read_invocation(command)

    def arguments_from(self, service: Deployed) -> dict[str, Any]:
        model = arguments.model_in(arguments.read_invocation(service.command))
        elsewhere = flags.value_of(_words_of(service), "--model")
        return service.model_arguments(model, elsewhere) | {"tensor_parallel": "auto"}

    def cores_for(self, service: Deployed) -> int | None:
        words = _words_of(service)
        degree = arguments.degree_in(words)
        if degree:
            return degree * arguments.replicas_in(words)
        config = flags.value_of(words, "--config")
        is_vllm = arguments.read_invocation(service.command).program
        if config and is_vllm and not service.host_file(config):
            raise InputError(
                f"--config {config} is in no volume, so its size can't be read; "
                "pass cores=... to from_compose"
            )
        return super().cores_for(service)


@dataclass(frozen=True, repr=False)
class VLLM(LanguageModelSpec):
    """vLLM's OpenAI-compatible server."""

    kind = "vllm"
    _kind_class = VLLMKind
    _reader = VLLMReader()
    _flavors = ("nxdi", "native", "optimum", "upstream")
    _host_programs = ("vllm",)

    def _normalise(self) -> None:
        super()._normalise()
        # vLLM refuses the short spellings, but has "half" of its own.
        if self.dtype != "half":
            self._set("dtype", normalise("dtype", self.dtype))

    def _parallelism(self, read_files: bool) -> Parallelism:
        words = [*arguments.read_invocation(self.command or ()).arguments, *map(str, self.args)]
        if read_files:
            words = arguments.with_config(words, self._host_file)
        degree = super()._parallelism(read_files).degree or arguments.degree_in(words)
        return Parallelism(degree, arguments.replicas_in(words))

    def _host_file(self, path: str) -> Path | None:
        return host_file(os.path.join(self.workdir or "/", path), self.volumes)
