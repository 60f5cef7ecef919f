"""Threads that join in a caller's work if they are idle.

A `ThreadPoolExecutor` would do, but its futures add 50 to 100 microseconds to every launch.
"""

import queue
import threading
import weakref
from collections.abc import Callable

from tensorsift_kernels.scheduling import yield_to_calls


class _Invitation:
    """Whoever takes the lock first decides: a helper runs the work under it, and the caller withdraws it."""

    __slots__ = ("failure", "lock", "work")

    def __init__(self, work: Callable[[], None]) -> None:
        self.work: Callable[[], None] | None = work
        self.failure: BaseException | None = None
        self.lock = threading.Lock()

    def accept(self) -> None:
        if self.lock.acquire(blocking=False):
            try:
                assert self.work
                self.work()
            except BaseException as failure:
                self.failure = failure
            finally:
                self.lock.release()

    def withdraw(self) -> BaseException | None:
        """Wait for a helper that has begun. This may linger in the queue, so it lets go of every buffer."""
        self.lock.acquire()
        failure, self.work, self.failure = self.failure, None, None
        return failure


def _serve(invitations: queue.SimpleQueue[_Invitation | None]) -> None:
    yield_to_calls()
    while invitation := invitations.get():
        invitation.accept()


class Crew:
    """Its threads end when it is dropped."""

    def __init__(self, size: int) -> None:
        self._invitations: queue.SimpleQueue[_Invitation | None] = queue.SimpleQueue()
        for _ in range(size):
            threading.Thread(target=_serve, args=(self._invitations,), name="kernel", daemon=True).start()
            weakref.finalize(self, self._invitations.put, None)

    def run(self, work: Callable[[], None], helpers: int) -> None:
        """Call `work` here, and on up to `helpers` threads that come free before that call returns."""
        invitations = [_Invitation(work) for _ in range(helpers)]
        for invitation in invitations:
            self._invitations.put(invitation)
        try:
            work()
        finally:
            # Even after a failure, wait: a helper may still be writing to buffers that the caller will free.
            failures = [invitation.withdraw() for invitation in invitations]
        for failure in filter(None, failures):
            raise failure
