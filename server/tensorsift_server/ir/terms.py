"""Terms: elementwise results that are not computed yet. A tree of them runs as one expression."""

from __future__ import annotations

import itertools
from typing import Any

from tensorsift_kernels.expression import Instruction, Opcode
from tensorsift_kernels.view import DType, Shape, View
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.values import as_view

_SERIALS = itertools.count()


class Term:
    """One instruction, on views and other terms. They all broadcast to the shape that it is evaluated in."""

    __slots__ = ("dtype", "instruction", "operands", "serial", "shape")

    #: Set when it stands for a value of a program.
    shape: Shape

    def __init__(self, opcode: Opcode, *operands: View | Term, parameter: Any = None) -> None:
        self.operands = operands
        self.instruction = Instruction(opcode, operands[-1].dtype, (), parameter)
        self.dtype: DType = self.instruction.result
        #: Terms run in the order of their creation, for which the planner has counted the registers.
        self.serial = next(_SERIALS)


def evaluate(cx: Context, term: Term, out: View) -> View:
    """Compute a term into `out`, and return that."""
    terms, numbers = [term], dict[View | Term, int]()
    for reader in terms:
        for operand in reader.operands:
            if isinstance(operand, View):
                numbers.setdefault(operand, len(numbers))
            elif operand not in terms:
                terms.append(operand)
    inputs = [as_view(cx, view).broadcast_to(out.shape) for view in numbers]  # type: ignore[arg-type]
    expression = []
    for each in sorted(terms, key=lambda each: each.serial):
        opcode, dtype, _, parameter = each.instruction
        expression.append(Instruction(opcode, dtype, tuple([numbers[x] for x in each.operands]), parameter))
        numbers[each] = len(numbers)
    cx.backend.elementwise(cx.launch, tuple(expression), inputs, out)
    return out


def fill(cx: Context, out: View, bits: int) -> View:
    """Set every element of `out` to these bits, and return it."""
    cx.backend.elementwise(cx.launch, (Instruction(Opcode.CONSTANT, out.dtype, (), bits),), (), out)
    return out
