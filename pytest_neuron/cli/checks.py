"""The doctor's check of the installed versions."""

from __future__ import annotations

from pytest_neuron.diagnosis.versions import RUNTIME_PACKAGE, known_conflict
from pytest_neuron.hardware.checks import FAIL, OK, Check
from pytest_neuron.hardware.inventory import Inventory
from pytest_neuron.runtimes.packages import split


def check_versions(inventory: Inventory, packages: dict[str, str]) -> Check:
    """Whether the host's driver is known not to work with the runtime among `packages`."""
    fix = "Take the driver and the runtime from one SDK release."
    runtime = packages.get(RUNTIME_PACKAGE)
    conflict = known_conflict(inventory.driver_version, runtime, inventory.family)
    if conflict:
        return Check("versions", FAIL, conflict, fix)
    listed = ", ".join(f"{name} {version}" for name, version in sorted(split(packages)[0].items()))
    return Check("versions", OK, listed or "no Neuron package", fix)
