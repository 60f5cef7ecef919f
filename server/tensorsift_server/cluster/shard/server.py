"""One shard: an ordinary pool and store, which answer the gateway's messages."""

from __future__ import annotations

import asyncio
import collections
import copy
import itertools
import logging
import socket
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorsift import Error, Unavailable
from tensorsift._shared.dtypes import Array
from tensorsift_kernels.view import DType, Shape, View
from tensorsift_server.cluster import data_dir
from tensorsift_server.cluster.protocol import PIECE_BYTES, Job, Reply, ShardSettings, Staged, input_names
from tensorsift_server.cluster.shard.participant import Participant
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.execute.call import Call, Result
from tensorsift_server.execute.request import Request
from tensorsift_server.execute.transfer import chunks, copied_to_host
from tensorsift_server.ir.dtypes import bytes_of
from tensorsift_server.store.disk.journal import DiskJournal
from tensorsift_server.store.journal import MemoryJournal
from tensorsift_server.store.store import Store
from tensorsift_server.telemetry.trace import TRACE, Trace

log = logging.getLogger(__name__)

MAINTAIN_SECONDS = 1.0


@dataclass
class _Work:
    """What is kept under one ticket."""

    running: set[asyncio.Task[Any]] = field(default_factory=set)
    #: By position: a streamed input's part, and its bytes that are not yet filled.
    uploads: dict[int, tuple[View, Array]] = field(default_factory=dict)
    downloads: dict[int, tuple[Result, AsyncIterator[bytes]]] = field(default_factory=dict)
    transactions: list[str] = field(default_factory=list)
    trace: Trace = field(default_factory=lambda: Trace("shard"), compare=False)

    async def stop(self) -> None:
        for task in self.running:
            task.cancel()
        await asyncio.gather(*self.running, return_exceptions=True)
        self.uploads.clear()
        while self.downloads:
            _unpin(self.downloads.popitem()[1][0])


class Shard:
    """For one event loop's thread. It opens its folder when the gateway first attaches."""

    _executor: Participant

    def __init__(self, settings: ShardSettings, pool: DevicePool) -> None:
        self._settings, self._pool = settings, pool
        self._session = self._latest_session = 0
        self._ended = asyncio.Event()
        self._attaching = asyncio.Lock()
        self._work: dict[int, _Work] = collections.defaultdict(_Work)
        self._cursors = itertools.count(1)
        self._chores: list[asyncio.Task[None]] = []

    async def handle(self, session: int, method: str, *arguments: Any) -> Any:
        """The answer to one message. An `Error` is returned, so that it arrives as it is."""
        try:
            if method == "attach":
                async with self._attaching:
                    return await self._attach(session, *arguments)
            if session != self._session:
                raise _session_ended()
            if method in ("watch", "status", "commit", "release"):
                return await getattr(self, f"_{method}")(*arguments)
            return await self._under_ticket(method, *arguments)
        except Error as error:
            return copy.copy(error)  # Without the traceback, which holds tensors.
        except Exception:
            log.exception("%s failed", method)
            return Error("INTERNAL", f"shard {self._settings.number} has a bug; its log has the details")

    async def close(self) -> None:
        await self._end_session()
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)
        if self._chores:
            self._executor.store.journal.close()

    # Sessions

    async def _attach(self, session: int, wanted: Mapping[str, str | None]) -> str:
        """Hold just these versions of these parts. None stands for whichever version is here."""
        if session <= self._latest_session:  # It was overtaken, and what it wants is out of date.
            raise _session_ended()
        self._latest_session = session
        await self._end_session()
        etags = set(filter(None, wanted.values()))
        if self._chores:
            await self._executor.settle_all(etags)
        else:
            await self._open(etags)
        stored = self._executor.store.catalogue.listed()
        await self._executor.drop({entry.name: entry.etag for entry in stored if entry.name not in wanted})
        self._session, self._ended = session, asyncio.Event()
        return f"{self._pool.devices[0].name} of {socket.gethostname()}"

    async def _open(self, etags: set[str]) -> None:
        path = self._settings.folder
        journal = await asyncio.to_thread(DiskJournal, data_dir.visible(path)) if path else MemoryJournal()
        try:
            store = Store(journal, self._pool.host.memory)
            data_dir.check_shard(journal, self._settings)
            self._executor = Participant(self._pool, store, self._settings.optimise)
            await self._executor.settle_all(etags)
            await store.restore(self._pool)
            await data_dir.mark_shard(store, self._settings)
        except BaseException:
            journal.close()
            raise
        self._chores = [asyncio.create_task(chore) for chore in (self._pool.compile(), self._maintain())]

    async def _end_session(self) -> None:
        self._session = 0
        self._ended.set()
        while self._work:
            await self._work.popitem()[1].stop()

    async def _watch(self) -> None:
        await self._ended.wait()

    async def _status(self) -> dict[str, Any]:
        """Fields of a `DeviceInfo`."""
        device = self._pool.devices[0]
        return {
            "description": f"{device.name}: {device.backend.description}",
            "memory_limit": device.memory.limit,
            "memory_used": device.memory.used,
            "fault": device.fault,
        }

    async def _maintain(self) -> None:
        while True:
            await asyncio.sleep(MAINTAIN_SECONDS)
            for device in self._pool:
                device.memory.trim()
            try:
                await self._executor.store.maintain()
            except Exception:
                log.exception("housekeeping failed")

    # Tickets

    async def _under_ticket(self, method: str, ticket: int, *arguments: Any) -> Any:
        work = self._work[ticket]
        TRACE.set(work.trace)
        task = asyncio.create_task(getattr(self, f"_{method}")(work, *arguments))
        work.running.add(task)
        await asyncio.wait([task])
        work.running.remove(task)
        if work == _Work():
            self._work.pop(ticket, None)
        if task.cancelled():
            raise Unavailable("SHARD_UNAVAILABLE", "the shard gave the call up; try again")
        return task.result()

    async def _commit(self, ticket: int, obsolete: Mapping[str, str]) -> None:
        if work := self._work.get(ticket):
            for transaction in work.transactions:
                await self._executor.settle(transaction, True)
        if obsolete:
            await self._executor.drop(obsolete)

    async def _release(self, ticket: int) -> None:
        if work := self._work.pop(ticket, None):
            await work.stop()
            for transaction in work.transactions:
                await self._executor.settle(transaction, False)

    # Jobs

    async def _stage(self, work: _Work, position: int, dtype: DType, shape: Shape) -> None:
        view = self._pool.host.memory.empty(dtype, shape)
        work.uploads[position] = view, bytes_of(view)

    async def _fill(self, work: _Work, position: int, piece: Array) -> None:
        view, rest = work.uploads[position]
        rest[: len(piece)] = piece
        work.uploads[position] = view, rest[len(piece) :]

    async def _prepare(self, work: _Work, job: Job) -> dict[str, str]:
        return await self._executor.prepare(await self._call(work, job), work.transactions.append)

    async def _run(self, work: _Work, job: Job) -> Reply:
        result = await self._executor.run(await self._call(work, job))
        cursor = next(self._cursors)
        work.downloads[cursor] = result, self._pieces(result)
        piece = await self._read(work, cursor)
        types = [(output.dtype, output.shape) for output in result.outputs]
        return Reply(types, piece, cursor if cursor in work.downloads else 0)

    async def _read(self, work: _Work, cursor: int) -> bytes:
        result, pieces = work.downloads[cursor]
        piece = await anext(pieces)
        if len(piece) < PIECE_BYTES:
            del work.downloads[cursor]
            _unpin(result)
        return piece

    async def _pieces(self, result: Result) -> AsyncIterator[bytes]:
        """Only the last is short, and it may be empty."""
        piece = bytearray()
        async for _, parts in chunks(result, self._pool.host):
            for part in parts:
                piece += part.data
            if len(piece) >= PIECE_BYTES:
                yield bytes(piece)
                piece.clear()
        yield bytes(piece)

    async def _call(self, work: _Work, job: Job) -> Call:
        await self._executor.catch_up(set(job.etags.values()))
        program = self._executor.engine.plans.program(job.encoded, input_names(len(job.inputs)))
        inputs = [
            work.uploads.pop(one.position)[0]
            if isinstance(one, Staged)
            else copied_to_host(one, self._pool.host)
            for one in job.inputs
        ]
        request = Request(self._pool.host.memory, work.trace)
        return Call(request, program, inputs, job.literals, etags=job.etags)


def _unpin(result: Result) -> None:
    if result.pin:
        result.pin.release()


def _session_ended() -> Unavailable:
    return Unavailable("SESSION_ENDED", "it has restarted")
