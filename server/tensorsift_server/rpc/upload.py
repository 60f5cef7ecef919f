"""Receives a stream's chunks straight into the buffers of its inputs."""

import functools

from tensorsift import _wire
from tensorsift._errors import InvalidArgument
from tensorsift.v1 import service_pb2
from tensorsift_server.execute.call import Call
from tensorsift_server.ops.core.elements import bytes_of
from tensorsift_server.plan.messages import reject_unknown_fields
from tensorsift_server.pool.memory import Arena
from tensorsift_server.rpc.decode import parsed

_decode_part = functools.partial(_wire.decode_part, service_pb2.RunStreamRequest)


class Upload:
    def __init__(self, call: Call, streamed: set[int], host: Arena) -> None:
        """Reserves all the declared bytes at once."""
        self._unfilled: dict[int, memoryview] = {}
        for position in streamed:
            declared = call.inputs[position]
            call.inputs[position] = view = host.empty(declared.element, declared.shape)
            self._unfilled[position] = bytes_of(view).data

    def feed(self, raw: bytes) -> None:
        chunk = parsed(_decode_part, raw)
        if not isinstance(chunk, _wire.Chunk):
            reject_unknown_fields(chunk)
            if not chunk.HasField("chunk"):
                raise InvalidArgument("BAD_STREAM", "after the header, send only chunks")
            reject_unknown_fields(chunk := chunk.chunk)
        position, data = chunk.tensor, chunk.data
        rest = self._unfilled.get(position)
        if rest is None:
            raise InvalidArgument(
                "BAD_STREAM", f"a chunk is for inputs[{position}], which is not a streamed input"
            )
        if len(data) > len(rest):
            raise InvalidArgument(
                "WRONG_BYTE_COUNT",
                f"inputs[{position}] got {len(data) - len(rest)} bytes more than it declared",
            )
        rest[: len(data)] = data
        self._unfilled[position] = rest[len(data) :]

    def finish(self) -> None:
        """A cancelled or killed sender looks just like one that has finished, so count the bytes."""
        unfilled, self._unfilled = self._unfilled, {}
        for position, rest in unfilled.items():
            if rest:
                raise InvalidArgument(
                    "WRONG_BYTE_COUNT",
                    f"the stream ended with {len(rest)} bytes of inputs[{position}] missing",
                )
