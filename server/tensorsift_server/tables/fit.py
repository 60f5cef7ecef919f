"""Fits a request's rows to a table's schema. Every error names the column, and the row if there is one."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsift import InvalidArgument
from tensorsift._shared.columns import LISTS, TEXTS, Cells, ColumnType, Kind, bad_cell
from tensorsift._shared.dtypes import Array
from tensorsift_server.errors import quoted
from tensorsift_server.ir.dtypes import DTYPE_OF_NUMPY
from tensorsift_server.ir.literals import BLOCK, converted, describe_misfit
from tensorsift_server.tables.layout import Column, Schema, compared_values, listed
from tensorsift_server.tables.times import NANOSECONDS_IN, parse_moment

_MAX_TICKS = 2**63 - 1


def new_schema(table: str, key: str, columns: Sequence[Cells]) -> Schema:
    return Schema(table, key, {cells.name: Column(cells.name, cells.type) for cells in columns}).check()


def fit_rows(schema: Schema, columns: Sequence[Cells], stored_rows: int) -> tuple[Schema, dict[str, Cells]]:
    """The rows in their columns' types, and the schema with any types or nulls that they are the first of."""
    fitted, changed = {}, {}
    for cells in columns:
        column = schema.column(cells.name)
        is_first = column.type.kind is Kind.UNKNOWN or (
            column.type.kind is Kind.LIST and cells.type.kind in LISTS
        )
        own = cells.type if is_first else column.type
        cells = fitted[cells.name] = fit(cells, own)
        if (has_nulls := cells.has_nulls) and (own.is_vector or cells.name == schema.key):
            what = "a vector" if own.is_vector else "a key"
            raise bad_cell("NULL_VALUE", cells.name, int(cells.is_null().argmax()), f"{what} cannot be null")
        if own.is_vector and is_first and stored_rows:
            problem = (
                f"column {quoted(cells.name)} is null in the rows that are stored, and a vector cannot be"
            )
            raise InvalidArgument("NULL_VALUE", f"{problem}; create the table with its vectors")
        if own != column.type or has_nulls > column.nullable:
            changed[column.name] = Column(column.name, own, has_nulls or column.nullable)
    if schema.key not in fitted:
        problem = f"the rows lack the key, column {quoted(schema.key)}; they have {listed(fitted) or 'none'}"
        raise InvalidArgument("MISSING_COLUMN", problem)
    for cells in fitted.values():
        if cells.type.is_vector:
            _check_finite(cells, fitted[schema.key])
    return dataclasses.replace(
        schema, columns={**schema.columns, **changed}
    ).check() if changed else schema, fitted


def growth_bytes(schema: Schema, columns: Sequence[Cells]) -> int:
    """How much larger the values are in their columns' types. A null may stand for a large tensor."""
    growth = 0
    for cells in columns:
        if (column := schema.columns.get(cells.name)) and column.type.kind not in TEXTS:
            elements = max(cells.values.size, cells.count * math.prod(column.type.shape))
            growth += max(0, elements * column.type.dtype.itemsize - cells.values.nbytes)
    return growth


def fit(cells: Cells, own: ColumnType) -> Cells:
    """The cells in this type. Floats are rounded to nearest, and any other change of a value is refused."""
    given, lengths = cells.type, cells.lengths
    if given == own:
        return cells
    if cells.is_null().all():
        return Cells.blank(cells.name, own, cells.count)
    if own.kind is Kind.TIMESTAMP and given.kind in (Kind.TIMESTAMP, Kind.STRING):
        ticks, bad = _ticks(cells, own.dtype)
        if (bad := bad & ~cells.is_null()).any():
            row = int(bad.argmax())
            raise bad_cell("VALUE_DOES_NOT_FIT", cells.name, row, f"{shown(cells, row)} does not fit {own}")
        values = ticks.view(own.dtype)
    elif own.kind is Kind.NUMBER and given.kind is Kind.NUMBER:
        if given.shape != own.shape:
            raise _wrong_shape(cells, _first_row(cells), given.shape, own)
        values = numbers(cells, own.dtype)
    elif own.kind is Kind.NUMBER and lengths is not None and given.kind is not Kind.STRING_LIST:
        present = ~cells.is_null()
        if (bad := present & (lengths != (own.shape[0] if len(own.shape) == 1 else -1))).any():
            raise _wrong_shape(cells, int(bad.argmax()), (int(lengths[bad.argmax()]),), own)
        values = np.zeros((cells.count, *own.shape), own.dtype)
        values[present] = numbers(cells, own.dtype)[np.repeat(present, lengths)].reshape(
            values[present].shape
        )
        lengths = None
    elif own.kind in LISTS and given.kind is Kind.LIST:
        values = Cells.blank(cells.name, own, 0).values
    elif own.kind is Kind.INTEGER_LIST and (given.kind is own.kind or len(given.shape) == 1):
        lengths = np.full(cells.count, given.shape[0]) if lengths is None else lengths
        values = numbers(cells, own.dtype).reshape(-1)
    else:
        row = _first_row(cells)
        raise bad_cell(
            "WRONG_TYPE", cells.name, row, f"{shown(cells, row)} is {given}, and the column holds {own}"
        )
    return Cells(cells.name, own, cells.count, values, lengths, cells.nulls)


def numbers(cells: Cells, dtype: np.dtype[Any]) -> Array:
    """The values in this dtype, a block at a time, which bounds NumPy's temporaries."""
    if cells.values.dtype == dtype:
        return cells.values
    given = cells.values.reshape(-1)
    out = np.empty(cells.values.size, dtype)
    width = math.prod(cells.type.shape)
    for start in range(0, given.size, BLOCK):
        out[start : start + BLOCK], bad = converted(given[start : start + BLOCK], DTYPE_OF_NUMPY[dtype])
        if bad.any():
            positions = np.flatnonzero(bad) + start
            rows = (
                positions // width
                if cells.lengths is None
                else cells.lengths.cumsum().searchsorted(positions, "right")
            )
            if not (is_null := cells.is_null()[rows]).all():
                problem = describe_misfit(given[positions[is_null.argmin()]], DTYPE_OF_NUMPY[dtype])
                raise bad_cell("VALUE_DOES_NOT_FIT", cells.name, rows[is_null.argmin()], problem)
    return out.reshape(cells.values.shape)


def comparable(cells: Cells, own: ColumnType, what: str) -> tuple[Array, Array]:
    """What to compare with the stored scalars of this type, and whether each row could equal one at all."""
    given, present = cells.type, ~cells.is_null()
    if not present.any() or own.kind is Kind.UNKNOWN:
        return compared_values(Cells.blank("", own, cells.count)), np.zeros(cells.count, bool)
    if own.kind is Kind.TIMESTAMP and given.kind in (Kind.TIMESTAMP, Kind.STRING):
        values, bad = _ticks(cells, own.dtype)
    elif own.kind is not given.kind or given.shape:
        row = _first_row(cells)
        raise InvalidArgument(
            "WRONG_TYPE", f"{cells.name}[{row}] is {shown(cells, row)}, and {what} holds {own}"
        )
    elif own.kind is Kind.STRING or own.dtype == given.dtype:
        return compared_values(cells), present
    else:
        values, bad = converted(cells.values, DTYPE_OF_NUMPY[own.dtype])
    return values, present & ~bad


def shown(cells: Cells, row: int) -> str:
    """A row's value, for a message."""
    (cell,) = cells.split([row, row + 1])
    if cell.has_nulls:
        return "null"
    if cell.type.kind is Kind.STRING:
        return quoted(cell.strings()[0])
    return "a list" if cell.type.shape or cell.type.kind in LISTS else str(cell.values[0])


def _ticks(cells: Cells, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Timestamps or their strings in the unit of `dtype`, as int64s, and a mask of those that do not fit."""
    unit = NANOSECONDS_IN[dtype]
    if cells.type.kind is Kind.TIMESTAMP:
        ticks, given = cells.values.view(np.int64), NANOSECONDS_IN[cells.type.dtype]
        if given < unit:
            return ticks // (unit // given), ticks % (unit // given) != 0
        return ticks * (given // unit), abs(ticks) > _MAX_TICKS // (given // unit)
    ticks, bad = np.zeros(cells.count, np.int64), np.zeros(cells.count, bool)
    for row, (text, is_null) in enumerate(zip(cells.strings(), cells.is_null().tolist(), strict=True)):
        try:
            whole, rest = divmod(0 if is_null else parse_moment(text).nanoseconds, unit)
        except ValueError as error:
            raise bad_cell("BAD_VALUE", cells.name, row, str(error)) from None
        ticks[row], bad[row] = (0, True) if rest or abs(whole) > _MAX_TICKS else (whole, False)
    return ticks, bad


def _check_finite(vectors: Cells, keys: Cells) -> None:
    step = max(1, 16 * BLOCK // max(1, vectors.type.shape[0]))
    for start in range(0, vectors.count, step):
        if not (is_finite := np.isfinite(vectors.values[start : start + step])).all():
            row = start + int(is_finite.all(1).argmin())
            problem = f"the vector of key {shown(keys, row)} has a NaN or an infinity; use finite numbers"
            raise bad_cell("NOT_FINITE", vectors.name, row, problem)


def _first_row(cells: Cells) -> int:
    return int(cells.is_null().argmin())


def _wrong_shape(cells: Cells, row: int, shape: tuple[int, ...], own: ColumnType) -> InvalidArgument:
    return bad_cell(
        "SHAPE_MISMATCH", cells.name, row, f"it has shape {list(shape)}, and the column holds {own}"
    )
