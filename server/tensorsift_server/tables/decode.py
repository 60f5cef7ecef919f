"""Decodes and validates the columns and params of a request."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tensorsift import Error, InvalidArgument
from tensorsift._columns import check_equal_lengths
from tensorsift._shared.columns import (
    KINDS,
    LISTS,
    TERMINATOR,
    TEXTS,
    TIME_DTYPES,
    Cells,
    ColumnType,
    Kind,
    joined,
)
from tensorsift._shared.dtypes import Array
from tensorsift.v1 import table_pb2 as pb
from tensorsift.v1 import tensor_pb2
from tensorsift_server.errors import prefixed, quoted
from tensorsift_server.ir.dtypes import NUMPY_DTYPE
from tensorsift_server.plan.validate import read_tensor
from tensorsift_server.tables import fit
from tensorsift_server.tables.layout import check_column_count
from tensorsift_server.tables.times import Moment


def read_columns(messages: Iterable[pb.Column]) -> list[Cells]:
    check_column_count(len(listed := list(messages)))
    columns = [read_column(message, message.name) for message in listed]
    check_equal_lengths(columns)
    if len(names := [cells.name for cells in columns]) > len(set(names)):
        repeated = next(name for name in names if names.count(name) > 1)
        raise InvalidArgument("DUPLICATE_NAME", f"two columns are named {quoted(repeated)}; rename one")
    return columns


def read_column(message: pb.Column, name: str) -> Cells:
    text, lengths = message.text, np.array(message.lengths[:], np.int64)
    has_text, has_tensor = bool(text or message.strings), message.HasField("tensor")
    if bool(text) + bool(message.strings) + has_tensor > 1:
        raise _bad_column(name, "has more than one of tensor, strings and text")
    given = kind = KINDS[message.kind]
    if kind is Kind.UNKNOWN or (kind is Kind.TIMESTAMP and not has_tensor):
        by_fields = (
            (Kind.STRING_LIST, Kind.INTEGER_LIST, Kind.LIST)
            if len(lengths)
            else (Kind.STRING, Kind.NUMBER, Kind.UNKNOWN)
        )
        kind = by_fields[0 if has_text else 1 if has_tensor else 2]
    if (
        (has_text and kind not in TEXTS)
        or (len(lengths) and kind not in LISTS)
        or (has_tensor and kind in (*TEXTS, Kind.LIST))
    ):
        raise _bad_column(name, f"has fields that do not suit its kind, {kind}")
    own, nulls = ColumnType(kind), np.array(message.nulls[:], bool) if message.nulls else None
    time_type = ColumnType(Kind.TIMESTAMP, TIME_DTYPES[message.time_unit], (), message.time_zone)
    if kind in TEXTS:
        values = _checked_text(name, text) if text else joined(message.strings)
        items = len(message.strings) or text.count(TERMINATOR)
    elif has_tensor:
        values = read_array(message.tensor, f"column {quoted(name)}")
        if not values.ndim or (
            kind is not Kind.NUMBER and (values.ndim > 1 or (values.size and values.dtype.kind not in "iu"))
        ):
            raise _bad_column(
                name,
                f"has a tensor of {values.dtype}{list(values.shape)}, which does not suit its kind, {kind}",
            )
        if 0 in values.shape[1:]:  # Any number of them would fit a message.
            raise _bad_column(name, f"has rows of shape {list(values.shape[1:])}, which have no elements")
        if kind is Kind.TIMESTAMP or (kind is Kind.INTEGER_LIST and values.dtype.kind not in "iu"):
            values = fit.numbers(Cells(name, own, len(values), values), np.dtype(np.int64))
        own, items = ColumnType(kind, values.dtype, values.shape[1:]), len(values)
    else:
        items = len(message.nulls) if kind is Kind.UNKNOWN else 0
        values = np.zeros(items, np.int64)
    if kind is Kind.TIMESTAMP:
        own, values = time_type, values.view(time_type.dtype)
    count = len(lengths) if kind in LISTS else items
    if kind in LISTS and (((lengths < 0) | (lengths > items)).any() or lengths.sum() != items):
        raise _bad_column(name, f"has {items} items, and its lengths must add up to that")
    if nulls is not None and (len(nulls) != count or (kind is Kind.UNKNOWN and not nulls.all())):
        raise _bad_column(name, f"has {len(nulls)} nulls, and needs a value for each of them, null or not")
    if kind is Kind.TIMESTAMP:
        nulls = np.isnat(values) | (False if nulls is None else nulls)
    cells = Cells(name, own, count, values, lengths if kind in LISTS else None, nulls)
    return fit.fit(cells, time_type) if given is Kind.TIMESTAMP else cells


def read_array(tensor: tensor_pb2.Tensor, label: str) -> Array:
    """A tensor as an array. A readable list with no shape has one axis."""
    if not tensor.shape and not tensor.data:
        tensor.shape.append(len(tensor.floats) + len(tensor.ints) + len(tensor.uints) + len(tensor.bools))
    try:
        (dtype, shape), data = read_tensor(tensor)
    except Error as error:
        raise prefixed(error, label) from None
    array: Array = np.frombuffer(data, NUMPY_DTYPE[dtype]).reshape(shape)  # type: ignore[arg-type]
    return array.view(np.uint8) != 0 if array.dtype == bool else array


def read_params(params: Mapping[str, pb.Param]) -> dict[str, Any]:
    """Each param as None, a bool, a number, a string, a `Moment`, or the `Cells` of a list."""
    return {name: _read_param(name, params[name]) for name in params}


def _read_param(name: str, param: pb.Param) -> Any:
    field = param.WhichOneof("value")
    if field == "list_value":
        return read_column(param.list_value, f"params[{quoted(name)}]")
    if field == "time_value":
        return Moment(param.time_value.seconds * 10**9 + param.time_value.nanos)
    return field and getattr(param, field)


def _checked_text(name: str, text: bytes) -> Array:
    if not text.endswith(TERMINATOR):
        raise _bad_column(name, "has text that does not end with the byte 255")
    try:
        text.replace(TERMINATOR, b"\n").decode()
    except UnicodeDecodeError as error:
        raise _bad_column(
            name, f"has text that is not UTF-8, in string {text.count(TERMINATOR, 0, error.start)}"
        ) from None
    return np.frombuffer(text, np.uint8)


def _bad_column(name: str, problem: str) -> InvalidArgument:
    return InvalidArgument("BAD_COLUMN", f"column {quoted(name)} {problem}")
