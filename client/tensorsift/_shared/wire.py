"""Encodes and decodes the chunks in which tensors are streamed, with fewer copies than protobuf makes."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift.v1 import tensor_pb2

SERVICE, TABLE_SERVICE = "tensorsift.v1.TensorService", "tensorsift.v1.TableService"
MAX_MESSAGE_BYTES = 16 << 20
CHUNK_BYTES = 1 << 20
PAGE_BYTES = 4096  # Outputs in shared memory start on a multiple of this.
#: A pipeline's limits: the size of a call and of a reply, the calls in a message, and the prepared programs.
MAX_PIPELINED_BYTES, MAX_BATCH, MAX_PROGRAMS = 1 << 20, 512, 256
#: The ping timeout. A ping may queue behind a transfer: 9 MB in the network's buffers, at 30 kB/s.
SLOW_PING_MILLISECONDS = 300_000

# Protobuf's tags: `header` and `chunk` of a stream's message, and `tensor` and `data` of a chunk.
_HEADER, _CHUNK, _TENSOR, _DATA = b"\x0a", b"\x12", b"\x08", b"\x7a"
_MAX_VARINT_BYTES = 10


class Chunk(NamedTuple):
    tensor: int
    data: memoryview | bytes


def encode_header(header: bytes) -> bytes:
    """A message whose first field is the serialised `header`."""
    return b"".join((_HEADER, varint(len(header)), header))


def encode_chunk(tensor: int, *parts: Any) -> bytes:
    """The bytes that protobuf would give for a chunk of `parts`, with one copy instead of three."""
    size = sum(map(len, parts))
    fields = (_TENSOR + varint(tensor) if tensor else b"") + _DATA + varint(size)
    return b"".join((_CHUNK, varint(len(fields) + size), fields, *parts))


def field_head(number: int, size: int) -> bytes:
    """The tag and length that precede a length-delimited field of `size` bytes."""
    return varint(number << 3 | 2) + varint(size)


def tensor_head(code: Any, shape: tuple[int, ...], nbytes: int) -> bytes:
    """The encoding of a `Tensor` up to its data. Callers cache it, and so copy the data only once."""
    head = tensor_pb2.Tensor(dtype=code, shape=shape).SerializeToString()
    return head + _DATA + varint(nbytes) if nbytes else head


def decode_part(message_type: Any, raw: bytes) -> Any:
    """A `Chunk` that points into `raw`, if `encode_chunk` could have made it, or else the parsed message."""
    if raw[:1] == _CHUNK:
        end, tensor = len(raw), 0
        with contextlib.suppress(EOFError):  # The parser reports it.
            size, at = read_varint(raw, 1, end)
            is_whole = at + size == end
            if raw[at : at + 1] == _TENSOR:
                tensor, at = read_varint(raw, at + 1, end)
            if is_whole and tensor < 1 << 31 and raw[at : at + 1] == _DATA:
                size, at = read_varint(raw, at + 1, end)
                if at + size == end:
                    return Chunk(tensor, memoryview(raw)[at:])
    return message_type.FromString(raw)


def whole_pages(nbytes: int) -> int:
    return nbytes + -nbytes % PAGE_BYTES


def flat_bytes(array: Array) -> Array:
    """The elements as little-endian, row-major bytes: a view if they are already so."""
    if not array.dtype.isnative:
        array = array.byteswap()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def pieces(array: Array) -> Iterator[Array]:
    """`flat_bytes`, at most a chunk at a time, so that an array in any layout is never copied whole."""
    if array.flags.c_contiguous:  # As every scalar is.
        array = array.reshape(-1)
    for outer, start, stop in chunk_ranges(array.shape, array.itemsize):
        yield flat_bytes(array[outer][start:stop])


def chunk_ranges(shape: tuple[int, ...], item_bytes: int) -> Iterator[tuple[tuple[int, ...], int, int]]:
    """Split a tensor of rank 1 or more into parts of at most a chunk, in row-major order.

    Each part is an index into some leading axes, and a range of the next axis. An empty tensor has none.
    """
    if 0 in shape:
        return
    axis, row_bytes = 0, math.prod(shape[1:]) * item_bytes
    while row_bytes > CHUNK_BYTES:
        axis += 1
        row_bytes //= shape[axis]
    rows = CHUNK_BYTES // row_bytes
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], rows):
            yield outer, start, min(start + rows, shape[axis])


def read_varint(raw: bytes, start: int, end: int) -> tuple[int, int]:
    """The varint at `start`, and the offset after it. Raises `EOFError` if it has not ended by `end`."""
    if start < end and raw[start] < 128:
        return raw[start], start + 1
    number = 0
    for index, byte in enumerate(raw[start : min(start + _MAX_VARINT_BYTES, end)]):
        number |= (byte & 127) << 7 * index
        if byte < 128:
            return number, start + index + 1
    raise EOFError


def varint(number: int) -> bytes:
    digits = bytearray()
    while number > 127:
        digits.append(number & 127 | 128)
        number >>= 7
    digits.append(number)
    return bytes(digits)
