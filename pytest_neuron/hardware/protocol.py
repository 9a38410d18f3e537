"""What the ledger needs of a sort of accelerator. `neuron/` and `nvidia/` each provide it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from pytest_neuron.core.devices import Devices
from pytest_neuron.core.values import Need, Placement, Sighting
from pytest_neuron.errors import DriverError
from pytest_neuron.hardware.checks import Check
from pytest_neuron.hardware.inventory import Device, Inventory, Span, Want
from pytest_neuron.hardware.monitor import IsOurs, Monitor


class BrokenDriver(DriverError):
    """What `discover` raises, with the problem kept apart from the way out."""

    def __init__(self, problem: str, way_out: str) -> None:
        super().__init__(f"{problem}. {way_out}")
        self.problem = problem
        self.way_out = way_out


@dataclass(frozen=True)
class Taken:
    """Slots that can't be used, and what is in the way."""

    slots: int = 0
    holder: str = ""
    pids: tuple[int, ...] = ()
    # The device itself is out of order, so waiting won't help.
    failed: bool = False


class Hardware(Protocol):
    """One host's accelerators of one sort: what there is, and where a need can go."""

    # An instance type with them, which the simulator has.
    example: str

    def discover(self, env: Mapping[str, str], ask_tool: bool) -> Inventory | None:
        """None where the host has none. Without `ask_tool`, slow sources may be left out."""

    def why_none(self) -> str:
        """Why `discover` found none."""

    def describe(self, inventory: Inventory, slots: int) -> list[str]:
        """For the doctor: what these slots are."""

    def inherited_slots(self, inventory: Inventory, env: Mapping[str, str]) -> int:
        """Those that a process with this environment is pinned to."""

    def check_size(self, need: Need, inventory: Inventory) -> int:
        """The need in cores, or `Unsuitable` if no host with this chip could serve it."""

    def want_for(self, need: Need, inventory: Inventory, allowed: int, align: bool) -> Want:
        """The places within `allowed`, or `Unsuitable`. With `align`, only the best of them."""

    def devices_of(
        self, span: Span, in_container: bool, host_variables: Mapping[str, str]
    ) -> Devices:
        """Describe a span for its workload. Only a host process gets the `host_variables`."""

    def open_driver(
        self,
        inventory: Inventory,
        ignore: Collection[str],
        warn: Callable[[str], None] = lambda text: None,
    ) -> Driver:
        """`ignore` names the sources of evidence that are turned off."""


class Driver(Protocol):
    """Reads who uses the cores now."""

    inventory: Inventory
    warn: Callable[[str], None]

    @property
    def pids_are_ours(self) -> bool:
        """Whether the pids that it reports are those of this process's namespace."""

    def find_outsiders(self, slots: int, neighbours: int) -> Taken:
        """Which of `slots` are held. `neighbours` are those that others may rightly be using."""

    def monitor(self, span: Span, baseline: dict[int, int] | None = None) -> Monitor:
        """`baseline` is that of an earlier monitor of the same holder."""

    def occupancy(self, span: Span, reachable: int, neighbours: Callable[[], int]) -> Occupancy:
        """`neighbours` gives the slots that others have leased, or that are blocked, now."""

    def is_held_by_this_process(self, span: Span) -> bool: ...

    def marks(self, slots: int) -> int | None:
        """The slots that it has reserved for some process. None if it doesn't tell."""

    def share_trust(self, trusted: str | None) -> str | None:
        """Learn from the ledger with which driver version marks work, and say what to store."""

    def fault_of(self, device: Device) -> str | None:
        """What has put the device out of order."""

    def forget_faults(self, slots: int) -> None:
        """Drop any record of a fault that the driver itself no longer shows."""

    def listing(self, fresh: bool) -> str | None:
        """JSON on every device, for the files of a failure. With `fresh`, it is read again."""

    def check_devices(self, allowed: int) -> Iterator[Check]:
        """For the doctor: whether a server could use them."""

    def check_evidence(self, allowed: int) -> Iterator[Check]:
        """For the doctor: whether each source of evidence works."""

    def warm_up(self) -> None:
        """Start what is slow to start now, and not between a grant and its test."""

    def close(self) -> None: ...


class Occupancy(Protocol):
    """Follows one server's use of the cores that it can reach. Make it before the server starts."""

    @property
    def sighting(self) -> Sighting: ...

    def glance(self, pinned: Span, is_ours: Callable[[], IsOurs]) -> None:
        """Note where the server is, cheaply."""

    def look(self, pinned: Span, is_ours: IsOurs) -> Placement:
        """Ask every source whether the server is on all of `pinned`, and only on its span."""

    def strays_still_held(self) -> int:
        """After its end: the slots outside its span that it took, and that are not free yet."""
