"""Runs the nodes of a plan that involve the shards. The others become terms, for the gateway to run last."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from tensorsift import Error, InvalidArgument
from tensorsift._shared.dtypes import Array
from tensorsift_server.cluster.expr import Constant, Expr, OpNode, ShardedValue
from tensorsift_server.cluster.gateway.sharding import SETTINGS, Placement, check_storable, placed
from tensorsift_server.cluster.gateway.transaction import ShardTransaction
from tensorsift_server.cluster.rules.rule import RuleContext, ShardingRule, partition
from tensorsift_server.device.device import Device
from tensorsift_server.errors import site_of
from tensorsift_server.ir.types import Type
from tensorsift_server.plan.inference import infer_types
from tensorsift_server.plan.program import Write
from tensorsift_server.plan.steps import Plan, Step


class Evaluation:
    def __init__(
        self,
        sources: Mapping[int, ShardedValue | Expr],
        visit: ShardTransaction,
        host: Device,
        compute: Callable[[Sequence[Expr]], Awaitable[list[Array]]],
    ) -> None:
        #: The value of each live slot.
        self.values = dict(sources)
        self._visit, self._host, self._compute = visit, host, compute

    async def run(self, plan: Plan, placement: Placement, literals: set[int]) -> None:
        """`literals` has the slots that are literals."""
        for step in plan.steps:
            node, form = step.node, placement.forms.get(step.node.position)
            if form:
                await self._make_concrete(step.operands)
            operands: list[Any] = [None if slot is None else self.values[slot] for slot in step.operands]
            for at in step.numbers:  # The other literals have been given their dtypes.
                if step.operands[at] in literals:
                    operands[at] = Constant(operands[at].array, literal=True)
            if form:
                results = await self._take(step, form, operands)
            else:
                results = OpNode(node.op, node.message, operands, node).results()
            self.values.update(zip(node.outputs, results, strict=True))
            for slot in step.frees:
                self.values.pop(slot, None)

    async def stored_value(self, write: Write, rank: int) -> ShardedValue | Expr:
        """A value that is sharded stays so. Another is dealt to the shards on request, if it has rows."""
        value = self.values[write.slot]
        if isinstance(value, ShardedValue):
            check_storable(write.name, value.axis)
        elif write.sharded and rank:
            (whole,) = [value] if isinstance(value, Constant) else map(Constant, await self._compute([value]))
            return ShardedValue(
                whole.dtype, whole.shape, 0, await partition(self._host, self._visit.layout, whole, 0)
            )
        return value

    async def _make_concrete(self, slots: Sequence[int | None]) -> None:
        values: dict[Any, Any] = self.values
        lazy = {
            slot: values[slot]
            for slot in slots
            if not isinstance(values.get(slot), Constant | ShardedValue | None)
        }
        if lazy:
            values.update(zip(lazy, map(Constant, await self._compute(list(lazy.values()))), strict=True))

    async def _take(
        self, step: Step, form: ShardingRule, operands: list[Any]
    ) -> Sequence[ShardedValue | Expr]:
        node = step.node
        axes = [one and one.axis for one in operands]
        given = list(operands)
        for at in step.numbers:
            if node.roles[at] in SETTINGS:
                given[at] = operands[at] = operands[at].array.item()
            else:
                given[at] = Type(step.given[at].dtype, ())
        try:
            types = infer_types(node, given)
            axis = form.place(node.message, types[0].shape, *placed(node, given, axes))
            site = RuleContext(node, types, axis, self._visit, self._host, self._compute)
            return await form.run(node.message, site, *operands)
        except Error as error:
            is_about_node = isinstance(error, InvalidArgument) or error.reason == "NO_SHARDED_FORM"
            raise (node.locate(error) if is_about_node and not site_of(error) else error) from None
