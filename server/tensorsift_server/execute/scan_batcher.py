"""Batches the searches that queue up on one table into one scan.

A scan for one query is bound by memory bandwidth, so further queries cost little. A search that finds its
table idle starts at once. A score's bits do not depend on the batch, and the answer for k is a prefix of
that for any larger k, so each caller gets exactly what it would have got alone.
"""

import asyncio
import functools
import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field

from tensorsift import ResourceExhausted
from tensorsift_kernels import counters
from tensorsift_kernels.launch import Cancelled, Launch
from tensorsift_kernels.view import INT64, View
from tensorsift_server.device.device import INLINE_BYTES, Device, to_completion
from tensorsift_server.ir.context import Scan
from tensorsift_server.telemetry.trace import TRACE, Trace

MAX_QUERIES = 128  # Beyond this a scan is bound by arithmetic, and merging only adds latency.
MAX_K = 1024


@dataclass(eq=False)
class _Batch:
    """Scans that will run as one."""

    launch: Launch
    scans: list[Scan] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)
    queries: int = 0
    started: bool = False
    #: How many of its callers have been cancelled since it started.
    abandoned: int = 0
    task: asyncio.Task[None] = field(init=False)


class ScanBatcher:
    """Runs the scans of one device. Not thread-safe: use it from the event loop."""

    def __init__(self, device: Device) -> None:
        self._device = device
        #: For each kind of scan, the batch that was opened last and has not finished.
        self._latest: dict[Hashable, _Batch] = {}

    async def run(self, scan: Scan, launch: Launch) -> None:
        """Fill the scan's outputs, in a batch with other callers' scans if that is possible."""
        count, k = scan.values.shape
        if not count * k:
            return
        own_masks = scan.mask is not None and count > 1 and scan.mask.strides[0] != 0
        if count > MAX_QUERIES // 2 or k > MAX_K or own_masks or scan.table.nbytes <= INLINE_BYTES:
            return await self._search([scan], launch)
        # Scans merge only under one mask: a sparse mask is fast because it skips rows.
        key = (_identity(scan.table), scan.mask and scan.mask.address, scan.metric, scan.largest)
        batch = self._latest.get(key)
        if batch is None or batch.started or batch.queries + count > MAX_QUERIES:
            ahead, batch = batch.task if batch else None, _Batch(Launch(self._device.memory))
            batch.task = asyncio.create_task(self._run_after(key, batch, ahead))
            self._latest[key] = batch
        batch.scans.append(scan)
        batch.queries += count
        batch.traces.append(trace := TRACE.get())
        trace.enter("queue")
        try:
            await asyncio.shield(batch.task)
        except asyncio.CancelledError:
            if batch.started:  # The scan reads this caller's snapshot, so the locks must outlast it.
                batch.abandoned += 1
                if batch.abandoned == len(batch.scans):
                    batch.launch.cancel()
                await to_completion(asyncio.wait([batch.task]))
            else:
                batch.scans = [other for other in batch.scans if other is not scan]
            raise
        except ResourceExhausted:
            await self._search([scan], launch)

    async def _run_after(self, key: Hashable, batch: _Batch, ahead: asyncio.Task[None] | None) -> None:
        try:
            if ahead:
                await asyncio.wait([ahead])
            batch.started = True
            for trace in batch.traces:
                trace.enter("run")
            if batch.scans:
                await self._search(batch.scans, batch.launch)
        except Cancelled:
            pass
        finally:
            batch.scans = []
            if self._latest.get(key) is batch:
                del self._latest[key]

    async def _search(self, scans: list[Scan], launch: Launch) -> None:
        traffic = scans[0].table.nbytes * sum(scan.queries.shape[0] for scan in scans)
        await self._device.run(functools.partial(self._search_together, scans, launch), traffic, launch)

    def _search_together(self, scans: list[Scan], launch: Launch) -> None:
        backend, empty, first = self._device.backend, launch.alloc.empty, scans[0]
        if len(scans) == 1:
            return backend.search(launch, *first)
        counters.count("scan.merged", len(scans))
        counts = [scan.queries.shape[0] for scan in scans]
        *starts, total = itertools.accumulate(counts, initial=0)
        queries = empty(first.queries.dtype, (total, first.queries.shape[1]))
        for scan, start, count in zip(scans, starts, counts, strict=True):
            backend.copy(launch, scan.queries, queries.sliced(0, start, count))
        shape = (total, max(scan.values.shape[1] for scan in scans))
        values, indices = empty(first.values.dtype, shape), empty(INT64, shape)
        mask = first.mask and first.mask.sliced(0, 0, 1).broadcast_to((total, first.table.shape[0]))
        backend.search(launch, first.table, queries, first.metric, first.largest, values, indices, mask)
        for scan, start, count in zip(scans, starts, counts, strict=True):
            for merged, own in ((values, scan.values), (indices, scan.indices)):
                backend.copy(launch, merged.sliced(0, start, count).sliced(1, 0, own.shape[1]), own)


def _identity(view: View) -> tuple[Hashable, ...]:
    return view.address, view.dtype, view.shape
