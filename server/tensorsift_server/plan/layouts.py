"""Resolves a plan's conditional choices for one call's inputs, without running anything.

Whether a VIEW step yields a view, and whether a step can overwrite an operand, depend on strides and on the
values of indices. A cached plan cannot record those, so `explain` finds them here, on views with no memory.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorsift._shared.dtypes import Array
from tensorsift_kernels.view import View
from tensorsift_server.ir.types import Type, bound, shapes_differ
from tensorsift_server.ir.values import Regions
from tensorsift_server.plan.steps import Method, Plan, Step

_NO_BUFFER: Any = None
_UNKNOWN: Any = object()


class Resolved(NamedTuple):
    """How one step would run."""

    #: The step's own method, or KERNEL for a VIEW that is not sure to yield one.
    method: Method
    #: Whether the result may alias the first operand's buffer.
    may_alias: bool = False
    #: For a view made of regions, how many there are.
    regions: int = 0
    #: The position of the operand that it overwrites. Unless the step is exact, that is not certain.
    overwrites: int | None = None


class Layouts:
    """The layout of each slot, and the resolved choices of each step."""

    def __init__(self, plan: Plan, arrays: Mapping[int, Array]) -> None:
        """`arrays` has the values of the host slots whose data came with the call."""
        self._arrays = arrays
        #: None stands for a value that is not a view, or whose strides are not known.
        self._views: dict[int, View | None] = {
            slot: _dense(plan.types[slot]) for slot in (*plan.on_host, *plan.program.stored.values())
        }
        #: One for each of the plan's steps.
        self.steps = [self._resolve(step) for step in plan.steps]

    def is_view(self, slot: int) -> bool:
        """Whether the value is surely a view. Otherwise reading it may make, and keep, a dense copy."""
        return self._views[slot] is not None

    def is_dense(self, slot: int | None) -> bool:
        view = None if slot is None else self._views[slot]
        return view is not None and view.is_dense

    def _resolve(self, step: Step) -> Resolved:
        self._views.update(zip(step.node.outputs, map(_dense, step.types), strict=True))
        if step.method is Method.PATCH:
            self._views[step.node.outputs[0]] = None
            return Resolved(Method.PATCH, may_alias=True)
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
            return Resolved(Method.VIEW if op.always_view else Method.KERNEL, may_alias=True)
        x = self._views[first] or _dense(step.given[0])
        found = op.as_view(step.node.message, step.types[0], x, *arguments)
        if isinstance(found, Regions):
            self._views[out] = None
            return Resolved(Method.VIEW, may_alias=True, regions=len(found.runs))
        if found is None:
            return Resolved(Method.KERNEL, may_alias=True)
        self._views[out] = found
        return Resolved(Method.VIEW, may_alias=True)


def _dense(declared: Type) -> View:
    return View(_NO_BUFFER, declared.dtype, tuple(map(bound, declared.shape)))
