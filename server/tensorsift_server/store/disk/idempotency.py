"""The replies that repeats of a call get, kept in the catalogue."""

import sqlite3
import time

import numpy as np

from tensorsift import DataLoss
from tensorsift_server.store.disk.database import Database
from tensorsift_server.store.disk.errors import Corruption
from tensorsift_server.store.disk.records import with_checksum, without_checksum
from tensorsift_server.store.journal import RECEIPT_SECONDS, Receipt

FILTER_BITS = 1 << 25  # At 1,000 writes a second, one new key in 14 then has to be looked up.
EXPIRED_AT_ONCE = 20_000
_KEY_BYTES, _READ_AT_ONCE = 16, 1 << 16
_OLDEST = f"SELECT rowid, made FROM receipts ORDER BY rowid LIMIT {EXPIRED_AT_ONCE}"
_EXPIRED = f"SELECT rowid FROM ({_OLDEST}) WHERE made < ?"


class Receipts:
    """Nearly every key is new, and looking one up would wait for another call's sync.

    So two Bloom filters, of this hour's keys and the last hour's, say which are certainly new. A key is a
    digest, whose first two words choose its bits.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._filters = [bytearray(FILTER_BITS // 8) for _ in range(2)]
        self._turned = time.monotonic()
        keys = database.connection.execute(
            f"SELECT key FROM receipts WHERE typeof(key) = 'blob' AND length(key) = {_KEY_BYTES}"
        )
        while rows := keys.fetchmany(_READ_AT_ONCE):
            bits = np.frombuffer(b"".join(key[:8] for (key,) in rows), "<u4") % FILTER_BITS
            np.bitwise_or.at(
                np.frombuffer(self._filters[0], np.uint8), bits >> 3, 1 << (bits & 7).astype(np.uint8)
            )

    async def find(self, key: bytes) -> bytes | None:
        bits = _bits(key)
        if not any(all(seen[bit >> 3] >> (bit & 7) & 1 for bit in bits) for seen in self._filters):
            return None
        row = await self._database.read(
            lambda db: db.execute("SELECT reply FROM receipts WHERE key = ?", (key,)).fetchone()
        )
        try:
            return without_checksum(row[0], key) if row else None
        except Corruption:
            raise DataLoss(
                "DAMAGED", "this call was committed before, and its reply is damaged on disk"
            ) from None

    def expect(self, receipt: Receipt) -> None:
        """Before `insert`, and on the event loop."""
        for bit in _bits(receipt.key):
            self._filters[0][bit >> 3] |= 1 << (bit & 7)

    @staticmethod
    def insert(db: sqlite3.Connection, receipt: Receipt) -> None:
        key, reply = receipt
        db.execute("REPLACE INTO receipts VALUES (?, ?, ?)", (key, time.time(), with_checksum(reply, key)))

    async def expire(self) -> None:
        if time.monotonic() - self._turned > RECEIPT_SECONDS:
            self._filters, self._turned = [bytearray(FILTER_BITS // 8), self._filters[0]], time.monotonic()
        oldest = (time.time() - RECEIPT_SECONDS,)
        if await self._database.read(lambda db: db.execute(f"{_EXPIRED} LIMIT 1", oldest).fetchone()):
            await self._database.write(
                lambda db: db.execute(f"DELETE FROM receipts WHERE rowid IN ({_EXPIRED})", oldest).rowcount,
                frees=True,
            )


def _bits(key: bytes) -> tuple[int, int]:
    return int.from_bytes(key[:4], "little") % FILTER_BITS, int.from_bytes(key[4:8], "little") % FILTER_BITS
