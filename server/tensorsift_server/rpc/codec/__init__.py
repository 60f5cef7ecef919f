"""Decodes requests into calls, and encodes results into replies."""
