"""`scatter` and `scatter_elements` on the CPU."""
