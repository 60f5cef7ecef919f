"""Adds pieces to the disk, and takes them off it."""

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
from tensorsift_server.store.disk.data_dir import Folder
from tensorsift_server.store.disk.database import Database
from tensorsift_server.store.disk.segments import DROPPED_AT_ONCE, PendingSegment, Segment, SegmentRange

_Result = TypeVar("_Result")

FILE_THREADS = 8


@dataclass(eq=False, slots=True)
class Chain:
    """The pieces of a name's current version."""

    id: str
    last: int
    #: The sum of their weights, from the latest whole one.
    weight: int = 0


class SegmentStore:
    """For the event loop's thread alone. It waits for the disk on other threads."""

    def __init__(self, folder: Folder, database: Database) -> None:
        self.folder = folder
        self._database = database
        self._threads = ThreadPoolExecutor(FILE_THREADS, "files")

    async def run(
        self, job: Callable[..., _Result], *arguments: Any, device: Device | None = None
    ) -> _Result:
        """Run a job that uses files, or the memory of `device`."""
        try:
            return await asyncio.wrap_future(self._threads.submit(job, *arguments))
        except OSError as failure:
            raise errors.refused(failure) from None
        except DeviceError as failure:
            assert device
            raise device.error_for(failure) from None

    @contextlib.asynccontextmanager
    async def adding(
        self, drafts: Iterable[PendingSegment] = ()
    ) -> AsyncIterator[list[Segment | PendingSegment]]:
        """The pieces, with their files synced, for the body to insert. If it fails, the files go."""
        pieces: list[Segment | PendingSegment] = []
        try:
            for draft in drafts:
                if draft.piece.is_inline:
                    pieces.append(draft)
                else:
                    pieces.append(await self.run(draft.in_file, self.folder, device=draft.device))
            yield pieces
        except Error as error:
            if error.reason != "WRITE_IN_DOUBT":
                await self.remove(piece.file for piece in pieces if isinstance(piece, Segment))
            raise

    async def drop(
        self, stretches: Sequence[SegmentRange], begun: Sequence[list[str | None]] | None = None
    ) -> None:
        """Delete pieces that nothing refers to, or go on from what a commit's own `drop_some` gave.

        Whatever a failure leaves, the next start deletes.
        """
        with contextlib.suppress(Error):
            while stretches:
                if begun is None:
                    begun = await self._database.write(lambda db: drop_some(db, stretches), frees=True)  # noqa: B023
                await self.remove(file for files in begun for file in files)
                stretches = [
                    one for one, files in zip(stretches, begun, strict=True) if len(files) == DROPPED_AT_ONCE
                ]
                begun = None

    async def remove(self, files: Iterable[str | None]) -> None:
        if names := list(filter(None, files)):
            await self.run(self.folder.remove, names)

    def close(self) -> None:
        self._threads.shutdown()


def drop_some(db: sqlite3.Connection, stretches: Sequence[SegmentRange]) -> list[list[str | None]]:
    return [stretch.drop_some(db) for stretch in stretches]
