"""Describes a plan that involves the shards."""

from collections.abc import Container

from tensorsift_server.cluster.gateway.sharding import Placement
from tensorsift_server.cluster.protocol import PIECE_BYTES
from tensorsift_server.cluster.rules.rule import POSITION_BYTES
from tensorsift_server.errors import quoted
from tensorsift_server.ir.op import Sharding
from tensorsift_server.ir.types import Type, bound, describe, max_bytes, max_elements
from tensorsift_server.plan.explain import Report
from tensorsift_server.plan.steps import Plan, Step

#: A value on the gateway may be held as itself, as the shards' shares of it, and as a subprogram's input.
COPIES = 3


def explain(plan: Plan, placement: Placement, shards: int, piped: Container[int]) -> Report:
    """The memory is the gateway's, with nothing ever freed. `piped` has the inputs that it only passes on."""
    program, axes = plan.program, placement.axes
    lines = {step.node.position: f"{step.node}: dropped, since nothing reads it" for step in plan.dropped}
    held = {slot for step in plan.steps for slot in (*step.operands, *step.node.outputs) if slot is not None}
    held |= {*plan.on_host, *program.outputs, *(write.slot for write in program.writes)}
    memory = COPIES * sum(
        max_bytes(plan.types[slot]) for slot in held if slot not in axes and slot not in piped
    )
    memory += 2 * PIECE_BYTES * shards * (len(program.outputs) + len(program.writes))
    for step in plan.steps:
        results = " and ".join(
            describe(one) if wanted else "unused" for one, wanted in zip(step.types, step.wanted, strict=True)
        )
        lines[step.node.position] = f"{step.node}: {results} {_where(step, placement)}"
        memory += _scratch(step, placement, shards)
    text = [lines[position] for position in sorted(lines)]
    for write in program.writes:
        one = plan.types[write.slot]
        where = "shards" if write.slot in axes or (write.sharded and one.shape) else "gateway"
        how = "patched in place" if write.name in plan.patched else "stored"
        text.append(f"{quoted(write.name)}: {describe(one)}, {how} on the {where}")
    text += [f"{quoted(name)}: deleted" for name in program.deletes]
    return Report(
        memory, "\n".join([*text, f"memory: at most {memory:,} bytes on the gateway of {shards} shards"])
    )


def _where(step: Step, placement: Placement) -> str:
    form, axis = placement.forms.get(step.node.position), placement.axes.get(step.node.outputs[0])
    if not form:
        return "on the gateway"
    fused = f", fused into {step.fused_into.node}" if step.fused_into else ""
    return f"on the gateway, {form.merge}" if axis is None else f"on the shards, along axis {axis}{fused}"


def _scratch(step: Step, placement: Placement, shards: int) -> int:
    op, axes = step.node.op, placement.axes
    if step.node.position not in placement.forms:
        return op.scratch(step.node.message, step.types, *step.given)
    whole = [
        one
        for one, slot in zip(step.given, step.operands, strict=True)
        if isinstance(one, Type) and slot not in axes
    ]
    positions = sum(map(max_elements, whole))
    if step.node.outputs[0] not in axes:
        positions += max_elements(step.types[0]) * (2 * shards if op.sharding is Sharding.TOPK else 1)
    if op.sharding in (Sharding.EMBEDDING_BAG, Sharding.SCATTER):  # A whole row for each index.
        table, indices = step.given[:2]
        row_bytes = max_bytes(table) // max(bound(table.shape[0]), 1)
        return 3 * positions * POSITION_BYTES + COPIES * max_elements(indices) * row_bytes
    return 3 * positions * POSITION_BYTES
