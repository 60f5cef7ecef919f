"""How tensors cross the wire in bulk. The server and the SDK share it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift.v1 import tensor_pb2

SERVICE = "tensorsift.v1.TensorService"
MAX_MESSAGE_BYTES = 16 << 20
CHUNK_BYTES = 1 << 20
#: How long a ping may wait behind a transfer: 9 MB of the network's buffers, at 30 kB/s.
SLOW_PING_MILLISECONDS = 300_000

# Protobuf's tags: `header` and `chunk` of a stream's message, and `tensor` and `data` of a chunk.
_HEADER, _CHUNK, _TENSOR, _DATA = b"\x0a", b"\x12", b"\x08", b"\x7a"


class Chunk(NamedTuple):
    tensor: int
    data: memoryview | bytes


def encode_header(header: bytes) -> bytes:
    """A message whose first field is the serialised `header`."""
    return b"".join((_HEADER, _varint(len(header)), header))


def encode_chunk(tensor: int, *parts: Any) -> bytes:
    """The bytes that protobuf would give for a chunk of `parts`, with one copy instead of three."""
    size = sum(map(len, parts))
    fields = (_TENSOR + _varint(tensor) if tensor else b"") + _DATA + _varint(size)
    return b"".join((_CHUNK, _varint(len(fields) + size), fields, *parts))


def field_head(number: int, size: int) -> bytes:
    """What comes before the `size` bytes of a field that holds a message or bytes."""
    return _varint(number << 3 | 2) + _varint(size)


def tensor_head(code: Any, shape: tuple[int, ...], nbytes: int) -> bytes:
    """A `Tensor` up to its data, so that callers can cache this and copy the data just once."""
    head = tensor_pb2.Tensor(dtype=code, shape=shape).SerializeToString()
    return head + _DATA + _varint(nbytes) if nbytes else head


def decode_part(message_type: Any, raw: bytes) -> Any:
    """A `Chunk` that points into `raw`, if that is laid out as `encode_chunk` does, or else the message."""
    if raw[:1] == _CHUNK:
        size, at = _read_varint(raw, 1)
        whole, tensor = at + size == len(raw), 0
        if raw[at : at + 1] == _TENSOR:
            tensor, at = _read_varint(raw, at + 1)
        if whole and raw[at : at + 1] == _DATA:
            size, at = _read_varint(raw, at + 1)
            if at + size == len(raw):
                return Chunk(tensor, memoryview(raw)[at:])
    return message_type.FromString(raw)


def flat_bytes(array: Array) -> Array:
    """The elements as little-endian, row-major bytes: a view if they are already so."""
    if not array.dtype.isnative:
        array = array.byteswap()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def pieces(array: Array) -> Iterator[Array]:
    """`flat_bytes`, at most a chunk at a time, so that an array in any layout is never copied whole."""
    if array.nbytes <= CHUNK_BYTES:
        if array.size:
            yield flat_bytes(array)
    elif array.flags.c_contiguous and array.ndim > 1:
        yield from pieces(array.reshape(-1))
    elif rows := CHUNK_BYTES // (array.nbytes // len(array)):
        for start in range(0, len(array), rows):
            yield flat_bytes(array[start : start + rows])
    else:
        for row in array:
            yield from pieces(row)


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number > 127:
        digits.append(number & 127 | 128)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def _read_varint(raw: bytes, start: int) -> tuple[int, int]:
    """A 32-bit number and where it ends. A malformed one ends past `raw`."""
    number = 0
    for place, digit in enumerate(raw[start : start + 5]):
        number |= (digit & 127) << 7 * place
        if digit < 128:
            return number, start + place + 1
    return 0, len(raw) + 1
