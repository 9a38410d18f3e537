"""The GPUs that the stand-in device plugin gives out.

A pod gets its GPUs' nodes under their own names, with no driver behind them. It also gets the
simulator's files for the same GPUs, and an `nvidia-smi` that reads those.
"""

import os
import shutil
import stat
from pathlib import Path

from devices import MAJOR, SIM_ROOT, STATE

COUNT = 3
_FOLDER = STATE / "gpus"


def make():
    _FOLDER.mkdir()
    shutil.copy(Path(__file__).with_name("nvidia_smi.py"), _FOLDER / "nvidia-smi")
    (_FOLDER / "nvidia-smi").chmod(0o755)
    for minor in range(COUNT):
        number = os.makedev(MAJOR, 128 + minor)
        os.mknod(STATE / f"nodes/nvidia{minor}", stat.S_IFCHR | 0o666, number)
        (_FOLDER / f"nvidia{minor}").write_text(f"GPU-{minor} 0000:0{minor}:00.0\n")
        (_FOLDER / f"nvidia{minor}").chmod(0o666)


def mounts(minors):
    """Each is a path in the pod, the path on the node, and whether it is read-only."""
    if minors:
        yield "/usr/bin/nvidia-smi", f"{_FOLDER}/nvidia-smi", True
    yield f"{SIM_ROOT}/opt", f"{STATE}/opt", True
    for minor in minors:
        yield f"{SIM_ROOT}/dev/nvidia{minor}", f"{_FOLDER}/nvidia{minor}", False


def nodes(minors):
    """Each is a path in the pod, and the path on the node."""
    for minor in minors:
        yield f"/dev/nvidia{minor}", f"{STATE}/nodes/nvidia{minor}"
