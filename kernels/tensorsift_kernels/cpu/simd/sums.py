"""Conversions to and from the totals of `reduce` and `cumsum`, which are float64 or int64."""

from typing import Any

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cpu.runtime.kernel import inline
from tensorsift_kernels.cpu.simd.floats import canonical, narrow, wide, widen
from tensorsift_kernels.cpu.simd.vector import (
    Vec,
    convert,
    item_bytes,
    minimum,
    reinterpret,
    signed,
    unsigned,
)
from tensorsift_kernels.view import Kind

_EXCESS = (1 << 29) - 1  # The fraction bits that float64 has and float32 lacks.


@inline
def lift_floats(x: Vec, _: Any) -> Vec:
    return convert(widen(x), np.float64)


@inline
def lift_integers(x: Vec, kind: int) -> Vec:
    """Words that hold integers or bools of that kind."""
    if item_bytes(x) == 1:
        x = signed(minimum(unsigned(x), 1 if kind == Kind.BOOL else -1))
    if item_bytes(x) == 8 or kind == Kind.INT:
        return convert(x, np.int64)
    return convert(unsigned(x), np.int64)


@inline
def round_sums(totals: Vec, like: Ptr[T]) -> Vec:
    """Sums of floats of the type of `like`, rounded once to that. Or any sums, if that is float64."""
    if item_bytes(like) == 2:
        # Round to odd at float32's precision, so the next two steps round as one. A tiny sum is exact.
        bits = signed(totals)
        totals = reinterpret((bits | (bits & _EXCESS) + _EXCESS) & ~_EXCESS, totals)
    return narrow(canonical(convert(totals, wide(like))), like)
