"""`topk` on the CPU."""
