"""The HTTP API of the stand-in for TGI."""

from __future__ import annotations

import contextlib
import threading
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from pytest_neuron.simulator import fields, language_model, limits
from pytest_neuron.simulator.language_model import Answer, Decoder, Sampling
from pytest_neuron.simulator.limits import Limit
from pytest_neuron.simulator.openai_requests import OPENAI_INPUTS, TGI, OpenAIRequest
from pytest_neuron.simulator.standin import Reply, has_fault, limitation, refusal

# The routes that generate, each with the field that holds its input.
_INPUTS = {
    "/": "inputs",
    "/generate": "inputs",
    "/generate_stream": "inputs",
    "/invocations": "inputs",
    **OPENAI_INPUTS,
}
_STATUSES = {"validation": 422, "overloaded": 429, "batch size exceeded": 422}
_USUAL_LENGTH = 20
_LIMITS = [
    Limit("temperature", lambda value: value > 0, "`temperature` must be strictly positive"),
    Limit("top_p", lambda value: 0 < value < 1, "`top_p` must be > 0.0 and < 1.0"),
    Limit("top_k", limits.is_count, "`top_k` must be strictly positive"),
    Limit("max_new_tokens", limits.is_count, "`max_new_tokens` must be strictly positive"),
    Limit("max_tokens", limits.is_count, "`max_new_tokens` must be strictly positive"),
    Limit("max_completion_tokens", limits.is_count, "`max_new_tokens` must be strictly positive"),
    Limit("truncate", limits.is_count, "`truncate` must be strictly positive"),
    Limit("repetition_penalty", lambda value: value > 0, "`repetition_penalty` must be positive"),
    Limit("frequency_penalty", limits.is_penalty, "`frequency_penalty` must be >= -2.0 and <= 2.0"),
    Limit("seed", limits.is_whole, "`seed` must be a whole number"),
    Limit("stop", lambda value: isinstance(value, list), "`stop` must be a list"),
    Limit("stop", limits.are_texts, "`stop` must be a list of strings"),
    Limit("messages", limits.are_messages, "each of `messages` needs a role"),
    Limit("tools", limits.are_tools, "each of `tools` needs a function with a name"),
]


class _RequestFailed(Exception):
    """A failure that is a status on a plain request, and an event inside a 200 on a stream."""

    def __init__(self, error_type: str, message: str) -> None:
        super().__init__(message)
        self.status = _STATUSES[error_type]
        self.body = {"error": message, "error_type": error_type}
        self.openai_event = {"error": {"message": message, "http_status_code": 422}}


class _GenerateRequest:
    """One request in TGI's own format, which can be answered whole or as a stream."""

    def __init__(self, decoder: Decoder, body: dict[str, Any]) -> None:
        given = body.get("parameters") or {}
        self._parameters = {name: value for name, value in given.items() if value is not None}
        self.max_tokens = self._parameters.get("max_new_tokens", _USUAL_LENGTH)
        self.has_limit = "max_new_tokens" in self._parameters
        most = self._parameters.get("truncate")
        if not limits.is_count(most):
            most = None  # it is refused later
        self.prompts = [language_model.truncated(str(body["inputs"]), most)]
        self.longest_prompt = language_model.count_tokens(self.prompts[0])
        self._decoder = decoder
        self._opening = ""
        if self._parameters.get("return_full_text"):
            self._opening = self.prompts[0]

    def whole(self) -> dict[str, Any]:
        answer = self._answer()
        tokens = list(self._tokens(answer))
        text = self._opening + "".join(token["text"] for token in tokens)
        reply: dict[str, Any] = {"generated_text": text}
        if self._parameters.get("details") or self._parameters.get("decoder_input_details"):
            reply["details"] = {**self._details(answer), "prefill": [], "tokens": tokens}
        return reply

    def events(self) -> Iterator[Any]:
        answer = self._answer()
        text = self._opening
        for number, token in enumerate(self._tokens(answer), 1):
            text += token["text"]
            event = {"index": number, "token": token, "generated_text": None, "details": None}
            if number == len(answer.tokens):
                event["generated_text"] = text
                if self._parameters.get("details"):
                    event["details"] = {
                        **self._details(answer),
                        "input_length": self.longest_prompt,
                    }
            yield event

    def _answer(self) -> Answer:
        parameters = self._parameters
        sampling = Sampling()
        # The Neuron backend goes by this alone. A temperature without it changes nothing.
        if parameters.get("do_sample"):
            sampling = Sampling(
                temperature=parameters.get("temperature", 1.0),
                top_k=parameters.get("top_k", 0),
                top_p=parameters.get("top_p", 1.0),
                seed=language_model.seed_or_spare(parameters.get("seed")),
            )
        sampling = sampling._replace(repetition_penalty=parameters.get("repetition_penalty", 1.0))
        stops = parameters.get("stop", [])
        return language_model.answer(self.prompts[0], self.max_tokens, sampling, stops)

    def _details(self, answer: Answer) -> dict[str, Any]:
        if answer.stopped_by:
            reason = "stop_sequence"
        elif self.has_limit:
            reason = "length"
        else:
            reason = "eos_token"
        # The Neuron backend reports no seed.
        return {"finish_reason": reason, "generated_tokens": len(answer.tokens), "seed": None}

    def _tokens(self, answer: Answer) -> Iterator[dict[str, Any]]:
        for token in self._decoder.run(answer.tokens):
            # The Neuron backend computes no logprobs.
            yield {"id": token.id, "text": token.text, "logprob": 0.0, "special": False}


_Request = _GenerateRequest | OpenAIRequest


class Router:
    """Answers requests to a loaded model."""

    def __init__(self, options: Namespace) -> None:
        self._options = options
        self._longest_prompt = options.max_input_tokens or options.max_total_tokens // 2
        self._decoder = Decoder(options.max_batch_size)
        self._permits = threading.Semaphore(options.max_concurrent_requests)

    def route(self, method: str, path: str, body: Any, headers: Any) -> Reply:
        if method == "POST" and path in _INPUTS:
            if not self._is_authorized(headers):
                return 401, ""
            return self._generate(path, body)
        if path in ("/", "/health", "/ping"):
            return 200, ""
        if path == "/info":
            return 200, self._info()
        if path == "/v1/models":
            return 200, self._models()
        if path == "/metrics":
            return 200, self._metrics()
        return 404, limitation(f"answer {method} {path}")

    def _is_authorized(self, headers: Any) -> bool:
        if not self._options.api_key:
            return True
        given: str = headers.get("Authorization", "")
        return given.lower() == f"Bearer {self._options.api_key}".lower()

    def _generate(self, path: str, body: Any) -> Reply:
        if path == "/invocations" and isinstance(body, dict):
            # SageMaker's route is the first of these that takes the request.
            takers = [one for one in ("/", *OPENAI_INPUTS) if _INPUTS[one] in body]
            path = takers[0] if takers else path
        field = _INPUTS[path]
        if not isinstance(body, dict) or field not in body:
            problem = "Failed to deserialize the JSON body into the target type"
            return 422, refusal(f"{problem}: missing field `{field}`")
        failed = {"error": "Request failed during generation", "error_type": "generation"}
        if has_fault("hung-engine"):
            return 424, failed
        if has_fault("error-in-200"):
            return 200, failed
        request: _Request
        if path in OPENAI_INPUTS:
            request = OpenAIRequest(self._decoder, TGI, path, body, self._options.model_id)
            parameters = _own_parameters(body)
            beyond_it = fields.TGI_OPENAI.limitation_in(body)
        else:
            request = _GenerateRequest(self._decoder, body)
            parameters = body.get("parameters") or {}
            beyond_it = fields.TGI_PARAMETERS.limitation_in(parameters)
        if beyond_it:
            return 501, {"error": beyond_it, "error_type": "simulator"}

        if path == "/generate_stream" or (body.get("stream") and path != "/generate"):
            return 200, self._stream(request, parameters)
        try:
            with self._admitted(request, parameters):
                reply = request.whole()
        except _RequestFailed as failure:
            return failure.status, failure.body
        if path == "/":
            return 200, [reply]
        return 200, reply

    def _stream(self, request: _Request, parameters: dict[str, Any]) -> Iterator[Any]:
        try:
            with self._admitted(request, parameters):
                yield from request.events()
        except _RequestFailed as failure:
            if isinstance(request, OpenAIRequest):
                yield failure.openai_event
            else:
                yield failure.body

    @contextlib.contextmanager
    def _admitted(self, request: _Request, parameters: dict[str, Any]) -> Iterator[None]:
        """Holds one of MAX_CONCURRENT_REQUESTS while a valid request waits and runs."""
        if not self._permits.acquire(blocking=False):
            raise _RequestFailed("overloaded", "Model is overloaded")
        try:
            self._validate(request, parameters)
            yield
        finally:
            self._permits.release()

    def _validate(self, request: _Request, parameters: dict[str, Any]) -> None:
        most_prompts = self._options.max_client_batch_size
        if len(request.prompts) > most_prompts:
            message = f"Number of prompts exceeds the maximum allowed batch size of {most_prompts}"
            raise _RequestFailed("batch size exceeded", refusal(message))
        problem = limits.first_complaint(_LIMITS, parameters)
        problem = problem or self._problem_of_size(request, parameters)
        if problem:
            raise _RequestFailed("validation", refusal(f"Input validation error: {problem}"))

    def _problem_of_size(self, request: _Request, parameters: dict[str, Any]) -> str | None:
        length = self._options.max_total_tokens
        most_stops = self._options.max_stop_sequences
        if not all(request.prompts):
            return "`inputs` cannot be empty"
        prompt_tokens = request.longest_prompt
        if request.has_limit and prompt_tokens + request.max_tokens > length:
            given = f"{prompt_tokens} `inputs` tokens and {request.max_tokens} `max_new_tokens`"
            return f"`inputs` tokens + `max_new_tokens` must be <= {length}. Given: {given}"
        if prompt_tokens > self._longest_prompt:
            most = self._longest_prompt
            return f"`inputs` must have less than {most} tokens. Given: {prompt_tokens}"
        if len(parameters.get("stop") or []) > most_stops:
            return f"`stop` supports up to {most_stops} stop sequences"
        return None

    def _info(self) -> dict[str, Any]:
        options = self._options
        return {
            "model_id": options.model_id,
            "model_sha": None,
            "model_pipeline_tag": "text-generation",
            "max_concurrent_requests": options.max_concurrent_requests,
            "max_best_of": 2,
            "max_stop_sequences": options.max_stop_sequences,
            "max_input_tokens": self._longest_prompt,
            "max_total_tokens": options.max_total_tokens,
            "validation_workers": 2,
            "max_client_batch_size": options.max_client_batch_size,
            "router": "text-generation-router",
            "version": "3.3.7",
            "sha": None,
            "docker_label": None,
        }

    def _models(self) -> dict[str, Any]:
        name = self._options.model_id
        card = {"id": name, "object": "model", "created": 0, "owned_by": name}
        return {"object": "list", "data": [card]}

    def _metrics(self) -> str:
        decoder = self._decoder
        return f"tgi_batch_current_size {decoder.running}\ntgi_queue_size {decoder.waiting}\n"


def _own_parameters(body: dict[str, Any]) -> dict[str, Any]:
    """The fields of an OpenAI request that TGI checks as it does its own."""
    parameters = {name: value for name, value in body.items() if name not in TGI.ignored}
    if parameters.get("temperature") == 0:
        del parameters["temperature"]  # it stands for greedy decoding
    return parameters
