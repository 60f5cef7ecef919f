"""The memory that a caller on the local socket shares with the server."""

import ctypes
import fcntl
import mmap
import os

from tensorsift import InvalidArgument
from tensorsift._shared.frames import MAX_SHARED_BYTES
from tensorsift._shared.wire import PAGE_BYTES
from tensorsift_server.execute.reply import LentMemory


class SharedMemory:
    """A caller's memfd, mapped until nothing refers to it. The caller can change its bytes at any time."""

    def __init__(self, descriptor: int) -> None:
        """Touching a page that a file lacks kills a process. So only a memfd that cannot shrink is mapped."""
        try:
            with open(os.memfd_create("probe"), "rb") as own:
                is_plain = os.fstat(own.fileno()).st_dev == os.fstat(descriptor).st_dev
            if not (is_plain and fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK):
                raise _bad("send a memfd of ordinary pages that has F_SEAL_SHRINK")
            if not 0 < (nbytes := os.fstat(descriptor).st_size) <= MAX_SHARED_BYTES:
                raise _bad(f"it has {nbytes:,} bytes; use 1 to {MAX_SHARED_BYTES:,}")
            self._mapping = mmap.mmap(descriptor, nbytes)
        except OSError as error:
            raise _bad(f"it cannot be mapped: {error.strerror}") from None
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))

    def read(self, offset: int, nbytes: int) -> memoryview:
        """These bytes, which must be copied before anything checks them."""
        self._check(offset, nbytes)
        return memoryview(self._mapping)[offset : offset + nbytes]

    def lend(self, offset: int, nbytes: int) -> LentMemory:
        self._check(offset, nbytes)
        if offset % PAGE_BYTES:
            raise _bad(f"output_offset is {offset:,}; use a multiple of {PAGE_BYTES:,}")
        return LentMemory(self, offset, nbytes)

    def _check(self, offset: int, nbytes: int) -> None:
        if offset + nbytes > len(self._mapping):
            raise _bad(f"it has {len(self._mapping):,} bytes, and the call uses {nbytes:,} from {offset:,}")


def _bad(problem: str) -> InvalidArgument:
    return InvalidArgument("BAD_SHARED_MEMORY", f"cannot use the shared memory: {problem}")
