"""`score` on the CPU."""
