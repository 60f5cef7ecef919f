"""Estimates the bytes that a plan moves, which decides the threads that run it."""

from tensorsift_server.ir.op import Role
from tensorsift_server.ir.patch import POSITION_BYTES
from tensorsift_server.ir.types import Type, is_known, max_bytes
from tensorsift_server.plan.steps import Method, Plan, Step

STEP_BYTES = 2 << 10  # The traffic that takes as long as one step's Python.


def estimate(plan: Plan) -> None:
    """Set the plan's `traffic`, `stage_traffic` and `largest`."""
    program, stored = plan.program, set(plan.program.stored.values())
    patches = {step.node.outputs[0] for step in plan.steps if step.method is Method.PATCH}
    scanned = {step.fused_from.position for step in plan.steps if step.is_batched and step.fused_from}
    stages = [sum(STEP_BYTES + max_bytes(plan.types[slot]) for slot in plan.on_host)]
    # The work of a virtual result is done when it is read, which may be in any later stage.
    deferred = scans = 0
    plan.largest = 0, None
    for step in plan.steps:
        sizes = _operand_bytes(step)
        cost = _step_traffic(step, sizes, stored, patches)
        if step.node.position in scanned:
            scans, cost = scans + cost, sum(sizes[1:])
        elif step.is_batched:
            scans, cost = scans + sizes[0], cost - sizes[0]
        elif step.method is not Method.KERNEL:
            deferred += cost
        stages[-1] += STEP_BYTES + cost
        if step.is_batched:
            stages.append(deferred + sum(map(max_bytes, step.types)))
        if step.method not in (Method.FUSED, Method.PATCH):
            for result in step.types:
                if is_known(result.shape) and (nbytes := max_bytes(result)) > plan.largest[0]:
                    plan.largest = nbytes, step.node
    copied = [*program.outputs, *(write.slot for write in program.writes if write.name not in plan.patched)]
    stages[-1] += sum(STEP_BYTES + max_bytes(plan.types[slot]) for slot in copied)
    plan.traffic, plan.stage_traffic = sum(stages) + scans, stages


def _operand_bytes(step: Step) -> list[int]:
    return [
        max_bytes(operand) if isinstance(operand, Type) and role is not Role.SHAPE else 0
        for operand, role in zip(step.given, step.node.roles, strict=True)
    ]


def _step_traffic(step: Step, sizes: list[int], stored: set[int], patches: set[int]) -> int:
    op, arguments, first = step.node.op, (step.node.message, step.types, *step.given), step.operands[0]
    if step.method is Method.PATCH:
        return op.patch_bytes(*arguments) * POSITION_BYTES // 16 + sum(sizes[1:])
    if step.method is Method.VIEW and op.always_view and first not in patches:
        return 0
    if not op.traffic:
        return sum(sizes) + sum(map(max_bytes, step.types))
    # Only a stored tensor is surely dense. Any other may have to be copied first.
    return op.traffic(*arguments) + (0 if first in stored else sum(sizes))
