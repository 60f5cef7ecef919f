"""Rules for `reduction`, `cumsum` and `size`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import FLOAT64
from tensorsift_server.cluster.expr import Constant, Expr, ShardedValue
from tensorsift_server.cluster.rules.rule import OperandSpec, RuleContext, ShardingRule, no_rule_error
from tensorsift_server.ir.dtypes import CODE
from tensorsift_server.ir.types import Extents
from tensorsift_server.ops.reduction import axes_of
from tensorsift_server.ops.size import size_of


def _reduction_axis(op: pb.Reduction, shape: Extents, x: Any) -> int | None:
    axes = axes_of(op, x)
    if x.axis in axes:
        return None
    return int(x.axis if op.keepdims else x.axis - sum(axis < x.axis for axis in axes))


async def _reduction(
    op: pb.Reduction, context: RuleContext, x: ShardedValue
) -> Sequence[ShardedValue | Expr]:
    """Over the sharded axis, each shard reduces its part, and the gateway reduces those results."""
    if context.axis is not None:
        return await _on_each_shard(op, context, x)
    if not x.extent:
        return context.apply_same_op(Constant(context.empty(x.dtype, x.shape)))
    axes = pb.Axes(axes=axes_of(op, x))
    partial = pb.Reduction(function=op.function, over=axes, keepdims=True)
    final = pb.Reduction(function=op.function, over=axes, keepdims=op.keepdims)
    if op.function == pb.REDUCTION_FUNCTION_SUM and x.dtype.is_float:  # It is still rounded only once.
        partial.dtype, final.dtype = CODE[FLOAT64], CODE[context.types[0].dtype]
    fetched = await context.fetch_from_holders(x, lambda part: context.apply("reduction", partial, part))
    parts = [Constant(fetched[shard][0]) for shard in sorted(fetched)]
    return context.apply("reduction", final, *context.apply("concat", pb.Concat(axis=x.axis), *parts))


def _cumsum_axis(op: pb.CumSum, shape: Extents, x: OperandSpec) -> int | None:
    if op.axis % len(shape) == x.axis:
        raise no_rule_error("cumsum along the sharded axis", "use it on rows that you select")
    return x.axis


async def _on_each_shard(op: object, context: RuleContext, x: ShardedValue) -> list[ShardedValue]:
    return context.map_shards(lambda shard: context.apply_same_op(x.parts[shard]))


async def _size(op: pb.Size, context: RuleContext, x: ShardedValue) -> list[Expr]:
    return [Constant(np.array(size_of(op, x.shape)))]


REDUCTION = ShardingRule(_reduction_axis, _reduction, "reduced from each shard's result")
CUMSUM = ShardingRule(_cumsum_axis, _on_each_shard)
SIZE = ShardingRule(lambda *_: None, _size, "from the tensor's shape")
