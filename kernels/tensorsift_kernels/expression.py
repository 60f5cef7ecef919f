"""Expressions: short programs of elementwise instructions, which a backend runs in one pass.

*Values* are numbered: the inputs first, and then the result of each instruction. The last is the output. An
instruction gives the same bits wherever it stands, and on every backend, except for EXP and LOG on an x86
without FMA. A NaN that arithmetic gives is the positive quiet NaN with no payload. 16-bit floats are computed
in float32, and rounded by each instruction.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from tensorsift_kernels.view import BOOL, DType

MAX_INPUTS, MAX_INSTRUCTIONS = 16, 32
#: The most results that may be waiting for a later instruction. They fill 32 KiB of a GPU's shared memory.
MAX_REGISTERS = 8


class Opcode(enum.IntEnum):
    """What an instruction computes. Its operands and its result have its dtype, except where said."""

    # Of numbers. Integers wrap.
    ADD = 0
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    MINIMUM = enum.auto()  # NaN if either operand is, and -0.0 is below 0.0.
    MAXIMUM = enum.auto()
    # Of floats.
    DIVIDE = enum.auto()
    SQRT = enum.auto()
    EXP = enum.auto()
    LOG = enum.auto()
    # Comparisons of any dtype, by IEEE's rules. They give bools.
    LESS = enum.auto()
    LESS_EQUAL = enum.auto()
    EQUAL = enum.auto()
    NOT_EQUAL = enum.auto()
    #: `x == y or abs(x - y) < parameter`: exact for integers, and in float64 for floats.
    CLOSE = enum.auto()
    # The rest need only the bits of an element.
    #: Whether the operand passes the parameter, a `KeyRange`. It gives bools.
    MATCH = enum.auto()
    # Bitwise on integers, and logical on bools.
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    INVERT = enum.auto()
    # Of integers. A count that is negative, or not below the width, shifts every bit out.
    SHIFT_LEFT = enum.auto()
    SHIFT_RIGHT = enum.auto()
    # These change only the sign of a float, even a NaN. Signed integers wrap.
    NEGATE = enum.auto()
    ABS = enum.auto()
    #: The second operand where the first, a bool, is true, and otherwise the third.
    WHERE = enum.auto()
    #: With no operand: the element whose bits are the parameter.
    CONSTANT = enum.auto()
    #: With no operand: each element's row-major position, as an int64.
    POSITION = enum.auto()
    #: To the parameter, a `DType`, as `Backend.cast` does. Every value must fit.
    CAST = enum.auto()


class Instruction(NamedTuple):
    opcode: Opcode
    dtype: DType
    operands: tuple[int, ...] = ()
    parameter: Any = None

    @property
    def result(self) -> DType:
        if Opcode.LESS <= self.opcode <= Opcode.MATCH:
            return BOOL
        dtype: DType = self.parameter if self.opcode is Opcode.CAST else self.dtype
        return dtype


Expression: TypeAlias = tuple[Instruction, ...]


def allocate_registers(operands: Sequence[Sequence[int]], inputs: int) -> list[int]:
    """A register for the result of each instruction but the last, given their operands.

    An instruction may get the register of an operand that it is the last to read.
    """
    last_reader = {value: number for number, values in enumerate(operands) for value in values}
    holders: dict[int, int] = {}
    registers = []
    for number in range(len(operands) - 1):
        holders = {register: value for register, value in holders.items() if last_reader[value] > number}
        registers.append(register := next(free for free in range(len(holders) + 1) if free not in holders))
        holders[register] = inputs + number
    return registers


def greatest_close_distance(dtype: DType, tolerance: float) -> int:
    """The greatest difference between two integers that CLOSE accepts."""
    widest = 2 * dtype.magnitude_mask + 1
    return widest if tolerance > widest else max(0, -int(-tolerance // 1) - 1)
