"""Compiles, loads and launches CUDA kernels through the driver API."""
