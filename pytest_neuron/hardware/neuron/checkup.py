"""What the doctor checks of Neuron devices."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator

from pytest_neuron.hardware.checks import FAIL, OK, WARN, Check, check_links, check_sources
from pytest_neuron.hardware.inventory import Inventory
from pytest_neuron.hardware.neuron.discovery import denied_devices
from pytest_neuron.hardware.neuron.driver import Driver
from pytest_neuron.util.ranges import name_ids

_EVIDENCE_FIXES = {
    "marks": "The other sources are used. Please report this output.",
    "pids": "Install aws-neuronx-tools, and check that `neuron-ls` works.",
    "memory": "Upgrade the driver, and in a container keep /sys mounted.",
}


def check_devices(driver: Driver, allowed: int) -> Iterator[Check]:
    yield check_links(driver.inventory)
    yield _permissions(driver.inventory)
    yield from _devices(driver, allowed)


def check_evidence(driver: Driver, allowed: int) -> Iterator[Check]:
    readings = {
        "marks": driver.marks(allowed),
        "pids": driver.processes(),
        "memory": driver.memory(allowed),
    }
    silent = {source: driver.silent[source] for source in readings if readings[source] is None}
    return check_sources(_EVIDENCE_FIXES, silent)


def _permissions(inventory: Inventory) -> Check:
    fix = "Restore the driver's udev rule, or `sudo chmod 666 /dev/neuron*`."
    closed = []
    for device in inventory.devices:
        if not os.access(device.node, os.R_OK | os.W_OK):
            closed.append(device.index)
    if closed:
        return Check("permissions", FAIL, f"this user can't open {name_ids('device', closed)}", fix)
    denied = denied_devices(inventory.root)
    if denied:
        detail = f"this job's cgroup denies it {name_ids('device', denied)}, so the rest are used"
        return Check("permissions", OK, detail)
    return Check("permissions", OK, "this user can open every device", fix)


def _devices(driver: Driver, allowed: int) -> Iterator[Check]:
    """Open each device as a runtime would."""
    troubles = []
    for device in driver.inventory.devices_of(allowed):
        name = f"device {device.index}"
        code = errno.EINVAL if driver.reset_failed(device) else driver.try_open(device)
        if code == errno.EINVAL:
            fix = f"`echo 1 | sudo tee {device.sysfs / 'reset'}`, or reload the driver, or reboot."
            troubles.append(Check(name, FAIL, "its reset failed, so no server can start", fix))
        elif code == errno.EBUSY:
            fix = "End some of the processes that have it open."
            troubles.append(Check(name, FAIL, "all its process slots are taken", fix))
        elif code is None:
            fix = "It may be in a reset, which can take minutes. Try again."
            troubles.append(Check(name, WARN, "opening it gave no answer", fix))
        elif code:
            fix = "Check the node's mode, and in a container pass it with --device."
            troubles.append(Check(name, FAIL, f"can't be opened: {os.strerror(code)}", fix))
    yield from troubles or [Check("devices", OK, "each one opens")]
