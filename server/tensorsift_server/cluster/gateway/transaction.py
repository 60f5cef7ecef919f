"""One call's transaction with the shards, and the reader of a shard's chunked reply."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import itertools
import math
import time
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any, TypeVar

from tensorsift import Error, InvalidArgument, Unavailable
from tensorsift._shared.dtypes import Array
from tensorsift_kernels import counters
from tensorsift_kernels.view import DType, Shape
from tensorsift_server.cluster.expr import Constant, Expr, Subprogram
from tensorsift_server.cluster.gateway.shard_client import ShardClient
from tensorsift_server.cluster.partitioning import Partitioning
from tensorsift_server.cluster.protocol import SHARD_CHUNK_BYTES, ShardCall, ShardReply
from tensorsift_server.device.allocator import CachingAllocator
from tensorsift_server.ir.dtypes import array_of, bytes_of

_Result = TypeVar("_Result")

#: How long a commit waits for a silent shard. It is short, since a decided write will be applied regardless.
APPLY_SECONDS = 2.0
_TXN_IDS = itertools.count()


class ShardTransaction:
    """Coordinator state for one call's messages to the shards, including its two-phase commit.

    Shards keep the call's transfers, snapshot and prepared writes under its transaction id, until `close`.
    """

    def __init__(self, clients: Sequence[ShardClient], host: CachingAllocator, deadline: float) -> None:
        self.partitioning = Partitioning(len(clients))
        self.host = host
        self._clients, self._deadline, self._txn_id = clients, deadline, next(_TXN_IDS)
        #: The session in which the call first reached each shard. All its later messages use the same one.
        self._sessions: dict[int, int] = {}
        self._in_flight: dict[int, set[asyncio.Task[Any]]] = collections.defaultdict(set)
        #: The shards that may have state under the transaction id, and so need a `release`.
        self._with_state: set[int] = set()
        #: The shards that were asked to prepare.
        self._participants: set[int] = set()
        #: By shard: the request to retain the call's versions, and whether that has failed.
        self._retaining: dict[int, asyncio.Task[None]] = {}
        self._overtaken: set[int] = set()
        self._decided: asyncio.Future[None] | None = None
        self._commits: dict[int, asyncio.Task[None]] = {}
        #: Whether the gateway's journal has the decision to commit. Nothing may then be aborted.
        self.is_decision_recorded = False
        self._is_committed = self._closes_on_commit = False

    def post(self, shard: int, method: str, *arguments: Any) -> asyncio.Task[Any]:
        """Send a message under the transaction id, and return the task of its reply without waiting."""
        client, in_flight = self._clients[shard], self._in_flight[shard]
        if not client.session:
            raise client.unavailable()
        if shard in self._overtaken:
            raise self._snapshot_lost(shard)
        session = self._sessions.setdefault(shard, client.session)
        task = client.spawn(client.send(session, method, self._txn_id, *arguments))
        in_flight.add(task)
        task.add_done_callback(in_flight.discard)
        self._with_state.add(shard)
        return task

    async def await_reply(self, shard: int, task: asyncio.Task[_Result]) -> _Result:
        return await self._clients[shard].await_reply(task, self._deadline)

    async def open_readers(self, outputs: Mapping[int, Sequence[Expr]]) -> dict[int, ReplyReader]:
        """Compute each shard's expressions on that shard, and return a reader of each reply."""
        programs = {shard: Subprogram(exprs, {}) for shard, exprs in outputs.items()}
        stateless = set(outputs) - self._with_state
        replies = await self._call_shards("run", programs)
        # A reply that fits in one chunk leaves no state on its shard.
        if finished := {
            shard for shard in stateless.difference(self._retaining) if not replies[shard].cursor
        }:
            counters.count("cluster.reply.single_message", len(finished))
            self._with_state -= finished
        return {shard: ReplyReader(self, shard, reply) for shard, reply in replies.items()}

    async def fetch(self, outputs: Mapping[int, Sequence[Expr]]) -> dict[int, list[Array]]:
        """Compute each shard's expressions on that shard, and return the arrays by shard."""
        readers = await self.open_readers(outputs)
        return await _await_all({shard: reader.read_arrays() for shard, reader in readers.items()})

    def retain(self, shard: int, etags: Mapping[str, str]) -> asyncio.Task[None]:
        """Have a shard keep these versions until `close`. If it does not, the call can no longer use it."""

        async def confirm(reply: asyncio.Task[None] | None) -> None:
            with contextlib.suppress(Error):
                if reply:
                    return await self._clients[shard].await_reply(reply, time.monotonic() + APPLY_SECONDS)
            self._overtaken.add(shard)

        if shard not in self._retaining:
            counters.count("cluster.snapshot.retained")
            reply = self.post(shard, "retain", etags) if self._clients[shard].session else None
            self._retaining[shard] = self._clients[shard].spawn(confirm(reply))
        return self._retaining[shard]

    async def prepare(self, writes: Mapping[int, Mapping[str, Expr]]) -> dict[int, dict[str, str]]:
        """Have each shard make its writes durable but not visible. Return their etags, by shard and name."""
        self._decided = asyncio.get_running_loop().create_future()
        for shard in writes:
            undecided = self._clients[shard].undecided
            undecided.add(self._decided)
            self._decided.add_done_callback(undecided.discard)
        self._participants.update(writes)
        return await self._call_shards(
            "prepare", {shard: Subprogram([], exprs) for shard, exprs in writes.items()}
        )

    def commit(self, obsolete: Mapping[int, Mapping[str, str]]) -> None:
        """Tell the shards to commit, and to delete the `obsolete` parts. Record the decision first."""
        for shard in self._participants.union(obsolete):
            client = self._clients[shard]
            session = self._sessions[shard] if shard in self._participants else client.session
            self._commits[shard] = client.spawn(self._commit(client, session, obsolete.get(shard, {})))
        self._mark_decided()
        self._is_committed = True
        if self._closes_on_commit:
            self.close()

    async def wait_for_commits(self) -> None:
        """Wait briefly for the shards to commit, so that replaced parts are freed before the reply."""
        deadline = min(self._deadline, time.monotonic() + APPLY_SECONDS)
        for shard, task in self._commits.items():
            with contextlib.suppress(Unavailable):
                await self._clients[shard].await_reply(task, deadline)

    def close(self) -> None:
        """Abort what is not committed, and free the transaction's state on the shards."""
        if self.is_decision_recorded and not self._is_committed:
            # The commit is pending in the gateway's store, which will call `commit` once it is applied.
            self._closes_on_commit = True
            return
        self._mark_decided()
        for shard in self._with_state:
            self._clients[shard].spawn(self._release(shard))

    async def _call_shards(self, method: str, programs: Mapping[int, Subprogram]) -> dict[int, Any]:
        """Send each shard its subprogram, and await them all. An error names the caller's node."""

        async def run(shard: int, task: asyncio.Task[Any]) -> Any:
            try:
                return await self.await_reply(shard, task)
            except Error as error:
                if shard in self._overtaken:
                    raise self._snapshot_lost(shard) from None
                caveat = ", which counts only its own rows" if isinstance(error, InvalidArgument) else ""
                raise programs[shard].relocate(error, f" on shard {shard}{caveat}") from None

        tasks = {shard: self.post(shard, method, _shard_call(program)) for shard, program in programs.items()}
        return await _await_all({shard: run(shard, task) for shard, task in tasks.items()})

    async def _commit(self, client: ShardClient, session: int, obsolete: Mapping[str, str]) -> None:
        try:
            await client.send(session, "commit", self._txn_id, obsolete)
        except Error as error:
            # A newer session may have been told to keep the parts that are now obsolete.
            if obsolete:
                client.reattach(error)
            client.end_session(session, error)

    async def _release(self, shard: int) -> None:
        client, session, in_flight = self._clients[shard], self._sessions[shard], set(self._in_flight[shard])
        if shard in self._commits:
            await self._commits[shard]
        try:
            # The first release cancels the messages in flight, but may arrive before them, so it is repeated.
            if in_flight:
                await client.send(session, "release", self._txn_id)
                await asyncio.wait(in_flight)
            await client.send(session, "release", self._txn_id)
        except Error as error:
            client.end_session(session, error)

    @staticmethod
    def _snapshot_lost(shard: int) -> Unavailable:
        return Unavailable(
            "SHARD_UNAVAILABLE", f"shard {shard} could not keep this call's snapshot; try again"
        )

    def _mark_decided(self) -> None:
        if self._decided and not self._decided.done():
            self._decided.set_result(None)


class ReplyReader:
    """Reads the bytes of a shard's reply, prefetching the next chunk while the current one is consumed."""

    _chunk: memoryview
    _next_chunk: asyncio.Task[bytes]

    def __init__(self, shard_txn: ShardTransaction, shard: int, reply: ShardReply) -> None:
        self._shard_txn, self._shard, self._cursor, self._types = shard_txn, shard, reply.cursor, reply.types
        self._remaining_bytes = sum(dtype.size * math.prod(shape) for dtype, shape in reply.types)
        self._charge = shard_txn.host.charge(min(self._remaining_bytes, 2 * SHARD_CHUNK_BYTES))
        self._accept_chunk(reply.first_chunk)

    async def read(self, max_bytes: int) -> memoryview:
        """The next bytes: at most `max_bytes`, and no more than remain in one chunk."""
        if not self._chunk:
            self._accept_chunk(await self._shard_txn.await_reply(self._shard, self._next_chunk))
        taken, self._chunk = self._chunk[:max_bytes], self._chunk[max_bytes:]
        return taken

    async def read_arrays(self) -> list[Array]:
        return [await self._read_array(dtype, shape) for dtype, shape in self._types]

    async def _read_array(self, dtype: DType, shape: Shape) -> Array:
        view = self._shard_txn.host.empty(dtype, shape)
        rest = bytes_of(view).data
        while rest:
            taken = await self.read(len(rest))
            rest[: len(taken)], rest = taken, rest[len(taken) :]
        return array_of(view)

    def _accept_chunk(self, chunk: bytes) -> None:
        self._chunk = memoryview(chunk)
        self._remaining_bytes -= len(chunk)
        if self._remaining_bytes:
            counters.count("cluster.reply.prefetch")
            self._next_chunk = self._shard_txn.post(self._shard, "read_chunk", self._cursor)


def _shard_call(program: Subprogram) -> ShardCall:
    inputs = [value.array if isinstance(value, Constant) else value for value in program.inputs]
    literals = [isinstance(value, Constant) and value.literal for value in program.inputs]
    return ShardCall(program.encoded, inputs, literals, program.etags)


async def _await_all(waits: Mapping[int, Awaitable[_Result]]) -> dict[int, _Result]:
    """Await a result for each shard, concurrently. The first error cancels the other waits."""
    if len(waits) == 1:
        counters.count("cluster.await.single_shard")
        return {shard: await wait for shard, wait in waits.items()}
    tasks = [asyncio.ensure_future(wait) for wait in waits.values()]
    try:
        return dict(zip(waits, await asyncio.gather(*tasks), strict=True))
    finally:
        for task in tasks:
            task.cancel()
