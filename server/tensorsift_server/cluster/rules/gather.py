"""Gathers. Each index goes to the shard that holds its row, and to no other."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import INT64, fold
from tensorsift_server.cluster.expr import Constant, Expr, ShardedValue
from tensorsift_server.cluster.rules.compact import coordinates
from tensorsift_server.cluster.rules.rule import (
    POSITION_BYTES,
    Operand,
    Placed,
    RuleContext,
    ShardingRule,
    refusal,
    replaced,
    require_whole,
)
from tensorsift_server.ir.types import Extents, Type
from tensorsift_server.ops import _indexing, embedding_bag
from tensorsift_server.ops.gather import is_mask

_LARGEST_INDEX = np.iinfo(np.int64).max


def _widened(indices: Array) -> Array:
    """As int64. Saturating keeps one that is out of bounds so."""
    return (np.minimum(indices, _LARGEST_INDEX) if indices.dtype == np.uint64 else indices).astype(np.int64)


async def checked(site: RuleContext, indices: Constant, x: ShardedValue, axes: range) -> Array:
    """`indices` as `[count, len(axes)]` coordinates along those axes of `x`, counted from the front."""

    def check() -> Array:
        extents = np.array([x.shape[axis] for axis in axes], np.int64)
        count = indices.array.size // len(axes) if axes else math.prod(indices.shape[:-1])
        found = _widened(indices.array.reshape(count, len(axes)))
        if (bad := (found < -extents) | (found >= extents)).any():
            cx, position = site.context(), int(bad.argmax())
            raise _indexing.out_of_bounds(
                cx, cx.upload(indices.array), position, x.shape, axes[position % len(axes)]
            )
        return np.where(found < 0, found + extents, found)

    return await site.work(check, indices.array.size * POSITION_BYTES)


async def fetch_rows(site: RuleContext, x: ShardedValue, rows: Array) -> Array:
    """`x` at these positions of its sharded axis, which are in bounds."""
    out = site.empty(x.dtype, replaced(x.shape, x.axis, len(rows)))
    if out.size:
        routes = await site.work(lambda: site.layout.route(rows), len(rows) * POSITION_BYTES)
        message = pb.Gather(axis=x.axis)
        gathers = {
            shard: site.apply("gather", message, x.parts[shard], Constant(local), None, None)
            for shard, (_, local) in routes.items()
        }
        await _collect(site, gathers, routes, out.reshape(fold(out.shape, x.axis)))
    return out


async def _collect(site: RuleContext, gathers: dict[int, list[Expr]], routes: Any, out: Array) -> None:
    """Put each shard's slices in their places along the middle axis of `out`."""
    found = await site.visit.fetch(gathers)

    def arrange() -> None:
        for shard, (slices,) in found.items():
            out[:, routes[shard][0]] = slices.reshape(len(out), -1, out.shape[2])

    await site.host.run(arrange, out.nbytes)


def _place_gather(
    op: pb.Gather, shape: Extents, x: Placed, indices: Placed, given: int | None, fill: object
) -> int | None:
    axis = (op.axis if given is None else given) % len(x.shape)
    if is_mask(op, indices):
        if x.axis is not None and not axis <= x.axis < axis + len(indices.shape):
            raise refusal("a mask of other axes than the sharded one", "gather at the result of nonzero")
        if len(indices.shape) > 1 and axis:
            raise refusal("a mask of several axes after the first", "transpose those axes to the front")
        return None
    if x.axis is None:
        assert indices.axis is not None
        return axis + indices.axis
    require_whole(indices=indices)
    return None if axis == x.axis else x.axis if x.axis < axis else x.axis + len(indices.shape) - 1


async def _gather(
    op: pb.Gather, site: RuleContext, x: Any, indices: Any, given: int | None, fill: Constant | None
) -> Sequence[ShardedValue | Expr]:
    axis = (op.axis if given is None else given) % len(x.shape)
    message = pb.Gather(axis=axis)
    if is_mask(op, indices):
        return await _masked(site, x, indices, axis)
    if isinstance(indices, ShardedValue):  # A look-up in a table of the gateway's, which every shard is sent.
        (out,) = site.on_each(
            lambda shard: site.apply("gather", message, x, indices.parts[shard], None, fill)
        )
        if fill is None:
            await site.shapes(out)
        return [out]
    if fill is None:
        rows = (await checked(site, indices, x, range(axis, axis + 1))).reshape(-1)
    if site.axis is not None:
        return site.on_each(lambda shard: site.apply("gather", message, x.parts[shard], indices, None, fill))
    if fill is None:
        return [Constant((await fetch_rows(site, x, rows)).reshape(site.shape))]

    def split() -> tuple[Array, Array]:
        """The rows in bounds, and for each index its place among them, or one past their end."""
        wide = _widened(indices.array.reshape(-1))
        inside = (wide >= -x.extent) & (wide < x.extent)
        places = np.where(inside, inside.cumsum() - 1, _LARGEST_INDEX)
        return wide[inside] % max(x.extent, 1), places.reshape(indices.shape)

    rows, places = await site.work(split, indices.array.size * POSITION_BYTES)
    return site.apply(
        "gather", message, Constant(await fetch_rows(site, x, rows)), Constant(places), None, fill
    )


async def _masked(site: RuleContext, x: Operand, mask: Operand, axis: int) -> Sequence[ShardedValue | Expr]:
    """`x` at the mask's coordinates. A mask of several axes starts at the first."""
    if isinstance(mask, ShardedValue):
        found = await coordinates(site, mask, INT64)
    else:
        found = await site.work(
            lambda: np.array(mask.array.nonzero()), mask.array.size * 16 * mask.array.ndim
        )
    if len(found) == 1:
        if isinstance(x, ShardedValue):
            return [Constant(await fetch_rows(site, x, found[0]))]
        return site.apply("gather", pb.Gather(axis=axis), x, Constant(found[0]), None, None)
    points = Constant(np.ascontiguousarray(found.T))
    if not isinstance(x, ShardedValue):
        return site.apply("gather_nd", pb.GatherNd(), x, points)
    site.types = [Type(x.dtype, (found.shape[1], *x.shape[len(found) :]))]
    return await _gather_nd(pb.GatherNd(), site, x, points)


def _place_gather_nd(op: pb.GatherNd, shape: Extents, x: Any, indices: Any) -> int | None:
    require_whole(indices=indices)
    indexed = op.batch_dims + indices.shape[-1]
    return None if x.axis < indexed else len(indices.shape) - 1 + x.axis - indexed


async def _gather_nd(
    op: pb.GatherNd, site: RuleContext, x: ShardedValue, indices: Constant
) -> Sequence[ShardedValue | Expr]:
    batch, indexed = op.batch_dims, op.batch_dims + indices.shape[-1]
    given = await checked(site, indices, x, range(batch, indexed))
    if site.axis is not None:
        return site.on_each(lambda shard: site.apply_same_op(x.parts[shard], indices))
    out = site.empty(x.dtype, site.shape)
    if not out.size:
        return [Constant(out)]

    def route() -> tuple[Array, dict[int, tuple[Array, Array]]]:
        """Coordinates that start with those of the batch, so that the sharded one is among them."""
        batches = np.arange(len(given)) // math.prod(indices.shape[batch:-1])
        coordinates = (
            np.column_stack([*np.unravel_index(batches, x.shape[:batch]), given]) if batch else given
        )
        routes = site.layout.route(coordinates[:, x.axis])
        for places, local in routes.values():
            coordinates[places, x.axis] = local
        return coordinates, routes

    coordinates, routes = await site.work(route, len(given) * indexed * POSITION_BYTES)
    gathers = {
        shard: site.apply("gather_nd", pb.GatherNd(), x.parts[shard], Constant(coordinates[places]))
        for shard, (places, _) in routes.items()
    }
    await _collect(site, gathers, routes, out.reshape(1, len(given), -1))
    return [Constant(out)]


def _place_pool(
    op: object, shape: Extents, table: Placed, indices: Placed, offsets: Placed, weights: Placed | None
) -> None:
    require_whole(indices=indices, offsets=offsets, weights=weights)
    if table.axis:
        raise refusal("pooling a table that is sharded by its columns", "shard it by its rows")


async def _pool(
    op: pb.EmbeddingBag, site: RuleContext, table: ShardedValue, indices: Constant, *others: Constant | None
) -> list[Expr]:
    """Sums of the shards' partial sums would round differently, so the rows themselves are fetched."""

    def distinct_rows() -> tuple[Array, Array]:
        """The rows, and for each index its place among them, or -1 for padding."""
        rows, padding = _widened(indices.array), embedding_bag.padding_of(op)
        pooled = np.ones(len(rows), bool) if padding is None else rows != padding
        if (bad := pooled & ((rows < 0) | (rows >= table.extent))).any():
            cx = site.context()
            raise embedding_bag.bad_index(cx, cx.upload(indices.array), int(bad.argmax()), table.extent)
        places = np.full(len(rows), -1)
        distinct, places[pooled] = np.unique(rows[pooled], return_inverse=True)
        return distinct, places

    distinct, places = await site.work(distinct_rows, indices.array.size * POSITION_BYTES)
    message, fetched = pb.EmbeddingBag(mode=op.mode, padding_idx=-1), await fetch_rows(site, table, distinct)
    return site.apply("embedding_bag", message, Constant(fetched), Constant(places), *others)


GATHER = ShardingRule(_place_gather, _gather, "fetched from the shards that hold its rows")
GATHER_ND = ShardingRule(_place_gather_nd, _gather_nd, GATHER.merge)
EMBEDDING_BAG = ShardingRule(
    _place_pool, _pool, "pooled from the distinct rows, which are fetched from the shards"
)
