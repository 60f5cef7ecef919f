"""Slices, reshapes and transposes. They stay on the shards for as long as the sharded axis stays whole."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_server.cluster.expr import Constant, Expr, ShardedValue
from tensorsift_server.cluster.rules.gather import fetch_rows
from tensorsift_server.cluster.rules.rule import POSITION_BYTES, Placed, RuleContext, ShardingRule, refusal
from tensorsift_server.ir.types import Extents, Type, differ, product
from tensorsift_server.ops import slice as slicing
from tensorsift_server.ops import transpose

_WHOLE = slice(None, None, 1)


def _sharded_item(op: pb.Slice, x: Any) -> tuple[list[slicing.Item], int, int]:
    """The subscripts, which of them is for the sharded axis, and where that axis ends up."""
    items = slicing.items_of(op, x)
    at = [at for at, item in enumerate(items) if item is not None][x.axis]
    return items, at, sum(not isinstance(item, int) for item in items[:at])


def _place_slice(op: pb.Slice, shape: Extents, x: Placed) -> int | None:
    items, at, axis = _sharded_item(op, x)
    return axis if items[at] in (_WHOLE, slice(0, None, 1)) else None


async def _slice(op: pb.Slice, site: RuleContext, x: ShardedValue) -> Sequence[ShardedValue | Expr]:
    if site.axis is not None:
        return site.on_each(lambda shard: site.apply_same_op(x.parts[shard]))
    items, at, axis = _sharded_item(op, x)
    chosen: Any = items[at]
    items[at] = _WHOLE
    others = pb.Slice(subscripts=map(_subscript, items))
    shape: Any = slicing.infer(others, Type(x.dtype, x.shape)).shape
    narrowed = ShardedValue(x.dtype, shape, axis, [site.apply("slice", others, part)[0] for part in x.parts])
    rows = range(x.extent)[chosen] if isinstance(chosen, slice) else range(x.extent)[chosen:][:1]
    step = rows.step if len(rows) > 1 else 1
    listed = await site.work(lambda: rows.start + step * np.arange(len(rows)), len(rows) * POSITION_BYTES)
    return [Constant((await fetch_rows(site, narrowed, listed)).reshape(site.shape))]


def _subscript(item: slicing.Item) -> pb.Subscript:
    if isinstance(item, slice):
        return pb.Subscript(range=pb.Range(start=item.start, stop=item.stop, step=item.step))
    return pb.Subscript(new_axis=True) if item is None else pb.Subscript(index=item)


def _place_reshape(op: pb.Reshape, shape: Extents, x: Any) -> int:
    outer = product(x.shape[: x.axis])
    for axis, extent in enumerate(shape):
        if not differ(extent, x.shape[x.axis]) and not differ(product(shape[:axis]), outer):
            return axis
    raise refusal("a reshape that splits the sharded axis or merges it with another", "keep that axis")


async def _reshape(op: pb.Reshape, site: RuleContext, x: ShardedValue) -> list[ShardedValue]:
    return site.on_each(
        lambda shard: site.apply("reshape", pb.Reshape(shape=site.local_shape(shard)), x.parts[shard])
    )


def _place_transpose(op: pb.Transpose, shape: Extents, x: Any) -> int:
    return transpose.order_of(op, x).index(x.axis)


async def _transpose(op: pb.Transpose, site: RuleContext, x: ShardedValue) -> list[ShardedValue]:
    return site.on_each(lambda shard: site.apply_same_op(x.parts[shard]))


SLICE = ShardingRule(_place_slice, _slice, "fetched from the shards that hold its rows")
RESHAPE = ShardingRule(_place_reshape, _reshape)
TRANSPOSE = ShardingRule(_place_transpose, _transpose)
