"""`masked_sum`.

A thread adds a few terms of one sum, and further passes add up those partial sums in the same way. The order
depends on the shape alone, and rounding error grows only with the logarithm of the length.
"""

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cuda.ops.cast import cast
from tensorsift_kernels.cuda.ops.where import where
from tensorsift_kernels.cuda.primitives.dtypes import FLOATS, float_type
from tensorsift_kernels.cuda.primitives.intrinsics import (
    address_of,
    from_bits,
    grid_thread,
    grid_threads,
    pointer_to,
    steps,
    wide,
    widen,
)
from tensorsift_kernels.cuda.primitives.strided import Layout, layout_of, locate
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import FLOAT32, Shape, View

TERMS = 32  # Terms per thread. Partial sums then add 3% to the traffic.


def masked_sum(gpu: Gpu, launch: Launch, condition: View, when: bool, x: View, out: View) -> None:
    if not x.size:
        gpu.fill_bytes(out)
    elif x.size == out.size:
        counters.count("cuda.masked_sum.as_where")
        zero = gpu.fill_bytes(launch.alloc.empty(x.dtype, ())).broadcast_to(x.shape)
        where(gpu, launch, condition, *((x, zero) if when else (zero, x)), out)
    elif x.dtype.size > 2:
        _sum(gpu, launch, condition, when, x, out)
    else:
        totals = launch.alloc.empty(FLOAT32, out.shape)
        _sum(gpu, launch, condition, when, x, totals)
        cast(gpu, launch, totals, out)


def _sum(gpu: Gpu, launch: Launch, condition: View | None, when: bool, x: View, out: View) -> None:
    """Queue one pass, and then the passes that add up its partial sums."""
    summed = [axis for axis in range(x.rank) if out.shape[axis] < x.shape[axis]]
    kept = [axis for axis in range(x.rank) if out.shape[axis] > 1]
    operands = x.shape, x.strides, (condition or x).strides

    def along(axes: list[int]) -> list[Shape]:
        return [tuple(per_axis[axis] for axis in axes) for per_axis in operands]

    terms = layout_of(*along(summed))
    parts = -(-terms.chunks // TERMS)
    # Neighbouring threads should read neighbouring items, so the parts go innermost if a summed axis is.
    at = len(kept) if summed[-1] > max(kept, default=-1) else 0
    if at and parts > 1:
        counters.count("cuda.masked_sum.parts_innermost")
    shape, x_strides, condition_strides = along(kept)
    columns = (shape, parts), (x_strides, 0), (condition_strides, 0), ((0,) * len(kept), 1)
    sums = layout_of(*((*per_axis[:at], extra, *per_axis[at:]) for per_axis, extra in columns))
    split_shape = (out.size, parts) if at else (parts, out.size)
    partial = out if parts == 1 else launch.alloc.empty(out.dtype, split_shape)
    layouts = sums, terms, parts
    gpu.run(launch, _add[float_type(x)], gpu.blocks_for(sums.chunks), condition, when, x, *layouts, partial)
    if parts > 1:
        _sum(gpu, launch, None, when, partial, out.reshaped((out.size, 1) if at else (1, out.size)))


@kernel(T=FLOATS)
def _add(
    condition: Ptr[np.int8], when: bool, x: Ptr[T], sums: Layout, terms: Layout, parts: int, out: Ptr[np.int8]
) -> None:
    """Compute partial sums. Part `p` has every `parts`-th term from `p`. A null `condition` keeps all."""
    for work in steps(grid_thread(), sums.chunks, grid_threads()):
        _, sum_in_x, sum_in_condition, part, _ = locate(sums, work)
        total = from_bits(wide(x), 0)
        for term in steps(part, terms.chunks, parts):
            _, in_x, in_condition, _, _ = locate(terms, term)
            value = widen(x[sum_in_x + in_x])
            if address_of(condition) == 0 or (condition[sum_in_condition + in_condition] != 0) == when:
                total += value
        pointer_to(wide(x), out)[work] = total
