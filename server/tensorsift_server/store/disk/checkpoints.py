"""Checkpoints: a long chain of patches is replaced by one whole segment, while reads and writes continue.

The checkpoint is fuzzy: the tensor is copied a step at a time, so the copy may include parts of later
patches. That is harmless: a patch holds final values, reaches memory only after the disk, and is applied
again by every start. If the tensor is shortened meanwhile, zeros stand for the bytes that it lost: they lie
past its end, or a later patch writes them.
"""

import asyncio
import contextlib
import contextvars
import logging
import sqlite3
import time
from collections.abc import Mapping

import numpy as np

from tensorsift import Error, NotFound, Unavailable
from tensorsift._shared.dtypes import Array
from tensorsift_server.errors import quoted
from tensorsift_server.store.disk.database import Database
from tensorsift_server.store.disk.segment_store import Chain, SegmentStore
from tensorsift_server.store.disk.segments import (
    STEP_BYTES,
    Segment,
    SegmentRange,
    SegmentWriter,
    byte_range,
    download,
)
from tensorsift_server.store.journal import EntryReader

log = logging.getLogger(__name__)

#: A checkpoint is due once a chain's replay cost is twice its tensor's size, so that checkpoints write no
#: more than the patches cost. At three times, the tensor's writers wait for it.
DUE, OVERDUE = 2, 3
MIN_TENSOR_BYTES = 256 << 10  # A smaller tensor counts as this size, or every patch would make it due.
MAX_RUNNING = 4
PAUSE_SECONDS = 10.0  # Between a failed checkpoint and the next attempt.


class Checkpoints:
    """Schedules and runs checkpoints in the background. Not thread-safe: use it from the event loop."""

    def __init__(
        self,
        read_entry: EntryReader,
        segment_store: SegmentStore,
        database: Database,
        chains: Mapping[str, Chain],
    ) -> None:
        self._read_entry = read_entry
        self._segment_store = segment_store
        self._database = database
        self._chains = chains
        self._running: dict[Chain, asyncio.Task[None]] = {}
        self._slots = asyncio.Semaphore(MAX_RUNNING)
        #: For each chain whose checkpoint has failed, the monotonic time at which it may be retried.
        self._paused: dict[Chain, float] = {}

    async def before_patch(self, name: str, nbytes: int) -> None:
        """Start a checkpoint if one is due, or wait for one that is overdue.

        Call it under the name's lock, when the tensor in memory, of `nbytes`, has every patch of its chain.
        """
        chain = self._chains[name]
        if chain.replay_cost > OVERDUE * max(nbytes, MIN_TENSOR_BYTES) and chain in self._running:
            await asyncio.wait([self._running[chain]])
        self.start_if_due(name, nbytes)

    def start_if_due(self, name: str, nbytes: int) -> bool:
        """As `before_patch`, without waiting. Returns False if one is due and cannot start yet."""
        chain = self._chains[name]
        if chain.replay_cost > DUE * max(nbytes, MIN_TENSOR_BYTES):
            if chain in self._running or chain in self._paused:
                return False
            work = self._checkpoint(name, chain, Segment(chain.id, chain.last, 0, nbytes), chain.replay_cost)
            # An empty context, so that the work is not added to the trace of the call that started it.
            self._running[chain] = asyncio.create_task(work, context=contextvars.Context())
        return True

    def maintain(self) -> None:
        self._paused = {chain: until for chain, until in self._paused.items() if until > time.monotonic()}

    def close(self) -> None:
        for task in self._running.values():
            task.cancel()

    async def _checkpoint(self, name: str, chain: Chain, whole: Segment, replaced_cost: int) -> None:
        try:
            async with self._slots, self._segment_store.adding() as segments:
                whole = await self._copy(name, chain, whole)
                segments.append(whole)
                replaced = await self._database.write(lambda db: _replace(db, whole))
            chain.replay_cost += whole.replay_cost - replaced_cost
            await self._segment_store.remove(replaced)
            is_current = self._chains.get(name) is chain
            await self._segment_store.drop(
                [SegmentRange(chain.id, 0, whole.number - 1) if is_current else SegmentRange(chain.id)]
            )
        except NotFound:
            pass  # The tensor was replaced or deleted meanwhile.
        except Error as error:
            log.warning("the checkpoint of %s failed, and its patches stay: %s", quoted(name), error)
            self._paused[chain] = time.monotonic() + PAUSE_SECONDS
        finally:
            del self._running[chain]

    async def _copy(self, name: str, chain: Chain, whole: Segment) -> Segment:
        if whole.is_inline:
            return whole.with_data([await self._read(name, chain, 0, whole.size)])
        # A copy that cannot fit would fill the disk, and make other writes fail.
        await self._segment_store.run(self._segment_store.data_dir.check_room, whole.size)
        file = await self._segment_store.run(SegmentWriter, self._segment_store.data_dir, whole)
        try:
            for start in range(0, whole.size, STEP_BYTES):
                part = await self._read(name, chain, start, min(STEP_BYTES, whole.size - start))
                await self._segment_store.run(file.write, part)
            return await self._segment_store.run(file.finish)
        except Error:
            with contextlib.suppress(Error):
                await self._segment_store.run(file.discard)
            raise

    async def _read(self, name: str, chain: Chain, start: int, nbytes: int) -> Array:
        async with self._read_entry(name) as entry:
            if self._chains.get(name) is not chain:
                raise NotFound("NO_SUCH_TENSOR", "it has been replaced")
            device = entry.device
            if device.fault:  # Its memory may lack a patch.
                raise Unavailable("DEVICE_LOST", f"{device.name} has failed")
            left = byte_range(entry.view, min(start, entry.view.nbytes), nbytes)
            part = await self._segment_store.run(download, device, left, device=device)
            return part if len(part) == nbytes else np.pad(part, (0, nbytes - len(part)))


def _replace(db: sqlite3.Connection, whole: Segment) -> list[str | None]:
    """Insert a whole segment in place of the patch with the same number, and return that patch's file."""
    files = SegmentRange(whole.chain, whole.number, whole.number).delete_batch(db)
    whole.insert(db)
    return files
