"""Describes the choices that a plan records, for the `Explain` method."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tensorsift._shared.dtypes import Array
from tensorsift.v1 import service_pb2
from tensorsift_server.errors import quoted
from tensorsift_server.ir.dtypes import CODE
from tensorsift_server.ir.types import MAX_BYTES, describe
from tensorsift_server.plan.layouts import Layouts, Resolved
from tensorsift_server.plan.memory_bound import memory_bound
from tensorsift_server.plan.steps import Method, Plan, Step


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
    plan: Plan, device: str, arrays: Mapping[int, Array], remote: list[int], size_class: Callable[[int], int]
) -> Report:
    """Describe the plan on one device. `Layouts` and `memory_bound` document the last three arguments."""
    layouts = Layouts(plan, arrays)
    placements = [
        f"on {device}{_choice(step, resolved)}"
        for step, resolved in zip(plan.steps, layouts.steps, strict=True)
    ]
    peak = memory_bound(plan, layouts, remote, size_class)
    lines = describe_plan(plan, placements, [""] * len(plan.program.writes))
    return Report(peak, "\n".join([*lines, f"memory: at most {peak:,} bytes on {device}"]))


def describe_plan(plan: Plan, step_suffixes: list[str], write_suffixes: list[str]) -> list[str]:
    """A line for each node, write and delete. The suffixes say where and how each step and write happens."""
    nodes = {step.node.position: f"{step.node}: dropped, since nothing reads it" for step in plan.dropped}
    for step, suffix in zip(plan.steps, step_suffixes, strict=True):
        results = zip(step.types, step.wanted, strict=True)
        types = " and ".join(describe(result) if wanted else "unused" for result, wanted in results)
        nodes[step.node.position] = f"{step.node}: {types} {suffix}"
    lines = [nodes[position] for position in sorted(nodes)]
    for write, suffix in zip(plan.program.writes, write_suffixes, strict=True):
        how = "patched in place" if write.name in plan.patched else "stored"
        lines.append(f"{quoted(write.name)}: {describe(plan.types[write.slot])}, {how}{suffix}")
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
