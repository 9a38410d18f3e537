"""vLLM in a SageMaker endpoint, as Hugging Face's image for Neuron serves it."""

from __future__ import annotations

from typing import Any

from pytest_neuron.core.launch import Launch
from pytest_neuron.core.log import Log
from pytest_neuron.kinds import flags
from pytest_neuron.kinds.hosted.language_model import HostedLanguageModel
from pytest_neuron.kinds.language_model import LanguageModelSpec
from pytest_neuron.kinds.vllm import arguments, evidence
from pytest_neuron.probes.access import ServerAccess
from pytest_neuron.probes.batches import vllm_gauges
from pytest_neuron.probes.evidence import Reading, Source
from pytest_neuron.probes.invocations import InvokedOpenAIApi
from pytest_neuron.probes.model_client import ModelClient

# The entrypoints make flags of such variables: Hugging Face's for Neuron, and AWS's own.
_OPTIMUM = "SM_ON_"
_PREFIXES = (_OPTIMUM, "SM_VLLM_")


class HostedVLLM(HostedLanguageModel):
    """Sends the OpenAI API's requests to /invocations, which routes them by their fields."""

    terminal_line = evidence.TERMINAL_LINE
    model_variables = tuple(f"{prefix}MODEL" for prefix in _PREFIXES)
    evidence_phrases = evidence.OPTIMUM_PHRASES
    started_phrase = "Application startup complete"

    def __init__(self, spec: LanguageModelSpec, launch: Launch, access: ServerAccess) -> None:
        super().__init__(spec, launch, access)
        self._words: list[str] = []
        api = InvokedOpenAIApi(lambda: self.model)
        self.model_client = ModelClient(self.client, api, vllm_gauges(self.client))

    def configure(self) -> None:
        super().configure()
        env = self.launch.env
        env[f"{_OPTIMUM}MODEL"] = str(self.spec.model)
        for name, value in self.spec._named_settings().items():
            flag = arguments.OPTIMUM_FLAGS.get(name, f"--{name}")
            env[_OPTIMUM + flag.removeprefix("--").upper()] = str(value)

    def _note_models(self) -> None:
        super()._note_models()
        self._words = arguments.from_variables(self._variables)
        self.flavor = "optimum" if self._words else None
        # With no name in a request, vLLM answers with whichever model it has.
        self.model = self._loaded_by_all()
        for name in (f"{prefix}SERVED_MODEL_NAME" for prefix in _PREFIXES):
            if any(name in model.env for model in self._models):
                self.model = self._variables.get(name)

    def asked(self) -> dict[str, Any]:
        return arguments.settings_in(self._words)

    def _sources_in(self, log: Log) -> list[Source]:
        return evidence.optimum_sources(log, self._words)

    def caps(self) -> Reading:
        caps: Reading = {}
        for name in ("batch_size", "sequence_length"):
            flag = arguments.FLAGS[name][0]
            cap = flags.number_of(self._words, flag)
            if cap:
                caps[name] = (cap, flag)
        return caps
