"""Fork safety: a forked child can use gRPC where that is possible, and otherwise gets a clear error.

gRPC survives a fork only while no thread is inside it. So a fork waits briefly for calls to end, and blocks
new ones meanwhile. It then ends the idle pipelines, which reopen by themselves. Waiting cannot help while an
asyncio client is in use, since the polling thread of grpc.aio never leaves gRPC.
"""

import atexit
import os
import threading
import time
import warnings
import weakref
from typing import Protocol

from tensorsift._errors import FailedPrecondition

DRAIN_SECONDS = 1.0  # The longest that a fork waits for calls to end.
SETTLE_SECONDS = 0.02  # gRPC's own threads finish with a call just after it has ended.
_POLLER_THREAD_NAME = "_poll_wrapper"  # In the name of grpc.aio's thread.
_ADVICE = (
    'start workers with spawn, as in multiprocessing.get_context("spawn") or '
    'DataLoader(multiprocessing_context="spawn")'
)


class _Stream(Protocol):
    """A pipeline over gRPC, whose calls need not enter the guard."""

    is_open: bool

    @property
    def is_awaited(self) -> bool: ...

    def stop(self) -> None:
        """End the stream and fail its calls, so that nothing of it is left in gRPC."""


class _ForkGuard:
    """Tracks the RPCs in flight, for the hooks that run before and after a fork."""

    def __init__(self) -> None:
        #: While this is set, no stream may be opened.
        self.is_forking = False
        self._lock = threading.Lock()
        self._in_flight: set[object] = set()
        self._streams: weakref.WeakSet[_Stream] = weakref.WeakSet()
        self._streams_lock = threading.RLock()
        self._last_end = 0.0
        #: Why this process cannot use gRPC, and why the child that is being forked will not.
        self._unusable_reason = self._child_unusable_reason = ""

    def enter(self, rpc: object) -> None:
        if self._unusable_reason:
            raise FailedPrecondition(
                "FORKED",
                f"this process was forked {self._unusable_reason}, which gRPC does not survive; {_ADVICE}",
            )
        with self._lock:
            self._in_flight.add(rpc)

    def leave(self, rpc: object) -> None:
        self._last_end = time.monotonic()
        self._in_flight.discard(rpc)

    def open_stream(self, stream: _Stream) -> None:
        """Record a stream, which stays inside gRPC between calls."""
        with self._streams_lock:
            self._streams.add(stream)

    def close_stream(self, stream: _Stream) -> None:
        self._last_end = time.monotonic()
        with self._streams_lock:
            self._streams.discard(stream)

    def stop_streams(self) -> None:
        for stream in self._open_streams():
            stream.stop()

    def before_fork(self) -> None:
        pollers = [thread for thread in threading.enumerate() if _POLLER_THREAD_NAME in thread.name]
        if pollers and time.monotonic() < self._last_end + SETTLE_SECONDS:
            pollers[-1].join(SETTLE_SECONDS)  # It ends just after the last asyncio client has closed.
        if any(thread.is_alive() for thread in pollers):
            return self._before_fork_with_asyncio()
        self._lock.acquire()
        deadline = time.monotonic() + DRAIN_SECONDS
        while (now := time.monotonic()) < deadline and (
            self._in_flight or self._streams or now < self._last_end + SETTLE_SECONDS
        ):
            for stream in self._open_streams():
                stream.is_open = False  # The next call then enters the guard.
                if not stream.is_awaited:
                    stream.stop()
            time.sleep(0.002)
        is_busy = self._in_flight or any(stream.is_awaited for stream in self._open_streams())
        self._child_unusable_reason = "while another thread was in a long call" if is_busy else ""

    def _before_fork_with_asyncio(self) -> None:
        """The child cannot use gRPC, but must not crash, as it would with any stream open."""
        self.is_forking, had_streams = True, bool(self._streams)
        try:
            self.stop_streams()  # Before the lock is taken, since that may block their event loops.
        finally:
            self._lock.acquire()
        self._child_unusable_reason = "while an asyncio client was in use"
        if had_streams or self._in_flight:
            time.sleep(SETTLE_SECONDS)  # gRPC can finish short calls without the event loop.
        if self._in_flight:
            message = f"gRPC may crash a child that is forked during an asyncio call; {_ADVICE}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _open_streams(self) -> list[_Stream]:
        with self._streams_lock:
            return list(self._streams)

    def in_parent(self) -> None:
        self.is_forking = False
        self._lock.release()

    def in_child(self) -> None:
        self._unusable_reason = self._unusable_reason or self._child_unusable_reason
        self.is_forking = False
        self._in_flight.clear()
        self._streams_lock = threading.RLock()
        while self._streams:
            self._streams.pop().is_open = False
        self._lock.release()


FORK_GUARD = _ForkGuard()
atexit.register(FORK_GUARD.stop_streams)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=FORK_GUARD.before_fork,
        after_in_parent=FORK_GUARD.in_parent,
        after_in_child=FORK_GUARD.in_child,
    )
