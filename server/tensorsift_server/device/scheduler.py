"""Shares a device's workers among jobs.

A *worker* is a permit to run, and not a thread: a job that pauses keeps its thread, and gives up its worker.
Jobs fall into *classes*, each four times as long as the last. The classes take turns, a slice at a time, and
each runs its jobs in order of arrival. So no job waits long for a much longer one, and jobs of one size do
not all start, and all take memory, at once. A job that is alone is never paused.
"""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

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
        """Whether a commit is waiting for it."""

    def notify(self, on_wanted: Callable[[], None] | None) -> None:
        """Set the function to call when a commit begins to wait."""

    def suspend(self, job_class: int) -> None:
        """The job is about to wait. Let commits pass if it can, or else let shorter readers pass them."""

    async def resume(self, job_class: int) -> None:
        """Wait until the job may read, which it will do for as long as a job of that class."""


class Workers:
    """Some workers, and the jobs that use or await them. Not thread-safe: use it from the event loop."""

    def __init__(self, count: int, name: str, start_thread: Callable[[], None] | None = None) -> None:
        self.running: set[Job] = set()
        self._count, self._name, self._start_thread = count, name, start_thread
        #: A heap of jobs for each class. The first class has the next turn.
        self._waiting: dict[int, list[tuple[int, Job, asyncio.Future[None]]]] = {}
        #: Single threads, the last used on top, so that a few stay warm.
        self._idle_threads: list[ThreadPoolExecutor] = []

    def is_contended(self, job: Job) -> bool:
        """Whether a job of another class wants its worker, or the cores that its kernels spread over."""
        return bool({*self._waiting, *(other.job_class for other in self.running)} - {job.job_class})

    def try_acquire(self, job: Job) -> bool:
        if len(self.running) == self._count:
            return False
        self.running.add(job)
        return True

    async def acquire(self, job: Job) -> None:
        """Wait for a worker. If the job has one, it goes first to whoever has the next turn."""
        turn = asyncio.get_running_loop().create_future()
        if job in self.running and job.job_class in self._waiting:
            self._waiting[job.job_class] = self._waiting.pop(job.job_class)
        heapq.heappush(self._waiting.setdefault(job.job_class, []), (job.ticket, job, turn))
        self.release(job)
        for other in self.running:
            other.review()
        await turn

    def release(self, job: Job) -> None:
        self.running.discard(job)
        while self._waiting and len(self.running) < self._count:
            waiting = self._waiting.pop(job_class := next(iter(self._waiting)))
            _, chosen, turn = heapq.heappop(waiting)
            if waiting:
                self._waiting[job_class] = waiting
            if not turn.cancelled():
                self.running.add(chosen)
                turn.set_result(None)

    @contextlib.contextmanager
    def thread(self) -> Iterator[ThreadPoolExecutor]:
        idle = self._idle_threads
        thread = idle.pop() if idle else ThreadPoolExecutor(1, self._name, self._start_thread)
        try:
            yield thread
        finally:
            if len(idle) < 2 * self._count:
                idle.append(thread)
            else:
                thread.shutdown(wait=False)

    def close(self) -> None:
        while self._idle_threads:
            self._idle_threads.pop().shutdown()


class Job:
    """One job's turns with a worker and its latch. It is the `Worker` of the job's launch.

    The job's thread calls `switch` and `idle`, and the event loop calls the rest.
    """

    def __init__(
        self,
        workers: Workers,
        job_class: int,
        launch: Launch | None,
        latch: Latch | None,
        synchronize: Callable[[], None],
        before_slice: Callable[[], None],
    ) -> None:
        self.job_class, self.ticket = job_class, next(_TICKETS)
        self._workers, self._launch, self._latch = workers, launch, latch
        self._synchronize, self._before_slice = synchronize, before_slice
        self._loop = asyncio.get_running_loop()
        #: When the running slice began and is to end, and the timer that will end it.
        self._began = self._ends = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._paused: asyncio.Task[None] | None = None

    def __lt__(self, other: Job) -> bool:
        return self.ticket < other.ticket

    async def start(self) -> None:
        """Wait until the job may run. Call `finish` whether or not this returns."""
        if self._launch:
            self._launch.worker = self
        if self._latch:
            self._latch.notify(self.review)
        await self._next_slice()

    def finish(self) -> None:
        self._end_slice()
        self._workers.release(self)
        if self._launch:
            self._launch.worker = None
        if self._latch:
            self._latch.notify(None)

    def cancel(self) -> None:
        """Stop its kernels. A paused job wakes with neither worker nor latch, only to raise `Cancelled`."""
        if self._launch:
            self._launch.cancel()
            if self._paused:
                self._paused.cancel()

    def review(self) -> None:
        """Arrange for the slice to end on time, if anything is waiting for that."""
        launch, latch = self._launch, self._latch
        if not launch or self._began == math.inf:
            return
        is_wanted = latch and latch.is_wanted
        if is_wanted or self._workers.is_contended(self):
            end = self._began + (SHORT_SLICE_SECONDS if is_wanted else SLICE_SECONDS)
            if end < self._ends:
                if self._timer:
                    self._timer.cancel()
                self._ends, self._timer = end, self._loop.call_at(end, setattr, launch.slice_over, "value", 1)

    def switch(self) -> None:
        self._synchronize()
        self._wait_for_slice()

    @contextlib.contextmanager
    def idle(self) -> Iterator[None]:
        self._synchronize()
        self._loop.call_soon_threadsafe(self._give_up_worker)
        try:
            yield
        finally:
            self._wait_for_slice()
        assert self._launch
        self._launch.check()

    def _wait_for_slice(self) -> None:
        asyncio.run_coroutine_threadsafe(self._pause(), self._loop).result()

    def _give_up_worker(self) -> None:
        counters.count("job.idle")
        self._end_slice()
        self._workers.release(self)
        if self._latch:
            self._latch.suspend(UNBOUNDED)

    async def _pause(self) -> None:
        assert self._launch
        counters.count("job.paused")
        self._end_slice()
        if not self._launch.stop.value:
            self._paused = asyncio.current_task()
            with contextlib.suppress(asyncio.CancelledError):
                await self._next_slice()
            self._paused = None

    async def _next_slice(self) -> None:
        """Take a worker and the latch.

        A long job takes the latch last, so that commits pass it while it queues. It may then keep a worker
        while it waits for a commit, but only for one that waits for express jobs and running slices. So that
        those can finish, an express job takes the latch first.
        """
        workers, latch = self._workers, self._latch
        if self.job_class == EXPRESS:
            if latch:
                await latch.resume(EXPRESS)
            if not workers.try_acquire(self):
                await workers.acquire(self)
            return
        if self in workers.running or not workers.try_acquire(self):
            if latch:
                latch.suspend(self.job_class)
            await workers.acquire(self)
        if latch:
            await latch.resume(SLICE)
        self._before_slice()
        self._began = self._loop.time()
        for job in workers.running:
            job.review()

    def _end_slice(self) -> None:
        self._began = self._ends = math.inf
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._launch:
            self._launch.slice_over.value = 0
