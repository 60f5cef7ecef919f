"""Sharding propagation: which nodes of a plan involve the shards, and along which axis each value lies."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorsift import Error, Unimplemented
from tensorsift_server.cluster.gateway.manifest import ShardedEntry
from tensorsift_server.cluster.rules import RULES
from tensorsift_server.cluster.rules.rule import OperandSpec, ShardingRule, no_rule_error
from tensorsift_server.cluster.rules.views import TRUNCATE
from tensorsift_server.errors import quoted
from tensorsift_server.ir.op import Role, Sharding
from tensorsift_server.plan.program import Node
from tensorsift_server.plan.steps import Plan, Step
from tensorsift_server.store.entry import Entry

#: The roles of operands, such as k, that a rule gets as Python ints.
ATTRIBUTE_ROLES = (Role.COUNT, Role.AXIS)


class PlanSharding:
    """The sharding rule of each node of a plan, and the sharded axis of each value.

    Building it raises `NO_SHARDED_FORM` for a plan that cannot run on the shards, before any node has run.
    """

    def __init__(self, plan: Plan, snapshot: Mapping[str, Entry]) -> None:
        #: The sharded axis of each slot that is on the shards.
        self.axes: dict[int, int] = {}
        #: The rule of each node that involves the shards, by the node's position.
        self.rules: dict[int, ShardingRule] = {}
        try:
            self._propagate(plan, snapshot, truncates=True)
        except Unimplemented:  # Some use of a table's first rows may need them on the gateway.
            self._propagate(plan, snapshot, truncates=False)

    def _propagate(self, plan: Plan, snapshot: Mapping[str, Entry], truncates: bool) -> None:
        program, self.rules = plan.program, {}
        self.axes = {
            slot: 0 for name, slot in program.stored.items() if isinstance(snapshot[name], ShardedEntry)
        }
        read = {slot for step in plan.steps for slot in step.operands}.union(program.outputs)
        stored_unsharded = {write.slot for write in program.writes if not write.sharded}
        only_stored_sharded = {write.slot for write in program.writes} - read - stored_unsharded
        for step in plan.steps:
            is_sharded_fill = (
                step.node.op.sharding is Sharding.FULL and step.node.outputs[0] in only_stored_sharded
            )
            if (is_sharded_fill and step.types[0].shape) or any(slot in self.axes for slot in step.operands):
                try:
                    self._assign_rule(step, truncates)
                except Error as error:
                    raise step.node.locate(error) from None
        for write in program.writes:
            check_storable(write.name, self.axes.get(write.slot))

    def _assign_rule(self, step: Step, truncates: bool) -> None:
        node = step.node
        if node.op.sharding is None:
            raise no_rule_error(node.op.name, "use it on what you select from the sharded tensor")
        axes = [None if slot is None else self.axes.get(slot) for slot in step.operands]
        is_truncation = truncates and step.is_prefix and node.op.sharding is Sharding.SLICE and axes[0] == 0
        rule = self.rules[node.position] = TRUNCATE if is_truncation else RULES[node.op.sharding]
        axis = rule.infer_axis(node.message, step.types[0].shape, *operand_specs(node, step.given, axes))
        if axis is not None:
            self.axes.update(dict.fromkeys(node.outputs, axis))


def operand_specs(node: Node, given: Sequence[Any], axes: Sequence[int | None]) -> list[Any]:
    """Convert the arguments of the op's `infer` to those of `ShardingRule.infer_axis`."""
    return [
        operand
        if operand is None or role in ATTRIBUTE_ROLES
        else OperandSpec(operand.dtype, operand.shape, axis)
        for operand, role, axis in zip(given, node.roles, axes, strict=True)
    ]


def check_storable(name: str, axis: int | None) -> None:
    """Refuse to store a value that is sharded along any axis but the first."""
    if axis:
        raise no_rule_error(
            f"storing {quoted(name)}, which is sharded along axis {axis},",
            "transpose it so that that axis is first",
        )
