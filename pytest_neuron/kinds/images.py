"""Which image a spec runs in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from pytest_neuron.core.accelerators import NVIDIA
from pytest_neuron.kinds.spec import Spec


@dataclass(frozen=True)
class ImageChoice:
    """An image's name, and the name in --neuron-image that led to it, if one did."""

    name: str | None
    swap: str | None = None


def choose_image(spec: Spec, family: str | None, swaps: Mapping[str, str]) -> ImageChoice:
    """The spec's image, or its kind's for this chip, after any swap that the run asks for."""
    own = spec.image or spec._kind_class.default_image(spec, family)
    names = [own]
    if not spec.image:
        names = [spec.kind, own]
        if family != NVIDIA.name:
            # A swap that names the usual default holds on Neuron chips that have another.
            names.append(spec._kind_class.default_image(spec, None))
    for name in names:
        if name and name in swaps:
            return ImageChoice(swaps[name], name)
    return ImageChoice(own)
