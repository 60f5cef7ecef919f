"""What ops are written with: types, checks, roles, virtual tensors and the running context."""
