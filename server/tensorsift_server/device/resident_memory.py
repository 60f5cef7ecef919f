"""Watches the process's resident memory, and returns freed heap memory to the system."""

import asyncio
import contextlib
import ctypes
import threading
import time
from collections.abc import Callable

import psutil

#: How far resident memory may exceed the idle size plus the budget. The rest of the documented overhead of
#: 512 MiB covers that idle size, and the bytes that arrive before anything can be refused.
SLACK_BYTES = 128 << 20
POLL_SECONDS = 0.005  # Resident memory can grow by 2 GB a second.
WATCH_SECONDS = 1.0  # Longer than a turn of an overloaded event loop, which renews the watch.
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
        #: Guards the two flags, so that senders are never left throttled without a watcher.
        self._lock = threading.Lock()
        self._is_watching = self._is_throttled = False
        self._watch_until = self._next_poll = 0.0
        self._malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)

    def watch(self) -> None:
        """Keep `is_over_ceiling` current for a while. A thread does it, since the event loop may be busy.

        A busy loop can also keep the GIL from that thread for 200 ms, so it makes any poll that is overdue.
        """
        with self._lock:
            self._watch_until = time.monotonic() + WATCH_SECONDS
            if not self._is_watching:
                self._is_watching = True
                asyncio.get_running_loop().run_in_executor(None, self._watch)
        if time.monotonic() > self._next_poll:
            self._poll()

    def stop_watching(self) -> None:
        """Let the thread end now, since the process's exit waits for it."""
        self._watch_until = 0.0

    def is_past_slack(self) -> bool:
        return self._excess() > self._lasting + SLACK_BYTES

    async def trim(self) -> None:
        """Return freed memory, but only above the budget, since its pages must be faulted in again."""
        if self._excess():
            await asyncio.to_thread(self._malloc_trim, 0)
        self._lasting = min(self._lasting, self._excess())

    def _poll(self) -> None:
        """Begin to throttle, if memory is past the slack."""
        with self._lock, contextlib.suppress(OSError):  # Such as a lack of descriptors, which passes.
            if self._is_watching and not self._is_throttled and self.is_past_slack():
                self._is_throttled = True
                self._throttle(True)
            self._next_poll = time.monotonic() + POLL_SECONDS

    def _watch(self) -> None:
        while True:
            self._poll()
            if self._is_throttled:
                with contextlib.suppress(OSError):
                    self._shrink()
            time.sleep(POLL_SECONDS)
            with self._lock:
                if not self._is_throttled and time.monotonic() > self._watch_until:
                    self._is_watching = False
                    return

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
            with self._lock:
                self._throttle(False)
                self._is_throttled = False

    def _excess(self) -> int:
        return max(0, self._own_bytes() - self._ceiling)

    def _own_bytes(self) -> int:
        """Resident memory, apart from mapped files and the pages that callers have lent."""
        memory = self._process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)
