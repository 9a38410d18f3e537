"""The one place that chooses between the sorts of hardware. A run imports only its own."""

from __future__ import annotations

from pytest_neuron.core.accelerators import NVIDIA
from pytest_neuron.hardware.paths import HostPaths
from pytest_neuron.hardware.protocol import Hardware


def hardware_at(paths: HostPaths) -> Hardware:
    if paths.accelerator == NVIDIA:
        from pytest_neuron.hardware.nvidia.hardware import NvidiaHardware

        return NvidiaHardware(paths)
    from pytest_neuron.hardware.neuron.hardware import NeuronHardware

    return NeuronHardware(paths)
