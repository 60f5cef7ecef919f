"""Batches the searches that queue up on one table into one scan.

A scan for one query is bound by memory bandwidth, so further queries cost little. A search that finds its
table idle starts at once. Searches share a scan whatever their masks, boosts and versions of the table.
"""

import asyncio
import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from tensorsift import ResourceExhausted
from tensorsift_server.device.allocator import CachingAllocator
from tensorsift_server.device.device import INLINE_BYTES, Device, to_completion
from tensorsift_server.device.scheduler import SLICE, class_of
from tensorsift_server.errors import clear_frames
from tensorsift_server.execute.search import Search, search_together
from tensorsift_server.ir.context import Context, Scan
from tensorsift_server.store.latches import ReaderGroup
from tensorsift_server.telemetry.trace import TRACE, Trace

MAX_QUERIES = 128  # Beyond this a scan is bound by arithmetic, and merging only adds latency.
MAX_K = 1024
#: The rows of a sparser mask take less time to read alone than its query adds to a scan of them all. So it
#: shares a scan only with searches under the same mask.
SPARSE_DENSITY = 1 / 64
#: Tables share a scan if their lengths differ by less than one part in this many. Each scores its rest alone.
LENGTH_PARTS = 64


@dataclass(eq=False)
class _Batch:
    """Scans that will run as one."""

    #: The length of the first search's table.
    length: int
    searches: list[Search] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)
    queries: int = 0
    started: bool = False
    #: How many of its callers have been cancelled since it started.
    abandoned: int = 0
    task: asyncio.Task[bool] = field(init=False)

    def admits(self, scan: Scan) -> bool:
        spread = abs(scan.table.shape[0] - self.length)
        is_alike = not spread or spread * LENGTH_PARTS < self.length - 2 * MAX_K
        return is_alike and not self.started and self.queries + scan.queries.shape[0] <= MAX_QUERIES


class ScanBatcher:
    """Runs the scans of one device. Not thread-safe: use it from the event loop."""

    def __init__(self, device: Device, host: CachingAllocator) -> None:
        self._device, self._host = device, host
        #: For each kind of scan, the batch that was opened last and has not finished.
        self._latest: dict[Hashable, _Batch] = {}

    async def run(self, search: Search) -> None:
        """Fill the scan's outputs, in a batch with other callers' scans if that is possible."""
        scan = search.scan
        (count, k), table, (group,) = scan.values.shape, scan.table, scan.groups
        if not count * k:
            return
        if count > MAX_QUERIES // 2 or k > MAX_K or table.nbytes <= INLINE_BYTES:
            return await self._search([search])
        sparse_mask = group.density < SPARSE_DENSITY and group.mask and (group.mask.buffer, group.mask.offset)
        key: Any = table.buffer, table.shape[1], sparse_mask, scan.metric, scan.largest
        batch = self._latest.get(key)
        if batch is None or not batch.admits(scan):
            ahead, batch = batch.task if batch else None, _Batch(table.shape[0])
            batch.task = asyncio.create_task(self._run_after(key, batch, ahead))
            self._latest[key] = batch
        batch.searches.append(search)
        batch.queries += count
        batch.traces.append(trace := TRACE.get())
        trace.enter("queue")
        if search.reader:  # The scans ahead must be able to pass a commit that waits for this call.
            search.reader.suspend(max(SLICE + 1, class_of(table.nbytes * count)))
        try:
            has_run = await asyncio.shield(batch.task)
        except asyncio.CancelledError:
            if batch.started:  # The scan reads this caller's snapshot, which must outlast it.
                batch.abandoned += 1
                if batch.abandoned == len(batch.searches):
                    batch.task.cancel()
                await to_completion(asyncio.wait([batch.task]))
            else:
                batch.searches = [other for other in batch.searches if other is not search]
            raise
        if not has_run:
            await self._search([search])

    async def _run_after(self, key: Hashable, batch: _Batch, ahead: asyncio.Task[bool] | None) -> bool:
        """Run the batch, and return False if it was refused."""
        try:
            if ahead:
                await asyncio.wait([ahead])
            batch.started = True
            for trace in batch.traces:
                trace.enter("run")
            if batch.searches:
                await self._search(batch.searches)
            return True
        except ResourceExhausted as error:
            clear_frames(error)
            return False
        finally:
            batch.searches = []
            if self._latest.get(key) is batch:
                del self._latest[key]
            del batch  # Its task keeps a cancellation's traceback, and so this frame.

    async def _search(self, searches: list[Search]) -> None:
        device, readers = self._device, [search.reader for search in searches if search.reader]
        traffic = searches[0].scan.table.nbytes * sum(search.scan.queries.shape[0] for search in searches)
        if any(reader.images for reader in readers):
            traffic += INLINE_BYTES
        cx = Context(device.backend, device.memory, self._host)
        await device.run(
            functools.partial(search_together, cx, searches), traffic, cx.launch, ReaderGroup(readers)
        )
