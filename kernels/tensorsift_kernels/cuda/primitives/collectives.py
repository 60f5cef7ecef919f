"""Sums and prefix sums over a warp or a block. Every thread of the warp or block must call them."""

from typing import Any

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cuda.primitives.intrinsics import lane, shuffle_up, shuffle_xor, sync_block, warp
from tensorsift_kernels.cuda.runtime.kernel import WARP, WARPS, inline

_STEPS = 5  # log2(WARP).


@inline
def warp_sum(value: Any) -> Any:
    """The sum over the warp, in every lane. The order of additions is fixed."""
    for step in range(_STEPS):
        value += shuffle_xor(value, 1 << step)
    return value


@inline
def warp_scan(count: int) -> int:
    """The inclusive prefix sum over the warp, which must fit 31 bits."""
    for step in range(_STEPS):
        lower = shuffle_up(np.int32(count), 1 << step)
        if lane() >= 1 << step:
            count += lower
    return count


@inline
def block_scan(count: int, totals: Ptr[np.int32]) -> tuple[int, int]:
    """The exclusive prefix sum over the block, and the block's total, which must fit 31 bits.

    `totals` is shared memory for `WARPS` items, and may be used again after the next barrier.
    """
    through = warp_scan(count)
    if lane() == WARP - 1:
        totals[warp()] = through
    sync_block()
    before, total = through - count, 0
    for other in range(WARPS):
        total += totals[other]
        if other < warp():
            before += totals[other]
    return before, total
