"""Servers that are already running at a URL: which specs stand for them, and their kind."""

from __future__ import annotations

import os
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, TypeVar

from pytest_neuron.core.readiness import Failure, NotReady
from pytest_neuron.errors import InputError, hide_expected
from pytest_neuron.kinds.base import ServerKind
from pytest_neuron.kinds.spec import Spec
from pytest_neuron.probes.client import Reply
from pytest_neuron.util.urls import SAGEMAKER, port_of

__tracebackhide__ = hide_expected

ItsSpec = TypeVar("ItsSpec", bound=Spec)

# It should be ready already.
_TIME_TO_BE_READY = 10.0


class AttachedKind(ServerKind[ItsSpec]):
    """Tests a server that someone else runs. It starts and changes nothing.

    List it before the kind whose server that is, so that its `configure` counts.
    """

    @classmethod
    def for_url(cls, url: str) -> type[ServerKind[Any]]:
        if url.startswith(SAGEMAKER):
            raise InputError("only VLLM, TGI and TorchServe attach to a SageMaker endpoint")
        return cls

    def configure(self) -> None:
        """Note the server's address and key."""
        spec = self.spec
        launch = self.launch
        assert spec.url
        launch.url = spec.url
        launch.load_timeout = spec.load_timeout or self._usual_load_timeout()
        launch.named_ports = {name: port for name, port in spec.ports.items() if port}
        self.port = port_of(spec.url)
        self.use_key(spec.api_key)

    def _usual_load_timeout(self) -> float:
        return _TIME_TO_BE_READY

    def instance_types(self) -> tuple[str, ...]:
        """What the server runs on, as far as that can be told."""
        return ()

    def not_ready_after(self, reply: Reply, path: str) -> NotReady:
        text = reply.describe(path)
        if reply.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            remedy = "Give its key as the spec's api_key=."
            if "Authorization" in self.client.headers:
                remedy = "Check the spec's api_key."
            raise Failure("refuses the plugin's requests", evidence=text, remedy=remedy)
        if reply.status == HTTPStatus.NOT_FOUND:
            remedy = "Check the URL, to which the server's own paths are added."
            raise Failure("is not what answers at its URL", evidence=text, remedy=remedy)
        return NotReady(text)


def name_in(spec: Spec, urls: Mapping[str, str]) -> str | None:
    """The name in --neuron-attach that fits a spec: its model, whole or last part, or its kind."""
    if spec._is_job or spec._is_group:
        return None
    names = []
    model = getattr(spec, "model", None)
    if isinstance(model, str):
        names += [model, os.path.basename(model.rstrip("/"))]
    given = {name.casefold(): name for name in urls}
    for name in (*names, spec.kind):
        if name.casefold() in given:
            return given[name.casefold()]
    return None
