"""The launch of one step of a compiled plan, whatever its op."""

from collections.abc import Hashable
from typing import Any

from tensorsift_kernels.cpu.runtime.device import SPLIT_BYTES
from tensorsift_server.execute.compiled.scratch import GiveUp, Scratch
from tensorsift_server.execute.search import Search, search_together
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.dtypes import array_of
from tensorsift_server.ir.op import Derivation
from tensorsift_server.ir.types import Type, max_bytes, max_elements
from tensorsift_server.plan import traffic
from tensorsift_server.plan.boosts import broadcasts_scores
from tensorsift_server.plan.inference import retyped_step
from tensorsift_server.plan.steps import Method, Plan, Step
from tensorsift_server.store.catalogue import Catalogue
from tensorsift_server.store.entry import Entry

MAX_TRAFFIC = SPLIT_BYTES  # Of one run. More would be worth a second thread.
TYPINGS = 16  # A step remembers its results' types for this many combinations of its operands' shapes.
TYPING_BYTES = 640


class StepLaunch:
    """Validates and types a step once for each combination of shapes."""

    def __init__(
        self, plan: Plan, step: Step, cx: Context, scratch: Scratch, catalogue: Catalogue, budget: int
    ) -> None:
        self._step, self._stored = step, set(plan.program.stored.values())
        self._cx, self._scratch, self._catalogue, self._budget = cx, scratch, catalogue, budget
        self._typings: dict[Hashable, tuple[Results, int]] = {}

    def run(self, values: list[Any]) -> None:
        """Fill in the step's results among the plan's values, which are listed by slot."""
        step, cx = self._step, self._cx
        op, message = step.node.op, step.node.message
        operands: list[Any] = [None if slot is None else values[slot] for slot in step.operands]
        shapes = tuple([operand and operand.shape for operand in operands])
        results, cost = self._typings.get(shapes) or self._type(shapes, values)
        self._scratch.traffic += cost
        if self._scratch.traffic >= MAX_TRAFFIC:
            raise GiveUp
        for at in step.numbers:
            given = step.given[at]
            operands[at] = given if isinstance(given, int) else array_of(operands[at]).item()
        result: Any
        if step.method is Method.FUSED:
            result = step.defer(cx, results.types[0], operands)
        elif step.method is Method.SEARCH and op.fusion and (search := op.fusion.search):
            scan = search.prepare(message, cx, results, *operands)
            if scan.values.size:
                search_together(cx, [Search(scan)])
            result = search.finish(message, cx, results, scan)
        elif step.derives_from is not None and op.derivation:
            result = self._derive(op.derivation, self._catalogue.get(step.derives_from), results, operands)
        elif op.always_view and op.as_view and (view := op.as_view(message, results.types[0], *operands)):
            result = view
        else:
            result = op.run(message, cx, results, *operands)
        if op.results == 1:
            values[step.node.outputs[0]] = result
        else:
            for slot, value in zip(step.node.outputs, result, strict=True):
                values[slot] = value

    def _derive(self, derivation: Derivation, entry: Entry, results: Results, operands: list[Any]) -> Any:
        node = self._step.node
        if structure := entry.ready(derivation.structure):
            self._scratch.structures.append(structure)
            if result := derivation.run(node.message, self._cx, results, structure, *operands):
                return result
        if derivation.structure.bytes_for(entry.view, entry.device.backend):
            raise GiveUp  # The interpreter scans, and has one built.
        return node.op.run(node.message, self._cx, results, *operands)

    def _type(self, shapes: Hashable, values: list[Any]) -> tuple[Results, int]:
        slots = [slot for slot in self._step.operands if slot is not None]
        types = {slot: Type(values[slot].dtype, values[slot].shape) for slot in slots}
        step = retyped_step(self._step, types)
        assumed = traffic.with_rows(step)  # If there are many more, the scratch buffer runs out.
        # Fusion may depend on whether a tensor is empty, and even a view is refused if it exceeds the budget.
        if not all(map(max_elements, types.values())) or max(map(max_bytes, assumed.types)) > self._budget:
            raise GiveUp
        if broadcasts_scores(step):
            raise GiveUp
        if len(self._typings) == TYPINGS:
            del self._typings[next(iter(self._typings))]
        cost = traffic.STEP_BYTES + traffic.of_step(assumed, self._stored)
        typing = self._typings[shapes] = Results(step.types, step.wanted), cost
        return typing
