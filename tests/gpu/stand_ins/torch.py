"""The few calls of PyTorch that the checks of a real GPU make, on simulated GPUs."""

import types

import chip


def ones(size, device):
    chip.claim(chip.visible_gpus()[:1])


def _properties(index):
    uuid = chip.gpu_words(chip.gpu_nodes()[chip.visible_gpus()[index]])[0]
    return types.SimpleNamespace(uuid=uuid.removeprefix("GPU-"))


cuda = types.SimpleNamespace(
    device_count=lambda: len(chip.visible_gpus()), get_device_properties=_properties
)
