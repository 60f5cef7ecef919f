"""Searches by a table's shadow, which `tensorsift_kernels.shadow` describes."""
