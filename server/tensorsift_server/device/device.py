"""One device, and the threads that run jobs on it."""

import asyncio
import collections
import functools
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from tensorsift import Error, ResourceExhausted, Unavailable
from tensorsift_kernels import counters
from tensorsift_kernels.backend import Backend, DeviceError, DeviceFault
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.scheduling import usable_cores, yield_to_calls
from tensorsift_server.device.allocator import CachingAllocator
from tensorsift_server.device.scheduler import EXPRESS, EXPRESS_BYTES, Job, Latch, Workers, class_of
from tensorsift_server.telemetry.trace import TRACE, Phase, Trace

_Result = TypeVar("_Result")
log = logging.getLogger(__name__)

#: CPU jobs with this little traffic take less time than a switch to a thread, so the event loop runs them.
INLINE_BYTES = 512 << 10
EXPRESS_WORKERS = 2
MAX_QUEUED = 128  # In each of the two queues.
RETRY_SECONDS = 0.05
#: After this many tiny calls within this time, all beside long ones, the next slice leaves a core free.
BUSY_CALLS, BUSY_SECONDS = 8, 0.025


class Device:
    """A backend with its allocator and two job queues, for long jobs and for express ones."""

    def __init__(self, backend: Backend, memory_limit: int) -> None:
        self.name = backend.name
        self.backend = backend
        self.memory = CachingAllocator(backend, memory_limit)
        #: The failure that took it out of the pool. Empty while it works.
        self.fault = ""
        #: True for the CPU once no job can wait for a compile.
        self.runs_inline = False
        #: The number of unfinished calls: the long ones, and the express ones.
        self.queued = [0, 0]
        #: When the latest tiny calls arrived during a long one.
        self._tiny_call_times = collections.deque([-math.inf], BUSY_CALLS)
        # Each kernel spreads over the whole device, so more workers only add fairness between long jobs.
        self._workers = (
            Workers(min(max(2, usable_cores()), 8), f"{self.name}-long", yield_to_calls),
            Workers(EXPRESS_WORKERS, f"{self.name}-express"),
        )

    def enter(self, traffic: int) -> None:
        """Count a call in its queue until `leave`, or refuse it if the queue is full."""
        express = traffic <= EXPRESS_BYTES
        if self.queued[express] >= MAX_QUEUED:
            message = f"{MAX_QUEUED} calls are already waiting for {self.name}; try again"
            raise ResourceExhausted("QUEUE_FULL", message, RETRY_SECONDS)
        self.queued[express] += 1
        if traffic <= INLINE_BYTES:
            self.note_tiny_call()

    def note_tiny_call(self) -> None:
        if self.queued[False]:
            self._tiny_call_times.append(time.monotonic())

    def leave(self, traffic: int) -> None:
        self.queued[traffic <= EXPRESS_BYTES] -= 1

    def is_inline(self, traffic: int) -> bool:
        """Whether the event loop itself runs a job of this size."""
        return self.runs_inline and traffic <= INLINE_BYTES

    async def run(
        self,
        work: Callable[[], _Result],
        traffic: int,
        launch: Launch | None = None,
        latch: Latch | None = None,
    ) -> _Result:
        """Run `work` as a job, and wait for the kernels that it queues. It holds `latch` while it runs.

        Cancelling the caller cancels `launch`. It still waits for the job to stop, so that the caller's
        locks cover all that the job touches.
        """
        if self.is_inline(traffic):
            counters.count("job.inline")
            if latch:
                await latch.resume(EXPRESS)
            return work()
        if traffic <= EXPRESS_BYTES:
            counters.count("job.express")
        workers, trace = self._workers[traffic <= EXPRESS_BYTES], TRACE.get()
        work = functools.partial(self._work, work, trace, trace.phase)
        before_slice = functools.partial(self._spare_a_core, launch)
        trace.enter("queue")
        job = Job(workers, work, class_of(traffic), launch, latch, self.backend.synchronize, before_slice)
        return await self._run_job(job)  # type: ignore[no-any-return]

    async def run_now(self, work: Callable[[], _Result], traffic: int) -> _Result:
        """Run a step of a commit. It takes no worker, since the jobs that have them may be waiting for it."""
        if self.is_inline(traffic):
            return work()
        trace = TRACE.get()
        job = Job(self._workers[True], functools.partial(self._work, work, trace, trace.phase), EXPRESS)
        return await self._run_job(job, needs_worker=False)  # type: ignore[no-any-return]

    def error_for(self, failure: DeviceError) -> Error:
        """The error for the call that met this failure. A fault also takes the device out of the pool."""
        if not isinstance(failure, DeviceFault):
            log.error("a call failed on %s: %s", self.name, failure)
            return Error("DEVICE_ERROR", f"{self.name} could not run this call, but still works: {failure}")
        if not self.fault:
            self.fault = str(failure)
            log.error("%s has failed and is out of the pool: %s", self.name, failure)
        return Unavailable("DEVICE_LOST", f"{self.name} has failed: {self.fault}")

    def close(self) -> None:
        for workers in self._workers:
            workers.close()

    def _spare_a_core(self, launch: Launch | None) -> None:
        if launch:
            launch.spare_cores = int(time.monotonic() - self._tiny_call_times[0] < BUSY_SECONDS)
            counters.count("job.spare_core", launch.spare_cores)

    async def _run_job(self, job: Job, needs_worker: bool = True) -> Any:
        try:
            return await (await job.submit(needs_worker))
        except DeviceError as failure:
            raise self.error_for(failure) from None
        finally:
            job.close()

    def _work(self, job: Callable[[], _Result], trace: Trace, phase: Phase) -> _Result:
        TRACE.set(trace)
        trace.enter(phase)
        try:
            return job()
        finally:
            self.backend.synchronize()


async def to_completion(work: Awaitable[_Result], on_cancel: Callable[[], object] | None = None) -> _Result:
    """Await `work` to its end. A cancellation meanwhile calls `on_cancel`, and is raised afterwards."""
    future, cancelled = asyncio.ensure_future(work), False
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            cancelled = True
            if on_cancel:
                on_cancel()
    if cancelled:
        if not future.cancelled():
            future.exception()  # Marks it as retrieved, since nobody will handle it.
        raise asyncio.CancelledError
    return future.result()
