"""Commits, on disk: the files of their pieces first, then one transaction in the catalogue."""

import contextlib
import logging
import secrets
import sqlite3
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from tensorsift import Error, FailedPrecondition
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.errors import quoted
from tensorsift_server.ir.dtypes import NUMPY_DTYPE
from tensorsift_server.store.disk import errors, recovery
from tensorsift_server.store.disk.checkpoints import Checkpoints
from tensorsift_server.store.disk.data_dir import Folder
from tensorsift_server.store.disk.database import Database
from tensorsift_server.store.disk.errors import FAILURES, Corruption
from tensorsift_server.store.disk.idempotency import Receipts
from tensorsift_server.store.disk.records import Record, Update, unseal, with_checksum
from tensorsift_server.store.disk.segment_store import Chain, SegmentStore, drop_some
from tensorsift_server.store.disk.segments import PendingSegment, Segment, SegmentRange
from tensorsift_server.store.journal import Commit, Step, update_notes
from tensorsift_server.store.store import Store

log = logging.getLogger(__name__)


class DiskJournal:
    """A `Journal` in a folder. Construction blocks; the rest is for the event loop's thread alone."""

    durable = True

    def __init__(self, path: Path) -> None:
        self._chains: dict[str, Chain] = {}
        self._checkpoints: Checkpoints | None = None
        #: Each staged commit, and the weight that it adds to each chain.
        self._staged: dict[str, tuple[Update, dict[str, int]]] = {}
        with _opening(path), contextlib.ExitStack() as opened:
            self._folder = opened.enter_context(contextlib.closing(Folder(path)))
            self._database = opened.enter_context(contextlib.closing(Database(self._folder)))
            self._shelf = opened.enter_context(contextlib.closing(SegmentStore(self._folder, self._database)))
            self._receipts = Receipts(self._database)
            db = self._database.connection
            for record in _records(db)[0]:
                self._chains[record.name] = Chain(record.chain, record.last)
            for transaction, sealed in db.execute("SELECT id, record FROM staged ORDER BY rowid").fetchall():
                self._staged[transaction] = Update.unsealed(str(transaction), sealed), {}
            notes = db.execute("SELECT key, value FROM notes").fetchall()
            self._notes = {key: unseal(sealed, str(key).encode()) for key, sealed in notes}
            self._opened = opened.pop_all()
        self._commits_at_tidy = self._database.commits

    @property
    def notes(self) -> Mapping[str, bytes]:
        return self._notes

    def staged(self) -> list[str]:
        return list(self._staged)

    async def restore(self, store: Store, pool: DevicePool) -> None:
        if self._staged:
            raise FailedPrecondition(
                "COMMITS_IN_DOUBT",
                f"{self._folder.path} is a shard's, with commits to settle; start its gateway",
            )
        loaded, expired = await self._database.read(lambda db: self._load(db, pool))
        for record, view, device, _, weight, damage in loaded:
            store.catalogue.publish(
                store.new_entry(record.name, view, device, record.etag, record.expires, damage)
            )
            if damage:
                log.error("%s is damaged: %s", quoted(record.name), damage)
            else:
                self._chains[record.name].weight = weight
                if device.name != record.device:
                    log.warning(
                        "%s was on %s, and is now on %s", quoted(record.name), record.device, device.name
                    )
        if not any(one.damage for one in loaded):  # What looks unused may be what a damaged tensor lacks.
            await self._sweep({one.record.chain: one.first for one in loaded})
        if expired:
            with contextlib.suppress(Error):
                remember = await self._transact(Update([], expired, None, {}), [], {})
                await remember()
        self._checkpoints = Checkpoints(store, self._shelf, self._database, self._chains)

    async def find_receipt(self, key: bytes) -> bytes | None:
        return await self._receipts.find(key)

    async def record(self, commit: Commit) -> Step:
        update, drafts = await self._drafted(commit)
        async with self._shelf.adding(drafts) as pieces:
            return await self._transact(update, pieces, _weights(drafts))

    async def stage(self, transaction: str, commit: Commit) -> None:
        update, drafts = await self._drafted(commit)

        def change(db: sqlite3.Connection) -> None:
            for piece in pieces:
                piece.insert(db)
            db.execute("INSERT INTO staged VALUES (?, ?)", (transaction, update.sealed(transaction)))

        async with self._shelf.adding(drafts) as pieces:
            await self._database.write(change, frees=not update.records)
        self._staged[transaction] = update, _weights(drafts)

    async def settle(self, transaction: str, keep: bool) -> None:
        if transaction not in self._staged:
            return
        update, weights = self._staged[transaction]
        if keep:
            remember = await self._transact(update, [], weights, transaction)
            await remember()
        else:
            added = [
                SegmentRange(record.chain, record.last, record.last)
                for record in update.records
                if not (old := self._chains.get(record.name))
                or (old.id, old.last) != (record.chain, record.last)
            ]

            def change(db: sqlite3.Connection) -> list[list[str | None]]:
                db.execute("DELETE FROM staged WHERE id = ?", (transaction,))
                return drop_some(db, added)

            await self._shelf.drop(added, await self._database.write(change, frees=True))
        self._staged.pop(transaction, None)

    async def maintain(self) -> None:
        if self._checkpoints:
            self._checkpoints.maintain()
        with contextlib.suppress(Error):  # The log has said why, and all of this can wait.
            await self._receipts.expire()
            if self._commits_at_tidy == self._database.commits:  # A busy catalogue reuses its free pages.
                await self._database.shrink()
        self._commits_at_tidy = self._database.commits

    def close(self) -> None:
        if self._checkpoints:
            self._checkpoints.close()
        self._opened.close()

    async def _drafted(self, commit: Commit) -> tuple[Update, list[PendingSegment]]:
        """A patch lengthens its name's chain. Any other write starts a new one."""
        assert self._checkpoints, "`restore` comes first"
        records, drafts = [], []
        for entry in commit.entries:
            view, device = entry.view, entry.device
            if patch := commit.patches.get(entry.name):
                chain, last = self._chains[entry.name].id, self._chains[entry.name].last
                if patch.values.size:
                    await self._checkpoints.before_patch(entry.name, patch.base.nbytes)
                    last += 1
                    drafts.append(PendingSegment.of_patch(chain, last, device, patch))
            else:
                chain, last = secrets.token_hex(12), 0
                drafts.append(PendingSegment(Segment(chain, last, 0, view.nbytes), device, view))
            dtype = NUMPY_DTYPE[view.dtype].name
            records.append(
                Record(entry.name, dtype, view.shape, entry.etag, entry.expires, device.name, chain, last)
            )
        return Update(records, list(commit.deletes), commit.receipt, dict(commit.notes)), drafts

    async def _transact(
        self,
        update: Update,
        pieces: list[Segment | PendingSegment],
        weights: Mapping[str, int],
        staged: str | None = None,
    ) -> Step:
        """Make `update` current on disk. The step does so in memory, and drops the replaced chains."""
        new_chains = dict.fromkeys(update.deletes, "") | {
            record.name: record.chain for record in update.records
        }
        replaced = [
            SegmentRange(old.id)
            for name, new in new_chains.items()
            if (old := self._chains.get(name)) and old.id != new
        ]

        def change(db: sqlite3.Connection) -> list[list[str | None]]:
            dropped = drop_some(db, replaced)
            for piece in pieces:
                piece.insert(db)
            _write(db, update)
            if staged is not None:
                db.execute("DELETE FROM staged WHERE id = ?", (staged,))
            return dropped

        async def remember() -> None:
            for record in update.records:
                chain = self._chains.get(record.name)
                if not chain or chain.id != record.chain:
                    chain = self._chains[record.name] = Chain(record.chain, 0)
                chain.last = record.last
                chain.weight += weights.get(chain.id, 0)
            for name in update.deletes:
                self._chains.pop(name, None)
            update_notes(self._notes, update.notes)
            await self._shelf.drop(replaced, dropped)

        if update.receipt:
            self._receipts.expect(update.receipt)
        dropped = await self._database.write(change, frees=staged is not None or not update.records)
        return remember

    def _load(self, db: sqlite3.Connection, pool: DevicePool) -> tuple[list[recovery.Loaded], list[str]]:
        """Every tensor, and the names that have expired."""
        (records, unreadable), now = _records(db), time.time()
        live = [record for record in records if record.expires is None or record.expires > now]
        places, loader = recovery.place(live, pool), recovery.Loader(db, self._folder, pool.host)
        loaded = [loader.load(record, places[record.name]) for record in live]
        for name in unreadable:
            unknown = Record(name, "uint8", (0,), secrets.token_hex(12), None, pool.host.name, "", 0)
            loaded.append(
                recovery.damaged(unknown, pool.host, "its record in the catalogue fails its checksum")
            )
        return loaded, [record.name for record in records if record.name not in places]

    async def _sweep(self, firsts: Mapping[str, int]) -> None:
        """Delete what commits and checkpoints left when cut short. `firsts` has each chain's start."""

        def leftovers(db: sqlite3.Connection) -> tuple[list[SegmentRange], set[str]]:
            chains = db.execute("SELECT chain, min(number) FROM pieces GROUP BY chain")
            unused = [
                SegmentRange(chain, 0, firsts[chain] - 1) if chain in firsts else SegmentRange(chain)
                for chain, lowest in chains
                if firsts.get(chain) != lowest
            ]
            return unused, self._folder.file_names() - {
                file for (file,) in db.execute("SELECT file FROM pieces")
            }

        unused, orphans = await self._database.read(leftovers)
        await self._shelf.remove(orphans)
        await self._shelf.drop(unused)


def _weights(drafts: list[PendingSegment]) -> dict[str, int]:
    return {draft.piece.chain: draft.piece.weight for draft in drafts}


def _write(db: sqlite3.Connection, update: Update) -> None:
    for record in update.records:
        db.execute("REPLACE INTO tensors VALUES (?, ?)", (record.name, record.sealed()))
    for name in update.deletes:
        db.execute("DELETE FROM tensors WHERE name = ?", (name,))
    for key, value in update.notes.items():
        if value is None:
            db.execute("DELETE FROM notes WHERE key = ?", (key,))
        else:
            db.execute("REPLACE INTO notes VALUES (?, ?)", (key, with_checksum(value, key.encode())))
    if update.receipt:
        Receipts.insert(db, update.receipt)


def _records(db: sqlite3.Connection) -> tuple[list[Record], list[str]]:
    """The sound records, and the names of the others."""
    records, unreadable = [], []
    for name, sealed in db.execute("SELECT name, record FROM tensors").fetchall():
        try:
            records.append(Record.unsealed(sealed))
            is_named = records[-1].name == name
        except Corruption:
            unreadable.append(name)
            is_named = isinstance(name, str)
        if not is_named:
            raise Corruption("a tensor's name in the catalogue is not the one in its record")
    return records, unreadable


@contextlib.contextmanager
def _opening(path: Path) -> Iterator[None]:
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
