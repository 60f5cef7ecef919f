"""Per-call traces, and counters of the optimisations that calls use."""
