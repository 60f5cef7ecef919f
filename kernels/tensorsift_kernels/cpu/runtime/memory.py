"""Host buffers: small ones on the heap, and large ones as memory mappings."""

import contextlib
import ctypes
import mmap
import sys

import numpy as np
from numpy.typing import NDArray

from tensorsift_kernels import counters
from tensorsift_kernels.view import Buffer

LINE_BYTES = 64
MAP_BYTES = 1 << 20  # From this size, a buffer is its own mapping, which can grow and is freed at once.
HUGE_PAGE_BYTES = 2 << 20


class HeapBuffer:
    """A small buffer, aligned to a cache line."""

    __slots__ = ("_block", "address")

    def __init__(self, nbytes: int) -> None:
        self._block = np.empty(nbytes + LINE_BYTES, np.uint8)
        start = _address_of(self._block)
        self.address = start + -start % LINE_BYTES


class MappedBuffer:
    """An anonymous mapping, on huge pages where Linux has them."""

    __slots__ = ("_mapping", "address")

    def __init__(self, nbytes: int) -> None:
        try:
            self._mapping = mmap.mmap(-1, _mapped_size(nbytes), flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(f"cannot map {nbytes} bytes: {error.strerror}") from None
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # Linux may be built without huge pages.
                self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self.address = _address_of(self._mapping)

    def resize(self, nbytes: int) -> bool:
        if nbytes > len(self._mapping):
            try:  # The extra quarter makes remapping rare, and costs nothing until it is touched.
                self._mapping.resize(_mapped_size(nbytes + nbytes // 4))
            except (OSError, SystemError):  # Only Linux can remap.
                return False
            self.address = _address_of(self._mapping)
            counters.count("cpu.resize.remap")
        return True

    def shrink(self, nbytes: int) -> bool:
        """Free the pages but keep their addresses, so that growing again needs no remap."""
        if nbytes < len(self._mapping):
            self._mapping.madvise(mmap.MADV_DONTNEED, nbytes)
        return True


def allocate(nbytes: int) -> Buffer:
    return MappedBuffer(nbytes) if nbytes >= MAP_BYTES else HeapBuffer(nbytes)


def resize(buffer: Buffer, nbytes: int) -> bool:
    return isinstance(buffer, MappedBuffer) and buffer.resize(nbytes)


def shrink(buffer: Buffer, nbytes: int) -> bool:
    return isinstance(buffer, MappedBuffer) and buffer.shrink(nbytes)


def host_bytes(buffer: Buffer, start: int, nbytes: int) -> NDArray[np.uint8]:
    """Part of a host buffer, as an array that keeps the buffer alive. `start` counts bytes."""
    return np.asarray(_Exported(buffer, start, nbytes))


class _Exported:
    """Presents host bytes to NumPy, and keeps their buffer alive."""

    __slots__ = ("__array_interface__", "_buffer")

    def __init__(self, buffer: Buffer, start: int, nbytes: int) -> None:
        self._buffer = buffer
        self.__array_interface__ = {
            "data": (buffer.address + start, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }


def _mapped_size(nbytes: int) -> int:
    """Round a size of a huge page or more up to whole huge pages, which Linux then aligns."""
    return nbytes if nbytes < HUGE_PAGE_BYTES else nbytes + -nbytes % HUGE_PAGE_BYTES


def _address_of(block: mmap.mmap | NDArray[np.uint8]) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(block))  # type: ignore[arg-type]
