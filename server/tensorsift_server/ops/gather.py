"""`gather`: the slices of a tensor at indices along one axis, or where a mask holds."""

import math
from collections.abc import Sequence
from typing import Any

from tensorsift import InvalidArgument
from tensorsift._shared.dtypes import Array
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels import counters
from tensorsift_kernels.backend import NONZERO
from tensorsift_kernels.launch import BadElement
from tensorsift_kernels.view import BOOL, Shape, View
from tensorsift_server.ir import checks, values
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.op import Op, Role, Sharding
from tensorsift_server.ir.overlay import Overlay, in_place
from tensorsift_server.ir.types import Extents, Symbol, Type, Typed, max_elements, shapes_differ
from tensorsift_server.ops import _gather_views, _indexing

#: A strided `x` this many times larger than the result is read element by element, not made dense first.
SPARSE_RATIO = 4


def infer(op: pb.Gather, x: Typed, indices: Typed, axis: int | None, fill: Typed | None) -> Type:
    if fill is not None:
        checks.same_dtype("x", x, "fill", fill)
        checks.require_rank("fill", fill, 0)
    if is_mask(op, indices):
        return Type(x.dtype, _masked_shape(op, x, indices, checks.checked_axis(_axis(op, axis), x)))
    return Type(x.dtype, _indexing.slices_shape(x, indices, _axis(op, axis)))


def is_mask(op: pb.Gather, indices: Typed) -> bool:
    return op.max_mask_rank > 0 and indices.dtype == BOOL


def _masked_shape(op: pb.Gather, x: Typed, mask: Typed, axis: int) -> Extents:
    end = axis + len(mask.shape)
    if not 1 <= len(mask.shape) <= op.max_mask_rank:
        raise InvalidArgument(
            "BAD_RANK", f"the mask has shape {list(mask.shape)}; here, use rank 1 to {op.max_mask_rank}"
        )
    if shapes_differ(x.shape[axis:end], mask.shape):
        raise InvalidArgument(
            "SHAPE_MISMATCH",
            f"x has shape {list(x.shape)} but the mask {list(mask.shape)}; "
            f"it must have the extents of x from axis {axis}",
        )
    return (*x.shape[:axis], Symbol(max_elements(mask)), *x.shape[end:])


def as_view(
    op: pb.Gather, out: Any, x: View, indices: Array, axis: int | None, fill: object
) -> View | values.Regions | None:
    if indices.dtype == bool:
        return None
    return _gather_views.without_copy(x, indices, _axis(op, axis) % x.rank, out.shape)


def run(
    op: pb.Gather,
    cx: Context,
    results: Results,
    source: View | Overlay,
    indices: View,
    axis: int | None,
    fill: View | None,
) -> View:
    axis = _axis(op, axis) % len(source.shape)
    end = axis + 1
    if is_mask(op, indices):
        end = axis + indices.rank
        found = cx.backend.nonzero(cx.launch, cx.dense(indices).reshaped((indices.size,)), NONZERO)
        indices = found.reshaped((found.size,))
    before, after = source.shape[:axis], source.shape[end:]
    outer, extent, inner = math.prod(before), math.prod(source.shape[axis:end]), math.prod(after)
    count, merged, shape = indices.size, (*before, extent, *after), (*before, *indices.shape, *after)
    if overlay := in_place(cx, source, outer * count * inner, fill is None and end == axis + 1):
        return _take(cx, overlay, range(axis, end), indices, fill, merged).reshaped(shape)
    x = values.as_view(cx, source)
    if end > axis + 1:
        x = cx.reshaped(x, merged)
    out, positions = (results.empty or cx.empty)(x.dtype, shape), cx.indices(indices).reshaped((count,))
    sparse = not x.is_dense and fill is None and 0 < out.size * SPARSE_RATIO < x.size
    try:
        if sparse:
            counters.count("gather.strided")
            shape = (*before, count, *after)
            broadcast = positions.restrided(shape, tuple(int(other == axis) for other in range(x.rank)))
            cx.backend.gather_elements(cx.launch, x, broadcast, axis, out.reshaped(shape))
        else:
            if not out.size:
                outer = inner = 0  # The indices are still checked.
            table = (cx.dense(x) if out.size else cx.empty(x.dtype, (0,))).reshaped((outer, extent, inner))
            cx.backend.gather(cx.launch, table, positions, out.reshaped((outer, count, inner)), fill)
    except BadElement as bad:
        position = bad.position // inner if sparse else bad.position
        raise _indexing.out_of_bounds(cx, indices, position, x.shape, axis) from None
    return out


def defer(
    op: pb.Gather, cx: Context, out: Any, x: View | Overlay, indices: View, axis: Any, fill: Any
) -> values.Fused:
    """A gather of rows for `score` to read in place. A bad index is still this op's error."""
    if fill is None:
        positions = cx.indices(values.as_view(cx, indices)).reshaped((indices.size,))
        try:
            cx.backend.check_indices(cx.launch, positions, x.shape[0])
        except BadElement as bad:
            raise _indexing.out_of_bounds(cx, values.as_view(cx, indices), bad.position, x.shape, 0) from None
    return values.Fused(out.dtype, out.shape, op, [x, indices, axis, fill])


def is_of_rows(op: pb.Gather, x: Typed, indices: Typed, axis: int | None, fill: object) -> bool:
    return not is_mask(op, indices) and _axis(op, axis) % len(x.shape) == 0


def _take(cx: Context, x: Overlay, axes: range, indices: View, fill: View | None, merged: Shape) -> View:
    """Gather along `axes`, as `[..., count, ...]`. `merged` is the shape of `x` with those as one axis."""
    if fill is None:
        positions = _indexing.host_positions(cx, indices, merged, axes.start)
        return x.take(cx, axes.start, axes.stop, positions.reshape(-1))
    given, extent = cx.download(cx.indices(indices)).reshape(-1), merged[axes.start]
    out = x.take(cx, axes.start, axes.stop, given % extent)
    in_bounds = cx.upload((given >= -extent) & (given < extent))
    chosen = in_bounds.restrided(out.shape, tuple(int(axis == axes.start) for axis in range(out.rank)))
    cx.backend.where(cx.launch, chosen, out, fill.broadcast_to(out.shape), out)
    return out


def _axis(op: pb.Gather, given: int | None) -> int:
    return op.axis if given is None else given


def scratch(op: pb.Gather, results: Sequence[Typed], x: Typed, indices: Typed, *_: object) -> int:
    """A mask's positions. `nonzero` may allocate for every element, and then trim."""
    return 17 * max_elements(indices) if is_mask(op, indices) else 0


GATHER = Op(
    "gather",
    {"x": Role.DATA, "indices": Role.INDICES, "axis_from": Role.AXIS, "fill": Role.DATA},
    infer,
    run,
    optional=("axis_from", "fill"),
    as_view=as_view,
    defer=defer,
    is_replayable=lambda op, x, indices, *_: not is_mask(op, indices),
    reads_part=_indexing.result_elements,
    traffic=_indexing.sparse_traffic,
    scratch=scratch,
    sharding=Sharding.GATHER,
)
