"""Text Generation Inference, with its Neuron backend."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pytest_neuron.core.launch import Launch
from pytest_neuron.core.log import Log, line_of
from pytest_neuron.core.readiness import NotReady
from pytest_neuron.errors import InputError
from pytest_neuron.kinds import flags
from pytest_neuron.kinds.base import PhaseMarks, ServerKind
from pytest_neuron.kinds.commands import Invocation, read_command, unseen_program
from pytest_neuron.kinds.deployments.deployed import Deployed, DeploymentReader
from pytest_neuron.kinds.hosted.language_model import HostedLanguageModel
from pytest_neuron.kinds.language_model import (
    AttachedLanguageModel,
    LanguageModelKind,
    LanguageModelSpec,
    refuse_second_values,
)
from pytest_neuron.kinds.models import mount_model
from pytest_neuron.kinds.named_model import refuse_another_model
from pytest_neuron.probes.access import ServerAccess
from pytest_neuron.probes.batches import Gauges
from pytest_neuron.probes.evidence import (
    SHAPE,
    Reading,
    Source,
    cache_source,
    last_line,
    matches_in,
    normalise,
)
from pytest_neuron.probes.invocations import InvokedTGIApi
from pytest_neuron.probes.model_client import ModelClient
from pytest_neuron.probes.tgi_api import TGIApi
from pytest_neuron.util.urls import SAGEMAKER

_LAUNCHER = "text-generation-launcher"
TGI_PROGRAMS = ((_LAUNCHER,), ("tgi-entrypoint.sh",))
_IMAGE = "ghcr.io/huggingface/text-generation-inference:3.3.7-neuron"
_VARIABLES = {
    "batch_size": "MAX_BATCH_SIZE",
    "sequence_length": "MAX_TOTAL_TOKENS",
    "tensor_parallel": "HF_NUM_CORES",
    "dtype": "HF_AUTO_CAST_TYPE",
}
_FLAGS = {"batch_size": "--max-batch-size", "sequence_length": "--max-total-tokens"}
# With all of these set, the image's helper stands aside and rewrites none of them.
_ALL_SIX = (*_VARIABLES.values(), "MAX_INPUT_TOKENS", "MAX_BATCH_PREFILL_TOKENS")
_CAST_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_DUMPED_CAP = re.compile(r"(?<!\w)max_batch_size: Some\((?:\s|\\n){0,40}([0-9]{1,9})")
_GAUGES = ("tgi_batch_current_size", "tgi_queue_size")
_EXPORTING = "Exporting model to neuron with config"
_EXPORTED_KEYS = {
    "batch_size": "batch_size",
    "sequence_length": "sequence_length",
    "tensor_parallel": "(?:num_cores|tensor_parallel_size)",
    "dtype": "auto_cast_type",
}


def _variables_of(spec: LanguageModelSpec) -> dict[str, str]:
    return {
        _VARIABLES[name]: str(_CAST_TYPES.get(normalise(name, value), value))
        for name, value in spec._named_settings().items()
    }


def _export_source(log: Log) -> Source:
    def read() -> Reading:
        reading: Reading = {}
        for found in matches_in(log, _EXPORTING + ": (.{0,500})"):
            for name, key in _EXPORTED_KEYS.items():
                if value := re.search(rf"'{key}': '?([\w.]+)", found[1]):
                    reading[name] = (flags.number(value[1]) or value[1], line_of(found))
        return {name: pair for name, pair in reading.items() if pair[0] != "None"}

    return Source(f"the `{_EXPORTING}` line", SHAPE, read)


class TGIKind(LanguageModelKind):
    """TGI's launcher and router, behind the helper that its image runs first."""

    terminal_line = re.compile(
        r"Shard [0-9]{1,3} (?:failed to start|crashed)|Webserver Crashed|Download "
        r"encountered an error"
    )
    last_line_of_a_start = re.compile(r"\bConnected\b")
    phase_marks: ClassVar[PhaseMarks] = {
        "downloading": ("Starting check and download process",),
        "loading": ("Successfully downloaded weights",),
        "warming up": ("Shard ready in",),
    }
    names_its_model_in = "`model_id` in GET /info"
    flavor = "neuron"

    def __init__(self, spec: LanguageModelSpec, launch: Launch, access: ServerAccess) -> None:
        super().__init__(spec, launch, access)
        self._model_path = ""
        self._info: dict[str, Any] = {}
        gauges = Gauges(self.client, *_GAUGES)
        self.model_client = ModelClient(self.client, TGIApi(lambda: self.served), gauges)

    @classmethod
    def default_image(cls, spec: LanguageModelSpec, family: str | None) -> str | None:
        return _IMAGE

    @classmethod
    def for_url(cls, url: str) -> type[ServerKind[Any]]:
        return HostedTGI if url.startswith(SAGEMAKER) else AttachedTGI

    @property
    def uses_neuronx(self) -> bool:
        return True

    def configure(self) -> None:
        spec = self.spec
        launch = self.launch
        extra = [launch.seen(str(word)) for word in spec.args]
        refuse_second_values(spec, {n: flags.value_of(extra, flag) for n, flag in _FLAGS.items()})
        invocation = read_command(spec._command_as_read(), TGI_PROGRAMS)
        self._refuse_another_model(invocation)
        theirs = [launch.seen(word) for word in invocation.arguments]
        # A flag would beat the variable that carries the spec's own value.
        replaced = [_FLAGS[name] for name in spec._named_settings() if name in _FLAGS]
        is_kept_whole = invocation.script is not None and launch.image
        if is_kept_whole and (extra or flags.value_of(theirs, *replaced)):
            raise InputError("a shell command's flags can't be changed from outside; edit it")
        self._words = [*flags.without(theirs, *replaced), *extra]

        self._wanted = mount_model(launch, str(spec.model))
        launch.env["MODEL_ID"] = self._wanted
        self._model_path = flags.value_of(self._words, "--model-id") or self._wanted
        self.model = self._model_path
        # As variables, the way its users give them: flags would bypass the helper, and its bugs.
        launch.env.update(_variables_of(spec))
        stated_port = flags.number_of(self._words, "--port", "-p")
        stated_port = stated_port or flags.number(launch.env.get("PORT"))
        self.port = launch.port(stated_port or spec.port or 80)
        launch.env["PORT"] = str(self.port)
        launch.pin()
        launch.avoid_a_list_of_cores()
        self.use_key(flags.value_of(self._words, "--api-key") or launch.variable("API_KEY"))
        if launch.image and (launch.image.has_entrypoint or spec.command):
            self._behind_the_entrypoint(invocation)
        else:
            self._start_directly(invocation)

    def _refuse_another_model(self, invocation: Invocation) -> None:
        if not invocation.shows_the_server():
            return
        in_the_command = flags.value_of(invocation.arguments, "--model-id")
        named = {
            "args=": flags.value_of([str(word) for word in self.spec.args], "--model-id"),
            "command": in_the_command or invocation.variable("MODEL_ID"),
            "MODEL_ID": str(self.spec.env.get("MODEL_ID") or ""),
        }
        refuse_another_model(str(self.spec.model), named, self.launch)

    def _behind_the_entrypoint(self, invocation: Invocation) -> None:
        launch = self.launch
        launch.keep_entrypoint = True
        if invocation.script is not None:
            launch.command = [str(word) for word in self.spec.command or ()]
            launch.main_process = _LAUNCHER
            return
        words = self._words
        if flags.value_of(words, "--hostname") in ("127.0.0.1", "localhost"):
            # No published port would reach it.
            words = [*flags.without(words, "--hostname"), "--hostname", self.launch.listen_on]
        launch.command = [*invocation.before, *invocation.program, *words]

    def _start_directly(self, invocation: Invocation) -> None:
        launch = self.launch
        start = [_LAUNCHER]
        if invocation.program:
            start = invocation.start_on_the_host(launch.seen)
        elif invocation.arguments and not invocation.arguments[0].startswith("-"):
            raise unseen_program(_LAUNCHER, invocation)
        if start[-1] == "tgi-entrypoint.sh":
            start[-1] = _LAUNCHER  # only the image has that script
        launch.command = [*start, *flags.without(self._words, "--port", "-p", "--hostname")]
        launch.env["HOSTNAME"] = launch.listen_on
        if not launch.image:
            launch.env["SHARD_UDS_PATH"] = f"{launch.workspace}/shard"
            for name in ("MASTER_PORT", "PROMETHEUS_PORT"):
                launch.env[name] = str(launch.port(0))

    def asked(self) -> dict[str, Any]:
        given = {
            name: flags.value_of(self._words, "--" + variable.lower().replace("_", "-"))
            or self.launch.variable(variable)
            for name, variable in _VARIABLES.items()
        }
        return {name: flags.number(value) or value for name, value in given.items() if value}

    def ready(self) -> NotReady | None:
        health = self.client.probe("/health")
        if health.status != 200:
            return self.not_ready_after(health, "/health")
        info = self.client.probe("/info").json()
        self._info = info if isinstance(info, dict) else {}
        self.served = self._info.get("model_id")
        return None

    def caps(self) -> Reading:
        batch_caps = {
            "the launcher's max_batch_size": self._launcher_cap(),
            "max_concurrent_requests in GET /info": self._from_info("max_concurrent_requests"),
        }
        caps: Reading = {}
        known = [(cap, where) for where, cap in batch_caps.items() if cap]
        if known:
            caps["batch_size"] = min(known)
        length = self._from_info("max_total_tokens")
        if length:
            caps["sequence_length"] = (length, "max_total_tokens in GET /info")
        return caps

    def _from_info(self, key: str) -> int | None:
        return flags.number(self._info.get(key))

    def _launcher_cap(self) -> int | None:
        """The launcher's cap: as it dumps it; else as given, if the helper doesn't rewrite it."""
        dumped = self.log.wait_for(_DUMPED_CAP, 0)
        if dumped:
            return int(dumped[1])
        flagged = flags.number_of(self._words, "--max-batch-size")
        if flagged or not all(map(self.launch.variable, _ALL_SIX)):
            return flagged
        return flags.number(self.launch.variable("MAX_BATCH_SIZE"))

    def sources(self) -> list[Source]:
        """Where its shape shows. max_client_batch_size and the launcher's cap don't show it."""
        revision = flags.value_of(self._words, "--revision") or self.launch.variable("REVISION")
        return [
            _export_source(self.log),
            self._exported_config(self._model_path, revision),
            Source(
                "the `Setting max batch total tokens` line, with GET /info",
                ("batch_size", "sequence_length"),
                self._from_token_budget,
            ),
            cache_source(self.log),
        ]

    def _from_token_budget(self) -> Reading:
        """Read the shape from batch x length. The length is the model's if the helper set it."""
        helper_stood_aside = all(map(self.launch.variable, _ALL_SIX))
        if helper_stood_aside or flags.value_of(self._words, "--max-total-tokens"):
            return {}
        budget = last_line(self.log, r"Setting max batch total tokens to ([0-9]{1,12})", "total")
        length = self._from_info("max_total_tokens")
        if not budget or not length or budget["total"][0] % length:
            return {}
        total, line = budget["total"]
        # The helper sets the launcher's cap from the same build, so the two must agree.
        cap = self.log.wait_for(_DUMPED_CAP, 0)
        if not flags.value_of(self._words, "--max-batch-size") and (
            not cap or int(cap[1]) != total // length
        ):
            return {}
        proof = f"{line} (and max_total_tokens is {length})"
        return {"batch_size": (total // length, proof), "sequence_length": (length, proof)}


class AttachedTGI(AttachedLanguageModel, TGIKind):
    """A TGI that someone else runs."""

    def configure(self) -> None:
        super().configure()
        self._model_path = self._wanted
        command = read_command(self.spec.command or (), TGI_PROGRAMS)
        self._use_stated_key(command.arguments, "API_KEY")


class HostedTGI(HostedLanguageModel):
    """TGI in a SageMaker endpoint, whose image takes variables and no flags."""

    terminal_line = TGIKind.terminal_line
    # Earlier images take the second.
    model_variables = ("MODEL_ID", "HF_MODEL_ID")
    evidence_phrases = (_EXPORTING,)
    started_phrase = "Connected"
    flavor = "neuron"

    def __init__(self, spec: LanguageModelSpec, launch: Launch, access: ServerAccess) -> None:
        super().__init__(spec, launch, access)
        api = InvokedTGIApi(lambda: self.model)
        self.model_client = ModelClient(self.client, api, Gauges(self.client, *_GAUGES))

    def configure(self) -> None:
        super().configure()
        self.launch.env["MODEL_ID"] = str(self.spec.model)
        self.launch.env.update(_variables_of(self.spec))

    def _note_models(self) -> None:
        super()._note_models()
        self.model = self._loaded_by_all()

    def asked(self) -> dict[str, Any]:
        given = {name: self._variables.get(variable) for name, variable in _VARIABLES.items()}
        return {name: flags.number(value) or value for name, value in given.items() if value}

    def _sources_in(self, log: Log) -> list[Source]:
        return [_export_source(log)]

    def caps(self) -> Reading:
        limits = [("batch_size", "MAX_CONCURRENT_REQUESTS")]
        if all(map(self._variables.get, _ALL_SIX)):
            limits += [(name, _VARIABLES[name]) for name in _FLAGS]
        caps: Reading = {}
        for name, variable in limits:
            cap = flags.number(self._variables.get(variable))
            if cap and (name not in caps or cap < caps[name][0]):
                caps[name] = (cap, variable)
        return caps


class TGIReader(DeploymentReader):
    """Finds TGI's model in its flags or variables."""

    def invocation_in(self, command: Sequence[str]) -> Invocation:
        return read_command(command, TGI_PROGRAMS)

    def arguments_from(self, service: Deployed) -> dict[str, Any]:
        words = read_command(service.command, TGI_PROGRAMS).arguments
        model = flags.value_of(words, "--model-id")
        arguments = service.model_arguments(model, service.env.get("MODEL_ID"))
        if service.model:
            # The caller's model= takes the variable's place.
            arguments["env"] = service.common_arguments()["env"]
            arguments["env"].pop("MODEL_ID", None)
        return arguments | {"tensor_parallel": "auto"}


@dataclass(frozen=True, repr=False)
class TGI(LanguageModelSpec):
    """Hugging Face's Text Generation Inference."""

    kind = "tgi"
    _kind_class = TGIKind
    _reader = TGIReader()
    _host_programs = (_LAUNCHER, "text-generation-server")
    _flavors = ("neuron",)
