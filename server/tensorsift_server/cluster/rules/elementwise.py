"""Rules in which each shard computes its own part of the result, and no element comes to the gateway."""

from collections.abc import Sequence
from typing import Any

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels import counters
from tensorsift_server.cluster.expr import Constant, ShardedValue
from tensorsift_server.cluster.rules.rule import (
    Operand,
    OperandSpec,
    RuleContext,
    ShardingRule,
    no_rule_error,
    partition,
    require_unsharded,
)
from tensorsift_server.ir.dtypes import is_integer
from tensorsift_server.ir.types import Extents, differ
from tensorsift_server.ops.score import query_batch


def shared_axis(shape: Extents, *operands: OperandSpec | Operand | None) -> int:
    """The axis of `shape` along which all the sharded operands, which broadcast to it, are sharded."""
    sharded = [(operand.shape, operand.axis) for operand in operands if operand and operand.axis is not None]
    axes = {len(shape) - len(operand_shape) + axis for operand_shape, axis in sharded}
    if len(axes) > 1:
        raise no_rule_error(
            "combining tensors that are sharded along different axes", "transpose one of them"
        )
    (shared,) = axes
    if any(differ(operand_shape[axis], shape[shared]) for operand_shape, axis in sharded):
        raise no_rule_error("broadcasting a sharded tensor's one row", "gather the row first")
    return shared


async def align_operands(
    context: RuleContext, shape: Sequence[int], axis: int, *operands: Operand | None
) -> list[Any]:
    """Each shard's parts of operands that broadcast to `shape`, which is sharded along `axis`."""
    parts = [await context.operand_parts(operand, axis - len(shape), shape[axis]) for operand in operands]
    return list(zip(*parts, strict=True))


def _elementwise_axis(op: object, shape: Extents, *operands: OperandSpec) -> int:
    return shared_axis(shape, *operands)


async def _elementwise(op: object, context: RuleContext, *operands: Operand) -> list[ShardedValue]:
    parts = await align_operands(context, context.shape, context.axis, *operands)
    return context.map_shards(lambda shard: context.apply_same_op(*parts[shard]))


async def _checked_elementwise(op: object, context: RuleContext, x: ShardedValue) -> list[ShardedValue]:
    """An elementwise op that can fail. It runs at once, so that it fails even for rows that nothing reads."""
    (out,) = await _elementwise(op, context, x)
    if is_integer(out.dtype) and out.dtype != x.dtype:  # Only such a cast can be out of range.
        await context.part_shapes(out)
    else:
        counters.count("cluster.cast.unchecked")
    return [out]


def _full_axis(op: pb.Full, shape: Extents, value: OperandSpec) -> int:
    return 0 if value.axis is None else shared_axis(shape, value)


async def _full(op: pb.Full, context: RuleContext, value: Operand) -> list[ShardedValue]:
    if isinstance(value, Constant):
        counters.count("cluster.full.on_shards")
    parts = await align_operands(context, context.shape, context.axis, value)
    return context.map_shards(
        lambda shard: context.apply("full", pb.Full(shape=context.local_shape(shard)), *parts[shard])
    )


def _score_axis(op: pb.Score, shape: Extents, table: OperandSpec, queries: OperandSpec) -> int:
    require_unsharded(queries=queries)
    if table.axis == len(table.shape) - 1:
        raise no_rule_error("scoring a table that is sharded by its columns", "shard it by its rows")
    return 0 if len(table.shape) == 3 and not table.axis else len(shape) - 1


async def _score(op: pb.Score, context: RuleContext, table: ShardedValue, queries: Any) -> list[ShardedValue]:
    cx, dtype = context.host_context(), context.types[0].dtype
    # A bad query is refused here, whether or not any shard is then asked for a score.
    await context.run_on_host(
        lambda: query_batch(op, cx, cx.upload(queries.array), dtype), queries.array.nbytes
    )
    own = [queries] * len(table.parts)
    if len(table.shape) == 3 and not table.axis:
        own = await partition(context.host, context.partitioning, queries, 0)
    return context.map_shards(lambda shard: context.apply_same_op(table.parts[shard], own[shard]))


ELEMENTWISE = ShardingRule(_elementwise_axis, _elementwise)
CHECKED_ELEMENTWISE = ShardingRule(_elementwise_axis, _checked_elementwise)
FULL = ShardingRule(_full_axis, _full)
SCORE = ShardingRule(_score_axis, _score)
