"""`cond_take` and `nonzero`. Each shard sends what it has picked, and the gateway puts that in order."""

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import DType, fold
from tensorsift_server.cluster.expr import Constant, Expr, ShardedValue
from tensorsift_server.cluster.rules.elementwise import aligned, shared_axis
from tensorsift_server.cluster.rules.rule import POSITION_BYTES, Operand, Placed, RuleContext, ShardingRule
from tensorsift_server.ir.types import Extents


def _place(op: object, shape: Extents, x: Placed, *mask: Placed) -> None:
    shared_axis(x.shape, x, *mask)


async def _pick(op: pb.CondTake, site: RuleContext, x: Operand, mask: Operand) -> list[Expr]:
    axis, layout = shared_axis(x.shape, x, mask), site.layout
    shares, (_, extent, inner) = await aligned(site, x.shape, axis, x, mask), fold(x.shape, axis)
    found = await site.visit.fetch(
        {shard: site.apply("cond_take", pb.CondTake(), *shares[shard]) for shard in layout.holders(extent)}
    )
    count = sum(len(picked) for picked, _ in found.values())
    values, indices = (site.empty(one.dtype, (count,)) for one in site.types)

    def renumbered(shard: int, local: Array) -> Array:
        line, within = np.divmod(local, inner)
        plane, row = np.divmod(line, layout.count(shard, extent))
        flat: Array = (plane * extent + layout.global_rows(shard, row)) * inner + within
        return flat

    def merge() -> None:
        flat = np.concatenate([renumbered(shard, local) for shard, (_, local) in found.items()])
        order = _merged(flat)
        values[:], indices[:] = np.concatenate([picked for picked, _ in found.values()])[order], flat[order]

    if count:
        await site.work(merge, count * POSITION_BYTES)
    return [Constant(values), Constant(indices)]


async def _locate(op: pb.NonZero, site: RuleContext, x: ShardedValue) -> list[Expr]:
    return [Constant(await coordinates(site, x, site.types[0].dtype, op.tolerance))]


async def coordinates(site: RuleContext, x: ShardedValue, dtype: DType, tolerance: float = 0) -> Array:
    """`nonzero` of `x`, on the gateway."""
    message = pb.NonZero(tolerance=tolerance)
    found = await site.visit.fetch(
        {shard: site.apply("nonzero", message, x.parts[shard]) for shard in site.layout.holders(x.extent)}
    )
    count = sum(local.shape[1] for (local,) in found.values())
    out = site.empty(dtype, (len(x.shape), count))

    def merge() -> None:
        for shard, (local,) in found.items():
            local[x.axis] = site.layout.global_rows(shard, local[x.axis])
        joined = np.concatenate([local for (local,) in found.values()], 1)
        leading = slice(x.axis + 1)
        out[:] = joined[:, _merged(np.ravel_multi_index(tuple(joined[leading]), x.shape[leading]))]

    if count:
        await site.work(merge, count * (POSITION_BYTES + 16 * len(x.shape)))
    return out


def _merged(keys: Array) -> Array:
    """The order of keys that are a few sorted runs, which NumPy's stable sort finds and merges."""
    return np.argsort(keys, kind="stable")


COND_TAKE = ShardingRule(_place, _pick, "merged from what each shard picks")
NONZERO = ShardingRule(_place, _locate, COND_TAKE.merge)
