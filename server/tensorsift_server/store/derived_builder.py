"""Builds derived structures in the background, one at a time, for the calls that have gone without them."""

import asyncio
import contextvars
import functools
import logging

from tensorsift import Error
from tensorsift_kernels import counters
from tensorsift_server.device.allocator import Evictable, size_class
from tensorsift_server.device.scheduler import EXPRESS_BYTES
from tensorsift_server.errors import clear_frames, quoted
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.derived import DerivedStructure
from tensorsift_server.store.store import Store

log = logging.getLogger(__name__)

#: A structure may take at most one part in this many of the free memory, so that it is not soon evicted.
ROOM_PARTS = 2


class DerivedBuilder:
    """Not thread-safe: use it from the event loop.

    Each step of a build is a short read of the tensor's current version, so commits wait for at most one.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        #: The names and kinds to build, in order. The first is under way.
        self._queue: dict[tuple[str, type[DerivedStructure]], None] = {}
        self._task: asyncio.Task[None] | None = None
        self.step_bytes = EXPRESS_BYTES

    def request(self, name: str, kind: type[DerivedStructure]) -> None:
        self._queue[name, kind] = None
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._build_all(), context=contextvars.Context())

    async def _build_all(self) -> None:
        while self._queue:
            name, kind = request = next(iter(self._queue))
            try:
                await self._build(name, kind)
            except Exception as failure:
                if not isinstance(failure, Error):  # Such as a name that has gone, or a budget that is full.
                    log.warning("could not build the %s of %s: %r", kind.kind, quoted(name), failure)
                clear_frames(failure)
            finally:
                del self._queue[request]

    async def _build(self, name: str, kind: type[DerivedStructure]) -> None:
        entry = self._store.catalogue.get(name)
        device, view, old = entry.device, entry.view, entry.derived.get(kind.kind)
        if old and old.is_ready and not old.is_worn:
            return
        nbytes, memory = kind.bytes_for(view, device.backend), device.memory
        if old:
            old.evict()
        if not nbytes or ROOM_PARTS * size_class(nbytes) > memory.limit - memory.used:
            return
        own = Context(device.backend, Evictable(memory), self._store.host)
        structure = await device.run(
            functools.partial(kind, own, view), max(nbytes, EXPRESS_BYTES), own.launch
        )
        del entry, view  # A tensor that is replaced meanwhile can be freed.
        memory.may_evict(structure)
        try:
            async with self._store.read(name) as entry:
                goes_on = entry.device is device and self._store.attach_derived(entry, structure)
            cx = Context(device.backend, memory, self._store.host)
            while goes_on and not structure.is_built:
                async with self._store.read(name) as entry:
                    step = functools.partial(structure.build, cx, entry.view, self.step_bytes)
                    goes_on = entry.derived.get(kind.kind) is structure
                    goes_on = goes_on and await device.run(step, EXPRESS_BYTES, cx.launch)
        finally:
            counters.count("derived.built", structure.is_built)
            if not structure.is_built:
                structure.evict()
