"""Uploads and downloads of sharded tensors, which pass through the gateway a chunk at a time.

A shard's part holds its elements in their global order. So the tensor's bytes are the shards' blocks
interleaved round-robin, and can be split or merged in one pass.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping
from typing import Any

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift._shared.wire import CHUNK_BYTES, PAGE_BYTES
from tensorsift_kernels import counters
from tensorsift_kernels.view import DType, Shape
from tensorsift_server.cluster.expr import Constant, Expr, ShardedValue
from tensorsift_server.cluster.gateway.transaction import ReplyReader, ShardTransaction
from tensorsift_server.cluster.partitioning import Partitioning
from tensorsift_server.cluster.protocol import SHARD_CHUNK_BYTES
from tensorsift_server.device.allocator import CachingAllocator
from tensorsift_server.execute.call import Call, Piped
from tensorsift_server.execute.reply import reply_too_large
from tensorsift_server.ir.dtypes import array_of, bytes_of

#: A unary reply is held in several copies, so its sharded outputs may take only the budget divided by this.
UNARY_BUDGET_DIVISOR = 8


class Download(Piped):
    """A sharded output, merged from the shards' replies as it is read."""

    def __init__(
        self, x: ShardedValue, partitioning: Partitioning, readers: Mapping[int, ReplyReader]
    ) -> None:
        self.dtype, self.shape = x.dtype, x.shape
        self._blocks, self._readers = partitioning.iter_blocks(x.dtype, x.shape, x.axis), readers

    @classmethod
    async def open(cls, shard_txn: ShardTransaction, x: ShardedValue) -> "Download":
        """Start computing `x` on its shards. They keep its snapshot, so later writes do not change it."""
        readers = await shard_txn.open_readers(
            {shard: [x.parts[shard]] for shard in shard_txn.partitioning.shards_holding(x.extent)}
        )
        return cls(x, shard_txn.partitioning, readers)

    async def batches(self) -> AsyncIterator[list[Array]]:
        batch: list[Array] = []
        room = CHUNK_BYTES
        for shard, left in self._blocks:
            while left:
                taken = await self._readers[shard].read(min(left, room))
                batch.append(np.frombuffer(taken, np.uint8))
                left, room = left - len(taken), room - len(taken)
                if not room:
                    yield batch
                    batch, room = [], CHUNK_BYTES
        if batch:
            yield batch


class Upload:
    """Splits a non-empty streamed input among the shards, with one chunk in flight to each at a time."""

    def __init__(self, shard_txn: ShardTransaction, position: int, dtype: DType, shape: Shape) -> None:
        self._shard_txn, self._position, self._dtype, self._shape = shard_txn, position, dtype, shape
        self._blocks = shard_txn.partitioning.iter_blocks(dtype, shape, 0)
        self._shard = self._left_in_block = 0
        self._remaining_bytes = dtype.size * math.prod(shape)
        holders = shard_txn.partitioning.shards_holding(shape[0])
        self._charge = shard_txn.host.charge(min(self._remaining_bytes, 2 * SHARD_CHUNK_BYTES * len(holders)))
        self._chunks = {shard: bytearray() for shard in holders}
        self._last_sent: dict[int, asyncio.Task[None]] = {}

    async def feed(self, data: memoryview | bytes) -> None:
        """Send on the input's next bytes. The last call returns once the shards have them all."""
        if not self._last_sent:
            await self._begin()
        rest = memoryview(data)
        while rest:
            if not self._left_in_block:
                self._shard, self._left_in_block = next(self._blocks)
            chunk = self._chunks[self._shard]
            size = min(len(rest), self._left_in_block, SHARD_CHUNK_BYTES - len(chunk))
            chunk += rest[:size]
            rest, self._left_in_block = rest[size:], self._left_in_block - size
            if len(chunk) == SHARD_CHUNK_BYTES:
                await self._send(self._shard)
        self._remaining_bytes -= len(data)
        if not self._remaining_bytes:
            for shard in self._chunks:
                await self._send(shard)
            await self._await_all_replies()

    async def _begin(self) -> None:
        """Have each shard allocate its part."""
        counters.count("cluster.upload.streamed")
        for shard in self._chunks:
            shape = (self._shard_txn.partitioning.row_count(shard, self._shape[0]), *self._shape[1:])
            self._last_sent[shard] = self._shard_txn.post(
                shard, "begin_upload", self._position, self._dtype, shape
            )
        await self._await_all_replies()

    async def _send(self, shard: int) -> None:
        if self._chunks[shard]:
            await self._shard_txn.await_reply(shard, self._last_sent[shard])
            chunk, self._chunks[shard] = np.frombuffer(self._chunks[shard], np.uint8), bytearray()
            self._last_sent[shard] = self._shard_txn.post(shard, "upload_chunk", self._position, chunk)

    async def _await_all_replies(self) -> None:
        for shard, task in self._last_sent.items():
            await self._shard_txn.await_reply(shard, task)


async def collect_array(host: CachingAllocator, like: Any, batches: AsyncIterator[list[Array]]) -> Array:
    """Copy batches of bytes into a new array, with the dtype and shape of `like`."""
    view = host.empty(like.dtype, like.shape)
    rest = bytes_of(view)
    async for batch in batches:
        for part in batch:
            rest[: len(part)], rest = part, rest[len(part) :]
    return array_of(view)


def piped_inputs(call: Call, streamed: set[int]) -> set[int]:
    """The streamed inputs that can go straight to the shards: not scalar, not empty, only stored sharded."""
    program = call.program
    piped = streamed.intersection(write.slot for write in program.writes if write.sharded)
    if piped:
        piped -= {slot for node in program.nodes for slot in node.operands}
        piped -= {*program.outputs, *(write.slot for write in program.writes if not write.sharded)}
    return {slot for slot in piped if call.inputs[slot].rank and call.inputs[slot].size}


async def open_outputs(
    call: Call, shard_txn: ShardTransaction, outputs: list[ShardedValue | Expr]
) -> list[Download | Expr]:
    """Replace each sharded output with a `Download` or with its array.

    Large outputs of a streamed reply become downloads, which are read after the commit. Others are fetched
    now.
    """
    nbytes = sum(
        output.dtype.size * math.prod(output.shape) for output in outputs if isinstance(output, ShardedValue)
    )
    unary_limit = min(call.reply.max_bytes, shard_txn.host.limit // UNARY_BUDGET_DIVISOR)
    if not call.reply.is_streamed and nbytes > unary_limit:
        problem = f"the reply needs {nbytes:,} bytes from the shards"
        raise reply_too_large(problem, nbytes + len(outputs) * PAGE_BYTES)
    is_streamed = call.reply.is_streamed and nbytes > SHARD_CHUNK_BYTES
    if is_streamed and call.reply.lent:
        call.reply.lent.reserve([output for output in outputs if isinstance(output, ShardedValue)])
    opened: list[Download | Expr] = []
    for output in outputs:
        if not isinstance(output, ShardedValue):
            opened.append(output)
            continue
        download = await Download.open(shard_txn, output)
        if is_streamed:
            counters.count("cluster.download.streamed")
            opened.append(download)
        else:
            opened.append(Constant(await collect_array(shard_txn.host, download, download.batches())))
    return opened
