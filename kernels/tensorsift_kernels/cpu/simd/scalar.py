"""Intrinsics on scalars."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tensorsift_kernels.cpu.runtime.llvm import I64, Lowering


@intrinsic
def zero(_: Any) -> Lowering:
    """An int64 zero that is not a literal. Numba would compile a helper again for a literal argument."""
    return types.int64(), lambda *_: I64(0)


@intrinsic
def null(_: Any, like: Any) -> Lowering:
    """A null pointer of the type of `like`."""
    return like(like), lambda context, *_: context.get_constant_null(like)


@intrinsic
def bit_length(_: Any, bits: Any) -> Lowering:
    """As `int.bit_length`, of the 64 bits taken as unsigned."""
    return types.int64(types.int64), lambda context, builder, _, args: builder.sub(
        I64(64), builder.ctlz(args[0], cgutils.false_bit)
    )


@intrinsic
def logical_shift_right(_: Any, bits: Any, count: Any) -> Lowering:
    """`bits >> count`, filling with zeros."""
    return types.int64(types.int64, types.int64), lambda context, builder, _, args: builder.lshr(*args)


@intrinsic
def multiply_high(_: Any, left: Any, right: Any) -> Lowering:
    """The top half of an unsigned 128-bit product."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        double = ir.IntType(128)
        product = builder.mul(*(builder.zext(arg, double) for arg in args))
        return builder.trunc(builder.lshr(product, double(64)), I64)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def min_value(_: Any, like: Any) -> Lowering:
    """The smallest value of a pointer's or vector's signed integers. Its complement is the largest."""
    return types.int64(like), lambda *_: I64(-(1 << like.dtype.bitwidth - 1))
