"""`score` on the GPU."""
