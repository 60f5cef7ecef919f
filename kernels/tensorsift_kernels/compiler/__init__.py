"""Turns Numba kernels into cached machine code, in child processes."""
