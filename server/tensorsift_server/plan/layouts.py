"""Resolves a plan's conditional choices for one call's inputs, without running anything.

Whether a VIEW step yields a view, and whether a step can overwrite an operand, depend on strides and on the
values of indices. Whether a PATCH step yields a patch depends on sizes. A cached plan cannot record those, so
`explain` finds them here, on views with no memory.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorsift._shared.dtypes import Array
from tensorsift_kernels.view import View
from tensorsift_server.ir.op import Role
from tensorsift_server.ir.overlay import is_sparse
from tensorsift_server.ir.patch import PatchSize
from tensorsift_server.ir.types import Type, bound, is_known, max_elements, shapes_differ
from tensorsift_server.ir.values import Regions
from tensorsift_server.plan.steps import Method, Plan, Step

_NO_BUFFER: Any = None
_UNKNOWN: Any = object()


class Resolved(NamedTuple):
    """How one step would run."""

    #: The step's own method, or KERNEL for a VIEW or a PATCH that is not sure to yield one.
    method: Method
    #: Whether the result may alias the first operand's buffer.
    may_alias: bool = False
    #: For a view made of regions, how many there are.
    regions: int = 0
    #: The position of the operand that it overwrites. Unless the step is exact, that is not certain.
    overwrites: int | None = None
    #: For a step that may yield a patch, what it adds to that.
    adds: PatchSize | None = None
    #: Whether it reads part of its first operand in place, and so surely makes no dense copy of it.
    in_place: bool = False
    #: The positions of the operands that are patches, of which it may need a dense copy.
    copies: tuple[int, ...] = ()


class Patched(NamedTuple):
    """A value that may be a patch, or a view of one."""

    #: The type of the patch itself, and a bound on all of its layers.
    whole: Type
    size: PatchSize


class Layouts:
    """The layout of each slot, and the resolved choices of each step."""

    def __init__(self, plan: Plan, arrays: Mapping[int, Array]) -> None:
        """`arrays` has the values of the host slots whose data came with the call."""
        self._arrays = arrays
        #: None stands for a value that is not a view, or whose strides are not known.
        self._views: dict[int, View | None] = {
            slot: _dense(plan.types[slot]) for slot in (*plan.on_host, *plan.program.stored.values())
        }
        #: The slots that are surely views, though their strides are not known.
        self._strided: set[int] = set()
        self.patches: dict[int | None, Patched] = {}
        #: The slots that were to be patches of a stored tensor, and the step that may copy it instead.
        self.copied_by: dict[int | None, Step] = {}
        #: One for each of the plan's steps.
        self.steps = [self._resolve(step) for step in plan.steps]

    def is_view(self, slot: int) -> bool:
        """Whether the value is surely a view. Otherwise reading it may make, and keep, a dense copy."""
        return self._views[slot] is not None or slot in self._strided

    def is_dense(self, slot: int | None) -> bool:
        view = None if slot is None else self._views[slot]
        return view is not None and view.is_dense

    def _resolve(self, step: Step) -> Resolved:
        first, out, reads_part = step.operands[0], step.node.outputs[0], step.node.op.reads_part
        resolved = self._resolve_method(step)
        if resolved.may_alias and first in self.copied_by:
            self.copied_by.setdefault(out, self.copied_by[first])
        if (
            step.method is Method.VIEW
            and first in self.patches
            and (resolved.method is Method.VIEW or not self._views[out])
        ):
            self.patches[out] = self.patches[first]
        if reads_part and is_known(step.given[0].shape):
            count = reads_part(step.node.message, step.types, *step.given)
            resolved = resolved._replace(in_place=is_sparse(count, max_elements(step.given[0])))
        keeps_first = resolved.in_place or resolved.method in (Method.VIEW, Method.PATCH)
        operands = enumerate(zip(step.operands, step.node.roles, strict=True))
        copies = (at for at, (slot, role) in operands if slot in self.patches and role is not Role.SHAPE)
        return resolved._replace(copies=tuple(at for at in copies if at or not keeps_first))

    def _resolve_patch(self, step: Step) -> Resolved:
        first, out, x = step.operands[0], step.node.outputs[0], step.given[0]
        if adds := step.node.op.patch_size(step.node.message, step.types, *step.given):
            size = (self.patches[first].size if first in self.patches else PatchSize()).plus(adds)
            if size.is_worthwhile(x):
                self.patches[out] = Patched(step.types[0], size)
                return Resolved(Method.PATCH, may_alias=True, adds=adds)
        self.copied_by[out] = step
        if not adds or (step.exact and first not in self.patches):
            return Resolved(Method.KERNEL)
        # It may yet be a patch, of no more than is worthwhile.
        self.patches[out] = Patched(step.types[0], size.at_most_worthwhile(x))
        return Resolved(Method.KERNEL, may_alias=True, adds=adds.at_most_worthwhile(x))

    def _resolve_method(self, step: Step) -> Resolved:
        self._views.update(zip(step.node.outputs, map(_dense, step.types), strict=True))
        if step.method is Method.PATCH:
            return self._resolve_patch(step)
        if step.is_prefix:
            return Resolved(Method.VIEW, may_alias=True)
        if step.method is Method.VIEW:
            return self._resolve_view(step)
        for at in step.overwritable:
            has_shape = not shapes_differ(step.given[at].shape, step.types[0].shape)
            if has_shape and (self.is_dense(step.operands[at]) or not step.exact):
                return Resolved(step.method, overwrites=at)
        return Resolved(step.method)

    def _resolve_view(self, step: Step) -> Resolved:
        op, out, (first, *others) = step.node.op, step.node.outputs[0], step.operands
        assert first is not None
        assert op.as_view
        arguments = [
            step.given[at] if slot is None or at in step.numbers else self._arrays.get(slot, _UNKNOWN)
            for at, slot in enumerate(others, 1)
        ]
        if not step.exact or any(argument is _UNKNOWN for argument in arguments):
            self._views[out] = None
            self._strided.update([out] * op.always_view)
            return Resolved(Method.VIEW if op.always_view else Method.KERNEL, may_alias=True)
        x = self._views[first] or _dense(step.given[0])
        found = op.as_view(step.node.message, step.types[0], x, *arguments)
        if isinstance(found, Regions) and first not in self.patches:
            self._views[out] = None
            return Resolved(Method.VIEW, may_alias=True, regions=len(found.runs))
        if not isinstance(found, View):
            return Resolved(Method.KERNEL, may_alias=True)
        self._views[out] = found
        return Resolved(Method.VIEW, may_alias=True)


def _dense(declared: Type) -> View:
    return View(_NO_BUFFER, declared.dtype, tuple(map(bound, declared.shape)))
