"""Where a commit is recorded before it is applied."""

import sqlite3
import time
from typing import NamedTuple, Protocol

from tensorsift._errors import ResourceExhausted
from tensorsift_server.ops.core.virtual import Patch
from tensorsift_server.store.entry import Entry

RECEIPT_SECONDS = 3600


class Receipt(NamedTuple):
    """What a repeat of a writing call is answered with."""

    #: Stands for the caller and its request id.
    key: bytes
    reply: bytes


class Commit(NamedTuple):
    #: The new version of each written name.
    entries: list[Entry]
    #: For some of those names, how the new version differs from the current one. The view of such an
    #: entry may not hold the change yet.
    patches: dict[str, Patch]
    deletes: list[str]
    receipt: Receipt | None


class Journal(Protocol):
    #: Whether what it records outlives the process.
    durable: bool

    def find_receipt(self, key: bytes) -> bytes | None:
        """The reply that was recorded with this key in the last hour."""

    async def record(self, commit: Commit) -> None:
        """Record all of it, or raise and record nothing. It is never cancelled."""

    async def tidy(self) -> None:
        """Called about once a second."""

    def close(self) -> None: ...


class MemoryJournal:
    """Keeps only receipts. An hour of them could outgrow any budget, so they spill to a temporary file."""

    durable = False

    def __init__(self) -> None:
        self._db = sqlite3.connect("", isolation_level=None)
        self._db.executescript(
            """
            PRAGMA journal_mode = MEMORY;
            CREATE TABLE receipts (key BLOB UNIQUE, made REAL, reply BLOB);
            """
        )

    def find_receipt(self, key: bytes) -> bytes | None:
        row = self._db.execute("SELECT reply FROM receipts WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    async def record(self, commit: Commit) -> None:
        if commit.receipt:
            key, reply = commit.receipt
            try:
                self._db.execute("REPLACE INTO receipts VALUES (?, ?, ?)", (key, time.monotonic(), reply))
            except sqlite3.OperationalError as error:
                raise ResourceExhausted(
                    "DISK_FULL", f"cannot keep the request id in a temporary file: {error}"
                ) from None

    async def tidy(self) -> None:
        # Rows are in order of age, so this reads only the expired ones and one more.
        self._db.execute(
            "DELETE FROM receipts WHERE rowid < coalesce("
            "(SELECT rowid FROM receipts WHERE made > ? ORDER BY rowid LIMIT 1), 1 << 62)",
            (time.monotonic() - RECEIPT_SECONDS,),
        )

    def close(self) -> None:
        self._db.close()
