"""The SQLite table of receipts: the replies that retries of a write get, by idempotency key.

Every journal keeps its receipts through these functions, on its own connection and by its own clock. They
block, and treat a reply as opaque bytes.
"""

import sqlite3

RECEIPT_SECONDS = 3600
#: Part of the data folder's format, which docs/storage.md specifies.
CREATE_TABLE = "CREATE TABLE IF NOT EXISTS receipts (key UNIQUE, made, reply)"
EXPIRED_AT_ONCE = 20_000  # Bounds how long one deletion keeps other writes waiting.

# Rows are in order of insertion, so the search for expired ones stops at the first that is live. A row from
# the future, left by a clock that has been set back, does not stop it.
_OLDEST_FIRST = f"ORDER BY rowid LIMIT {EXPIRED_AT_ONCE}"
_FIRST_LIVE = (
    f"SELECT rowid FROM (SELECT rowid, made FROM receipts {_OLDEST_FIRST}) "
    f"WHERE made BETWEEN :now - {RECEIPT_SECONDS} AND :now LIMIT 1"
)
_EXPIRED = (
    "SELECT rowid FROM "
    f"(SELECT rowid, made FROM receipts WHERE rowid < coalesce(({_FIRST_LIVE}), 1 << 62) {_OLDEST_FIRST}) "
    f"WHERE made < :now - {RECEIPT_SECONDS}"
)


def insert(db: sqlite3.Connection, key: bytes, reply: bytes, now: float) -> None:
    db.execute("REPLACE INTO receipts VALUES (?, ?, ?)", (key, now, reply))


def find(db: sqlite3.Connection, key: bytes) -> tuple[bytes] | None:
    """The row with this key's reply, if there is one. Damage may have left any value in it."""
    row: tuple[bytes] | None = db.execute("SELECT reply FROM receipts WHERE key = ?", (key,)).fetchone()
    return row


def has_expired(db: sqlite3.Connection, now: float) -> bool:
    """Whether `delete_expired` would delete anything."""
    return db.execute(f"{_EXPIRED} LIMIT 1", {"now": now}).fetchone() is not None


def delete_expired(db: sqlite3.Connection, now: float) -> int:
    """Delete up to `EXPIRED_AT_ONCE` receipts older than `RECEIPT_SECONDS`, and return how many."""
    return db.execute(f"DELETE FROM receipts WHERE rowid IN ({_EXPIRED})", {"now": now}).rowcount
