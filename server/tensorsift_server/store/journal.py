"""The journal, which records each commit before it is applied, and its in-memory implementation."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from types import MappingProxyType
from typing import NamedTuple, Protocol, TypeAlias

from tensorsift import ResourceExhausted
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.ir.patch import Patch
from tensorsift_server.store import receipts
from tensorsift_server.store.entry import Entry

#: One step of applying a recorded commit. If it raises, it is run again, so it must be idempotent.
Step: TypeAlias = Callable[[], Awaitable[None]]
#: Yields a name's current entry, and keeps its buffer unchanged meanwhile. Raises `NotFound` if it has none.
EntryReader: TypeAlias = Callable[[str], AbstractAsyncContextManager[Entry]]


class Receipt(NamedTuple):
    """The stored reply to a write, which a retry with the same request id gets."""

    #: A 16-byte digest of the caller and its request id.
    key: bytes
    reply: bytes


class Commit(NamedTuple):
    """Changes to the store that take effect atomically."""

    #: The new version of each written name.
    entries: list[Entry]
    #: For some of those names, how the new version differs from the current one. The view of such an
    #: entry may not hold the change yet.
    patches: dict[str, Patch]
    deletes: list[str]
    receipt: Receipt | None
    #: Changes to `Journal.notes`. None deletes one.
    notes: Mapping[str, bytes | None] = MappingProxyType({})
    #: A step of the caller's, which runs once the entries are published.
    then: Step | None = None


class Journal(Protocol):
    """The record of commits, with their receipts and notes.

    First commit or abort any `prepared_txns`, then `restore`. Record each commit under its names' locks.

    A commit that spans journals takes two phases. Each participant prepares its part. The coordinator records
    its decision as a note, in one commit with its own writes, and keeps it until all have acted on it.
    """

    #: Whether what it records outlives the process.
    durable: bool

    @property
    def notes(self) -> Mapping[str, bytes]:
        """Small values that commits have recorded beside their tensors."""

    async def restore(self, pool: DevicePool, read_entry: EntryReader) -> list[Entry]:
        """Load the tensors that earlier processes recorded, and return their entries, unpublished.

        The journal may keep `read_entry`, to read stored tensors later for its checkpoints.
        """

    async def find_receipt(self, key: bytes) -> bytes | None:
        """The reply that was recorded with this key in the last hour."""

    async def record(self, commit: Commit) -> Step:
        """Record the whole commit, or raise and record nothing. The caller must not cancel it.

        The returned step updates the journal's own memory, and must succeed before those names' next commit.
        The one exception to "nothing" is WRITE_IN_DOUBT: a restart may then find the whole commit, unless a
        later commit succeeds first.
        """

    async def prepare_txn(self, transaction: str, commit: Commit) -> None:
        """Like `record`, but it takes effect only at `commit_txn`. Its names stay locked meanwhile."""

    def prepared_txns(self) -> list[str]:
        """The transactions that are neither committed nor aborted, including those of an earlier process."""

    async def commit_txn(self, transaction: str) -> None:
        """Record a prepared transaction. If this raises, call it again. A repeat does nothing."""

    async def abort_txn(self, transaction: str) -> None:
        """Discard a prepared transaction. If this raises, call it again. A repeat does nothing."""

    def compact(self, name: str, nbytes: int) -> bool:
        """Begin to free the space of a tensor that was shortened to `nbytes`. No writer may be using it.

        Returns False if it is to be asked again later.
        """

    async def maintain(self) -> None:
        """Do periodic work, such as expiring receipts. Call it about once a second."""

    def close(self) -> None: ...


class MemoryJournal:
    """The `Journal` of a server without a data folder, which records no tensors.

    An hour of receipts could outgrow any budget, so they are in a temporary database, which spills to a file.
    """

    durable = False

    def __init__(self) -> None:
        self.notes: dict[str, bytes] = {}
        self._prepared: dict[str, Commit] = {}
        self._db = sqlite3.connect("", isolation_level=None)
        self._db.executescript(f"PRAGMA journal_mode = MEMORY; {receipts.CREATE_TABLE}")

    async def restore(self, pool: DevicePool, read_entry: EntryReader) -> list[Entry]:
        return []

    async def find_receipt(self, key: bytes) -> bytes | None:
        row = receipts.find(self._db, key)
        return row[0] if row else None

    async def record(self, commit: Commit) -> Step:
        async def update_memory() -> None:
            update_notes(self.notes, commit.notes)

        if commit.receipt:
            key, reply = commit.receipt
            try:
                receipts.insert(self._db, key, reply, time.monotonic())
            except sqlite3.OperationalError as error:
                raise ResourceExhausted(
                    "DISK_FULL", f"cannot keep the request id in a temporary file: {error}"
                ) from None
        return update_memory

    async def prepare_txn(self, transaction: str, commit: Commit) -> None:
        self._prepared[transaction] = commit

    def prepared_txns(self) -> list[str]:
        return list(self._prepared)

    async def commit_txn(self, transaction: str) -> None:
        if transaction in self._prepared:
            update_memory = await self.record(self._prepared[transaction])
            await update_memory()
        self._prepared.pop(transaction, None)

    async def abort_txn(self, transaction: str) -> None:
        self._prepared.pop(transaction, None)

    def compact(self, name: str, nbytes: int) -> bool:
        return True

    async def maintain(self) -> None:
        while receipts.delete_expired(self._db, time.monotonic()) == receipts.EXPIRED_AT_ONCE:
            pass

    def close(self) -> None:
        self._db.close()


def update_notes(notes: dict[str, bytes], changes: Mapping[str, bytes | None]) -> None:
    for key, value in changes.items():
        if value is None:
            notes.pop(key, None)
        else:
            notes[key] = value
