"""The CUDA backend: Numba kernels compiled to PTX, and launched through the driver API."""
