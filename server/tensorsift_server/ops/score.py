"""Scores the rows of a table against queries."""

import math
from collections.abc import Sequence

from tensorsift._errors import InvalidArgument
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.backend import Metric
from tensorsift_kernels.view import (
    FLOAT32,
    FLOAT64,
    Element,
    View,
)
from tensorsift_server.ops.core import checks
from tensorsift_server.ops.core.context import Context
from tensorsift_server.ops.core.op import Op, Role, Sharding
from tensorsift_server.ops.core.types import (
    Type,
    Typed,
    bound,
    differ,
    most_bytes,
    most_elements,
    product,
)

METRICS = {0: Metric.DOT, pb.METRIC_DOT: Metric.DOT, pb.METRIC_COSINE: Metric.COSINE, pb.METRIC_L2: Metric.L2}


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
    return Type(FLOAT64 if table.element == FLOAT64 else FLOAT32, (*queries.shape[:-1], table.shape[0]))


def run(op: pb.Score, cx: Context, table: View, queries: View) -> View:
    out = cx.output()
    if out.size:
        batch = query_batch(cx, queries, out.element)
        scores = out.reshaped((batch.shape[0], table.shape[0]))
        cx.backend.score(cx.launch, cx.dense(table), batch, METRICS[op.metric], scores)
    return out


def query_batch(cx: Context, queries: View, element: Element) -> View:
    """The queries as the kernels take them."""
    return cx.cast(queries, element).reshaped((math.prod(queries.shape[:-1]), queries.shape[-1]))


def traffic(op: pb.Score, results: Sequence[Typed], table: Typed, queries: Typed) -> int:
    return most_bytes(table) * bound(product(queries.shape[:-1])) + most_bytes(results[0])


def scratch(op: pb.Score, results: Sequence[Typed], table: Typed, queries: Typed) -> int:
    return 24 * most_elements(queries)


SCORE = Op(
    "score",
    {"table": Role.DATA, "queries": Role.QUERY},
    infer,
    run,
    traffic=traffic,
    scratch=scratch,
    sharding=Sharding.SCORE,
)
