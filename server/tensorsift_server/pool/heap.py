"""Watches the process's resident memory, and gives freed heap memory back to the system."""

import asyncio
import ctypes

import psutil

#: How far the process may outgrow its idle size and its budget. The rest of the stated overhead of 512 MiB is
#: for that idle size, and for what arrives before anything can be refused.
SLACK_BYTES = 128 << 20


class Heap:
    """glibc keeps what small tensors and messages have freed, while the budget spends it again."""

    def __init__(self, budget: int) -> None:
        self._process = psutil.Process()
        self._ceiling = self._process.memory_info().rss + budget
        self._malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)

    def is_overgrown(self) -> bool:
        return self._process.memory_info().rss > self._ceiling + SLACK_BYTES

    async def trim(self) -> None:
        """Only when the process has outgrown its budget, since the pages must be faulted in again."""
        if self._malloc_trim and self._process.memory_info().rss > self._ceiling:
            await asyncio.to_thread(self._malloc_trim, 0)
