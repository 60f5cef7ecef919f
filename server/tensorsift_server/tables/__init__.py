"""Keyed tables: stored tensors under one prefix, and the programs that each request compiles to."""
