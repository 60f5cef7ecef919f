"""Fork safety: a forked child can use gRPC where that is possible, and otherwise gets a clear error.

gRPC survives a fork only while no thread is inside it. So a fork waits briefly for calls to end, and blocks
new ones meanwhile. Waiting cannot help while an asyncio client is in use, since the polling thread of
grpc.aio never leaves gRPC.
"""

import os
import threading
import time
import warnings

from tensorsift._errors import FailedPrecondition

DRAIN_SECONDS = 1.0  # The longest that a fork waits for calls to end.
SETTLE_SECONDS = 0.02  # The threads that gRPC starts for a stream end just after it.
_POLLER_THREAD_NAME = "_poll_wrapper"  # In the name of grpc.aio's thread.
_ADVICE = (
    'start workers with spawn, as in multiprocessing.get_context("spawn") or '
    'DataLoader(multiprocessing_context="spawn")'
)


class _ForkGuard:
    """Tracks the RPCs in flight, for the hooks that run before and after a fork."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_flight: set[object] = set()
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

    def before_fork(self) -> None:
        self._lock.acquire()
        if any(_POLLER_THREAD_NAME in thread.name for thread in threading.enumerate()):
            self._child_unusable_reason = "while an asyncio client was in use"
            if self._in_flight:
                time.sleep(SETTLE_SECONDS)  # gRPC can finish short calls without the event loop.
                message = f"gRPC may crash a child that is forked during an asyncio call; {_ADVICE}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            return
        deadline = time.monotonic() + DRAIN_SECONDS
        while (now := time.monotonic()) < deadline and (
            self._in_flight or now < self._last_end + SETTLE_SECONDS
        ):
            time.sleep(0.002)
        self._child_unusable_reason = "while another thread was in a long call" if self._in_flight else ""

    def in_parent(self) -> None:
        self._lock.release()

    def in_child(self) -> None:
        self._unusable_reason = self._unusable_reason or self._child_unusable_reason
        self._in_flight.clear()
        self._lock.release()


FORK_GUARD = _ForkGuard()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=FORK_GUARD.before_fork,
        after_in_parent=FORK_GUARD.in_parent,
        after_in_child=FORK_GUARD.in_child,
    )
