"""vLLM's and TGI's APIs behind /invocations, which tells a request's route by its fields."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pytest_neuron.probes.generation import Request
from pytest_neuron.probes.hosting import INVOCATIONS
from pytest_neuron.probes.openai_api import OpenAIApi, route_by_fields
from pytest_neuron.probes.replies.values import Expected
from pytest_neuron.probes.tgi_api import TGIApi


class InvokedOpenAIApi(OpenAIApi):
    """vLLM's requests. Their bodies are the same as on their own routes."""

    def _request_for(self, path: str, body: Mapping[str, Any], is_streamed: bool) -> Request:
        return super()._request_for(INVOCATIONS, body, is_streamed)

    def filled_in(
        self, path: str | None, options: Mapping[str, Any]
    ) -> tuple[str, Mapping[str, Any]]:
        return super().filled_in(path or INVOCATIONS, options)

    def expected(self, path: str, body: Any) -> Expected:
        expected = super().expected(route_by_fields(body) or path, body)
        return replace(expected, request=f"POST {path}")


class InvokedTGIApi(TGIApi):
    """TGI's requests. Its own are read as on `/`, and not as on /generate."""

    def _request_for(self, path: str, body: Mapping[str, Any], is_streamed: bool) -> Request:
        if "inputs" in body:
            # There the answer of a text-generation model would begin with the prompt.
            parameters = {"return_full_text": False, **body["parameters"]}
            body = {**body, "parameters": parameters, "stream": is_streamed}
        return super()._request_for(INVOCATIONS, body, is_streamed)

    def filled_in(
        self, path: str | None, options: Mapping[str, Any]
    ) -> tuple[str, Mapping[str, Any]]:
        return path or INVOCATIONS, options

    def expected(self, path: str, body: Any) -> Expected:
        is_its_own = isinstance(body, Mapping) and "inputs" in body
        route = "/" if is_its_own else route_by_fields(body)
        return replace(super().expected(route or path, body), request=f"POST {path}")
