"""Converts one column of Python objects, or an array, to `Cells`, and infers its type."""

import dataclasses
import datetime
import itertools
import numbers
import reprlib
import uuid
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import numpy as np

from tensorsift._arguments import bad_argument
from tensorsift._arrays import MISSING_TYPE_NAMES, to_array
from tensorsift._exact import BadItem
from tensorsift._shared.columns import (
    DAYS,
    MICROSECONDS,
    NANOSECONDS,
    Cells,
    ColumnType,
    Kind,
    bad_cell,
    joined,
)
from tensorsift._shared.dtypes import Array

_ACCEPTED = "use numbers, strings, timestamps, or lists of strings or integers"
_SEQUENCES = (list, tuple, set, frozenset, range, np.ndarray)
_TIMES = (datetime.date, np.datetime64)
_INTEGERS = (int, np.integer)
_NULL_ROW: list[Any] = []


def from_array_like(name: str, column: Any) -> Cells:
    if isinstance(column, np.ma.MaskedArray) and column.ndim:
        masked = np.ma.getmaskarray(column)
        nulls = np.asarray(masked.any(tuple(range(1, masked.ndim))))
        if (partly := nulls != masked.all(tuple(range(1, masked.ndim)))).any():
            raise bad_cell("BAD_VALUE", name, int(partly.argmax()), "part of it is masked; mask all or none")
        if column.dtype.kind in "OUT":
            return from_items(name, column.tolist())
        return with_nulls(from_array_like(name, column.data), nulls)
    if isinstance(column, np.ndarray) and column.ndim:
        if column.dtype.kind in "OUT":
            return (
                from_items(name, column.tolist())
                if column.size or column.dtype == object
                else _strings(name, [])
            )
        if column.dtype.kind == "M" and column.ndim == 1:
            return from_timestamps(name, column, "")
    elif isinstance(column, Iterable) and not hasattr(column, "shape"):
        if isinstance(column, str | bytes | Mapping):
            raise bad_argument("it", column, "a list or an array, with a value for each row")
        return from_items(name, list(column))
    return from_numbers(name, column)


def from_numbers(name: str, column: Any) -> Cells:
    values, _ = to_array(column)
    if not values.ndim:
        raise bad_argument("it", column, "a list or an array, with a value for each row")
    values = (
        values.astype(values.dtype.newbyteorder("="), copy=False) if not values.dtype.isnative else values
    )
    return Cells(name, ColumnType(Kind.NUMBER, values.dtype, values.shape[1:]), len(values), values)


def from_timestamps(name: str, moments: Array, zone: str) -> Cells:
    """Timestamps in the nearest unit that tables have. NaT is null."""
    unit, nulls = np.datetime_data(moments.dtype)[0], np.isnat(moments)
    dtype = DAYS if unit in "YMWD" else NANOSECONDS if unit in ("ns", "ps", "fs", "as") else MICROSECONDS
    values = moments.astype(dtype, copy=False)
    if values is not moments and (changed := (values.astype(moments.dtype) != moments) & ~nulls).any():
        row = int(changed.argmax())
        raise bad_cell("VALUE_DOES_NOT_FIT", name, row, f"{moments[row]} does not fit {dtype}")
    return Cells(name, ColumnType(Kind.TIMESTAMP, dtype, (), zone), len(values), values, None, nulls)


def _strings(name: str, strings: list[str], lengths: Array | None = None) -> Cells:
    """Strings, or with `lengths`, lists of them."""
    try:
        text = joined(strings)
    except UnicodeEncodeError as error:
        row = _row_of(strings.index(error.object), lengths)
        raise bad_cell("BAD_VALUE", name, row, "it has a lone surrogate, which is not Unicode") from None
    kind, count = (Kind.STRING, len(strings)) if lengths is None else (Kind.STRING_LIST, len(lengths))
    return Cells(name, ColumnType(kind), count, text, lengths)


def _row_of(item: int, lengths: Array | None) -> int:
    return item if lengths is None else int(lengths.cumsum().searchsorted(item, "right"))


def with_nulls(cells: Cells, nulls: Array | None) -> Cells:
    return cells if nulls is None else dataclasses.replace(cells, nulls=nulls | cells.is_null())


# Python objects


def from_items(name: str, items: list[Any]) -> Cells:
    """A column of Python objects. Beside anything but numbers, NaN is null, as pandas uses it."""
    types, nulls = set(map(type, items)), None
    present = {cls for cls in types if cls.__name__ not in MISSING_TYPE_NAMES}
    may_hold_nan = float in present and not all(issubclass(cls, numbers.Number | np.bool_) for cls in present)
    if present != types or may_hold_nan:
        nulls = np.array(
            [
                type(item) not in present or (may_hold_nan and type(item) is float and item != item)
                for item in items
            ]
        )
        if not nulls.all():
            filler = items[int(nulls.argmin())]
            blank = "" if isinstance(filler, str) else _NULL_ROW if isinstance(filler, _SEQUENCES) else filler
            items = [blank if is_null else item for item, is_null in zip(items, nulls.tolist(), strict=True)]
            present = set(map(type, items))
    if not present:
        return Cells.blank(name, ColumnType(Kind.UNKNOWN), len(items))
    accepted, convert = next(
        (pair for pair in _CONVERTERS if isinstance(items[0], pair[0])), (object, from_numbers)
    )
    for cls in present:
        if not issubclass(cls, accepted) or issubclass(
            cls, bytes | Mapping | datetime.time | datetime.timedelta
        ):
            row = next(row for row, item in enumerate(items) if type(item) is cls)
            advice = f"other rows hold {type(items[0]).__name__}" if len(present) > 1 else _ACCEPTED
            raise bad_cell("WRONG_TYPE", name, row, f"{reprlib.repr(items[row])} is {cls.__name__}; {advice}")
    return with_nulls(convert(name, items), nulls)


def _from_moments(name: str, items: list[Any]) -> Cells:
    zones = {zone_name(item.tzinfo) for item in items if getattr(item, "tzinfo", None)}
    zone = zones.pop() if len(zones) == 1 else "UTC" if zones else ""
    return from_timestamps(name, np.array([to_datetime64(item) for item in items]), zone)


def zone_name(zone: datetime.tzinfo) -> str:
    """A name or an offset, as Arrow writes them."""
    if isinstance(zone, datetime.timezone) and (offset := zone.utcoffset(None)):
        return str(datetime.timezone(offset)).removeprefix("UTC")
    return str(zone)


def to_datetime64(moment: Any) -> np.datetime64:
    """A date or a moment, in UTC. One with no time zone is taken to be in UTC already."""
    if hasattr(moment, "to_datetime64"):  # pandas has nanoseconds.
        return moment.to_datetime64()  # type: ignore[no-any-return]
    if isinstance(moment, datetime.datetime) and (offset := moment.utcoffset()) is not None:
        return np.datetime64(moment.replace(tzinfo=None)) - np.timedelta64(offset)
    return np.datetime64(moment)


def _from_sequences(name: str, rows: list[Any]) -> Cells:
    """Lists of strings or of integers keep their lengths. Any other numbers must have one shape."""
    are_lists = set(map(type, rows)) == {list}
    if not are_lists and any(
        isinstance(row, np.ndarray) and (row.ndim != 1 or row.dtype.kind not in "iuOUT") and row.size
        for row in rows
    ):
        return _tensors(name, rows)
    lengths = np.array(list(map(len, rows)), np.int64)
    ordered = rows if are_lists else (sorted(row, key=repr) if isinstance(row, Set) else row for row in rows)
    items = list(itertools.chain.from_iterable(ordered))
    types = set(map(type, items))
    if not items:
        return Cells(name, ColumnType(Kind.LIST), len(rows), np.empty(0, np.int64), lengths)
    if any(issubclass(cls, str) for cls in types):
        if not all(issubclass(cls, str) for cls in types):
            at = next(at for at, item in enumerate(items) if not isinstance(item, str))
            problem = f"it has {reprlib.repr(items[at])}, and a list of strings may hold only strings"
            raise bad_cell("WRONG_TYPE", name, _row_of(at, lengths), problem)
        return _strings(name, items, lengths)
    if all((issubclass(cls, _INTEGERS) and cls is not bool) or cls is type(None) for cls in types):
        return from_integer_lists(name, items, lengths)
    return _tensors(name, rows)


def _tensors(name: str, rows: list[Any]) -> Cells:
    filler = next(row for row in rows if row is not _NULL_ROW)
    return from_numbers(name, [filler if row is _NULL_ROW else row for row in rows])


def from_integer_lists(name: str, items: Any, lengths: Array) -> Cells:
    try:
        values, _ = to_array(items)
    except BadItem as bad:
        raise bad_cell(
            "BAD_VALUE", name, _row_of(bad.position[0], lengths), f"an item is {bad.problem}"
        ) from None
    if values.dtype.kind not in "iu":
        raise bad_cell(
            "VALUE_DOES_NOT_FIT",
            name,
            _row_of(int(abs(values).argmax()), lengths),
            "an item needs over 64 bits",
        )
    return Cells(name, ColumnType(Kind.INTEGER_LIST, values.dtype), len(lengths), values, lengths)


_CONVERTERS: list[tuple[Any, Callable[[str, list[Any]], Cells]]] = [
    (str, _strings),
    (uuid.UUID, lambda name, items: _strings(name, list(map(str, items)))),
    (_TIMES, _from_moments),
    (_SEQUENCES, _from_sequences),
    ((numbers.Number, np.bool_), from_numbers),
]
