"""The allocation and the portion of what runs on none of this host's cores."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence

from pytest_neuron.core.accelerators import NEURON, Accelerator
from pytest_neuron.core.allocator import Portion
from pytest_neuron.core.devices import Devices, Environment, no_devices
from pytest_neuron.core.runtime import Workload
from pytest_neuron.core.values import (
    Need,
    Observation,
    Placement,
    Release,
    Settlement,
    Sighting,
    SourceReading,
)
from pytest_neuron.errors import InputError

_numbers = itertools.count(1)


class NoPortion:
    """A `Portion` with no cores. For an attached server, nothing shows which cores it has."""

    sighting = Sighting()

    def __init__(self, tag: str, holder: str, is_attached: bool, accelerator: Accelerator) -> None:
        self.tag = tag
        self.holder = holder
        self.devices = no_devices(accelerator)
        self.on_the_host = self.devices
        self.history: list[tuple[str, float]] = []
        self.release: Release | None = None
        self._why = f"it has {self.devices}"
        self._is_attached = is_attached
        if is_attached:
            self._why = "an attached server's cores can't be seen from outside"

    def calibrate(self, loaded: bool = False) -> None:
        """There is no evidence to learn about."""

    def glance(self, workload: Workload, pinned: int | None) -> None:
        """There are no cores to look at."""

    def note_processes(self, workload: Workload) -> None:
        """The driver will not list them."""

    def observe(self, workload: Workload, pinned: int | None) -> Placement:
        return Placement(Observation(None, self._why), Observation(None, self._why))

    def describe_holder(self) -> None:
        return None

    def describe_fault(self) -> None:
        return None

    def list_devices(self, fresh: bool) -> None:
        return None

    def await_free(self, timeout: float, leftover: str | None) -> Release:
        if self._is_attached:
            self.release = Release("unverified", (SourceReading("attach", None, self._why),))
        elif leftover:
            self.release = Release("held", (SourceReading("stop", True, leftover),))
        else:
            self.release = Release("free", (SourceReading("stop", False, self._why),))
        return self.release


class NoAllocation:
    """An `Allocation` with no cores."""

    waited = 0.0

    def __init__(self, owner: str = "", accelerator: Accelerator = NEURON) -> None:
        """Under the tag of an `owner`, the watchdog finds what is started on it."""
        # No lease has this number.
        self.id = f"{owner or os.urandom(6).hex()}.0{next(_numbers)}"
        self.devices = no_devices(accelerator)
        self.environment: Environment = {}
        self.open_to_the_test = False
        self.verdict: str | None = None

    def new_tag(self) -> str:
        return f"{self.id}.{next(_numbers)}"

    def portion(
        self, need: Need, holder: str, in_container: bool, preferred: Sequence[Portion] = ()
    ) -> Portion:
        needed = need.describe(self.devices.accelerator)
        raise InputError(f"{holder} needs {needed}, and this test has {self.devices}")

    def withdraw(self, portion: Portion) -> None:
        """It keeps no portions."""

    def lend_to_container(self) -> Devices:
        return self.devices

    def await_free(self, timeout: float) -> Release:
        return Release("free", ())

    def begin_closing(self) -> None:
        """It has no nested run."""

    def close(self, leftover: str | None) -> list[Settlement]:
        return []

    def abandon(self) -> None:
        """It has no timeline."""
