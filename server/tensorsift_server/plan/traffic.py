"""Estimates the bytes that a plan moves, which decides the threads that run it."""

import collections
import contextlib
import dataclasses
from collections.abc import Mapping

from tensorsift import Error
from tensorsift._shared.wire import MAX_MESSAGE_BYTES
from tensorsift_server.ir.op import Role
from tensorsift_server.ir.overlay import POSITION_BYTES, SPARSE_RATIO
from tensorsift_server.ir.types import Symbol, Type, is_known, max_bytes, max_elements
from tensorsift_server.plan import parking
from tensorsift_server.plan.boosts import bias_bytes
from tensorsift_server.plan.inference import retyped_step
from tensorsift_server.plan.steps import Method, Plan, Step

STEP_BYTES = 2 << 10  # The traffic that takes as long as one step's Python.
ASSUMED_BYTES = 32 << 10
PATCH_COPIES = 4  # How often a patch's values are read or written as it is made.


def estimate(plan: Plan) -> None:
    """Set the plan's estimates, and `parks_from`, which depends on its sizes too."""
    _estimate_by_bounds(plan)
    if any(map(assumed_rows, plan.steps)):
        narrowed = _narrowed(plan, {})
        plan.traffic, plan.held_traffic = narrowed.traffic, narrowed.held_traffic
        plan.stage_traffic = narrowed.stage_traffic


def assumed_rows(step: Step) -> int:
    """The rows that a result with a loose bound is taken to have until they are counted, or else 0."""
    if not step.node.op.count_rows or not isinstance(rows := step.types[0].shape[0], Symbol):
        return 0
    row = Type(step.types[0].dtype, step.types[0].shape[1:])
    assumed = max(1, ASSUMED_BYTES // max(1, max_bytes(row)))
    return assumed if assumed < rows.bound else 0


def stages_given(plan: Plan, counted: Mapping[int, int]) -> list[int]:
    """The traffic of each stage, given the rows of some such results, by their nodes' positions."""
    return _narrowed(plan, counted).stage_traffic


def with_rows(step: Step, counted: int = 0) -> Step:
    """The step, with a loose bound on its result's rows replaced by their count, or by the assumption."""
    if not (assumed := assumed_rows(step)):
        return step
    first, *others = step.types
    return dataclasses.replace(
        step, types=(Type(first.dtype, (Symbol(counted or assumed), *first.shape[1:])), *others)
    )


def _narrowed(plan: Plan, counted: Mapping[int, int]) -> Plan:
    narrowed = dataclasses.replace(plan, types=list(plan.types), steps=[])
    for step in plan.steps:
        with contextlib.suppress(Error):  # The assumption may not suit the program's other shapes.
            step = retyped_step(step, narrowed.types)
        step = with_rows(step, counted.get(step.node.position, 0))
        for slot, result in zip(step.node.outputs, step.types, strict=True):
            narrowed.types[slot] = result
        narrowed.steps.append(step)
    _estimate_by_bounds(narrowed)
    return narrowed


def _estimate_by_bounds(plan: Plan) -> None:
    program, stored = plan.program, set(plan.program.stored.values())
    scanned = {step.fused_from.position for step in plan.steps if step.is_batched and step.fused_from}
    stages = [sum(STEP_BYTES + max_bytes(plan.types[slot]) for slot in plan.on_host)]
    # The work of a virtual result is done when it is read, which may be in any later stage.
    deferred = scans = held_stages = held_scans = held_step = 0
    fused = collections.Counter[int]()  # The part of that which each step does itself, by its position.
    overlays: set[int | None] = set()
    plan.largest, plan.parks_from = (0, None), max(parking.whole_reads(plan, stored), default=-1) + 1
    for number, step in enumerate(plan.steps):
        sizes = _operand_bytes(step)
        cost = _step_traffic(step, sizes, stored)
        if step.method is Method.PATCH or (step.method is Method.VIEW and step.operands[0] in overlays):
            overlays.add(step.node.outputs[0])
            if step.method is Method.VIEW and not step.is_prefix:  # At worst it is read element by element.
                cost += min(sizes[0], POSITION_BYTES * max_elements(step.types[0]))
        if step.node.position in scanned:
            scans, cost = scans + cost, sum(sizes[1:])
        elif step.is_batched:
            scans, cost = scans + sizes[0], cost - sizes[0]
        elif step.method is not Method.KERNEL:
            deferred += cost
            if step.fused_into:
                fused[step.fused_into.position] += cost
        if step.method is not Method.FUSED:
            deferred -= fused.pop(step.node.position, 0)
        stages[-1] += STEP_BYTES + cost
        if number < plan.parks_from:
            held_stages = len(stages)
            if step.is_batched:  # It may wait for other calls' scans, so it is never express.
                held_scans = max(scans, MAX_MESSAGE_BYTES)
        elif (
            step.method is not Method.SEARCH
            and not step.boost
            and parking.aliases(plan, step.operands, stored)
        ):
            # No commit applies during such a step. A fused one is held only for a copy of a strided operand.
            is_copy = step.method is Method.FUSED and step.operands[0] not in stored
            held_step = max(held_step, sizes[0] if is_copy else cost)
        if step.is_batched:
            stages.append(deferred + sum(map(max_bytes, step.types)))
        if step.method not in (Method.FUSED, Method.PATCH):
            for result in step.types:
                if is_known(result.shape) and (nbytes := max_bytes(result)) > plan.largest[0]:
                    plan.largest = nbytes, step.node
    # A longer reply is streamed, and a write that is a patch was counted with its steps.
    replied = min(sum(max_bytes(plan.types[slot]) for slot in program.outputs), MAX_MESSAGE_BYTES)
    written = sum(
        max_bytes(plan.types[write.slot]) for write in program.writes if write.name not in plan.patched
    )
    stages[-1] += replied + written + STEP_BYTES * (len(program.outputs) + len(program.writes))
    outputs = (plan.types[slot] for slot in program.outputs)
    plan.known_output_bytes = sum(max_bytes(output) for output in outputs if is_known(output.shape))
    plan.traffic, plan.stage_traffic = sum(stages) + scans, stages
    plan.held_traffic = max(sum(stages[:held_stages]) + held_scans, held_step)


def of_step(step: Step, stored: set[int]) -> int:
    """The traffic of one step. `stored` has the slots of stored tensors."""
    return _step_traffic(step, _operand_bytes(step), stored)


def without_structure(step: Step) -> int:
    """The traffic of a step whose derived structure is not there, which the plan's estimates leave out."""
    return of_step(dataclasses.replace(step, derives_from=None), set())


def _operand_bytes(step: Step) -> list[int]:
    return [
        max_bytes(operand) if isinstance(operand, Type) and role is not Role.SHAPE else 0
        for operand, role in zip(step.given, step.node.roles, strict=True)
    ]


def _step_traffic(step: Step, sizes: list[int], stored: set[int]) -> int:
    op, arguments = step.node.op, (step.node.message, step.types, *step.given)
    if step.method is Method.PATCH and (size := op.patch_size(*arguments)):
        return int(
            PATCH_COPIES * size.elements * step.types[0].dtype.size
            + size.rows * POSITION_BYTES
            + sum(sizes[1:])
        )
    if step.boost:  # At worst, a bias is copied for each row.
        return 2 * bias_bytes(step)
    if step.method is Method.VIEW and (op.always_view or step.is_prefix):
        return 0
    if step.derives_from is not None and op.derivation:
        at = step.node.fields.index(op.derivation.operand)
        return op.derivation.traffic(*arguments) + sum(sizes) - sizes[at]
    if not op.traffic:
        return sum(sizes) + sum(map(max_bytes, step.types))
    traffic = op.traffic(*arguments)
    if step.operands[0] in stored:  # Any other tensor may have to be copied first.
        return traffic
    # An op that reads part of a tensor copies it only if that part is large.
    return traffic + sum(sizes[1:]) + (min(sizes[0], SPARSE_RATIO * traffic) if op.reads_part else sizes[0])
