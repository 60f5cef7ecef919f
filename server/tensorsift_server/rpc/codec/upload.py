"""Receives a stream's chunks straight into the buffers of its inputs."""

from collections.abc import Mapping
from typing import Any

import xxhash

from tensorsift import InvalidArgument
from tensorsift._shared import wire
from tensorsift.v1 import service_pb2
from tensorsift_server.device.allocator import CachingAllocator, tight_capacity
from tensorsift_server.execute.call import Call, Sink
from tensorsift_server.ir.dtypes import bytes_of
from tensorsift_server.plan.validate import reject_unknown_fields
from tensorsift_server.rpc.codec.decode import parse
from tensorsift_server.rpc.codec.decode_cost import is_cheap


class _ChunkParser:
    """Parses a chunk with an unusual encoding, and refuses a message too costly to be a chunk."""

    @staticmethod
    def FromString(raw: bytes) -> Any:
        if not is_cheap(raw, service_pb2.RunStreamRequest):
            raise InvalidArgument("BAD_STREAM", "after the header, send only chunks")
        return parse(service_pb2.RunStreamRequest.FromString, raw)


class Upload:
    """The streamed inputs of one call, while they arrive."""

    def __init__(
        self, call: Call, streamed: set[int], host: CachingAllocator, sinks: Mapping[int, Sink]
    ) -> None:
        """Allocate all the declared bytes at once, except those of the inputs that go to `sinks`."""
        self._sinks = sinks
        self._missing = {position: call.inputs[position].nbytes for position in streamed}
        self._buffers: dict[int, memoryview] = {}
        self._digests = call.digests
        self._hashers = {position: xxhash.xxh3_128() for position in streamed if call.has_receipt}
        held = streamed.difference(sinks)
        host.check_possible(sum(tight_capacity(call.inputs[position].nbytes) for position in held))
        for position in held:
            declared = call.inputs[position]
            call.inputs[position] = view = host.empty_to_store(declared.dtype, declared.shape)
            self._buffers[position] = bytes_of(view).data

    async def feed(self, raw: bytes) -> None:
        chunk = wire.decode_part(_ChunkParser, raw)
        if not isinstance(chunk, wire.Chunk):
            reject_unknown_fields(chunk)
            if not chunk.HasField("chunk"):
                raise InvalidArgument("BAD_STREAM", "after the header, send only chunks")
            reject_unknown_fields(chunk := chunk.chunk)
        await self.add(chunk.tensor, chunk.data)

    async def add(self, position: int, data: memoryview | bytes) -> None:
        """Take the next bytes of an input. They are read once, since their sender may be changing them."""
        missing = self._missing.get(position)
        if missing is None:
            raise InvalidArgument(
                "BAD_STREAM", f"a chunk is for inputs[{position}], which is not a streamed input"
            )
        if len(data) > missing:
            raise InvalidArgument(
                "WRONG_BYTE_COUNT",
                f"inputs[{position}] got {len(data) - missing} bytes more than it declared",
            )
        self._missing[position] -= len(data)
        if position in self._sinks:
            await self._sinks[position](data := data if isinstance(data, bytes) else data.tobytes())
        else:
            copy = self._buffers[position][-missing:][: len(data)]
            copy[:], data = data, copy
        if hasher := self._hashers.get(position):
            hasher.update(data)

    def finish(self) -> None:
        """Check that every byte has arrived: a cancelled or killed sender looks like one that finished."""
        self._buffers.clear()
        for position, missing in self._missing.items():
            if missing:
                raise InvalidArgument(
                    "WRONG_BYTE_COUNT",
                    f"the stream ended with {missing} bytes of inputs[{position}] missing",
                )
        for position, hasher in self._hashers.items():
            self._digests[position] += hasher.digest()
