"""The ways in which a cluster hands devices to pods. Nothing outside asks which one it has."""

from pytest_neuron.runtimes.kubernetes.mechanisms.base import Mechanism, Offer, Request
from pytest_neuron.runtimes.kubernetes.mechanisms.device_plugin import DevicePlugin
from pytest_neuron.runtimes.kubernetes.mechanisms.dra import Dra

__all__ = ["DEVICE_PLUGIN", "DRA", "MECHANISMS", "Mechanism", "Offer", "Request", "lacks_room"]

DEVICE_PLUGIN: Mechanism = DevicePlugin()
DRA: Mechanism = Dra()
MECHANISMS = (DEVICE_PLUGIN, DRA)


def lacks_room(words: str) -> bool:
    """Whether the scheduler says that other pods have what a pod asks for."""
    return any(phrase in words for mechanism in MECHANISMS for phrase in mechanism.no_room)
