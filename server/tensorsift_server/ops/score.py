"""`score`: the similarity or distance between each query and each row of a table."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsift import InvalidArgument
from tensorsift._shared.wire import flat_bytes
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels import counters
from tensorsift_kernels.backend import KeyRange, Metric
from tensorsift_kernels.expression import Opcode
from tensorsift_kernels.view import FLOAT32, FLOAT64, DType, View
from tensorsift_server.ir import checks
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.dtypes import NUMPY_DTYPE
from tensorsift_server.ir.op import Fusion, Op, Role, Sharding
from tensorsift_server.ir.terms import Term, evaluate
from tensorsift_server.ir.types import Type, Typed, bound, differ, max_bytes, max_elements, product
from tensorsift_server.ir.values import Fused
from tensorsift_server.ops import _indexing, gather

METRICS = {0: Metric.DOT, pb.METRIC_DOT: Metric.DOT, pb.METRIC_COSINE: Metric.COSINE, pb.METRIC_L2: Metric.L2}
CHECKED_AT_ONCE = 1 << 16  # Query elements checked at a time, which bounds NumPy's temporaries.


def infer(op: pb.Score, table: Typed, queries: Typed) -> Type:
    checks.require_float("table", table)
    checks.require_float("queries", queries)
    checks.require_rank("table", table, 2, 3)
    is_batched = len(table.shape) == 3
    checks.require_rank("queries", queries, *[2] if is_batched else [1, 2])
    if differ(table.shape[-1], queries.shape[-1]) or (
        is_batched and differ(table.shape[0], queries.shape[0])
    ):
        raise InvalidArgument(
            "SHAPE_MISMATCH",
            f"table has shape {list(table.shape)} and queries {list(queries.shape)}; "
            f"their {'first and ' * is_batched}last extents must be equal",
        )
    return Type(FLOAT64 if table.dtype == FLOAT64 else FLOAT32, (*queries.shape[:-1], table.shape[-2]))


def run(op: pb.Score, cx: Context, results: Results, table: View | Fused, queries: View) -> View:
    out, metric = cx.output(results), METRICS[op.metric]
    batch = query_batch(op, cx, queries, out.dtype)
    if not out.size:
        return out
    if isinstance(table, Fused):
        source, indices, _, fill = table.operands
        if _can_read_in_place(cx, source):
            _score_gathered(cx, source, cx.indices(indices), fill, batch, metric, out)
            return out
        table = gather.run(table.op, cx, Results((Type(table.dtype, table.shape),), (True,)), *table.operands)
    if table.rank == 3:
        rows = cx.dense(table).reshaped((out.size, table.shape[2]))
        cx.backend.score_listed(cx.launch, rows, None, batch, metric, out)
    else:
        cx.backend.score(
            cx.launch, cx.dense(table), batch, metric, out.reshaped((batch.shape[0], table.shape[0]))
        )
    return out


def _can_read_in_place(cx: Context, table: object) -> bool:
    return isinstance(table, View) and table.is_dense and table.shape[0] > 0 and table.buffer not in cx.images


def _score_gathered(
    cx: Context, table: View, rows: View, fill: View | None, queries: View, metric: Metric, out: View
) -> None:
    """With `fill`, a row that is out of bounds gets the score of a row of that value."""
    counters.count("score.gathered")
    cx.backend.score_listed(cx.launch, table, rows, queries, metric, out)
    if fill is not None:
        (n, d), filled = table.shape, cx.empty(out.dtype, (queries.shape[0], 1))
        cx.backend.score(cx.launch, cx.dense(fill.broadcast_to((1, d))), queries, metric, filled)
        in_bounds = Term(Opcode.MATCH, rows, parameter=KeyRange(-n % 2**64, 2 * n - 1))
        evaluate(cx, Term(Opcode.WHERE, in_bounds, out, filled), out)


def _is_gather_of_rows(
    op: pb.Score, producer: object, operands: Sequence[Any], table: Typed, _: Typed
) -> bool:
    """Whether the table is `[q, m, d]`, from the rows `[q, m]` of a matrix."""
    is_gather = isinstance(producer, pb.Gather) and gather.is_of_rows(producer, *operands)
    return is_gather and len(table.shape) == 3 and len(operands[0].shape) == 2


def query_batch(op: pb.Score, cx: Context, queries: View, dtype: DType) -> View:
    """The queries as the kernels take them: `[q, d]`, finite, and for cosines, of moderate length.

    Cosines ignore length, so each query is scaled by a power of two, which is exact and changes no score
    unless the query would have overflowed or underflowed.
    """
    given = cx.dense(queries).reshaped((math.prod(queries.shape[:-1]), queries.shape[-1]))
    (count, width), is_cosine = given.shape, op.metric == pb.METRIC_COSINE
    batch = given if given.dtype == dtype and not is_cosine else cx.empty(dtype, given.shape)
    at_once = max(1, CHECKED_AT_ONCE // max(width, 1))
    for first in range(0, count if width else 0, at_once):
        cx.launch.check()
        rows = min(at_once, count - first)
        block = cx.download(given.sliced(0, first, rows))
        if block.itemsize < dtype.size:
            block = block.astype(NUMPY_DTYPE[dtype])
        if batch is not given:
            with np.errstate(all="ignore"):
                if is_cosine:
                    block = np.ldexp(block, -np.frexp(np.abs(block).max(1, keepdims=True))[1])
                block = block.astype(NUMPY_DTYPE[dtype], copy=False)
        if not (is_finite := np.isfinite(block)).all():
            culprit = _indexing.quote(cx, "queries", queries, first * width + int(is_finite.argmin()))
            raise InvalidArgument("BAD_QUERY", f"{culprit}; use finite numbers that fit {NUMPY_DTYPE[dtype]}")
        if batch is not given:
            cx.backend.upload(flat_bytes(block), batch.sliced(0, first, rows))
    return batch


def traffic(op: pb.Score, results: Sequence[Typed], table: Typed, queries: Typed) -> int:
    passes = bound(product(queries.shape[:-1])) if len(table.shape) == 2 else 1
    return max_bytes(table) * passes + max_bytes(results[0])


def scratch(op: pb.Score, results: Sequence[Typed], table: Typed, queries: Typed) -> int:
    return 24 * max_elements(queries) + 8 * bound(queries.shape[0]) * (len(table.shape) == 3)


SCORE = Op(
    "score",
    {"table": Role.DATA, "queries": Role.QUERY},
    infer,
    run,
    fusion=Fusion("table", _is_gather_of_rows),
    traffic=traffic,
    scratch=scratch,
    sharding=Sharding.SCORE,
)
