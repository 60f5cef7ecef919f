"""Compiles, loads and runs CPU kernels on a thread pool."""
