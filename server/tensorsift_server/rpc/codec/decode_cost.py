"""Estimates the cost of decoding a message, before protobuf parses it.

Two bytes on the wire can become an object of a hundred, and one byte of a list a number of eight. The
estimate walks the fields by the schema, and skips the data of tensors.
"""

from typing import Any, NamedTuple

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from tensorsift import InvalidArgument
from tensorsift._shared.wire import read_varint

#: Enough for a program with the most nodes and operands, each a small tensor.
MAX_FIELDS = 400_000
#: Within these limits, decoding or encoding takes a few milliseconds at most, and stays on the event loop.
CHEAP_BYTES, CHEAP_FIELDS, CHEAP_NUMBERS = 16 << 10, 512, 32 << 10
MAX_EXTENTS_BYTES = 4096  # The limit for a shape or a list of axes. Rank 32 takes at most 320.
FIELD_BYTES = 256  # The memory of one field, over both of the parses that a program goes through.
#: The memory of a number in a list: protobuf's array, the smaller ones that it outgrew, and NumPy's copies.
NUMBER_BYTES = 48
TEXT_COPIES = 4  # One wide character makes Python store the whole string at four bytes a character.

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
#: The fields that list a tensor's or a column's numbers. Any other list of numbers is short.
READABLE_LISTS = ("floats", "ints", "uints", "bools", "lengths", "nulls")


class DecodeCost(NamedTuple):
    fields: int
    #: The memory that decoding takes, beyond copies of the message's bytes.
    nbytes: int


def is_cheap(raw: bytes, message_type: Any, max_fields: int = CHEAP_FIELDS) -> bool:
    """Whether a message of this type is quick enough to decode on the event loop, with no further charge."""
    if len(raw) <= CHEAP_BYTES:
        return True
    fields, nbytes = decode_cost(raw, message_type.DESCRIPTOR, max_fields)
    return fields <= max_fields and nbytes - FIELD_BYTES * fields <= NUMBER_BYTES * CHEAP_NUMBERS


def decoding_bytes(raw: bytes, message_type: Any, max_fields: int = MAX_FIELDS) -> int:
    """The memory to charge for decoding the message. One with too many fields is refused."""
    fields, nbytes = decode_cost(raw, message_type.DESCRIPTOR, max_fields)
    if fields > max_fields:
        raise InvalidArgument(
            "PROGRAM_TOO_LARGE", f"the request has over {max_fields:,} fields; split it, and pack its lists"
        )
    return nbytes


def decode_cost(raw: bytes, schema: Any, max_fields: int) -> DecodeCost:
    """The walk stops once it has counted more than `max_fields`."""
    at = fields = nbytes = 0
    end, known = len(raw), schema.fields_by_number
    outer: list[tuple[int, Any]] = []
    while fields <= max_fields:
        while at == end:
            if not outer:
                return DecodeCost(fields, nbytes + FIELD_BYTES * fields)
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
    return DecodeCost(fields, nbytes + FIELD_BYTES * fields)


def _field(raw: bytes, at: int, end: int) -> tuple[int, int, int]:
    """The tag of the field at `at`, and the start and size of its bytes. A varint's value is skipped."""
    try:
        tag, at = read_varint(raw, at, end)
        size, wire_type = 0, tag & 7
        if wire_type == _SIZED:
            size, at = read_varint(raw, at, end)
        elif wire_type == _VARINT:
            _, at = read_varint(raw, at, end)
        elif wire_type in (_FIXED64, _FIXED32):
            size = 8 if wire_type == _FIXED64 else 4
        else:
            raise _malformed(at)
    except EOFError:
        raise _malformed(at) from None
    if at + size > end:
        raise _malformed(at)
    return tag, at, size


def _expansion(field: Any, raw: bytes, at: int, size: int) -> int:
    """The memory that a length-delimited field takes once decoded, beyond its own bytes."""
    if field.type == FieldDescriptor.TYPE_BYTES:
        return 0
    if field.type == FieldDescriptor.TYPE_STRING:
        return TEXT_COPIES * size
    if field.type == FieldDescriptor.TYPE_DOUBLE:
        return NUMBER_BYTES * size // 8
    if size <= MAX_EXTENTS_BYTES:
        return NUMBER_BYTES * size
    if field.name not in READABLE_LISTS:
        raise InvalidArgument("RANK_TOO_LARGE", f"{field.name} has {size:,} bytes; list at most 32 numbers")
    return NUMBER_BYTES * int(np.count_nonzero(np.frombuffer(raw, np.int8, size, at) >= 0))


def _malformed(at: int) -> InvalidArgument:
    return InvalidArgument("BAD_MESSAGE", f"the request is not valid protobuf at byte {at}")
