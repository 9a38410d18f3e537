"""Remembers shared servers that failed to load, so that each further test fails at once."""

from __future__ import annotations

from collections.abc import Hashable

import pytest

from pytest_neuron.core.readiness import Obstacle, Reason
from pytest_neuron.errors import NeuronError, hide_expected

__tracebackhide__ = hide_expected


class FailedStarts:
    """Each failed start, by its server's key, with the test that met it."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[NeuronError, pytest.Item, str | None]] = {}

    def remember(
        self, key: Hashable, error: NeuronError, item: pytest.Item, fixture: str | None
    ) -> None:
        """`fixture` made the spec, if one did."""
        if not _was_unseen(error):
            self._known[key] = (error, item, fixture)

    def raise_again(self, key: Hashable, item: pytest.Item) -> None:
        if key not in self._known:
            return
        error, first, _ = self._known[key]
        if first is item:
            # A rerun, which deserves a new try.
            del self._known[key]
            return
        message = f"{error}\n  (It failed in {first.nodeid}, and was not started again.)"
        # A new error of its class, with its diagnosis but without its traceback.
        again = type(error).__new__(type(error), message)
        vars(again).update(vars(error))
        raise again

    def forget_those_of(self, fixture: str) -> None:
        """The fixture's next run may put another model behind an equal spec."""
        for key, (_, _, made_by) in list(self._known.items()):
            if made_by == fixture:
                del self._known[key]


def _was_unseen(error: NeuronError) -> bool:
    """Whether an attached server could not be reached, which may be over by the next test."""
    from pytest_neuron.serving.server import LoadError

    if not isinstance(error, LoadError):
        return False
    status = error.server._status
    is_unreachable = status.failure is not None and status.failure.reason is Reason.UNREACHABLE
    return is_unreachable or status.not_ready.obstacle is Obstacle.UNSEEN
