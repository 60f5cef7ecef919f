"""`topk`. Along the sharded axis, each shard sends its own best k, and the gateway ranks those."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import DType
from tensorsift_server.cluster.expr import Constant, Expr, ShardedValue
from tensorsift_server.cluster.rules.elementwise import aligned, shared_axis
from tensorsift_server.cluster.rules.rule import (
    POSITION_BYTES,
    Operand,
    Placed,
    RuleContext,
    ShardingRule,
    replaced,
)
from tensorsift_server.ir.dtypes import NUMPY_DTYPE, integer_range
from tensorsift_server.ir.types import Extents
from tensorsift_server.ops import topk

_NO_INDEX = np.iinfo(np.int64).max


def _place(
    op: pb.TopK, shape: Extents, x: Placed, k: object, axis: int | None, mask: Placed | None
) -> int | None:
    sharded = shared_axis(x.shape, x, mask)
    return None if sharded == topk.axis_of(op, axis) % len(shape) else sharded


async def _run(
    op: pb.TopK,
    site: RuleContext,
    x: Operand,
    given_k: int | None,
    given_axis: int | None,
    mask: Operand | None,
) -> Sequence[ShardedValue | Expr]:
    k, axis = op.k if given_k is None else given_k, topk.axis_of(op, given_axis) % len(x.shape)
    sharded = shared_axis(x.shape, x, mask)
    shares = await aligned(site, x.shape, sharded, x, mask)

    def ranked(k: int, index_dtype: Any, x: Expr, mask: Expr | None) -> list[Expr]:
        message = pb.TopK(k=min(k, _NO_INDEX), axis=axis, smallest=op.smallest, index_dtype=index_dtype)
        return site.apply("topk", message, x, None, None, mask)

    if axis != sharded:
        results = site.on_each(lambda shard: ranked(k, op.index_dtype, *shares[shard]))
        return results if mask is None else await _evened(op, site, results, axis)

    extent = x.shape[axis]
    found = await site.visit.fetch(
        {
            shard: ranked(min(k, site.layout.count(shard, extent)), None, *shares[shard])
            for shard in site.layout.holders(extent)
        }
    )
    nothing = replaced(x.shape, axis, 0)
    found = found or {0: [np.empty(nothing, NUMPY_DTYPE[x.dtype]), np.empty(nothing, np.int64)]}
    count = sum(values.size for values, _ in found.values())
    values, rows = await site.work(lambda: _in_row_order(site, found, axis), count * POSITION_BYTES)
    real = None if mask is None else Constant(rows != _NO_INDEX)
    best, places = await site.compute(ranked(k, None, Constant(values), real))
    indices = site.empty(site.types[1].dtype, best.shape)

    def renumber() -> None:
        padding = places == _NO_INDEX
        chosen = np.take_along_axis(rows, np.where(padding, 0, places), axis)
        indices[...] = np.where(padding, np.iinfo(indices.dtype).max, chosen)

    await site.work(renumber, places.size * POSITION_BYTES)
    return [Constant(best), Constant(indices)]


def _in_row_order(site: RuleContext, found: dict[int, list[Array]], axis: int) -> tuple[Array, Array]:
    """The candidates and their global rows. In that order, ties among them go to the lower row."""
    values = np.concatenate([values for values, _ in found.values()], axis)
    rows = np.concatenate(
        [
            np.where(local == _NO_INDEX, local, site.layout.global_rows(shard, local))
            for shard, (_, local) in found.items()
        ],
        axis,
    )
    order = np.argsort(rows, axis)
    return np.take_along_axis(values, order, axis), np.take_along_axis(rows, order, axis)


async def _evened(
    op: pb.TopK, site: RuleContext, results: list[ShardedValue], axis: int
) -> list[ShardedValue]:
    """Under a mask, a shard's results are as long as its own fullest row. Pad them to the longest of all."""
    lengths = {shard: shape[axis] for shard, shape in (await site.shapes(results[0])).items()}
    longest = max(lengths.values(), default=0)
    for out, largest in zip(results, (op.smallest, True), strict=True):
        out.shape, padding = replaced(out.shape, axis, longest), Constant(_extreme(out.dtype, largest))
        parts = out.parts = list(out.parts)
        for shard in range(site.layout.shards):
            if short := longest - lengths.get(shard, 0):
                shape = replaced(
                    replaced(out.shape, axis, short), out.axis, site.layout.count(shard, out.extent)
                )
                (filler,) = site.apply("full", pb.Full(shape=shape), padding)
                (parts[shard],) = site.apply("concat", pb.Concat(axis=axis), parts[shard], filler)
    return results


def _extreme(dtype: DType, largest: bool) -> Array:
    return np.array(
        ((-np.inf, np.inf) if dtype.is_float else integer_range(dtype))[largest], NUMPY_DTYPE[dtype]
    )


TOPK = ShardingRule(_place, _run, "merged from each shard's best")
