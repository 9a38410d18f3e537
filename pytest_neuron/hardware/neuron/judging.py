"""Joins the Neuron driver's readings to the rules that judge them."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from pytest_neuron.hardware.checks import Check
from pytest_neuron.hardware.inventory import Device, Span
from pytest_neuron.hardware.neuron import checkup
from pytest_neuron.hardware.neuron.driver import Driver
from pytest_neuron.hardware.neuron.occupancy import Occupancy
from pytest_neuron.hardware.neuron.outsiders import find_outsiders
from pytest_neuron.hardware.neuron.release import CoreMonitor
from pytest_neuron.hardware.protocol import Taken
from pytest_neuron.util.procs import has_open


class NeuronDriver(Driver):
    """The ledger's `Driver` for Neuron."""

    def find_outsiders(self, slots: int, neighbours: int) -> Taken:
        return find_outsiders(self, slots, neighbours)

    def monitor(self, span: Span, baseline: dict[int, int] | None = None) -> CoreMonitor:
        return CoreMonitor(self, span, baseline)

    def occupancy(self, span: Span, reachable: int, neighbours: Callable[[], int]) -> Occupancy:
        return Occupancy(self, span, reachable, neighbours)

    def is_held_by_this_process(self, span: Span) -> bool:
        return has_open([device.node for device in span.devices])

    def share_trust(self, trusted: str | None) -> str | None:
        version = self.inventory.driver_version or "unknown"
        if self.marks_refuted:
            return None
        if self.marks_seen_to_work:
            return version
        if trusted == version:
            self.marks_trusted = True
        return trusted

    def fault_of(self, device: Device) -> str | None:
        if self.reset_failed(device):
            return f"the reset of device {device.index} failed"
        return None

    def forget_faults(self, slots: int) -> None:
        """The driver shows a failed reset for as long as it lasts, so there is no record."""

    def check_devices(self, allowed: int) -> Iterator[Check]:
        return checkup.check_devices(self, allowed)

    def check_evidence(self, allowed: int) -> Iterator[Check]:
        return checkup.check_evidence(self, allowed)
