"""The sorts of accelerator, as far as their names go. A run uses one."""

from __future__ import annotations

from dataclasses import dataclass

# Well above the few MiB of an idle GPU, and well below the hundreds of one CUDA context.
IDLE_GPU_BYTES = 32 << 20


@dataclass(frozen=True)
class Accelerator:
    """What one sort of accelerator, and its parts, are called."""

    # In --neuron-accelerator.
    name: str
    title: str
    # The nouns in messages. Each GPU is one core and one device.
    core: str
    device: str
    # What software for it is said to be a build for.
    build: str


NEURON = Accelerator("neuron", "Neuron", core="core", device="device", build="Neuron")
NVIDIA = Accelerator("nvidia", "NVIDIA", core="GPU", device="GPU", build="GPU")
ACCELERATORS = {accelerator.name: accelerator for accelerator in (NEURON, NVIDIA)}


def accelerator_of(family: str) -> Accelerator:
    """All NVIDIA GPUs are one family, which has the accelerator's name."""
    return ACCELERATORS.get(family, NEURON)
