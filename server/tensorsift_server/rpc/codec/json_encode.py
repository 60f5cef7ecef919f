"""Writes a reply in protobuf's JSON mapping, a piece at a time.

`json_format` would build the whole of it, at many times its size. That memory could be refused only after the
commit. So it writes just the small messages, such as a tensor's metadata.
"""

import base64
import functools
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor as Field

_NUMBERS_AT_ONCE = 1024  # About a millisecond's work.
_BYTES_AT_ONCE = 3 << 14  # Base64 needs no padding after a multiple of three.
_ELEMENTS = ("Tensor", "Column")
_dumps = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def chunks(message: Any, characters: int) -> Iterator[bytes]:
    """The message's JSON, in parts of at least this length, and then the rest."""
    pieces, length = [], 0
    for piece in _message(message):
        pieces.append(piece)
        if (length := length + len(piece)) >= characters:
            yield "".join(pieces).encode()
            pieces, length = [], 0
    if pieces:
        yield "".join(pieces).encode()


def _message(message: Any) -> Iterator[str]:
    yield "{"
    for position, (field, value) in enumerate(message.ListFields()):
        yield f'{"," * bool(position)}"{field.json_name}":'
        if field.message_type and field.message_type.GetOptions().map_entry:
            yield _dumps(dict(value))  # Only etags.
        elif not hasattr(value, "extend"):
            yield from _value(field, value)
        elif field.type in (Field.TYPE_MESSAGE, Field.TYPE_STRING):
            yield from _list(map(functools.partial(_value, field), value))
        else:
            starts = range(0, len(value), _NUMBERS_AT_ONCE)
            yield from _list([_numbers(field, value[at : at + _NUMBERS_AT_ONCE])] for at in starts)
    yield "}"


def _list(items: Iterable[Iterable[str]]) -> Iterator[str]:
    """There is at least one item, since an empty field is left out."""
    for position, pieces in enumerate(items):
        yield "," if position else "["
        yield from pieces
    yield "]"


def _value(field: Any, value: Any) -> Iterator[str]:
    if field.message_type and field.message_type.name in _ELEMENTS:
        yield from _message(value)
    elif field.message_type:
        yield _dumps(json_format.MessageToDict(value))
    elif field.enum_type:
        yield _dumps(field.enum_type.values_by_number[value].name)
    elif isinstance(value, str | bytes):
        yield '"'
        for at in range(0, len(value), _BYTES_AT_ONCE):
            part = value[at : at + _BYTES_AT_ONCE]
            yield _dumps(part)[1:-1] if isinstance(part, str) else base64.b64encode(part).decode()
        yield '"'
    else:
        yield _numbers(field, [value])


def _numbers(field: Any, numbers: list[Any]) -> str:
    """The numbers, with commas between. Those that JavaScript could not read are strings."""
    if field.type in (Field.TYPE_INT64, Field.TYPE_UINT64):
        numbers = list(map(str, numbers))
    elif not all(map(math.isfinite, numbers)):
        numbers = [number if math.isfinite(number) else json.dumps(number) for number in numbers]
    return _dumps(numbers)[1:-1]
