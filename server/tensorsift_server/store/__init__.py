"""Stored tensors: names, locks and commits."""
