"""The best elements along an axis. Of a `score`, it is one scan of the table."""

from collections.abc import Sequence

from tensorsift import InvalidArgument
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import (
    INT64,
    View,
    fold,
)
from tensorsift_server.ir import checks
from tensorsift_server.ir.context import Context, Scan
from tensorsift_server.ir.op import Fusion, Op, Role, Sharding
from tensorsift_server.ir.types import Extent, Symbol, Type, Typed, bound, max_elements
from tensorsift_server.ir.values import Fused
from tensorsift_server.ops.score import METRICS, query_batch

SHORTLIST_BYTES = 32 << 20  # What the kernels allow themselves for shortlists, however small k is.


def infer(op: pb.TopK, x: Typed, k: Extent | None, axis: int | None, mask: Typed | None) -> tuple[Type, Type]:
    axis = checks.checked_axis(axis_of(op, axis), x)
    extent, count = x.shape[axis], _count(op, k)
    too_many = mask is None and isinstance(extent, int) and isinstance(count, int) and count > extent
    if too_many or bound(count) < 0:
        accepted = "0 or more" if mask is not None else f"0 to {extent}"
        accepted += ", or pass mask=True to ask for up to k" if too_many else ""
        raise InvalidArgument("BAD_K", f"k is {count}, and axis {axis} has size {extent}; use {accepted}")
    if mask is not None:
        checks.require_bool("mask", mask)
        checks.require_broadcast_to("mask", mask.shape, x.shape)
    if mask is not None or isinstance(count, Symbol):
        count = Symbol(min(bound(count), bound(extent)))
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return Type(x.dtype, shape), Type(checks.index_dtype(op.index_dtype, extent), shape)


def run(
    op: pb.TopK, cx: Context, x: View | Fused, k: int | None, axis: int | None, mask: View | None
) -> tuple[View, View]:
    axis = axis_of(op, axis) % len(x.shape)
    outer, _, inner = folded = fold(x.shape, axis)
    count = bound(cx.types[0].shape[axis])
    if mask is not None and outer * inner * count:
        mask = cx.reshaped(mask.broadcast_to(x.shape), folded)
        count = min(count, cx.backend.most_kept(cx.launch, mask))
    elif mask is not None:
        count = 0
    values, indices = cx.empty(x.dtype, (outer, count, inner)), cx.empty(INT64, (outer, count, inner))
    if isinstance(x, Fused):
        _search(op, cx, x, values, indices, mask)
    elif values.size:
        cx.backend.topk(cx.launch, cx.dense(x).reshaped(folded), not op.smallest, values, indices, mask)
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return values.reshaped(shape), cx.indices(indices, cx.types[1].dtype).reshaped(shape)


def _search(op: pb.TopK, cx: Context, scores: Fused, values: View, indices: View, mask: View | None) -> None:
    table, queries = scores.operands
    batch, metric = query_batch(scores.op, cx, queries, scores.dtype), METRICS[scores.op.metric]
    if not values.size:
        return
    shape = values.shape[:2]
    if mask is not None:
        mask = mask.reshaped(mask.shape[:2])
        shared = mask.strides[0] == 0
        mask = cx.dense(mask.sliced(0, 0, 1)).broadcast_to(mask.shape) if shared else cx.dense(mask)
    scan = Scan(
        cx.dense(table), batch, metric, not op.smallest, values.reshaped(shape), indices.reshaped(shape), mask
    )
    if cx.scans is not None:
        cx.scans.append(scan)
    else:
        cx.backend.search(cx.launch, *scan)


def _is_search(
    op: pb.TopK, producer: object, operands: Sequence[Typed], x: Typed, k: object, axis: int | None, _: object
) -> bool:
    rank = len(x.shape)
    return (
        isinstance(producer, pb.Score)
        and axis_of(op, axis) % rank == rank - 1
        and max_elements(operands[0]) > 0
    )


def axis_of(op: pb.TopK, given: int | None) -> int:
    return given if given is not None else op.axis if op.HasField("axis") else -1


def _count(op: pb.TopK, given: Extent | None) -> Extent:
    if given is None and not op.HasField("k"):
        raise InvalidArgument("MISSING_FIELD", "set k or k_from")
    return op.k if given is None else given


def scratch(
    op: pb.TopK, results: Sequence[Typed], x: Typed, k: object, axis: object, mask: Typed | None
) -> int:
    """Shortlists of keys and indices, their sorted copies, and a mask whose axes do not fold."""
    shortlists = min(SHORTLIST_BYTES, 64 * max_elements(x)) + 128 * max_elements(results[0])
    return shortlists + (max_elements(x) if mask is not None and len(mask.shape) > 1 else 0)


TOPK = Op(
    "topk",
    {"x": Role.DATA, "k_from": Role.COUNT, "axis_from": Role.AXIS, "mask": Role.MASK},
    infer,
    run,
    results=2,
    optional=("k_from", "axis_from", "mask"),
    fusion=Fusion("x", _is_search, lambda op: checks.index_dtype(op.index_dtype) == INT64),
    scratch=scratch,
    sharding=Sharding.TOPK,
)
