"""The OpenAI API, as vLLM serves it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from pytest_neuron.errors import InputError, hide_expected
from pytest_neuron.probes.generation import Request, TextApi, route_of
from pytest_neuron.probes.replies.names import names_of
from pytest_neuron.probes.replies.values import Expected, Form

__tracebackhide__ = hide_expected

_COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
EMBEDDINGS = "/v1/embeddings"
# The key by which a request's route is known.
_ROUTES = {"messages": CHAT, "prompt": _COMPLETIONS, "input": EMBEDDINGS}


class OpenAIApi(TextApi):
    """Requests for the completions, chat and embeddings routes."""

    to_run_on: ClassVar[Mapping[str, Any]] = {"ignore_eos": True}
    usual_fields = frozenset(
        """
        model temperature top_p top_k min_p seed n best_of stream stop stop_token_ids ignore_eos
        min_tokens max_completion_tokens frequency_penalty presence_penalty repetition_penalty
        length_penalty use_beam_search logit_bias logprobs top_logprobs prompt_logprobs echo suffix
        user tools tool_choice parallel_tool_calls response_format structured_outputs guided_json
        guided_regex guided_choice guided_grammar reasoning_effort chat_template_kwargs
        add_generation_prompt continue_final_message add_special_tokens skip_special_tokens
        truncate_prompt_tokens priority cache_salt dimensions encoding_format
        """.split()  # noqa: SIM905
    )

    def __init__(
        self,
        model: Callable[[], str | None],
        aliases: Callable[[], Sequence[str | None]] = tuple,
    ) -> None:
        """`model` gives the name to ask for, and `aliases` others that its replies may give."""
        self._model = model
        self._aliases = aliases
        # What GET /v1/models listed last.
        self.cards: Sequence[Mapping[str, Any]] = ()

    def request(
        self, prompt: str, max_tokens: int, params: Mapping[str, Any], stream: bool
    ) -> Request:
        fields = {"prompt": prompt, "max_tokens": max_tokens}
        return self._greedy_request(_COMPLETIONS, fields, params, stream)

    def chat_request(
        self, messages: list[dict[str, Any]], max_tokens: int, params: Mapping[str, Any]
    ) -> Request:
        fields: dict[str, Any] = {"messages": messages}
        # TGI refuses a request that has the limit under both of its names.
        if "max_completion_tokens" not in params:
            fields["max_tokens"] = max_tokens
        return self._greedy_request(CHAT, fields, params, stream=True)

    def embeddings_request(self, texts: Sequence[Any], params: Mapping[str, Any]) -> Request:
        body = {"model": self._model(), "input": list(texts), **params}
        return self._request_for(EMBEDDINGS, body, is_streamed=False)

    def _greedy_request(
        self, path: str, fields: Mapping[str, Any], params: Mapping[str, Any], stream: bool
    ) -> Request:
        body: dict[str, Any] = {"model": self._model(), **fields, "temperature": 0, **params}
        is_streamed = stream and _can_stream(body)
        if is_streamed:
            body["stream"] = True
            body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        return self._request_for(path, body, is_streamed)

    def filled_in(
        self, path: str | None, options: Mapping[str, Any]
    ) -> tuple[str, Mapping[str, Any]]:
        body = options.get("json")
        if isinstance(body, dict):
            options = {**options, "json": {"model": self._model(), **body}}
        path = path or route_by_fields(body)
        if path is None:
            raise InputError(
                "this request has no messages, prompt or input; say where it goes with path="
            )
        return path, options

    def expected(self, path: str, body: Any) -> Expected:
        request = f"POST {path}"
        route = route_of(path)
        models = self._names_in_a_reply(body, route)
        if not isinstance(body, Mapping):
            body = {}
        if route == EMBEDDINGS:
            return Expected(request, Form.VECTORS, models, vectors=_inputs_in(body.get("input")))
        if route in (_COMPLETIONS, CHAT):
            return Expected(request, Form.OPENAI_TEXT, models, most_tokens=_most_tokens(body))
        return Expected(request, Form.ANY, models)

    def _names_in_a_reply(self, body: Any, route: str) -> tuple[str, ...]:
        """Lists the names under which the model that this body asks for may answer."""
        own = self._model()
        if own is None:
            return ()
        if not isinstance(body, Mapping):
            # It may ask for any of them, in a form that isn't read here.
            names = [own, *self._aliases()]
            names += [card.get(key) for card in self.cards for key in ("id", "root")]
            return tuple(str(name) for name in names if name)
        asked = str(body.get("model") or own)
        # Except for text, some releases of vLLM answer for an adapter in its parent's name.
        is_text = route in (_COMPLETIONS, CHAT)
        names = [asked, *names_of(asked, self.cards, with_parent=not is_text)]
        # With no list, nothing shows that the name asked for is not one more of its own.
        if own in names or not self.cards:
            names += [own, *self._aliases()]
        return tuple(name for name in names if name)


# For a server that is not known to speak this API, whose routes may still be the same.
UNNAMED = OpenAIApi(lambda: None)


def route_by_fields(body: Any) -> str | None:
    """The route that takes a request with these fields."""
    for key, path in _ROUTES.items():
        if isinstance(body, Mapping) and key in body:
            return path
    return None


def _can_stream(body: Mapping[str, Any]) -> bool:
    """Only a single plain answer reads the same from a stream."""
    if body.get("stream") is False or body.get("max_tokens") == 0:
        return False
    if any(body.get(key) for key in ("best_of", "use_beam_search", "echo")):
        return False
    return _answers(body) == 1


def _inputs_in(given: Any) -> int | None:
    """Counts the texts in a field that holds one or many, each as text or as token ids."""
    if given is None:
        return None
    if isinstance(given, list | tuple) and not all(isinstance(item, int) for item in given):
        return len(given)
    return 1


def _answers(body: Mapping[str, Any]) -> int | None:
    """None if `n` is no count, which is for the server to judge."""
    per_prompt = body.get("n") or 1
    if not isinstance(per_prompt, int):
        return None
    return per_prompt * (_inputs_in(body.get("prompt")) or 1)


def _most_tokens(body: Mapping[str, Any]) -> int | None:
    limit = body.get("max_completion_tokens") or body.get("max_tokens")
    answers = _answers(body)
    if not isinstance(limit, int) or limit < 0 or answers is None:
        return None
    if limit == 0 and body.get("echo"):
        return None
    return limit * answers
