"""The instance types that have Neuron devices, and what their names tell."""

from __future__ import annotations

from collections.abc import Iterable

INSTANCE_TYPE = "node.kubernetes.io/instance-type"
UNKNOWN = "unknown"

# An autoscaler may start any of these, so they count although no node is of the type now.
_SIZES = {
    "inf1": ("xlarge", "2xlarge", "6xlarge", "24xlarge"),
    "inf2": ("xlarge", "8xlarge", "24xlarge", "48xlarge"),
    "trn1": ("2xlarge", "32xlarge"),
    "trn1n": ("32xlarge",),
    "trn2": ("3xlarge", "48xlarge"),
    "trn2n": ("48xlarge",),
    "trn2u": ("48xlarge",),
    "trn3": ("3xlarge", "48xlarge"),
}
INSTANCE_TYPES = [f"{name}.{size}" for name, sizes in _SIZES.items() for size in sizes]
CORES_PER_DEVICE = {"inf1": 4, "inf2": 2, "trn1": 2, "trn2": 4, "trn3": 4, UNKNOWN: 2}
FIXED_CORE_SIZE = ("inf1", "inf2", "trn1")
# A device of the other families has so many physical cores, which are paired by default.
PHYSICAL_CORES = 8
USUAL_CORE_SIZE = 2
# SageMaker HyperPod puts this before each instance type.
HYPERPOD = "ml."


def family_of(name: str) -> str:
    """The family of an instance type, or of a name such as `trn1n`."""
    return name[:4] if name[:4] in CORES_PER_DEVICE else UNKNOWN


def labels_of(instance_types: Iterable[str]) -> list[str]:
    """Every way in which a node's label may spell these types."""
    return [prefix + name for name in instance_types for prefix in ("", HYPERPOD)]
