"""A thread pool whose idle threads help the calling thread with its work.

A `ThreadPoolExecutor` would do, but its futures add 50 to 100 microseconds to every launch.
"""

import queue
import threading
import weakref
from collections.abc import Callable

from tensorsift_kernels.scheduling import yield_to_calls


class _Task:
    """A request for one helper thread to call `work`.

    The lock arbitrates: a helper that takes it first runs the work, and a caller that does cancels it.
    """

    __slots__ = ("failure", "lock", "work")

    def __init__(self, work: Callable[[], None]) -> None:
        self.work: Callable[[], None] | None = work
        self.failure: BaseException | None = None
        self.lock = threading.Lock()

    def run_unless_cancelled(self) -> None:
        if self.lock.acquire(blocking=False):
            try:
                assert self.work
                self.work()
            except BaseException as failure:
                self.failure = failure
            finally:
                self.lock.release()

    def cancel_or_wait(self) -> BaseException | None:
        """Cancel the task, or wait for it if it has begun, and return its exception if any.

        A cancelled task may stay in the queue, so this drops its references to the caller's buffers.
        """
        self.lock.acquire()
        failure, self.work, self.failure = self.failure, None, None
        return failure


def _run_worker(tasks: queue.SimpleQueue[_Task | None]) -> None:
    yield_to_calls()
    while task := tasks.get():
        task.run_unless_cancelled()


class ThreadPool:
    """A fixed number of helper threads, which exit when the pool is dropped."""

    def __init__(self, size: int) -> None:
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        for _ in range(size):
            threading.Thread(target=_run_worker, args=(self._tasks,), name="kernel", daemon=True).start()
            weakref.finalize(self, self._tasks.put, None)

    def run(self, work: Callable[[], None], helpers: int) -> None:
        """Call `work` here, and on up to `helpers` threads that come free before that call returns."""
        tasks = [_Task(work) for _ in range(helpers)]
        for task in tasks:
            self._tasks.put(task)
        try:
            work()
        finally:
            # Even after a failure, wait: a helper may still be writing to buffers that the caller will free.
            failures = [task.cancel_or_wait() for task in tasks]
        for failure in filter(None, failures):
            raise failure
