"""Assembles a server process from its settings."""
