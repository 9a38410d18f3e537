"""The interfaces of what an allocator hands out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from pytest_neuron.core.devices import Devices, Environment
from pytest_neuron.core.runtime import Workload
from pytest_neuron.core.values import Need, Placement, Release, Settlement, Sighting


class Portion(Protocol):
    """One workload's part of an allocation. It is made before the workload starts."""

    tag: str
    # The workload's name, for messages.
    holder: str
    # Each phase of the workload, and when it began.
    history: list[tuple[str, float]]
    # None until `await_free` has judged.
    release: Release | None

    @property
    def devices(self) -> Devices:
        """As the workload sees them. A cluster tells their ids only once it runs."""

    @property
    def on_the_host(self) -> Devices:
        """As a host process would see them."""

    @property
    def sighting(self) -> Sighting:
        """Where the workload has been seen so far."""

    def calibrate(self, loaded: bool = False) -> None:
        """Learn, while the workload runs, which sources of evidence work. It is cheap."""

    def glance(self, workload: Workload, pinned: int | None) -> None:
        """Note where the workload is. `pinned` is how many of the cores it was given."""

    def observe(self, workload: Workload, pinned: int | None) -> Placement:
        """Ask every source whether it is on its cores, and on no others."""

    def note_processes(self, workload: Workload) -> None:
        """Remember its processes, which the driver may list after they have ended."""

    def describe_holder(self) -> str | None:
        """Who holds these cores now."""

    def describe_fault(self) -> str | None:
        """What has put one of its devices out of order, where the workload's log may not say."""

    def list_devices(self, fresh: bool) -> str | None:
        """The JSON that `neuron-ls` prints now, or else the last that it printed in this run."""

    def await_free(self, timeout: float, leftover: str | None) -> Release:
        """After the workload's stop. `leftover` is what outlasted that."""


class Allocation(Protocol):
    """The cores of one test, or of one shared server."""

    id: str
    devices: Devices
    # The variables that pin a test's own processes.
    environment: Environment
    # Seconds between the request and the grant.
    waited: float
    # False where only servers use the cores, whose own checks are enough.
    open_to_the_test: bool
    # The worst verdict on its release, once it is closed.
    verdict: str | None

    def new_tag(self) -> str:
        """A tag for one more thing that is started on these cores."""

    def portion(
        self, need: Need, holder: str, in_container: bool, preferred: Sequence[Portion] = ()
    ) -> Portion:
        """A part that no unreleased portion has, where one of `preferred` was if that is free."""

    def withdraw(self, portion: Portion) -> None:
        """Forget a portion on which nothing was started."""

    def lend_to_container(self) -> Devices:
        """All of it, for a container that the test starts."""

    def await_free(self, timeout: float) -> Release:
        """Whether the test's own processes have let go."""

    def begin_closing(self) -> None:
        """Nothing more will start. This ends what a nested run left."""

    def close(self, leftover: str | None) -> list[Settlement]:
        """Give back what is free, and block what is held. Can be repeated."""

    def abandon(self) -> None:
        """The run was interrupted, and the watchdog takes over."""


class Tracker(Protocol):
    """Keeps track of what runs have started, by its tag."""

    def declare_runtime(self, address: str) -> None:
        """Tell the watchdog where something will be started, before it is."""

    def is_live(self, tag: str) -> bool:
        """Whether what was started under this tag, by any run, may still be running."""
