"""Shares a device's workers among jobs.

A *worker* is a permit to run, and not a thread: a job that pauses keeps its thread, and gives up its worker.
Jobs fall into *classes*, each four times as long as the last. The classes take turns, a slice at a time, and
each runs its jobs in order of arrival. So no job waits long for a much longer one, and jobs of one size do
not all start, and all take memory, at once. A job that is alone is never paused.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import heapq
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from tensorsift_kernels import counters
from tensorsift_kernels.launch import Launch

#: Jobs up to this size have workers of their own, and are not sliced.
EXPRESS_BYTES = 16 << 20
#: How long a slice lasts if another job is waiting, and if a commit is. The writers of one name commit one by
#: one, so the second limits their rate.
SLICE_SECONDS, SHORT_SLICE_SECONDS = 0.01, 0.004
#: The classes of express jobs, of one slice of a long job, and of a wait of unknown length. Long jobs'
#: classes lie between the last two.
EXPRESS, SLICE, UNBOUNDED = 0, 1, 1 << 10
_TICKETS = itertools.count()


def class_of(traffic: int) -> int:
    return (
        EXPRESS
        if traffic <= EXPRESS_BYTES
        else SLICE + (((traffic - 1) // EXPRESS_BYTES).bit_length() + 1) // 2
    )


class Latch(Protocol):
    """What keeps stored tensors unchanged while a job reads them. A commit may want it between slices."""

    @property
    def is_wanted(self) -> bool:
        """Whether a commit is waiting for it. Any thread may ask."""

    def notify(self, on_wanted: Callable[[], None] | None) -> None:
        """Set the function to call when a commit begins to wait."""

    def suspend(self, job_class: int) -> None:
        """The job is about to wait. Let commits pass if it can, or else let shorter readers pass them."""

    def try_resume(self, job_class: int) -> bool:
        """As `resume`, from any thread, but only if no commit is under way."""

    async def resume(self, job_class: int) -> None:
        """Wait until the job may read, which it will do for as long as a job of that class."""


class Workers:
    """Some workers, and the jobs that use or await them. Thread-safe.

    A thread that finishes a job starts the next one itself. Waking another would leave its core idle.
    """

    def __init__(self, count: int, name: str, start_thread: Callable[[], None] | None = None) -> None:
        self._count, self._name, self._start_thread = count, name, start_thread
        self._lock = threading.Lock()
        self._running: set[Job] = set()
        #: A heap of jobs for each class. The first class has the next turn.
        self._waiting: dict[int, list[Job]] = {}
        #: Single threads, the last used on top, so that a few stay warm.
        self._idle_threads: list[ThreadPoolExecutor] = []

    def contended(self) -> list[Job]:
        """The running jobs, if another class wants a worker, or the cores that their kernels spread over."""
        with self._lock:
            classes = {*self._waiting, *(job.job_class for job in self._running)}
            return list(self._running) if len(classes) > 1 else []

    def start(self, job: Job, needs_worker: bool = True) -> bool:
        """Start a job, unless it would have to wait for a worker."""
        with self._lock:
            if needs_worker:
                if len(self._running) == self._count:
                    return False
                self._running.add(job)
            self._dispatch(job)
        return True

    def enqueue(self, job: Job) -> None:
        """Queue a job. If it has a worker, that goes first to whoever has the next turn."""
        with self._lock:
            if job in self._running and job.job_class in self._waiting:
                self._waiting[job.job_class] = self._waiting.pop(job.job_class)
            heapq.heappush(self._waiting.setdefault(job.job_class, []), job)
            if chosen := self._pass_on(job):
                self._dispatch(chosen)

    def release(self, job: Job) -> None:
        with self._lock:
            if chosen := self._pass_on(job):
                self._dispatch(chosen)

    def withdraw(self, job: Job) -> bool:
        """Take a job out of the queue, if it is there."""
        with self._lock:
            if job not in (waiting := self._waiting.get(job.job_class, [])):
                return False
            waiting.remove(job)
            heapq.heapify(waiting)
            if not waiting:
                del self._waiting[job.job_class]
        return True

    def close(self) -> None:
        with self._lock:
            threads, self._idle_threads = self._idle_threads, []
        for thread in threads:
            thread.shutdown()

    def _pass_on(self, job: Job) -> Job | None:
        """Take any worker from `job`, and return the job that gets a free one."""
        self._running.discard(job)
        if not self._waiting or len(self._running) == self._count:
            return None
        waiting = self._waiting.pop(job_class := next(iter(self._waiting)))
        self._running.add(chosen := heapq.heappop(waiting))
        if waiting:
            self._waiting[job_class] = waiting
        return chosen

    def _dispatch(self, job: Job) -> None:
        if job.turn:
            job.turn.set()
        else:
            idle = self._idle_threads
            thread = idle.pop() if idle else ThreadPoolExecutor(1, self._name, self._start_thread)
            thread.submit(self._serve, thread, job)

    def _serve(self, thread: ThreadPoolExecutor, job: Job | None) -> None:
        while job:
            report = job.run()
            with self._lock:
                job = self._pass_on(job)
                if job and job.turn:  # It has a thread of its own.
                    job.turn.set()
                    job = None
                if not job and len(self._idle_threads) < 2 * self._count:
                    self._idle_threads.append(thread)
            report()
            del report


class _Completion(asyncio.Future[Any]):
    """A job's result. A task that is cancelled while it awaits this is not woken until the job has ended."""

    def __init__(self, on_cancel: Callable[[], None]) -> None:
        super().__init__()
        self._on_cancel = on_cancel

    def cancel(self, msg: Any = None) -> bool:
        if not self.done():
            self._on_cancel()
        return False  # The task then remembers its cancellation, and raises it when it wakes.


class Job:
    """Work that takes turns with a worker and a latch. It is the `Worker` of its launch.

    Its thread calls `run`, `switch` and `idle`. The event loop calls the rest, and makes every change to
    the latch but `try_resume`.

    A long job takes its worker and then the latch, so that commits pass it while it queues. It may then keep
    the worker while it waits for a commit, but only for one that waits for express jobs and running slices.
    So that those can finish, an express job takes the latch first.
    """

    def __init__(
        self,
        workers: Workers,
        work: Callable[[], Any],
        job_class: int,
        launch: Launch | None = None,
        latch: Latch | None = None,
        synchronize: Callable[[], None] = lambda: None,
        before_slice: Callable[[], None] = lambda: None,
    ) -> None:
        self.job_class, self.ticket = job_class, next(_TICKETS)
        #: Set when a job that has paused may continue. None until its first pause.
        self.turn: threading.Event | None = None
        self._workers, self._work, self._launch, self._latch = workers, work, launch, latch
        self._synchronize, self._before_slice = synchronize, before_slice
        self._loop, self._result = asyncio.get_running_loop(), _Completion(self.cancel)
        #: When the running slice began, and when a timer will end it.
        self._began = self._ends = math.inf

    def __lt__(self, other: Job) -> bool:
        return self.ticket < other.ticket

    async def submit(self, needs_worker: bool = True) -> asyncio.Future[Any]:
        """Start or queue the job, and return the future of its result. Call `close` once that is done."""
        if self._latch:
            if self.job_class == EXPRESS:
                await self._latch.resume(EXPRESS)
            self._latch.notify(self._review)
        if self._launch:
            self._launch.worker = self
        if not self._workers.start(self, needs_worker):
            self._enqueue()
        return self._result

    def close(self) -> None:
        del self._result  # A failure's traceback has the job, and that cycle would keep the job's tensors.
        if self._launch:
            self._launch.worker, self._launch.slice_over.value = None, 0
        if self._latch:
            self._latch.notify(None)

    def cancel(self) -> None:
        """Stop its kernels. A paused job wakes with neither worker nor latch, only to raise `Cancelled`."""
        if self._launch:
            self._launch.cancel()
            if self._workers.withdraw(self):
                if self.turn:
                    self.turn.set()
                else:
                    self._result.set_result(None)

    def run(self) -> Callable[[], object]:
        """Do the work, and return the function that reports its result."""
        try:
            self._begin_slice()
            return functools.partial(self._loop.call_soon_threadsafe, self._result.set_result, self._work())
        except BaseException as failure:
            return functools.partial(self._loop.call_soon_threadsafe, self._result.set_exception, failure)
        finally:
            self._began = math.inf
            del self._work

    def switch(self) -> None:
        counters.count("job.paused")
        self._end_slice()
        self._wait_for_turn()

    @contextlib.contextmanager
    def idle(self) -> Iterator[None]:
        counters.count("job.idle")
        self._end_slice()
        self._loop.call_soon_threadsafe(self._give_up_worker)
        yield
        if self._latch and self.job_class == EXPRESS:
            asyncio.run_coroutine_threadsafe(self._latch.resume(EXPRESS), self._loop).result()
        self._wait_for_turn()

    # On the job's thread

    def _end_slice(self) -> None:
        self._began = math.inf
        self._synchronize()

    def _wait_for_turn(self) -> None:
        assert self._launch
        self.turn = threading.Event()
        self._loop.call_soon_threadsafe(self._enqueue)
        self.turn.wait()
        self._launch.check()
        self._begin_slice()

    def _begin_slice(self) -> None:
        if self.job_class == EXPRESS:
            return
        latch = self._latch
        if latch and not latch.try_resume(SLICE):
            asyncio.run_coroutine_threadsafe(latch.resume(SLICE), self._loop).result()
        self._before_slice()
        if self._launch:
            self._launch.slice_over.value = 0
        self._ends, self._began = math.inf, time.monotonic()
        if (latch and latch.is_wanted) or self._workers.contended():
            self._loop.call_soon_threadsafe(self._review)

    # On the event loop

    def _enqueue(self) -> None:
        if self.turn and self._launch and self._launch.stop.value:
            return self.turn.set()
        if self._latch and self.job_class != EXPRESS:
            self._latch.suspend(self.job_class)
        self._workers.enqueue(self)
        self._review()

    def _give_up_worker(self) -> None:
        if self._latch:
            self._latch.suspend(UNBOUNDED)
        self._workers.release(self)

    def _review(self) -> None:
        """Arrange for the slices that something waits for to end on time."""
        if self.job_class != EXPRESS:
            if self._latch and self._latch.is_wanted:
                self._limit_slice(SHORT_SLICE_SECONDS)
            for job in self._workers.contended():
                job._limit_slice(SLICE_SECONDS)

    def _limit_slice(self, seconds: float) -> None:
        began = self._began
        if self._launch and began + seconds < self._ends:
            self._ends = began + seconds
            self._loop.call_later(began + seconds - time.monotonic(), self._expire, self._launch, began)

    def _expire(self, launch: Launch, began: float) -> None:
        if self._began == began:
            launch.slice_over.value = 1
