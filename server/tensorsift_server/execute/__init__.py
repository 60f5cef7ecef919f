"""Runs a decoded call: the engine computes it, inside a transaction on the store."""
