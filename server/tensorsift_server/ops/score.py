"""`score`: the similarity or distance between each query and each row of a table."""

import math
from collections.abc import Sequence

import numpy as np

from tensorsift import InvalidArgument
from tensorsift._shared.wire import flat_bytes
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.backend import Metric
from tensorsift_kernels.view import FLOAT32, FLOAT64, DType, View
from tensorsift_server.ir import checks
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.dtypes import NUMPY_DTYPE
from tensorsift_server.ir.op import Op, Role, Sharding
from tensorsift_server.ir.types import Type, Typed, bound, differ, max_bytes, max_elements, product
from tensorsift_server.ops import _indexing

METRICS = {0: Metric.DOT, pb.METRIC_DOT: Metric.DOT, pb.METRIC_COSINE: Metric.COSINE, pb.METRIC_L2: Metric.L2}
CHECKED_AT_ONCE = 1 << 16  # Query elements checked at a time, which bounds NumPy's temporaries.


def infer(op: pb.Score, table: Typed, queries: Typed) -> Type:
    checks.require_float("table", table)
    checks.require_float("queries", queries)
    checks.require_rank("table", table, 2)
    checks.require_rank("queries", queries, 1, 2)
    if differ(table.shape[1], queries.shape[-1]):
        raise InvalidArgument(
            "SHAPE_MISMATCH",
            f"table has shape {list(table.shape)} and queries {list(queries.shape)}; "
            "their last extents must be equal",
        )
    return Type(FLOAT64 if table.dtype == FLOAT64 else FLOAT32, (*queries.shape[:-1], table.shape[0]))


def run(op: pb.Score, cx: Context, results: Results, table: View, queries: View) -> View:
    out = cx.output(results)
    batch = query_batch(op, cx, queries, out.dtype)
    if out.size:
        scores = out.reshaped((batch.shape[0], table.shape[0]))
        cx.backend.score(cx.launch, cx.dense(table), batch, METRICS[op.metric], scores)
    return out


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
    return max_bytes(table) * bound(product(queries.shape[:-1])) + max_bytes(results[0])


def scratch(op: pb.Score, results: Sequence[Typed], table: Typed, queries: Typed) -> int:
    return 24 * max_elements(queries)


SCORE = Op(
    "score",
    {"table": Role.DATA, "queries": Role.QUERY},
    infer,
    run,
    traffic=traffic,
    scratch=scratch,
    sharding=Sharding.SCORE,
)
