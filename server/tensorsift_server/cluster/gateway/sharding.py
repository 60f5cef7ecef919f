"""Decides where each node of a plan runs, and refuses what has no sharded form before anything has run."""

from collections.abc import Collection, Sequence
from typing import Any

from tensorsift import Error
from tensorsift_server.cluster.rules import RULES
from tensorsift_server.cluster.rules.rule import Placed, ShardingRule, refusal
from tensorsift_server.errors import quoted
from tensorsift_server.ir.op import Role, Sharding
from tensorsift_server.plan.program import Node
from tensorsift_server.plan.steps import Plan, Step

SETTINGS = (Role.COUNT, Role.AXIS)


class Placement:
    def __init__(self, plan: Plan, sharded_names: Collection[str]) -> None:
        program = plan.program
        #: The sharded axis of each slot that is on the shards.
        self.axes = {slot: 0 for name, slot in program.stored.items() if name in sharded_names}
        #: By position: the form of each node that involves the shards.
        self.forms: dict[int, ShardingRule] = {}
        read = {slot for step in plan.steps for slot in step.operands}.union(program.outputs)
        kept_whole = {write.slot for write in program.writes if not write.sharded}
        only_dealt = {write.slot for write in program.writes} - read - kept_whole
        for step in plan.steps:
            fills = step.node.op.sharding is Sharding.FULL and step.node.outputs[0] in only_dealt
            if (fills and step.types[0].shape) or any(slot in self.axes for slot in step.operands):
                try:
                    self._place(step)
                except Error as error:
                    raise step.node.locate(error) from None
        for write in program.writes:
            check_storable(write.name, self.axes.get(write.slot))

    def _place(self, step: Step) -> None:
        node = step.node
        if node.op.sharding is None:
            raise refusal(node.op.name, "use it on what you select from the sharded tensor")
        form = self.forms[node.position] = RULES[node.op.sharding]
        axes = [None if slot is None else self.axes.get(slot) for slot in step.operands]
        axis = form.place(node.message, step.types[0].shape, *placed(node, step.given, axes))
        if axis is not None:
            self.axes.update(dict.fromkeys(node.outputs, axis))


def placed(node: Node, given: Sequence[Any], axes: Sequence[int | None]) -> list[Any]:
    """The operands as `ShardingRule.place` takes them, given what `infer` took."""
    return [
        one if one is None or role in SETTINGS else Placed(one.dtype, one.shape, axis)
        for one, role, axis in zip(given, node.roles, axes, strict=True)
    ]


def check_storable(name: str, axis: int | None) -> None:
    if axis:
        raise refusal(
            f"storing {quoted(name)}, which is sharded along axis {axis},",
            "transpose it so that that axis is first",
        )
