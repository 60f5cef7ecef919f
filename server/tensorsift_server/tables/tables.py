"""Carries out table requests: finds the table, orders its writers, and answers retries."""

import asyncio
import contextlib
import contextvars
import functools
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import cachetools

from tensorsift import Conflict, Error, NotFound
from tensorsift.v1 import table_pb2 as pb
from tensorsift_server.errors import clear_frames, quoted
from tensorsift_server.execute.compiled.plan import Compiler
from tensorsift_server.execute.executor import Executor
from tensorsift_server.execute.request import Request
from tensorsift_server.execute.transaction import recorded_reply
from tensorsift_server.store.locks import NameLocks
from tensorsift_server.tables import compaction, writes
from tensorsift_server.tables.guard import TableGuard
from tensorsift_server.tables.layout import Schema, schema_name
from tensorsift_server.tables.runner import Operation, Retry, Run
from tensorsift_server.tables.stored import StoredTable, TableCatalogue
from tensorsift_server.telemetry.trace import TRACE, Trace

log = logging.getLogger(__name__)

MAX_TRACKED = 4096  # Tables whose churn is remembered. Any other is measured after its next change.
WIDE_COLUMNS = 32  # A program on more columns is built off the event loop.


class Tables:
    """The tables of one executor, whose guard it sets. Not thread-safe: use it from the event loop.

    A request is compiled for the schema as it is, and its programs check the schema's etag. If the table has
    changed meanwhile, the request starts again.
    """

    def __init__(self, executor: Executor, compiler: Compiler) -> None:
        self.executor, self._store = executor, executor.store
        self.catalogue = TableCatalogue(executor.store)
        executor.guard = self._guard = TableGuard(executor.store, self.catalogue)
        self._run = functools.partial(Run, executor, compiler)
        self._locks = NameLocks()
        #: By the etag of the table's schema, which no later table of its name has.
        self._churn: cachetools.LRUCache[str, compaction.Churn] = cachetools.LRUCache(MAX_TRACKED)
        self._compactions: dict[str, asyncio.Task[None]] = {}

    def names(self, prefix: str, after: str) -> Iterator[str]:
        """The tables whose tensors all start with `prefix`, in the order of their prefixes."""
        start = max(prefix, after + "/" if after else "")
        prefixes = self._store.catalogue.table_prefixes.irange(start, inclusive=(start != after + "/", True))
        return (found[:-1] for found in itertools.takewhile(lambda found: found.startswith(prefix), prefixes))

    async def read(
        self, request: Request, name: str, operation: Callable[[Schema], Operation], is_large: bool
    ) -> Any:
        while True:
            schema, etags = self.catalogue.schema(name)
            with _unless_stale():
                return await self._run(request, etags).complete(
                    operation(schema), is_large or len(schema.columns) > WIDE_COLUMNS
                )

    async def create(
        self, request: Request, name: str, retry: Retry | None, operation: Operation, is_large: bool
    ) -> Any:
        async with self._writing(request, name, retry) as recorded:
            if recorded is not None:
                return pb.CreateTableResponse.FromString(recorded)
            self._guard.check_unused(name)
            return await self._run(request, {}, retry).complete(operation, is_large)

    async def drop(self, request: Request, name: str, retry: Retry | None) -> Any:
        """This does not read the schema, so a damaged table can be dropped."""
        async with self._writing(request, name, retry) as recorded:
            while recorded is None:
                etags = {schema_name(name): self.catalogue.entry(name).etag}
                names = [entry.name for entry in self._store.catalogue.listed(name + "/")]
                with _unless_stale():
                    return await self._run(request, etags, retry).complete(writes.drop_table(names), False)
        return pb.DropTableResponse()

    async def write(
        self,
        request: Request,
        name: str,
        retry: Retry | None,
        operation: Callable[[StoredTable], Operation],
        reply_type: Any,
        is_large: bool,
    ) -> Any:
        """Run an upsert or a delete."""
        async with self._writing(request, name, retry) as recorded:
            while recorded is None:
                table = self.catalogue.find(name)
                with _unless_stale():
                    run = self._run(request, table.etags, retry)
                    reply = await run.complete(
                        operation(table), is_large or len(table.schema.columns) > WIDE_COLUMNS
                    )
                    self._note_change(
                        table, reply.updated if isinstance(reply, pb.UpsertRowsResponse) else reply.deleted
                    )
                    return reply
        return reply_type.FromString(recorded)

    async def stop(self) -> None:
        for task in (tasks := list(self._compactions.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    @contextlib.asynccontextmanager
    async def _writing(self, request: Request, name: str, retry: Retry | None) -> AsyncIterator[bytes | None]:
        """Hold the table's write lock, and yield the recorded reply if the write has been committed."""
        request.trace.enter("locks")
        await self._locks.acquire(claims := [(name, True)])
        try:
            receipt = await self._store.journal.find_receipt(retry.key) if retry else None
            yield recorded_reply(receipt, retry.request_id, retry.fingerprint) if retry and receipt else None
        finally:
            self._locks.release(claims)

    def _note_change(self, before: StoredTable, rows: int) -> None:
        """Start a compaction if one may be due. Only the table's later writes wait for it."""
        name = before.schema.table
        if not before.schema.heaps or name in self._compactions:
            return
        if churn := self._churn.get(before.etags[schema_name(name)]):
            churn.rows += rows
        if not churn or churn.is_due(before):
            self._compactions[name] = asyncio.create_task(self._compact(name), context=contextvars.Context())

    async def _compact(self, name: str) -> None:
        TRACE.set(trace := Trace("compact"))
        request = Request(self.executor.pool.host.memory, trace)
        try:
            async with self._writing(request, name, None):
                table, (_, etags) = self.catalogue.find(name), self.catalogue.schema(name)
                churn = self._churn[etags[schema_name(name)]] = compaction.Churn(compaction.heap_items(table))
                await self._run(request, etags).complete(compaction.compact(table), False)
                churn.heap_items = compaction.heap_items(self.catalogue.find(name))
        except (NotFound, Conflict):
            pass  # The table has been dropped or replaced.
        except Error as error:
            log.warning("the text of table %s could not be compacted: %s", quoted(name), error)
            clear_frames(error)
        finally:
            del self._compactions[name]


@contextlib.contextmanager
def _unless_stale() -> Iterator[None]:
    try:
        yield
    except Conflict as error:
        if error.reason != "STALE_ETAG":
            raise
        clear_frames(error)
