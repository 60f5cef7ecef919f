"""Turns a program into a plan. The planner knows no op by name: every pass goes by the traits in `Op`."""

import collections
import dataclasses
import functools
from collections.abc import Mapping

from tensorsift_kernels import counters
from tensorsift_server.ir.op import Fusion, Role
from tensorsift_server.ir.types import max_elements
from tensorsift_server.ir.values import Boost
from tensorsift_server.plan import traffic
from tensorsift_server.plan.boosts import boosted_chain, broadcasts_scores
from tensorsift_server.plan.expressions import broadcasts, fuse_expressions, is_elementwise
from tensorsift_server.plan.inference import retyped_step, typed_plan
from tensorsift_server.plan.program import Program
from tensorsift_server.plan.steps import Method, Plan, Source, Step


def make_plan(program: Program, sources: Mapping[int, Source], optimise: bool = True) -> Plan:
    """Validate and plan a program. Without `optimise`, every node runs and its results are dense copies."""
    plan = typed_plan(program, sources)
    kept = [*program.outputs, *(write.slot for write in program.writes)]
    if optimise:
        _drop_unused(plan, kept)
        _fuse(plan, kept, searches=True)
        _fuse(plan, [*kept, *fuse_expressions(plan, kept)], searches=False)
        _choose_structures(plan)
        _choose_views(plan)
        _choose_patches(plan, kept)
        _find_final_steps(plan, kept)
    else:
        for step in plan.steps:
            step.wanted = (True,) * len(step.types)
    last_use = _free_after_last_use(plan, kept)
    _find_aliases(plan)
    if optimise:
        _allow_overwrites(plan, last_use)
    traffic.estimate(plan)
    return plan


def rebind(plan: Plan, sources: Mapping[int, Source]) -> Plan | None:
    """A copy of the plan for stored tensors whose first extents have changed.

    The steps that they reach are validated and typed again, and every choice is kept. Fusion may depend on
    whether a value is empty or is broadcast, so if either changes, this gives None.
    """
    types = list(plan.types)
    changed = {slot for slot in plan.program.stored.values() if types[slot] != sources[slot].type}
    for slot in changed:
        types[slot] = sources[slot].type
    steps = {step.node.position: step for step in (*plan.steps, *plan.dropped)}
    for position in sorted(steps):
        if not changed.isdisjoint(steps[position].operands):
            step = steps[position] = retyped_step(steps[position], types)
            for slot, result in zip(step.node.outputs, step.types, strict=True):
                if result != types[slot]:
                    types[slot] = result
                    changed.add(slot)
    if any(bool(max_elements(types[slot])) != bool(max_elements(plan.types[slot])) for slot in changed):
        return None
    rebound = dataclasses.replace(
        plan,
        types=types,
        steps=[steps[step.node.position] for step in plan.steps],
        dropped=[steps[step.node.position] for step in plan.dropped],
    )
    if broadcasts(rebound) != broadcasts(plan) or any(map(broadcasts_scores, rebound.steps)):
        return None
    traffic.estimate(rebound)
    return rebound


def _drop_unused(plan: Plan, kept: list[int]) -> None:
    needed: set[int | None] = set(kept)
    for step in reversed(plan.steps):
        step.wanted = tuple(slot in needed for slot in step.node.outputs)
        if any(step.wanted):
            needed.update(step.operands)
    plan.dropped = [step for step in plan.steps if not any(step.wanted)]
    plan.steps = [step for step in plan.steps if any(step.wanted)]
    counters.count("plan.dropped_node", len(plan.dropped))


def _fuse(plan: Plan, kept: list[int], searches: bool) -> None:
    """Fuse each producer into its only reader, where the reader's op can do the work of both.

    The slots of `kept` are computed in full. Searches go first, so that no expression takes their boosts.
    """
    readers, names = [0] * len(plan.types), _stored_names(plan)
    for slot in [*kept, *(slot for step in plan.steps for slot in step.operands if slot is not None)]:
        readers[slot] += 1
    producers: dict[int | None, Step] = {
        step.node.outputs[0]: step for step in plan.steps if readers[step.node.outputs[0]] == 1
    }
    for step in plan.steps:
        if (fusion := step.node.op.fusion) and bool(fusion.search) == searches:
            operand = step.operands[step.node.fields.index(fusion.operand)]
            applies = functools.partial(_applies, fusion, step)
            if chain := boosted_chain(producers, operand, applies, set(Boost if searches else ())):
                for producer in chain:
                    producer.method, producer.fused_into = Method.FUSED, step.node
                step.fused_from = chain[0].node
                if searches:
                    step.method = Method.SEARCH
                    step.derives_from = names.get(chain[0].operands[0])


def _applies(fusion: Fusion, step: Step, producer: Step) -> bool:
    return fusion.applies(step.node.message, producer.node.message, producer.given, *step.given)


def _stored_names(plan: Plan) -> dict[int | None, str]:
    return {slot: name for name, slot in plan.program.stored.items()}


def _choose_structures(plan: Plan) -> None:
    names = _stored_names(plan)
    for step in plan.steps:
        if (derivation := step.node.op.derivation) and derivation.applies(step.node.message, *step.given):
            step.derives_from = names.get(step.operands[step.node.fields.index(derivation.operand)])


def _choose_views(plan: Plan) -> None:
    """An op may yield a view only if its other operands, such as indices, can be read on the host."""
    for step in plan.steps:
        others = [slot for at, slot in enumerate(step.operands) if at and at not in step.numbers]
        may_view = step.node.op.as_view and step.method is Method.KERNEL and not is_elementwise(step)
        if may_view and all(slot is None or slot in plan.on_host for slot in others):
            step.method = Method.VIEW


def _choose_patches(plan: Plan, kept: list[int]) -> None:
    """Patch a stored tensor where the result is stored under its name, or is only read in part."""
    program = plan.program
    #: For each slot that can be a patch, the stored slot that it derives from, and the step that makes it.
    origins: dict[int | None, int] = {slot: slot for slot in program.stored.values()}
    producers: dict[int | None, Step] = {}
    for step in plan.steps:
        op, first = step.node.op, step.operands[0]
        if first in origins and (op.as_patch or op.keeps_prefix(step.node.message, *step.given)):
            origins[step.node.outputs[0]], producers[step.node.outputs[0]] = origins[first], step
    for write in program.writes:
        slot: int | None = write.slot
        if write.name in program.stored and origins.get(slot) == program.stored[write.name]:
            plan.patched.append(write.name)
            while slot in producers:
                step = producers.pop(slot)
                step.is_prefix, slot = not step.node.op.as_patch, step.operands[0]
                step.method = Method.VIEW if step.is_prefix else Method.PATCH
    read_whole: set[int | None] = set(kept)
    for step in reversed(plan.steps):
        op, out = step.node.op, step.node.outputs[0]
        if out in producers and op.as_patch and out not in read_whole:
            step.method = Method.PATCH
        reads_part = op.reads_part or step.method in (Method.PATCH, Method.VIEW)
        read = [
            slot if role is not Role.SHAPE else None
            for slot, role in zip(step.operands, step.node.roles, strict=True)
        ]
        read_whole.update(read[1:] if reads_part else read)


def _find_final_steps(plan: Plan, kept: list[int]) -> None:
    uses = collections.Counter([*kept, *(slot for step in plan.steps for slot in step.operands)])
    final = {slot for slot in plan.program.outputs if uses[slot] == 1}
    for step in plan.steps:
        step.is_final = final.issuperset(step.node.outputs)


def _free_after_last_use(plan: Plan, kept: list[int]) -> dict[int, int]:
    """Fill in each step's `frees`, and return the number of the last step that uses each slot."""
    last_use = {}
    for number, step in enumerate(plan.steps):
        last_use.update({slot: number for slot in (*step.operands, *step.node.outputs) if slot is not None})
    last_use.update(dict.fromkeys(kept, len(plan.steps)))
    for slot, number in last_use.items():
        if number < len(plan.steps):
            plan.steps[number].frees.append(slot)
    return last_use


def _find_aliases(plan: Plan) -> None:
    roots = plan.roots = {slot: frozenset([slot]) for slot in range(len(plan.types))}
    for step in plan.steps:
        if step.method in (Method.FUSED, Method.VIEW, Method.PATCH):
            aliased = step.operands if step.method is Method.FUSED else step.operands[:1]
            sets = (roots[slot] for slot in aliased if slot is not None)
            roots[step.node.outputs[0]] = frozenset().union(*sets)


def _allow_overwrites(plan: Plan, last_use: dict[int, int]) -> None:
    """An operand may be overwritten if no stored tensor, other operand or later step uses its buffer."""
    busy_until = dict.fromkeys(plan.program.stored.values(), len(plan.steps))
    for slot, number in last_use.items():
        for root in plan.roots[slot]:
            busy_until[root] = max(number, busy_until.get(root, 0))
    fused = {step.node.outputs[0] for step in plan.steps if step.method is Method.FUSED}
    for number, step in enumerate(plan.steps):
        for field in step.node.op.may_overwrite:
            at = step.node.fields.index(field)
            if step.operands[at] in fused or step.method is Method.FUSED:
                continue
            roots = [frozenset() if slot is None else plan.roots[slot] for slot in step.operands]
            own = roots.pop(at)
            if all(busy_until[root] == number for root in own) and all(map(own.isdisjoint, roots)):
                step.overwritable.append(at)
