"""Rules for `cond_take` and `nonzero`: each shard selects, and the gateway merges in global order."""

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import DType, fold
from tensorsift_server.cluster.expr import Constant, Expr, ShardedValue
from tensorsift_server.cluster.rules.elementwise import align_operands, shared_axis
from tensorsift_server.cluster.rules.rule import (
    POSITION_BYTES,
    Operand,
    OperandSpec,
    RuleContext,
    ShardingRule,
)
from tensorsift_server.ir.types import Extents


def _infer_axis(op: object, shape: Extents, x: OperandSpec, *mask: OperandSpec) -> None:
    """Check that the operands' sharded axes agree. The results always come to the gateway."""
    shared_axis(x.shape, x, *mask)


async def _cond_take(op: pb.CondTake, context: RuleContext, x: Operand, mask: Operand) -> list[Expr]:
    axis, partitioning = shared_axis(x.shape, x, mask), context.partitioning
    parts, (_, extent, inner) = await align_operands(context, x.shape, axis, x, mask), fold(x.shape, axis)
    fetched = await context.shards.fetch(
        {
            shard: context.apply("cond_take", pb.CondTake(), *parts[shard])
            for shard in partitioning.shards_holding(extent)
        }
    )
    count = sum(len(taken) for taken, _ in fetched.values())
    values, indices = (context.empty(result_type.dtype, (count,)) for result_type in context.types)

    def global_indices(shard: int, local: Array) -> Array:
        """Convert flat indices into the shard's part to flat indices into the whole tensor."""
        line, within = np.divmod(local, inner)
        plane, row = np.divmod(line, partitioning.row_count(shard, extent))
        flat: Array = (plane * extent + partitioning.global_rows(shard, row)) * inner + within
        return flat

    def merge() -> None:
        flat = np.concatenate([global_indices(shard, local) for shard, (_, local) in fetched.items()])
        order = _merge_order(flat)
        values[:], indices[:] = np.concatenate([taken for taken, _ in fetched.values()])[order], flat[order]

    if count:
        await context.run_on_host(merge, count * POSITION_BYTES)
    return [Constant(values), Constant(indices)]


async def _nonzero(op: pb.NonZero, context: RuleContext, x: ShardedValue) -> list[Expr]:
    return [Constant(await fetch_nonzero(context, x, context.types[0].dtype, op.tolerance))]


async def fetch_nonzero(context: RuleContext, x: ShardedValue, dtype: DType, tolerance: float = 0) -> Array:
    """Compute `nonzero(x)` on the shards, and merge the coordinates on the gateway."""
    message = pb.NonZero(tolerance=tolerance)
    fetched = await context.fetch_from_holders(x, lambda part: context.apply("nonzero", message, part))
    count = sum(local.shape[1] for (local,) in fetched.values())
    out = context.empty(dtype, (len(x.shape), count))

    def merge() -> None:
        for shard, (local,) in fetched.items():
            local[x.axis] = context.partitioning.global_rows(shard, local[x.axis])
        joined = np.concatenate([local for (local,) in fetched.values()], 1)
        leading = slice(x.axis + 1)
        out[:] = joined[:, _merge_order(np.ravel_multi_index(tuple(joined[leading]), x.shape[leading]))]

    if count:
        await context.run_on_host(merge, count * (POSITION_BYTES + 16 * len(x.shape)))
    return out


def _merge_order(keys: Array) -> Array:
    """The permutation that sorts `keys`, a few sorted runs, which NumPy's stable sort finds and merges."""
    return np.argsort(keys, kind="stable")


COND_TAKE = ShardingRule(_infer_axis, _cond_take, "merged from what each shard picks")
NONZERO = ShardingRule(_infer_axis, _nonzero, COND_TAKE.merge_text)
