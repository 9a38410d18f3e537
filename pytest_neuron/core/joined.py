"""Several allocations that were granted together, seen as one."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from pytest_neuron.core.allocator import Allocation, Portion
from pytest_neuron.core.devices import NO_DEVICES, Devices, no_devices
from pytest_neuron.core.values import Need, Release, Settlement, worst


def join_devices(parts: Sequence[Devices]) -> Devices:
    """All their cores, as a host process numbers them. On several nodes, an id may repeat."""
    # A pod has a count of cores before it has their ids.
    with_cores = [part for part in parts if part.cores or part.cores_seen]
    if not with_cores:
        return no_devices(parts[0].accelerator) if parts else NO_DEVICES
    nodes = {node.index: node for part in with_cores for node in part.nodes}
    return dataclasses.replace(
        with_cores[0],
        cores=tuple(sorted(core for part in with_cores for core in part.cores)),
        cores_seen=tuple(sorted(core for part in with_cores for core in part.cores_seen)),
        nodes=tuple(nodes[index] for index in sorted(nodes)),
    )


class JoinedAllocation:
    """An `Allocation` with a part for each member of a group.

    What the test itself starts goes on the first part.
    """

    def __init__(self, parts: Sequence[Allocation]) -> None:
        self.parts = list(parts)
        self._first = parts[0]
        self.id = self._first.id
        self.devices = join_devices([part.devices for part in parts])
        self.environment = self._first.environment
        self.waited = self._first.waited
        self.verdict: str | None = None

    @property
    def open_to_the_test(self) -> bool:
        return self._first.open_to_the_test

    @open_to_the_test.setter
    def open_to_the_test(self, is_open: bool) -> None:
        for part in self.parts:
            part.open_to_the_test = is_open

    def new_tag(self) -> str:
        return self._first.new_tag()

    def portion(
        self, need: Need, holder: str, in_container: bool, preferred: Sequence[Portion] = ()
    ) -> Portion:
        return self._first.portion(need, holder, in_container, preferred)

    def withdraw(self, portion: Portion) -> None:
        for part in self.parts:
            part.withdraw(portion)

    def lend_to_container(self) -> Devices:
        return self._first.lend_to_container()

    def await_free(self, timeout: float) -> Release:
        releases = [part.await_free(timeout) for part in self.parts]
        verdict = worst(release.verdict for release in releases)
        return next(release for release in releases if release.verdict == verdict)

    def begin_closing(self) -> None:
        for part in self.parts:
            part.begin_closing()

    def close(self, leftover: str | None) -> list[Settlement]:
        settlements = self._first.close(leftover)
        for part in self.parts[1:]:
            settlements = settlements + part.close(None)
        self.verdict = worst(part.verdict for part in self.parts)
        return settlements

    def abandon(self) -> None:
        for part in self.parts:
            part.abandon()
