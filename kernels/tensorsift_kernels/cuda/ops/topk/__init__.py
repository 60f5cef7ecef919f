"""`topk` on the GPU."""
