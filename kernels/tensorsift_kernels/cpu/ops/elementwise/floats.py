"""The instructions that compute with floats, or compare them."""

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cpu.ops.elementwise.tiles import (
    DONE,
    OPCODE,
    PARAMETERS,
    Step,
    Tile,
    map_one,
    map_to_bools,
    map_two,
)
from tensorsift_kernels.cpu.runtime.kernel import inline, kernel
from tensorsift_kernels.cpu.simd.exp_log import exp, log
from tensorsift_kernels.cpu.simd.floats import (
    FLOATS,
    nan_where,
    narrow_deinterleaved,
    round_deinterleaved,
    square_root,
    widen,
    widen_deinterleaved,
)
from tensorsift_kernels.cpu.simd.vector import Vec, convert, recast, reinterpret, select, signed
from tensorsift_kernels.expression import Opcode


@kernel(T=FLOATS)
def apply_to_floats(
    step: Step, x: Ptr[T], y: Ptr[T], z: Ptr[T], out: Ptr[T], count: int, streaming: int, position: int
) -> int:
    opcode, tile = step[OPCODE], Tile(count, streaming, position)
    if opcode == Opcode.ADD:
        map_two(_add, x, y, out, out, tile)
    elif opcode == Opcode.SUBTRACT:
        map_two(_subtract, x, y, out, out, tile)
    elif opcode == Opcode.MULTIPLY:
        map_two(_multiply, x, y, out, out, tile)
    elif opcode == Opcode.DIVIDE:
        map_two(_divide, x, y, out, out, tile)
    elif opcode == Opcode.MINIMUM:
        map_two(_minimum, x, y, out, out, tile)
    elif opcode == Opcode.MAXIMUM:
        map_two(_maximum, x, y, out, out, tile)
    elif opcode == Opcode.SQRT:
        map_one(_sqrt, x, out, out, tile)
    elif opcode == Opcode.EXP:
        map_one(_exp, x, out, out, tile)
    elif opcode == Opcode.LOG:
        map_one(_log, x, out, out, tile)
    elif opcode == Opcode.CLOSE:
        map_to_bools(_are_close, x, y, recast(step + PARAMETERS, np.float64)[0], out, tile)
    elif opcode == Opcode.LESS:
        map_to_bools(_is_less, x, y, out, out, tile)
    elif opcode == Opcode.LESS_EQUAL:
        map_to_bools(_is_less_or_equal, x, y, out, out, tile)
    else:
        map_to_bools(_are_equal, x, y, opcode == Opcode.NOT_EQUAL, out, tile)
    return DONE


@inline
def _wide(x: Vec) -> Vec:
    return widen(widen_deinterleaved(x))


@inline
def _add(x: Vec, y: Vec, like: Ptr[T]) -> Vec:
    return round_deinterleaved(_wide(x) + _wide(y), like)


@inline
def _subtract(x: Vec, y: Vec, like: Ptr[T]) -> Vec:
    return round_deinterleaved(_wide(x) - _wide(y), like)


@inline
def _multiply(x: Vec, y: Vec, like: Ptr[T]) -> Vec:
    return round_deinterleaved(_wide(x) * _wide(y), like)


@inline
def _divide(x: Vec, y: Vec, like: Ptr[T]) -> Vec:
    return round_deinterleaved(_wide(x) / _wide(y), like)


@inline
def _minimum(x: Vec, y: Vec, like: Ptr[T]) -> Vec:
    """The two choices differ only for zeros of opposite signs, and for NaNs."""
    a, b = _wide(x), _wide(y)
    lower = reinterpret(signed(select(a < b, a, b)) | signed(select(b < a, b, a)), a)
    return narrow_deinterleaved(nan_where((a != a) | (b != b), lower), like)


@inline
def _maximum(x: Vec, y: Vec, like: Ptr[T]) -> Vec:
    a, b = _wide(x), _wide(y)
    higher = reinterpret(signed(select(a > b, a, b)) & signed(select(b > a, b, a)), a)
    return narrow_deinterleaved(nan_where((a != a) | (b != b), higher), like)


@inline
def _sqrt(x: Vec, like: Ptr[T]) -> Vec:
    """The test reads the sign bit. LLVM drops a plain one, since the root would be some NaN anyway."""
    a = _wide(x)
    return narrow_deinterleaved(nan_where((signed(a) < 0) & (a != 0) | (a != a), square_root(a)), like)


@inline
def _exp(x: Vec, like: Ptr[T]) -> Vec:
    return round_deinterleaved(exp(_wide(x)), like)


@inline
def _log(x: Vec, like: Ptr[T]) -> Vec:
    return narrow_deinterleaved(log(_wide(x)), like)


@inline
def _is_less(x: Vec, y: Vec, _: Ptr[T]) -> Vec:
    return widen(x) < widen(y)


@inline
def _is_less_or_equal(x: Vec, y: Vec, _: Ptr[T]) -> Vec:
    return widen(x) <= widen(y)


@inline
def _are_equal(x: Vec, y: Vec, opposite: bool) -> Vec:
    return (widen(x) == widen(y)) ^ opposite


@inline
def _are_close(x: Vec, y: Vec, tolerance: float) -> Vec:
    a, b = convert(widen(x), np.float64), convert(widen(y), np.float64)
    return (a == b) | (a - b < tolerance) & (b - a < tolerance)
