"""A shard's executor: the ordinary one, with a commit that waits halfway for the gateway's decision."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

from tensorsift import Conflict, DataLoss
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.errors import quoted
from tensorsift_server.execute.call import Call, Result
from tensorsift_server.execute.executor import LocalExecutor
from tensorsift_server.execute.transaction import Transaction
from tensorsift_server.plan.program import ReadWriteSet
from tensorsift_server.store.journal import Commit
from tensorsift_server.store.store import Store


@dataclass
class _Prepared:
    #: Gives up the locks on its names.
    release: Callable[[], None]
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class Participant:
    """A transaction is named by the etags that it writes. It is committed if the gateway knows one."""

    def __init__(self, pool: DevicePool, store: Store, optimise: bool) -> None:
        self._local = LocalExecutor(pool, store, optimise)
        self.store, self.engine = store, self._local.engine
        self._prepared: dict[str, _Prepared] = {}

    async def run(self, call: Call) -> Result:
        """Run a call that only reads."""
        with self._requiring_parts(call):
            return await self._local.run(call)

    async def prepare(self, call: Call, named: Callable[[str], None]) -> dict[str, str]:
        """Make the call's writes durable, and give their etags. Once `named` has been told the transaction,
        that must be settled, even if this raises."""
        local = Transaction(self.store, call)
        await local.lock()
        try:
            with self._requiring_parts(call):
                snapshot = local.take_snapshot()
            outcome = await self.engine.run(call, snapshot)
            entries, patches = await self.store.prepare(outcome.changes)
        except BaseException:
            local.unlock()
            raise
        transaction = " ".join(entry.etag for entry in entries)
        prepared = self._prepared[transaction] = _Prepared(local.unlock)
        named(transaction)
        async with prepared.turn:
            await self.store.prepare_txn(transaction, Commit(entries, patches, [], None))
        return {entry.name: entry.etag for entry in entries}

    async def settle(self, transaction: str, keep: bool) -> None:
        """Apply it or forget it. A repeat does nothing."""
        if prepared := self._prepared.get(transaction):
            async with prepared.turn:
                if transaction in self._prepared:
                    await self._finish(transaction, keep)
                    self._prepared.pop(transaction).release()

    async def catch_up(self, etags: Collection[str]) -> None:
        """Apply the transactions that these etags come from, whose decisions are still on their way."""
        for transaction in [one for one in self._prepared if _is_among(one, etags)]:
            await asyncio.shield(self.settle(transaction, True))

    async def settle_all(self, etags: Collection[str]) -> None:
        """Keep the transactions that these etags come from, also of an earlier process, and no others."""
        for transaction in list(self._prepared):
            await self.settle(transaction, _is_among(transaction, etags))
        for transaction in self.store.prepared_txns():
            await self._finish(transaction, _is_among(transaction, etags))

    async def drop(self, parts: Mapping[str, str]) -> None:
        """Delete those of these names that still have these etags."""
        await self.catch_up(set(parts.values()))
        release = await self.store.lock(ReadWriteSet(frozenset(), frozenset(parts)))
        try:
            found = filter(None, map(self.store.catalogue.find, parts))
            if names := [entry.name for entry in found if entry.etag == parts[entry.name]]:
                await self.store.commit(Commit([], {}, names, None))
        finally:
            release()

    async def _finish(self, transaction: str, keep: bool) -> None:
        await (self.store.commit_txn if keep else self.store.abort_txn)(transaction)

    @contextlib.contextmanager
    def _requiring_parts(self, call: Call) -> Iterator[None]:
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


def _is_among(transaction: str, etags: Collection[str]) -> bool:
    return any(etag in etags for etag in transaction.split())
