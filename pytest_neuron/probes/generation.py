"""Sends a request for a model's answer, and has the reader judge the reply."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar
from urllib.parse import unquote

from pytest_neuron.errors import RequestError, hide_expected
from pytest_neuron.probes.client import Client
from pytest_neuron.probes.deadline import Deadline
from pytest_neuron.probes.replies.reader import Reader
from pytest_neuron.probes.replies.values import Completion as Completion
from pytest_neuron.probes.replies.values import Expected, Progress

__tracebackhide__ = hide_expected

# A generation may take any time, as long as no token takes longer than this.
TOKEN_TIMEOUT = 120.0


@dataclass(frozen=True)
class Request:
    """A request in one server's words, and what would answer it."""

    path: str
    # For `requests`.
    options: Mapping[str, Any]
    expected: Expected
    # Whether the time limit is for each token, and not for the whole reply.
    is_streamed: bool = False


class TextApi(ABC):
    """How one family of servers words a request for text."""

    # The parameters that keep an answer from ending early.
    to_run_on: ClassVar[Mapping[str, Any]] = {}
    # Those without which a temperature has no effect.
    to_sample: ClassVar[Mapping[str, Any]] = {}
    # The fields that `benchmark` takes as keywords.
    usual_fields: ClassVar[frozenset[str]]

    @abstractmethod
    def request(
        self, prompt: str, max_tokens: int, params: Mapping[str, Any], stream: bool
    ) -> Request:
        """A greedy request. It is streamed if `stream` is set and `params` allow that."""

    @abstractmethod
    def chat_request(
        self, messages: list[dict[str, Any]], max_tokens: int, params: Mapping[str, Any]
    ) -> Request:
        """A greedy request for a chat's next message. It is streamed if `params` allow that."""

    @abstractmethod
    def filled_in(
        self, path: str | None, options: Mapping[str, Any]
    ) -> tuple[str, Mapping[str, Any]]:
        """Adds what a test may leave out of its own request, such as the route."""

    @abstractmethod
    def expected(self, path: str, body: Any) -> Expected:
        """What would answer a request with this JSON body."""

    def _request_for(self, path: str, body: Mapping[str, Any], is_streamed: bool) -> Request:
        expected = replace(self.expected(path, body), needs_numbers=True)
        return Request(path, {"json": body}, expected, is_streamed)


def ask(client: Client, request: Request) -> Progress:
    """Gets the whole answer. Anything else is a `RequestError`."""
    for progress in follow(client, request):
        answer = progress
    return answer


def follow(client: Client, request: Request) -> Generator[Progress, None, None]:
    """Yields the progress at each event, and once more when the answer is known to be whole."""
    seconds = seconds_for(client, request)
    tokens = 0
    client.note("POST", request.path, request.options)
    try:
        with (
            Deadline(seconds) as deadline,
            client.post(request.path, request.options, deadline) as (status, chunks),
        ):
            reader = Reader(request.expected, status)
            for chunk in chunks:
                for progress in reader.feed(chunk):
                    if request.is_streamed and progress.tokens > tokens:
                        deadline.restart()
                    tokens = progress.tokens
                    yield progress
    except RequestError as error:
        if not error.timed_out or not request.is_streamed:
            raise
        raise no_token_for(request, seconds, tokens) from None
    yield reader.finish()


def seconds_for(client: Client, request: Request) -> float:
    """How long the reply may take or, if it is streamed, each of its tokens."""
    if request.is_streamed and "timeout" not in request.options:
        return TOKEN_TIMEOUT
    return client.time_for(request.options)


def no_token_for(request: Request, seconds: float, tokens: int) -> RequestError:
    message = f"POST {request.path} gave no token for {seconds:g} s, after {tokens} tokens"
    return RequestError(message, timed_out=True)


def route_of(path: str) -> str:
    """A path as a server routes it, however a test wrote it."""
    return "/" + unquote(re.split("[?#]", path)[0]).strip("/")
