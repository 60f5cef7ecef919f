"""A shard: a device pool and a store of the ordinary kind, which answer the gateway's messages.

Each message is a method of `Shard`, whose name it has without the underscore:

- `attach` starts a session. Every other message is refused unless it names the current session.
- `watch` and `status` report on the shard.
- `begin_upload`, `upload_chunk`, `retain`, `run`, `read_chunk` and `prepare` keep a transaction's state.
- `commit` applies the writes prepared under its id. `release` aborts any others, and frees the state.
"""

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
from tensorsift_server.cluster.protocol import (
    SHARD_CHUNK_BYTES,
    ShardCall,
    ShardReply,
    ShardSettings,
    UploadedPart,
    input_names,
)
from tensorsift_server.cluster.shard.participant import Participant, Retained
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.errors import clear_frames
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
class _TxnState:
    """The shard's state for one transaction id."""

    running: set[asyncio.Task[Any]] = field(default_factory=set)
    #: By input position: the part of a streamed input, and the slice of its bytes that is still to arrive.
    uploads: dict[int, tuple[View, Array]] = field(default_factory=dict)
    #: By cursor: a result, and the chunks of it that are still to be read.
    downloads: dict[int, tuple[Result, AsyncIterator[bytes]]] = field(default_factory=dict)
    retained: Retained | None = None
    prepared_ids: list[str] = field(default_factory=list)
    trace: Trace = field(default_factory=lambda: Trace("shard"), compare=False)

    async def stop(self) -> None:
        """Cancel the running messages, and free all but the prepared writes."""
        for task in self.running:
            task.cancel()
        await asyncio.gather(*self.running, return_exceptions=True)
        self.uploads.clear()
        while self.downloads:
            self.downloads.popitem()[1][0].close()
        if self.retained:
            self.retained.reader.close()
            self.retained = None


class Shard:
    """Handles the gateway's messages. Not thread-safe: use it from one event loop.

    The data folder is opened by the first `attach`, which says how to resolve the prepared writes in it.
    """

    _participant: Participant

    def __init__(self, settings: ShardSettings, pool: DevicePool) -> None:
        self._settings, self._pool = settings, pool
        self._session = self._latest_session = 0
        self._session_over = asyncio.Event()
        self._attaching = asyncio.Lock()
        self._txns: dict[int, _TxnState] = collections.defaultdict(_TxnState)
        self._cursors = itertools.count(1)
        self._background_tasks: list[asyncio.Task[None]] = []

    async def handle(self, session: int, method: str, *arguments: Any) -> Any:
        """Handle one message. An `Error` is returned, not raised, so that the transport does not wrap it."""
        try:
            if method == "attach":
                async with self._attaching:
                    return await self._attach(session, *arguments)
            if session != self._session:
                raise _session_ended()
            if method in ("watch", "status", "commit", "release"):
                return await getattr(self, f"_{method}")(*arguments)
            return await self._handle_in_txn(method, *arguments)
        except Error as error:
            clear_frames(error)
            return copy.copy(error)
        except Exception as failure:
            log.exception("%s failed", method)
            clear_frames(failure)
            return Error("INTERNAL", f"shard {self._settings.number} has a bug; its log has the details")

    async def close(self) -> None:
        """Stop, and leave prepared writes unresolved. No message may be under way."""
        await self._end_session()
        for task in self._background_tasks:
            task.cancel()
        await asyncio.gather(*self._background_tasks, return_exceptions=True)
        if self._background_tasks:
            self._participant.store.journal.close()

    # Sessions

    async def _attach(self, session: int, expected_parts: Mapping[str, str | None]) -> str:
        """Start a session, and return a description of where the shard runs.

        The shard keeps only `expected_parts`, which are etags by name. None means whichever version is here.
        """
        if session <= self._latest_session:  # A later `attach` arrived first, so this one is out of date.
            raise _session_ended()
        self._latest_session = session
        await self._end_session()
        etags = set(filter(None, expected_parts.values()))
        if self._background_tasks:
            await self._participant.resolve_all(etags)
        else:
            await self._open(etags)
        stored = self._participant.store.catalogue.listed()
        await self._participant.drop_parts(
            {entry.name: entry.etag for entry in stored if entry.name not in expected_parts}
        )
        self._session, self._session_over = session, asyncio.Event()
        return f"{self._pool.devices[0].name} of {socket.gethostname()}"

    async def _open(self, etags: set[str]) -> None:
        path = self._settings.folder
        journal = (
            await asyncio.to_thread(DiskJournal, data_dir.require_folder(path)) if path else MemoryJournal()
        )
        try:
            store = Store(journal, self._pool.host.memory)
            data_dir.check_shard(journal, self._settings)
            self._participant = Participant(self._pool, store, self._settings.optimise)
            await self._participant.resolve_all(etags)
            await store.restore(self._pool)
            await data_dir.mark_shard(store, self._settings)
        except BaseException:
            journal.close()
            raise
        self._background_tasks = [
            asyncio.create_task(work) for work in (self._pool.compile(), self._maintain())
        ]

    async def _end_session(self) -> None:
        self._session = 0
        self._session_over.set()
        while self._txns:
            await self._txns.popitem()[1].stop()

    async def _watch(self) -> None:
        """Return when the session ends. The gateway notices a dead shard by this message's failure."""
        await self._session_over.wait()

    async def _status(self) -> dict[str, Any]:
        """The fields of the shard's `DeviceInfo`."""
        device = self._pool.devices[0]
        return {
            "description": f"{device.name}: {device.backend.description}",
            "memory_limit": device.memory.limit,
            "memory_used": device.memory.used,
            "memory_by_use": device.memory.by_use(),
            "fault": device.fault,
        }

    async def _maintain(self) -> None:
        while True:
            await asyncio.sleep(MAINTAIN_SECONDS)
            for device in self._pool:
                device.memory.trim()
            try:
                await self._participant.store.maintain()
            except Exception:
                log.exception("housekeeping failed")

    # Transactions

    async def _handle_in_txn(self, method: str, txn_id: int, *arguments: Any) -> Any:
        """Run a message as a task that `release` can cancel. A transaction left without state is dropped."""
        txn = self._txns[txn_id]
        TRACE.set(txn.trace)
        task = asyncio.create_task(getattr(self, f"_{method}")(txn, *arguments))
        txn.running.add(task)
        await asyncio.wait([task])
        txn.running.remove(task)
        if txn == _TxnState():
            self._txns.pop(txn_id, None)
        if task.cancelled():
            raise Unavailable("SHARD_UNAVAILABLE", "the shard gave the call up; try again")
        return task.result()

    async def _commit(self, txn_id: int, obsolete: Mapping[str, str]) -> None:
        if txn := self._txns.get(txn_id):
            for prepared_id in txn.prepared_ids:
                await self._participant.commit_txn(prepared_id)
        if obsolete:
            await self._participant.drop_parts(obsolete)

    async def _release(self, txn_id: int) -> None:
        if txn := self._txns.pop(txn_id, None):
            await txn.stop()
            for prepared_id in txn.prepared_ids:
                await self._participant.abort_txn(prepared_id)

    # Uploads, calls and downloads

    async def _begin_upload(self, txn: _TxnState, position: int, dtype: DType, shape: Shape) -> None:
        view = self._pool.host.memory.empty_to_store(dtype, shape)
        txn.uploads[position] = view, bytes_of(view)

    async def _upload_chunk(self, txn: _TxnState, position: int, chunk: Array) -> None:
        view, rest = txn.uploads[position]
        rest[: len(chunk)] = chunk
        txn.uploads[position] = view, rest[len(chunk) :]

    async def _prepare(self, txn: _TxnState, shard_call: ShardCall) -> dict[str, str]:
        return await self._participant.prepare(
            await self._make_call(txn, shard_call), txn.prepared_ids.append
        )

    async def _retain(self, txn: _TxnState, etags: Mapping[str, str]) -> None:
        txn.retained = await self._participant.retain(etags)

    async def _run(self, txn: _TxnState, shard_call: ShardCall) -> ShardReply:
        result = await self._participant.run(await self._make_call(txn, shard_call), lambda: txn.retained)
        cursor = next(self._cursors)
        txn.downloads[cursor] = result, self._reply_chunks(result)
        chunk = await self._read_chunk(txn, cursor)
        types = [(output.dtype, output.shape) for output in result.outputs]
        return ShardReply(types, chunk, cursor if cursor in txn.downloads else 0)

    async def _read_chunk(self, txn: _TxnState, cursor: int) -> bytes:
        result, reply_chunks = txn.downloads[cursor]
        chunk = await anext(reply_chunks)
        if len(chunk) < SHARD_CHUNK_BYTES:
            del txn.downloads[cursor]
            result.close()
        return chunk

    async def _reply_chunks(self, result: Result) -> AsyncIterator[bytes]:
        """Yield the outputs' bytes. Only the last chunk is under `SHARD_CHUNK_BYTES`, and it may be empty."""
        chunk = bytearray()
        async for _, parts in chunks(result, self._pool.host):
            for part in parts:
                chunk += part.data
            if len(chunk) >= SHARD_CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
        yield bytes(chunk)

    async def _make_call(self, txn: _TxnState, shard_call: ShardCall) -> Call:
        await self._participant.commit_matching(set(shard_call.etags.values()))
        program = self._participant.engine.plans.program(
            shard_call.encoded, input_names(len(shard_call.inputs))
        )
        inputs = [
            txn.uploads.pop(value.position)[0]
            if isinstance(value, UploadedPart)
            else copied_to_host(value, self._pool.host)
            for value in shard_call.inputs
        ]
        request = Request(self._pool.host.memory, txn.trace)
        return Call(request, program, inputs, shard_call.literals, etags=shard_call.etags)


def _session_ended() -> Unavailable:
    return Unavailable("SESSION_ENDED", "it has restarted")
