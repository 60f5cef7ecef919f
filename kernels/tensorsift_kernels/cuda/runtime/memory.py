"""A card's CUDA context, and the allocation of its memory."""

import contextlib
import weakref

from tensorsift_kernels.backend import DeviceError
from tensorsift_kernels.cuda.runtime import driver


class DeviceBuffer:
    """An allocation on a card, freed when this object is collected."""

    __slots__ = ("__weakref__", "address")

    def __init__(self, address: int) -> None:
        self.address = address


class Context:
    """A card's primary context and memory pool.

    Memory comes from the driver's stream-ordered pool, since a plain `cuMemFree` waits for every running
    kernel. Streams keep the buffers of their queued work alive, so a buffer that is freed is idle. Allocating
    and freeing can therefore share a stream of their own, which never waits behind a kernel.
    """

    def __init__(self, device: int) -> None:
        self._handle = driver.query("cuDevicePrimaryCtxRetain", device)
        self.bind()
        self._stream = driver.create_stream()
        self._pool = driver.query("cuDeviceGetDefaultMemPool", device)
        threshold = driver.api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        keep_all = driver.api.cuuint64_t(2**64 - 1)
        driver.call("cuMemPoolSetAttribute", self._pool, threshold, keep_all)
        _, self._total = driver.call("cuMemGetInfo_v2")

    def bind(self) -> None:
        """Make this context current on the calling thread."""
        driver.call("cuCtxSetCurrent", self._handle)

    def clean_up(self, *calls: tuple[str, *tuple[int, ...]]) -> None:
        """Make a finaliser's driver calls in this context, and then restore the thread's own.

        A finaliser may interrupt a thread that is bound to another card. Errors are ignored, since it may
        also run after this card has failed.
        """
        with contextlib.suppress(DeviceError):
            driver.call("cuCtxPushCurrent_v2", self._handle)
            try:
                for call in calls:
                    driver.call(*call)
            finally:
                driver.call("cuCtxPopCurrent_v2")

    def allocate(self, nbytes: int) -> DeviceBuffer:
        if nbytes > self._total:  # The driver may report a huge size as an invalid value instead.
            raise MemoryError(f"cannot allocate {nbytes} bytes on a card of {self._total}")
        self.bind()
        address = driver.query("cuMemAllocAsync", max(nbytes, 1), self._stream)
        buffer = DeviceBuffer(address)
        weakref.finalize(buffer, self._free, address).atexit = False
        driver.call("cuStreamSynchronize", self._stream)  # After this, any stream may use the buffer.
        return buffer

    def free_bytes(self) -> int:
        self.bind()
        driver.call("cuStreamSynchronize", self._stream)
        driver.call("cuMemPoolTrimTo", self._pool, 0)
        return driver.query("cuMemGetInfo_v2")

    def _free(self, address: int) -> None:
        self.clean_up(("cuMemFreeAsync", address, self._stream))
