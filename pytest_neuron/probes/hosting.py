"""The interface of a workload that a service hosts, and describes through its own API."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pytest_neuron.core.runtime import Workload

# The only route that the service passes on.
INVOCATIONS = "/invocations"


@dataclass(frozen=True)
class HostedModel:
    """A model as the service knows it. What the service doesn't say is empty."""

    name: str
    # Where its files came from.
    source: str
    image: str
    env: Mapping[str, str] = field(repr=False)

    def __str__(self) -> str:
        return " as ".join(filter(None, (self.source, self.name))) or "a model with no name"

    def is_called(self, name: str) -> bool:
        """Whether that is its name, the URL of its files, or the last part of that URL."""
        source = self.source.rstrip("/")
        return name.rstrip("/") in filter(None, (self.name, source, source.rpartition("/")[2]))

    def can_be_compared_with(self, name: str) -> bool:
        """One from the model registry has no source, and a component's own container no name."""
        is_a_model_s_name = re.fullmatch(r"[A-Za-z0-9-]+", name)
        return bool(self.name if is_a_model_s_name else self.source)


@dataclass(frozen=True)
class Hosting:
    """One look at a hosted server."""

    # In the service's own word.
    status: str
    is_in_service: bool
    # Empty if the service would not say.
    models: tuple[HostedModel, ...]
    # The instances that run now, as far as the log shows; and how many there should be.
    instances: tuple[str, ...]
    instance_count: int
    # Whether it changed so lately that the log may not show that yet.
    log_may_lag: bool
    # The same, of our last request.
    requests_may_be_unlogged: bool
    # Whether the log has been followed from its first line.
    log_is_from_the_start: bool


class HostedWorkload(Workload):
    """A server on several instances. `Log.origin` tells their lines apart in its log."""

    # What it runs on, as far as the service says.
    instance_types: tuple[str, ...] = ()

    @abstractmethod
    def look(self) -> Hosting:
        """Describe it, and bring its log up to date.

        Raises `Failure` if it is gone or has failed, and `NoEvidence` if the service won't say.
        """

    @abstractmethod
    def search_log(self, instance: str, phrases: Sequence[str]) -> str:
        """The lines with any of the phrases, from all of an instance's life; or `NoEvidence`."""
