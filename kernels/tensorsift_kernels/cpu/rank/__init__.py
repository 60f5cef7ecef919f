"""Kernels that rank: `topk`, and the scores that `search` ranks."""
