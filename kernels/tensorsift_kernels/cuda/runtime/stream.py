"""One host thread's CUDA stream on one card, and its transfers."""

import contextlib
import ctypes
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsift_kernels import counters
from tensorsift_kernels.cuda.runtime import driver
from tensorsift_kernels.cuda.runtime.memory import Context
from tensorsift_kernels.view import Buffer, View

STAGE_BYTES = 2 << 20  # About 100 µs of a PCIe link, which hides the cost of the calls around it.
TABLE_BYTES = 16 << 10  # Room for one launch's list arguments, such as the longest expression on 32 axes.
_MAX_PARAMETERS = 512  # The 4 KiB of parameters that every card accepts.
# Queued work retains its buffers. Past either limit the thread waits, which returns them to the budget.
RETAINED_BYTES, RETAINED_BUFFERS = 64 << 20, 1024


class Stream:
    """A CUDA stream, with the buffers that its queued work uses.

    Transfers alternate between two pinned staging buffers (*stages*), so that the host fills or empties one
    while the other is being copied.
    """

    def __init__(self, context: Context, stage_bytes: int) -> None:
        self.tables = context.allocate(TABLE_BYTES)
        self._retained: list[Buffer] = []
        self._retained_bytes, self._pipelined = 0, False
        self._stage_bytes, self._turn = stage_bytes, 0
        self._pinned = driver.query("cuMemHostAlloc", 2 * stage_bytes, 0)
        self.handle = driver.create_stream()
        untimed = driver.api.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._idle = [driver.query("cuEventCreate", untimed) for _ in range(2)]
        # The driver copies a launch's parameters at once, so every launch can use the same arrays.
        self._parameters = (ctypes.c_uint64 * _MAX_PARAMETERS)()
        first = ctypes.addressof(self._parameters)
        self._pointers = (ctypes.c_void_p * _MAX_PARAMETERS)(*range(first, first + 8 * _MAX_PARAMETERS, 8))
        calls = [
            ("cuStreamSynchronize", self.handle),
            ("cuStreamDestroy_v2", self.handle),
            ("cuMemFreeHost", self._pinned),
            *(("cuEventDestroy_v2", event) for event in self._idle),
        ]
        # The finaliser runs when the thread ends. It keeps the buffers of queued work until that has run.
        in_use = self._retained, self.tables
        weakref.finalize(self, lambda _: context.clean_up(*calls), in_use).atexit = False

    def launch(self, function: int, blocks: int, threads: int, words: list[Any]) -> None:
        """Queue a kernel, with one of `words`, taken modulo 2**64, for each of its parameters."""
        self._parameters[: len(words)] = words
        pointers = ctypes.addressof(self._pointers)
        driver.call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, self.handle, pointers, 0)

    def retain(self, *views: View) -> None:
        """Keep the memory of work that was just queued from being freed or reused until it has run."""
        for view in views:
            self._retained.append(view.buffer)
            self._retained_bytes += view.nbytes
        if (self._retained_bytes > RETAINED_BYTES and not self._pipelined) or len(
            self._retained
        ) > RETAINED_BUFFERS:
            self.synchronize()

    @contextlib.contextmanager
    def pipelined(self) -> Iterator[None]:
        """Put off the wait for `RETAINED_BYTES` until the `with` block ends."""
        self._pipelined = True
        try:
            yield
        finally:
            self._pipelined = False
        if self._retained_bytes > RETAINED_BYTES:
            counters.count("cuda.stream.deferred_wait")
            self.synchronize()

    def synchronize(self) -> None:
        try:
            driver.call("cuStreamSynchronize", self.handle)
        finally:
            self._retained.clear()
            self._retained_bytes = 0

    def upload(self, data: NDArray[np.uint8], address: int) -> None:
        data = np.ascontiguousarray(data)
        for start in range(0, data.size, self._stage_bytes):
            nbytes = min(self._stage_bytes, data.size - start)
            stage, idle = self._next_stage()
            driver.call("cuEventSynchronize", idle)
            ctypes.memmove(stage, data.ctypes.data + start, nbytes)
            driver.call("cuMemcpyHtoDAsync_v2", address + start, stage, nbytes, self.handle)
            driver.call("cuEventRecord", idle, self.handle)

    def download(self, address: int, out: NDArray[np.uint8]) -> None:
        in_flight: list[tuple[NDArray[np.uint8], int, int]] = []
        for start in range(0, out.size, self._stage_bytes):
            part = out[start : start + self._stage_bytes]
            stage, idle = self._next_stage()
            driver.call("cuMemcpyDtoHAsync_v2", stage, address + start, part.size, self.handle)
            driver.call("cuEventRecord", idle, self.handle)
            in_flight.append((part, stage, idle))
            if len(in_flight) == 2:
                self._finish_download(*in_flight.pop(0))
        for last in in_flight:
            self._finish_download(*last)
        self.synchronize()

    def _next_stage(self) -> tuple[int, int]:
        """The next stage's address, and the event that follows its last use."""
        self._turn ^= 1
        return self._pinned + self._turn * self._stage_bytes, self._idle[self._turn]

    @staticmethod
    def _finish_download(part: NDArray[np.uint8], stage: int, arrived: int) -> None:
        driver.call("cuEventSynchronize", arrived)
        part[:] = np.asarray((ctypes.c_uint8 * part.size).from_address(stage))
