"""Encodes a `Result` as a reply's bytes, and states what that costs."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

from tensorsift._shared import wire
from tensorsift.v1 import service_pb2
from tensorsift_kernels.view import DType, Shape, View
from tensorsift_server.execute.call import Result
from tensorsift_server.execute.compiled.plan import Outputs
from tensorsift_server.execute.readable import extend_readable
from tensorsift_server.execute.reply import LentMemory, ReplyFormat
from tensorsift_server.ir.dtypes import CODE, array_of

SMALL_BYTES = 16 << 10  # A reply up to this size is covered by `CALL_BYTES`.
CALL_BYTES = 2 * SMALL_BYTES  # Charged for every request: its own objects, and a small reply.
MESSAGE_COPIES = 2  # How many copies of a message exist while it is received or sent.

#: One protobuf message, with tensors as raw bytes.
UNARY = ReplyFormat(
    wire.MAX_MESSAGE_BYTES,
    is_streamed=False,
    tensor_bytes=32,
    extent_bytes=10,
    name_bytes=512,
    message_copies=MESSAGE_COPIES,
    prepaid_bytes=SMALL_BYTES,
)
#: The same with tensors as lists of numbers, of which a varint is the longest.
READABLE = UNARY._replace(number_bytes=10, message_copies=5)
#: A header, and then chunks.
STREAMED = UNARY._replace(is_streamed=True, chunk_copies=3)


def whole_reply(result: Result, response: Any, readable: bool) -> bytes:
    """Serialise `response`, a `RunResponse` or an `ApplyResponse`, with the result's outputs inline."""
    if not readable:
        return with_outputs(result.outputs, response.SerializeToString())
    for output in result.outputs:
        assert isinstance(output, View)
        tensor = response.outputs.add(dtype=CODE[output.dtype], shape=output.shape)
        extend_readable(tensor, array_of(output))
    return response.SerializeToString()  # type: ignore[no-any-return]


def with_outputs(outputs: Sequence[Any], response: bytes, lent: LentMemory | None = None) -> bytes:
    """A serialised response, with these dense host views as its outputs. Those in `lent` have no data."""
    parts: list[bytes] = []
    for output in outputs:
        head, nbytes = _output_head(output.dtype, output.shape, output.buffer is not lent)
        parts += head, ctypes.string_at(output.address, nbytes)
    return b"".join([*parts, response])  # Protobuf merges concatenated messages.


def compiled_parts(outputs: Outputs) -> tuple[list[bytes | memoryview], int]:
    """What to join before the rest of a `RunResponse`, and its size. It refers to the outputs' own memory."""
    if not outputs.encoded:
        parts: list[bytes | memoryview] = []
        for view, data in zip(outputs.views, outputs.data, strict=True):
            parts += _output_head(view.dtype, view.shape, True)[0], data
        outputs.encoded = parts, sum(map(len, parts))
    return outputs.encoded  # type: ignore[no-any-return]


@functools.lru_cache(1024)
def _output_head(dtype: DType, shape: Shape, has_data: bool) -> tuple[bytes, int]:
    """The encoding of an item of `outputs` up to its data, and the size of that data."""
    nbytes = math.prod(shape) * dtype.size if has_data else 0
    head = wire.tensor_head(CODE[dtype], shape, nbytes)
    return wire.field_head(service_pb2.RunResponse.OUTPUTS_FIELD_NUMBER, len(head) + nbytes) + head, nbytes


def count_elements(result: Result) -> int:
    return sum(math.prod(output.shape) for output in result.outputs)


def stream_header(result: Result) -> bytes:
    for output in result.outputs:
        result.response.outputs.add(dtype=CODE[output.dtype], shape=output.shape)
    return service_pb2.RunStreamResponse(header=result.response).SerializeToString()
