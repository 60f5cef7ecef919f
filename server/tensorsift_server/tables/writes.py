"""The operations that write. Each runs under its table's write lock, and commits one program."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import tensorsift as ts
from tensorsift import InvalidArgument
from tensorsift._shared.columns import Cells, bad_cell
from tensorsift._shared.dtypes import Array
from tensorsift.v1 import service_pb2
from tensorsift.v1 import table_pb2 as pb
from tensorsift_kernels.backend import NO_INDEX
from tensorsift_server.execute.call import RowWrite
from tensorsift_server.tables import fit
from tensorsift_server.tables.decode import read_column, read_params
from tensorsift_server.tables.expressions import compile_filter
from tensorsift_server.tables.layout import (
    SHARDED_PARTS,
    TEXT_BLOCK,
    Part,
    Schema,
    compared_values,
    schema_name,
)
from tensorsift_server.tables.reads import comparable_keys, count_passing
from tensorsift_server.tables.runner import Operation, Step
from tensorsift_server.tables.stored import StoredTable, describe


def create_table(request: pb.CreateTableRequest, columns: Sequence[Cells]) -> Operation:
    schema, given = fit.fit_rows(fit.new_schema(request.table, request.key, columns), columns, 0)
    given, keys = _last_of_each_key(schema, given)
    values = {schema_name(schema.table): schema.encode(), **_arrays(schema, given.values(), keys, {})}

    def make_reply(response: service_pb2.RunResponse) -> pb.CreateTableResponse:
        return pb.CreateTableResponse(table=describe(schema, {info.name: info for info in response.writes}))

    yield Step(
        writes=_writes(schema, values, request.sharded),
        device=request.device,
        make_reply=make_reply,
        is_guarded=True,
        create_only=True,
    )
    return None


def upsert_rows(table: StoredTable, columns: Sequence[Cells]) -> Operation:
    """Look the keys up, and then write. The table's lock keeps the rows where they are in between.

    So the rows' places are known here, and most upserts are committed as they are, with nothing to compute.
    """
    if not columns:
        return pb.UpsertRowsResponse()
    schema, all_rows = fit.fit_rows(table.schema, columns, table.rows)
    given, keys = _last_of_each_key(schema, all_rows)
    rows = np.full(len(keys), NO_INDEX)
    if table.rows and len(keys):
        (found,) = yield Step([ts.index_of(ts.Value(schema.key_tensor), keys)])
        rows[:] = found
    is_new = rows == NO_INDEX
    inserted = int(np.count_nonzero(is_new))
    if inserted and (absent := next((name for name in schema.columns if name not in given), None)):
        first = int(is_new.argmax())
        row = np.flatnonzero(_is_last(compared_values(all_rows[schema.key])))[first]
        problem = f"the key {fit.shown(given[schema.key], first)} is new, so its row needs every column"
        raise bad_cell("MISSING_COLUMN", absent, row, f"{problem}; give None for a null")
    rows[is_new] = appended = np.arange(table.rows, table.rows + inserted)
    kept = table.lengths
    if is_changed := schema is not table.schema:
        kept = {name: kept[name] for name in kept if schema.tensors.get(name) == table.schema.tensors[name]}
    # Keys that are all there already need no write, not even of their text.
    written = [cells for name, cells in given.items() if inserted or name != schema.key]
    order = rows.argsort() if inserted < len(rows) else slice(None)
    writes, rows = {}, rows[order]
    for name, array in _arrays(schema, written, keys, kept).items():
        if name == schema.text:
            blocks = array.reshape(-1, TEXT_BLOCK)
            writes[name] = RowWrite(np.arange(len(blocks)) + kept.get(name, 0) // TEXT_BLOCK, blocks)
        elif name in schema.heaps:
            writes[name] = RowWrite(np.arange(len(array)) + kept.get(name, 0), array)
        elif name == schema.key_tensor:
            writes[name] = RowWrite(appended, array[is_new])
        elif name == schema.text_spans and array.shape[1] < len(schema.text_slots):
            slots = [slot for name, slot in schema.text_slots.items() if name in given and name != schema.key]
            writes[name] = RowWrite(
                (rows[:, None] * len(schema.text_slots) + slots).reshape(-1), array[order].reshape(-1, 2)
            )
        else:
            writes[name] = RowWrite(rows, array[order])
    writes = {name: write for name, write in writes.items() if len(write.positions)}
    reply = pb.UpsertRowsResponse(inserted=inserted, updated=len(rows) - inserted)
    if is_changed or (writes and (table.is_sharded or not table.rows)):
        yield _write_by_program(table, schema, kept, writes)._replace(make_reply=lambda _: reply)
    elif writes:
        yield Step(row_writes=writes, make_reply=lambda _: reply)
    return reply


def _write_by_program(
    table: StoredTable, schema: Schema, kept: Mapping[str, int], writes: Mapping[str, RowWrite]
) -> Step:
    """Make the writes by ops, and change the table to `schema`, whose `kept` tensors exist already."""
    values: dict[str, Any] = {} if schema is table.schema else {schema_name(schema.table): schema.encode()}
    for name, (part, (dtype, row)) in schema.tensors.items():
        length = kept.get(name, 0 if name in schema.heaps else table.rows)
        value: Any = ts.Value(name)
        if name not in kept:
            value = values[name] = ts.full((length, *row), part is Part.VALID, dtype)
            if part is Part.TEXT_SPANS and (slots := table.schema.text_slots):
                moved = np.array([schema.text_slots[column] for column in slots])
                value = values[name] = ts.scatter(value, moved, ts.Value(name), axis=1)
        if write := writes.get(name):
            own_row = write.values.shape[1:]
            count = length * math.prod(row) // math.prod(own_row)
            value = value if own_row == row else value.reshape(-1, *own_row)
            old = write.positions.searchsorted(count)
            if old:
                value = ts.scatter(value, write.positions[:old], write.values[:old])
            if old < len(write.positions):
                value = ts.concat([value, write.values[old:]]) if count else write.values
            values[name] = value if own_row == row else value.reshape(-1, *row)
    return Step(
        writes=_writes(schema, values, table.is_sharded),
        deletes=[name for name in table.lengths if name not in schema.tensors],
        device="" if table.is_sharded else table.device,
    )


def delete_rows(table: StoredTable, request: pb.DeleteRowsRequest) -> Operation:
    """Move the last rows that stay into the holes, and shorten every tensor but the heaps."""
    schema, keys = table.schema, ts.Value(table.schema.key_tensor)
    if request.HasField("keys"):
        wanted, possible = comparable_keys(schema, read_column(request.keys, "keys"))
        wanted = wanted[possible]
        rows = ts.index_of(keys, wanted[_is_last(wanted)])
        doomed = ts.cond_take(rows, rows != NO_INDEX).values
    elif request.HasField("where"):
        mask = compile_filter(request.where, schema, read_params(request.params))
        doomed = ts.arange(count_passing(schema, mask)) if isinstance(mask, bool) else ts.nonzero(mask)[0]
    else:
        raise InvalidArgument("MISSING_FIELD", 'give keys or where; the filter "True" deletes every row')
    count = ts.size(doomed)
    left = ts.size(keys, 0) - count
    tail = ts.arange(count) + left
    holes = ts.cond_take(doomed, doomed < left).values
    moved = ts.cond_take(tail, ~ts.isin(tail, doomed)).values
    stored = {name: ts.Value(name) for name in schema.tensors if name not in schema.heaps}
    values = {
        name: ts.scatter(value[:left], holes, ts.gather(value, moved)) for name, value in stored.items()
    }

    def make_reply(response: service_pb2.RunResponse) -> pb.DeleteRowsResponse:
        return pb.DeleteRowsResponse(deleted=table.rows - response.writes[0].shape[0])

    yield Step(writes=_writes(schema, values, table.is_sharded), make_reply=make_reply)
    return None


def drop_table(names: Sequence[str]) -> Operation:
    yield Step(deletes=names, make_reply=lambda _: pb.DropTableResponse(), is_guarded=True)
    return None


def _last_of_each_key(schema: Schema, given: dict[str, Cells]) -> tuple[dict[str, Cells], Array]:
    """The rows that no later one replaces, and their keys as they are compared."""
    keys = compared_values(given[schema.key])
    if (is_last := _is_last(keys)).all():
        return given, keys
    return {name: cells.filtered(is_last) for name, cells in given.items()}, keys[is_last]


def _is_last(keys: Array) -> Array:
    """Whether each key, which is an integer or a hash, does not come again."""
    flat = np.ascontiguousarray(keys).view("S16")[:, 0] if keys.ndim > 1 else keys
    order = flat.argsort(kind="stable")
    in_order, is_last = flat[order], np.ones(len(keys), bool)
    is_last[order[:-1]] = in_order[1:] != in_order[:-1]
    return is_last


def _arrays(
    schema: Schema, columns: Iterable[Cells], keys: Array, lengths: Mapping[str, int]
) -> dict[str, Array]:
    """What each tensor holds for these cells, whose runs are to follow heaps of those lengths."""
    arrays, texts = {}, {}
    for cells in columns:
        column = schema.columns[cells.name]
        arrays[schema.tensor(column, column.compared_part)] = (
            keys if cells.name == schema.key else compared_values(cells)
        )
        if column.nullable:
            arrays[schema.tensor(column, Part.VALID)] = ~cells.is_null()
        if (sizes := cells.lengths) is not None:
            stops = sizes.cumsum() + lengths.get(schema.tensor(column, Part.ITEMS), 0)
            arrays[schema.tensor(column, Part.ITEM_SPANS)] = np.column_stack([stops - sizes, stops])
        if cells.name in schema.text_slots:
            texts[schema.text_slots[cells.name]] = cells
    if texts:
        in_order = [cells for _, cells in sorted(texts.items())]
        arrays[schema.text], arrays[schema.text_spans] = _text(in_order, lengths.get(schema.text, 0))
    return arrays


def _text(columns: Sequence[Cells], start: int) -> tuple[Array, Array]:
    """The columns' text in whole blocks, and its spans in a heap that has `start` bytes before it."""
    spans = np.empty((columns[0].count, len(columns), 2), np.int64)
    for number, cells in enumerate(columns):
        bounds = cells.bounds() + start
        spans[:, number, 0], spans[:, number, 1], start = bounds[:-1], bounds[1:], int(bounds[-1])
    padding = np.zeros(-start % TEXT_BLOCK, np.uint8)
    return np.concatenate([*(cells.values for cells in columns), padding]), spans


def _writes(schema: Schema, values: Mapping[str, Any], sharded: bool) -> dict[str, tuple[Any, bool]]:
    return {
        name: (value, sharded and name in schema.tensors and schema.tensors[name][0] in SHARDED_PARTS)
        for name, value in values.items()
    }
