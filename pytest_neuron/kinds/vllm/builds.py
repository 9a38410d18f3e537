"""vLLM's builds: how to tell them apart, their images, and the chips that they run on."""

from __future__ import annotations

import re
from collections.abc import Mapping

from pytest_neuron.core.accelerators import NVIDIA
from pytest_neuron.diagnosis.versions import sdk_release, version_tuple
from pytest_neuron.errors import InputError

SAY_WHICH = "say which build it is with flavor='nxdi', 'native', 'optimum' or 'upstream'"
_AWS = "public.ecr.aws/neuron/pytorch-inference-vllm-neuronx"
_NXDI = f"{_AWS}:0.16.0-neuronx-py312-sdk2.31.1-ubuntu24.04"
# NxD Inference dropped these chips after this image's release.
_NXDI_FOR_OLDER_CHIPS = f"{_AWS}:0.13.0-neuronx-py312-sdk2.28.0-ubuntu24.04"
_OLDER_CHIPS = ("inf2", "trn1")
_LAST_SDK_FOR_OLDER_CHIPS = (2, 28)
_NATIVE = f"{_AWS}:0.29.0.1.2.0-neuronx-py314-sdk2.33.0-ubuntu26.04"
# SDK 2.34 ended NxD Inference on these chips.
_NEWER_CHIPS = ("trn2", "trn3")
_OPTIMUM = "ghcr.io/huggingface/optimum-neuron-vllm:latest"
_CUDA = "vllm/vllm-openai:v0.32.0"
# The native plugin took vLLM's own version numbers; the NxDI one ended at 0.5.
_FIRST_NATIVE_VERSION = (0, 20)
_FIRST_VERSION_AFTER_THE_FORK = (0, 10)


def default_image(flavor: str | None, family: str | None) -> str | None:
    if family == NVIDIA.name and flavor in (None, "upstream"):
        return _CUDA
    if flavor is None and family in _NEWER_CHIPS:
        return _NATIVE
    if flavor in (None, "nxdi"):
        return _NXDI_FOR_OLDER_CHIPS if family in _OLDER_CHIPS else _NXDI
    return {"native": _NATIVE, "optimum": _OPTIMUM}.get(str(flavor))


def flavor_of(packages: Mapping[str, str], where: str) -> str:
    """The build among the packages of an image or a host."""
    if "vllm" not in packages and "vllm-neuron" not in packages:
        raise InputError(f"{where} holds no vLLM that Python can find; {SAY_WHICH}")
    if "vllm-neuron" in packages:
        is_native = version_tuple(packages["vllm-neuron"]) >= _FIRST_NATIVE_VERSION
        return "native" if is_native else "nxdi"
    if "optimum-neuron" in packages:
        return "optimum"
    version = packages["vllm"]
    is_old = version_tuple(version) < _FIRST_VERSION_AFTER_THE_FORK or "neuron" in version
    if is_old and packages.keys() & {"neuronx-distributed-inference", "transformers-neuronx"}:
        raise _retired_fork(where, version)
    frameworks = [name for name in packages if "neuronx" in name and not name.startswith("aws-")]
    if frameworks:
        # It may compile a shape, and then what `upstream` reports would be only an echo.
        raise InputError(
            f"{where} holds vLLM and {frameworks[0]}, but no plugin that is known; {SAY_WHICH}"
        )
    return "upstream"


def _retired_fork(where: str, version: str) -> InputError:
    return InputError(
        f"{where} holds AWS's retired fork of vLLM ({version}), which VLLM doesn't launch. "
        "Use a newer image, or give its command line to HTTPServer, with api='openai'."
    )


def flavor_by_name(image: str) -> str | None:
    """The build that a vendor's image is known to hold. For the simulator, which pulls none."""
    if "optimum" in image:
        return "optimum"
    if "vllm/vllm-openai" in image:
        return "upstream"
    tagged = re.search(r"pytorch-inference-vllm-neuronx:([0-9]+\.[0-9.]+)", image)
    if tagged and version_tuple(tagged[1]) < _FIRST_VERSION_AFTER_THE_FORK:
        raise _retired_fork(image, tagged[1])
    if tagged and version_tuple(tagged[1]) >= _FIRST_NATIVE_VERSION:
        return "native"
    return None


def why_not_on_chip(
    flavor: str | None, image: str | None, packages: Mapping[str, str], family: str
) -> str | None:
    """What is known against this build on this chip, with a pairing that works."""
    sdk = sdk_release(image, packages)
    is_too_new = version_tuple(sdk)[:2] > _LAST_SDK_FOR_OLDER_CHIPS
    if flavor == "nxdi" and family in _OLDER_CHIPS and is_too_new:
        return (
            f"it has SDK {sdk}, and NxD Inference dropped {family} in SDK 2.29. "
            f"Use {_NXDI_FOR_OLDER_CHIPS}, with a driver up to 2.28"
        )
    if flavor == "optimum" and family == "trn3":
        return f"optimum-neuron 0.4.5 runs only on inf2, trn1 and trn2. Use {_NATIVE}"
    return None
