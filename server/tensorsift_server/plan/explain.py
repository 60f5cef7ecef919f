"""Walks a plan with views that have no memory, to describe it and to bound what it needs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tensorsift._shared.dtypes import Array
from tensorsift.v1 import service_pb2
from tensorsift_kernels.view import INT64, View
from tensorsift_server.errors import quoted
from tensorsift_server.ir.dtypes import CODE
from tensorsift_server.ir.op import Role
from tensorsift_server.ir.patch import POSITION_BYTES
from tensorsift_server.ir.types import MAX_BYTES, Type, bound, describe, max_bytes, max_elements
from tensorsift_server.ir.values import Regions
from tensorsift_server.plan.steps import Plan, Step

SMALL_SCRATCH_BYTES = 64 << 10  # Tables of offsets, counters and the like, which any kernel may take.
_NOWHERE: Any = None


class Report(NamedTuple):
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
    plan: Plan, device: str, arrays: Mapping[int, Array], moved: list[int], charge: Callable[[int], int]
) -> Report:
    """`arrays` has those host slots whose elements are at hand, `moved` the stored slots that lie on
    another device, and `charge` gives what the budget takes for an allocation of some size."""
    walk = _Walk(plan, arrays, charge)
    for slot in [*plan.on_host, *moved]:
        walk.hold(slot)
    lines = {step.node.position: f"{step.node}: dropped, since nothing reads it" for step in plan.dropped}
    for step in plan.steps:
        results = [
            describe(one) if wanted else "unused" for one, wanted in zip(step.types, step.wanted, strict=True)
        ]
        lines[step.node.position] = ", ".join(
            [f"{step.node}: {' and '.join(results)} on {device}", *walk.take(step)]
        )
    text = [lines[position] for position in sorted(lines)]
    text += walk.finish()
    return Report(walk.peak, "\n".join([*text, f"memory: at most {walk.peak:,} bytes on {device}"]))


class _Walk:
    def __init__(self, plan: Plan, arrays: Mapping[int, Array], charge: Callable[[int], int]) -> None:
        self.peak = 0
        self._plan, self._arrays, self._charge = plan, arrays, charge
        #: The layout of each live slot. None stands for one that may have to be made dense.
        self._layouts: dict[int, View | None] = {
            slot: _dense(plan.types[slot]) for slot in (*plan.on_host, *plan.program.stored.values())
        }
        #: Each allocation's size, and the live slots that may be using it.
        self._held: list[tuple[int, set[int]]] = []
        self._absorbed_copies: dict[int, int] = {}

    def hold(self, slot: int, nbytes: int | None = None) -> None:
        self._held.append((self._charge(self._bytes(slot)) if nbytes is None else nbytes, {slot}))
        self._reach(0)

    def take(self, step: Step) -> list[str]:
        """Account for a step, and say what is special about it."""
        node, out = step.node, step.node.outputs[0]
        self._layouts.update({slot: _dense(self._plan.types[slot]) for slot in node.outputs})
        for at, slot in enumerate(step.operands):
            if slot is not None and self._layouts[slot] is None and not (step.try_patch and at == 0):
                self.hold(slot)  # Regions and patches keep their dense copy.
        if step.fused_into:
            self._share(out, step.operands)
            self._absorbed_copies[out] = self._temporaries(step)
            notes = [f"fused into {step.fused_into.node}"]
        else:
            notes = self._as_view(step) or self._as_patch(step) or self._launch(step)
        for _, users in self._held:
            users.difference_update(step.frees)
        self._held = [held for held in self._held if held[1]]
        return notes

    def finish(self) -> list[str]:
        program, lines = self._plan.program, []
        stored = frozenset(program.stored.values())
        for slot in program.outputs:
            if self._is_virtual(slot) or self._plan.roots[slot] & stored:
                self.hold(slot)
        for number, write in enumerate(program.writes):
            how = "patched in place" if write.name in self._plan.patched else "stored"
            lines.append(f"{quoted(write.name)}: {describe(self._plan.types[write.slot])}, {how}")
            repeated = any(write.slot == other.slot for other in program.writes[:number])
            if how == "stored" and (
                repeated or self._plan.roots[write.slot] != {write.slot} or write.slot in stored
            ):
                self.hold(write.slot)
        return lines + [f"{quoted(name)}: deleted" for name in program.deletes]

    def _as_view(self, step: Step) -> list[str]:
        if not step.try_view:
            return []
        out, (first, *others) = step.node.outputs[0], step.operands
        assert first is not None
        self._share(out, [first])
        if step.try_patch and self._layouts[first] is None:
            self._layouts[out] = None
            return ["patch"]
        arguments = [
            step.given[at] if slot is None or at in step.numbers else self._arrays.get(slot, ...)
            for at, slot in enumerate(others, 1)
        ]
        if not step.exact or any(argument is ... for argument in arguments):
            self._layouts[out] = None
            return ["view"] if step.node.op.always_view else []
        assert step.node.op.as_view
        x = self._layouts[first] or _dense(step.given[0])
        found = step.node.op.as_view(step.node.message, step.types[0], x, *arguments)
        if isinstance(found, Regions):
            self._layouts[out] = None
            return [f"view of {len(found.runs)} regions"]
        if found is not None:
            self._layouts[out] = found
        return [] if found is None else ["view"]

    def _as_patch(self, step: Step) -> list[str]:
        if not step.try_patch or step.try_view:
            return []
        out = step.node.outputs[0]
        updates = step.node.op.patch_bytes(step.node.message, step.types, *step.given)
        cost = 4 * updates + updates // step.types[0].dtype.size * POSITION_BYTES
        self._share(out, step.operands[:1])
        self._layouts[out] = None
        earlier = sum(nbytes for nbytes, users in self._held if out in users)
        self.hold(out, self._charge(cost + earlier))
        self._reach(self._temporaries(step))
        return ["patch"]

    def _launch(self, step: Step) -> list[str]:
        notes = [
            f"with {other.node}"
            for other in self._plan.steps
            if step.node.op.fusion and other.fused_into is step
        ]
        reusable = [at for at in step.overwritable if not self._is_virtual(step.operands[at])]
        if reusable and step.exact:
            self._share(step.node.outputs[0], [step.operands[reusable[0]]])
            notes.append(f"in place in {step.node.fields[reusable[0]]}")
        else:
            for slot in step.node.outputs:
                self.hold(slot)
            notes += [
                f"in place in {step.node.fields[at]} if its extents allow"
                for at in step.overwritable[:1]
                if not step.exact
            ]
        self._reach(self._temporaries(step))
        return notes

    def _temporaries(self, step: Step) -> int:
        """Dense copies of operands, widened indices, and the kernels' scratch."""
        total = SMALL_SCRATCH_BYTES + self._charge(
            step.node.op.scratch(step.node.message, step.types, *step.given)
        )
        for slot, role, one in zip(step.operands, step.node.roles, step.given, strict=True):
            if slot is not None and isinstance(one, Type) and role is not Role.SHAPE:
                total += self._absorbed_copies.get(slot, 0)
                total += self._charge(max_bytes(one)) if self._is_virtual(slot) else 0
                if role is Role.INDICES and one.dtype != INT64:
                    total += self._charge(8 * max_elements(one))
        return total

    def _share(self, slot: int, others: list[int | None]) -> None:
        for _, users in self._held:
            if not users.isdisjoint(others):
                users.add(slot)

    def _is_virtual(self, slot: int | None) -> bool:
        layout = self._layouts[slot] if slot is not None else None
        return layout is None or not layout.is_dense

    def _bytes(self, slot: int) -> int:
        return max_bytes(self._plan.types[slot])

    def _reach(self, extra: int) -> None:
        self.peak = max(self.peak, extra + sum(nbytes for nbytes, _ in self._held))


def _dense(one: Type) -> View:
    return View(_NOWHERE, one.dtype, tuple(map(bound, one.shape)))
