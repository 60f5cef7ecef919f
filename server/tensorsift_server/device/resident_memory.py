"""Watches the process's resident memory, and returns freed heap memory to the system."""

import asyncio
import ctypes
import time
from collections.abc import Callable

import psutil

#: How far resident memory may exceed the idle size plus the budget. The rest of the documented overhead of
#: 512 MiB covers that idle size, and the bytes that arrive before anything can be refused.
SLACK_BYTES = 128 << 20
POLL_SECONDS = 0.005  # Resident memory can grow by 2 GB a second.
WATCH_SECONDS = 0.25
SHRINK_SECONDS = 2.0  # An excess that lasts longer is not due to messages, and is tolerated from then on.


class ResidentMemory:
    """Keeps resident memory near the budget. glibc retains freed memory, which the budget hands out again.

    Above the ceiling, `throttle(True)` is called repeatedly, and afterwards `throttle(False)`.
    """

    def __init__(self, budget: int, throttle: Callable[[bool], None]) -> None:
        self.is_over_ceiling = False
        self._throttle = throttle
        self._process = psutil.Process()
        self._ceiling = self._own_bytes() + budget
        #: The excess that no refusal frees, such as a driver's memory.
        self._lasting = 0
        self._watcher: asyncio.Future[None] | None = None
        self._watch_until = 0.0
        self._malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)

    def watch(self) -> None:
        """Keep `is_over_ceiling` current for a while. A thread does it, since the event loop may be busy."""
        self._watch_until = time.monotonic() + WATCH_SECONDS
        if not self._watcher or self._watcher.done():
            self._watcher = asyncio.get_running_loop().run_in_executor(None, self._watch)

    def is_past_slack(self) -> bool:
        return self._excess() > self._lasting + SLACK_BYTES

    async def trim(self) -> None:
        """Return freed memory, but only above the budget, since its pages must be faulted in again."""
        if self._excess():
            await asyncio.to_thread(self._malloc_trim, 0)
        self._lasting = min(self._lasting, self._excess())

    def _watch(self) -> None:
        while time.monotonic() < self._watch_until:
            if self.is_past_slack():
                self._shrink()
            time.sleep(POLL_SECONDS)

    def _shrink(self) -> None:
        give_up = time.monotonic() + SHRINK_SECONDS
        try:
            while self.is_past_slack():
                self._throttle(True)
                self._malloc_trim(0)
                self.is_over_ceiling = self.is_past_slack()
                time.sleep(POLL_SECONDS)
                if time.monotonic() > give_up:
                    self._lasting = self._excess()
        finally:
            self.is_over_ceiling = False
            self._throttle(False)

    def _excess(self) -> int:
        return max(0, self._own_bytes() - self._ceiling)

    def _own_bytes(self) -> int:
        """Resident memory, apart from mapped files and the pages that callers have lent."""
        memory = self._process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)
