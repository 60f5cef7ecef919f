"""How kernel threads share the machine's cores."""

import os
import sys


def usable_cores() -> int:
    """The cores that this process may be scheduled on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def yield_to_calls() -> None:
    """Lower this thread's priority, so that the thread which answers small calls can preempt it."""
    if sys.platform == "linux":  # Elsewhere, niceness belongs to the whole process.
        os.nice(10)
