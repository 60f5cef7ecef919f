"""Partial loads and stores, for the end of a run that does not fill a vector.

Only AVX-512 can mask items of every size. Elsewhere LLVM would branch on each lane, so these functions use a
whole load where that is safe, and otherwise a stack buffer.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cpu.runtime import target
from tensorsift_kernels.cpu.runtime.kernel import inline
from tensorsift_kernels.cpu.runtime.llvm import I1, Lowering
from tensorsift_kernels.cpu.simd.vector import Vec, address, load, load_first, stack, store, store_first


@intrinsic
def _has_masks(_: Any) -> Lowering:
    return types.boolean(), lambda *_: I1(target.building.has("avx512bw"))


@inline
def load_tail(x: Ptr[T], lanes: int, count: int, end: int) -> Vec:
    """A vector whose first `count` lanes are from `x`. The rest are arbitrary, but come from before `end`."""
    if _has_masks():
        return load_first(x, lanes, count)
    if address(x + lanes) <= end:
        return load(x, lanes)
    buffer = stack(x, lanes)
    for i in range(min(count, lanes)):
        buffer[i] = x[i]
    return load(buffer, lanes)


@inline
def store_tail(out: Ptr[T], vec: Vec, lanes: int, count: int) -> None:
    """Store the first `count` of a vector's `lanes`, or all if there are fewer."""
    if count >= lanes:
        store(out, vec)
    elif _has_masks():
        store_first(out, vec, count)
    else:
        buffer = stack(out, lanes)
        store(buffer, vec)
        for i in range(count):
            out[i] = buffer[i]
