"""`topk`: the best elements along an axis. Fused with `score`, it is a search: one scan of the table."""

from collections.abc import Sequence

from tensorsift import InvalidArgument
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import INT64, View, fold
from tensorsift_server.ir import checks
from tensorsift_server.ir.context import Context, Results, Scan
from tensorsift_server.ir.op import Fusion, Op, Role, Search, Sharding
from tensorsift_server.ir.types import Extent, Symbol, Type, Typed, bound, max_elements
from tensorsift_server.ir.values import Fused
from tensorsift_server.ops.score import METRICS, query_batch

#: The int64 index with which `topk` pads a row that has too few elements under its mask.
NO_INDEX = INT64.magnitude_mask
CANDIDATE_BYTES = 32 << 20  # The scratch that the kernels may use for candidates, however small k is.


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
    op: pb.TopK, cx: Context, results: Results, x: View, k: int | None, axis: int | None, mask: View | None
) -> tuple[View, View]:
    axis = axis_of(op, axis) % x.rank
    values, indices, mask = _allocate(cx, results, x, axis, mask)
    if values.size:
        folded = cx.dense(x).reshaped(fold(x.shape, axis))
        cx.backend.topk(cx.launch, folded, not op.smallest, values, indices, mask)
    return _shape_results(cx, results, axis, values, indices)


def prepare_search(
    op: pb.TopK, cx: Context, results: Results, scores: Fused, k: object, axis: object, mask: View | None
) -> Scan:
    values, indices, mask = _allocate(cx, results, scores, len(scores.shape) - 1, mask)
    table, queries = scores.operands
    batch, metric = query_batch(scores.op, cx, queries, scores.dtype), METRICS[scores.op.metric]
    if values.size:
        table = cx.dense(table)
        if mask is not None:
            mask = mask.reshaped(mask.shape[:2])
            shared = mask.strides[0] == 0
            mask = cx.dense(mask.sliced(0, 0, 1)).broadcast_to(mask.shape) if shared else cx.dense(mask)
    shape = values.shape[:2]
    return Scan(table, batch, metric, not op.smallest, values.reshaped(shape), indices.reshaped(shape), mask)


def finish_search(op: pb.TopK, cx: Context, results: Results, scan: Scan) -> tuple[View, View]:
    return _shape_results(cx, results, len(results.types[0].shape) - 1, scan.values, scan.indices)


def _allocate(
    cx: Context, results: Results, x: View | Fused, axis: int, mask: View | None
) -> tuple[View, View, View | None]:
    """Values, int64 indices and the mask, each as `[outer, n, inner]`. A mask may lower k."""
    outer, _, inner = folded = fold(x.shape, axis)
    count = bound(results.types[0].shape[axis])
    if mask is not None and outer * inner * count:
        mask = cx.reshaped(mask.broadcast_to(x.shape), folded)
        count = min(count, cx.backend.most_kept(cx.launch, mask))
    elif mask is not None:
        count = 0
    return cx.empty(x.dtype, (outer, count, inner)), cx.empty(INT64, (outer, count, inner)), mask


def _shape_results(
    cx: Context, results: Results, axis: int, values: View, indices: View
) -> tuple[View, View]:
    planned, index_dtype = results.types[0].shape, results.types[1].dtype
    shape = (*planned[:axis], values.shape[1], *planned[axis + 1 :])
    return values.reshaped(shape), cx.indices(indices, index_dtype).reshaped(shape)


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
    """Candidates' keys and indices, their sorted copies, and a copy of a mask whose axes cannot be merged."""
    candidates = min(CANDIDATE_BYTES, 64 * max_elements(x)) + 128 * max_elements(results[0])
    return candidates + (max_elements(x) if mask is not None and len(mask.shape) > 1 else 0)


TOPK = Op(
    "topk",
    {"x": Role.DATA, "k_from": Role.COUNT, "axis_from": Role.AXIS, "mask": Role.MASK},
    infer,
    run,
    results=2,
    optional=("k_from", "axis_from", "mask"),
    fusion=Fusion("x", _is_search, Search(prepare_search, finish_search)),
    is_replayable=lambda op, x, k, axis, mask: mask is None,
    scratch=scratch,
    sharding=Sharding.TOPK,
)
