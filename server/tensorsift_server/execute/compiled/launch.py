"""The launch of one step of a compiled plan, whatever its op."""

from collections.abc import Callable, Hashable
from typing import Any

from tensorsift_kernels.view import View
from tensorsift_server.device.device import INLINE_BYTES
from tensorsift_server.execute.compiled.scratch import GiveUp, Scratch
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.dtypes import array_of
from tensorsift_server.ir.types import Type, is_known, max_bytes, max_elements
from tensorsift_server.ir.values import Fused
from tensorsift_server.plan import traffic
from tensorsift_server.plan.inference import retyped_step
from tensorsift_server.plan.steps import Method, Plan, Step

TYPINGS = 16  # A step remembers its results' types for this many combinations of its operands' shapes.
TYPING_BYTES = 640


class StepLaunch:
    """Validates and types a step once for each combination of shapes. Its methods take the values by slot."""

    def __init__(self, plan: Plan, step: Step, cx: Context, scratch: Scratch, budget: int) -> None:
        self._step, self._stored = step, set(plan.program.stored.values())
        self._cx, self._scratch, self._budget = cx, scratch, budget
        self._typings: dict[Hashable, tuple[Results, int]] = {}

    def run(self, values: list[Any]) -> None:
        step, cx = self._step, self._cx
        op, message = step.node.op, step.node.message
        operands, results, cost = self._begin(values)
        self._scratch.traffic += cost
        if self._scratch.traffic > INLINE_BYTES:
            raise GiveUp
        result: Any
        if step.method is Method.FUSED:
            result = Fused(*results.types[0], message, operands)  # type: ignore[call-arg]
        elif step.method is Method.SEARCH and op.fusion and (search := op.fusion.search):
            scan = search.prepare(message, cx, results, *operands)
            if scan.values.size:
                cx.backend.search(cx.launch, *scan)
            result = search.finish(message, cx, results, scan)
        elif op.always_view and op.as_view and (view := op.as_view(message, results.types[0], *operands)):
            result = view
        else:
            result = op.run(message, cx, results, *operands)
        if op.results == 1:
            values[step.node.outputs[0]] = result
        else:
            for slot, value in zip(step.node.outputs, result, strict=True):
                values[slot] = value

    def bind(self, values: list[Any]) -> Callable[[], bool] | None:
        """Allocate the step's result and lay out its launch, if its op can for these operands."""
        node = self._step.node
        operands, results, _ = self._begin(values)
        if not (node.op.bind and is_known(results.types[0].shape)):
            return None
        out: View = self._cx.output(results)
        values[node.outputs[0]] = out
        return node.op.bind(node.message, self._cx, out, *operands)

    def _begin(self, values: list[Any]) -> tuple[list[Any], Results, int]:
        """The op's operands, its results' types and its traffic."""
        step = self._step
        operands: list[Any] = [None if slot is None else values[slot] for slot in step.operands]
        shapes = tuple([operand and operand.shape for operand in operands])
        results, cost = self._typings.get(shapes) or self._type(shapes, values)
        for at in step.numbers:
            given = step.given[at]
            operands[at] = given if isinstance(given, int) else array_of(operands[at]).item()
        return operands, results, cost

    def _type(self, shapes: Hashable, values: list[Any]) -> tuple[Results, int]:
        slots = [slot for slot in self._step.operands if slot is not None]
        types = {slot: Type(values[slot].dtype, values[slot].shape) for slot in slots}
        step = retyped_step(self._step, types)
        # Fusion may depend on whether a tensor is empty, and even a view is refused if it exceeds the budget.
        if not all(map(max_elements, types.values())) or max(map(max_bytes, step.types)) > self._budget:
            raise GiveUp
        if len(self._typings) == TYPINGS:
            del self._typings[next(iter(self._typings))]
        cost = traffic.STEP_BYTES + traffic.of_step(step, self._stored)
        typing = self._typings[shapes] = Results(step.types, step.wanted), cost
        return typing
