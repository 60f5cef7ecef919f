"""Writes and deletes segments, keeping their files consistent with their rows in the database."""

import asyncio
import contextlib
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from tensorsift import Error
from tensorsift_kernels.backend import DeviceError
from tensorsift_server.device.device import Device
from tensorsift_server.store.disk import errors
from tensorsift_server.store.disk.data_dir import DataDir
from tensorsift_server.store.disk.database import Database
from tensorsift_server.store.disk.segments import DELETED_AT_ONCE, PendingSegment, Segment, SegmentRange

_Result = TypeVar("_Result")

FILE_THREADS = 8


@dataclass(eq=False, slots=True)
class Chain:
    """The sequence of segments that holds a name's current version."""

    id: str
    #: The number of its last segment.
    last: int
    #: The sum of the segments' replay costs, from the latest whole one.
    replay_cost: int = 0


class SegmentStore:
    """Segment I/O, which it runs on a thread pool. Not thread-safe: use it from the event loop."""

    def __init__(self, data_dir: DataDir, database: Database) -> None:
        self.data_dir = data_dir
        self._database = database
        self._threads = ThreadPoolExecutor(FILE_THREADS, "files")

    async def run(
        self, job: Callable[..., _Result], *arguments: Any, device: Device | None = None
    ) -> _Result:
        """Run a blocking job on files or on the memory of `device`, and translate its failure."""
        try:
            return await asyncio.wrap_future(self._threads.submit(job, *arguments))
        except OSError as failure:
            raise errors.refused(failure) from None
        except DeviceError as failure:
            assert device
            raise device.error_for(failure) from None

    @contextlib.asynccontextmanager
    async def adding(
        self, pending_segments: Iterable[PendingSegment] = ()
    ) -> AsyncIterator[list[Segment | PendingSegment]]:
        """Write and sync the files of these segments, and yield the segments for the block to insert.

        The block may append others. If it fails, the files are deleted, unless the write is in doubt.
        """
        segments: list[Segment | PendingSegment] = []
        try:
            for pending in pending_segments:
                if pending.segment.is_inline:
                    segments.append(pending)
                else:
                    segments.append(await self.run(pending.write_file, self.data_dir, device=pending.device))
            yield segments
        except Error as error:
            if error.reason != "WRITE_IN_DOUBT":
                await self.remove(segment.file for segment in segments if isinstance(segment, Segment))
            raise

    async def drop(
        self, ranges: Sequence[SegmentRange], first_batch: Sequence[list[str | None]] | None = None
    ) -> None:
        """Delete unused segments and their files, a batch at a time.

        `first_batch` is the result of a `delete_batch` that the caller has already committed. Failures are
        ignored, since the next start deletes what is left.
        """
        with contextlib.suppress(Error):
            while ranges:
                if first_batch is None:
                    first_batch = await self._database.write(lambda db: delete_batch(db, ranges), frees=True)  # noqa: B023
                await self.remove(file for files in first_batch for file in files)
                ranges = [
                    segment_range
                    for segment_range, files in zip(ranges, first_batch, strict=True)
                    if len(files) == DELETED_AT_ONCE
                ]
                first_batch = None

    async def remove(self, files: Iterable[str | None]) -> None:
        if names := list(filter(None, files)):
            await self.run(self.data_dir.remove, names)

    def close(self) -> None:
        self._threads.shutdown()


def delete_batch(db: sqlite3.Connection, ranges: Sequence[SegmentRange]) -> list[list[str | None]]:
    return [segment_range.delete_batch(db) for segment_range in ranges]
