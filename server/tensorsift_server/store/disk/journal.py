"""The durable journal. A commit syncs its segments' files, and is then one transaction in the database."""

import contextlib
import logging
import secrets
import sqlite3
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from tensorsift import DataLoss, Error, FailedPrecondition
from tensorsift_kernels import counters
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.errors import quoted
from tensorsift_server.ir.dtypes import NUMPY_DTYPE
from tensorsift_server.store import receipts
from tensorsift_server.store.disk import errors, recovery
from tensorsift_server.store.disk.checkpoints import Checkpoints
from tensorsift_server.store.disk.data_dir import DataDir
from tensorsift_server.store.disk.database import Database
from tensorsift_server.store.disk.errors import FAILURES, Corruption
from tensorsift_server.store.disk.receipt_filter import ReceiptFilter
from tensorsift_server.store.disk.records import Record, Update, with_checksum, without_checksum
from tensorsift_server.store.disk.segment_store import Chain, SegmentStore, delete_batch
from tensorsift_server.store.disk.segments import PendingSegment, Segment, SegmentRange
from tensorsift_server.store.entry import Entry
from tensorsift_server.store.journal import Commit, EntryReader, Step, update_notes

log = logging.getLogger(__name__)

_DTYPE_NAMES = {dtype: numpy.name for dtype, numpy in NUMPY_DTYPE.items()}  # NumPy builds a name each time.


class DiskJournal:
    """A `Journal` in a data folder. Construction blocks; after that, use it only from the event loop."""

    durable = True

    def __init__(self, path: Path) -> None:
        self._chains: dict[str, Chain] = {}
        self._checkpoints: Checkpoints | None = None
        #: Each prepared transaction, and the replay cost that it adds to each chain.
        self._prepared: dict[str, tuple[Update, dict[str, int]]] = {}
        with _translate_open_errors(path), contextlib.ExitStack() as opened:
            self._data_dir = opened.enter_context(contextlib.closing(DataDir(path)))
            self._database = opened.enter_context(contextlib.closing(Database(self._data_dir)))
            self._segment_store = opened.enter_context(
                contextlib.closing(SegmentStore(self._data_dir, self._database))
            )
            db = self._database.connection
            self._receipt_filter = ReceiptFilter(db)
            for record in _records(db)[0]:
                self._chains[record.name] = Chain(record.chain, record.last)
            prepared = db.execute("SELECT id, record FROM staged ORDER BY rowid").fetchall()
            for transaction, checksummed in prepared:
                self._prepared[transaction] = Update.decode(str(transaction), checksummed), {}
            notes = db.execute("SELECT key, value FROM notes").fetchall()
            self._notes = {
                key: without_checksum(checksummed, str(key).encode()) for key, checksummed in notes
            }
            self._opened = opened.pop_all()
        self._commits_at_maintain = self._database.commits

    @property
    def notes(self) -> Mapping[str, bytes]:
        return self._notes

    def prepared_txns(self) -> list[str]:
        return list(self._prepared)

    async def restore(self, pool: DevicePool, read_entry: EntryReader) -> list[Entry]:
        if self._prepared:
            raise FailedPrecondition(
                "COMMITS_IN_DOUBT",
                f"{self._data_dir.path} is a shard's, with commits to settle; start its gateway",
            )
        loaded, expired = await self._database.read(lambda db: self._load(db, pool))
        entries = [tensor.make_entry(pool.host) for tensor in loaded]
        for record, _, device, _, replay_cost, damage in loaded:
            if damage:
                log.error("%s is damaged: %s", quoted(record.name), damage)
            else:
                self._chains[record.name].replay_cost = replay_cost
                if device.name != record.device:
                    log.warning(
                        "%s was on %s, and is now on %s", quoted(record.name), record.device, device.name
                    )
        # A segment that looks unused may belong to a damaged tensor.
        if not any(tensor.damage for tensor in loaded):
            await self._sweep({tensor.record.chain: tensor.first for tensor in loaded})
        if expired:
            with contextlib.suppress(Error):
                update_memory = await self._transact(Update([], expired, None, {}), [], {})
                await update_memory()
        self._checkpoints = Checkpoints(read_entry, self._segment_store, self._database, self._chains)
        return entries

    async def find_receipt(self, key: bytes) -> bytes | None:
        if not self._receipt_filter.may_contain(key):
            counters.count("journal.receipt_filtered")
            return None
        row = await self._database.read(lambda db: receipts.find(db, key))
        try:
            return without_checksum(row[0], key) if row else None
        except Corruption:
            raise DataLoss(
                "DAMAGED", "this call was committed before, and its reply is damaged on disk"
            ) from None

    async def record(self, commit: Commit) -> Step:
        update, pending_segments = await self._describe(commit)
        async with self._segment_store.adding(pending_segments) as segments:
            return await self._transact(update, segments, _replay_costs(pending_segments))

    async def prepare_txn(self, transaction: str, commit: Commit) -> None:
        update, pending_segments = await self._describe(commit)

        def change(db: sqlite3.Connection) -> None:
            for segment in segments:
                segment.insert(db)
            db.execute("INSERT INTO staged VALUES (?, ?)", (transaction, update.encode(transaction)))

        async with self._segment_store.adding(pending_segments) as segments:
            await self._database.write(change, frees=not update.records)
        self._prepared[transaction] = update, _replay_costs(pending_segments)

    async def commit_txn(self, transaction: str) -> None:
        if transaction not in self._prepared:
            return
        update, replay_costs = self._prepared[transaction]
        update_memory = await self._transact(update, [], replay_costs, transaction)
        await update_memory()
        self._prepared.pop(transaction, None)

    async def abort_txn(self, transaction: str) -> None:
        if transaction not in self._prepared:
            return
        update, _ = self._prepared[transaction]
        added = [
            SegmentRange(record.chain, record.last, record.last)
            for record in update.records
            if not (old := self._chains.get(record.name)) or (old.id, old.last) != (record.chain, record.last)
        ]

        def change(db: sqlite3.Connection) -> list[list[str | None]]:
            db.execute("DELETE FROM staged WHERE id = ?", (transaction,))
            return delete_batch(db, added)

        await self._segment_store.drop(added, await self._database.write(change, frees=True))
        self._prepared.pop(transaction, None)

    def compact(self, name: str, nbytes: int) -> bool:
        assert self._checkpoints
        return self._checkpoints.start_if_due(name, nbytes)

    async def maintain(self) -> None:
        if self._checkpoints:
            self._checkpoints.maintain()
        self._receipt_filter.maintain()
        with contextlib.suppress(Error):  # All of this can wait, and a failed write is already logged.
            now = time.time()
            if await self._database.read(lambda db: receipts.has_expired(db, now)):  # A write costs a sync.
                await self._database.write(lambda db: receipts.delete_expired(db, now), frees=True)
            if self._commits_at_maintain == self._database.commits:  # A busy database reuses its free pages.
                await self._database.shrink()
        self._commits_at_maintain = self._database.commits

    def close(self) -> None:
        if self._checkpoints:
            self._checkpoints.close()
        self._opened.close()

    async def _describe(self, commit: Commit) -> tuple[Update, list[PendingSegment]]:
        """Return a commit's records and segments, after any overdue checkpoint.

        A patch extends its name's chain. Any other write starts a new chain.
        """
        assert self._checkpoints, "`restore` comes first"
        records, pending_segments = [], []
        for entry in commit.entries:
            view, device = entry.view, entry.device
            if patch := commit.patches.get(entry.name):
                chain, last = self._chains[entry.name].id, self._chains[entry.name].last
                if patch.rows.values.size:
                    await self._checkpoints.before_patch(entry.name, patch.base.nbytes)
                    last += 1
                    pending_segments.append(PendingSegment.of_patch(chain, last, device, patch))
            else:
                chain, last = secrets.token_hex(12), 0
                pending_segments.append(PendingSegment(Segment(chain, last, 0, view.nbytes), device, view))
            dtype = _DTYPE_NAMES[view.dtype]
            records.append(
                Record(entry.name, dtype, view.shape, entry.etag, entry.expires, device.name, chain, last)
            )
        return Update(records, list(commit.deletes), commit.receipt, dict(commit.notes)), pending_segments

    async def _transact(
        self,
        update: Update,
        segments: list[Segment | PendingSegment],
        replay_costs: Mapping[str, int],
        transaction: str | None = None,
    ) -> Step:
        """Commit `update` on disk. The returned step updates memory, and drops the replaced chains."""
        new_chains = dict.fromkeys(update.deletes, "") | {
            record.name: record.chain for record in update.records
        }
        replaced = [
            SegmentRange(old.id)
            for name, new in new_chains.items()
            if (old := self._chains.get(name)) and old.id != new
        ]

        def change(db: sqlite3.Connection) -> list[list[str | None]]:
            dropped = delete_batch(db, replaced)
            for segment in segments:
                segment.insert(db)
            _write(db, update)
            if transaction is not None:
                db.execute("DELETE FROM staged WHERE id = ?", (transaction,))
            return dropped

        async def update_memory() -> None:
            for record in update.records:
                chain = self._chains.get(record.name)
                if not chain or chain.id != record.chain:
                    chain = self._chains[record.name] = Chain(record.chain, 0)
                chain.last = record.last
                chain.replay_cost += replay_costs.get(chain.id, 0)
            for name in update.deletes:
                self._chains.pop(name, None)
            update_notes(self._notes, update.notes)
            await self._segment_store.drop(replaced, dropped)

        if update.receipt:
            self._receipt_filter.add(update.receipt.key)
        dropped = await self._database.write(change, frees=transaction is not None or not update.records)
        return update_memory

    def _load(self, db: sqlite3.Connection, pool: DevicePool) -> tuple[list[recovery.Loaded], list[str]]:
        """Load every unexpired tensor. Also returns the names that have expired."""
        (records, unreadable), now = _records(db), time.time()
        live = [record for record in records if record.expires is None or record.expires > now]
        devices, loader = recovery.assign_devices(live, pool), recovery.Loader(db, self._data_dir, pool.host)
        loaded = [loader.load(record, devices[record.name]) for record in live]
        for name in unreadable:
            unknown = Record(name, "uint8", (0,), secrets.token_hex(12), None, pool.host.name, "", 0)
            loaded.append(
                recovery.damaged(unknown, pool.host, "its record in the catalogue fails its checksum")
            )
        return loaded, [record.name for record in records if record.name not in devices]

    async def _sweep(self, firsts: Mapping[str, int]) -> None:
        """Delete what interrupted commits and checkpoints left. `firsts` has each live chain's start."""

        def leftovers(db: sqlite3.Connection) -> tuple[list[SegmentRange], set[str]]:
            chains = db.execute("SELECT chain, min(number) FROM pieces GROUP BY chain")
            unused = [
                SegmentRange(chain, 0, firsts[chain] - 1) if chain in firsts else SegmentRange(chain)
                for chain, lowest in chains
                if firsts.get(chain) != lowest
            ]
            return unused, self._data_dir.file_names() - {
                file for (file,) in db.execute("SELECT file FROM pieces")
            }

        unused, orphans = await self._database.read(leftovers)
        await self._segment_store.remove(orphans)
        await self._segment_store.drop(unused)


def _replay_costs(pending_segments: list[PendingSegment]) -> dict[str, int]:
    return {pending.segment.chain: pending.segment.replay_cost for pending in pending_segments}


def _write(db: sqlite3.Connection, update: Update) -> None:
    db.executemany("REPLACE INTO tensors VALUES (?, ?)", [(own.name, own.encode()) for own in update.records])
    for name in update.deletes:
        db.execute("DELETE FROM tensors WHERE name = ?", (name,))
    for key, value in update.notes.items():
        if value is None:
            db.execute("DELETE FROM notes WHERE key = ?", (key,))
        else:
            db.execute("REPLACE INTO notes VALUES (?, ?)", (key, with_checksum(value, key.encode())))
    if update.receipt:
        receipt_key, reply = update.receipt
        receipts.insert(db, receipt_key, with_checksum(reply, receipt_key), time.time())


def _records(db: sqlite3.Connection) -> tuple[list[Record], list[str]]:
    """The intact records, and the names of those that fail their checksum."""
    records, unreadable = [], []
    for name, checksummed in db.execute("SELECT name, record FROM tensors").fetchall():
        try:
            records.append(Record.decode(checksummed))
            is_named = records[-1].name == name
        except Corruption:
            unreadable.append(name)
            is_named = isinstance(name, str)
        if not is_named:
            raise Corruption("a tensor's name in the catalogue is not the one in its record")
    return records, unreadable


@contextlib.contextmanager
def _translate_open_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (Corruption, UnicodeDecodeError) as damage:  # SQLite's messages quote a damaged schema.
        raise errors.folder_damaged(path, damage) from None
    except FAILURES as failure:
        code = getattr(failure, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            raise errors.folder_damaged(path, f"SQLite cannot read catalogue.db ({failure})") from None
        raise FailedPrecondition(
            "BAD_FOLDER", f"cannot use {path} as a data folder: {errors.cause(failure)}"
        ) from None
