"""What each instruction does to a chunk. Its result replaces its first operand.

A slot holds an element's bits, with the top one repeated. That keeps the order of unsigned integers too.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr, T, U
from tensorsift_kernels.cuda.ops.cast import Format, converted
from tensorsift_kernels.cuda.primitives.dtypes import float_of
from tensorsift_kernels.cuda.primitives.exp_log import exp, log
from tensorsift_kernels.cuda.primitives.intrinsics import (
    as_type_of,
    bits_of,
    divide,
    from_bits,
    local,
    multiply,
    narrow,
    per_chunk,
    shift_right,
    size_of,
    square_root,
    unsigned_less,
)
from tensorsift_kernels.cuda.runtime.kernel import inline, int64
from tensorsift_kernels.expression import Opcode
from tensorsift_kernels.view import Kind

#: An encoded instruction: these fields, with three operands from `FIRST`, and its parameters last.
Step = Ptr[np.int64]
OPERAND_COUNT, FIRST, REGISTER, OPCODE, KIND, SIZE, PARAMETERS = 0, 1, 4, 5, 6, 7, 8
_FORMAT_WORDS = len(Format._fields)
STEP_WORDS = PARAMETERS + 2 * _FORMAT_WORDS

_HALF_NAN, _BFLOAT_NAN, _SINGLE_NAN, _DOUBLE_NAN = 0x7E00, 0x7FC0, 0x7FC0_0000, 0x7FF8 << 48
_TOP_BIT = -(1 << 63)


@inline
def execute(step: Step, x: Ptr[T], y: Ptr[T], z: Ptr[T], position: int) -> None:
    opcode, kind, size = step[OPCODE], step[KIND], step[SIZE]
    if opcode == Opcode.WHERE:
        for i in range(per_chunk(x)):
            x[i] = y[i] if x[i] else z[i]
    elif opcode == Opcode.CAST:
        source, target = _format(step + PARAMETERS), _format(step + (PARAMETERS + _FORMAT_WORDS))
        for i in range(per_chunk(x)):
            x[i] = _extended(converted(int64(x[i]), source, target)[0], target.size)
    elif kind < Kind.FLOAT or opcode > Opcode.CLOSE:
        _on_words(step, x, y, position)
    elif size_of(x) == 8 and size == 8:
        _on_floats(step, x, y, local(np.float64, per_chunk(x)), local(np.float64, per_chunk(x)))
    else:
        _on_floats(step, x, y, local(np.float32, per_chunk(x)), local(np.float32, per_chunk(x)))


@inline
def _format(words: Ptr[np.int64]) -> Format:
    return Format(words[0], words[1], words[2], words[3], words[4], words[5])


@inline
def _extended(word: int, size: int) -> int:
    return word << 64 - 8 * size >> 64 - 8 * size


@inline
def _on_words(step: Step, x: Ptr[T], y: Ptr[T], position: int) -> None:
    opcode, kind, size, parameter = step[OPCODE], step[KIND], step[SIZE], step[PARAMETERS]
    width, bias = 8 * size, _TOP_BIT if kind == Kind.UINT else 0
    mask, sign_bit = shift_right(-1, 64 - width), -1 << width - 1
    if opcode == Opcode.MATCH:
        span, outside, inverted = step[PARAMETERS + 1], step[PARAMETERS + 2], step[PARAMETERS + 3]
        for i in range(per_chunk(x)):
            key = x[i] ^ inverted if x[i] < 0 else x[i]
            x[i] = unsigned_less(span, key - parameter & mask) == (outside != 0)
        return
    for i in range(per_chunk(x)):
        a, b = int64(x[i]), int64(y[i])
        if kind == Kind.BOOL and opcode != Opcode.ABS:
            a, b = int64(a != 0), int64(b != 0)
        is_less = a ^ bias < b ^ bias
        low, high = (a, b) if is_less else (b, a)
        if opcode <= Opcode.MULTIPLY:
            result = a + b if opcode == Opcode.ADD else a - b if opcode == Opcode.SUBTRACT else a * b
        elif opcode <= Opcode.MAXIMUM:
            result = low if opcode == Opcode.MINIMUM else high
        elif opcode <= Opcode.NOT_EQUAL:
            result = _relation(opcode, is_less, a == b)
        elif opcode == Opcode.CLOSE:
            result = not unsigned_less(parameter, high - low & mask)
        elif opcode <= Opcode.XOR:
            result = a & b if opcode == Opcode.AND else a | b if opcode == Opcode.OR else a ^ b
        elif opcode == Opcode.INVERT:
            result = a ^ (1 if kind == Kind.BOOL else -1)
        elif opcode == Opcode.SHIFT_LEFT:
            result = a << (b & 63) if unsigned_less(b, width) else 0
        elif opcode == Opcode.SHIFT_RIGHT:
            sign = a >> 63 if kind == Kind.INT else 0
            result = (shift_right((a ^ sign) & mask, b & 63) if unsigned_less(b, width) else 0) ^ sign
        elif opcode == Opcode.NEGATE:
            result = a ^ sign_bit if kind >= Kind.FLOAT else 0 - a
        elif opcode == Opcode.ABS:
            result = a & ~sign_bit if kind >= Kind.FLOAT else 0 - a if (kind == Kind.INT) & (a < 0) else a
        else:
            result = parameter if opcode == Opcode.CONSTANT else position + i
        x[i] = _extended(result, size)


@inline
def _relation(opcode: int, is_less: bool, is_equal: bool) -> bool:
    if opcode <= Opcode.LESS_EQUAL:
        return is_less | is_equal & (opcode == Opcode.LESS_EQUAL)
    return is_equal == (opcode == Opcode.EQUAL)


@inline
def _on_floats(step: Step, x: Ptr[T], y: Ptr[T], a: Ptr[U], b: Ptr[U]) -> None:
    """`a` and `b` are room for the operands, in the type that they are computed in."""
    opcode, kind, size = step[OPCODE], step[KIND], step[SIZE]
    for i in range(per_chunk(x)):
        a[i], b[i] = float_of(x[i], kind, size, a), float_of(y[i], kind, size, a)
    if opcode == Opcode.CLOSE:
        tolerance = from_bits(np.float64, step[PARAMETERS])
        for i in range(per_chunk(x)):
            x[i] = (a[i] == b[i]) | (abs(np.float64(a[i]) - np.float64(b[i])) < tolerance)
        return
    if opcode >= Opcode.LESS:
        for i in range(per_chunk(x)):
            x[i] = _relation(opcode, a[i] < b[i], a[i] == b[i])
        return
    if opcode <= Opcode.SUBTRACT:
        for i in range(per_chunk(x)):
            a[i] += b[i] if opcode == Opcode.ADD else -b[i]
    elif opcode == Opcode.MULTIPLY:
        for i in range(per_chunk(x)):
            a[i] = multiply(a[i], b[i])
    elif opcode <= Opcode.MAXIMUM:
        for i in range(per_chunk(x)):
            a[i] = _extreme(a[i], b[i], opcode == Opcode.MAXIMUM, a)
    elif opcode == Opcode.DIVIDE:
        for i in range(per_chunk(x)):
            a[i] = divide(a[i], b[i])
    elif opcode == Opcode.SQRT:
        for i in range(per_chunk(x)):
            a[i] = square_root(a[i])
    elif opcode == Opcode.EXP:
        _map(exp, a, x)
    else:
        _map(log, a, x)
    for i in range(per_chunk(x)):
        x[i] = _rounded(a[i], kind, size, a)


@inline
def _map(function: Callable[..., Any], a: Ptr[U], like: Ptr[T]) -> None:
    """The items take turns in `a[0]`. A long body is not unrolled, and an index would put `a` in memory."""
    for _ in range(per_chunk(like)):
        result = function(a[0], a)
        for i in range(per_chunk(like) - 1):
            a[i] = a[i + 1]
        a[per_chunk(like) - 1] = result


@inline
def _extreme(a: Any, b: Any, is_maximum: bool, like: Ptr[U]) -> Any:
    if a == b:  # They may be zeros of opposite signs.
        return from_bits(like, bits_of(a) & bits_of(b) if is_maximum else bits_of(a) | bits_of(b))
    return as_type_of(a, math.nan) if (a != a) | (b != b) else a if (a > b) == is_maximum else b


@inline
def _rounded(value: Any, kind: int, size: int, like: Ptr[U]) -> int:
    """A float32 or a float64, as the slot of a float of that kind and size."""
    if size_of(like) == 8:
        return _DOUBLE_NAN if value != value else int(bits_of(value))
    single = np.float32(value)
    if size == 4:
        return _SINGLE_NAN if value != value else int(from_bits(np.int32, bits_of(single)))
    if kind == Kind.BFLOAT:
        return _BFLOAT_NAN if value != value else int(narrow(single, np.int16))
    return _HALF_NAN if value != value else int(from_bits(np.int16, bits_of(narrow(single, np.uint16))))
