"""The operations that write. Each runs under its table's write lock, and commits one program."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import tensorsift as ts
from tensorsift import InvalidArgument
from tensorsift._shared.columns import Cells, bad_cell
from tensorsift._shared.dtypes import Array
from tensorsift.v1 import service_pb2
from tensorsift.v1 import table_pb2 as pb
from tensorsift_kernels.backend import NO_INDEX
from tensorsift_server.tables import fit
from tensorsift_server.tables.decode import read_column, read_params
from tensorsift_server.tables.expressions import compile_filter
from tensorsift_server.tables.layout import (
    SHARDED_PARTS,
    SPANS_OF_HEAP,
    Column,
    Part,
    Schema,
    compared_values,
    schema_name,
)
from tensorsift_server.tables.reads import comparable_keys
from tensorsift_server.tables.runner import Operation, Step
from tensorsift_server.tables.stored import SHARDS, StoredTable, describe


def create_table(request: pb.CreateTableRequest, columns: Sequence[Cells]) -> Operation:
    schema, given = fit.fit_rows(fit.new_schema(request.table, request.key, columns), columns, 0)
    given, keys = _last_of_each_key(schema, given)
    values = {schema_name(schema.table): schema.encode()}
    for name, cells in given.items():
        values |= _arrays(schema, schema.columns[name], cells, {}, keys if name == schema.key else None)

    def make_reply(response: service_pb2.RunResponse) -> pb.CreateTableResponse:
        return pb.CreateTableResponse(table=describe(schema, {info.name: info for info in response.writes}))

    yield Step(
        writes=_writes(schema, values, request.sharded),
        device=request.device,
        make_reply=make_reply,
        is_guarded=True,
    )
    return None


def upsert_rows(table: StoredTable, columns: Sequence[Cells]) -> Operation:
    """Look the keys up, and then write.

    The lock keeps the rows where they are in between. Knowing them, the second program needs at most two ops
    for each tensor, and does not touch the keys unless some are new.
    """
    schema, all_rows = fit.fit_rows(table.schema, columns, table.rows)
    given, keys = _last_of_each_key(schema, all_rows)
    rows = np.full(len(keys), NO_INDEX)
    if table.rows and len(keys):
        (rows,) = yield Step([ts.index_of(ts.Value(schema.key_tensor), keys)])
    is_new, is_old = rows == NO_INDEX, rows != NO_INDEX
    inserted, old_rows = int(is_new.sum()), rows[is_old]
    reply = pb.UpsertRowsResponse(inserted=inserted, updated=len(old_rows))
    if inserted and (absent := next((name for name in schema.columns if name not in given), None)):
        first = int(is_new.argmax())
        row = np.flatnonzero(_is_last(compared_values(all_rows[schema.key])))[first]
        problem = f"the key {fit.shown(given[schema.key], first)} is new, so its row needs every column"
        raise bad_cell("MISSING_COLUMN", absent, row, f"{problem}; give None for a null")
    kept = {
        name: length
        for name, length in table.lengths.items()
        if schema.tensors.get(name) == table.schema.tensors[name]
    }
    values = _added_tensors(table, schema, kept)
    for name, cells in given.items():
        column, is_key = schema.columns[name], name == schema.key
        if not cells.count or (is_key and not inserted):
            continue
        arrays = (
            _arrays(schema, column, cells.filtered(is_new), kept, keys[is_new])
            if is_key
            else _arrays(schema, column, cells, kept)
        )
        for tensor, array in arrays.items():
            value = values.get(tensor, ts.Value(tensor))
            if is_key or tensor in schema.heaps or not table.rows or not len(old_rows):
                added = array
            else:
                value, added = (
                    ts.scatter(value, old_rows, array[is_old] if inserted else array),
                    array[is_new],
                )
            if len(added):
                is_empty = not (kept.get(tensor) if tensor in schema.heaps else table.rows)
                values[tensor] = added if is_empty else ts.concat([value, added])
            elif added is not array:
                values[tensor] = value
    if not values:
        return reply
    is_changed, is_sharded = schema is not table.schema, table.device == SHARDS
    yield Step(
        writes=_writes(schema, values, is_sharded),
        deletes=[name for name in table.lengths if name not in schema.tensors],
        device=table.device if is_changed and not is_sharded else "",
        make_reply=lambda _: reply,
    )
    return None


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
        doomed = ts.arange(ts.size(keys, 0) * int(mask)) if isinstance(mask, bool) else ts.nonzero(mask)[0]
    else:
        raise InvalidArgument("MISSING_FIELD", 'give keys or where; the filter "True" deletes every row')
    count = ts.size(doomed)
    left = ts.size(keys, 0) - count
    tail = ts.arange(count) + left
    holes, moved = (
        ts.cond_take(doomed, doomed < left).values,
        ts.cond_take(tail, ~ts.isin(tail, doomed)).values,
    )
    stored = {name: ts.Value(name) for name in schema.tensors if name not in schema.heaps}
    values = {
        name: ts.scatter(value[:left], holes, ts.gather(value, moved)) for name, value in stored.items()
    }

    def make_reply(response: service_pb2.RunResponse) -> pb.DeleteRowsResponse:
        return pb.DeleteRowsResponse(deleted=table.rows - response.writes[0].shape[0])

    yield Step(writes=_writes(schema, values, table.device == SHARDS), make_reply=make_reply)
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
    schema: Schema, column: Column, cells: Cells, lengths: Mapping[str, int], compared: Array | None = None
) -> dict[str, Array]:
    """What each of the column's tensors holds for these cells, after heaps of those lengths."""
    arrays = {column.compared_part: compared_values(cells) if compared is None else compared}
    if column.nullable:
        arrays[Part.VALID] = ~cells.is_null()
    for heap, spans in SPANS_OF_HEAP.items():
        if heap in column.parts:
            arrays.setdefault(heap, cells.values)
            sizes = np.diff(cells.bounds()) if heap is Part.TEXT else cells.lengths
            assert sizes is not None
            starts = sizes.cumsum() - sizes + lengths.get(schema.tensor(column, heap), 0)
            arrays[spans] = np.stack([starts, sizes], 1)
    return {schema.tensor(column, part): array for part, array in arrays.items()}


def _added_tensors(table: StoredTable, schema: Schema, kept: Mapping[str, int]) -> dict[str, Any]:
    """The schema if it has changed, and the tensors that it adds, filled in for the stored rows."""
    if schema is table.schema:
        return {}
    values: dict[str, Any] = {schema_name(schema.table): schema.encode()}
    for name, (part, (dtype, row)) in schema.tensors.items():
        if name not in kept:
            values[name] = ts.full(
                (0 if name in schema.heaps else table.rows, *row), part is Part.VALID, dtype
            )
    return values


def _writes(schema: Schema, values: Mapping[str, Any], sharded: bool) -> dict[str, tuple[Any, bool]]:
    return {
        name: (value, sharded and name in schema.tensors and schema.tensors[name][0] in SHARDED_PARTS)
        for name, value in values.items()
    }
