"""The memory that a client shares with a server on the local socket, and the arrays that live in it.

The client allocates every page, and lends it to the server for one call. A page is used again once the server
has answered that call and the caller has dropped the array in it. Fresh pages are several times slower to
fill, so some free ones are kept.

A forked child would share its parent's results, and see later calls overwrite them. So before a fork they are
mapped again as private, and their pages are never used again.
"""

from __future__ import annotations

import bisect
import collections
import ctypes
import mmap
import os
import threading
import weakref
from typing import Any

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift._shared.frames import MAX_SHARED_BYTES
from tensorsift._shared.wire import PAGE_BYTES, whole_pages

KEPT_BYTES = 512 << 20  # The most free pages that are not returned to the system.
MAX_RESULTS = 8192  # At a fork each may become a mapping, and a process has about 65,000.
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000


class Pages:
    """Consecutive pages. Dropping this frees them, unless the server may still be using them."""

    __slots__ = ("__array_interface__", "is_lent", "memory", "nbytes", "offset")

    def __init__(self, memory: SharedMemory, offset: int, nbytes: int) -> None:
        self.memory, self.offset, self.nbytes, self.is_lent = memory, offset, nbytes, False
        data = memory.address + offset, False
        self.__array_interface__ = {"data": data, "shape": (nbytes,), "typestr": "|u1", "version": 3}

    def __del__(self) -> None:
        if self.nbytes and not self.is_lent:
            self.memory.free(self.offset, self.nbytes)

    def array(self, shape: Any, dtype: np.dtype[Any], skip: int = 0) -> Array:
        """An array of these pages, from byte `skip`. It keeps them while it or a view of it lives."""
        return np.ndarray(shape, dtype, np.asarray(self), skip)

    def split(self, nbytes: int) -> Pages:
        """Take the first `nbytes` out. No array of these pages may exist."""
        offset, rest = self.offset, self.nbytes - nbytes
        self.__init__(self.memory, offset + nbytes, rest)  # type: ignore[misc]
        return Pages(self.memory, offset, nbytes)


class _Extents:
    """Free ranges as (offset, size), in order, with neighbours joined."""

    def __init__(self) -> None:
        self.ranges: list[tuple[int, int]] = []
        self.nbytes = 0

    def take(self, nbytes: int) -> int | None:
        """The offset of the smallest range that is large enough."""
        fitting = [(size, offset) for offset, size in self.ranges if size >= nbytes]
        if not fitting:
            return None
        size, offset = min(fitting)
        at = bisect.bisect_left(self.ranges, (offset, size))
        self.ranges[at : at + 1] = [(offset + nbytes, size - nbytes)] if size > nbytes else []
        self.nbytes -= nbytes
        return offset

    def add(self, offset: int, nbytes: int) -> None:
        self.nbytes += nbytes
        at = bisect.bisect_left(self.ranges, (offset, 0))
        if at < len(self.ranges) and self.ranges[at][0] == offset + nbytes:
            nbytes += self.ranges.pop(at)[1]
        if at and sum(self.ranges[at - 1]) == offset:
            offset, before = self.ranges.pop(at := at - 1)
            nbytes += before
        self.ranges.insert(at, (offset, nbytes))


class SharedMemory:
    """A sparse, sealed memfd, which lasts as long as its connection or any array in it. Thread-safe."""

    def __init__(self) -> None:
        """Raises `OSError` if the system cannot give one."""
        if not hasattr(os, "memfd_create") or mmap.PAGESIZE != PAGE_BYTES:
            raise OSError("shared memory needs Linux, with pages of 4 KiB")
        import fcntl  # The SDK also runs on Windows.

        self.descriptor = os.memfd_create("tensorsift", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.ftruncate(self.descriptor, MAX_SHARED_BYTES)
        fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        self._mapping = mmap.mmap(self.descriptor, MAX_SHARED_BYTES)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))
        #: Whether it is being replaced, and so keeps no free pages.
        self.is_retired = False
        self._lock, self._owner = threading.Lock(), os.getpid()
        #: Free ranges: those that have pages, and those that have none.
        self._kept, self._holes = _Extents(), _Extents()
        self._holes.add(0, MAX_SHARED_BYTES)
        self._freed: collections.deque[tuple[int, int]] = collections.deque()
        #: The sizes of the results that callers hold, by offset, and the offsets of those made private.
        self._results: dict[int, int] = {}
        self._private: set[int] = set()
        _FORKS.add(self)

    def take(self, nbytes: int) -> Pages | None:
        """Pages for this many bytes, unless there are none."""
        nbytes = whole_pages(nbytes)
        with self._lock:
            self._collect()
            if len(self._results) >= MAX_RESULTS:
                return None
            if (offset := self._kept.take(nbytes)) is not None:
                return Pages(self, offset, nbytes)
            self._trim(max(0, KEPT_BYTES - nbytes))
            if (offset := self._holes.take(nbytes)) is None:
                return None
        try:  # The pages then count as this process's memory, although the server is the first to write them.
            os.posix_fallocate(self.descriptor, offset, nbytes)
        except OSError:
            with self._lock:
                self._holes.add(offset, nbytes)
            return None
        return Pages(self, offset, nbytes)

    def has_kept(self, nbytes: int) -> bool:
        """Whether `take` would probably be quick."""
        return any(size >= nbytes for _, size in self._kept.ranges.copy())

    def hand_over(self, pages: Pages) -> None:
        """Record that the pages hold a result, before any caller can see it."""
        with self._lock:
            self._results[pages.offset] = pages.nbytes
            self._collect()

    def free(self, offset: int, nbytes: int) -> None:
        self._freed.append((offset, nbytes))
        if self._lock.acquire(False):  # A finaliser may run anywhere, even while this thread has the lock.
            try:
                self._collect()
            finally:
                self._lock.release()

    def retire(self) -> None:
        self.is_retired = True
        self.free(0, 0)

    def before_fork(self) -> None:
        self._lock.acquire()
        self._collect()
        for offset, nbytes in self._results.items():
            _map_privately(self.address + offset, nbytes, self.descriptor, offset)
            self._private.add(offset)
            self.is_retired = True  # The file keeps those pages until both processes have closed it.
        self._results.clear()
        self._collect()

    def after_fork(self) -> None:
        self._lock.release()

    def _collect(self) -> None:
        while self._freed:
            offset, nbytes = self._freed.popleft()
            if nbytes and offset in self._private:
                self._mapping.madvise(mmap.MADV_DONTNEED, offset, nbytes)
            elif nbytes:
                self._results.pop(offset, None)
                self._kept.add(offset, nbytes)
        self._trim(0 if self.is_retired else KEPT_BYTES)

    def _trim(self, kept_bytes: int) -> None:
        """Return free pages to the system, from the last. A forked child leaves its parent's alone."""
        while self._kept.nbytes > kept_bytes and os.getpid() == self._owner:
            offset, size = self._kept.ranges.pop()
            self._kept.nbytes -= size
            if (left := kept_bytes - self._kept.nbytes) > 0:
                self._kept.add(offset, left)
                offset, size = offset + left, size - left
            self._mapping.madvise(mmap.MADV_REMOVE, offset, size)
            self._holes.add(offset, size)


def _map_privately(address: int, nbytes: int, descriptor: int, offset: int) -> None:
    """Replace a shared mapping with a copy-on-write one of the same pages, which `mmap.mmap` cannot do."""
    remap = ctypes.CDLL(None, use_errno=True).mmap
    remap.restype = ctypes.c_void_p
    remap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
    flags = mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
    if remap(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, offset) != address:
        raise OSError(ctypes.get_errno(), "cannot make a result private before a fork")


class _Forks:
    """Prepares every `SharedMemory` for a fork, and keeps it unchanged until the fork is over."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._memories: weakref.WeakSet[SharedMemory] = weakref.WeakSet()
        self._held: list[SharedMemory] = []

    def add(self, memory: SharedMemory) -> None:
        with self._lock:
            self._memories.add(memory)

    def before(self) -> None:
        self._lock.acquire()
        for memory in list(self._memories):
            self._held.append(memory)
            memory.before_fork()

    def after(self) -> None:
        while self._held:
            self._held.pop().after_fork()
        self._lock.release()


_FORKS = _Forks()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_FORKS.before, after_in_parent=_FORKS.after, after_in_child=_FORKS.after)
