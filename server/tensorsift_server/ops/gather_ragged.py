"""`gather_ragged`: runs of rows of different lengths, joined, and where each begins."""

import math
from collections.abc import Sequence

from tensorsift import InvalidArgument
from tensorsift._shared.dtypes import Array
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import INT64, UINT8, View
from tensorsift_server.ir import checks
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.op import Op, Role, Sharding
from tensorsift_server.ir.overlay import POSITION_BYTES, Overlay, in_place
from tensorsift_server.ir.selection import expand
from tensorsift_server.ir.types import (
    MAX_BYTES,
    Symbol,
    Type,
    Typed,
    bound,
    check_shape,
    max_elements,
    shapes_differ,
)
from tensorsift_server.ir.values import as_view
from tensorsift_server.ops import _indexing


def infer(op: pb.GatherRagged, values: Typed, starts: Typed, lengths: Typed) -> tuple[Type, Type]:
    if not values.shape:
        raise InvalidArgument("BAD_RANK", "values is a scalar; use rank 1 or more")
    for name, operand in ("starts", starts), ("lengths", lengths):
        checks.require_integer(name, operand)
        checks.require_rank(name, operand, 1)
    if shapes_differ(starts.shape, lengths.shape):
        raise InvalidArgument(
            "SHAPE_MISMATCH",
            f"starts has shape {list(starts.shape)} but lengths {list(lengths.shape)}; they must be equal",
        )
    rows = Symbol(min(bound(values.shape[0]) * max_elements(starts), MAX_BYTES))
    return Type(values.dtype, (rows, *values.shape[1:])), Type(INT64, starts.shape)


def run(
    op: pb.GatherRagged, cx: Context, results: Results, values: View | Overlay, starts: View, lengths: View
) -> tuple[View, View]:
    _reserved = cx.host.empty(UINT8, (starts.size * POSITION_BYTES // 2,))
    firsts, counts = checked_runs(cx, values, starts, lengths)
    ends, (n, *row) = counts.cumsum(), values.shape
    offsets, total, inner = cx.upload(ends - counts), int(counts.sum()), math.prod(row)
    if not total * inner:
        return cx.empty(values.dtype, (total, *row)), offsets
    if overlay := in_place(cx, values, total * inner):
        _positions = cx.host.empty(UINT8, (total * POSITION_BYTES // 2,))
        return overlay.take(cx, 0, 1, expand(firsts, counts)[1]), offsets
    source, out = cx.dense(as_view(cx, values)).reshaped((n, inner)), cx.empty(values.dtype, (total, *row))
    cx.backend.gather_ragged(
        cx.launch, source, cx.indices(starts), cx.upload(ends), out.reshaped((total, inner))
    )
    return out, offsets


def checked_runs(cx: Context, values: Typed, starts: View, lengths: View) -> tuple[Array, Array]:
    """The starts and the lengths as int64s on the host, if every run lies within `values`."""
    firsts, counts, n = (
        cx.download(cx.indices(starts)),
        cx.download(cx.indices(lengths)),
        bound(values.shape[0]),
    )
    if (bad := (firsts < 0) | (counts < 0) | (firsts > n - counts)).any():
        start, length = (
            _indexing.quote(cx, *named, int(bad.argmax()))
            for named in [("starts", starts), ("lengths", lengths)]
        )
        raise InvalidArgument(
            "INDEX_OUT_OF_BOUNDS",
            f"{start} and {length}, but values has {n} rows; a run must lie within them",
        )
    check_shape(Type(values.dtype, (int(counts.sum(dtype=float)), *values.shape[1:])))
    return firsts, counts


def count_rows(op: pb.GatherRagged, cx: Context, values: Typed, starts: View, lengths: View) -> int:
    return int(cx.download(cx.indices(lengths)).sum(dtype=float))


def scratch(
    op: pb.GatherRagged, results: Sequence[Typed], values: Typed, starts: Typed, lengths: Typed
) -> int:
    return 2 * max_elements(starts) * POSITION_BYTES


GATHER_RAGGED = Op(
    "gather_ragged",
    {"values": Role.DATA, "starts": Role.INDICES, "lengths": Role.INDICES},
    infer,
    run,
    results=2,
    reads_part=_indexing.result_elements,
    count_rows=count_rows,
    traffic=_indexing.sparse_traffic,
    scratch=scratch,
    sharding=Sharding.GATHER_RAGGED,
)
