"""Gives freed heap memory back to the system."""

import asyncio
import ctypes

import psutil


class Heap:
    """glibc keeps what small tensors and messages have freed, while the budget spends it again."""

    def __init__(self, budget: int) -> None:
        self._process = psutil.Process()
        self._ceiling = self._process.memory_info().rss + budget
        self._malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)

    async def trim(self) -> None:
        """Only when the process has outgrown its budget, since the pages must be faulted in again."""
        if self._malloc_trim and self._process.memory_info().rss > self._ceiling:
            await asyncio.to_thread(self._malloc_trim, 0)
