"""Counts how often each optimisation is used in this process.

An optimisation never changes a result, so only its counter can show a test that it ran.
"""

import collections

#: Uses by name, such as "cpu.topk.small_k". The server exports them as metrics.
OPTIMISATIONS: dict[str, int] = collections.defaultdict(int)


def count(optimisation: str, uses: int = 1) -> None:
    """Record a use. Any thread may call this. The name is a constant, never a caller's text."""
    OPTIMISATIONS[optimisation] += uses
