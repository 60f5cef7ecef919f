"""The CPU backend: vectorised kernels on a thread pool."""
