import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest
from support.gpus import P5

from pytest_neuron.core.accelerators import NVIDIA
from pytest_neuron.simulator.host import build


@pytest.fixture(scope="session")
def _fake_library(tmp_path_factory):
    if not (shutil.which("cc") and importlib.util.find_spec("pynvml")):
        pytest.skip("needs a C compiler and nvidia-ml-py")
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).with_name("stand_ins") / "nvml.c"
    flags = ["-shared", "-fPIC", "-Wall", "-o", folder / "libnvidia-ml.so.1"]
    subprocess.run(["cc", *flags, source], check=True)
    return folder


@pytest.fixture
def root(_fake_library, short_tmp, monkeypatch):
    """Eight GPUs, which the real nvidia-ml-py reads through the fake library."""
    root = short_tmp / "root"
    build(P5, root)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(_fake_library))
    monkeypatch.setenv("NEURON_SIM_ROOT", str(root))
    return root


@pytest.fixture
def open_run(root, harness_for):
    """Makes a leasing process on those GPUs."""

    def open_run(**settings):
        defaults = {"accelerator": NVIDIA, "root": root, "runtime": "process"}
        return harness_for(**defaults | settings)

    return open_run


@pytest.fixture
def gpu_runs(runs):
    runs.sim = P5
    return runs
