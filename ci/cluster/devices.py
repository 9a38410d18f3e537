"""The devices that the stand-in device plugin and the stand-in DRA driver give out.

A pod gets its devices' nodes, renamed from /dev/neuron0, and no driver is behind them. It also gets
the simulator's files for the same devices, under NEURON_SIM_ROOT.
"""

import os
import shutil
import stat
import sys
from pathlib import Path

import chip

# The same path on the node and in the stand-ins' pods.
STATE = Path("/var/lib/neuron-sim")
FAULTS = STATE / "faults"
# While this file names an instance type, the DRA driver has the node, and not the device plugin.
UNDER_DRA = STATE / "dra/instance-type"
DRIVER_VERSION = "2.28.0.0"
SIM_ROOT = "/run/neuron-sim"
# Of the range that Linux keeps for experiments.
MAJOR = 240


def type_under_dra():
    """Empty while the device plugin has the node."""
    return UNDER_DRA.read_text()


def has_fault(name):
    return (FAULTS / name).exists()


def make_devices(root, devices, physical_cores):
    if str(MAJOR) in Path("/proc/devices").read_text().split():
        sys.exit(f"Major {MAJOR} has a real driver on this machine.")
    for folder in ("dev", "nodes", "opt/aws/neuron/lib", "sys/module/neuron"):
        (root / folder).mkdir(parents=True)
    shutil.copy(chip.__file__, root / "opt/aws/neuron/lib")
    (root / "sys/module/neuron/version").write_text(f"{DRIVER_VERSION}\n")
    for number in range(devices):
        name = f"neuron{number}"
        os.mknod(root / "nodes" / name, stat.S_IFCHR | 0o666, os.makedev(MAJOR, number))
        (root / "dev" / name).write_bytes(bytes(chip.SLOT.size * physical_cores))
        (root / "dev" / name).chmod(0o666)
        sysfs = root / "sys/devices/virtual/neuron_device" / name
        for core in range(physical_cores):
            (sysfs / f"neuron_core{core}").mkdir(parents=True)


def variables():
    env = {"NEURON_SIM_ROOT": SIM_ROOT}
    if has_fault("leak"):
        env["NEURON_SIM_FAULT"] = "stuck-core"
    return env


def mounts(root, devices):
    """Each is a path in the pod, the path on the node, and whether it is read-only."""
    for folder in ("opt", "sys"):
        yield f"{SIM_ROOT}/{folder}", f"{root}/{folder}", True
    for inside, outside in enumerate(devices):
        yield f"{SIM_ROOT}/dev/neuron{inside}", f"{root}/dev/neuron{outside}", False


def nodes(root, devices):
    """Each is a path in the pod, and the path on the node."""
    for inside, outside in enumerate(devices):
        yield f"/dev/neuron{inside}", f"{root}/nodes/neuron{outside}"
