"""NVIDIA GPUs, through NVML. Each is leased whole, as one device with one core."""
