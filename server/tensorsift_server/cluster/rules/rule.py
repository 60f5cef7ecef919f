"""The interface of a sharding rule, and the context in which one runs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from tensorsift import Unimplemented
from tensorsift._shared.dtypes import Array
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import DType, Shape
from tensorsift_server.cluster.expr import Constant, Expr, OpNode, ShardedValue
from tensorsift_server.cluster.partitioning import Partitioning
from tensorsift_server.device.allocator import Lease
from tensorsift_server.device.device import Device
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.dtypes import array_of
from tensorsift_server.ir.types import Extents
from tensorsift_server.ops import OPS
from tensorsift_server.plan.program import Node

_Result = TypeVar("_Result")

#: The gateway's scratch memory for routing, sorting or renumbering one index. It also estimates the time.
POSITION_BYTES = 96

Operand: TypeAlias = Constant | ShardedValue


class OperandSpec(NamedTuple):
    """An operand's type and sharded axis, which are all that `ShardingRule.infer_axis` depends on."""

    dtype: DType
    shape: Extents
    #: The sharded axis, or None if the operand is on the gateway.
    axis: int | None


class ShardingRule(NamedTuple):
    """How an op's work is split between the shards and the gateway.

    Both functions take the op's operands last, with counts and axes as Python ints.
    """

    #: `(op, first result's shape, *operand specs) -> int | None`: the results' sharded axis, or None if
    #: they come to the gateway. It raises `no_rule_error` for what the rule does not cover. It is called
    #: before anything runs, when extents may be symbols, and again with the real extents.
    infer_axis: Callable[..., int | None]
    #: `(op, context, *operands) -> results`, each a `ShardedValue` or an expression for the gateway.
    run: Callable[..., Awaitable[Sequence[ShardedValue | Expr]]]
    #: How `explain` describes the node when its results come to the gateway.
    merge_text: str = ""


def no_rule_error(what: str, advice: str) -> Unimplemented:
    """The error for a use of a sharded operand that no rule covers."""
    return Unimplemented("NO_SHARDED_FORM", f"{what} has no sharded form; {advice}")


def require_unsharded(**operands: OperandSpec | None) -> None:
    for name, operand in operands.items():
        if operand and operand.axis is not None:
            raise no_rule_error(
                f"a call in which {name} is sharded", f"select {name} from it first, or store it whole"
            )


class ShardReader(Protocol):
    """What a rule needs of the call's transaction with the shards."""

    partitioning: Partitioning

    async def fetch(self, outputs: Mapping[int, Sequence[Expr]]) -> dict[int, list[Array]]:
        """Compute each shard's expressions on that shard, and return the arrays by shard."""


@dataclass(slots=True)
class RuleContext:
    """What a rule uses to run one node: the node's result types, the shards and the gateway's CPU."""

    node: Node
    #: The results' types and their sharded axis, inferred from the real operands.
    types: Any
    axis: Any
    shards: ShardReader
    host: Device
    #: Computes expressions on the gateway.
    compute: Callable[[Sequence[Expr]], Awaitable[list[Array]]]
    _charges: list[Lease] = field(default_factory=list)

    @property
    def partitioning(self) -> Partitioning:
        return self.shards.partitioning

    @property
    def shape(self) -> Shape:
        shape: Shape = self.types[0].shape
        return shape

    def host_context(self) -> Context:
        return Context(self.host.backend, self.host.memory, self.host.memory)

    def empty(self, dtype: DType, shape: Shape) -> Array:
        return array_of(self.host.memory.empty(dtype, shape))

    async def run_on_host(self, job: Callable[[], _Result], nbytes: int) -> _Result:
        """Run NumPy code that takes about this much memory, which the budget counts while the node runs."""
        self._charges.append(self.host.memory.charge(nbytes))
        return await self.host.run(job, nbytes)

    def apply(self, name: str, message: Any, *operands: Expr | None) -> list[Expr]:
        """Build the lazy results of the op called `name`."""
        return OpNode(OPS[name], message, operands, self.node).results()

    def apply_same_op(self, *operands: Expr | None) -> list[Expr]:
        """Build the lazy results of the node's own op, on other operands."""
        return self.apply(self.node.op.name, self.node.message, *operands)

    def map_shards(self, results: Callable[[int], Sequence[Expr]]) -> list[ShardedValue]:
        """The node's sharded results, whose parts are `results(shard)` for each shard."""
        by_result = zip(*map(results, range(self.partitioning.shard_count)), strict=True)
        return [
            ShardedValue(result_type.dtype, result_type.shape, self.axis, parts)
            for result_type, parts in zip(self.types, by_result, strict=True)
        ]

    def local_shape(self, shard: int) -> Shape:
        """The shape of the shard's part of the result."""
        return with_extents(self.shape, self.axis, self.partitioning.row_count(shard, self.shape[self.axis]))

    async def operand_parts(self, x: Operand | None, from_end: int, extent: int) -> Sequence[Any]:
        """Each shard's part of an operand, to match a sharded axis of length `extent`.

        `from_end` is that axis, as a negative index. Every shard gets the whole of an operand that is
        broadcast along it.
        """
        if isinstance(x, ShardedValue):
            return x.parts
        if x is None or len(x.shape) < -from_end or x.shape[from_end] != extent:
            return [x] * self.partitioning.shard_count
        return await partition(self.host, self.partitioning, x, from_end)

    async def fetch_from_holders(
        self, x: ShardedValue, results: Callable[[Expr], Sequence[Expr]]
    ) -> dict[int, list[Array]]:
        """Fetch `results(part)` from each shard that holds any of `x`."""
        holders = self.partitioning.shards_holding(x.extent)
        return await self.shards.fetch({shard: results(x.parts[shard]) for shard in holders})

    async def part_shapes(self, x: ShardedValue) -> dict[int, Shape]:
        """Compute `x` on every shard that holds any of it, and fetch none of its elements.

        That raises any error in computing `x`. Returns the shape of each part, with 0 for the sharded axis.
        """
        no_elements = [pb.Subscript(range={})] * x.axis + [pb.Subscript(range={"stop": 0})]
        message = pb.Slice(subscripts=no_elements)
        fetched = await self.fetch_from_holders(x, lambda part: self.apply("slice", message, part))
        return {shard: empty.shape for shard, (empty,) in fetched.items()}


async def partition(
    host: Device, partitioning: Partitioning, x: Constant, axis: int, first_row: int = 0
) -> list[Constant]:
    """Split `x` along `axis` into a part for each shard. Its first position is global row `first_row`."""
    extent = x.shape[axis]

    def part_of(shard: int) -> Constant:
        count = partitioning.row_count(shard, first_row + extent) - partitioning.row_count(shard, first_row)
        out = array_of(host.memory.empty(x.dtype, with_extents(x.shape, axis, count)))
        if out.size:
            _charge = host.memory.charge(count * POSITION_BYTES)
            rows = partitioning.rows(shard, first_row, first_row + extent) - first_row
            np.take(x.array, rows, axis, out, mode="clip")  # The other modes copy through a buffer.
        return Constant(out)

    return await host.run(lambda: list(map(part_of, range(partitioning.shard_count))), x.array.nbytes)


def with_extents(shape: Shape, axis: int, *extents: int) -> Shape:
    """`shape`, with `extents` in place of the extent of `axis`."""
    axis %= len(shape)
    return (*shape[:axis], *extents, *shape[axis + 1 :])
