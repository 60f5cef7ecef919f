"""Rules for `index_of` and `isin`. If the keys are sharded, each shard searches its own, by its own index."""

from collections.abc import Sequence

import numpy as np

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.backend import NO_INDEX
from tensorsift_server.cluster.expr import Constant, Expr, ShardedValue
from tensorsift_server.cluster.rules.rule import (
    POSITION_BYTES,
    Operand,
    OperandSpec,
    RuleContext,
    ShardingRule,
    no_rule_error,
    require_unsharded,
)
from tensorsift_server.ir.types import Extents


def _index_of_axis(op: pb.IndexOf, shape: Extents, keys: OperandSpec, wanted: OperandSpec) -> int | None:
    if keys.axis or wanted.axis == len(shape):
        raise no_rule_error("a key whose integers are on different shards", "shard the keys by their rows")
    if keys.axis is not None:
        require_unsharded(wanted=wanted)
    return wanted.axis


async def _index_of(
    op: pb.IndexOf, context: RuleContext, keys: Operand, wanted: Operand
) -> Sequence[ShardedValue | Expr]:
    if isinstance(wanted, ShardedValue):
        return context.map_shards(lambda shard: context.apply_same_op(keys, wanted.parts[shard]))  # type: ignore[arg-type]
    assert isinstance(keys, ShardedValue)
    found = await context.fetch_from_holders(keys, lambda part: context.apply_same_op(part, wanted))
    out = context.empty(*context.types[0])

    def merge() -> None:
        out[...] = NO_INDEX
        for shard, (local,) in found.items():
            rows = context.partitioning.global_rows(shard, np.where(local == NO_INDEX, 0, local))
            np.minimum(out, rows, out=out, where=local != NO_INDEX)

    await context.run_on_host(merge, out.size * POSITION_BYTES)
    return [Constant(out)]


def _isin_axis(op: pb.IsIn, shape: Extents, x: OperandSpec, values: OperandSpec) -> int | None:
    if x.axis is not None:
        require_unsharded(values=values)
    return x.axis


async def _isin(
    op: pb.IsIn, context: RuleContext, x: Operand, values: Operand
) -> Sequence[ShardedValue | Expr]:
    if isinstance(x, ShardedValue):
        return context.map_shards(lambda shard: context.apply_same_op(x.parts[shard], values))  # type: ignore[arg-type]
    assert isinstance(values, ShardedValue)
    found = await context.fetch_from_holders(values, lambda part: context.apply_same_op(x, part))
    out = context.empty(*context.types[0])

    def merge() -> None:
        out[...] = False
        for (local,) in found.values():
            np.logical_or(out, local, out=out)

    await context.run_on_host(merge, out.size * len(found))
    return [Constant(out)]


INDEX_OF = ShardingRule(_index_of_axis, _index_of, "merged from what each shard finds")
ISIN = ShardingRule(_isin_axis, _isin, INDEX_OF.merge_text)
