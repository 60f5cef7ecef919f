"""`topk`: the best elements along an axis. Fused with `score`, it is a search: one scan of the table."""

from collections.abc import Sequence

import numpy as np

from tensorsift import InvalidArgument
from tensorsift._shared.dtypes import Array
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels import counters
from tensorsift_kernels.backend import NO_INDEX, Reduce
from tensorsift_kernels.query_groups import Exclusions, QueryGroup
from tensorsift_kernels.view import BOOL, INT64, UINT8, Shape, View, fold
from tensorsift_server.ir import checks
from tensorsift_server.ir.context import Context, Results, Scan
from tensorsift_server.ir.op import Fusion, Op, Role, Search, Sharding
from tensorsift_server.ir.overlay import POSITION_BYTES
from tensorsift_server.ir.search_shadow import SearchShadow
from tensorsift_server.ir.terms import fill
from tensorsift_server.ir.types import Extent, Symbol, Type, Typed, bound, differ, max_elements
from tensorsift_server.ir.values import Boost, Fused
from tensorsift_server.ops import _indexing
from tensorsift_server.ops.score import METRICS, query_batch

CANDIDATE_BYTES = 32 << 20  # The scratch that the kernels may use for candidates, however small k is.


def infer(
    op: pb.TopK, x: Typed, k: Extent | None, axis: int | None, mask: Typed | None, exclude: Typed | None
) -> tuple[Type, Type]:
    axis = checks.checked_axis(axis_of(op, axis), x)
    extent, count = x.shape[axis], _count(op, k)
    is_masked = mask is not None or exclude is not None
    too_many = not is_masked and isinstance(extent, int) and isinstance(count, int) and count > extent
    if too_many or bound(count) < 0:
        accepted = "0 or more" if is_masked else f"0 to {extent}"
        accepted += ", or pass mask=True to ask for up to k" if too_many else ""
        raise InvalidArgument("BAD_K", f"k is {count}, and axis {axis} has size {extent}; use {accepted}")
    if mask is not None:
        checks.require_bool("mask", mask)
        checks.require_broadcast_to("mask", mask.shape, x.shape)
    if exclude is not None:
        _check_exclude(x, exclude)
    if is_masked or isinstance(count, Symbol):
        count = Symbol(min(bound(count), bound(extent)))
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return Type(x.dtype, shape), Type(checks.index_dtype(op.index_dtype, extent), shape)


def _check_exclude(x: Typed, exclude: Typed) -> None:
    checks.require_integer("exclude", exclude)
    rank, shape = len(x.shape), exclude.shape
    is_flat = len(shape) == 1 and (rank == 1 or shape[0] == 0)
    if not is_flat and (len(shape) != 2 or differ(shape[1], rank)):
        raise InvalidArgument(
            "SHAPE_MISMATCH",
            f"x has shape {list(x.shape)} and exclude {list(shape)}; "
            f"use [p, {rank}], with coordinates in each row",
        )


def excluded_points(cx: Context, shape: Shape, exclude: View) -> Array:
    """The coordinates `[p, rank]` that are not missing, checked and made positive, on the host."""
    points, extents = cx.download(cx.indices(exclude)).reshape(-1, len(shape)), np.array(shape)
    is_present = (points != NO_INDEX).all(1)
    if (bad := ((points < -extents) | (points >= extents)) & is_present[:, None]).any():
        position = int(bad.argmax())
        raise _indexing.out_of_bounds(cx, exclude, position, shape, position % len(shape), "exclude")
    present: Array = points[is_present]
    return np.where(present < 0, present + extents, present)


def _with_exclusions(cx: Context, shape: Shape, mask: View | None, points: Array) -> View:
    """The mask, with the excluded elements cleared in a copy."""
    if not len(points):
        return mask or fill(cx, cx.empty(BOOL, ()), 1)
    kept = cx.copy(mask.broadcast_to(shape)) if mask else fill(cx, cx.empty(BOOL, shape), 1)
    positions, cleared = (
        cx.upload(np.ravel_multi_index(tuple(points.T), shape)),
        cx.empty(BOOL, (1, len(points), 1)),
    )
    cx.backend.scatter(
        cx.launch, kept.reshaped((1, kept.size, 1)), positions, fill(cx, cleared, 0), Reduce.REPLACE
    )
    return kept


def run(
    op: pb.TopK,
    cx: Context,
    results: Results,
    x: View,
    k: int | None,
    axis: int | None,
    mask: View | None,
    exclude: View | None,
) -> tuple[View, View]:
    axis = axis_of(op, axis) % x.rank
    if exclude is not None:
        _reserved = cx.host.empty(UINT8, (exclude.size * POSITION_BYTES // 2,))
        mask = _with_exclusions(cx, x.shape, mask, excluded_points(cx, x.shape, exclude))
    mask, kept = _folded(cx, results, x, axis, mask)
    values, indices = _allocate(cx, results, x, axis, kept)
    if values.size:
        folded = cx.dense(x).reshaped(fold(x.shape, axis))
        cx.backend.topk(cx.launch, folded, not op.smallest, values, indices, mask)
    return _shape_results(cx, results, axis, values, indices)


def prepare_search(
    op: pb.TopK,
    cx: Context,
    results: Results,
    scores: Fused,
    k: object,
    axis: object,
    mask: View | None,
    exclude: View | None,
) -> Scan:
    axis, n, excluded = len(scores.shape) - 1, scores.shape[-1], None
    (q, _, _), k = fold(scores.shape, axis), bound(results.types[0].shape[axis])
    lines, kept = _folded(cx, results, scores, axis, mask)
    if exclude is not None:
        _reserved = cx.host.empty(UINT8, (exclude.size * POSITION_BYTES // 2,))
        points = excluded_points(cx, scores.shape, exclude)
        excluded = Exclusions.of(points[:, 0] if axis else np.zeros(len(points), np.int64), points[:, -1], q)
        if not q or kept - np.diff(excluded.starts).max() < k:  # They may lower k, so they must be counted.
            mask, excluded = _with_exclusions(cx, scores.shape, mask, points), None
            lines, kept = _folded(cx, results, scores, axis, mask)
        counters.count("search.excluded_by_list", excluded is not None)
    values, indices = (out.reshaped(out.shape[:2]) for out in _allocate(cx, results, scores, axis, kept))
    table, queries, *operands = scores.operands
    batch = query_batch(scores.op, cx, queries, scores.dtype)
    group = QueryGroup(q, density=kept / max(n, 1), excluded=excluded)
    if values.size:
        table = cx.dense(table)
        if lines is not None:
            lines = lines.reshaped((q, n))
            shared = lines.strides[0] == 0
            lines = cx.dense(lines.sliced(0, 0, 1)).broadcast_to((q, n)) if shared else cx.dense(lines)
        group = group._replace(mask=lines)
        for boost, operand in zip(scores.boosts, operands, strict=True):
            counters.count("search.boosted")
            if boost is Boost.SCALE:
                group = group._replace(scale=cx.item(operand))
            else:
                bias = cx.dense(operand.broadcast_to((n,)))
                group = group._replace(bias=bias, bias_sign=1 if boost is Boost.ADD else -1)
    return Scan(table, batch, METRICS[scores.op.metric], not op.smallest, values, indices, [group])


def finish_search(op: pb.TopK, cx: Context, results: Results, scan: Scan) -> tuple[View, View]:
    return _shape_results(cx, results, len(results.types[0].shape) - 1, scan.values, scan.indices)


def _folded(
    cx: Context, results: Results, x: View | Fused, axis: int, mask: View | None
) -> tuple[View | None, int]:
    """The mask as `[outer, n, inner]`, and the most elements that it keeps along `n`."""
    outer, n, inner = folded = fold(x.shape, axis)
    if mask is None or not outer * inner * bound(results.types[0].shape[axis]):
        return None, n if mask is None else 0
    mask = cx.reshaped(mask.broadcast_to(x.shape), folded)
    return mask, cx.backend.most_kept(cx.launch, mask)


def _allocate(cx: Context, results: Results, x: View | Fused, axis: int, kept: int) -> tuple[View, View]:
    """Values and int64 indices, each as `[outer, k, inner]`. A mask may lower k."""
    (outer, _, inner), count = fold(x.shape, axis), min(kept, bound(results.types[0].shape[axis]))
    return cx.empty(x.dtype, (outer, count, inner)), cx.empty(INT64, (outer, count, inner))


def _shape_results(
    cx: Context, results: Results, axis: int, values: View, indices: View
) -> tuple[View, View]:
    planned, index_dtype = results.types[0].shape, results.types[1].dtype
    shape = (*planned[:axis], values.shape[1], *planned[axis + 1 :])
    return values.reshaped(shape), cx.indices(indices, index_dtype).reshaped(shape)


def _is_search(
    op: pb.TopK,
    producer: object,
    operands: Sequence[Typed],
    x: Typed,
    k: object,
    axis: int | None,
    *_: object,
) -> bool:
    rank = len(x.shape)
    return (
        isinstance(producer, pb.Score)
        and axis_of(op, axis) % rank == rank - 1
        and len(operands[0].shape) == 2
        and max_elements(operands[0]) > 0
    )


def axis_of(op: pb.TopK, given: int | None) -> int:
    return given if given is not None else op.axis if op.HasField("axis") else -1


def _count(op: pb.TopK, given: Extent | None) -> Extent:
    if given is None and not op.HasField("k"):
        raise InvalidArgument("MISSING_FIELD", "set k or k_from")
    return op.k if given is None else given


def scratch(
    op: pb.TopK,
    results: Sequence[Typed],
    x: Typed,
    k: object,
    axis: object,
    mask: Typed | None,
    exclude: Typed | None,
) -> int:
    """Candidates' keys and indices, their sorted copies, and a copy of a mask whose axes cannot be merged."""
    candidates = min(CANDIDATE_BYTES, 64 * max_elements(x)) + 128 * max_elements(results[0])
    if exclude is not None:
        return candidates + max_elements(x) + 2 * POSITION_BYTES * max_elements(exclude)
    return candidates + (max_elements(x) if mask is not None and len(mask.shape) > 1 else 0)


TOPK = Op(
    "topk",
    {
        "x": Role.DATA,
        "k_from": Role.COUNT,
        "axis_from": Role.AXIS,
        "mask": Role.MASK,
        "exclude": Role.INDICES,
    },
    infer,
    run,
    results=2,
    optional=("k_from", "axis_from", "mask", "exclude"),
    fusion=Fusion("x", _is_search, Search(prepare_search, finish_search, SearchShadow)),
    is_replayable=lambda op, x, k, axis, mask, exclude: mask is None and exclude is None,
    scratch=scratch,
    sharding=Sharding.TOPK,
)
