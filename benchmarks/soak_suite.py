"""The tests that the soak runs. Each takes its leased cores from the simulated driver."""

import dataclasses
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pytest_neuron import TGI, VLLM, Group, LoadError
from pytest_neuron.simulator import chip

chance = random.Random(os.environ["SOAK_SEED"])
ON_GPUS = os.environ["SOAK_FAMILY"] == "nvidia"
KIND = VLLM if ON_GPUS else TGI
WIDE = [4, 4, 8] if ON_GPUS else [8, 8, 16]
WIDTHS = [chance.choice([1, 1, 1, 2, 2, 2, *WIDE]) for _ in range(30)]
pytestmark = pytest.mark.neuron(family=os.environ["SOAK_FAMILY"])


def note(word):
    with Path(os.environ["SOAK_NOTES"]).open("a") as notes:
        notes.write(f"{word}\n")


def note_other_users(gpus, ours):
    """Unlike a core, a GPU admits a second user, so the kernel is asked how many there are."""
    if ON_GPUS and any(len(chip.gpu_users(chip.gpu_nodes()[gpu])) > ours for gpu in gpus):
        note("overlap")


@pytest.mark.skipif("PYTEST_NEURON_KEEP" not in os.environ, reason="only one run keeps servers")
@pytest.mark.neuron_server(KIND("kept", cores=2))
def test_leaves_a_server_running(neuron_server):
    note("kept")
    neuron_server.assert_cores_in_use()


@pytest.mark.parametrize(
    "width", [pytest.param(w, marks=pytest.mark.neuron(cores=w)) for w in WIDTHS]
)
def test_takes_its_cores(width, neuron_launch, neuron_lease):
    note("lease-docker" if os.environ.get("SOAK_IMAGE") else "lease")
    note_other_users(neuron_lease.cores, ours=0)
    # The driver refuses a core that anyone still holds, whatever the ledger says.
    if chance.random() < 0.3:
        done = subprocess.run(
            [sys.executable, "-IS", chip.__file__, "hold"], input=b"", capture_output=True
        )
        if b"not available" in done.stdout:
            note("overlap")
        return
    fault = "ignore-sigterm" if chance.random() < 0.05 else ""
    spec = KIND(
        "m", cores=width, image=os.environ.get("SOAK_IMAGE"), env={"NEURON_SIM_FAULT": fault}
    )
    if width == 2 and chance.random() < 0.5:
        member = dataclasses.replace(spec, cores=1)
        spec = Group({"a": member}, {"b": member})
        note("group")
    try:
        server = neuron_launch(spec)
    except LoadError as error:
        note(
            "overlap" if "not available" in error.server.logs else f"failed {error.diagnosis.cause}"
        )
        raise
    time.sleep(chance.uniform(0, 0.1))
    note_other_users(neuron_lease.cores, ours=1)
    server.stop(timeout=0.5)
