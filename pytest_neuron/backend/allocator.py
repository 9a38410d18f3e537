"""The interface of an allocator: whose cores a server gets, and where it runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pytest_neuron.core.allocator import Allocation, Tracker
from pytest_neuron.core.runtime import Runtime
from pytest_neuron.core.values import Constraints, Need
from pytest_neuron.kinds.spec import Spec


@dataclass(frozen=True)
class HostInfo:
    """A host or a cluster, and the part of it that this run may use."""

    # Tells apart hosts of one name.
    key: str
    name: str
    # None where there is no Neuron hardware.
    instance_type: str | None
    simulated: bool
    # How many cores there are to use.
    width: int
    # The rest is known only of the machine that pytest runs on.
    family: str | None = None
    driver_version: str | None = None
    devices: tuple[int, ...] = ()
    cores: tuple[int, ...] = ()


@dataclass(frozen=True)
class Fit:
    """How some needs would be served. Tests with equal fits can share a server."""

    # In logical cores.
    width: int = field(default=0, compare=False)
    # None where it is not known before the start.
    lnc: int | None = None
    # Those that it may land on, where there is a choice.
    instance_types: tuple[str, ...] = ()
    # Whether only its start will show that its cores are a stand-in's.
    may_be_simulated: bool = False


class Allocator(Tracker, Protocol):
    """Hands out the cores of one host, or of one cluster, to one process."""

    @property
    def is_open(self) -> bool:
        """Whether anything has had reason to look at the host."""

    @property
    def runtime_name(self) -> str: ...

    @property
    def runtime(self) -> Runtime[Any]:
        """Where servers run."""

    def host(self) -> HostInfo: ...

    def check(self, needs: Sequence[Need], constraints: Constraints, for_pytest: bool) -> Fit:
        """Raises `Unsuitable` unless an idle host could serve them all at once. Opens no ledger.

        With `for_pytest`, the cores must be on the machine that pytest runs on.
        """

    def check_spec(self, spec: Spec, family: str | None) -> None:
        """Raise `InputError` for a spec that can't be launched here as it is written.

        `family` is that of its lease, once it has one.
        """

    def allocate(
        self,
        needs: Sequence[Need],
        constraints: Constraints,
        label: str,
        wait: bool,
        on_queued: Callable[[], None],
    ) -> Sequence[Allocation]:
        """One for each need, all or none. Without `wait`, none unless they are free now."""

    def without_cores(self) -> Allocation:
        """For what needs none, and must still not outlive the run."""

    def stop_leasing(self, is_finished: bool) -> None:
        """Unless it `is_finished`, something else has to clean up after this process."""

    def close(self, ends_the_run: bool) -> None: ...
