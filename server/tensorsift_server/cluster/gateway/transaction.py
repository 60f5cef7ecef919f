"""One call's dealings with the shards."""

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
from tensorsift_kernels.view import DType, Shape
from tensorsift_server.cluster.expr import Constant, Expr, Subprogram
from tensorsift_server.cluster.gateway.shard_client import ShardClient
from tensorsift_server.cluster.partitioning import Layout
from tensorsift_server.cluster.protocol import PIECE_BYTES, Job, Reply
from tensorsift_server.device.allocator import CachingAllocator
from tensorsift_server.ir.dtypes import array_of, bytes_of

_Result = TypeVar("_Result")

#: A write that is decided will be applied whatever happens, so its caller waits little for a silent shard.
APPLY_SECONDS = 2.0
_TICKETS = itertools.count()


class ShardTransaction:
    """Shards keep a call's uploads, downloads and prepared writes under its ticket, until it is closed."""

    def __init__(self, links: Sequence[ShardClient], host: CachingAllocator, deadline: float) -> None:
        self.layout = Layout(len(links))
        self.host = host
        self._links, self._deadline, self._ticket = links, deadline, next(_TICKETS)
        #: A call keeps to the session in which it first reached each shard.
        self._sessions: dict[int, int] = {}
        self._unanswered: dict[int, set[asyncio.Task[Any]]] = collections.defaultdict(set)
        #: The shards that may keep something under the ticket, and those of them that were asked to prepare.
        self._keeping: set[int] = set()
        self._voters: set[int] = set()
        self._decided: asyncio.Future[None] | None = None
        self._commits: dict[int, asyncio.Task[None]] = {}
        #: Whether the gateway's journal has the decision to commit. Nothing may then be aborted.
        self.is_recorded = False
        self._is_committed = self._closes_on_commit = False

    def post(self, shard: int, method: str, *arguments: Any) -> asyncio.Task[Any]:
        link, unanswered = self._links[shard], self._unanswered[shard]
        if not link.session:
            raise link.unavailable()
        session = self._sessions.setdefault(shard, link.session)
        task = link.spawn(link.send(session, method, self._ticket, *arguments))
        unanswered.add(task)
        task.add_done_callback(unanswered.discard)
        self._keeping.add(shard)
        return task

    async def answer(self, shard: int, task: asyncio.Task[_Result]) -> _Result:
        return await self._links[shard].await_reply(task, self._deadline)

    async def open(self, outputs: Mapping[int, Sequence[Expr]]) -> dict[int, ReplyReader]:
        """Compute these outputs on each shard."""
        programs = {shard: Subprogram(terms, {}) for shard, terms in outputs.items()}
        idle = set(outputs) - self._keeping
        replies = await self._run("run", programs)
        self._keeping -= {shard for shard in idle if not replies[shard].cursor}  # Those replies came whole.
        return {shard: ReplyReader(self, shard, reply) for shard, reply in replies.items()}

    async def fetch(self, outputs: Mapping[int, Sequence[Expr]]) -> dict[int, list[Array]]:
        flows = await self.open(outputs)
        return await _all({shard: flow.arrays() for shard, flow in flows.items()})

    async def prepare(self, writes: Mapping[int, Mapping[str, Expr]]) -> dict[int, dict[str, str]]:
        """Have each shard make its writes durable but not visible, and give the etags that they will have."""
        self._decided = asyncio.get_running_loop().create_future()
        for shard in writes:
            undecided = self._links[shard].undecided
            undecided.add(self._decided)
            self._decided.add_done_callback(undecided.discard)
        self._voters.update(writes)
        return await self._run("prepare", {shard: Subprogram([], terms) for shard, terms in writes.items()})

    def commit(self, obsolete: Mapping[int, Mapping[str, str]]) -> None:
        """The decision is recorded. Tell the shards to apply it, and to delete these versions of parts."""
        for shard in self._voters.union(obsolete):
            link = self._links[shard]
            session = self._sessions[shard] if shard in self._voters else link.session
            self._commits[shard] = link.spawn(self._commit(link, session, obsolete.get(shard, {})))
        self._decide()
        self._is_committed = True
        if self._closes_on_commit:
            self.close()

    async def settle(self) -> None:
        """Wait for the shards to apply the decision, so that the memory which it frees is free."""
        deadline = min(self._deadline, time.monotonic() + APPLY_SECONDS)
        for shard, task in self._commits.items():
            with contextlib.suppress(Unavailable):
                await self._links[shard].await_reply(task, deadline)

    def close(self) -> None:
        """Abort what is not committed, and free what the shards keep."""
        if self.is_recorded and not self._is_committed:  # The gateway's own part of the commit is pending.
            self._closes_on_commit = True
            return
        self._decide()
        for shard in self._keeping:
            self._links[shard].spawn(self._release(shard))

    async def _run(self, method: str, programs: Mapping[int, Subprogram]) -> dict[int, Any]:
        async def run(shard: int, task: asyncio.Task[Any]) -> Any:
            try:
                return await self.answer(shard, task)
            except Error as error:
                counted = ", which counts only its own rows" if isinstance(error, InvalidArgument) else ""
                raise programs[shard].relocate(error, f" on shard {shard}{counted}") from None

        tasks = {shard: self.post(shard, method, _job(program)) for shard, program in programs.items()}
        return await _all({shard: run(shard, task) for shard, task in tasks.items()})

    async def _commit(self, link: ShardClient, session: int, obsolete: Mapping[str, str]) -> None:
        try:
            await link.send(session, "commit", self._ticket, obsolete)
        except Error as error:
            # A session that began since may have been told of the parts that are now obsolete.
            if obsolete:
                link.refresh(error)
            link.end(session, error)

    async def _release(self, shard: int) -> None:
        link, session, unanswered = self._links[shard], self._sessions[shard], set(self._unanswered[shard])
        if shard in self._commits:
            await self._commits[shard]
        try:
            if unanswered:  # The first release stops their kernels, but may overtake them.
                await link.send(session, "release", self._ticket)
                await asyncio.wait(unanswered)
            await link.send(session, "release", self._ticket)
        except Error as error:
            link.end(session, error)

    def _decide(self) -> None:
        if self._decided and not self._decided.done():
            self._decided.set_result(None)


class ReplyReader:
    """The bytes of a shard's reply. One piece is fetched while the one before is read."""

    _piece: memoryview
    _next: asyncio.Task[bytes]

    def __init__(self, visit: ShardTransaction, shard: int, reply: Reply) -> None:
        self._visit, self._shard, self._cursor, self._types = visit, shard, reply.cursor, reply.types
        self._missing = sum(dtype.size * math.prod(shape) for dtype, shape in reply.types)
        self._paid = visit.host.charge(min(self._missing, 2 * PIECE_BYTES))
        self._accept(reply.first_piece)

    async def take(self, most: int) -> memoryview:
        """Some of the next bytes."""
        if not self._piece:
            self._accept(await self._visit.answer(self._shard, self._next))
        taken, self._piece = self._piece[:most], self._piece[most:]
        return taken

    async def arrays(self) -> list[Array]:
        return [await self._array(dtype, shape) for dtype, shape in self._types]

    async def _array(self, dtype: DType, shape: Shape) -> Array:
        view = self._visit.host.empty(dtype, shape)
        rest = bytes_of(view).data
        while rest:
            taken = await self.take(len(rest))
            rest[: len(taken)], rest = taken, rest[len(taken) :]
        return array_of(view)

    def _accept(self, piece: bytes) -> None:
        self._piece = memoryview(piece)
        self._missing -= len(piece)
        if self._missing:
            self._next = self._visit.post(self._shard, "read", self._cursor)


def _job(program: Subprogram) -> Job:
    inputs = [one.array if isinstance(one, Constant) else one for one in program.inputs]
    literals = [isinstance(one, Constant) and one.literal for one in program.inputs]
    return Job(program.encoded, inputs, literals, program.etags)


async def _all(waits: Mapping[int, Awaitable[_Result]]) -> dict[int, _Result]:
    """Await them together. The first error ends the others."""
    if len(waits) == 1:
        return {shard: await wait for shard, wait in waits.items()}
    tasks = [asyncio.ensure_future(wait) for wait in waits.values()]
    try:
        return dict(zip(waits, await asyncio.gather(*tasks), strict=True))
    finally:
        for task in tasks:
            task.cancel()
