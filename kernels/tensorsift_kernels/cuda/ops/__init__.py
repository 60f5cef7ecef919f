"""The CUDA kernels, one module or package for each op."""
