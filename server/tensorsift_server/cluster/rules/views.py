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
from tensorsift_server.ir.types import MAX_BYTES, Extent, Extents, Symbol, Type, differ, product
from tensorsift_server.ops import slice as slicing
from tensorsift_server.ops import transpose


def _sharded_item(op: pb.Slice, x: Any, *bounds: Extent) -> tuple[list[slicing.Item], int, int]:
    """The subscripts, the position of the sharded axis's subscript, and that axis's index in the result."""
    items = slicing.items_of(op, x, *bounds)
    position = [position for position, item in enumerate(items) if item is not None][x.axis]
    return items, position, sum(not isinstance(item, int) for item in items[:position])


def _slice_axis(op: pb.Slice, shape: Extents, x: OperandSpec, *bounds: Extent) -> int | None:
    """The answer must be the same before the bounds are computed, so it takes them all as unknown."""
    items, position, axis = _sharded_item(op, x, *[Symbol(0)] * len(bounds))
    return axis if items[position] in (slicing.WHOLE, slice(0, None, 1)) else None


async def _slice(
    op: pb.Slice, context: RuleContext, x: ShardedValue, *bounds: int
) -> Sequence[ShardedValue | Expr]:
    """Slice each part. If the sharded axis is cut too, the shards slice the other axes before the fetch."""
    items, position, axis = _sharded_item(op, x, *bounds)
    if context.axis is not None:
        message = pb.Slice(subscripts=map(_subscript, items))
        return context.map_shards(lambda shard: context.apply("slice", message, x.parts[shard]))
    subscript: Any = items[position]
    items[position] = slicing.WHOLE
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


async def _truncate(op: pb.Slice, context: RuleContext, x: ShardedValue, *bounds: int) -> list[ShardedValue]:
    """Keep the first rows of each part. A shard that loses none keeps its part, and skips the commit."""
    counters.count("cluster.slice.truncated")

    def kept(shard: int) -> list[Expr]:
        count = context.local_shape(shard)[0]
        if count == context.partitioning.row_count(shard, x.extent):
            return [x.parts[shard]]
        return context.apply(
            "slice", pb.Slice(subscripts=[pb.Subscript(range={"stop": count})]), x.parts[shard]
        )

    return context.map_shards(kept)


def _subscript(item: slicing.Item) -> pb.Subscript:
    if isinstance(item, slice):
        # A bound may be a uint64.
        start, stop = (end and min(end, MAX_BYTES) for end in (item.start, item.stop))
        return pb.Subscript(range=pb.Range(start=start, stop=stop, step=item.step))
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
#: In place of SLICE, for the first rows of a tensor that are stored under its name.
TRUNCATE = ShardingRule(lambda *_: 0, _truncate)
RESHAPE = ShardingRule(_reshape_axis, _reshape)
TRANSPOSE = ShardingRule(_transpose_axis, _transpose)
