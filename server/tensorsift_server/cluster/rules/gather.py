"""Rules for gathers and `embedding_bag`. Each index is routed only to the shard that holds its row."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels import counters
from tensorsift_kernels.view import INT64, fold
from tensorsift_server.cluster.expr import Constant, Expr, ShardedValue
from tensorsift_server.cluster.rules.compact import fetch_nonzero
from tensorsift_server.cluster.rules.rule import (
    POSITION_BYTES,
    Operand,
    OperandSpec,
    RuleContext,
    ShardingRule,
    no_rule_error,
    require_unsharded,
    with_extents,
)
from tensorsift_server.ir.selection import expand
from tensorsift_server.ir.types import Extents, Type
from tensorsift_server.ops import _indexing, embedding_bag
from tensorsift_server.ops.gather import is_mask
from tensorsift_server.ops.gather_ragged import checked_runs

_LARGEST_INDEX = np.iinfo(np.int64).max


def _as_int64(indices: Array) -> Array:
    """Convert indices to int64, saturating so that an index that is out of bounds stays out of bounds."""
    return (np.minimum(indices, _LARGEST_INDEX) if indices.dtype == np.uint64 else indices).astype(np.int64)


async def check_indices(context: RuleContext, indices: Constant, x: ShardedValue, axes: range) -> Array:
    """Check `indices` against those axes of `x`, and return non-negative `[count, len(axes)]` coordinates."""

    def check() -> Array:
        extents = np.array([x.shape[axis] for axis in axes], np.int64)
        count = indices.array.size // len(axes) if axes else math.prod(indices.shape[:-1])
        coordinates = _as_int64(indices.array.reshape(count, len(axes)))
        if (bad := (coordinates < -extents) | (coordinates >= extents)).any():
            cx, position = context.host_context(), int(bad.argmax())
            raise _indexing.out_of_bounds(
                cx, cx.upload(indices.array), position, x.shape, axes[position % len(axes)]
            )
        return np.where(coordinates < 0, coordinates + extents, coordinates)

    return await context.run_on_host(check, indices.array.size * POSITION_BYTES)


async def fetch_rows(context: RuleContext, x: ShardedValue, rows: Array) -> Array:
    """Gather `x` at these positions of its sharded axis, which must be in bounds, onto the gateway."""
    out = context.empty(x.dtype, with_extents(x.shape, x.axis, len(rows)))
    if out.size:
        routes = await context.run_on_host(
            lambda: context.partitioning.route(rows), len(rows) * POSITION_BYTES
        )
        message = pb.Gather(axis=x.axis)
        gathers = {
            shard: context.apply("gather", message, x.parts[shard], Constant(local), None, None)
            for shard, (_, local) in routes.items()
        }
        await _fetch_into(context, gathers, routes, out.reshape(fold(out.shape, x.axis)))
    return out


async def _fetch_into(context: RuleContext, gathers: dict[int, list[Expr]], routes: Any, out: Array) -> None:
    """Run each shard's gather, and copy its slices to their positions along the middle axis of `out`."""
    counters.count("cluster.gather.routed")
    fetched = await context.shards.fetch(gathers)

    def arrange() -> None:
        for shard, (slices,) in fetched.items():
            out[:, routes[shard][0]] = slices.reshape(len(out), -1, out.shape[2])

    await context.host.run(arrange, out.nbytes)


def _gather_axis(
    op: pb.Gather, shape: Extents, x: OperandSpec, indices: OperandSpec, given_axis: int | None, fill: object
) -> int | None:
    axis = (op.axis if given_axis is None else given_axis) % len(x.shape)
    if is_mask(op, indices):
        if x.axis is not None and not axis <= x.axis < axis + len(indices.shape):
            raise no_rule_error(
                "a mask of other axes than the sharded one", "gather at the result of nonzero"
            )
        if len(indices.shape) > 1 and axis:
            raise no_rule_error("a mask of several axes after the first", "transpose those axes to the front")
        return None
    if x.axis is None:
        assert indices.axis is not None
        return axis + indices.axis
    require_unsharded(indices=indices)
    return None if axis == x.axis else x.axis if x.axis < axis else x.axis + len(indices.shape) - 1


async def _gather(
    op: pb.Gather, context: RuleContext, x: Any, indices: Any, given_axis: int | None, fill: Constant | None
) -> Sequence[ShardedValue | Expr]:
    axis = (op.axis if given_axis is None else given_axis) % len(x.shape)
    message = pb.Gather(axis=axis)
    if is_mask(op, indices):
        return await _gather_by_mask(context, x, indices, axis)
    if isinstance(indices, ShardedValue):  # `x` is on the gateway, and every shard is sent a copy.
        (out,) = context.map_shards(
            lambda shard: context.apply("gather", message, x, indices.parts[shard], None, fill)
        )
        if fill is None:
            await context.part_shapes(out)  # Raises for an index that is out of bounds.
        return [out]
    if fill is None:
        rows = (await check_indices(context, indices, x, range(axis, axis + 1))).reshape(-1)
    if context.axis is not None:
        return context.map_shards(
            lambda shard: context.apply("gather", message, x.parts[shard], indices, None, fill)
        )
    if fill is None:
        return [Constant((await fetch_rows(context, x, rows)).reshape(context.shape))]

    def split() -> tuple[Array, Array]:
        """The rows in bounds, and each index's position among them, which is out of bounds if it is."""
        wide = _as_int64(indices.array.reshape(-1))
        in_bounds = (wide >= -x.extent) & (wide < x.extent)
        positions = np.where(in_bounds, in_bounds.cumsum() - 1, _LARGEST_INDEX)
        return wide[in_bounds] % max(x.extent, 1), positions.reshape(indices.shape)

    rows, positions = await context.run_on_host(split, indices.array.size * POSITION_BYTES)
    return context.apply(
        "gather", message, Constant(await fetch_rows(context, x, rows)), Constant(positions), None, fill
    )


async def _gather_by_mask(
    context: RuleContext, x: Operand, mask: Operand, axis: int
) -> Sequence[ShardedValue | Expr]:
    """Gather `x` at the mask's nonzero coordinates. A mask of several axes must start at axis 0."""
    if isinstance(mask, ShardedValue):
        nonzero = await fetch_nonzero(context, mask, INT64)
    else:
        nonzero = await context.run_on_host(
            lambda: np.array(mask.array.nonzero()), mask.array.size * 16 * mask.array.ndim
        )
    if len(nonzero) == 1:
        if isinstance(x, ShardedValue):
            return [Constant(await fetch_rows(context, x, nonzero[0]))]
        return context.apply("gather", pb.Gather(axis=axis), x, Constant(nonzero[0]), None, None)
    points = Constant(np.ascontiguousarray(nonzero.T))
    if not isinstance(x, ShardedValue):
        return context.apply("gather_nd", pb.GatherNd(), x, points)
    context.types = [Type(x.dtype, (nonzero.shape[1], *x.shape[len(nonzero) :]))]
    return await _gather_nd(pb.GatherNd(), context, x, points)


def _gather_nd_axis(op: pb.GatherNd, shape: Extents, x: Any, indices: Any) -> int | None:
    require_unsharded(indices=indices)
    indexed = op.batch_dims + indices.shape[-1]
    return None if x.axis < indexed else len(indices.shape) - 1 + x.axis - indexed


async def _gather_nd(
    op: pb.GatherNd, context: RuleContext, x: ShardedValue, indices: Constant
) -> Sequence[ShardedValue | Expr]:
    batch, indexed = op.batch_dims, op.batch_dims + indices.shape[-1]
    checked = await check_indices(context, indices, x, range(batch, indexed))
    if context.axis is not None:
        return context.map_shards(lambda shard: context.apply_same_op(x.parts[shard], indices))
    out = context.empty(x.dtype, context.shape)
    if not out.size:
        return [Constant(out)]

    def route() -> tuple[Array, dict[int, tuple[Array, Array]]]:
        """Route the coordinates, after prefixing the batch's, so that the sharded axis is among them."""
        batches = np.arange(len(checked)) // math.prod(indices.shape[batch:-1])
        coordinates = (
            np.column_stack([*np.unravel_index(batches, x.shape[:batch]), checked]) if batch else checked
        )
        routes = context.partitioning.route(coordinates[:, x.axis])
        for positions, local in routes.values():
            coordinates[positions, x.axis] = local
        return coordinates, routes

    coordinates, routes = await context.run_on_host(route, len(checked) * indexed * POSITION_BYTES)
    gathers = {
        shard: context.apply("gather_nd", pb.GatherNd(), x.parts[shard], Constant(coordinates[positions]))
        for shard, (positions, _) in routes.items()
    }
    await _fetch_into(context, gathers, routes, out.reshape(1, len(checked), -1))
    return [Constant(out)]


def _gather_ragged_axis(
    op: object, shape: Extents, values: OperandSpec, starts: OperandSpec, lengths: OperandSpec
) -> None:
    require_unsharded(starts=starts, lengths=lengths)
    if values.axis:
        raise no_rule_error("taking runs of a tensor that is sharded by its columns", "shard it by its rows")


async def _gather_ragged(
    op: object, context: RuleContext, values: ShardedValue, starts: Constant, lengths: Constant
) -> list[Expr]:
    cx = context.host_context()
    firsts, counts = await context.run_on_host(
        lambda: checked_runs(cx, values, cx.upload(starts.array), cx.upload(lengths.array)),
        starts.array.size * POSITION_BYTES,
    )
    rows, offsets = await context.run_on_host(
        lambda: (expand(firsts, counts)[1], counts.cumsum() - counts),
        (int(counts.sum()) + len(counts)) * POSITION_BYTES,
    )
    return [Constant(await fetch_rows(context, values, rows)), Constant(offsets)]


def _embedding_bag_axis(
    op: object,
    shape: Extents,
    table: OperandSpec,
    indices: OperandSpec,
    offsets: OperandSpec,
    weights: OperandSpec | None,
) -> None:
    require_unsharded(indices=indices, offsets=offsets, weights=weights)
    if table.axis:
        raise no_rule_error("pooling a table that is sharded by its columns", "shard it by its rows")


async def _embedding_bag(
    op: pb.EmbeddingBag,
    context: RuleContext,
    table: ShardedValue,
    indices: Constant,
    *others: Constant | None,
) -> list[Expr]:
    """Fetch the distinct rows, and reduce them on the gateway.

    Adding up partial sums from the shards would round differently from a single server.
    """

    def distinct_rows() -> tuple[Array, Array]:
        """The distinct rows, and each index's position among them, or -1 for padding."""
        rows, padding = _as_int64(indices.array), embedding_bag.padding_of(op)
        is_used = np.ones(len(rows), bool) if padding is None else rows != padding
        if (bad := is_used & ((rows < 0) | (rows >= table.extent))).any():
            cx = context.host_context()
            raise embedding_bag.bad_index(cx, cx.upload(indices.array), int(bad.argmax()), table.extent)
        positions = np.full(len(rows), -1)
        distinct, positions[is_used] = np.unique(rows[is_used], return_inverse=True)
        if len(distinct) < np.count_nonzero(is_used):
            counters.count("cluster.embedding_bag.deduplicated")
        return distinct, positions

    distinct, positions = await context.run_on_host(distinct_rows, indices.array.size * POSITION_BYTES)
    fetched = await fetch_rows(context, table, distinct)
    message = pb.EmbeddingBag(mode=op.mode, padding_idx=-1)
    return context.apply("embedding_bag", message, Constant(fetched), Constant(positions), *others)


GATHER = ShardingRule(_gather_axis, _gather, "fetched from the shards that hold its rows")
GATHER_ND = ShardingRule(_gather_nd_axis, _gather_nd, GATHER.merge_text)
GATHER_RAGGED = ShardingRule(_gather_ragged_axis, _gather_ragged, GATHER.merge_text)
EMBEDDING_BAG = ShardingRule(
    _embedding_bag_axis, _embedding_bag, "pooled from the distinct rows, which are fetched from the shards"
)
