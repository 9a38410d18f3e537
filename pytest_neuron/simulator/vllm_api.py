"""The HTTP API of the stand-in for vLLM."""

from __future__ import annotations

import base64
import os
import struct
import threading
from argparse import Namespace
from typing import Any

from pytest_neuron.simulator import fields, limits, tools
from pytest_neuron.simulator.buckets import Buckets
from pytest_neuron.simulator.language_model import Decoder, Embedder, count_tokens, truncated
from pytest_neuron.simulator.limits import Limit
from pytest_neuron.simulator.openai_requests import (
    CHAT,
    COMPLETIONS,
    OPENAI_INPUTS,
    VLLM,
    OpenAIRequest,
    inputs_in,
    name_in_replies,
)
from pytest_neuron.simulator.standin import Reply, has_fault, limitation, refusal
from pytest_neuron.simulator.vllm_builds import Shape, log

VERSION = "0.16.0"
_EMBEDDINGS = "/v1/embeddings"
# The routes that run the model, each with the field that holds its input.
_INPUTS = {**OPENAI_INPUTS, _EMBEDDINGS: "input"}
_FIELDS = {
    COMPLETIONS: fields.VLLM_COMPLETIONS,
    CHAT: fields.VLLM_CHAT,
    _EMBEDDINGS: fields.VLLM_EMBEDDINGS,
}
_ENGINE_ERROR = "EngineCore encountered an issue."
# How long the API outlives its engine.
_WATCHDOG_SECONDS = 0.2
# The values of --runner, --convert or --task that say what a model is for.
_ROUTES_OF = {
    "generate": list(OPENAI_INPUTS),
    "pooling": [_EMBEDDINGS],
    "embed": [_EMBEDDINGS],
    "embedding": [_EMBEDDINGS],
}
_LIMITS = [
    Limit("temperature", lambda value: value >= 0, "temperature must be non-negative, got {}."),
    Limit("top_p", lambda value: 0 < value <= 1, "top_p must be in (0, 1], got {}."),
    Limit("top_k", limits.is_whole, "top_k must be an integer, got {!r}."),
    Limit("top_k", lambda value: value >= -1, "top_k must be 0 (disable), or at least 1, got {}."),
    Limit("min_p", lambda value: 0 <= value <= 1, "min_p must be in [0, 1], got {}."),
    Limit("presence_penalty", limits.is_penalty, "presence_penalty must be in [-2, 2], got {}."),
    Limit("frequency_penalty", limits.is_penalty, "frequency_penalty must be in [-2, 2], got {}."),
    Limit("repetition_penalty", lambda value: value > 0, "repetition_penalty must be above zero."),
    Limit("min_tokens", lambda value: value >= 0, "min_tokens must be at least 0, got {}."),
    Limit("stop_token_ids", limits.are_whole, "stop_token_ids must contain only integers."),
    Limit("truncate_prompt_tokens", limits.is_count, "truncate_prompt_tokens must be -1 or >= 1."),
    Limit("kv_transfer_params", limits.is_object, "kv_transfer_params must be an object."),
    Limit("stream_options", limits.is_object, "stream_options must be an object."),
    Limit("suffix", lambda _: False, "suffix is not currently supported"),
    Limit("n", limits.is_count, "n must be at least 1, got {}."),
    Limit("max_tokens", limits.is_count, "max_tokens must be at least 1, got {}."),
    Limit("max_completion_tokens", limits.is_count, "max_tokens must be at least 1, got {}."),
    Limit("seed", limits.is_whole, "seed must be an integer, got {!r}."),
    Limit("stop", limits.are_texts, "stop cannot contain an empty string."),
    Limit("messages", limits.are_messages, "messages must be a list, and each needs a role."),
    Limit("tools", limits.are_tools, "Each of `tools` must be a function with a name."),
]


class Api:
    """Answers requests to a loaded model, of which at most `max_running` run at once."""

    def __init__(
        self,
        options: Namespace,
        shape: Shape,
        max_running: int,
        computes_logprobs: bool = False,
        buckets: Buckets | None = None,
        shortens_answers: bool = False,
    ) -> None:
        """Late versions shorten an answer that would pass the length, and others refuse it."""
        self._buckets = buckets
        self._shortens_answers = shortens_answers
        self._has_died = False
        self._computes_logprobs = computes_logprobs
        self._max_logprobs = options.max_logprobs
        self._shape = shape
        self._max_running = max_running
        self._decoder = Decoder(max_running)
        self._embedder = Embedder(max_running)
        self._routes = _routes_for(options)
        self._chooses_tools = options.enable_auto_tool_choice
        self._adapters = {module["name"]: module["path"] for module in options.lora_modules}
        self._root = options.model
        self._names = options.served_model_name or [options.model]
        self._keys = options.api_key or []
        if not self._keys and os.environ.get("VLLM_API_KEY"):
            self._keys = [os.environ["VLLM_API_KEY"]]

    def route(self, method: str, path: str, body: Any, headers: Any) -> Reply:
        if path.startswith("/v1") and not self._is_authorized(headers):
            return 401, {"error": "Unauthorized"}
        if path in ("/health", "/ping"):
            return 503 if self._has_died else 200, ""
        if path == "/version":
            return 200, {"version": VERSION}
        if path == "/v1/models":
            return 200, self._models()
        if path == "/metrics":
            return 200, self._metrics()
        if path == "/server_info?config_format=json" and _shows_its_config():
            return 200, self._server_info()
        if method == "POST" and path == "/invocations":
            return self._invoke(body)
        if method == "POST" and path in self._routes:
            return self._run_model(path, body)
        if method == "POST" and path in _INPUTS:
            return 404, {"detail": refusal("Not Found")}
        return 404, {"detail": f"Not Found: {limitation(f'answer {method} {path}')}"}

    def _invoke(self, body: Any) -> Reply:
        """SageMaker's route, which takes any request that another route would."""
        for path in self._routes:
            if isinstance(body, dict) and _INPUTS[path] in body:
                return self._run_model(path, body)
        return _error(400, refusal("Cannot find suitable handler for request."))

    def _is_authorized(self, headers: Any) -> bool:
        if not self._keys:
            return True
        scheme, _, key = headers.get("Authorization", "").partition(" ")
        return scheme.lower() == "bearer" and key in self._keys

    def _models(self) -> dict[str, Any]:
        card = {
            "object": "model",
            "owned_by": "vllm",
            "root": self._root,
            "max_model_len": self._shape.length,
        }
        cards = [{"id": name, **card} for name in self._names]
        for name, path in self._adapters.items():
            adapter = {"id": name, "root": path, "parent": self._names[0], "max_model_len": None}
            cards.append(card | adapter)
        return {"object": "list", "data": cards}

    def _metrics(self) -> str:
        embedded = self._embedder.counts
        series = {
            "num_requests_running": self._decoder.running,
            "num_requests_waiting": self._decoder.waiting + embedded.waiting,
            "num_requests_waiting_by_reason": 0,
        }
        if _EMBEDDINGS in self._routes:
            series["iteration_tokens_total_count"] = embedded.steps
            series["request_success_total"] = embedded.finished
        return "".join(f'vllm:{name}{{engine="0"}} {value}.0\n' for name, value in series.items())

    def _server_info(self) -> dict[str, Any]:
        shape = self._shape
        config = {
            "scheduler_config": {"max_num_seqs": self._max_running, "max_num_active_seqs": None},
            "model_config": {"max_model_len": shape.length, "dtype": f"torch.{shape.dtype}"},
            "parallel_config": {"tensor_parallel_size": shape.ranks},
        }
        return {"vllm_config": config}

    def _run_model(self, path: str, body: Any) -> Reply:
        if not isinstance(body, dict) or body.get(_INPUTS[path]) in (None, []):
            return _error(400, refusal(f"The body has no `{_INPUTS[path]}`."))
        name = body.get("model") or self._names[0]
        if name not in (*self._names, *self._adapters):
            return _error(404, refusal(f"The model `{name}` does not exist."))
        if has_fault("hung-engine") or self._has_died:
            return _error(500, _ENGINE_ERROR)
        if has_fault("error-in-200"):
            return 200, _error(500, _ENGINE_ERROR)[1]
        adapter = ""
        if name in self._adapters:
            adapter = name
        if body.get("truncate_prompt_tokens") == -1:
            body = {**body, "truncate_prompt_tokens": self._shape.length}
        complaint = _sampling_complaint(body) or self._tool_complaint(path, body)
        if complaint:
            return _error(400, refusal(complaint))
        beyond_it = _FIELDS[path].limitation_in(body)
        if beyond_it:
            return _error(501, beyond_it)
        if path == _EMBEDDINGS:
            return self._embeddings(body, adapter)
        return self._generate(path, body, adapter)

    def _embeddings(self, body: dict[str, Any], adapter: str) -> Reply:
        most = body.get("truncate_prompt_tokens")
        texts = [truncated(text, most) for text in inputs_in(body["input"])]
        longest = max(map(count_tokens, texts))
        if longest > self._shape.length:
            return self._too_long(f"{longest} input tokens")
        vectors = self._embedder.run([adapter + text for text in texts])
        data = [
            {"index": index, "object": "embedding", "embedding": _encoded(vector, body)}
            for index, vector in enumerate(vectors)
        ]
        tokens = sum(map(count_tokens, texts))
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        model = name_in_replies(adapter or self._names[0])
        return 200, {"object": "list", "model": model, "data": data, "usage": usage}

    def _tool_complaint(self, path: str, body: dict[str, Any]) -> str | None:
        choice = tools.choice_in(body)
        if path != CHAT or choice == "none":
            return None
        if not body.get("tools"):
            return "When using `tool_choice`, `tools` must be set."
        if not tools.callable_in(body):
            return "The tool specified in `tool_choice` does not match any of the specified `tools`"
        if choice == "auto" and not self._chooses_tools:
            needed = "--enable-auto-tool-choice and --tool-call-parser"
            return f'"auto" tool choice requires {needed} to be set'
        return None

    def _generate(self, path: str, body: dict[str, Any], adapter: str) -> Reply:
        logprobs = None
        if path == COMPLETIONS:
            logprobs = body.get("logprobs")
        request = OpenAIRequest(self._decoder, VLLM, path, body, adapter or self._names[0], adapter)
        prompt_tokens = request.longest_prompt
        room = self._shape.length - prompt_tokens
        if room < 1:
            return self._too_long(f"{prompt_tokens} input tokens")
        if request.max_tokens > room and request.has_limit and not self._shortens_answers:
            return self._too_long(f"{prompt_tokens} input and {request.max_tokens} output tokens")
        request.max_tokens = min(request.max_tokens, room)
        if logprobs and 0 <= self._max_logprobs < logprobs:
            problem = f"Requested sample logprobs of {logprobs}, which is greater than max allowed"
            return _error(400, refusal(f"{problem}: {self._max_logprobs}"))
        if logprobs is not None and not self._computes_logprobs:
            return _failure(body, refusal("list index out of range"))
        return self._without_a_graph(request, body) or _answer(request, body)

    def _without_a_graph(self, request: OpenAIRequest, body: dict[str, Any]) -> Reply | None:
        """What becomes of a request that no compiled graph can run."""
        if self._buckets is None:
            return None
        has_remote_cache = _transfer_in(body).get("do_remote_prefill", False)
        missing = self._buckets.missing_graph(request.max_tokens, has_remote_cache)
        if missing:
            return _error(501, limitation(f"{missing} in a kv_role that builds no {missing} graph"))
        overrun = self._buckets.overrun(request.longest_prompt, request.max_tokens)
        if overrun:
            self._die(f"ValueError: {refusal(overrun)}")
            return _failure(body, _ENGINE_ERROR)
        return None

    def _too_long(self, size: str) -> Reply:
        limit = f"This model's maximum context length is {self._shape.length} tokens."
        return _error(400, refusal(f"{limit} However, your request has {size}."))

    def _die(self, error: str) -> None:
        self._has_died = True
        log(f"EngineCore encountered a fatal error.\n{error}", "ERROR")
        threading.Timer(_WATCHDOG_SECONDS, os._exit, [1]).start()


def _transfer_in(body: dict[str, Any]) -> dict[str, Any]:
    return body.get("kv_transfer_params") or {}


def _answer(request: OpenAIRequest, body: dict[str, Any]) -> Reply:
    if body.get("stream"):
        return 200, request.events()
    reply = request.whole()
    if _transfer_in(body).get("do_remote_decode"):
        reply["kv_transfer_params"] = {"do_remote_prefill": True, "do_remote_decode": False}
    return 200, reply


def _failure(body: dict[str, Any], message: str) -> Reply:
    """The engine's error, which on a stream comes after the status."""
    status, error = _error(500, message)
    if body.get("stream"):
        return 200, iter([error, "[DONE]"])
    return status, error


def _routes_for(options: Namespace) -> list[str]:
    """Without a flag vLLM goes by the model, which the stand-in never reads."""
    for purpose in (options.runner, options.convert, options.task):
        if purpose in _ROUTES_OF:
            return _ROUTES_OF[purpose]
    if options.kv_transfer_config:
        return _ROUTES_OF["generate"]
    return list(_INPUTS)


def _sampling_complaint(body: dict[str, Any]) -> str | None:
    if body.get("echo") and body.get("max_tokens") == 0:
        body = {**body, "max_tokens": None}  # it asks only for the prompt
    complaint = limits.first_complaint(_LIMITS, body)
    if complaint:
        return complaint
    if body.get("temperature") == 0 and (body.get("n") or 1) > 1:
        return f"n must be 1 when using greedy sampling, got {body['n']}."
    if body.get("max_tokens") and (body.get("min_tokens") or 0) > body["max_tokens"]:
        return f"min_tokens must be less than or equal to max_tokens={body['max_tokens']}."
    if body.get("stream_options") and not body.get("stream"):
        return "Stream options can only be defined when `stream=True`."
    return None


def _encoded(vector: list[float], body: dict[str, Any]) -> list[float] | str:
    if body.get("encoding_format") == "base64":
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
    return vector


def _shows_its_config() -> bool:
    return os.environ.get("VLLM_SERVER_DEV_MODE") == "1" and not has_fault("new-wording")


def _error(status: int, message: str) -> Reply:
    return status, {"error": {"message": message, "type": "Error", "param": None, "code": status}}
