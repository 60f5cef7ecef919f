"""Scatters and appends. A shard that gets no rows keeps its part, and is left out of the commit."""

import math
from typing import Any

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import INT64
from tensorsift_server.cluster.expr import Constant, Expr, ShardedValue
from tensorsift_server.cluster.rules.elementwise import aligned, shared_axis
from tensorsift_server.cluster.rules.gather import checked
from tensorsift_server.cluster.rules.rule import (
    POSITION_BYTES,
    Operand,
    Placed,
    RuleContext,
    ShardingRule,
    partition,
    refusal,
    require_whole,
)
from tensorsift_server.ir.types import Extents


def _place_scatter(op: pb.Scatter, shape: Extents, x: Placed, indices: Placed, updates: Placed) -> int:
    require_whole(indices=indices, updates=updates)
    if x.axis or op.axis % len(shape):
        raise refusal("a scatter off axis 0, or off the sharded axis,", "scatter whole rows, or use where")
    return 0


async def _scatter(
    op: pb.Scatter, site: RuleContext, x: ShardedValue, indices: Constant, updates: Constant
) -> list[ShardedValue]:
    """All the updates of a row go to one shard, in their order, so duplicates meet as on one server."""
    rows = (await checked(site, indices, x, range(1))).reshape(-1)
    rank = len(indices.shape) + len(x.shape) - 1
    padded = updates.array.reshape((1,) * (rank - len(updates.shape)) + updates.shape)
    each = padded.shape[len(indices.shape) :]

    def scattered(shard: int, places: Array, local: Array) -> Expr:
        own = site.empty(INT64, local.shape)
        own[:] = local
        if padded.size == math.prod(each):  # The same for every index.
            share = padded.reshape(each)
        else:
            share = site.empty(updates.dtype, (len(places), *each))
            share[:] = np.broadcast_to(padded, indices.shape + each)[np.unravel_index(places, indices.shape)]
        return site.apply_same_op(x.parts[shard], Constant(own), Constant(share))[0]

    def route() -> dict[int, Expr]:
        return {shard: scattered(shard, *route) for shard, route in site.layout.route(rows).items()}

    row_bytes = math.prod(each) * x.dtype.size
    changed = await site.work(route, len(rows) * (POSITION_BYTES + row_bytes))
    return site.on_each(lambda shard: [changed.get(shard, x.parts[shard])])


def _place_concat(op: pb.Concat, shape: Extents, first: Placed, *rest: Placed) -> int:
    axis = op.axis % len(shape)
    if any(one.axis == axis for one in rest):
        raise refusal("putting sharded rows after other rows", "only the first of the values may be sharded")
    if first.axis == axis:
        require_whole(**{f"values[{at}]": one for at, one in enumerate(rest, 1)})
        return axis
    return shared_axis(shape, first, *rest)


async def _concat(op: pb.Concat, site: RuleContext, first: Operand, *rest: Any) -> list[ShardedValue]:
    if op.axis % len(site.shape) != site.axis:
        shares = await aligned(site, site.shape, site.axis, first, *rest)
        return site.on_each(lambda shard: site.apply_same_op(*shares[shard]))
    assert isinstance(first, ShardedValue)
    added: list[list[Constant]] = [[] for _ in first.parts]
    extent = first.extent
    for value in rest:
        for own, share in zip(
            added, await partition(site.host, site.layout, value, site.axis, extent), strict=True
        ):
            own += [share] if share.shape[site.axis] else []
        extent += value.shape[site.axis]
    return site.on_each(
        lambda shard: (
            site.apply_same_op(first.parts[shard], *added[shard]) if added[shard] else [first.parts[shard]]
        )
    )


SCATTER = ShardingRule(_place_scatter, _scatter)
CONCAT = ShardingRule(_place_concat, _concat)
