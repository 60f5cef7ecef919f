"""The search operation: one program, which filters, boosts, ranks and joins."""

from typing import Any

import numpy as np

import tensorsift as ts
from tensorsift import InvalidArgument
from tensorsift._shared.columns import Kind
from tensorsift._shared.dtypes import CODE_OF, Array
from tensorsift.v1 import ops_pb2
from tensorsift.v1 import table_pb2 as pb
from tensorsift_server.errors import quoted
from tensorsift_server.execute.reply import ReplyFormat
from tensorsift_server.ir.dtypes import DTYPE_OF_NUMPY
from tensorsift_server.ir.literals import rounded
from tensorsift_server.tables import selection, terms
from tensorsift_server.tables.decode import read_array, read_column, read_params
from tensorsift_server.tables.expressions import compile_boost
from tensorsift_server.tables.layout import Column, Part, Schema, listed
from tensorsift_server.tables.reads import checked_count, columns_wanted, comparable_keys, filter_of
from tensorsift_server.tables.runner import Operation, Step

DEFAULT_K = 10
MAX_QUERIES = 1 << 16
#: A search of groups first ranks this many rows for each, and this many times more whenever that is too few.
ROWS_PER_GROUP = 16
_METRICS: dict[int, Any] = {ops_pb2.METRIC_DOT: "dot", ops_pb2.METRIC_L2: "l2"}


def search_rows(schema: Schema, request: pb.SearchRowsRequest, reply: ReplyFormat) -> Operation:
    columns, params = columns_wanted(schema, request), read_params(request.params)
    k = checked_count("k", request.k if request.HasField("k") else DEFAULT_K)
    offset, vectors = checked_count("offset", request.offset), _vector_column(schema, request.column)
    queries, metric = _queries(request, vectors), _METRICS.get(request.metric, "cosine")
    q = len(queries) if queries.ndim == 2 else 1
    mask, exclude = filter_of(schema, request, params), None
    if request.HasField("exclude"):
        keys, stored = read_column(request.exclude, "exclude"), ts.Value(schema.key_tensor)
        wanted, possible = comparable_keys(schema, keys)
        if queries.ndim == 1:
            exclude = ts.index_of(stored, wanted[possible])
        else:  # A list would have to repeat each row for each query.
            mask = terms.both(
                mask, terms.negated(terms.among(stored, schema.key_column.type, keys, "the key"))
            )
    table = ts.Value(schema.tensor(vectors, Part.VALUES))
    if vectors.type.kind is Kind.UNKNOWN:  # No row has a vector yet.
        table, mask, exclude = ts.full((0, queries.shape[-1]), 0, queries.dtype), True, None
    scores = ts.score(table, queries, metric=metric)
    if request.HasField("boost"):
        bias = ts.cast(compile_boost(request.boost, schema, params), queries.dtype)
        if vectors.type.kind is not Kind.UNKNOWN:
            scores = scores - bias if metric == "l2" else scores + bias

    def ranked(count: int) -> tuple[ts.Value, ts.Value]:
        """Every query keeps the same rows, so no result is padded."""
        return ts.topk(scores, count, largest=metric != "l2", mask=mask, exclude=exclude)

    if request.group_by and q:
        group, count = _group_column(schema, request.group_by), min(ROWS_PER_GROUP * (offset + k), 1 << 62)
        while True:  # Each attempt is a whole search, of a snapshot of its own.
            best, rows = (value.reshape(-1) for value in ranked(count))
            is_first = _is_first_of_group(schema, group, rows, q)
            place = ts.cumsum(is_first, 1)
            is_hit = is_first & (place > offset) & (place <= offset + k)
            best, at = ts.cond_take(best, is_hit.reshape(-1))
            joined = selection.outputs_for(schema, columns, ts.gather(rows, at))
            candidates, counts, values, *outputs = yield Step(
                [ts.size(rows), ts.sum(is_hit, 1), best, *joined], reply
            )
            if int(candidates) < q * count or (counts == k).all():
                break
            count *= ROWS_PER_GROUP
    else:
        best, rows = (value[..., offset:] if offset else value for value in ranked(offset + k))
        joined = selection.outputs_for(schema, columns, rows.reshape(-1) if queries.ndim == 2 else rows)
        values, *outputs = yield Step([best, *joined], reply)
        counts = np.full(q, values.shape[-1])
    response = pb.SearchRowsResponse(counts=counts.tolist())
    response.scores.dtype, response.scores.shape[:] = CODE_OF[values.dtype], [values.size]
    response.scores.data = values.tobytes()
    selection.write_columns(selection.cells_from(columns, iter(outputs)), response)
    return response


def _vector_column(schema: Schema, name: str) -> Column:
    columns = schema.columns.values()
    vectors = [column for column in columns if column.type.is_vector]
    # A table with no rows may not know its types yet.
    vectors = (
        vectors
        or [column for column in columns if column.type.kind is Kind.UNKNOWN and not column.nullable][:1]
    )
    if name or len(vectors) == 1:
        column = schema.column(name) if name else vectors[0]
        if column.type.is_vector or (column.type.kind is Kind.UNKNOWN and not column.nullable):
            return column
        problem = f"column {quoted(name)} holds {column.type}"
    elif vectors:
        problem = f"table {quoted(schema.table)} has the vectors {listed(column.name for column in vectors)}"
        raise InvalidArgument("MISSING_COLUMN", f"{problem}; say which column to search")
    else:
        problem = f"table {quoted(schema.table)} has no vector column"
    raise InvalidArgument(
        "WRONG_TYPE", f"{problem}; a search needs one whose rows are floats, all of one length"
    )


def _queries(request: pb.SearchRowsRequest, vectors: Column) -> Array:
    """The queries, in the dtype of the scores."""
    given, own = read_array(request.query, "query"), vectors.type
    if given.ndim not in (1, 2) or (own.shape and given.shape[-1] != own.shape[0]):
        problem = f"the query has shape {list(given.shape)}, and column {quoted(vectors.name)} holds {own}"
        raise InvalidArgument("SHAPE_MISMATCH", f"{problem}; send one query of that length, or a batch")
    if given.ndim == 2 and len(given) > MAX_QUERIES:
        raise InvalidArgument(
            "REQUEST_TOO_LARGE", f"there are {len(given):,} queries; send at most {MAX_QUERIES:,}"
        )
    queries = rounded(given, DTYPE_OF_NUMPY[np.dtype(np.float64 if own.dtype == np.float64 else np.float32)])
    if not (is_finite := np.isfinite(queries)).all():
        position = list(map(int, np.unravel_index(is_finite.argmin(), queries.shape)))
        raise InvalidArgument(
            "NOT_FINITE", f"query{position} is {given[*position]}; use finite {queries.dtype} numbers"
        )
    return queries


def _group_column(schema: Schema, name: str) -> Column:
    kind, dtype, shape, _ = (column := schema.column(name)).type
    if kind not in (Kind.STRING, Kind.TIMESTAMP, Kind.UNKNOWN) and (
        kind is not Kind.NUMBER or shape or dtype.kind not in "biu"
    ):
        problem = f"column {quoted(name)} holds {column.type}"
        raise InvalidArgument("WRONG_TYPE", f"{problem}; group by integers, bools, strings or timestamps")
    return column


def _is_first_of_group(schema: Schema, group: Column, rows: ts.Value, q: int) -> ts.Value:
    """Whether each of the joined candidates of q queries leads its group, as [q, m].

    Nulls are one group.
    """
    own, row = group.parts[group.compared_part]
    dtype = own if own == np.uint64 else np.dtype(np.int64)
    values = ts.cast(ts.gather(ts.Value(schema.tensor(group, group.compared_part)), rows), dtype).reshape(
        -1, *(row or [1])
    )
    queries = (rows.reshape(q, -1) & 0) + np.arange(q)[:, None]
    words = [values, ts.cast(queries, dtype).reshape(-1, 1)]
    if group.nullable:
        valid = ts.cast(ts.gather(ts.Value(schema.tensor(group, Part.VALID)), rows), dtype).reshape(-1, 1)
        words = [values * valid, valid, words[1]]
    keys = ts.concat(words, 1)
    return (ts.index_of(keys, keys) == ts.arange(ts.size(rows))).reshape(q, -1)
