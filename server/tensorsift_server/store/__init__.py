"""Stored tensors: their catalogue, locks, commits and derived structures."""
