"""CUDA and NVIDIA's driver, in their own words and in PyTorch's."""

from pytest_neuron.diagnosis.causes import CONFIGURATION
from pytest_neuron.diagnosis.signatures.rows import LIKELY, SURE, Program, row

_WANTS_A_GPU = (
    "The server looked for a GPU. On Neuron, use a Neuron build of it, and load weights with "
    "map_location='cpu'. On GPUs, use a CUDA build, and lease it at least one."
)
_OTHER_DRIVER = (
    "The server's CUDA doesn't suit this host's NVIDIA driver. Change the image, or the driver."
)
_OTHER_GPU = "The server has no kernels for this model of GPU. Use a build that has."
_BUSY = (
    "The GPU would not admit the server. `nvidia-smi` shows who has it, and whether its compute "
    "mode is exclusive."
)

# fmt: off
_ROWS = (
    row("no-neuron-device", LIKELY, """
        found no nvidia driver
        no cuda gpus are available
        torch not compiled with cuda enabled
        attempting to deserialize object on a cuda device
    """, category=CONFIGURATION, remedy=_WANTS_A_GPU),
    row("driver-runtime-mismatch", LIKELY, """
        nvidia driver on your system is too old
        unsupported display driver / cuda driver combination
        ptx was compiled with an unsupported toolchain
    """, remedy=_OTHER_DRIVER),
    row("driver-runtime-mismatch", LIKELY, "no kernel image is available for execution",
        remedy=_OTHER_GPU),
    row("cores-unavailable", LIKELY, "cuda-capable device*are busy or unavailable", remedy=_BUSY),
    row("device-out-of-memory", SURE, """
        cuda out of memory
        cuda error: out of memory
    """),
)

PROGRAM = Program(_ROWS)
# fmt: on
