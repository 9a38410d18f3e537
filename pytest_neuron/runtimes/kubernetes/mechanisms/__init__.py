"""The ways in which a cluster hands devices to pods. Nothing outside asks which one it has."""

from pytest_neuron.runtimes.kubernetes.mechanisms.base import Mechanism, Offer, Request
from pytest_neuron.runtimes.kubernetes.mechanisms.device_plugin import DevicePlugin
from pytest_neuron.runtimes.kubernetes.mechanisms.dra import Dra
from pytest_neuron.runtimes.kubernetes.mechanisms.nvidia import NvidiaPlugin

__all__ = [
    "DEVICE_PLUGIN",
    "DRA",
    "MECHANISMS",
    "NVIDIA_PLUGIN",
    "Mechanism",
    "Offer",
    "Request",
    "lacks_room",
]

DEVICE_PLUGIN: Mechanism = DevicePlugin()
DRA: Mechanism = Dra()
# Those of Neuron.
MECHANISMS = (DEVICE_PLUGIN, DRA)
NVIDIA_PLUGIN: Mechanism = NvidiaPlugin()


def lacks_room(words: str) -> bool:
    """Whether the scheduler says that other pods have what a pod asks for."""
    mechanisms = (*MECHANISMS, NVIDIA_PLUGIN)
    return any(phrase in words for mechanism in mechanisms for phrase in mechanism.no_room)
