"""Selection kernels for the CPU and CUDA, behind the protocol in `backend`."""
