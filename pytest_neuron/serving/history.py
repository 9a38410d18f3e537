"""What happened to one server, or to one test's own cores. The judge reads nothing else."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass

from pytest_neuron.core.accelerators import NEURON, Accelerator
from pytest_neuron.core.values import Constraints, Settlement, Sighting


class Wrong(enum.Enum):
    """The things that can be wrong with a server."""

    DEATH = "death"
    MODEL = "model"
    OFF_CORES = "off-cores"
    STRAYS = "strays"
    LEAK = "leak"
    UNVERIFIED = "unverified"
    HARDWARE = "hardware"


@dataclass(frozen=True)
class Started:
    """It was launched on these cores. It is not built for them if `least_cores` is 0."""

    cores: str
    least_cores: int
    accelerator: Accelerator = NEURON


@dataclass(frozen=True)
class Attached:
    """It is someone else's, and runs on these. There are none if nothing shows that."""

    instance_types: tuple[str, ...]


@dataclass(frozen=True)
class Ready:
    """It has loaded."""


@dataclass(frozen=True)
class OtherModel:
    """It serves, or has answered as, another model than its spec's."""

    detail: str


@dataclass(frozen=True)
class Seen:
    """All that the driver has shown of it so far."""

    sighting: Sighting


@dataclass(frozen=True)
class Died:
    """It ended by itself, gave up, or failed to load. Finding out why takes time."""

    explain: Callable[[], str]


@dataclass(frozen=True)
class StartEnded:
    """Its start was given up, and whoever asked for it was told why."""


@dataclass(frozen=True)
class StopAsked:
    """The test called `stop` or `kill`, where it could have just left its block."""


@dataclass(frozen=True)
class Released:
    """Its lease has ended."""

    settlement: Settlement


@dataclass(frozen=True)
class UseBegan:
    """A test with these constraints was given it."""

    constraints: Constraints


@dataclass(frozen=True)
class Shown:
    """The test was told of this, by an error or by an exit code."""

    wrong: Wrong


@dataclass(frozen=True)
class UseFailed:
    """The test ended in an exception, so it did not expect what it was shown."""


ServerEvent = (
    Started
    | Attached
    | Ready
    | OtherModel
    | Seen
    | Died
    | StartEnded
    | StopAsked
    | Released
    | UseBegan
    | Shown
    | UseFailed
)


class History:
    """One holder's events, in their order. Any thread may add one."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.events: list[ServerEvent] = []
        # Asked before a `Shown` is added, whether a test is there to learn of that.
        self.is_heard: Callable[[Wrong], bool] = lambda wrong: True

    def begin_use(self, constraints: Constraints) -> None:
        events = list(self.events)
        if not any(isinstance(event, Shown) for event in events):
            # Earlier tests then count for nothing, and a server may have thousands.
            for event in events:
                if isinstance(event, UseBegan | UseFailed):
                    self.events.remove(event)
        self.add(UseBegan(constraints))

    def show(self, wrong: Wrong) -> None:
        if self.is_heard(wrong):
            self.add(Shown(wrong))

    def add(self, event: ServerEvent) -> None:
        self.events.append(event)

    def add_once(self, event: ServerEvent) -> None:
        """For what each look finds again."""
        if event not in self.events:
            self.add(event)
