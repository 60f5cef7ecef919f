"""Converts callers' rows (dicts, dataframes and Arrow data) to `Cells`.

As in `_arrays`, other libraries are recognised without importing them.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorsift._arguments import bad_argument, check_text
from tensorsift._arrays import library_of
from tensorsift._cells import (
    from_array_like,
    from_integer_lists,
    from_items,
    from_numbers,
    from_timestamps,
    with_nulls,
    zone_name,
)
from tensorsift._errors import InvalidArgument
from tensorsift._exact import BadItem
from tensorsift._shared.columns import (
    BadCell,
    Cells,
    ColumnType,
    Kind,
    bad_cell,
)
from tensorsift._shared.dtypes import Array

#: A dict of columns, a list of dicts, a pandas or Polars frame, or anything with Arrow's stream interface.
TableData: TypeAlias = Any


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
        return _READERS.get(library_of(column), from_array_like)(name, column)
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


def _from_pandas(name: str, column: Any) -> Cells:
    """NaN is a value in a plain float column, and null in any other."""
    dtype = getattr(column, "dtype", None)
    if dtype is None:
        return from_numbers(name, column)
    if hasattr(dtype, "pyarrow_dtype"):
        return _from_arrow(name, getattr(column, "array", column).__arrow_array__())
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return from_array_like(name, column.to_numpy())
    if hasattr(dtype, "tz"):
        return from_timestamps(name, column.to_numpy(f"M8[{dtype.unit}]"), zone_name(dtype.tz))
    nulls = np.asarray(column.isna())
    if hasattr(dtype, "numpy_dtype"):
        return with_nulls(from_numbers(name, column.to_numpy(dtype.numpy_dtype, na_value=0)), nulls)
    if nulls.all() and dtype.type is str:
        return Cells.blank(name, ColumnType(Kind.STRING), len(nulls))
    items = column.astype(object).tolist()
    return from_items(name, [None if is_null else item for item, is_null in zip(items, nulls, strict=True)])


def _from_polars(name: str, column: Any) -> Cells:
    dtype, nulls = column.dtype, column.is_null().to_numpy()
    kind = str(dtype.base_type())
    if kind in ("Datetime", "Date"):
        return from_timestamps(name, column.to_numpy(), getattr(dtype, "time_zone", None) or "")
    if dtype.is_integer() or dtype.is_float() or kind == "Boolean":
        return with_nulls(from_numbers(name, column.fill_null(strategy="zero")), nulls)
    if nulls.all() and kind in ("String", "Categorical", "Enum"):
        return Cells.blank(name, ColumnType(Kind.STRING), len(nulls))
    is_fixed = kind == "Array" and str(dtype.inner) != "String"
    if (is_fixed or (kind == "List" and dtype.inner.is_float())) and not (len(nulls) and nulls.all()):
        filled = column.gather(_filling(nulls)) if nulls.any() else column
        if is_fixed or len(filled):
            return with_nulls(from_numbers(name, filled if is_fixed else list(filled.to_numpy())), nulls)
    return from_items(name, column.to_list())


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
        return from_timestamps(name, column.to_numpy(zero_copy_only=False), getattr(own, "tz", None) or "")
    leaf, is_fixed, rank = getattr(own, "storage_type", own), True, 0
    while hasattr(leaf, "value_type") and not types.is_dictionary(leaf):
        leaf, is_fixed, rank = leaf.value_type, is_fixed and hasattr(leaf, "list_size"), rank + 1
    leaf = getattr(leaf, "value_type", leaf)
    if "string" in str(leaf) and not leaf.num_fields and rank < 2 and (nulls.all() or rank):
        kind = Kind.STRING_LIST if rank else Kind.STRING
        cells = from_items(name, column.to_pylist())
        return (
            dataclasses.replace(Cells.blank(name, ColumnType(kind), len(nulls)), nulls=nulls)
            if cells.type.kind in (Kind.UNKNOWN, Kind.LIST)
            else cells
        )
    if not (types.is_integer(leaf) or types.is_floating(leaf) or types.is_boolean(leaf)):
        return from_items(name, column.to_pylist())
    if rank == 1 and types.is_integer(leaf) and not is_fixed:
        lists = getattr(column, "storage", column)
        lengths = lists.value_lengths().fill_null(0).to_numpy().astype(np.int64)
        return with_nulls(from_integer_lists(name, lists.flatten(), lengths), nulls)
    if not nulls.all():
        return with_nulls(from_numbers(name, column.take(_filling(nulls)) if nulls.any() else column), nulls)
    return Cells.blank(
        name, from_numbers(name, column[:0]).type if is_fixed else ColumnType(Kind.UNKNOWN), len(nulls)
    )


def _filling(nulls: Array) -> Array:
    """The rows to take, so that each null one is replaced by one that is not."""
    return np.where(nulls, nulls.argmin(), np.arange(len(nulls)))


_READERS = {"pandas": _from_pandas, "polars": _from_polars, "pyarrow": _from_arrow}
