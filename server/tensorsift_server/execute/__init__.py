"""Runs a decoded call: snapshot, plan, placement, kernels and commit."""
