"""Vector types and intrinsics for CPU kernels."""
