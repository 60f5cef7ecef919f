"""A shard's side of the two-phase commit."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorsift import Conflict, DataLoss
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.errors import quoted
from tensorsift_server.execute.call import Call, Result
from tensorsift_server.execute.executor import LocalExecutor
from tensorsift_server.execute.transaction import Transaction
from tensorsift_server.store.entry import Entry
from tensorsift_server.store.journal import Commit
from tensorsift_server.store.latches import Reader
from tensorsift_server.store.store import Store


class Retained(NamedTuple):
    """Versions that a call of the gateway may still ask for, and the parked reader that keeps them."""

    snapshot: dict[str, Entry]
    reader: Reader


@dataclass
class _PreparedTxn:
    """A transaction that this process has begun to prepare, and has neither committed nor aborted."""

    #: Releases the locks on the transaction's names.
    release: Callable[[], None]
    #: Keeps its prepare, commit and abort from running at the same time.
    mutex: asyncio.Lock = field(default_factory=asyncio.Lock)


class Participant:
    """A shard's executor. Reads run as on a single server, and writes wait for the gateway's decision.

    The *prepared id* of a transaction is the etags that it writes, joined with spaces. Unlike the gateway's
    transaction id, it is kept on disk. The transaction was committed if the gateway lists any of those etags.
    """

    def __init__(self, pool: DevicePool, store: Store, optimise: bool) -> None:
        self._local = LocalExecutor(pool, store, optimise)
        self.store, self.engine = store, self._local.engine
        self._prepared: dict[str, _PreparedTxn] = {}

    async def retain(self, etags: Mapping[str, str]) -> Retained:
        """Keep these versions readable through later commits, until their reader is closed."""
        await self.commit_matching(set(etags.values()))
        reader = await self.store.open_reader(frozenset(etags))
        found = filter(None, map(self.store.catalogue.find, etags))
        snapshot = {
            entry.name: entry for entry in found if entry.etag == etags[entry.name] and not entry.damage
        }
        reader.views = {name: entry.view for name, entry in snapshot.items()}
        reader.park()
        return Retained(snapshot, reader)

    async def run(self, call: Call, retained: Callable[[], Retained | None]) -> Result:
        """Run a call that only reads. If a commit has replaced its versions, `retained` gives them."""
        with self._stale_etag_as_data_loss(call):
            try:
                return await self._local.run(call)
            except Conflict:
                kept = retained()
                if not kept or not kept.snapshot.keys() >= call.etags.keys():
                    raise
        transaction = Transaction(self.store, call)
        snapshot = {name: kept.snapshot[name] for name in call.etags}
        views = {name: entry.view for name, entry in snapshot.items()}
        with contextlib.closing(self.store.latches.open_parked(views, kept.reader)) as reader:
            transaction.snapshot, transaction.reader = snapshot, reader
            plan = await self.engine.plan(call, snapshot)
            return transaction.make_result(await self.engine.run(call, plan, snapshot, reader))

    async def prepare(self, call: Call, on_prepare: Callable[[str], None]) -> dict[str, str]:
        """Make the call's writes durable but not visible, and return their etags by name.

        `on_prepare` is given the prepared id. From then on the transaction holds its locks, and must be
        committed or aborted even if this raises.
        """
        transaction = Transaction(self.store, call)
        await transaction.lock()
        try:
            with self._stale_etag_as_data_loss(call):
                snapshot = transaction.take_snapshot()
            outcome = await self.engine.run(call, await self.engine.plan(call, snapshot), snapshot)
            entries, patches = await self.store.prepare(outcome.changes)
        except BaseException:
            transaction.unlock()
            raise
        prepared_id = " ".join(entry.etag for entry in entries)
        prepared = self._prepared[prepared_id] = _PreparedTxn(transaction.unlock)
        on_prepare(prepared_id)
        async with prepared.mutex:
            await self.store.prepare_txn(prepared_id, Commit(entries, patches, [], None))
        return {entry.name: entry.etag for entry in entries}

    async def commit_txn(self, prepared_id: str) -> None:
        """Apply a prepared transaction, and release its locks. A repeat does nothing."""
        await self._resolve(prepared_id, commit=True)

    async def abort_txn(self, prepared_id: str) -> None:
        """Discard a prepared transaction, and release its locks. A repeat does nothing."""
        await self._resolve(prepared_id, commit=False)

    async def commit_matching(self, etags: Collection[str]) -> None:
        """Commit the prepared transactions that wrote any of these etags.

        The gateway names only committed etags, so a message that overtakes a `commit` implies the decision.
        """
        for prepared_id in [prepared_id for prepared_id in self._prepared if _wrote_any(prepared_id, etags)]:
            await asyncio.shield(self.commit_txn(prepared_id))

    async def resolve_all(self, etags: Collection[str]) -> None:
        """Commit the prepared transactions that wrote any of `etags`, even before a restart. Abort others."""
        for prepared_id in list(self._prepared):
            await self._resolve(prepared_id, _wrote_any(prepared_id, etags))
        for prepared_id in self.store.prepared_txns():
            await self._end_in_store(prepared_id, _wrote_any(prepared_id, etags))

    async def drop_parts(self, parts: Mapping[str, str]) -> None:
        """Delete each named part, if it still has the given etag."""
        await self.commit_matching(set(parts.values()))
        async with self.store.lock_exclusive(parts):
            found = filter(None, map(self.store.catalogue.find, parts))
            if names := [entry.name for entry in found if entry.etag == parts[entry.name]]:
                await self.store.commit(Commit([], {}, names, None))

    async def _resolve(self, prepared_id: str, commit: bool) -> None:
        if prepared := self._prepared.get(prepared_id):
            async with prepared.mutex:
                if prepared_id in self._prepared:
                    await self._end_in_store(prepared_id, commit)
                    self._prepared.pop(prepared_id).release()

    async def _end_in_store(self, prepared_id: str, commit: bool) -> None:
        await (self.store.commit_txn if commit else self.store.abort_txn)(prepared_id)

    @contextlib.contextmanager
    def _stale_etag_as_data_loss(self, call: Call) -> Iterator[None]:
        """Report a stale etag as data loss: the gateway names only versions that this shard has stored."""
        try:
            yield
        except Conflict:
            held = {
                entry.name: entry.etag for entry in filter(None, map(self.store.catalogue.find, call.etags))
            }
            name = next(name for name, etag in call.etags.items() if held.get(name) != etag)
            cause = "are not in its folder" if self.store.journal.durable else "were lost when it restarted"
            raise DataLoss(
                "SHARD_LOST",
                f"a shard's rows of {quoted(name)} {cause}; store the tensor again, or delete it",
            ) from None


def _wrote_any(prepared_id: str, etags: Collection[str]) -> bool:
    return any(etag in etags for etag in prepared_id.split())
