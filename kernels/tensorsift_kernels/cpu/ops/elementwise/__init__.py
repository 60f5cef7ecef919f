"""Elementwise expressions on the CPU: an interpreter, and the kernels that it calls for each tile."""
