"""Device functions and algorithms that several CUDA kernels share."""
