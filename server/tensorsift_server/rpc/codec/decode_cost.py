"""Finds what a message will cost to decode, before protobuf parses it.

Two bytes on the wire can become an object of a hundred, and one byte of a list a number of eight. This walks
the fields by the schema, and steps over the data of tensors.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from tensorsift import InvalidArgument

#: Enough for a program with the most nodes and operands, each a small tensor.
MAX_FIELDS = 400_000
#: Each takes a few milliseconds at most.
LIGHT_BYTES, LIGHT_FIELDS, LIGHT_NUMBERS = 16 << 10, 512, 32 << 10
MAX_EXTENTS_BYTES = 4096  # Of a shape or a list of axes. Rank 32 takes at most 320.
FIELD_BYTES = 256  # In both of the parses that a program goes through.
#: For each number in a list: protobuf's array, the smaller ones that it outgrew, and NumPy's conversions.
NUMBER_BYTES = 48
TEXT_COPIES = 4  # One wide character makes Python widen them all.

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_READABLE = ("floats", "ints", "uints", "bools")


class _Weight(NamedTuple):
    fields: int
    #: What decoding takes beyond copies of the message's bytes.
    nbytes: int


def is_cheap(raw: bytes, kind: Any) -> bool:
    """Whether a message of this class is quick enough to decode on the event loop, with no further charge."""
    if len(raw) <= LIGHT_BYTES:
        return True
    fields, nbytes = decode_cost(raw, kind.DESCRIPTOR, LIGHT_FIELDS)
    return fields <= LIGHT_FIELDS and nbytes <= NUMBER_BYTES * LIGHT_NUMBERS


def decoding_bytes(raw: bytes, kind: Any, most_fields: int = MAX_FIELDS) -> int:
    fields, nbytes = decode_cost(raw, kind.DESCRIPTOR, most_fields)
    if fields > most_fields:
        raise InvalidArgument(
            "PROGRAM_TOO_LARGE", f"the request has over {most_fields:,} fields; split it, and pack its lists"
        )
    return nbytes


def decode_cost(raw: bytes, schema: Any, most_fields: int) -> _Weight:
    """It stops once it has seen more than `most_fields`."""
    at = fields = nbytes = 0
    end, known = len(raw), schema.fields_by_number
    outer: list[tuple[int, Any]] = []
    while fields <= most_fields:
        while at == end:
            if not outer:
                return _Weight(fields, nbytes + FIELD_BYTES * fields)
            end, known = outer.pop()
        fields += 1
        tag, at, size = _field(raw, at, end)
        field = known.get(tag >> 3) if tag & 7 == _SIZED else None
        if field and field.message_type:
            outer.append((end, known))
            end, known = at + size, field.message_type.fields_by_number
        else:
            nbytes += _expansion(field, raw, at, size) if field else 0
            at += size
    return _Weight(fields, nbytes + FIELD_BYTES * fields)


def fields_of(raw: bytes, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Each field's number, and the start and end of its bytes, for the message between `at` and `end`."""
    while at < end:
        tag, start, size = _field(raw, at, end)
        at = start + size
        yield tag >> 3, start, at


def _field(raw: bytes, at: int, end: int) -> tuple[int, int, int]:
    """The tag of the field at `at`, and the start and size of its bytes. A varint is stepped over."""
    tag, at = _varint(raw, at, end)
    size, wire = 0, tag & 7
    if wire == _SIZED:
        size, at = _varint(raw, at, end)
    elif wire == _VARINT:
        _, at = _varint(raw, at, end)
    elif wire in (_FIXED64, _FIXED32):
        size = 8 if wire == _FIXED64 else 4
    else:
        raise _malformed(at)
    if at + size > end:
        raise _malformed(at)
    return tag, at, size


def _expansion(field: Any, raw: bytes, at: int, size: int) -> int:
    if field.type == FieldDescriptor.TYPE_BYTES:
        return 0
    if field.type == FieldDescriptor.TYPE_STRING:
        return TEXT_COPIES * size
    if field.type == FieldDescriptor.TYPE_DOUBLE:
        return NUMBER_BYTES * size // 8
    if size <= MAX_EXTENTS_BYTES:
        return NUMBER_BYTES * size
    if field.name not in _READABLE:
        raise InvalidArgument("RANK_TOO_LARGE", f"{field.name} has {size:,} bytes; list at most 32 numbers")
    return NUMBER_BYTES * int(np.count_nonzero(np.frombuffer(raw, np.int8, size, at) >= 0))


def _varint(raw: bytes, at: int, end: int) -> tuple[int, int]:
    if at < end and raw[at] < 128:
        return raw[at], at + 1
    number = 0
    for place, digit in enumerate(raw[at : min(at + 10, end)]):
        number |= (digit & 127) << 7 * place
        if digit < 128:
            return number, at + place + 1
    raise _malformed(at)


def _malformed(at: int) -> InvalidArgument:
    return InvalidArgument("BAD_MESSAGE", f"the request is not valid protobuf at byte {at}")
