"""The runtimes' variables that the plugin sets."""

LNC_VARIABLE = "NEURON_LOGICAL_NC_CONFIG"


CORES_VARIABLE = "NEURON_RT_VISIBLE_CORES"


# Despite its name, this lists cores. The native vLLM plugin reads it and refuses the other.
NATIVE_CORES_VARIABLE = "NEURON_VISIBLE_DEVICES"
CORE_COUNT_VARIABLE = "NEURON_RT_NUM_CORES"
# The engine's Neuron hook gives a container the devices that this lists.
HOOK_DEVICES = "AWS_NEURON_VISIBLE_DEVICES"
PINNING_VARIABLES = (CORES_VARIABLE, NATIVE_CORES_VARIABLE)

GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"
GPU_ORDER_VARIABLE = "CUDA_DEVICE_ORDER"
# NVIDIA's hook gives a container the GPUs that this lists.
HOOK_GPUS = "NVIDIA_VISIBLE_DEVICES"
