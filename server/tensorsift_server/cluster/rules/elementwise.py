"""Forms in which each shard computes its own part of the result, and nothing comes back."""

from collections.abc import Sequence
from typing import Any

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_server.cluster.expr import ShardedValue
from tensorsift_server.cluster.rules.rule import (
    Operand,
    Placed,
    RuleContext,
    ShardingRule,
    refusal,
    require_whole,
)
from tensorsift_server.ir.dtypes import is_integer
from tensorsift_server.ir.types import Extents, differ
from tensorsift_server.ops.score import query_batch


def shared_axis(shape: Extents, *operands: Placed | Operand | None) -> int:
    """The axis of `shape` that all the sharded operands, which broadcast to it, are spread along."""
    sharded = [(one.shape, one.axis) for one in operands if one and one.axis is not None]
    axes = {len(shape) - len(own) + axis for own, axis in sharded}
    if len(axes) > 1:
        raise refusal("combining tensors that are sharded along different axes", "transpose one of them")
    (shared,) = axes
    if any(differ(own[axis], shape[shared]) for own, axis in sharded):
        raise refusal("broadcasting a sharded tensor's one row", "gather the row first")
    return shared


async def aligned(site: RuleContext, shape: Sequence[int], axis: int, *operands: Operand | None) -> list[Any]:
    """For each shard, its shares of operands that broadcast to `shape`, which is sharded along `axis`."""
    shares = [await site.dealt(one, axis - len(shape), shape[axis]) for one in operands]
    return list(zip(*shares, strict=True))


def _place_map(op: object, shape: Extents, *operands: Placed) -> int:
    return shared_axis(shape, *operands)


async def _map(op: object, site: RuleContext, *operands: Operand) -> list[ShardedValue]:
    shares = await aligned(site, site.shape, site.axis, *operands)
    return site.on_each(lambda shard: site.apply_same_op(*shares[shard]))


async def _checked_map(op: object, site: RuleContext, x: ShardedValue) -> list[ShardedValue]:
    (out,) = await _map(op, site, x)
    if is_integer(out.dtype) and out.dtype != x.dtype:  # Only these can be out of range.
        await site.shapes(out)
    return [out]


def _place_fill(op: pb.Full, shape: Extents, value: Placed) -> int:
    return 0 if value.axis is None else shared_axis(shape, value)


async def _fill(op: pb.Full, site: RuleContext, value: Operand) -> list[ShardedValue]:
    shares = await aligned(site, site.shape, site.axis, value)
    return site.on_each(
        lambda shard: site.apply("full", pb.Full(shape=site.local_shape(shard)), *shares[shard])
    )


def _place_score(op: pb.Score, shape: Extents, table: Placed, queries: Placed) -> int:
    require_whole(queries=queries)
    if table.axis:
        raise refusal("scoring a table that is sharded by its columns", "shard it by its rows")
    return len(shape) - 1


async def _score(op: pb.Score, site: RuleContext, table: ShardedValue, queries: Any) -> list[ShardedValue]:
    cx, dtype = site.context(), site.types[0].dtype
    # A bad query is refused here, whether or not any shard is then asked for a score.
    await site.work(lambda: query_batch(op, cx, cx.upload(queries.array), dtype), queries.array.nbytes)
    return site.on_each(lambda shard: site.apply_same_op(table.parts[shard], queries))


ELEMENTWISE = ShardingRule(_place_map, _map)
CHECKED_ELEMENTWISE = ShardingRule(_place_map, _checked_map)
FULL = ShardingRule(_place_fill, _fill)
SCORE = ShardingRule(_place_score, _score)
