"""Waits for a holder to let go of its cores. Each sort of hardware says how that is seen."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from pytest_neuron.core.values import Release
from pytest_neuron.hardware.inventory import Span
from pytest_neuron.util.waiting import backoff

# Says whether a pid belongs to the holder; None where that can't be known.
IsOurs = Callable[[int], bool] | None


class Monitor(ABC):
    """One holder's use of its cores. Make it before the holder starts."""

    def __init__(self, span: Span, baseline: dict[int, int] | None) -> None:
        self.span = span
        # The memory in use before the holder, by slot, if the verdict depends on that.
        self.baseline = baseline
        self._wait_was_cut_short = False

    @abstractmethod
    def calibrate(self, loaded: bool = False) -> None:
        """Call while the holder runs, to learn which sources show it."""

    @abstractmethod
    def read(self, is_ours: IsOurs, ask_all: bool = True) -> Release:
        """Did the holder let go? Without `ask_all`, a slow source is asked only if needed."""

    def fault(self) -> str | None:
        """What has put one of its devices out of order, where the holder's log may not say."""
        return None

    def await_release(
        self, is_ours: IsOurs, timeout: float, on_wait: Callable[[], None] = lambda: None
    ) -> Release:
        """Poll until the holder has let go, since release lags a process's exit."""
        if self._wait_was_cut_short:
            timeout = 0  # after a test's own time-out, a second wait would cost the next test
        self._wait_was_cut_short = True
        for _ in backoff(timeout):
            release = self.read(is_ours, ask_all=False)
            if release.fault or (release.verdict != "held" and not release.in_doubt):
                break
            on_wait()
        if release.verdict == "held" and not release.holders:
            release = self.read(is_ours)  # to name them
        self._wait_was_cut_short = False
        return release
