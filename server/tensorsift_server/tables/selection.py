"""Reads chosen rows of chosen columns: the outputs that a program needs, and the cells that they give."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import tensorsift as ts
from tensorsift._shared.columns import LISTS, TERMINATOR, TEXTS, Cells, Kind
from tensorsift._shared.dtypes import CODE_OF, Array
from tensorsift_server.tables.layout import Column, Part, Schema

_ZEROS = {dtype: np.zeros((), dtype) for dtype in CODE_OF}


def chosen_columns(schema: Schema, names: Iterable[str] | None) -> list[Column]:
    """The key, and then these columns, or by default all but the vectors."""
    if names is None:
        names = [name for name, column in schema.columns.items() if not column.type.is_vector]
    return [schema.column(name) for name in dict.fromkeys([schema.key, *names])]


def outputs_for(
    schema: Schema, columns: Sequence[Column], rows: ts.Value, may_lack: bool = False
) -> list[ts.Value]:
    """With `may_lack`, a row may be the index of a missing key, and then gives zeros."""

    def take(tensor: str) -> ts.Value:
        return ts.gather(
            ts.Value(tensor), rows, fill=_ZEROS[schema.tensors[tensor][1].dtype] if may_lack else None
        )

    return taken(schema, columns, take, lambda heap, *spans: ts.gather_ragged(ts.Value(heap), *spans))


def taken(
    schema: Schema, columns: Sequence[Column], take: Callable[[str], Any], take_runs: Callable[..., Any]
) -> list[Any]:
    """What `cells_from` needs, lazy or not. `take` gives a tensor's rows, and `take_runs` a heap's runs."""
    outputs: list[Any] = []
    if slots := [schema.text_slots[column.name] for column in columns if column.type.kind in TEXTS]:
        spans = take(schema.text_spans)
        if len(slots) == 1:
            starts, stops = spans[:, slots[0], 0], spans[:, slots[0], 1]
        else:  # A column at a time.
            spans = spans.T if slots == list(schema.text_slots.values()) else spans.T[:, np.array(slots)]
            spans = spans.reshape(2, -1)
            starts, stops = spans[0], spans[1]
        outputs += take_runs(schema.text, starts, stops - starts)
    for column in columns:
        if Part.VALUES in column.parts:
            outputs.append(take(schema.tensor(column, Part.VALUES)))
        elif column.type.kind not in TEXTS:
            spans = take(schema.tensor(column, Part.ITEM_SPANS))
            outputs += take_runs(
                schema.tensor(column, Part.ITEMS), starts := spans[:, 0], spans[:, 1] - starts
            )
        if column.nullable:
            outputs.append(take(schema.tensor(column, Part.VALID)))
    return outputs


def cells_from(columns: Sequence[Column], outputs: Iterator[Array]) -> Iterator[Cells]:
    """The cells of the arrays that `outputs_for` asked for."""
    text_columns = sum(column.type.kind in TEXTS for column in columns)
    texts = _split_text(next(outputs), next(outputs), text_columns) if text_columns else iter(())
    for column in columns:
        kind, lengths = column.type.kind, None
        if Part.VALUES in column.parts:
            values = next(outputs).view(column.type.dtype)
            count = len(values)
        else:
            values, bounds = (
                next(texts)
                if kind in TEXTS
                else (items := next(outputs), np.append(next(outputs), len(items)))
            )
            if kind is Kind.STRING_LIST:
                bounds = np.flatnonzero(values == TERMINATOR[0]).searchsorted(bounds)
            count = len(bounds) - 1
            if kind in LISTS:
                lengths = bounds[1:] - bounds[:-1]
            elif column.nullable:  # A row from before the column's first value has no text at all.
                values = np.insert(values, bounds[1:][bounds[1:] == bounds[:-1]], TERMINATOR[0])
        nulls = next(outputs).view(np.uint8) == 0 if column.nullable else None
        yield Cells(column.name, column.type, count, values, lengths, nulls)


def _split_text(text: Array, starts: Array, columns: int) -> Iterator[tuple[Array, Array]]:
    """Each column's text, and the bounds of its rows in that."""
    bounds, rows = np.concatenate([starts, [len(text)]]), len(starts) // columns
    for number in range(columns):
        own = bounds[number * rows : (number + 1) * rows + 1]
        yield text[own[0] : own[-1]], own - own[0]


def write_columns(columns: Iterable[Cells], response: Any) -> None:
    for cells in columns:
        cells.write(response.columns.add())
