"""Devices: their memory, their workers, and the choice between them."""
