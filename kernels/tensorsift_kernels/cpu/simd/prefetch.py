"""Prefetches, and gathers from scattered memory."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cpu.runtime.kernel import inline
from tensorsift_kernels.cpu.runtime.llvm import I32, I64, Lowering, call
from tensorsift_kernels.cpu.simd.vector import LINE_BYTES, VecType, per_line, recast

AHEAD_BYTES = 1 << 10


@intrinsic
def prefetch(_: Any, pointer: Any) -> Lowering:
    """Start loading a cache line. Any address is safe."""
    return _lower_prefetch(pointer, locality=3)


@intrinsic
def prefetch_far(_: Any, pointer: Any) -> Lowering:
    """Prefetch a line into the second-level cache, which allows more misses in flight than the first."""
    return _lower_prefetch(pointer, locality=2)


def _lower_prefetch(pointer: Any, locality: int) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        location = builder.bitcast(args[0], cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), location, I32(0), I32(locality), I32(1))

    return types.void(pointer), emit


@inline
def read_ahead(x: Ptr[T], count: int) -> None:
    """Prefetch ahead of a sequential read of `count` items. The hardware keeps too few lines in flight."""
    for at in range(0, count, per_line(x)):
        prefetch_far(recast(x + at, np.int8) + AHEAD_BYTES)


@inline
def prefetch_lines(x: Ptr[T], count: int) -> None:
    for at in range(0, count, per_line(x)):
        prefetch(x + at)


@inline
def write_ahead(out: Ptr[T], count: int) -> None:
    """Prefetch ahead of a sequential write of `count` items. A store that straddles lines waits for both."""
    for at in range(0, count, per_line(out)):
        prefetch(recast(out + at, np.int8) + AHEAD_BYTES)


@intrinsic
def gather_line(_: Any, x: Any, offsets: Any, like: Any) -> Lowering:
    """A cache line's worth of items of the type of `like`, from the given offsets into the bytes `x`.

    One load for each lane is faster than the gather instructions of many processors.
    """
    vec = VecType(like.dtype, LINE_BYTES * 8 // like.dtype.bitwidth)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        items = context.get_value_type(vec)(ir.Undefined)
        for lane in range(vec.lanes):
            location = builder.gep(args[0], [builder.load(builder.gep(args[1], [I64(lane)]))])
            item = builder.load(builder.bitcast(location, items.type.element.as_pointer()), align=1)
            items = builder.insert_element(items, item, I32(lane))
        return items

    return vec(x, offsets, like), emit


@intrinsic(prefer_literal=True)
def gather(_: Any, pointer: Any, offsets: Any, lanes: Any) -> Lowering:
    """`pointer[offsets[i]]` in each lane, by plain loads, which beat the gather instruction on many CPUs."""
    vec = VecType(pointer.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = context.get_value_type(vec)(ir.Undefined)
        for i in range(vec.lanes):
            offset = builder.load(builder.gep(args[1], [I64(i)]))
            result = builder.insert_element(result, builder.load(builder.gep(args[0], [offset])), I32(i))
        return result

    return vec(pointer, offsets, lanes), emit
