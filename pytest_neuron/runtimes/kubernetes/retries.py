"""Which of the cluster's faults pass, and the one way in which a call is tried again.

The client's own retries count attempts and not time, and reach neither websockets nor new tokens.
"""

from __future__ import annotations

import contextlib
import random
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

import urllib3

from pytest_neuron.errors import EngineError

Result = TypeVar("Result")

# For a caller with no deadline of its own. A new node's kubelet may be out of reach for a minute.
PATIENCE = 60.0
# For what is more likely a mistake: refused credentials, or an address that has never answered.
LITTLE_PATIENCE = 5.0
_LONGEST_PAUSE = 4.0
_PASSING_STATUSES = (401, 408, 429, 500, 502, 503, 504)
_PASSING_WORDS = (
    # Two pods were counted against one quota at once.
    "the object has been modified",
    # The controllers have yet to see a new quota, or a new namespace.
    "status unknown for quota",
    'serviceaccount "default" not found',
)
# The kubelet says this of a dead container, with status 500.
_LASTING_WORDS = ("container not found", "CERTIFICATE_VERIFY_FAILED")


class ClusterError(EngineError):
    """The cluster refused a call, or gave no answer. Then `status` is None."""

    def __init__(
        self,
        problem: str,
        way_out: str = "",
        status: int | None = None,
        retry_after: str | None = None,
    ) -> None:
        super().__init__(problem, way_out)
        self.status = status
        self.retry_after = retry_after
        # Whether the call may have taken effect, and only its answer was lost.
        self.is_in_doubt = status is None or status >= HTTPStatus.INTERNAL_SERVER_ERROR

    @property
    def is_passing(self) -> bool:
        """Whether it says nothing of the call itself, which may well succeed later."""
        if any(words in self.problem for words in _LASTING_WORDS):
            return False
        if self.status is None or self.status in _PASSING_STATUSES:
            return True
        return any(words in self.problem for words in _PASSING_WORDS)


class Retries:
    """The retries of one connection. They end when it is closed."""

    def __init__(self) -> None:
        self._has_been_answered = False
        self._closed = threading.Event()

    def run(
        self,
        attempt: Callable[[float], Result],
        patience: float | None = None,
        is_moot: Callable[[], bool] = lambda: False,
        on_setback: Callable[[ClusterError], None] = lambda error: None,
    ) -> Result:
        """Repeat an attempt through passing faults, for `patience` seconds or until it is moot.

        `attempt` is given the time that is left. `on_setback` hears of each retry that failed.
        """
        began = time.monotonic()
        deadline = began + (PATIENCE if patience is None else patience)
        tries = 0
        is_in_doubt = False
        while True:
            try:
                result = attempt(deadline - time.monotonic())
            except ClusterError as error:
                self._has_been_answered |= error.status is not None
                is_in_doubt |= error.is_in_doubt
                error.is_in_doubt = is_in_doubt
                if not error.is_passing:
                    raise
                if tries:
                    on_setback(error)
                if self._may_be_a_mistake(error):
                    deadline = min(deadline, time.monotonic() + LITTLE_PATIENCE)
                tries += 1
                pause = max(_pause_after(tries), _seconds_asked(error))
                if time.monotonic() + pause >= deadline or is_moot() or self._closed.wait(pause):
                    raise _after(tries, time.monotonic() - began, error) from None
            else:
                self._has_been_answered = True
                return result

    def _may_be_a_mistake(self, error: ClusterError) -> bool:
        return error.status == HTTPStatus.UNAUTHORIZED or not self._has_been_answered

    def close(self) -> None:
        self._closed.set()


def _pause_after(tries: int) -> float:
    """The first retry comes at once. Later pauses double, and differ between runs."""
    if tries == 1:
        return 0
    doubled = 0.1 * 2.0 ** min(tries - 1, 10)
    return min(doubled + random.SystemRandom().uniform(0, 0.2), _LONGEST_PAUSE)


def _seconds_asked(error: ClusterError) -> float:
    with contextlib.suppress(urllib3.exceptions.InvalidHeader):
        return urllib3.Retry().parse_retry_after(error.retry_after or "0")
    return 0


def _after(tries: int, seconds: float, error: ClusterError) -> ClusterError:
    if tries == 1:
        return error
    problem = f"{error.problem} (tried {tries} times in {seconds:.0f} s)"
    last = ClusterError(problem, error.way_out, error.status, error.retry_after)
    last.is_in_doubt = error.is_in_doubt
    return last
