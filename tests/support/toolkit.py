"""Has the simulator's GPUs reach a container as real ones do, through the engine."""

import json
import os
from pathlib import Path

import pytest

from pytest_neuron.runtimes.docker import gpus
from support.waiting import eventually

# Where the engines of ci/engines.sh look for CDI files.
CDI_FOLDER = os.environ.get("NEURON_CI_CDI")


def install(root, engine, monkeypatch):
    """Returns the variables that a container needs for that."""
    monkeypatch.setattr(gpus, "are_real", lambda leased: bool(leased.nodes))
    if CDI_FOLDER:
        _describe_for_cdi(root, engine)
        return {}
    runtime = engine.client.info()["Runtimes"].get("nvidia", {})
    if not runtime.get("path", "").endswith("ci/engine/nvidia-container-runtime"):
        pytest.skip("needs the engine of ci/engine.sh")
    return {"NVIDIA_STAND_IN_DEV": str(root / "dev")}


def _describe_for_cdi(root, engine):
    devices = []
    for node in root.glob("dev/nvidia[0-9]*"):
        mount = {"hostPath": str(node), "containerPath": f"/dev/{node.name}", "options": ["bind"]}
        uuid = node.read_text().split()[0]
        devices.append({"name": uuid, "containerEdits": {"mounts": [mount]}})
    # The engine reads the file in its own time. This name shows that it has.
    latest = os.urandom(4).hex()
    devices.append(devices[0] | {"name": latest})
    spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}
    draft = Path(CDI_FOLDER, "draft")
    draft.write_text(json.dumps(spec))
    draft.rename(draft.with_name("nvidia.json"))
    if not engine.is_podman:
        eventually(lambda: latest in str(engine.client.info()))
