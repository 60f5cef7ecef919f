"""Traversal and copying of strided memory, for CPU kernels."""
