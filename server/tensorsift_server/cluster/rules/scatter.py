"""Rules for `scatter` and `concat`. A shard that gets no rows keeps its part, and skips the commit."""

import math
from typing import Any

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels import counters
from tensorsift_kernels.view import INT64
from tensorsift_server.cluster.expr import Constant, Expr, ShardedValue
from tensorsift_server.cluster.rules.elementwise import align_operands, shared_axis
from tensorsift_server.cluster.rules.gather import check_indices
from tensorsift_server.cluster.rules.rule import (
    POSITION_BYTES,
    Operand,
    OperandSpec,
    RuleContext,
    ShardingRule,
    no_rule_error,
    partition,
    require_unsharded,
)
from tensorsift_server.ir.types import Extents


def _scatter_axis(
    op: pb.Scatter, shape: Extents, x: OperandSpec, indices: OperandSpec, updates: OperandSpec
) -> int:
    require_unsharded(indices=indices, updates=updates)
    if x.axis or op.axis % len(shape):
        raise no_rule_error(
            "a scatter off axis 0, or off the sharded axis,", "scatter whole rows, or use where"
        )
    return 0


async def _scatter(
    op: pb.Scatter, context: RuleContext, x: ShardedValue, indices: Constant, updates: Constant
) -> list[ShardedValue]:
    """Route each update to its row's shard. Their order is kept, so duplicates combine as on one server."""
    rows = (await check_indices(context, indices, x, range(1))).reshape(-1)
    rank = len(indices.shape) + len(x.shape) - 1
    padded = updates.array.reshape((1,) * (rank - len(updates.shape)) + updates.shape)
    update_shape = padded.shape[len(indices.shape) :]

    def scatter_on(shard: int, positions: Array, local: Array) -> Expr:
        shard_indices = context.empty(INT64, local.shape)
        shard_indices[:] = local
        if padded.size == math.prod(update_shape):  # Every index has the same update, so it is sent once.
            counters.count("cluster.scatter.shared_update")
            shard_updates = padded.reshape(update_shape)
        else:
            shard_updates = context.empty(updates.dtype, (len(positions), *update_shape))
            broadcast = np.broadcast_to(padded, indices.shape + update_shape)
            shard_updates[:] = broadcast[np.unravel_index(positions, indices.shape)]
        return context.apply_same_op(x.parts[shard], Constant(shard_indices), Constant(shard_updates))[0]

    def route() -> dict[int, Expr]:
        counters.count("cluster.scatter.routed")
        return {shard: scatter_on(shard, *route) for shard, route in context.partitioning.route(rows).items()}

    row_bytes = math.prod(update_shape) * x.dtype.size
    changed = await context.run_on_host(route, len(rows) * (POSITION_BYTES + row_bytes))
    return context.map_shards(lambda shard: [changed.get(shard, x.parts[shard])])


def _concat_axis(op: pb.Concat, shape: Extents, first: OperandSpec, *rest: OperandSpec) -> int:
    axis = op.axis % len(shape)
    if any(value.axis == axis for value in rest):
        raise no_rule_error(
            "putting sharded rows after other rows", "only the first of the values may be sharded"
        )
    if first.axis == axis:
        require_unsharded(**{f"values[{number}]": value for number, value in enumerate(rest, 1)})
        return axis
    return shared_axis(shape, first, *rest)


async def _concat(op: pb.Concat, context: RuleContext, first: Operand, *rest: Any) -> list[ShardedValue]:
    if op.axis % len(context.shape) != context.axis:
        parts = await align_operands(context, context.shape, context.axis, first, *rest)
        return context.map_shards(lambda shard: context.apply_same_op(*parts[shard]))
    assert isinstance(first, ShardedValue)
    added: list[list[Constant]] = [[] for _ in first.parts]
    extent = first.extent
    for value in rest:
        value_parts = await partition(context.host, context.partitioning, value, context.axis, extent)
        for shard_added, part in zip(added, value_parts, strict=True):
            shard_added += [part] if part.shape[context.axis] else []
        extent += value.shape[context.axis]
    return context.map_shards(
        lambda shard: (
            context.apply_same_op(first.parts[shard], *added[shard]) if added[shard] else [first.parts[shard]]
        )
    )


SCATTER = ShardingRule(_scatter_axis, _scatter)
CONCAT = ShardingRule(_concat_axis, _concat)
