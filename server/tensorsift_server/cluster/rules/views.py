"""Rules for slices, reshapes and transposes. A result stays sharded if it keeps the whole sharded axis."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels import counters
from tensorsift_server.cluster.expr import Constant, Expr, ShardedValue
from tensorsift_server.cluster.rules.gather import fetch_rows
from tensorsift_server.cluster.rules.rule import (
    POSITION_BYTES,
    OperandSpec,
    RuleContext,
    ShardingRule,
    no_rule_error,
)
from tensorsift_server.ir.types import Extents, Type, differ, product
from tensorsift_server.ops import slice as slicing
from tensorsift_server.ops import transpose

_WHOLE = slice(None, None, 1)


def _sharded_item(op: pb.Slice, x: Any) -> tuple[list[slicing.Item], int, int]:
    """The subscripts, the position of the sharded axis's subscript, and that axis's index in the result."""
    items = slicing.items_of(op, x)
    position = [position for position, item in enumerate(items) if item is not None][x.axis]
    return items, position, sum(not isinstance(item, int) for item in items[:position])


def _slice_axis(op: pb.Slice, shape: Extents, x: OperandSpec) -> int | None:
    items, position, axis = _sharded_item(op, x)
    return axis if items[position] in (_WHOLE, slice(0, None, 1)) else None


async def _slice(op: pb.Slice, context: RuleContext, x: ShardedValue) -> Sequence[ShardedValue | Expr]:
    """Slice each part. If the sharded axis is cut too, the shards slice the other axes before the fetch."""
    if context.axis is not None:
        return context.map_shards(lambda shard: context.apply_same_op(x.parts[shard]))
    items, position, axis = _sharded_item(op, x)
    subscript: Any = items[position]
    items[position] = _WHOLE
    others = pb.Slice(subscripts=map(_subscript, items))
    shape: Any = slicing.infer(others, Type(x.dtype, x.shape)).shape
    if math.prod(shape) < math.prod(x.shape):
        counters.count("cluster.slice.pushdown")
    narrowed = ShardedValue(
        x.dtype, shape, axis, [context.apply("slice", others, part)[0] for part in x.parts]
    )
    rows = range(x.extent)[subscript] if isinstance(subscript, slice) else range(x.extent)[subscript:][:1]
    step = rows.step if len(rows) > 1 else 1
    row_array = await context.run_on_host(
        lambda: rows.start + step * np.arange(len(rows)), len(rows) * POSITION_BYTES
    )
    return [Constant((await fetch_rows(context, narrowed, row_array)).reshape(context.shape))]


def _subscript(item: slicing.Item) -> pb.Subscript:
    if isinstance(item, slice):
        return pb.Subscript(range=pb.Range(start=item.start, stop=item.stop, step=item.step))
    return pb.Subscript(new_axis=True) if item is None else pb.Subscript(index=item)


def _reshape_axis(op: pb.Reshape, shape: Extents, x: Any) -> int:
    outer = product(x.shape[: x.axis])
    for axis, extent in enumerate(shape):
        if not differ(extent, x.shape[x.axis]) and not differ(product(shape[:axis]), outer):
            return axis
    raise no_rule_error("a reshape that splits the sharded axis or merges it with another", "keep that axis")


async def _reshape(op: pb.Reshape, context: RuleContext, x: ShardedValue) -> list[ShardedValue]:
    return context.map_shards(
        lambda shard: context.apply("reshape", pb.Reshape(shape=context.local_shape(shard)), x.parts[shard])
    )


def _transpose_axis(op: pb.Transpose, shape: Extents, x: Any) -> int:
    return transpose.order_of(op, x).index(x.axis)


async def _transpose(op: pb.Transpose, context: RuleContext, x: ShardedValue) -> list[ShardedValue]:
    return context.map_shards(lambda shard: context.apply_same_op(x.parts[shard]))


SLICE = ShardingRule(_slice_axis, _slice, "fetched from the shards that hold its rows")
RESHAPE = ShardingRule(_reshape_axis, _reshape)
TRANSPOSE = ShardingRule(_transpose_axis, _transpose)
