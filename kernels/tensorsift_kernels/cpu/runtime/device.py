"""`Cpu`: the state that CPU ops share."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from tensorsift_kernels.cpu.runtime import target
from tensorsift_kernels.cpu.runtime.kernel import Kernel
from tensorsift_kernels.cpu.runtime.thread_pool import ThreadPool
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.scheduling import usable_cores

SPLIT_BYTES = 1 << 20  # Less traffic than this takes less time than waking a thread.
PART_BYTES = 32 << 20  # A few milliseconds of traffic: how long a cancelled launch may run on.
# A larger output would not stay in the cache, so it is *streamed*: written with non-temporal stores.
STREAM_BYTES = 8 << 20


class Cpu:
    """The loaded kernels, the thread pool, and the size thresholds.

    The thresholds are attributes so that tests can reach every path with small inputs.
    """

    def __init__(self, threads: int | None = None, level: str | None = None) -> None:
        self.threads = threads or usable_cores()
        self.level = level or target.supported_levels()[0]
        self.split_bytes = SPLIT_BYTES
        self.part_bytes = PART_BYTES
        self.stream_bytes = STREAM_BYTES
        self._loaded: dict[tuple[Kernel, tuple[str, ...]], Callable[..., Any]] = {}
        self._addresses: dict[tuple[Kernel, tuple[str, ...]], int] = {}

    @functools.cached_property
    def thread_pool(self) -> ThreadPool:
        return ThreadPool(self.threads - 1)

    def load(self, kernel: Kernel, launch: Launch, *variant: str) -> Callable[..., Any]:
        """One specialisation of `kernel`, ready to call."""
        function = self._loaded.get((kernel, variant))
        if function is None:
            function = self._loaded[kernel, variant] = kernel.load(variant, self.level, launch)
        return launch.wrap_kernel(function) if launch.wrap_kernel else function

    def address_of(self, kernel: Kernel, launch: Launch, *variant: str) -> int:
        """The address of one specialisation, for a table that another kernel calls it from."""
        if (address := self._addresses.get((kernel, variant))) is None:
            function: Any = self.load(kernel, launch, *variant)
            address = self._addresses[kernel, variant] = ctypes.cast(function, ctypes.c_void_p).value or 0
        return address
