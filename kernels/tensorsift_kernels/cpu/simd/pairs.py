"""Widens bfloat16 without moving lanes, which halves its cost, for loops that treat every lane alike."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tensorsift_kernels.cpu.simd.vector import I32, Lowering, VecType


@intrinsic
def unpair(_: Any, vec: Any) -> Lowering:
    """bfloat16 as float32, with the even lanes before the odd ones. Other floats are unchanged."""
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
def pair_up(_: Any, vec: Any) -> Lowering:
    """Put bfloat16 lanes back in the order that they had before `unpair`. Other floats are unchanged."""
    order = [lane // 2 + lane % 2 * vec.lanes // 2 for lane in range(vec.lanes)]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if vec.dtype != types.int16:
            return args[0]
        return builder.shuffle_vector(args[0], args[0], ir.VectorType(I32, vec.lanes)(order))

    return vec(vec), emit
