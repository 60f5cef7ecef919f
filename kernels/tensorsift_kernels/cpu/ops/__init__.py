"""The CPU kernels, one module or package for each op."""
