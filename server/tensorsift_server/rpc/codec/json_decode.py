"""Turns a request in protobuf's JSON mapping into its binary form, which is all that the methods take.

`json_format` does the mapping, except for the fields that hold a tensor's or a column's elements. On those it
is three times slower, and it lets through bad base64 and integers that a float has rounded.
"""

import base64
import functools
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor as Field

from tensorsift import InvalidArgument, Unimplemented
from tensorsift_server.errors import quoted
from tensorsift_server.plan.validate import check_count
from tensorsift_server.rpc.codec.decode_cost import FIELD_BYTES, MAX_FIELDS, READABLE_LISTS, TEXT_COPIES

MAX_VALUES = 2_000_000  # About as many floats as one message holds.
#: The memory of one value in a list: Python's object, protobuf's array, and the binary form.
VALUE_BYTES = 64
_AT_ONCE = 16 << 10  # Values converted at a time, so that the event loop gets the GIL in between.
_EXACT_FLOATS = 2**53
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_INTEGER = re.compile(r"-?[0-9]{1,20}")
_FLOAT = re.compile(r"NaN|-?Infinity|-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")
#: The way to a field from the request: names, with the positions in lists and the keys of maps in tuples.
_Path = tuple[str | tuple[int | str], ...]
#: Where a field is, and its value in the JSON.
_Bulk = tuple[_Path, Any, Any]


def to_binary(body: bytes, message_type: Any, charge: Callable[[int], None]) -> bytes:
    """`charge` is told of the memory that this takes, before it is taken."""
    charge(3 * TEXT_COPIES * len(body))  # The text, the document's strings, and json_format's copy of one.
    try:
        text = body.decode(json.detect_encoding(body))  # UTF-8 or UTF-16, as editors and shells save it.
        charge(_parsed_bytes(text))
        document = json.loads(
            text,
            object_pairs_hook=_object,
            parse_int=lambda digits: -0.0 if digits == "-0" else int(digits),
            parse_float=_finite,
            parse_constant=_refuse_constant,
        )
    except RecursionError:
        raise InvalidArgument("BAD_MESSAGE", "the JSON is nested far deeper than any request") from None
    except InvalidArgument:
        raise
    except ValueError as error:
        raise InvalidArgument("BAD_MESSAGE", f"the request is not valid JSON: {error}") from None
    del text
    message, bulk = message_type(), list(_take_bulk(document, message_type.DESCRIPTOR, ()))
    try:
        json_format.ParseDict(document, message)
    except json_format.ParseError as error:
        raise InvalidArgument("BAD_MESSAGE", f"the request does not fit the schema: {error}") from None
    for path, field, value in bulk:
        _fill(functools.reduce(_step, path[:-1], message), field, value, path)
    return message.SerializeToString()  # type: ignore[no-any-return]


def _parsed_bytes(text: str) -> int:
    """A bound on the memory of the text's objects. A request with too many is refused."""
    fields, values, strings = *_count(text), text.count('"') // 2
    if fields > MAX_FIELDS or values > MAX_VALUES:  # Unless most of those marks are in strings.
        fields, values = _count(_STRING.sub("", text, MAX_FIELDS + MAX_VALUES))
    if fields > MAX_FIELDS or values > MAX_VALUES:
        problem = f"the request has over {MAX_FIELDS:,} objects, lists and keys, or {MAX_VALUES:,} values"
        raise InvalidArgument(
            "PROGRAM_TOO_LARGE", f"{problem}; split it, or send tensors as base64 in `data`"
        )
    return FIELD_BYTES * fields + VALUE_BYTES * (values + min(strings, fields + values))


def _count(text: str) -> tuple[int, int]:
    """The marks that open an object or a list or end a key, and those between values."""
    return sum(map(text.count, "[{:")), text.count(",")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"an object has the key {quoted(key)} twice")
        found[key] = value
    return found


def _finite(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise ValueError(f"{quoted(digits)} is too large for a float")
    return number


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f'{word} must be written as a string, "{word}"')


def _take_bulk(document: Any, schema: Any, path: _Path) -> Iterator[_Bulk]:
    """Check a message's names and values, and take its bulk fields out, at any depth."""
    if not isinstance(document, dict):
        raise _wrong(path, document, f"an object with the fields of {schema.name}")
    seen = set()
    for key, value in list(document.items()):
        if not (field := _fields(schema).get(key)):
            problem = f"{_shown(path)} has the field {quoted(key)}, which is not known to this server"
            reason = "UNKNOWN_OP" if schema.name == "Op" else "UNKNOWN_FIELD"
            raise Unimplemented(reason, f"{problem}; {schema.name} has {_listed(schema.fields_by_name)}")
        if field.name in seen:
            raise InvalidArgument("BAD_MESSAGE", f"{_shown(path)} has both spellings of {field.name}")
        seen.add(field.name)
        inner = (*path, field.name)
        if value is None:
            continue
        if field.enum_type:
            _check_enum(field.enum_type, value, inner)
        elif field.message_type:
            for part, part_schema, where in _parts(value, schema, field, inner):
                yield from _take_bulk(part, part_schema, where)
        elif field.name in READABLE_LISTS or field.name == "strings" or field.type == Field.TYPE_BYTES:
            yield inner, field, document.pop(key)
        elif isinstance(value, list):
            check_count(_shown(inner), value)
            _converted(_CONVERTERS[field.type], value, inner, 0)
        else:
            _one(_CONVERTERS[field.type], value, inner)


@functools.cache
def _fields(schema: Any) -> dict[str, Any]:
    """A message's fields, by both spellings."""
    return {name: field for field in schema.fields for name in (field.name, field.json_name)}


def _parts(value: Any, schema: Any, field: Any, path: _Path) -> Iterator[tuple[Any, Any, _Path]]:
    """The messages of this schema that a field's value holds, each with its descriptor and its path."""
    own, items = field.message_type, iter([(value, path)])
    if own.GetOptions().map_entry:
        if not isinstance(value, dict):
            raise _wrong(path, value, "an object")
        own, items = own.fields_by_name["value"].message_type, ((v, (*path, (k,))) for k, v in value.items())
    elif not field.has_presence:  # It is repeated.
        if not isinstance(value, list):
            raise _wrong(path, value, "a list")
        items = ((item, (*path, (position,))) for position, item in enumerate(value))
    if not field.has_presence:
        check_count(_shown(path), value)
    if own and own.file.package == schema.file.package:  # Not a string, a duration or a timestamp.
        yield from ((item, own, where) for item, where in items)


def _check_enum(enum: Any, value: Any, path: _Path) -> None:
    if type(value) not in (str, int):
        raise _wrong(path, value, f"one of {_listed(enum.values_by_name)}")
    if not any(value in (known.name, known.number) for known in enum.values):
        problem = f"{_shown(path)} is {quoted(str(value))}, which is not known to this server"
        raise Unimplemented("UNKNOWN_ENUM_VALUE", f"{problem}; use one of {_listed(enum.values_by_name)}")


def _step(parent: Any, step: str | tuple[int | str]) -> Any:
    return getattr(parent, step) if isinstance(step, str) else parent[step[0]]


def _fill(message: Any, field: Any, value: Any, path: _Path) -> None:
    convert = _CONVERTERS[field.type]
    if field.type == Field.TYPE_BYTES:
        return setattr(message, field.name, _one(convert, value, path))
    if not isinstance(value, list):
        raise _wrong(path, value, "a list")
    for start in range(0, len(value), _AT_ONCE):
        getattr(message, field.name).extend(_converted(convert, value[start : start + _AT_ONCE], path, start))
    return None


def _converted(convert: Callable[[Any], Any], values: list[Any], path: _Path, start: int) -> list[Any]:
    try:
        kinds = set(map(type, values))
        if kinds in ({int}, {bool}) or (convert is _float and kinds in ({float}, {float, int})):
            convert(min(values))  # If both ends are acceptable, so is all between.
            convert(max(values))
            return values
        return list(map(convert, values))
    except ValueError:
        return [_one(convert, value, (*path, (at,))) for at, value in enumerate(values, start)]


def _one(convert: Callable[[Any], Any], value: Any, path: _Path) -> Any:
    try:
        return convert(value)
    except ValueError as error:
        raise _wrong(path, value, str(error)) from None


# Each converter raises a ValueError that says what it would accept.


def _float(value: Any) -> float:
    if type(value) is float or (type(value) is int and value.bit_length() < 1024):
        return float(value)
    if type(value) is str and _FLOAT.fullmatch(value) and (value[-1] == "y" or not math.isinf(float(value))):
        return float(value)
    raise ValueError('a number that a float can hold, "NaN", "Infinity" or "-Infinity"')


def _integer(low: int, high: int, value: Any) -> int:
    if type(value) is float and value.is_integer():
        if _EXACT_FLOATS <= abs(value) <= high:
            raise ValueError("its digits alone, since with a point or an exponent it may have been rounded")
        value = int(value)
    elif type(value) is str and _INTEGER.fullmatch(value):
        value = int(value)
    if type(value) is int and low <= value <= high:
        return value
    raise ValueError(f"an integer from {low} to {high}")


def _bool(value: Any) -> bool:
    if type(value) is bool:
        return value
    raise ValueError("true or false")


def _string(value: Any) -> str:
    if type(value) is str and (value.isascii() or not re.search("[\ud800-\udfff]", value)):
        return value
    raise ValueError("a string of valid Unicode")


def _bytes(value: Any) -> bytes:
    try:
        return base64.b64decode(value + "=" * (-len(value) % 4), b"-_", validate=True)
    except (TypeError, ValueError):
        raise ValueError("a string in base64") from None


_CONVERTERS: dict[int, Callable[[Any], Any]] = {
    Field.TYPE_DOUBLE: _float,
    Field.TYPE_INT32: functools.partial(_integer, -(2**31), 2**31 - 1),
    Field.TYPE_INT64: functools.partial(_integer, -(2**63), 2**63 - 1),
    Field.TYPE_UINT32: functools.partial(_integer, 0, 2**32 - 1),
    Field.TYPE_UINT64: functools.partial(_integer, 0, 2**64 - 1),
    Field.TYPE_BOOL: _bool,
    Field.TYPE_STRING: _string,
    Field.TYPE_BYTES: _bytes,
}


def _wrong(path: _Path, value: Any, accepted: str) -> InvalidArgument:
    kinds: dict[type, str] = {dict: "an object", list: "a list"}
    found = kinds.get(type(value)) or (quoted(value) if isinstance(value, str) else json.dumps(value)[:100])
    return InvalidArgument("BAD_MESSAGE", f"{_shown(path)} is {found}; use {accepted}")


def _shown(path: _Path) -> str:
    steps = (f".{step}" if isinstance(step, str) else f"[{repr(step[0])[:100]}]" for step in path)
    return "".join(steps).removeprefix(".") or "the request"


def _listed(names: Any) -> str:
    return ", ".join(names) or "no fields"
