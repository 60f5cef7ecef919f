"""Per-call traces."""
