"""A caching allocator that enforces a device's memory budget.

Memory is handed out as leases, which are freed when their last view is dropped. An allocation that does not
fit is refused, and never waits.
"""

from __future__ import annotations

import collections
import functools
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeAlias, cast

from tensorsift import ResourceExhausted
from tensorsift_kernels import counters
from tensorsift_kernels.backend import Backend
from tensorsift_kernels.cpu.runtime.memory import HUGE_PAGE_BYTES
from tensorsift_kernels.view import Buffer, DType, Shape, View
from tensorsift_server.ir.derived import DerivedStructure
from tensorsift_server.telemetry.trace import TRACE

OBJECT_BYTES = 512  # The memory of a buffer's Python objects.
MAX_GRANULE_BYTES = 32 << 20
IDLE_SECONDS = 10.0  # A cached buffer that is unused for this long is freed.
RETRY_SECONDS = 0.05

#: A call's `Trace.held`, or None for memory that belongs to no one call.
_Owner: TypeAlias = dict[str, int] | None
_Returned: TypeAlias = collections.deque[tuple[Buffer | None, int, _Owner]]


@functools.lru_cache(4096)
def size_class(nbytes: int) -> int:
    """The budget's charge for a buffer. There are sixteen sizes to each doubling, or whole huge pages."""
    nbytes += OBJECT_BYTES if nbytes < HUGE_PAGE_BYTES // 2 else 0
    granule = max(256, 1 << max(0, nbytes.bit_length() - 5))
    if nbytes > HUGE_PAGE_BYTES:
        granule = min(max(granule, HUGE_PAGE_BYTES), MAX_GRANULE_BYTES)
    return nbytes + -nbytes % granule


def tight_capacity(nbytes: int) -> int:
    """The charge for a buffer that is to be stored, and so gains nothing from a size that can be reused."""
    return nbytes + -nbytes % HUGE_PAGE_BYTES if nbytes > HUGE_PAGE_BYTES else size_class(nbytes)


class FullOfTensors(ResourceExhausted):
    """A refusal of what would fit the budget, were it not for the stored tensors."""


class FullOfImages(ResourceExhausted):
    """A refusal of what would fit the budget, were it not for readers' before-images."""


class Lease:
    """A charge on an allocator's budget, usually with a buffer. Dropping it returns both."""

    __slots__ = ("_owner", "_returned", "address", "block", "capacity")

    def __init__(
        self, returned: _Returned, block: Buffer | None, capacity: int, owner: _Owner = None
    ) -> None:
        self._returned = returned
        self._owner = owner
        self.block = block
        self.capacity = capacity
        self.address = block.address if block else 0

    def split(self, nbytes: int) -> Lease:
        """Move up to `nbytes` of the charge to a new lease, which has no buffer."""
        nbytes = min(nbytes, self.capacity)
        self.capacity -= nbytes
        return Lease(self._returned, None, nbytes, self._owner)

    def __del__(self) -> None:
        # This may run anywhere, even while this thread holds the allocator's lock.
        self._returned.append((self.block, self.capacity, self._owner))


class _Uncached(Lease):
    """A lease whose buffer is not cached. A GPU's driver caches it, and knows which streams still use it."""

    __slots__ = ()

    def __del__(self) -> None:
        self._returned.append((None, self.capacity, self._owner))


class CachingAllocator:
    """One device's `Allocator`. It caches freed buffers by size class, within the budget. Thread-safe."""

    def __init__(self, backend: Backend, limit: int) -> None:
        self.limit = limit
        #: The stored tensors' data, and their whole share of `used`, which no amount of waiting frees.
        #: The store updates both.
        self.stored = self.retained = 0
        #: The highest value of `used`.
        self.peak = 0
        self._backend = backend
        self._lease = Lease if backend.name == "cpu" else _Uncached
        self._lock = threading.Lock()
        self._used = self._cached = 0
        self._images = {backend.name: 0}  # The owner of every before-image.
        self._derived = {backend.name: 0}  # The same for derived structures.
        self._evictable: weakref.WeakSet[DerivedStructure] = weakref.WeakSet()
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
    def cached(self) -> int:
        """The bytes of cached buffers, which are freed whenever an allocation needs the room."""
        return self._cached

    @property
    def images(self) -> int:
        """The part of `used` that is before-images, or is reserved for them."""
        return self._images[self._backend.name]

    @property
    def derived(self) -> int:
        """The part of `used` that is derived structures, which are evicted whenever the room is needed."""
        return self._derived[self._backend.name]

    def by_use(self) -> dict[str, int]:
        """The parts of `used`, and then the cached buffers."""
        used, stored, images, derived = self.used, self.stored, self.images, self.derived
        working = max(0, used - stored - images - derived)
        return {
            "stored": stored,
            "working": working,
            "images": images,
            "derived": derived,
            "pooled": self.cached,
        }

    def room(self) -> int:
        return self.limit - self.used + self.derived

    def may_evict(self, structure: DerivedStructure) -> None:
        """Take note of a structure whose memory is from `Evictable`."""
        with self._lock:
            self._evictable.add(structure)

    def empty(self, dtype: DType, shape: Shape) -> View:
        return View(self.lease(math.prod(shape) * dtype.size), dtype, shape)

    def empty_to_store(self, dtype: DType, shape: Shape) -> View:
        """As `empty`, but charged as tightly as any tensor of that size, so that a backup fits again."""
        return View(self.lease(math.prod(shape) * dtype.size, sized=tight_capacity), dtype, shape)

    def lease(
        self,
        nbytes: int,
        overdraft: int = 0,
        sized: Callable[[int], int] = size_class,
        is_derived: bool = False,
    ) -> Lease:
        capacity, name = sized(nbytes), self._backend.name
        owner = self._derived if is_derived else TRACE.get().held
        with self._lock:
            if self._returned:
                self._collect()
            if idle := self._idle.get(capacity):  # The budget already counts it.
                counters.count("allocator.reused")
                self._cached -= capacity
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
        """Count memory that was allocated elsewhere. The total may exceed the limit by `overdraft`.

        It is attributed to the running call, unless `is_shared`.
        """
        return self._charge(nbytes, overdraft, None if is_shared else TRACE.get().held)

    def _charge(self, nbytes: int, overdraft: int, owner: _Owner) -> Lease:
        with self._lock:
            if self._returned:
                self._collect()
            self._take(nbytes, overdraft, owner)
        return Lease(self._returned, None, nbytes, owner)

    def charge_images(self, nbytes: int, headroom: int) -> Lease:
        """Count before-images, unless that would leave less than `headroom`."""
        with self._lock:
            self._collect()
            self._evict(nbytes + headroom, 0)
            if self._used + nbytes + headroom > self.limit and (headroom or self.images):
                raise self._images_refusal(f"the write would add {nbytes:,} bytes")
            self._take(nbytes, 0, None)
            self._images[self._backend.name] += nbytes
        return Lease(self._returned, None, nbytes, self._images)

    def check_possible(self, nbytes: int) -> None:
        """Refuse at once what would not fit even if every other call had ended."""
        if nbytes and self.retained + nbytes > self.limit:
            raise self._refusal(nbytes, 0, 0)

    def can_grow(self, lease: Lease) -> bool:
        """Whether a lease is of the kind whose pages can be remapped."""
        return self._backend.name == "cpu" and lease.capacity >= HUGE_PAGE_BYTES

    def grow(self, lease: Lease, nbytes: int, is_derived: bool = False) -> None:
        """Lengthen such a lease to whole huge pages, if the system can. Nothing may be reading it."""
        assert lease.block
        capacity, owner = tight_capacity(nbytes), self._derived if is_derived else TRACE.get().held
        extra = self._charge(capacity - lease.capacity, 0, owner)
        if self._backend.resize(lease.block, capacity):
            counters.count("allocator.remapped")
            lease.address, lease.capacity, extra.capacity = lease.block.address, capacity, 0

    def shrunk_capacity(self, lease: Lease, nbytes: int) -> int:
        """The capacity that `shrink` would leave."""
        return max(tight_capacity(nbytes), HUGE_PAGE_BYTES) if self.can_grow(lease) else lease.capacity

    def shrink(self, lease: Lease, nbytes: int) -> None:
        """Free the whole huge pages of a lease after `nbytes`, which nothing reads any more."""
        assert lease.block
        capacity = self.shrunk_capacity(lease, nbytes)
        if capacity < lease.capacity and self._backend.shrink(lease.block, capacity):
            counters.count("allocator.shrunk")
            lease.split(lease.capacity - capacity)

    def trim(self) -> None:
        """Free the buffers that have been idle for long."""
        with self._lock:
            self._collect()
            stale = time.monotonic() - IDLE_SECONDS
            for capacity, idle in list(self._idle.items()):
                while idle and idle[0][1] < stale:
                    idle.popleft()
                    self._cached -= capacity
                if not idle:
                    del self._idle[capacity]

    def _collect(self) -> None:
        now = time.monotonic()
        while self._returned:
            block, capacity, owner = self._returned.popleft()
            self._used -= capacity
            if owner:
                owner[self._backend.name] -= capacity
            if block and self._used + self._cached + capacity <= self.limit:
                self._idle[capacity].append((block, now))
                self._cached += capacity

    def _evict(self, nbytes: int, overdraft: int) -> None:
        """Evict structures, largest first, until so many more bytes fit, unless they never would."""
        if self.limit < self._used + nbytes <= self.limit + overdraft + self.derived:
            for structure in sorted(self._evictable, key=_negative_size):
                if self._used + nbytes > self.limit and structure.memory:
                    counters.count("derived.evicted")
                    structure.evict()
                    self._collect()

    def _take(self, nbytes: int, overdraft: int, owner: _Owner) -> None:
        if self._used + nbytes > self.limit:
            self._evict(nbytes, overdraft)
        used, held = self._used + nbytes, owner.get(self._backend.name, 0) if owner else 0
        if used > self.limit + overdraft:
            raise self._refusal(nbytes, held, overdraft)
        if owner is not None:
            owner[self._backend.name] = held + nbytes
        self._used = used
        if used > self.peak:
            self.peak = used
        if used + self._cached > self.limit:
            for capacity in sorted(self._idle, reverse=True):
                idle = self._idle[capacity]
                while idle and used + self._cached > self.limit:
                    idle.popleft()
                    self._cached -= capacity

    def _refusal(self, nbytes: int, held: int, overdraft: int) -> ResourceExhausted:
        """The error for a full budget. It invites a retry only if the call fits beside stored tensors."""
        needed, ceiling = held + nbytes, self.limit + overdraft
        name = self._backend.name
        sizes = f"the call needs at least {needed:,} bytes of {name}, whose budget is {self.limit:,}"
        if needed > ceiling:
            advice = "so it can never fit; ask for less, or raise the server's --memory"
            return ResourceExhausted("MEMORY_FULL", f"{sizes}, {advice}")
        if self.retained + needed > ceiling:
            advice = "and stored tensors leave too little; ask for less, delete some, or raise --memory"
            return FullOfTensors("MEMORY_FULL", f"{sizes}, {advice}")
        if self._used - self.images + nbytes <= ceiling:
            return self._images_refusal(sizes)
        return ResourceExhausted(
            "MEMORY_FULL", f"{sizes}, and other calls are using it; try again", RETRY_SECONDS
        )

    def _images_refusal(self, sizes: str) -> FullOfImages:
        cause = f"downloads and searches in progress keep {self.images:,} bytes of overwritten rows"
        return FullOfImages("MEMORY_FULL", f"{sizes}, and {cause}; try again when they end", RETRY_SECONDS)


def _negative_size(structure: DerivedStructure) -> int:
    return -memory.nbytes if (memory := structure.memory) else 0


class Evictable:
    """The `DerivedAllocator`."""

    def __init__(self, memory: CachingAllocator) -> None:
        self._memory = memory
        self.room = memory.room

    def empty(self, dtype: DType, shape: Shape) -> View:
        return View(self._memory.lease(math.prod(shape) * dtype.size, is_derived=True), dtype, shape)

    def lengthened(self, view: View, shape: Shape) -> View | None:
        memory, lease, nbytes = self._memory, cast(Lease, view.buffer), math.prod(shape) * view.dtype.size
        extra = tight_capacity(nbytes) - lease.capacity
        if nbytes > lease.capacity and memory.can_grow(lease) and extra <= memory.limit - memory.used:
            memory.grow(lease, nbytes, is_derived=True)
        return View(lease, view.dtype, shape) if nbytes <= lease.capacity else None


class Overdrawn:
    """An `Allocator` for the bounded scratch of work that must not fail. It may exceed the budget."""

    def __init__(self, memory: CachingAllocator) -> None:
        self._memory = memory
        self.room = memory.room

    def empty(self, dtype: DType, shape: Shape) -> View:
        return View(self._memory.lease(math.prod(shape) * dtype.size, sys.maxsize), dtype, shape)
