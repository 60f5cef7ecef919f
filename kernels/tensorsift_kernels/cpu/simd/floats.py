"""Storage, conversion and arithmetic for float16, bfloat16, float32 and float64.

Numba has no 16-bit floats, so a pointer's or vector's type stands for one: **uint16 holds float16, and int16
holds bfloat16**. A kernel declared with `T=FLOATS` is loaded with `float_type(view.dtype)`, and treats all
four alike:

    total = splat(wide(x), 16, 0)
    total += widen(load(x, 16))
    store(out, narrow(total, out))

Every vector level gives the same bits. A NaN stays a NaN of its sign.
"""

import platform
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tensorsift_kernels.cpu.runtime import target
from tensorsift_kernels.cpu.runtime.kernel import inline
from tensorsift_kernels.cpu.runtime.llvm import I32, Lowering, call
from tensorsift_kernels.cpu.simd.shuffle import halves, shuffle
from tensorsift_kernels.cpu.simd.vector import (
    Vec,
    VecType,
    convert,
    item_bytes,
    minimum,
    reinterpret,
    select,
    signed,
    suffix,
)
from tensorsift_kernels.view import DType, Kind

FLOAT16, BFLOAT16 = "uint16", "int16"
FLOATS = ("float32", FLOAT16, BFLOAT16, "float64")

_SIGN, _INFINITY, _QUIET = 0x8000_0000, 0x7F80_0000, 0x0040_0000  # Fields of a float32.
_DOUBLE_NAN = 0x7FF8 << 48
_DROPPED = 13  # How many more fraction bits float32 has than float16.
_REBIAS = (127 - 15) << 23  # The difference between their exponent biases, in a float32's exponent field.
_HALF_NORMAL, _HALF_INFINITY, _HALF_NAN = 0x0400, 0x7C00, 0x7E00


def float_type(dtype: DType) -> str:
    """The member of `FLOATS` that stores a float dtype."""
    if dtype.kind is Kind.BFLOAT:
        return BFLOAT16
    return FLOAT16 if dtype.size == 2 else f"float{8 * dtype.size}"


@intrinsic
def wide(_: Any, like: Any) -> Lowering:
    """A `like` argument for the type that a pointer's floats are computed in: float64, or else float32."""
    result = types.CPointer(_wide_type(like.dtype))
    return result(like), lambda context, *_: context.get_constant_null(result)


@intrinsic
def widen(_: Any, vec: Any) -> Lowering:
    """16-bit floats as float32, exactly. Wider floats are unchanged."""
    steps = {types.uint16: [_half_conversions()[0]], types.int16: [_from_bfloat16]}.get(vec.dtype, [])
    return VecType(_wide_type(vec.dtype), vec.lanes)(vec), _emit_steps(steps)


@intrinsic
def narrow(_: Any, vec: Any, like: Any) -> Lowering:
    """float32 or float64 lanes as the floats of the pointer `like`, rounded once to nearest, ties to even."""
    steps: list[Any] = []
    if like.dtype.bitwidth == 16:
        steps += [_to_odd_float32] if vec.dtype == types.float64 else []
        steps += [_to_bfloat16 if like.dtype.signed else _half_conversions()[1]]
    elif like.dtype != vec.dtype:
        steps += [_to_float32 if like.dtype == types.float32 else _to_float64]
    return VecType(like.dtype, vec.lanes)(vec, like), _emit_steps(steps)


@intrinsic
def sum_lanes(_: Any, vec: Any) -> Lowering:
    """The sum of the lanes, by adding halves. Their count is a power of two."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total, add = args[0], builder.fadd if isinstance(vec.dtype, types.Float) else builder.add
        while half := total.type.count // 2:
            picks = (ir.VectorType(I32, half)(list(range(at, at + half))) for at in (0, half))
            total = add(*(builder.shuffle_vector(total, total, pick) for pick in picks))
        return builder.extract_element(total, I32(0))

    return vec.dtype(vec), emit


@intrinsic
def add_pairs(_: Any, x: Any, y: Any) -> Lowering:
    """In each group of four lanes, the sums of the two pairs of `x`, then of `y`. Such shuffles are cheap."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        even = [run + at for run in range(0, x.lanes, 4) for at in (0, 2, x.lanes, x.lanes + 2)]
        return builder.fadd(
            shuffle(builder, args[0], args[1], even),
            shuffle(builder, args[0], args[1], (at + 1 for at in even)),
        )

    return x(x, x), emit


@intrinsic
def fma(_: Any, x: Any, y: Any, total: Any) -> Lowering:
    """`x * y + total`, rounded once. An x86 without FMA rounds twice, to avoid a library call per lane."""
    return total(total, total, total), lambda context, builder, _, args: _emit_fma(builder, *args)


def _emit_fma(builder: Any, x: Any, y: Any, total: Any) -> Any:
    if platform.machine() == "x86_64" and not target.building.has("fma"):
        return builder.fadd(builder.fmul(x, y), total)
    return call(builder, f"llvm.fma.{suffix(x.type)}", x.type, x, y, total)


@intrinsic
def multiply_add(_: Any, x: Any, y: Any, z: Any) -> Lowering:
    """`x * y + z` on float vectors, rounded once or twice, whichever is faster."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call(builder, f"llvm.fmuladd.{suffix(args[0].type)}", args[0].type, *args)

    return x(x, y, z), emit


@intrinsic
def square_root(_: Any, vec: Any) -> Lowering:
    return vec(vec), lambda context, builder, _, args: call(
        builder, f"llvm.sqrt.{suffix(args[0].type)}", args[0].type, *args
    )


def polynomial(coefficients: Mapping[int, Sequence[float]]) -> Any:
    """An intrinsic for a polynomial, whose coefficients are by the bits of a lane, highest power first."""

    @intrinsic
    def evaluate(_: Any, vec: Any) -> Lowering:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            total, *rest = (args[0].type([number] * vec.lanes) for number in coefficients[vec.dtype.bitwidth])
            for coefficient in rest:
                total = _emit_fma(builder, total, args[0], coefficient)
            return total

        return vec(vec), emit

    return evaluate


@intrinsic
def widen_deinterleaved(_: Any, vec: Any) -> Lowering:
    """bfloat16 as float32, with the even lanes before the odd ones. Other floats are unchanged.

    This moves no lanes, so it costs half of `widen`. It suits loops that treat every lane alike.
    """
    if vec.dtype != types.int16:
        return vec(vec), lambda context, builder, signature, args: args[0]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = ir.VectorType(I32, vec.lanes // 2)
        pairs = builder.bitcast(args[0], words)
        evens, odds = builder.shl(pairs, words(16)), builder.and_(pairs, words(-1 << 16))
        both = builder.shuffle_vector(evens, odds, ir.VectorType(I32, vec.lanes)(list(range(vec.lanes))))
        return builder.bitcast(both, context.get_value_type(signature.return_type))

    return VecType(types.float32, vec.lanes)(vec), emit


@intrinsic
def narrow_deinterleaved(_: Any, vec: Any, like: Any) -> Lowering:
    """The inverse of `widen` after `widen_deinterleaved`. Any NaN must be `canonical`."""
    return VecType(like.dtype, vec.lanes)(vec, like), _emit_steps(_deinterleaved_steps(like.dtype))


@intrinsic
def round_deinterleaved(_: Any, vec: Any, like: Any) -> Lowering:
    """The same for the result of an operation, whose quiet NaNs it makes canonical."""
    steps = [] if like.dtype == types.int16 else [canonical]
    return VecType(like.dtype, vec.lanes)(vec, like), _emit_steps(steps + _deinterleaved_steps(like.dtype))


def _deinterleaved_steps(dtype: Any) -> list[Any]:
    return {types.uint16: [_half_conversions()[1]], types.int16: [_to_bfloat16_pairs]}.get(dtype, [])


@intrinsic
def interleave(_: Any, vec: Any) -> Lowering:
    """Restore the order of bfloat16 lanes after `widen_deinterleaved`. Other floats are unchanged."""
    order = [lane // 2 + lane % 2 * vec.lanes // 2 for lane in range(vec.lanes)]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if vec.dtype != types.int16:
            return args[0]
        return builder.shuffle_vector(args[0], args[0], ir.VectorType(I32, vec.lanes)(order))

    return vec(vec), emit


def _wide_type(dtype: Any) -> Any:
    return types.float64 if dtype == types.float64 else types.float32


def _emit_steps(steps: list[Any]) -> Callable[..., Any]:
    """Emits calls that pass an intrinsic's first argument through each of `steps`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, kind = args[0], signature.args[0]
        for step in steps:
            function = context.typing_context.resolve_value_type(step)
            called = function.get_call_type(context.typing_context, (kind,), {})
            value, kind = context.get_function(function, called)(builder, [value]), called.return_type
            if hasattr(step, "overloads"):
                context.add_linking_libs([step.overloads[called.args].library])
        return value

    return emit


def _half_conversions() -> tuple[Any, Any]:
    """The conversions from and to float16. Without F16C, LLVM's own would call missing library routines."""
    return (_extend_half, _truncate_half) if target.building.has("f16c") else (_from_float16, _to_float16)


@intrinsic
def _extend_half(_: Any, vec: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats = builder.bitcast(args[0], ir.VectorType(ir.HalfType(), vec.lanes))
        return builder.fpext(floats, ir.VectorType(ir.FloatType(), vec.lanes))

    return VecType(types.float32, vec.lanes)(vec), emit


@intrinsic
def _truncate_half(_: Any, vec: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rounded = builder.fptrunc(args[0], ir.VectorType(ir.HalfType(), vec.lanes))
        return builder.bitcast(rounded, ir.VectorType(ir.IntType(16), vec.lanes))

    return VecType(types.uint16, vec.lanes)(vec), emit


@inline
def canonical(vec: Vec) -> Vec:
    """float32 or float64 lanes, with every NaN made the positive quiet one. Hardware differs in its own."""
    return nan_where(vec != vec, vec)


@inline
def nan_where(mask: Vec, vec: Vec) -> Vec:
    """Put that NaN in the lanes of `mask`. This works on integers, since LLVM takes any NaN for any other."""
    nan = _INFINITY | _QUIET if item_bytes(vec) == 4 else _DOUBLE_NAN
    return reinterpret(select(mask, nan, signed(vec)), vec)


@inline
def _from_float16(vec: Vec) -> Vec:
    bits = convert(vec, np.uint32)
    magnitude = bits & 0x7FFF
    moved = magnitude << _DROPPED
    denormal = reinterpret(convert(reinterpret(magnitude, np.int32), np.float32) * 2.0**-24, np.uint32)
    result = select(magnitude < _HALF_NORMAL, denormal, moved + _REBIAS)
    result = select(magnitude >= _HALF_INFINITY, moved | _INFINITY, result)
    result = select(magnitude > _HALF_INFINITY, result | _QUIET, result)
    return reinterpret(result | (bits << 16 & _SIGN), np.float32)


@inline
def _to_float16(vec: Vec) -> Vec:
    bits = reinterpret(vec, np.uint32)
    magnitude = bits & ~_SIGN
    normal = minimum(_shift_to_even(magnitude - _REBIAS, _DROPPED), _HALF_INFINITY)
    # Floats just above 0.5 are 2**-24 apart, as float16's denormals are, so the addition rounds.
    denormal = reinterpret(reinterpret(magnitude, np.float32) + 0.5, np.uint32) & 0x7FF
    result = select(magnitude < (_HALF_NORMAL << _DROPPED) + _REBIAS, denormal, normal)
    result = select(magnitude > _INFINITY, (magnitude >> _DROPPED & 0x3FF) | _HALF_NAN, result)
    return convert(result | (bits & _SIGN) >> 16, np.uint16)


@inline
def _from_bfloat16(vec: Vec) -> Vec:
    return reinterpret(convert(reinterpret(vec, np.uint16), np.uint32) << 16, np.float32)


@inline
def _to_bfloat16(vec: Vec) -> Vec:
    bits = reinterpret(vec, np.uint32)
    return convert(select(vec != vec, (bits | _QUIET) >> 16, _shift_to_even(bits, 16)), np.int16)


@inline
def _to_bfloat16_pairs(vec: Vec) -> Vec:
    """This rounds on 16-bit lanes, of which a vector has twice as many. A quiet NaN becomes canonical."""
    evens, odds = halves(reinterpret(vec, np.uint32))
    kept = reinterpret(evens >> 16 | odds & 0xFFFF_0000, np.int16)
    dropped = reinterpret(evens & 0xFFFF | odds << 16, np.int16)
    is_past_half = (dropped | kept & 1) ^ -0x8000 > 0  # An odd number tips a tie.
    is_nan = kept & 0x7FFF > _INFINITY >> 16
    return select(is_nan, (_INFINITY | _QUIET) >> 16, kept + convert(is_past_half, np.int16))


@inline
def _shift_to_even(bits: Vec, count: int) -> Vec:
    """Drop `count` bits, rounding to nearest and ties to even."""
    return (bits + ((1 << count - 1) - 1) + (bits >> count & 1)) >> count


@inline
def _to_odd_float32(vec: Vec) -> Vec:
    """Round to odd: truncate, and set the last bit if inexact. That avoids double rounding later."""
    nearest = convert(vec, np.float32)
    back = convert(nearest, np.float64)
    overshot = reinterpret(back, np.uint64) > reinterpret(vec, np.uint64)
    bits = reinterpret(nearest, np.uint32) - convert(overshot & (vec == vec), np.uint32)
    return reinterpret(bits | convert(back != vec, np.uint32), np.float32)


@inline
def _to_float32(vec: Vec) -> Vec:
    return convert(vec, np.float32)


@inline
def _to_float64(vec: Vec) -> Vec:
    return convert(vec, np.float64)
