"""The data folder's SQLite database, on a thread of its own.

It uses group commit: the edits that arrive during one sync share the next transaction. "The log" is SQLite's
write-ahead log. File names and error messages call the database the catalogue.
"""

import asyncio
import contextlib
import logging
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from tensorsift import Error
from tensorsift_kernels import counters
from tensorsift_server.store import receipts
from tensorsift_server.store.disk import errors
from tensorsift_server.store.disk.data_dir import DataDir
from tensorsift_server.store.disk.errors import FAILURES, Corruption

_Result = TypeVar("_Result")
log = logging.getLogger(__name__)

_SETTINGS = """
PRAGMA locking_mode = EXCLUSIVE;  -- The log's index then needs no file, so a full disk cannot stop a start.
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA secure_delete = OFF;  -- Some builds would write zeros over every dropped patch.
PRAGMA temp_store = MEMORY;
PRAGMA journal_size_limit = 8388608;
"""
_SCHEMA = f"""
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE IF NOT EXISTS state (id INTEGER PRIMARY KEY, commits);
CREATE TABLE IF NOT EXISTS tensors (name PRIMARY KEY, record) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS pieces (
    chain, number, row_bytes, size, checksum, file, data, UNIQUE (chain, number)
);
{receipts.CREATE_TABLE};
CREATE TABLE IF NOT EXISTS staged (id PRIMARY KEY, record);
CREATE TABLE IF NOT EXISTS notes (key PRIMARY KEY, value);
INSERT OR IGNORE INTO state VALUES (0, 0);
COMMIT;
"""
KEPT_FREE_PAGES = 1024  # Pages of 4 KiB. Shrinking the file by less is not worth a sync.
SHRINK_PAGES = 4096  # The most freed at a time, so that a write waits only milliseconds for it.


class _Edit(NamedTuple):
    change: Callable[[sqlite3.Connection], Any]
    #: Whether it frees space, and so may use the reserve on a full disk.
    frees: bool
    done: asyncio.Future[Any]


class Database:
    """An asynchronous interface to SQLite. Construction blocks, and writes nothing to a damaged folder."""

    def __init__(self, data_dir: DataDir) -> None:
        self._data_dir = data_dir
        self._waiting: list[_Edit] = []
        self._writer: asyncio.Task[None] | None = None
        #: Whether the log may end with a commit that was reported as failed.
        self._in_doubt = False
        #: Whether writes are failing, so that only the first failure is logged.
        self._failing = False
        self._is_closed = False
        if not data_dir.is_new:
            self._inspect()
        data_dir.begin_writing()
        #: Only for use before the first `read` or `write`.
        self.connection = _connect(data_dir, "mode=rwc")
        try:
            self.connection.executescript(_SETTINGS + _SCHEMA * data_dir.is_new)
            self.commits = _commits(self.connection)
            self._empty_log()
            data_dir.finish_opening()
        except BaseException:
            self.connection.close()
            raise
        self._thread = ThreadPoolExecutor(1, "journal")

    async def read(self, query: Callable[[sqlite3.Connection], _Result]) -> _Result:
        if self._is_closed:
            raise errors.closed()
        try:
            return await asyncio.wrap_future(self._thread.submit(query, self.connection))
        except FAILURES as failure:
            raise errors.refused(failure) from None

    async def write(self, change: Callable[[sqlite3.Connection], _Result], frees: bool = False) -> _Result:
        """Run `change` in a transaction, and sync it. It may be run again, after a rollback.

        Callers resume in the order in which their changes were made.
        """
        done: asyncio.Future[_Result] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Edit(change, frees, done))
        self._writer = self._writer or asyncio.create_task(self._drain())
        return await done

    async def shrink(self) -> None:
        """Return some of the database's free pages to the file system."""

        def vacuum(db: sqlite3.Connection) -> None:
            if db.execute("PRAGMA freelist_count").fetchone()[0] > KEPT_FREE_PAGES:
                with contextlib.suppress(sqlite3.Error):  # Shrinking is optional.
                    db.executescript(f"PRAGMA incremental_vacuum({SHRINK_PAGES}); PRAGMA wal_checkpoint")

        await self.read(vacuum)

    def close(self) -> None:
        """Finish the transaction under way. Edits that are waiting, and any later ones, are refused."""
        self._is_closed = True
        self._thread.shutdown()
        self.connection.close()

    def _inspect(self) -> None:
        """Check the database for damage, on a read-only connection.

        A connection that can write would copy a damaged log into the database, and then delete the log.
        """
        data_dir = self._data_dir
        if not data_dir.database_file.exists() or not data_dir.database_file.stat().st_size:
            raise Corruption(f"{data_dir.database_file.name} is missing or empty")
        with contextlib.closing(_connect(data_dir, "mode=ro&vfs=unix-none")) as db:
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
            if (report := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise Corruption(
                    f"{data_dir.database_file.name} fails SQLite's check ({' '.join(report.split())})"
                )
            with contextlib.closing(sqlite3.connect(":memory:")) as sound:
                sound.executescript(_SCHEMA)
                if _tables(db) != _tables(sound):  # SQLite's check passes a column with another name.
                    raise Corruption(
                        f"the tables of {data_dir.database_file.name} are not those of its format"
                    )
            if (lost := data_dir.read_commit_count() - _commits(db)) > 0:
                raise Corruption(
                    f"{data_dir.database_file.name} and its log lack the last {lost:,} commits; "
                    f"to go on without them, delete {data_dir.commits_file}"
                )

    def _empty_log(self) -> None:
        """Copy the last server's log into the database, before any new commit depends on it.

        That server may have died before a sync, or after one that failed. Linux then still serves the
        pages from memory, but never writes them, and a power loss would cut the log there.
        """
        try:
            self.connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        except sqlite3.Error as failure:
            if not errors.is_full(self._diagnose(failure)):
                raise
            self._data_dir.release_reserve()
            self.connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    async def _drain(self) -> None:
        while batch := self._waiting:
            self._waiting = []
            counters.count("journal.shared_sync", len(batch) - 1)
            if self._is_closed:
                outcomes: list[Any] = [errors.closed() for _ in batch]
            else:
                outcomes = await asyncio.wrap_future(self._thread.submit(self._run_batch, batch))
            for edit, outcome in zip(batch, outcomes, strict=True):
                if not edit.done.cancelled():
                    (edit.done.set_exception if isinstance(outcome, Exception) else edit.done.set_result)(
                        outcome
                    )
        self._writer = None

    def _run_batch(self, batch: list[_Edit]) -> list[Any]:
        """Return each edit's result or error. If the batch fails, its edits are retried one at a time."""
        try:
            results = self._transact(batch)
        except Exception as failure:
            if len(batch) > 1:
                return [outcome for edit in batch for outcome in self._run_batch([edit])]
            if not isinstance(failure, FAILURES):
                return [failure]
            if batch[0].frees and errors.is_full(failure):
                self._data_dir.release_reserve()
                with contextlib.suppress(*FAILURES):
                    return self._transact(batch)
            return [self._error(failure)]
        self._failing &= all(edit.frees for edit in batch)
        return results

    def _transact(self, batch: list[_Edit]) -> list[Any]:
        db, logged = self.connection, False
        if not all(edit.frees for edit in batch):
            self._data_dir.take_reserve()
        try:
            db.execute("BEGIN")
            results = [edit.change(db) for edit in batch]
            db.execute("UPDATE state SET commits = ?", (self.commits + 1,))
            logged = True
            db.execute("COMMIT")
        except Exception as reported:
            failure = self._diagnose(reported)
            # A write that finds the disk full leaves the log without the commit's last frame.
            self._in_doubt |= logged and not errors.is_full(failure)
            db.rollback()
            raise failure from None
        self._in_doubt = False
        self.commits += 1
        with contextlib.suppress(Exception):  # The commit stands, and the count may lag.
            self._data_dir.write_commit_count(self.commits)
        return results

    def _diagnose(self, failure: Exception) -> Exception:
        """Replace SQLite's generic write error by the system's, if the cause is a lack of space."""
        if getattr(failure, "sqlite_errorcode", None) == sqlite3.SQLITE_IOERR_WRITE:
            try:
                self._data_dir.probe_log_growth()
            except OSError as cause:
                return cause if errors.is_full(cause) else failure
        return failure

    def _error(self, failure: BaseException) -> Error:
        """Log a failed write, and return the error for its caller.

        After a failed sync, the commit may be on disk or not. The next commit overwrites it in the log, so an
        empty one is tried, which removes the doubt if it succeeds.
        """
        if not self._failing:
            log.error("cannot write to %s: %s", self._data_dir.path, failure)
        self._failing = True
        if self._in_doubt:
            with contextlib.suppress(*FAILURES):
                self._transact([])
        return errors.in_doubt(failure) if self._in_doubt else errors.refused(failure)


def _connect(data_dir: DataDir, options: str) -> sqlite3.Connection:
    uri = f"{data_dir.database_file.absolute().as_uri()}?{options}"
    db = sqlite3.connect(uri, timeout=0, isolation_level=None, check_same_thread=False, uri=True)
    db.text_factory = lambda text: text.decode(errors="replace")  # Damage is left for checksums to find.
    return db


def _tables(db: sqlite3.Connection) -> list[list[str]]:
    rows = db.execute("SELECT sql FROM sqlite_master WHERE sql NOT NULL ORDER BY name")
    return [str(definition).split() for (definition,) in rows]


def _commits(db: sqlite3.Connection) -> int:
    row = db.execute("SELECT commits FROM state").fetchone()
    if not row or not isinstance(row[0], int):
        raise Corruption("the catalogue has lost its count of commits")
    return row[0]
