"""Why a server is not ready yet, and why it never will be."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from pytest_neuron.errors import NeuronError


class Obstacle(enum.Enum):
    """What stands between a server and readiness."""

    NOT_STARTED = enum.auto()
    PORT_IS_SILENT = enum.auto()
    WRONG_ANSWER = enum.auto()
    # A server that restarts its workers may get over this one by itself.
    WORKERS_MISSING = enum.auto()
    LOG_IS_BEHIND = enum.auto()
    # The service that hosts it gives no answer just now, which says nothing of the server.
    UNSEEN = enum.auto()


@dataclass(frozen=True)
class NotReady:
    """One look at a server that may yet become ready."""

    text: str
    obstacle: Obstacle = Obstacle.WRONG_ANSWER
    # What to do if it stays so.
    remedy: str = ""


class Reason(enum.Enum):
    """How a server came to fail."""

    NOT_STARTED = enum.auto()
    # Of an attached server.
    UNREACHABLE = enum.auto()
    EXITED = enum.auto()
    GAVE_UP = enum.auto()
    TIMED_OUT = enum.auto()
    # An error in the plugin itself.
    UNEXPECTED = enum.auto()


class Failure(NeuronError):
    """What ended a server or its start. Its text follows the server's name in a sentence."""

    def __init__(
        self,
        text: str,
        reason: Reason = Reason.GAVE_UP,
        cause: str = "",
        evidence: str = "",
        remedy: str = "",
        category: str | None = None,
    ) -> None:
        """Without a `cause`, or a `remedy` for trouble outside the server, the log is diagnosed.

        A cause that no log can show brings its own remedy and category.
        """
        super().__init__(text)
        self.reason = reason
        self.cause = cause
        self.evidence = evidence
        self.remedy = remedy
        self.category = category
