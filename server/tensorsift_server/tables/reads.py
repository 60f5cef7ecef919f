"""The operations that read rows: by key, by a filter, and their count. Each is one program."""

from collections.abc import Mapping
from typing import Any

import tensorsift as ts
from tensorsift import InvalidArgument, NotFound
from tensorsift._shared.columns import Cells
from tensorsift._shared.dtypes import Array
from tensorsift.v1 import table_pb2 as pb
from tensorsift_kernels.backend import NO_INDEX
from tensorsift_server.errors import quoted
from tensorsift_server.execute.reply import ReplyFormat
from tensorsift_server.tables import fit, selection
from tensorsift_server.tables.decode import read_column, read_params
from tensorsift_server.tables.expressions import compile_filter
from tensorsift_server.tables.layout import Column, Schema
from tensorsift_server.tables.runner import Operation, Step
from tensorsift_server.tables.terms import Mask

DEFAULT_LIMIT = 100
#: Any count beyond this acts as this does, and sums of a few stay within int64.
MAX_COUNT = 1 << 56


def get_rows(schema: Schema, request: pb.GetRowsRequest, reply: ReplyFormat) -> Operation:
    keys, columns = read_column(request.keys, "keys"), columns_wanted(schema, request)
    wanted, possible = comparable_keys(schema, keys)
    rows = ts.index_of(ts.Value(schema.key_tensor), wanted)
    found, *outputs = yield Step([rows, *selection.outputs_for(schema, columns, rows, may_lack=True)], reply)
    if (is_missing := (found == NO_INDEX) | ~possible).any():
        first, others = int(is_missing.argmax()), int(is_missing.sum()) - 1
        problem = (
            f"table {quoted(schema.table)} has no row with the key {fit.shown(keys, first)}, keys[{first}]"
        )
        raise NotFound("NO_SUCH_KEY", problem + f", and lacks {others} more of them" * (others > 0))
    selection.write_columns(selection.cells_from(columns, iter(outputs)), response := pb.GetRowsResponse())
    return response


def list_rows(schema: Schema, request: pb.ListRowsRequest, reply: ReplyFormat) -> Operation:
    columns, mask = columns_wanted(schema, request), filter_of(schema, request, read_params(request.params))
    limit = checked_count("limit", request.limit if request.HasField("limit") else DEFAULT_LIMIT)
    offset = checked_count("offset", request.offset)
    if isinstance(mask, bool):
        total = count_passing(schema, mask)
        rows = ts.arange(ts.minimum(total - offset, limit)) + offset
    else:
        passing = ts.nonzero(mask)[0]
        total, rows = ts.size(passing), passing[offset : offset + limit]
    count, *outputs = yield Step([total, *selection.outputs_for(schema, columns, rows)], reply)
    response = pb.ListRowsResponse(total=int(count))
    selection.write_columns(selection.cells_from(columns, iter(outputs)), response)
    return response


def count_rows(schema: Schema, request: pb.CountRowsRequest, reply: ReplyFormat) -> Operation:
    mask = filter_of(schema, request, read_params(request.params))
    (count,) = yield Step([count_passing(schema, mask)])
    return pb.CountRowsResponse(count=int(count))


def count_passing(schema: Schema, mask: Mask) -> ts.Value:
    return ts.size(ts.Value(schema.key_tensor), 0) * int(mask) if isinstance(mask, bool) else ts.sum(mask)


def filter_of(schema: Schema, request: Any, params: Mapping[str, Any]) -> Mask:
    return compile_filter(request.where, schema, params) if request.HasField("where") else True


def columns_wanted(schema: Schema, request: Any) -> list[Column]:
    return selection.chosen_columns(schema, request.columns.names if request.HasField("columns") else None)


def comparable_keys(schema: Schema, keys: Cells) -> tuple[Array, Array]:
    """As `fit.comparable`, for the table's key."""
    if keys.has_nulls:
        raise InvalidArgument("NULL_VALUE", f"{keys.name}[{keys.is_null().argmax()}] is null, and no key is")
    return fit.comparable(keys, schema.key_column.type, f"the key, column {quoted(schema.key)},")


def checked_count(field: str, count: int) -> int:
    if count < 0:
        raise InvalidArgument("BAD_K", f"{field} is {count}; use 0 or more")
    return min(count, MAX_COUNT)
