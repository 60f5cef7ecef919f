"""Recovery at a start: reads tensors from their segments into device memory. Everything here blocks."""

import contextlib
import io
import math
import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import xxhash

from tensorsift import ResourceExhausted
from tensorsift._shared.dtypes import Array
from tensorsift_kernels.backend import DeviceError
from tensorsift_kernels.view import View
from tensorsift_server.device.allocator import tight_capacity
from tensorsift_server.device.device import Device
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.dtypes import DTYPE_OF_NUMPY, NUMPY_DTYPE, bytes_of
from tensorsift_server.store.disk.data_dir import DataDir
from tensorsift_server.store.disk.errors import Corruption, cause
from tensorsift_server.store.disk.records import Record
from tensorsift_server.store.disk.segments import POSITION, STEP_BYTES, Segment, byte_range
from tensorsift_server.store.entry import Entry, entry_bytes, new_entry

_Source = io.BytesIO | io.BufferedReader


class Loaded(NamedTuple):
    """The outcome of loading one tensor."""

    record: Record
    view: View
    device: Device
    #: The number of its latest whole segment, and the replay cost of the chain from there.
    first: int = 0
    replay_cost: int = 0
    #: Why it could not be loaded, if so. Its view then has no bytes.
    damage: str = ""

    def make_entry(self, host: Device) -> Entry:
        name, etag, expires = self.record.name, self.record.etag, self.record.expires
        return new_entry(host.memory, name, self.view, self.device, etag, expires, self.damage)


def assign_devices(records: Iterable[Record], pool: DevicePool) -> dict[str, Device]:
    """Each tensor's recorded device if it is present and has room; otherwise the one with the most room."""
    records = sorted(records, key=_nbytes, reverse=True)
    room = {device: device.memory.room() for device in pool}
    room[pool.host] -= sum(entry_bytes(record.name) for record in records)
    by_name, devices = {device.name: device for device in pool.devices}, {}
    for record in records:
        if (own := by_name.get(record.device)) and _capacity(record) <= room[own]:
            devices[record.name] = own
            room[own] -= _capacity(record)
    for record in records:
        if record.name not in devices:
            devices[record.name] = other = max(pool.devices, key=room.__getitem__)
            room[other] -= _capacity(record)
    for device, left in room.items():
        if left < 0:
            advice = "raise --memory" if device is pool.host else "add a device, such as --device cpu"
            raise ResourceExhausted(
                "MEMORY_FULL",
                f"the stored tensors need {device.memory.limit - left:,} bytes of {device.name}, "
                f"whose budget is {device.memory.limit:,}; {advice}. Nothing was deleted",
            )
    return devices


def damaged(record: Record, host: Device, damage: str) -> Loaded:
    view = View(host.memory.charge(0), DTYPE_OF_NUMPY[np.dtype(record.dtype)], record.shape)
    return Loaded(record, view, host, damage=damage)


class Loader:
    """Replays chains of segments, and verifies every checksum. Damage is returned, not raised.

    Bytes past the end of the tensor are from before it was shortened, and are left out.
    """

    def __init__(self, db: sqlite3.Connection, data_dir: DataDir, host: Device) -> None:
        self._db, self._data_dir, self._host = db, data_dir, host
        self._step = np.empty(STEP_BYTES, np.uint8)

    def load(self, record: Record, device: Device) -> Loaded:
        dtype, replay_cost = DTYPE_OF_NUMPY[np.dtype(record.dtype)], 0
        view = device.memory.empty_to_store(dtype, record.shape)
        try:
            first = self._latest_whole(record)
            segments = self._db.execute(
                "SELECT * FROM pieces WHERE chain = ? AND number BETWEEN ? AND ? ORDER BY number",
                (record.chain, first, record.last),
            )
            with contextlib.closing(segments):
                for number in range(first, record.last + 1):
                    segment = _parse_segment(segments.fetchone(), record.chain, number)
                    self._read(segment, view, device)
                    replay_cost += segment.replay_cost
            device.backend.synchronize()
        except (Corruption, sqlite3.DatabaseError) as damage:
            return damaged(record, self._host, str(damage))
        except DeviceError as failure:
            raise device.error_for(failure) from None
        return Loaded(record, view, device, first, replay_cost)

    def _latest_whole(self, record: Record) -> int:
        row = self._db.execute(
            "SELECT number FROM pieces WHERE chain = ? AND number <= ? AND row_bytes = 0 "
            "ORDER BY number DESC LIMIT 1",
            (record.chain, record.last),
        ).fetchone()
        if not row or not isinstance(row[0], int):
            raise Corruption("the catalogue has lost its first piece")
        return row[0]

    def _read(self, segment: Segment, view: View, device: Device) -> None:
        where = (
            f"piece {segment.number} in the catalogue"
            if segment.file is None
            else f"the file tensors/{segment.file}"
        )
        path = None if segment.file is None else self._data_dir.file(segment.file)
        try:
            with path.open("rb") if path else io.BytesIO(segment.data or b"") as source:
                if (size := source.seek(0, io.SEEK_END)) != segment.size:
                    raise Corruption(f"has {size:,} bytes of {segment.size:,}")
                source.seek(0)
                if segment.row_bytes:
                    self._verify(source, segment, None, device)
                    self._patch(source, segment, view, device)
                elif segment.size % view.dtype.size:
                    raise Corruption("does not fit the tensor")
                else:
                    self._verify(source, segment, view, device)
        except Corruption as damage:
            raise Corruption(f"{where} {damage}") from None
        except OSError as failure:
            raise Corruption(f"{where} cannot be read ({cause(failure)})") from None

    def _verify(self, source: _Source, segment: Segment, out: View | None, device: Device) -> None:
        """Read the segment and verify its checksum. With `out`, also copy its bytes to the start of that."""
        hasher, kept = segment.hasher(), 0
        if out:
            kept = min(segment.size, out.nbytes)
            self._fill_range(source, out, 0, kept, device, hasher)
        for start in range(kept, segment.size, STEP_BYTES):
            hasher.update(_read_into(source, self._step[: min(STEP_BYTES, segment.size - start)]).data)
        if hasher.digest() != segment.checksum:
            raise Corruption("fails its checksum")

    def _fill(self, source: _Source, out: View, device: Device) -> Array:
        if device is self._host:
            return _read_into(source, bytes_of(out))
        part = _read_into(source, self._step[: out.nbytes])
        device.backend.upload(part, out)
        return part

    def _patch(self, source: _Source, segment: Segment, view: View, device: Device) -> None:
        length = segment.row_bytes
        count, at_once = (
            segment.size // (length + POSITION.itemsize),
            max(1, STEP_BYTES // max(length, POSITION.itemsize)),
        )
        for done in range(0, count, at_once):
            source.seek(done * POSITION.itemsize)
            positions = np.frombuffer(source.read(min(at_once, count - done) * POSITION.itemsize), POSITION)
            source.seek(count * POSITION.itemsize + done * length)
            whole, begun = positions.searchsorted([view.nbytes // length, -(-view.nbytes // length)]).tolist()
            if whole and positions[whole - 1] - positions[0] >= whole:
                rows = _read_into(source, self._step[: whole * length]).reshape(-1, length)
                end = (int(positions[whole - 1]) + 1) * length
                self._put_rows(byte_range(view, 0, end), positions[:whole], rows, device)
            elif whole:  # Sorted and distinct, so the rows are consecutive.
                self._fill_range(source, view, int(positions[0]) * length, whole * length, device)
            if begun > whole:
                self._fill_range(
                    source, view, view.nbytes - view.nbytes % length, view.nbytes % length, device
                )

    def _fill_range(
        self,
        source: _Source,
        view: View,
        first: int,
        nbytes: int,
        device: Device,
        hasher: xxhash.xxh3_64 | None = None,
    ) -> None:
        for start in range(first, first + nbytes, STEP_BYTES):
            part = self._fill(
                source, byte_range(view, start, min(STEP_BYTES, first + nbytes - start)), device
            )
            if hasher is not None:
                hasher.update(part.data)

    def _put_rows(self, out: View, positions: Array, rows: Array, device: Device) -> None:
        if device is self._host:  # With NumPy, so that no start waits for a compile.
            bytes_of(out).reshape(-1, rows.shape[1])[positions] = rows
            return
        cx = Context(device.backend, device.memory, self._host.memory)
        values = cx.upload(rows.view(NUMPY_DTYPE[out.dtype]))
        table = out.reshaped((out.size // values.shape[1], values.shape[1]))
        device.backend.put_rows(cx.launch, table, cx.upload(positions), values)


def _parse_segment(row: tuple[object, ...] | None, chain: str, number: int) -> Segment:
    match row:
        case (
            str(),
            int(),
            int(row_bytes),
            int(size),
            bytes(checksum),
            str() | None as file,
            bytes() | None as data,
        ) if row[:2] == (chain, number):
            return Segment(chain, number, row_bytes, size, checksum, file, data)
    raise Corruption(f"the catalogue has lost its piece {number}")


def _read_into(source: _Source, out: Array) -> Array:
    if source.readinto(out.data) != out.nbytes:
        raise Corruption("ends early")
    return out


def _nbytes(record: Record) -> int:
    return math.prod(record.shape) * np.dtype(record.dtype).itemsize


def _capacity(record: Record) -> int:
    return tight_capacity(_nbytes(record))
