"""Computes an upper bound on the device memory that a plan needs."""

from collections.abc import Callable, Iterable

from tensorsift_kernels.view import INT64
from tensorsift_server.ir.op import Role
from tensorsift_server.ir.patch import POSITION_BYTES
from tensorsift_server.ir.types import Type, max_bytes, max_elements
from tensorsift_server.plan.layouts import Layouts, Resolved
from tensorsift_server.plan.steps import Method, Plan, Step

SMALL_SCRATCH_BYTES = 64 << 10  # Tables of offsets, counters and the like, which any kernel may allocate.


def memory_bound(
    plan: Plan, layouts: Layouts, remote: Iterable[int], size_class: Callable[[int], int]
) -> int:
    """`remote` has the stored slots on other devices. `size_class` gives an allocation's charge."""
    simulation = _Simulation(plan, layouts, size_class)
    for slot in (*plan.on_host, *remote):
        simulation.allocate(slot)
    for step, resolved in zip(plan.steps, layouts.steps, strict=True):
        simulation.run(step, resolved)
    simulation.finish()
    return simulation.peak


class _Simulation:
    """Tracks the allocations that are live at each step, and their peak."""

    def __init__(self, plan: Plan, layouts: Layouts, size_class: Callable[[int], int]) -> None:
        self.peak = 0
        self._plan, self._layouts, self._size_class = plan, layouts, size_class
        #: Each allocation's size, and the live slots that may use it.
        self._live: list[tuple[int, set[int]]] = []
        #: By slot: the temporaries of a fused step, which its reader allocates.
        self._fused_temporaries: dict[int, int] = {}

    def allocate(self, slot: int, nbytes: int | None = None) -> None:
        """Add an allocation for a slot: by default, a dense copy of it."""
        nbytes = max_bytes(self._plan.types[slot]) if nbytes is None else nbytes
        self._live.append((self._size_class(nbytes), {slot}))
        self._update_peak(0)

    def run(self, step: Step, resolved: Resolved) -> None:
        out, method = step.node.outputs[0], resolved.method
        for at, slot in enumerate(step.operands):
            if slot is not None and not self._layouts.is_view(slot) and (at or method is not Method.PATCH):
                self.allocate(slot)
        if resolved.may_alias:
            self._alias(out, step.operands[:1])
        if method is Method.FUSED:
            self._alias(out, step.operands)
            self._fused_temporaries[out] = self._temporaries(step)
        elif method is Method.PATCH and step.fallback is not Method.VIEW:
            updates = step.node.op.patch_bytes(step.node.message, step.types, *step.given)
            earlier = sum(nbytes for nbytes, users in self._live if out in users)
            self.allocate(out, 4 * updates + updates // step.types[0].dtype.size * POSITION_BYTES + earlier)
            self._update_peak(self._temporaries(step))
        elif method in (Method.KERNEL, Method.SEARCH):
            if resolved.overwrites is not None and step.exact:
                self._alias(out, [step.operands[resolved.overwrites]])
            else:
                for slot in step.node.outputs:
                    self.allocate(slot)
            self._update_peak(self._temporaries(step))
        for _, users in self._live:
            users.difference_update(step.frees)
        self._live = [allocation for allocation in self._live if allocation[1]]

    def finish(self) -> None:
        """Add the copies that outputs and writes need, where they would share a buffer or are not dense."""
        plan, program = self._plan, self._plan.program
        stored = frozenset(program.stored.values())
        for slot in program.outputs:
            if not self._layouts.is_dense(slot) or plan.roots[slot] & stored:
                self.allocate(slot)
        owned = set(stored)
        for write in program.writes:
            is_shared = write.slot in owned or plan.roots[write.slot] != {write.slot}
            if is_shared and write.name not in plan.patched:
                self.allocate(write.slot)
            owned.add(write.slot)

    def _temporaries(self, step: Step) -> int:
        """Dense copies of operands, indices widened to int64, and the kernels' scratch."""
        scratch = step.node.op.scratch(step.node.message, step.types, *step.given)
        total = SMALL_SCRATCH_BYTES + self._size_class(scratch)
        for slot, role, operand in zip(step.operands, step.node.roles, step.given, strict=True):
            if slot is not None and isinstance(operand, Type) and role is not Role.SHAPE:
                total += self._fused_temporaries.get(slot, 0)
                total += 0 if self._layouts.is_dense(slot) else self._size_class(max_bytes(operand))
                if role is Role.INDICES and operand.dtype != INT64:
                    total += self._size_class(8 * max_elements(operand))
        return total

    def _alias(self, slot: int, others: list[int | None]) -> None:
        for _, users in self._live:
            if not users.isdisjoint(others):
                users.add(slot)

    def _update_peak(self, temporaries: int) -> None:
        self.peak = max(self.peak, temporaries + sum(nbytes for nbytes, _ in self._live))
