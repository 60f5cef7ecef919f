"""A device's budget, and the pool of buffers that it pays for.

Memory is handed out as leases, which return when their last view is dropped. Nothing ever waits for it.
"""

from __future__ import annotations

import collections
import functools
import math
import threading
import time
from typing import TypeAlias

from tensorsift import ResourceExhausted
from tensorsift_kernels.backend import Backend
from tensorsift_kernels.cpu.runtime.memory import HUGE_PAGE_BYTES
from tensorsift_kernels.view import Buffer, DType, Shape, View
from tensorsift_server.telemetry.trace import TRACE

OBJECT_BYTES = 512  # What the Python objects around a buffer take.
MAX_GRANULE_BYTES = 32 << 20
IDLE_SECONDS = 10.0  # A buffer that nothing has wanted for this long goes back to the system.
RETRY_SECONDS = 0.05

#: A call's `Trace.held`, or None for memory that belongs to no one call.
_Owner: TypeAlias = dict[str, int] | None
_Returned: TypeAlias = collections.deque[tuple[Buffer | None, int, _Owner]]


@functools.lru_cache(4096)
def size_class(nbytes: int) -> int:
    """What the budget takes for a buffer: sixteen sizes to each doubling, and whole huge pages."""
    nbytes += OBJECT_BYTES if nbytes < HUGE_PAGE_BYTES // 2 else 0
    granule = max(256, 1 << max(0, nbytes.bit_length() - 5))
    if nbytes > HUGE_PAGE_BYTES:
        granule = min(max(granule, HUGE_PAGE_BYTES), MAX_GRANULE_BYTES)
    return nbytes + -nbytes % granule


class Lease:
    """A buffer on loan from an arena, or with no buffer, just a charge on its budget."""

    __slots__ = ("_owner", "_returned", "address", "block", "capacity")

    def __init__(
        self, returned: _Returned, block: Buffer | None, capacity: int, owner: _Owner = None
    ) -> None:
        self._returned = returned
        self._owner = owner
        self.block = block
        self.capacity = capacity
        self.address = block.address if block else 0

    def __del__(self) -> None:
        # This may run anywhere, even while this thread holds the arena's lock.
        self._returned.append((self.block, self.capacity, self._owner))


class _Unpooled(Lease):
    """A GPU's driver has its own pool, which knows the streams that still use a buffer."""

    __slots__ = ()

    def __del__(self) -> None:
        self._returned.append((None, self.capacity, self._owner))


class CachingAllocator:
    """The `Allocator` of one device. Any thread may use it."""

    def __init__(self, backend: Backend, limit: int) -> None:
        self.limit = limit
        #: The bytes of stored tensors, and all of `used` that they account for, which waiting will not free.
        #: The store keeps both.
        self.stored = self.retained = 0
        #: The most that was ever in use.
        self.peak = 0
        self._backend = backend
        self._lease = Lease if backend.name == "cpu" else _Unpooled
        self._lock = threading.Lock()
        self._used = self._pooled = 0
        self._returned: _Returned = collections.deque()
        #: By capacity: idle buffers and when each came back, oldest first.
        self._idle: dict[int, collections.deque[tuple[Buffer, float]]] = collections.defaultdict(
            collections.deque
        )

    @property
    def used(self) -> int:
        with self._lock:
            self._collect()
            return self._used

    @property
    def pooled(self) -> int:
        """Idle buffers, which give way to anything else."""
        return self._pooled

    def room(self) -> int:
        return self.limit - self.used

    def empty(self, dtype: DType, shape: Shape) -> View:
        return View(self.lease(math.prod(shape) * dtype.size), dtype, shape)

    def lease(self, nbytes: int, overdraft: int = 0) -> Lease:
        capacity, owner, name = size_class(nbytes), TRACE.get().held, self._backend.name
        with self._lock:
            if self._returned:
                self._collect()
            if idle := self._idle.get(capacity):  # It is paid for already.
                self._pooled -= capacity
                self._used += capacity
                if self._used > self.peak:
                    self.peak = self._used
                owner[name] = owner.get(name, 0) + capacity
                return Lease(self._returned, idle.pop()[0], capacity, owner)
            self._take(capacity, overdraft, owner)
        try:
            return self._lease(self._returned, self._backend.allocate(capacity), capacity, owner)
        except BaseException as error:
            self._returned.append((None, capacity, owner))
            if isinstance(error, MemoryError):
                message = f"{name} has no {capacity:,} bytes to give, although the budget has"
                raise ResourceExhausted("MEMORY_FULL", message) from None
            raise

    def charge(self, nbytes: int, overdraft: int = 0, is_shared: bool = False) -> Lease:
        """Count memory that something else has allocated. It may pass the limit by `overdraft`.

        The running call is its owner, unless it `is_shared`.
        """
        owner = None if is_shared else TRACE.get().held
        with self._lock:
            if self._returned:
                self._collect()
            self._take(nbytes, overdraft, owner)
        return Lease(self._returned, None, nbytes, owner)

    def check_possible(self, nbytes: int) -> None:
        """Refuse at once what would not fit even if every other call had ended."""
        if nbytes and self.retained + nbytes > self.limit:
            raise self._refusal(nbytes, 0, 0)

    def grow(self, lease: Lease, nbytes: int) -> bool:
        """Lengthen a lease that nothing is reading, to whole huge pages. False if that would take a copy."""
        assert lease.block
        capacity = nbytes + -nbytes % HUGE_PAGE_BYTES
        if lease.capacity < HUGE_PAGE_BYTES:
            return False
        extra = self.charge(capacity - lease.capacity)
        if not self._backend.resize(lease.block, capacity):
            return False
        lease.address, lease.capacity, extra.capacity = lease.block.address, capacity, 0
        return True

    def trim(self) -> None:
        """Free the buffers that have been idle for long."""
        with self._lock:
            self._collect()
            stale = time.monotonic() - IDLE_SECONDS
            for capacity, idle in list(self._idle.items()):
                while idle and idle[0][1] < stale:
                    idle.popleft()
                    self._pooled -= capacity
                if not idle:
                    del self._idle[capacity]

    def _collect(self) -> None:
        now = time.monotonic()
        while self._returned:
            block, capacity, owner = self._returned.popleft()
            self._used -= capacity
            if owner:
                owner[self._backend.name] -= capacity
            if block and self._used + self._pooled + capacity <= self.limit:
                self._idle[capacity].append((block, now))
                self._pooled += capacity

    def _take(self, nbytes: int, overdraft: int, owner: _Owner) -> None:
        used, held = self._used + nbytes, owner.get(self._backend.name, 0) if owner else 0
        if used > self.limit + overdraft:
            raise self._refusal(nbytes, held, overdraft)
        if owner is not None:
            owner[self._backend.name] = held + nbytes
        self._used = used
        if used > self.peak:
            self.peak = used
        if used + self._pooled > self.limit:
            for capacity in sorted(self._idle, reverse=True):
                idle = self._idle[capacity]
                while idle and used + self._pooled > self.limit:
                    idle.popleft()
                    self._pooled -= capacity

    def _refusal(self, nbytes: int, held: int, overdraft: int) -> ResourceExhausted:
        """Only a call that would fit beside the stored tensors, with all that it `held`, may try again."""
        needed, most = held + nbytes, self.limit + overdraft
        name = self._backend.name
        sizes = f"the call needs at least {needed:,} bytes of {name}, whose budget is {self.limit:,}"
        if needed > most:
            advice = "so it can never fit; ask for less, or raise the server's --memory"
        elif self.retained + needed > most:
            advice = "and stored tensors leave too little; ask for less, delete some, or raise --memory"
        else:
            advice = "and other calls are using it; try again"
            return ResourceExhausted("MEMORY_FULL", f"{sizes}, {advice}", RETRY_SECONDS)
        return ResourceExhausted("MEMORY_FULL", f"{sizes}, {advice}")
