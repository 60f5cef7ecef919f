"""Reads chosen rows of chosen columns: the outputs that a program needs, and the cells that they give."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

import tensorsift as ts
from tensorsift._shared.columns import LISTS, TERMINATOR, TEXTS, Cells, Kind
from tensorsift._shared.dtypes import Array
from tensorsift.v1 import table_pb2 as pb
from tensorsift_server.execute.readable import extend_readable
from tensorsift_server.tables.layout import SPANS_OF_HEAP, Column, Part, Schema


def chosen_columns(schema: Schema, names: Iterable[str] | None) -> list[Column]:
    """The key, and then these columns, or by default all but the vectors."""
    if names is None:
        names = [name for name, column in schema.columns.items() if not column.type.is_vector]
    return [schema.column(name) for name in dict.fromkeys([schema.key, *names])]


def heap_of(column: Column) -> Part | None:
    """The heap that has the column's values, if any does."""
    return Part.TEXT if column.type.kind in TEXTS else Part.ITEMS if column.type.kind in LISTS else None


def outputs_for(
    schema: Schema, columns: Iterable[Column], rows: ts.Value, fill: int | None = None
) -> list[ts.Value]:
    """With a `fill` of 0, a row may be the index of a missing key."""
    outputs: list[ts.Value] = []
    for column in columns:
        heap = heap_of(column)
        taken = ts.gather(
            ts.Value(schema.tensor(column, SPANS_OF_HEAP[heap] if heap else Part.VALUES)), rows, fill=fill
        )
        outputs += (
            ts.gather_ragged(ts.Value(schema.tensor(column, heap)), taken[:, 0], taken[:, 1])
            if heap
            else [taken]
        )
        if column.nullable:
            outputs.append(ts.gather(ts.Value(schema.tensor(column, Part.VALID)), rows, fill=fill))
    return outputs


def cells_from(columns: Iterable[Column], outputs: Iterator[Array]) -> Iterator[Cells]:
    """The cells of the arrays that `outputs_for` asked for."""
    for column in columns:
        kind, values, lengths = column.type.kind, next(outputs), None
        starts = next(outputs) if heap_of(column) else values
        if kind is Kind.STRING_LIST:
            terminators = np.flatnonzero(values == TERMINATOR[0])
            lengths = np.diff(terminators.searchsorted(starts), append=len(terminators))
        elif kind in LISTS:
            lengths = np.diff(starts, append=len(values))
        elif (
            kind is Kind.STRING and column.nullable
        ):  # A row from before the column's first value has no text.
            values = np.insert(values, starts[np.diff(starts, append=len(values)) == 0], TERMINATOR[0])
        elif kind is Kind.TIMESTAMP:
            values = values.view(column.type.dtype)
        nulls = next(outputs).view(np.uint8) == 0 if column.nullable else None
        yield Cells(column.name, column.type, len(starts), values, lengths, nulls)


def write_columns(columns: Iterable[Cells], response: Any, readable: bool) -> None:
    for cells in columns:
        message = response.columns.add()
        cells.write(message)
        if readable:
            _make_readable(cells, message)


def _make_readable(cells: Cells, message: pb.Column) -> None:
    if cells.type.kind in TEXTS:
        message.ClearField("text")
        message.strings.extend(cells.strings())
    elif cells.type.kind is Kind.TIMESTAMP:
        message.ClearField("tensor")
        strings = np.datetime_as_string(cells.values, timezone="UTC")
        message.strings.extend(np.where(cells.is_null(), "", strings).tolist())
    elif message.HasField("tensor"):
        message.tensor.ClearField("data")
        extend_readable(message.tensor, cells.values)
