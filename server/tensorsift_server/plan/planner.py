"""Decides how a typed program runs: what is dropped, fused, viewed, patched, overwritten and freed."""

from collections.abc import Mapping

from tensorsift_server.ir.op import Role
from tensorsift_server.ir.patch import POSITION_BYTES
from tensorsift_server.ir.types import Type, is_known, max_bytes, shapes_differ
from tensorsift_server.plan.inference import typed_plan
from tensorsift_server.plan.program import Program
from tensorsift_server.plan.steps import Plan, Source, Step

STEP_BYTES = 2 << 10  # What a step's own Python counts as, in `Plan.traffic`.


def make_plan(program: Program, sources: Mapping[int, Source], optimise: bool = True) -> Plan:
    """Without `optimise`, every node runs and makes a dense copy of each of its results."""
    plan = typed_plan(program, sources)
    kept = [*program.outputs, *(write.slot for write in program.writes)]
    if optimise:
        _drop_unused(plan, kept)
        _fuse(plan, kept)
        _choose_views(plan)
        _choose_patches(plan)
    else:
        for step in plan.steps:
            step.wanted = (True,) * len(step.types)
    last_use = _free_after_last_use(plan, kept)
    _trace_roots(plan)
    if optimise:
        _allow_overwrites(plan, last_use)
    _estimate(plan)
    return plan


def _drop_unused(plan: Plan, kept: list[int]) -> None:
    needed: set[int | None] = set(kept)
    for step in reversed(plan.steps):
        step.wanted = tuple(slot in needed for slot in step.node.outputs)
        if any(step.wanted):
            needed.update(step.operands)
    plan.dropped = [step for step in plan.steps if not any(step.wanted)]
    plan.steps = [step for step in plan.steps if any(step.wanted)]


def _fuse(plan: Plan, kept: list[int]) -> None:
    readers = [0] * len(plan.types)
    for slot in [*kept, *(slot for step in plan.steps for slot in step.operands if slot is not None)]:
        readers[slot] += 1
    producers = {step.node.outputs[0]: step for step in plan.steps}
    for step in plan.steps:
        if fusion := step.node.op.fusion:
            absorbed = step.operands[step.node.fields.index(fusion.operand)]
            if absorbed in producers and readers[absorbed] == 1:
                producer = producers[absorbed]
                if fusion.applies(step.node.message, producer.node.message, producer.given, *step.given):
                    producer.fused_into = step
                    is_stored = producer.operands[0] in plan.program.stored.values()
                    step.shares_scan = is_stored and fusion.is_scan(step.node.message)


def _choose_views(plan: Plan) -> None:
    for step in plan.steps:
        others = [slot for at, slot in enumerate(step.operands) if at and at not in step.numbers]
        step.try_view = bool(step.node.op.as_view) and all(s is None or s in plan.on_host for s in others)


def _choose_patches(plan: Plan) -> None:
    """Follow each write back through ops that can patch, to see whether it starts at the same name."""
    producers = {step.node.outputs[0]: step for step in plan.steps if step.node.op.as_patch}
    for write in plan.program.writes:
        if write.name in plan.program.stored:
            chain: list[Step] = []
            slot: int | None = write.slot
            while slot in producers:
                chain.append(producers[slot])
                slot = chain[-1].operands[0]
            if slot == plan.program.stored[write.name]:
                plan.patched.append(write.name)
                for step in chain:
                    step.try_patch = True


def _free_after_last_use(plan: Plan, kept: list[int]) -> dict[int, int]:
    """Returns the number of the last step that uses each slot."""
    last_use = {}
    for number, step in enumerate(plan.steps):
        last_use.update({slot: number for slot in (*step.operands, *step.node.outputs) if slot is not None})
    last_use.update(dict.fromkeys(kept, len(plan.steps)))
    for slot, number in last_use.items():
        if number < len(plan.steps):
            plan.steps[number].frees.append(slot)
    return last_use


def _trace_roots(plan: Plan) -> None:
    roots = plan.roots = {slot: frozenset([slot]) for slot in range(len(plan.types))}
    for step in plan.steps:
        shared = step.operands if step.fused_into else step.operands[:1]
        if step.fused_into or step.try_view or step.try_patch:
            roots[step.node.outputs[0]] = frozenset().union(*(roots[s] for s in shared if s is not None))


def _allow_overwrites(plan: Plan, last_use: dict[int, int]) -> None:
    """An operand may be overwritten if its memory is not stored, and is read here alone and never again."""
    busy_until = dict.fromkeys(plan.program.stored.values(), len(plan.steps))
    for slot, number in last_use.items():
        for root in plan.roots[slot]:
            busy_until[root] = max(number, busy_until.get(root, 0))
    for number, step in enumerate(plan.steps):
        for field in step.node.op.may_overwrite:
            at = step.node.fields.index(field)
            roots = [frozenset() if slot is None else plan.roots[slot] for slot in step.operands]
            own = roots.pop(at)
            is_free = all(busy_until[root] == number for root in own) and all(map(own.isdisjoint, roots))
            if is_free and not shapes_differ(step.given[at].shape, step.types[0].shape):
                step.overwritable.append(at)


def _estimate(plan: Plan) -> None:
    program = plan.program
    #: Slots that stay as they are stored unless something other than a patch reads them.
    in_place: set[int | None] = set(program.stored.values())
    patches: set[int | None] = set()
    for step in plan.steps:
        op, arguments = step.node.op, (step.node.message, step.types, *step.given)
        sizes = [
            max_bytes(one) if isinstance(one, Type) and role is not Role.SHAPE else 0
            for one, role in zip(step.given, step.node.roles, strict=True)
        ]
        if step.try_patch:
            cost = op.patch_bytes(*arguments) * POSITION_BYTES // 16 + sum(sizes[1:])
            patches.add(step.node.outputs[0])
        elif step.try_view and op.always_view and step.operands[0] not in patches:
            cost = 0
        else:
            cost = op.traffic(*arguments) if op.traffic else sum(sizes) + sum(map(max_bytes, step.types))
            if op.traffic and step.operands[0] not in in_place:
                cost += sum(sizes)  # It may have to be made dense.
        plan.traffic += STEP_BYTES + cost
        if step.fused_into and step.fused_into.shares_scan:
            plan.scan_traffic += cost
        elif step.shares_scan:
            plan.scan_traffic += sizes[0]
        for one in () if step.fused_into or step.try_patch else step.types:
            if is_known(one.shape) and max_bytes(one) > plan.largest[0]:
                plan.largest = max_bytes(one), step.node
    moved = [*program.outputs, *(write.slot for write in program.writes if write.name not in plan.patched)]
    plan.traffic += sum(STEP_BYTES + max_bytes(plan.types[slot]) for slot in [*moved, *plan.on_host])
