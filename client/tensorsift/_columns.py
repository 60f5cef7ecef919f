"""Converts callers' rows (dicts, dataframes and Arrow data) to `Cells`, and infers each column's type.

As in `_arrays`, other libraries are recognised without importing them.
"""

import dataclasses
import datetime
import itertools
import numbers
import reprlib
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, TypeAlias

import numpy as np

from tensorsift._arguments import bad_argument, check_text
from tensorsift._arrays import MISSING_TYPE_NAMES, library_of, to_array
from tensorsift._errors import InvalidArgument
from tensorsift._exact import BadItem
from tensorsift._shared.columns import (
    DAYS,
    MICROSECONDS,
    NANOSECONDS,
    BadCell,
    Cells,
    ColumnType,
    Kind,
    bad_cell,
    joined,
)
from tensorsift._shared.dtypes import Array

#: A dict of columns, a list of dicts, a pandas or Polars frame, or anything with Arrow's stream interface.
TableData: TypeAlias = Any

_ACCEPTED = "use numbers, strings, timestamps, or lists of strings or integers"
_SEQUENCES = (list, tuple, set, frozenset, range, np.ndarray)
_TIMES = (datetime.date, np.datetime64)
_INTEGERS = (int, np.integer)
_NULL_ROW: list[Any] = []


def columns_of(data: TableData) -> list[Cells]:
    named = [(check_text("a column's name", name, "BAD_NAME"), column) for name, column in _named(data)]
    columns = [cells_of(name, column) for name, column in named]
    check_equal_lengths(columns)
    return columns


def check_equal_lengths(columns: Sequence[Cells]) -> None:
    for cells in columns:
        if cells.count != columns[0].count:
            first = columns[0]
            counts = f"column {cells.name!r} has {cells.count} rows, but {first.name!r} has {first.count}"
            raise InvalidArgument("UNEQUAL_COLUMNS", f"{counts}; give every column a value for each row")


def _named(data: TableData) -> Iterable[tuple[Any, Any]]:
    library = library_of(data)
    if isinstance(data, Mapping):
        return data.items()
    if library == "pandas" and hasattr(data, "columns"):
        levels = [name for name in data.index.names if name is not None and name not in data.columns]
        return [*((name, data.index.get_level_values(name)) for name in levels), *data.items()]
    if library == "polars" and hasattr(data, "get_columns"):
        return [(column.name, column) for column in data.get_columns()]
    if hasattr(data, "__arrow_c_stream__"):
        try:
            import pyarrow
        except ImportError:
            raise bad_argument("data", data, "a dict of columns, or install pyarrow to read this") from None
        try:
            table = pyarrow.table(data)
        except pyarrow.ArrowException as error:
            raise InvalidArgument("BAD_ARGUMENT", f"data cannot be read as an Arrow table: {error}") from None
        return zip(table.column_names, table.columns, strict=True)
    if isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data):
        names = dict.fromkeys(itertools.chain.from_iterable(data))
        for number, row in enumerate(data):
            if len(row) < len(names):
                absent = next(str(name) for name in names if name not in row)
                raise bad_cell("MISSING_COLUMN", absent, number, "other rows have it; give None for a null")
        return [(name, [row[name] for row in data]) for name in names]
    raise bad_argument("data", data, "a dict of columns, a list of dicts, a dataframe or Arrow data")


def cells_of(name: str, column: Any) -> Cells:
    """Convert one column. An error names it, and the row where there is one."""
    try:
        return _READERS.get(library_of(column), _from_array_like)(name, column)
    except BadCell:
        raise
    except BadItem as bad:
        if bad.position:
            row, *within = bad.position
            subject = f"the item at {within}" if within else "the value"
            raise bad_cell("BAD_VALUE", name, row, f"{subject} is {bad.problem}") from None
        raise InvalidArgument("BAD_VALUE", f"column {name!r} is {bad.problem}") from None
    except InvalidArgument as error:
        raise InvalidArgument(error.reason, f"column {name!r}: {error.message}") from None


def _from_array_like(name: str, column: Any) -> Cells:
    if isinstance(column, np.ma.MaskedArray) and column.ndim:
        masked = np.ma.getmaskarray(column)
        nulls = np.asarray(masked.any(tuple(range(1, masked.ndim))))
        if (partly := nulls != masked.all(tuple(range(1, masked.ndim)))).any():
            raise bad_cell("BAD_VALUE", name, int(partly.argmax()), "part of it is masked; mask all or none")
        if column.dtype.kind in "OUT":
            return _from_items(name, column.tolist())
        return _with_nulls(_from_array_like(name, column.data), nulls)
    if isinstance(column, np.ndarray) and column.ndim:
        if column.dtype.kind in "OUT":
            return (
                _from_items(name, column.tolist())
                if column.size or column.dtype == object
                else _strings(name, [])
            )
        if column.dtype.kind == "M" and column.ndim == 1:
            return _timestamps(name, column, "")
    elif isinstance(column, Iterable) and not hasattr(column, "shape"):
        if isinstance(column, str | bytes | Mapping):
            raise bad_argument("it", column, "a list or an array, with a value for each row")
        return _from_items(name, list(column))
    return _numbers(name, column)


def _numbers(name: str, column: Any) -> Cells:
    values, _ = to_array(column)
    if not values.ndim:
        raise bad_argument("it", column, "a list or an array, with a value for each row")
    values = (
        values.astype(values.dtype.newbyteorder("="), copy=False) if not values.dtype.isnative else values
    )
    return Cells(name, ColumnType(Kind.NUMBER, values.dtype, values.shape[1:]), len(values), values)


def _timestamps(name: str, moments: Array, zone: str) -> Cells:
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


def _with_nulls(cells: Cells, nulls: Array | None) -> Cells:
    return cells if nulls is None else dataclasses.replace(cells, nulls=nulls | cells.is_null())


# Python objects


def _from_items(name: str, items: list[Any]) -> Cells:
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
        (pair for pair in _CONVERTERS if isinstance(items[0], pair[0])), (object, _numbers)
    )
    for cls in present:
        if not issubclass(cls, accepted) or issubclass(
            cls, bytes | Mapping | datetime.time | datetime.timedelta
        ):
            row = next(row for row, item in enumerate(items) if type(item) is cls)
            advice = f"other rows hold {type(items[0]).__name__}" if len(present) > 1 else _ACCEPTED
            raise bad_cell("WRONG_TYPE", name, row, f"{reprlib.repr(items[row])} is {cls.__name__}; {advice}")
    return _with_nulls(convert(name, items), nulls)


def _from_moments(name: str, items: list[Any]) -> Cells:
    zones = {_zone_name(item.tzinfo) for item in items if getattr(item, "tzinfo", None)}
    zone = zones.pop() if len(zones) == 1 else "UTC" if zones else ""
    return _timestamps(name, np.array([to_datetime64(item) for item in items]), zone)


def _zone_name(zone: datetime.tzinfo) -> str:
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
        return _integer_lists(name, items, lengths)
    return _tensors(name, rows)


def _tensors(name: str, rows: list[Any]) -> Cells:
    filler = next(row for row in rows if row is not _NULL_ROW)
    return _numbers(name, [filler if row is _NULL_ROW else row for row in rows])


def _integer_lists(name: str, items: Any, lengths: Array) -> Cells:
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
    ((numbers.Number, np.bool_), _numbers),
]


# Dataframes


def _from_pandas(name: str, column: Any) -> Cells:
    """NaN is a value in a plain float column, and null in any other."""
    dtype = getattr(column, "dtype", None)
    if dtype is None:
        return _numbers(name, column)
    if hasattr(dtype, "pyarrow_dtype"):
        return _from_arrow(name, getattr(column, "array", column).__arrow_array__())
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return _from_array_like(name, column.to_numpy())
    if hasattr(dtype, "tz"):
        return _timestamps(name, column.to_numpy(f"M8[{dtype.unit}]"), _zone_name(dtype.tz))
    nulls = np.asarray(column.isna())
    if hasattr(dtype, "numpy_dtype"):
        return _with_nulls(_numbers(name, column.to_numpy(dtype.numpy_dtype, na_value=0)), nulls)
    if nulls.all() and dtype.type is str:
        return Cells.blank(name, ColumnType(Kind.STRING), len(nulls))
    items = column.astype(object).tolist()
    return _from_items(name, [None if is_null else item for item, is_null in zip(items, nulls, strict=True)])


def _from_polars(name: str, column: Any) -> Cells:
    dtype, nulls = column.dtype, column.is_null().to_numpy()
    kind = str(dtype.base_type())
    if kind in ("Datetime", "Date"):
        return _timestamps(name, column.to_numpy(), getattr(dtype, "time_zone", None) or "")
    if dtype.is_integer() or dtype.is_float() or kind == "Boolean":
        return _with_nulls(_numbers(name, column.fill_null(strategy="zero")), nulls)
    if nulls.all() and kind in ("String", "Categorical", "Enum"):
        return Cells.blank(name, ColumnType(Kind.STRING), len(nulls))
    is_fixed = kind == "Array" and str(dtype.inner) != "String"
    if (is_fixed or (kind == "List" and dtype.inner.is_float())) and not (len(nulls) and nulls.all()):
        filled = column.gather(_filling(nulls)) if nulls.any() else column
        if is_fixed or len(filled):
            return _with_nulls(_numbers(name, filled if is_fixed else list(filled.to_numpy())), nulls)
    return _from_items(name, column.to_list())


def _from_arrow(name: str, column: Any) -> Cells:
    import pyarrow

    types, column = pyarrow.types, column.combine_chunks() if hasattr(column, "chunks") else column
    if types.is_dictionary(column.type):  # pyarrow cannot take from the string views that Polars writes.
        values = column.dictionary
        column = (values.cast("large_string") if str(values.type) == "string_view" else values).take(
            column.indices
        )
    own, nulls = column.type, column.is_null().to_numpy(zero_copy_only=False)
    if types.is_timestamp(own) or types.is_date(own):
        column = column.cast(pyarrow.date32(), safe=False) if types.is_date(own) else column
        return _timestamps(name, column.to_numpy(zero_copy_only=False), getattr(own, "tz", None) or "")
    leaf, is_fixed, rank = getattr(own, "storage_type", own), True, 0
    while hasattr(leaf, "value_type") and not types.is_dictionary(leaf):
        leaf, is_fixed, rank = leaf.value_type, is_fixed and hasattr(leaf, "list_size"), rank + 1
    leaf = getattr(leaf, "value_type", leaf)
    if "string" in str(leaf) and not leaf.num_fields and rank < 2 and (nulls.all() or rank):
        kind = Kind.STRING_LIST if rank else Kind.STRING
        cells = _from_items(name, column.to_pylist())
        return (
            dataclasses.replace(Cells.blank(name, ColumnType(kind), len(nulls)), nulls=nulls)
            if cells.type.kind in (Kind.UNKNOWN, Kind.LIST)
            else cells
        )
    if not (types.is_integer(leaf) or types.is_floating(leaf) or types.is_boolean(leaf)):
        return _from_items(name, column.to_pylist())
    if rank == 1 and types.is_integer(leaf) and not is_fixed:
        lists = getattr(column, "storage", column)
        lengths = lists.value_lengths().fill_null(0).to_numpy().astype(np.int64)
        return _with_nulls(_integer_lists(name, lists.flatten(), lengths), nulls)
    if not nulls.all():
        return _with_nulls(_numbers(name, column.take(_filling(nulls)) if nulls.any() else column), nulls)
    return Cells.blank(
        name, _numbers(name, column[:0]).type if is_fixed else ColumnType(Kind.UNKNOWN), len(nulls)
    )


def _filling(nulls: Array) -> Array:
    """The rows to take, so that each null one is replaced by one that is not."""
    return np.where(nulls, nulls.argmin(), np.arange(len(nulls)))


_READERS = {"pandas": _from_pandas, "polars": _from_polars, "pyarrow": _from_arrow}
