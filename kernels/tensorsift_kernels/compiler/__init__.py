"""Compiles Numba kernels to cached machine code, in worker processes."""
