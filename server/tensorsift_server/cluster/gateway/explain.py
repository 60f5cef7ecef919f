"""The report of `explain` for a plan that involves the shards."""

from collections.abc import Container

from tensorsift_server.cluster.gateway.sharding import PlanSharding
from tensorsift_server.cluster.protocol import SHARD_CHUNK_BYTES
from tensorsift_server.cluster.rules.rule import POSITION_BYTES
from tensorsift_server.ir.op import Sharding
from tensorsift_server.ir.types import Type, bound, max_bytes, max_elements
from tensorsift_server.plan.explain import Report, describe_copies, describe_plan, describe_write
from tensorsift_server.plan.layouts import Layouts
from tensorsift_server.plan.steps import Plan, Step

#: A value on the gateway may be held three times: whole, as the shards' parts, and as a subprogram's input.
COPIES = 3
#: The rules for which every shard sends as much as the whole result.
_MERGED = (Sharding.TOPK, Sharding.REDUCTION, Sharding.INDEX_OF, Sharding.ISIN)


def explain(plan: Plan, sharding: PlanSharding, shards: int, piped: Container[int]) -> Report:
    """Say where each node runs, and bound the gateway's memory as if nothing were ever freed.

    `piped` has the inputs that are streamed straight to the shards.
    """
    program, axes = plan.program, sharding.axes
    slots = {slot for step in plan.steps for slot in (*step.operands, *step.node.outputs) if slot is not None}
    slots |= {*plan.on_host, *program.outputs, *(write.slot for write in program.writes)}
    memory = COPIES * sum(
        max_bytes(plan.types[slot]) for slot in slots if slot not in axes and slot not in piped
    )
    memory += 2 * SHARD_CHUNK_BYTES * shards * (len(program.outputs) + len(program.writes))
    memory += sum(_scratch_bytes(step, sharding, shards) for step in plan.steps)
    on_shards = [
        write.slot in axes or (write.sharded and plan.types[write.slot].shape) for write in program.writes
    ]
    layouts = Layouts(plan, {})
    text = describe_plan(
        plan,
        [
            _describe_location(step, sharding) + describe_copies(step, resolved)
            for step, resolved in zip(plan.steps, layouts.steps, strict=True)
        ],
        [
            f"{describe_write(plan, layouts, write)} on the {'shards' if is_sharded else 'gateway'}"
            for write, is_sharded in zip(program.writes, on_shards, strict=True)
        ],
    )
    return Report(
        memory, "\n".join([*text, f"memory: at most {memory:,} bytes on the gateway of {shards} shards"])
    )


def _describe_location(step: Step, sharding: PlanSharding) -> str:
    rule, axis = sharding.rules.get(step.node.position), sharding.axes.get(step.node.outputs[0])
    if not rule:
        return "on the gateway"
    fused = f", fused into {step.fused_into}" if step.fused_into else ""
    return (
        f"on the gateway, {rule.merge_text}" if axis is None else f"on the shards, along axis {axis}{fused}"
    )


def _scratch_bytes(step: Step, sharding: PlanSharding, shards: int) -> int:
    """A bound on the gateway's temporary memory for one step."""
    op, axes = step.node.op, sharding.axes
    if step.node.position not in sharding.rules:
        return op.scratch(step.node.message, step.types, *step.given)
    unsharded = [
        operand
        for operand, slot in zip(step.given, step.operands, strict=True)
        if isinstance(operand, Type) and slot not in axes
    ]
    positions = sum(map(max_elements, unsharded))
    if step.node.outputs[0] not in axes:
        positions += max_elements(step.types[0]) * (2 * shards if op.sharding in _MERGED else 1)
    if op.sharding in (Sharding.EMBEDDING_BAG, Sharding.SCATTER):  # A whole row for each index.
        table, indices = step.given[:2]
        row_bytes = max_bytes(table) // max(bound(table.shape[0]), 1)
        return 3 * positions * POSITION_BYTES + COPIES * max_elements(indices) * row_bytes
    return 3 * positions * POSITION_BYTES
