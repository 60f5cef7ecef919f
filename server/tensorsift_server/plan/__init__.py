"""Parses, validates and plans programs."""
