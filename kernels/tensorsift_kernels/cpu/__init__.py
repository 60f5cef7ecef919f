"""The CPU backend: vectorised kernels on a team of threads."""
