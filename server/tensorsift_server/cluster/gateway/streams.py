"""Passes a whole tensor through the gateway, a piece at a time.

A shard's part holds its elements in their global order. So the tensor's bytes are just runs, a block long,
taken from each shard's bytes in turn.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping
from typing import Any

import numpy as np

from tensorsift import InvalidArgument
from tensorsift._shared.dtypes import Array
from tensorsift._shared.wire import CHUNK_BYTES, MAX_MESSAGE_BYTES
from tensorsift_kernels.view import DType, Shape
from tensorsift_server.cluster.expr import Constant, Expr, ShardedValue
from tensorsift_server.cluster.gateway.transaction import ReplyReader, ShardTransaction
from tensorsift_server.cluster.partitioning import Layout
from tensorsift_server.cluster.protocol import PIECE_BYTES
from tensorsift_server.device.allocator import CachingAllocator
from tensorsift_server.execute.call import Call, Piped
from tensorsift_server.ir.dtypes import array_of, bytes_of

#: A unary reply is held a few times over, so its sharded outputs may take this part of the budget.
UNARY_SHARE = 8


class Download(Piped):
    def __init__(self, x: ShardedValue, layout: Layout, flows: Mapping[int, ReplyReader]) -> None:
        self.dtype, self.shape = x.dtype, x.shape
        self._runs, self._flows = layout.runs(x.dtype, x.shape, x.axis), flows

    @classmethod
    async def open(cls, visit: ShardTransaction, x: ShardedValue) -> "Download":
        """Fixes its contents: the shards pin what it reads."""
        flows = await visit.open({shard: [x.parts[shard]] for shard in visit.layout.holders(x.extent)})
        return cls(x, visit.layout, flows)

    async def batches(self) -> AsyncIterator[list[Array]]:
        batch: list[Array] = []
        room = CHUNK_BYTES
        for shard, left in self._runs:
            while left:
                taken = await self._flows[shard].take(min(left, room))
                batch.append(np.frombuffer(taken, np.uint8))
                left, room = left - len(taken), room - len(taken)
                if not room:
                    yield batch
                    batch, room = [], CHUNK_BYTES
        if batch:
            yield batch


class Upload:
    """Deals a streamed input, which is not empty, to the shards. Each has one piece on its way at a time."""

    def __init__(self, visit: ShardTransaction, position: int, dtype: DType, shape: Shape) -> None:
        self._visit, self._position, self._element, self._shape = visit, position, dtype, shape
        self._runs = visit.layout.runs(dtype, shape, 0)
        self._shard = self._left_in_run = 0
        self._missing = dtype.size * math.prod(shape)
        holders = visit.layout.holders(shape[0])
        self._paid = visit.host.charge(min(self._missing, 2 * PIECE_BYTES * len(holders)))
        self._pieces = {shard: bytearray() for shard in holders}
        self._sent: dict[int, asyncio.Task[None]] = {}

    async def feed(self, data: memoryview | bytes) -> None:
        if not self._sent:
            await self._reserve()
        rest = memoryview(data)
        while rest:
            if not self._left_in_run:
                self._shard, self._left_in_run = next(self._runs)
            piece = self._pieces[self._shard]
            size = min(len(rest), self._left_in_run, PIECE_BYTES - len(piece))
            piece += rest[:size]
            rest, self._left_in_run = rest[size:], self._left_in_run - size
            if len(piece) == PIECE_BYTES:
                await self._send(self._shard)
        self._missing -= len(data)
        if not self._missing:
            for shard in self._pieces:
                await self._send(shard)
            await self._wait()

    async def _reserve(self) -> None:
        for shard in self._pieces:
            shape = (self._visit.layout.count(shard, self._shape[0]), *self._shape[1:])
            self._sent[shard] = self._visit.post(shard, "stage", self._position, self._element, shape)
        await self._wait()

    async def _send(self, shard: int) -> None:
        if self._pieces[shard]:
            await self._visit.answer(shard, self._sent[shard])
            piece, self._pieces[shard] = np.frombuffer(self._pieces[shard], np.uint8), bytearray()
            self._sent[shard] = self._visit.post(shard, "fill", self._position, piece)

    async def _wait(self) -> None:
        for shard, task in self._sent.items():
            await self._visit.answer(shard, task)


async def filled(host: CachingAllocator, like: Any, batches: AsyncIterator[list[Array]]) -> Array:
    """An array of the type of `like`, with these bytes."""
    view = host.empty(like.dtype, like.shape)
    rest = bytes_of(view)
    async for batch in batches:
        for part in batch:
            rest[: len(part)], rest = part, rest[len(part) :]
    return array_of(view)


def piped_inputs(call: Call, streamed: set[int]) -> set[int]:
    """The streamed inputs that have rows, and are only to be stored on the shards."""
    program = call.program
    dealt = streamed.intersection(write.slot for write in program.writes if write.sharded)
    if dealt:
        dealt -= {slot for node in program.nodes for slot in node.operands}
        dealt -= {*program.outputs, *(write.slot for write in program.writes if not write.sharded)}
    return {slot for slot in dealt if call.inputs[slot].rank and call.inputs[slot].size}


async def opened_outputs(
    call: Call, visit: ShardTransaction, outputs: list[ShardedValue | Expr]
) -> list[Download | Expr]:
    """Large sharded outputs of a stream are passed on after the commit. The others are fetched now."""
    nbytes = sum(one.dtype.size * math.prod(one.shape) for one in outputs if isinstance(one, ShardedValue))
    if not call.reply.is_streamed and nbytes > min(MAX_MESSAGE_BYTES, visit.host.limit // UNARY_SHARE):
        raise InvalidArgument(
            "REPLY_TOO_LARGE",
            f"the reply needs {nbytes:,} bytes from the shards; use RunStream. Nothing was written",
        )
    opened: list[Download | Expr] = []
    for output in outputs:
        if not isinstance(output, ShardedValue):
            opened.append(output)
            continue
        download = await Download.open(visit, output)
        if call.reply.is_streamed and nbytes > PIECE_BYTES:
            opened.append(download)
        else:
            opened.append(Constant(await filled(visit.host, download, download.batches())))
    return opened
