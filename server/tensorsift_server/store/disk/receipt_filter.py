"""A Bloom filter of the receipts' keys, which spares most writes a query of the database."""

import sqlite3
import time

import numpy as np

from tensorsift_server.store.receipts import RECEIPT_SECONDS

FILTER_BITS = 1 << 25  # At 1,000 writes a second, one new key in 14 then has to be looked up.
_KEY_BYTES, _READ_AT_ONCE = 16, 1 << 16


class ReceiptFilter:
    """Tells which keys certainly have no receipt. Not thread-safe: once built, use it from the event loop.

    Nearly every key is new, and a query would wait for another call's sync. A Bloom filter cannot forget a
    key, so there are two generations, for this hour and the last. A key is a digest already, so its first
    two 32-bit words choose its bits.
    """

    def __init__(self, db: sqlite3.Connection) -> None:
        self._generations = [bytearray(FILTER_BITS // 8) for _ in range(2)]
        self._rotated_at = time.monotonic()
        current = np.frombuffer(self._generations[0], np.uint8)
        keys = db.execute(
            f"SELECT key FROM receipts WHERE typeof(key) = 'blob' AND length(key) = {_KEY_BYTES}"
        )
        while rows := keys.fetchmany(_READ_AT_ONCE):
            bits = np.frombuffer(b"".join(key[:8] for (key,) in rows), "<u4") % FILTER_BITS
            np.bitwise_or.at(current, bits >> 3, 1 << (bits & 7).astype(np.uint8))

    def may_contain(self, key: bytes) -> bool:
        bits = _bits(key)
        return any(all(seen[bit >> 3] >> (bit & 7) & 1 for bit in bits) for seen in self._generations)

    def add(self, key: bytes) -> None:
        """Call it before the receipt is inserted, since a write that fails may still leave its receipt."""
        for bit in _bits(key):
            self._generations[0][bit >> 3] |= 1 << (bit & 7)

    def maintain(self) -> None:
        """Once an hour, drop the older generation."""
        if time.monotonic() - self._rotated_at > RECEIPT_SECONDS:
            self._generations = [bytearray(FILTER_BITS // 8), self._generations[0]]
            self._rotated_at = time.monotonic()


def _bits(key: bytes) -> tuple[int, int]:
    return int.from_bytes(key[:4], "little") % FILTER_BITS, int.from_bytes(key[4:8], "little") % FILTER_BITS
