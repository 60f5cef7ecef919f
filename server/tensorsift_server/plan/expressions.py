"""Groups elementwise steps into expressions, each of which runs as one pass in its last step."""

import collections

from tensorsift_kernels.expression import MAX_INPUTS, MAX_INSTRUCTIONS, MAX_REGISTERS, allocate_registers
from tensorsift_server.ir.types import max_elements
from tensorsift_server.plan.steps import Method, Plan, Step


def fuse_expressions(plan: Plan, kept: list[int]) -> set[int]:
    """Fuse each step whose readers are all in one expression into that. Returns the slots that those fill.

    A step with fewer elements than the expression runs alone, or broadcasting would repeat its work.
    """
    readers = collections.defaultdict(list)
    for step in plan.steps:
        for slot in step.operands:
            readers[slot].append(step.node.position)
    #: By position: the steps of each one's expression, last first.
    expressions: dict[int, list[Step]] = {}
    outputs, roots = set(kept), set()
    for step in filter(is_elementwise, reversed(plan.steps)):
        out = step.node.outputs[0]
        own, *others = [expressions.get(position) for position in readers[out]] or [None]
        is_private = out not in outputs and all(other is own for other in others)
        if own and is_private and _has_size_of(step, own[0]) and _fits([step, *reversed(own)]):
            step.method, step.fused_into = Method.FUSED, own[0].node
            roots.add(own[0].node.outputs[0])
        else:
            own = []
        own.append(step)
        expressions[step.node.position] = own
    return roots


def broadcasts(plan: Plan) -> list[bool]:
    """For each computed operand of each elementwise step, whether its size differs from the result's."""
    sizes = {step.node.outputs[0]: max_elements(step.types[0]) for step in plan.steps if is_elementwise(step)}
    steps = (step for step in plan.steps if step.node.outputs[0] in sizes)
    return [
        sizes[slot] != sizes[step.node.outputs[0]]
        for step in steps
        for slot in step.operands
        if slot in sizes
    ]


def is_elementwise(step: Step) -> bool:
    return not step.boost and bool(step.node.op.is_elementwise(step.node.message, *step.given))


def _has_size_of(step: Step, last: Step) -> bool:
    return max_elements(step.types[0]) == max_elements(last.types[0])


def _fits(steps: list[Step]) -> bool:
    """Whether these steps, in order, are within the limits of one expression."""
    numbers: dict[int | None, int] = {step.node.outputs[0]: number for number, step in enumerate(steps)}
    inputs = {slot for step in steps for slot in step.operands if slot not in numbers}
    if len(steps) > MAX_INSTRUCTIONS or len(inputs) > MAX_INPUTS:
        return False
    operands = [[numbers[slot] for slot in step.operands if slot in numbers] for step in steps]
    return max(allocate_registers(operands, 0)) < MAX_REGISTERS
