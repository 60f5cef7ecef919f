"""Computes an upper bound on the device memory that a plan needs."""

import collections
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorsift._shared.wire import MAX_MESSAGE_BYTES
from tensorsift_kernels.cpu.runtime.memory import HUGE_PAGE_BYTES
from tensorsift_kernels.view import INT64
from tensorsift_server.ir.before_images import block_bytes, index_bytes
from tensorsift_server.ir.op import Role
from tensorsift_server.ir.overlay import POSITION_BYTES, SPARSE_RATIO
from tensorsift_server.ir.patch import PatchSize
from tensorsift_server.ir.selection import BLOCK_GRANULES
from tensorsift_server.ir.types import Type, is_known, max_bytes, max_elements
from tensorsift_server.ir.values import Boost
from tensorsift_server.plan.boosts import bias_bytes
from tensorsift_server.plan.expressions import is_elementwise
from tensorsift_server.plan.layouts import Layouts, Resolved
from tensorsift_server.plan.program import Write
from tensorsift_server.plan.steps import Method, Plan, Step

SMALL_SCRATCH_BYTES = 64 << 10  # Tables of offsets, counters and the like, which any kernel may allocate.


class Storage(NamedTuple):
    """A stored tensor's buffer."""

    capacity: int
    #: Whether it can grow and shrink by whole huge pages. Otherwise that takes a copy.
    is_resizable: bool


class Memory(NamedTuple):
    """What a bound needs to know of the device and of the stored tensors."""

    #: An allocation's charge.
    size_class: Callable[[int], int]
    #: The stored slots on other devices.
    remote: Sequence[int]
    #: By patched name.
    storage: Mapping[str, Storage]

    def outgrows(self, plan: Plan, write: Write) -> bool:
        """Whether a patched tensor may have to move to a longer buffer."""
        capacity, is_resizable = self.storage[write.name]
        return not is_resizable and max_bytes(plan.types[write.slot]) > capacity


def memory_bound(plan: Plan, layouts: Layouts, memory: Memory) -> int:
    simulation = _Simulation(plan, layouts, memory)
    for slot in (*plan.on_host, *memory.remote):
        simulation.allocate(slot)
    for step, resolved in zip(plan.steps, layouts.steps, strict=True):
        simulation.run(step, resolved)
    simulation.finish()
    return simulation.peak


@dataclass(eq=False)
class _Allocation:
    nbytes: int
    #: Whether it is a patch's layers. The next patch of a chain counts them again as its own.
    is_layers: bool
    #: How many live slots may use it.
    users: int = 1


class _Simulation:
    """Tracks the allocations that are live at each step, and their peak."""

    def __init__(self, plan: Plan, layouts: Layouts, memory: Memory) -> None:
        self.peak = 0
        self._plan, self._layouts, self._memory, self._size_class = plan, layouts, memory, memory.size_class
        #: The allocations that each live slot may use, and the size of them all.
        self._live: dict[int | None, set[_Allocation]] = collections.defaultdict(set)
        self._total = 0
        #: By slot: the temporaries of a fused step, which its reader allocates.
        self._fused_temporaries: dict[int, int] = {}

    def allocate(self, slot: int, nbytes: int | None = None, is_layers: bool = False) -> None:
        """Add an allocation for a slot: by default, a dense tensor of its type."""
        nbytes = self._size_class(max_bytes(self._plan.types[slot])) if nbytes is None else nbytes
        self._live[slot].add(_Allocation(nbytes, is_layers))
        self._total += nbytes
        self._update_peak(0)

    def run(self, step: Step, resolved: Resolved) -> None:
        out, method, layouts = step.node.outputs[0], resolved.method, self._layouts
        for at, slot in enumerate(step.operands):
            if (
                slot is not None
                and step.node.roles[at] is not Role.SHAPE
                and (at in resolved.copies if slot in layouts.patches else not layouts.is_view(slot))
            ):
                self.allocate(slot, self._copy_bytes(slot))
        if resolved.may_alias:
            self._alias(out, step.operands[:1], with_layers=not resolved.adds)
        if resolved.adds:
            self._add_layer(step, resolved.adds)
        if method is Method.FUSED:
            self._alias(out, step.operands)
            # An expression is one kernel, and a boost is part of one.
            shared = SMALL_SCRATCH_BYTES if is_elementwise(step) or step.boost else 0
            self._fused_temporaries[out] = self._temporaries(step, resolved) - shared
            if step.node.op.reads_part and not self._is_plain(step.operands[0]):  # It may run after all.
                self.allocate(out)
        elif method in (Method.KERNEL, Method.SEARCH):
            if resolved.overwrites is not None and step.exact:
                self._alias(out, [step.operands[resolved.overwrites]])
            else:
                for slot in step.node.outputs:
                    self.allocate(slot)
            self._update_peak(self._temporaries(step, resolved))
        for allocation in [allocation for slot in step.frees for allocation in self._live.pop(slot, ())]:
            allocation.users -= 1
            self._total -= 0 if allocation.users else allocation.nbytes

    def finish(self) -> None:
        """Add what outputs and writes need: copies, where they would share a buffer or are not dense."""
        plan, program, layouts = self._plan, self._plan.program, self._layouts
        stored = frozenset(program.stored.values())
        copied = [slot for slot in program.outputs if not layouts.is_dense(slot) or plan.roots[slot] & stored]
        outputs = [plan.types[slot] for slot in program.outputs]
        if sum(max_bytes(output) for output in outputs if is_known(output.shape)) > MAX_MESSAGE_BYTES:
            self._update_peak(MAX_MESSAGE_BYTES // 2)  # The reply is streamed, through a few chunks.
            copied = []
        for slot in copied:
            self.allocate(slot, self._copy_bytes(slot))
        owned = set(stored)
        for write in program.writes:
            is_shared = write.slot in owned or plan.roots[write.slot] != {write.slot}
            if write.name in plan.patched:
                self._commit_patch(write)
            if is_shared and (write.name not in plan.patched or self._is_copy_patched(write.slot)):
                self.allocate(write.slot, self._copy_bytes(write.slot))
            owned.add(write.slot)

    def _is_plain(self, slot: int | None) -> bool:
        return slot not in self._layouts.patches and self._layouts.is_dense(slot)

    def _is_copy_patched(self, slot: int) -> bool:
        """Whether a patched write's chain may have copied the tensor, and then patched or cut that copy."""
        copier = self._layouts.copied_by.get(slot)
        return copier is not None and copier.node.outputs[0] != slot

    def _add_layer(self, step: Step, adds: PatchSize) -> None:
        """Count a patch's layers, the dense updates and the sorting that make the last, and any merge."""
        out, item = step.node.outputs[0], step.types[0].dtype.size
        size, is_chain = self._layouts.patches[out].size, step.operands[0] in self._layouts.patches
        self.allocate(out, self._layers_bytes(size, item) * (1 + is_chain), is_layers=True)
        making = 2 * self._layers_bytes(adds, item) + self._size_class(2 * adds.rows * POSITION_BYTES)
        making += self._size_class(4 * adds.elements * item) if item == 2 else 0  # Sums in float32.
        self._update_peak(SMALL_SCRATCH_BYTES + making + is_chain * self._merge_bytes(size, item))

    def _commit_patch(self, write: Write) -> None:
        """Count the merged layers, the room for before-images, and a buffer that grows or is replaced."""
        old, new = self._plan.types[self._plan.program.stored[write.name]], self._plan.types[write.slot]
        before, after, nbytes = max_bytes(old), max_bytes(new), SMALL_SCRATCH_BYTES // 8
        if patched := self._layouts.patches.get(write.slot):
            size, item = patched.size, new.dtype.size
            nbytes += self._merge_bytes(size, item) + index_bytes(size.rows)
            nbytes += block_bytes(size.rows, size.length * item)
        capacity, is_resizable = self._memory.storage[write.name]
        if after > capacity:
            nbytes += (
                after - capacity + HUGE_PAGE_BYTES if is_resizable else self._size_class(after + after // 4)
            )
        moved = min(
            before, (HUGE_PAGE_BYTES if is_resizable else capacity) // 2
        )  # Shorter than this, it moves.
        if after < moved or not is_known(new.shape):
            nbytes += self._size_class(min(after, moved))
        self.allocate(write.slot, nbytes)

    def _layers_bytes(self, size: PatchSize, item: int) -> int:
        return self._size_class(size.elements * item) + self._size_class(8 * size.rows)

    def _merge_bytes(self, size: PatchSize, item: int) -> int:
        return self._layers_bytes(size, item) + self._size_class(size.rows * (POSITION_BYTES + 8))

    def _copy_bytes(self, slot: int) -> int:
        """A dense copy of the slot. A view of a patch is read in blocks, or else from a copy of the patch."""
        declared, patched = self._plan.types[slot], self._layouts.patches.get(slot)
        nbytes = self._size_class(max_bytes(declared))
        if not patched:
            return nbytes
        if not self._layouts.is_dense(slot):
            nbytes += self._size_class(min(max_bytes(patched.whole), SPARSE_RATIO * max_bytes(declared)))
        return nbytes + self._read_bytes(min(max_elements(declared), patched.size.elements), declared)

    def _read_bytes(self, count: int, x: Type) -> int:
        """The scratch for finding `count` elements in an overlay's layers."""
        return self._size_class(count * x.dtype.size) + 2 * self._size_class(8 * BLOCK_GRANULES)

    def _temporaries(self, step: Step, resolved: Resolved) -> int:
        """Dense copies of operands, indices widened to int64, and the kernels' scratch."""
        op, arguments = step.node.op, (step.node.message, step.types, *step.given)
        total = SMALL_SCRATCH_BYTES + self._size_class(op.scratch(*arguments))
        has_bias = step.boost and step.boost[1] is not Boost.SCALE
        if has_bias and step.given[0].shape[-1:] != step.given[1].shape[-1:]:  # It is copied for each row.
            total += self._size_class(bias_bytes(step))
        if op.reads_part and not self._is_plain(step.operands[0]):
            count = min(op.reads_part(*arguments), max_elements(step.given[0]) * SPARSE_RATIO)
            total += 2 * self._read_bytes(count, step.given[0])
            total += self._size_class(POSITION_BYTES * max_elements(step.given[1]))
        for at, (slot, role, operand) in enumerate(
            zip(step.operands, step.node.roles, step.given, strict=True)
        ):
            if slot is not None and isinstance(operand, Type) and role is not Role.SHAPE:
                total += self._fused_temporaries.pop(slot, 0)
                if not self._layouts.is_dense(slot) and (at or not resolved.in_place):
                    total += self._size_class(max_bytes(operand))
                if role is Role.INDICES and operand.dtype != INT64:
                    total += self._size_class(8 * max_elements(operand))
        return total

    def _alias(self, slot: int, others: list[int | None], with_layers: bool = True) -> None:
        for allocation in set().union(*(self._live[other] for other in others)) - self._live[slot]:
            if with_layers or not allocation.is_layers:
                allocation.users += 1
                self._live[slot].add(allocation)

    def _update_peak(self, temporaries: int) -> None:
        self.peak = max(self.peak, temporaries + self._total)
