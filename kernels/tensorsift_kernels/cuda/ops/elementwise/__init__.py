"""Elementwise expressions on the GPU: an interpreter, and its instructions."""
