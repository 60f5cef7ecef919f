"""The rule for `topk`. Along the sharded axis, each shard sends its best k, and the gateway ranks those."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels import counters
from tensorsift_kernels.backend import NO_INDEX
from tensorsift_kernels.view import DType, Shape
from tensorsift_server.cluster.expr import Constant, Expr, ShardedValue
from tensorsift_server.cluster.rules.elementwise import align_operands, shared_axis
from tensorsift_server.cluster.rules.rule import (
    POSITION_BYTES,
    Operand,
    OperandSpec,
    RuleContext,
    ShardingRule,
    require_unsharded,
    with_extents,
)
from tensorsift_server.ir.dtypes import NUMPY_DTYPE, integer_range
from tensorsift_server.ir.types import Extents
from tensorsift_server.ops import topk


def _topk_axis(
    op: pb.TopK,
    shape: Extents,
    x: OperandSpec,
    k: object,
    axis: int | None,
    mask: OperandSpec | None,
    exclude: OperandSpec | None,
) -> int | None:
    require_unsharded(exclude=exclude)
    sharded_axis = shared_axis(x.shape, x, mask)
    return None if sharded_axis == topk.axis_of(op, axis) % len(shape) else sharded_axis


async def _topk(
    op: pb.TopK,
    context: RuleContext,
    x: Operand,
    given_k: int | None,
    given_axis: int | None,
    mask: Operand | None,
    exclude: Constant | None,
) -> Sequence[ShardedValue | Expr]:
    k, axis = op.k if given_k is None else given_k, topk.axis_of(op, given_axis) % len(x.shape)
    sharded_axis = shared_axis(x.shape, x, mask)
    parts = await align_operands(context, x.shape, sharded_axis, x, mask)
    if exclude is not None:
        routed = await _route_points(context, x.shape, sharded_axis, exclude)
        parts = [(*part, points) for part, points in zip(parts, routed, strict=True)]
    is_masked = mask is not None or exclude is not None

    def apply_topk(
        k: int, index_dtype: Any, x: Expr, mask: Expr | None, exclude: Expr | None = None
    ) -> list[Expr]:
        message = pb.TopK(k=min(k, NO_INDEX), axis=axis, smallest=op.smallest, index_dtype=index_dtype)
        return context.apply("topk", message, x, None, None, mask, exclude)

    if axis != sharded_axis:
        results = context.map_shards(lambda shard: apply_topk(k, op.index_dtype, *parts[shard]))
        return await _pad_to_longest(op, context, results, axis) if is_masked else results

    counters.count("cluster.topk.pushdown")
    extent = x.shape[axis]
    candidates = await context.shards.fetch(
        {
            shard: apply_topk(min(k, context.partitioning.row_count(shard, extent)), None, *parts[shard])
            for shard in context.partitioning.shards_holding(extent)
        }
    )
    empty_shape = with_extents(x.shape, axis, 0)
    candidates = candidates or {
        0: [np.empty(empty_shape, NUMPY_DTYPE[x.dtype]), np.empty(empty_shape, np.int64)]
    }
    count = sum(values.size for values, _ in candidates.values())
    values, rows = await context.run_on_host(
        lambda: _sort_by_row(context, candidates, axis), count * POSITION_BYTES
    )
    is_candidate = Constant(rows != NO_INDEX) if is_masked else None
    best, positions = await context.compute(apply_topk(k, None, Constant(values), is_candidate))
    indices = context.empty(context.types[1].dtype, best.shape)

    def renumber() -> None:
        padding = positions == NO_INDEX
        chosen = np.take_along_axis(rows, np.where(padding, 0, positions), axis)
        indices[...] = np.where(padding, np.iinfo(indices.dtype).max, chosen)

    await context.run_on_host(renumber, positions.size * POSITION_BYTES)
    return [Constant(best), Constant(indices)]


async def _route_points(context: RuleContext, shape: Shape, axis: int, exclude: Constant) -> list[Constant]:
    """For each shard, the excluded coordinates that lie in its part."""

    def route() -> list[Constant]:
        cx = context.host_context()
        points = topk.excluded_points(cx, shape, cx.upload(exclude.array))
        own = [points[:0]] * context.partitioning.shard_count
        for shard, (positions, local) in context.partitioning.route(points[:, axis]).items():
            own[shard] = points[positions]
            own[shard][:, axis] = local
        return list(map(Constant, own))

    return await context.run_on_host(route, exclude.array.size * POSITION_BYTES)


def _sort_by_row(context: RuleContext, candidates: dict[int, list[Array]], axis: int) -> tuple[Array, Array]:
    """The shards' candidates and their global rows, sorted by row so that ties go to the lower row."""
    values = np.concatenate([values for values, _ in candidates.values()], axis)
    rows = np.concatenate(
        [
            np.where(local == NO_INDEX, local, context.partitioning.global_rows(shard, local))
            for shard, (_, local) in candidates.items()
        ],
        axis,
    )
    order = np.argsort(rows, axis)
    return np.take_along_axis(values, order, axis), np.take_along_axis(rows, order, axis)


async def _pad_to_longest(
    op: pb.TopK, context: RuleContext, results: list[ShardedValue], axis: int
) -> list[ShardedValue]:
    """Pad the shards' results to one length. Under a mask, each is only as long as its own fullest row."""
    lengths = {shard: shape[axis] for shard, shape in (await context.part_shapes(results[0])).items()}
    longest = max(lengths.values(), default=0)
    for out, largest in zip(results, (op.smallest, True), strict=True):
        out.shape, padding = with_extents(out.shape, axis, longest), Constant(_extreme(out.dtype, largest))
        parts = out.parts = list(out.parts)
        for shard in range(context.partitioning.shard_count):
            if shortfall := longest - lengths.get(shard, 0):
                shape = with_extents(
                    with_extents(out.shape, axis, shortfall),
                    out.axis,
                    context.partitioning.row_count(shard, out.extent),
                )
                (filler,) = context.apply("full", pb.Full(shape=shape), padding)
                (parts[shard],) = context.apply("concat", pb.Concat(axis=axis), parts[shard], filler)
    return results


def _extreme(dtype: DType, largest: bool) -> Array:
    """The dtype's largest or smallest value, as a scalar array."""
    return np.array(
        ((-np.inf, np.inf) if dtype.is_float else integer_range(dtype))[largest], NUMPY_DTYPE[dtype]
    )


TOPK = ShardingRule(_topk_axis, _topk, "merged from each shard's best")
