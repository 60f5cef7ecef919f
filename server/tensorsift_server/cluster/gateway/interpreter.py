"""The gateway's interpreter of a plan that involves the shards."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from tensorsift import Error, InvalidArgument
from tensorsift._shared.dtypes import Array
from tensorsift_server.cluster.expr import Constant, Expr, OpNode, ShardedValue
from tensorsift_server.cluster.gateway.sharding import (
    ATTRIBUTE_ROLES,
    PlanSharding,
    check_storable,
    operand_specs,
)
from tensorsift_server.cluster.gateway.transaction import ShardTransaction
from tensorsift_server.cluster.rules.rule import RuleContext, ShardingRule, partition
from tensorsift_server.device.device import Device
from tensorsift_server.errors import site_of
from tensorsift_server.ir.types import Type
from tensorsift_server.plan.inference import infer_types
from tensorsift_server.plan.program import Write
from tensorsift_server.plan.steps import Step


class ShardedInterpreter:
    """Runs each node that has a sharding rule, and turns the others into lazy expressions.

    `compute` evaluates expressions on the gateway when a rule needs their values. The rest are left in
    `values`, for the coordinator to run last.
    """

    def __init__(
        self,
        sources: Mapping[int, ShardedValue | Expr],
        shard_txn: ShardTransaction,
        host: Device,
        compute: Callable[[Sequence[Expr]], Awaitable[list[Array]]],
    ) -> None:
        #: The value of each live slot.
        self.values = dict(sources)
        self._shard_txn, self._host, self._compute = shard_txn, host, compute

    async def run(self, steps: Sequence[Step], sharding: PlanSharding, literals: set[int]) -> None:
        """Interpret steps of the plan, in order. `literals` has the slots that are literals."""
        for step in steps:
            node, rule = step.node, sharding.rules.get(step.node.position)
            if rule:
                await self._materialise(step.operands)
            operands: list[Any] = [None if slot is None else self.values[slot] for slot in step.operands]
            for position in step.numbers:  # The other literals have been given their dtypes.
                if step.operands[position] in literals:
                    operands[position] = Constant(operands[position].array, literal=True)
            if rule:
                results = await self._run_rule(step, rule, operands)
            else:
                results = OpNode(node.op, node.message, operands, node).results()
            self.values.update(zip(node.outputs, results, strict=True))
            for slot in step.frees:
                self.values.pop(slot, None)

    async def value_to_store(self, write: Write, rank: int) -> ShardedValue | Expr:
        """The value of a write. An unsharded one is partitioned if the write asks, unless it is a scalar."""
        value = self.values[write.slot]
        if isinstance(value, ShardedValue):
            check_storable(write.name, value.axis)
        elif write.sharded and rank:
            if not isinstance(value, Constant):
                (value,) = map(Constant, await self._compute([value]))
            parts = await partition(self._host, self._shard_txn.partitioning, value, 0)
            return ShardedValue(value.dtype, value.shape, 0, parts)
        return value

    async def _materialise(self, slots: Sequence[int | None]) -> None:
        """Compute the lazy expressions in these slots, since a rule takes only arrays and sharded values."""
        values: dict[Any, Any] = self.values
        lazy = {
            slot: values[slot]
            for slot in slots
            if not isinstance(values.get(slot), Constant | ShardedValue | None)
        }
        if lazy:
            values.update(zip(lazy, map(Constant, await self._compute(list(lazy.values()))), strict=True))

    async def _run_rule(
        self, step: Step, rule: ShardingRule, operands: list[Any]
    ) -> Sequence[ShardedValue | Expr]:
        """Infer the step's types and sharded axis from the real extents, and run its rule."""
        node = step.node
        axes = [operand and operand.axis for operand in operands]
        given = list(operands)
        for position in step.numbers:
            if node.roles[position] in ATTRIBUTE_ROLES:
                given[position] = operands[position] = operands[position].array.item()
            else:
                given[position] = Type(step.given[position].dtype, ())
        try:
            types = infer_types(node, given)
            axis = rule.infer_axis(node.message, types[0].shape, *operand_specs(node, given, axes))
            context = RuleContext(node, types, axis, self._shard_txn, self._host, self._compute)
            return await rule.run(node.message, context, *operands)
        except Error as error:
            is_about_node = isinstance(error, InvalidArgument) or error.reason == "NO_SHARDED_FORM"
            raise (node.locate(error) if is_about_node and not site_of(error) else error) from None
