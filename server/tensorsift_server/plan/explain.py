"""Describes the choices that a plan records, for the `Explain` method."""

from collections.abc import Mapping
from typing import NamedTuple

from tensorsift._shared.dtypes import Array
from tensorsift.v1 import service_pb2
from tensorsift_server.errors import quoted
from tensorsift_server.ir.dtypes import CODE
from tensorsift_server.ir.types import MAX_BYTES, describe
from tensorsift_server.plan.layouts import Layouts, Resolved
from tensorsift_server.plan.memory_bound import Memory, memory_bound
from tensorsift_server.plan.program import Write
from tensorsift_server.plan.steps import Method, Plan, Step

PATCHED = "patched in place"


class Report(NamedTuple):
    """A bound on a plan's memory, and its description."""

    memory_bytes: int
    text: str

    def response(self, plan: Plan, device: str) -> service_pb2.ExplainResponse:
        memory_bytes = min(self.memory_bytes, MAX_BYTES)
        response = service_pb2.ExplainResponse(device=device, memory_bytes=memory_bytes, text=self.text)
        for slot in plan.program.outputs:
            dtype, shape = plan.types[slot]
            response.outputs.add(dtype=CODE[dtype], shape=[n if isinstance(n, int) else -1 for n in shape])
        return response


def explain(
    plan: Plan, device: str, arrays: Mapping[int, Array], memory: Memory, structures: Mapping[int, str]
) -> Report:
    """Describe the plan on one device. `arrays` has the values of the host slots whose data came with it.

    `structures` says, by a node's position, how it uses a derived structure.
    """
    layouts = Layouts(plan, arrays)
    placements = [
        f"on {device}{_choice(step, resolved)}{describe_copies(step, resolved)}"
        + structures.get(step.node.position, "")
        for step, resolved in zip(plan.steps, layouts.steps, strict=True)
    ]
    writes = []
    for write in plan.program.writes:
        how = describe_write(plan, layouts, write)
        if write.name in plan.patched and plan.program.stored[write.name] in memory.remote:
            how = "copied to that device"
        elif how == PATCHED and memory.outgrows(plan, write):
            how = "patched in a copy, since its buffer is full"
        writes.append(how)
    peak = memory_bound(plan, layouts, memory)
    lines = describe_plan(plan, placements, writes)
    return Report(peak, "\n".join([*lines, f"memory: at most {peak:,} bytes on {device}"]))


def describe_write(plan: Plan, layouts: Layouts, write: Write) -> str:
    if write.name not in plan.patched:
        return "stored"
    if not (copier := layouts.copied_by.get(write.slot)):
        return PATCHED
    is_certain = copier.node.outputs[0] not in layouts.patches
    return f"copied by {copier.node}" if is_certain else f"{PATCHED}, unless {copier.node} copies it"


def describe_copies(step: Step, resolved: Resolved) -> str:
    """Whether the step copies a tensor that was to be patched, or that has been."""
    if step.method is Method.PATCH and resolved.method is not Method.PATCH:
        return (
            ", patch, or a copy if that costs less"
            if resolved.adds
            else ", a copy, which costs less than a patch"
        )
    return "".join(f", copies the patched {step.node.fields[at]}" for at in resolved.copies)


def describe_plan(plan: Plan, step_suffixes: list[str], write_suffixes: list[str]) -> list[str]:
    """A line for each node, write and delete. The suffixes say where and how each step and write happens."""
    nodes = {step.node.position: f"{step.node}: dropped, since nothing reads it" for step in plan.dropped}
    for step, suffix in zip(plan.steps, step_suffixes, strict=True):
        results = zip(step.types, step.wanted, strict=True)
        types = " and ".join(describe(result) if wanted else "unused" for result, wanted in results)
        nodes[step.node.position] = f"{step.node}: {types} {suffix}"
    lines = [nodes[position] for position in sorted(nodes)]
    for write, suffix in zip(plan.program.writes, write_suffixes, strict=True):
        lines.append(f"{quoted(write.name)}: {describe(plan.types[write.slot])}, {suffix}")
    return lines + [f"{quoted(name)}: deleted" for name in plan.program.deletes]


def _choice(step: Step, resolved: Resolved) -> str:
    if resolved.method is Method.FUSED:
        return f", fused into {step.fused_into}"
    if resolved.method is Method.PATCH:
        return ", patch"
    if resolved.method is Method.VIEW:
        return f", view of {resolved.regions} regions" if resolved.regions else ", view"
    text = f", with {step.fused_from}" if step.fused_from else ""
    if resolved.overwrites is not None:
        condition = "" if step.exact else " if its extents allow"
        text += f", in place in {step.node.fields[resolved.overwrites]}{condition}"
    return text
