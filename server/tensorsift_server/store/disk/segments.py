"""A tensor's bytes on disk: a chain of numbered segments, each the whole tensor or a patch of it.

A small segment is stored inline in the database, where it shares the commit's sync. A large one has an
immutable file. The database's table and the error messages call a segment a piece.
"""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from tensorsift._shared.dtypes import Array
from tensorsift_kernels.backend import DeviceError
from tensorsift_kernels.view import View
from tensorsift_server.device.device import Device
from tensorsift_server.ir.dtypes import bytes_of
from tensorsift_server.ir.patch import Patch
from tensorsift_server.store.disk.data_dir import DataDir, open_private

#: The largest inline segments. The database writes each byte twice, while a file takes two more syncs. Whole
#: tensors have the lower limit, because they last, and every start checks the entire database.
INLINE_WHOLE_BYTES, INLINE_PATCH_BYTES = 64 << 10, 1 << 20
STEP_BYTES = 2 << 20  # Small enough to be hashed and copied while in the CPU's cache.
#: A file is synced this often as it is written, since on ext4 a commit's sync waits for other files' writes.
SYNC_BYTES = 32 << 20
#: The fixed cost of loading a segment, as the bytes that could be read in that time.
SEGMENT_OVERHEAD_BYTES = 16 << 10
DELETED_AT_ONCE = 256
POSITION = np.dtype("<i8")


class Segment(NamedTuple):
    """A whole copy of a tensor, or one patch: a row of the table `pieces`."""

    chain: str
    number: int
    #: 0 for a whole tensor. A patch holds the positions of some rows of this length, then those rows.
    row_bytes: int
    size: int
    checksum: bytes = b""
    file: str | None = None
    data: bytes | None = None

    @property
    def is_inline(self) -> bool:
        return self.size <= (INLINE_PATCH_BYTES if self.row_bytes else INLINE_WHOLE_BYTES)

    @property
    def replay_cost(self) -> int:
        """What loading it costs a start, in bytes."""
        return self.size + SEGMENT_OVERHEAD_BYTES

    def hasher(self) -> xxhash.xxh3_64:
        return xxhash.xxh3_64(f"{self.chain} {self.number} {self.row_bytes} {self.size}\n".encode())

    def with_data(self, parts: Iterable[Array]) -> Segment:
        data, hasher = b"".join(part.data for part in parts), self.hasher()
        hasher.update(data)
        return self._replace(checksum=hasher.digest(), data=data)

    def insert(self, db: sqlite3.Connection) -> None:
        db.execute("REPLACE INTO pieces VALUES (?, ?, ?, ?, ?, ?, ?)", self)


class PendingSegment(NamedTuple):
    """A segment that is yet to be written, whose bytes are in a device's memory."""

    segment: Segment
    device: Device
    view: View
    positions: Array | None = None

    @classmethod
    def of_patch(cls, chain: str, number: int, device: Device, patch: Patch) -> PendingSegment:
        positions, _, values = patch.rows
        size = values.nbytes + len(positions) * POSITION.itemsize
        segment = Segment(chain, number, values.shape[1] * values.dtype.size, size)
        return cls(segment, device, values, positions)

    def parts(self) -> Iterator[Array]:
        if self.positions is not None:
            yield np.ascontiguousarray(self.positions, POSITION).view(np.uint8)
        for start in range(0, self.view.nbytes, STEP_BYTES):
            part = byte_range(self.view, start, STEP_BYTES)
            yield bytes_of(part) if self.device.name == "cpu" else download(self.device, part)

    def insert(self, db: sqlite3.Connection) -> None:
        """Insert it inline.

        Its bytes are copied here, on the database's thread, so only one copy at a time is outside the budget.
        """
        try:
            self.segment.with_data(self.parts()).insert(db)
        except DeviceError as failure:
            raise self.device.error_for(failure) from None

    def write_file(self, data_dir: DataDir) -> Segment:
        file = SegmentWriter(data_dir, self.segment)
        try:
            for part in self.parts():
                file.write(part)
            return file.finish()
        except BaseException:
            file.discard()
            raise


class SegmentWriter:
    """Writes one segment to a new file, until `finish` or `discard`. Its methods block."""

    def __init__(self, data_dir: DataDir, segment: Segment) -> None:
        self._data_dir, self._segment, self._hasher = data_dir, segment, segment.hasher()
        self._path = data_dir.new_file()
        self._file = open(self._path, "xb", buffering=0, opener=open_private)  # noqa: SIM115
        self._unsynced = 0

    def write(self, part: Array) -> None:
        left = part.data
        self._hasher.update(left)
        while left:
            left = left[self._file.write(left) :]
        self._unsynced += part.nbytes
        if self._unsynced >= SYNC_BYTES:
            os.fsync(self._file)
            self._unsynced = 0

    def finish(self) -> Segment:
        os.fsync(self._file)
        self._file.close()
        self._data_dir.sync_file_names()
        return self._segment._replace(checksum=self._hasher.digest(), file=self._path.name)

    def discard(self) -> None:
        self._data_dir.remove([self._path.name])
        self._file.close()


class SegmentRange(NamedTuple):
    """The segments of a chain from number `first` to `last`, inclusive."""

    chain: str
    first: int = 0
    last: int = 2**63 - 1

    def delete_batch(self, db: sqlite3.Connection) -> list[str | None]:
        """Delete up to `DELETED_AT_ONCE`, so other commits wait little, and return each one's file."""
        where = "FROM pieces WHERE chain = ? AND number BETWEEN ? AND ?"
        rows = db.execute(
            f"SELECT number, file {where} ORDER BY number LIMIT {DELETED_AT_ONCE}", self
        ).fetchall()
        if rows:
            db.execute(f"DELETE {where}", self._replace(last=rows[-1][0]))
        return [file for _, file in rows]


def byte_range(view: View, start: int, nbytes: int) -> View:
    """Up to `nbytes` of a dense view from byte `start`. Both are multiples of the dtype's size."""
    size = view.dtype.size
    return view.restrided((min(nbytes, view.nbytes - start) // size,), (1,), start // size)


def download(device: Device, view: View) -> Array:
    out = np.empty(view.nbytes, np.uint8)
    device.backend.download(view, out)
    return out
