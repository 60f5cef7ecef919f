"""Finds the point from which a call can overlay before-images, so that commits need not wait for it."""

from collections.abc import Iterable, Iterator, Set

from tensorsift_server.ir.op import Role
from tensorsift_server.ir.types import max_bytes
from tensorsift_server.plan.expressions import is_elementwise
from tensorsift_server.plan.steps import Method, Plan

#: Any op can read an operand up to this size after it has changed, from a copy with its images put back.
COPIED_BYTES = 16 << 20


def aliases(plan: Plan, slots: Iterable[int | None], stored: Set[int]) -> bool:
    """Whether any of these slots may share the buffer of one of the `stored` ones."""
    return any(slot is not None and not stored.isdisjoint(plan.roots[slot]) for slot in slots)


def whole_reads(plan: Plan, stored: Set[int]) -> Iterator[int]:
    """The numbers of the steps that cannot overlay images without copying a large stored tensor.

    Views, gathers, searches and outputs read through images at the cost of what they read.
    """
    fused: dict[int | None, list[int | None]] = {}
    for number, step in enumerate(plan.steps):
        if step.method is Method.FUSED:  # Its operands are read by a later step.
            read = step.operands[1:] if step.node.op.reads_part else step.operands
            read = [step.operands[step.boost[0]]] if step.boost else read
            leaves = [leaf for slot in read for leaf in fused.get(slot, [slot])]
            fused[step.node.outputs[0]] = list(dict.fromkeys(leaves)) if is_elementwise(step) else leaves
            continue
        reads_part = step.node.op.reads_part or step.method is Method.VIEW
        whole: list[int | None] = []
        for at, (slot, role) in enumerate(zip(step.operands, step.node.roles, strict=True)):
            if step.method is Method.SEARCH:
                whole += fused.get(slot, [])[1:]  # The queries. A scan overlays its table, mask and bias.
            elif role is not Role.SHAPE and (at or not reads_part):
                whole += fused.get(slot, [slot])
        large = [slot for slot in whole if slot is not None and max_bytes(plan.types[slot]) > COPIED_BYTES]
        if aliases(plan, large, stored) or step.method is Method.PATCH:
            yield number
