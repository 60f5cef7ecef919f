"""`masked_sum`, the gradient of `where`.

A *tile* is a few thousand elements that follow each other in row-major order: some innermost axes whole, and
a slice of the next, the *tiled* axis. Tiles that differ only along summed axes are added lane by lane into
float64 totals, however short their rows are. The summed axes within the tile are then folded away, once.

A long sum is split into *partial sums* by its shape alone, so the result does not depend on the threads.
"""

import ctypes
import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cpu.ops.copy import copy, reorder_if_transposed
from tensorsift_kernels.cpu.ops.elementwise.interpreter import cast, where
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, int64s, kernel, routine
from tensorsift_kernels.cpu.runtime.memory import allocate, host_bytes
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.floats import FLOATS, float_type, narrow, sum_lanes, widen
from tensorsift_kernels.cpu.simd.partial import load_tail, store_tail
from tensorsift_kernels.cpu.simd.prefetch import prefetch_far
from tensorsift_kernels.cpu.simd.vector import (
    address,
    convert,
    iota,
    load,
    recast,
    select,
    splat,
    stack,
    store,
)
from tensorsift_kernels.cpu.strided.cursor import CURSOR_SIZE, OFFSET, Layout, layout, layout_of, read, seek
from tensorsift_kernels.cpu.strided.memcpy import Bytes
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import BOOL, FLOAT64, DType, Shape, View, dense_strides

Totals = Ptr[np.float64]

LANES = 16
FOLD_LANES = 8
TILE_ITEMS = 2048  # The totals fill half of the first-level cache.
TOTALS_ITEMS = TILE_ITEMS + LANES  # Vectors may run over the end.
TILES_PER_PARTIAL = 128  # A partial sum's totals then cost about 3% of the traffic of its input.

_ZERO = allocate(8)
host_bytes(_ZERO, 0, 8)[:] = 0


class _Tiling(NamedTuple):
    """How a sum is divided into tiles. The tables are kernel arguments."""

    #: Layouts of the axes outside the tiled axis, which give positions in the row-major order of `x`.
    kept: ctypes.Array[ctypes.c_int64]
    summed: ctypes.Array[ctypes.c_int64]
    #: The count of summed axes within a tile, then the extent and stride of each, outermost first.
    folds: ctypes.Array[ctypes.c_int64]
    #: See `_sum_tiles`.
    sizes: ctypes.Array[ctypes.c_int64]
    results: int  #: How many tiles the output is made from.
    partials: int


def masked_sum(cpu: Cpu, launch: Launch, condition: View, when: bool, x: View, out: View) -> None:
    if not x.size:
        return copy(cpu, launch, _zeros(out.dtype, out.shape), out)
    if x.size == out.size:
        zeros = _zeros(x.dtype, x.shape)
        return where(cpu, launch, condition, *((x, zeros) if when else (zeros, x)), out)
    *tables, results, partials = _choose_tiling(x.shape, out.shape)
    target = launch.alloc.empty(FLOAT64, (partials, out.size)) if partials > 1 else out
    condition, x = reorder_if_transposed(cpu, launch, condition), reorder_if_transposed(cpu, launch, x)
    args = condition, layout_of(condition), when, x, layout_of(x), *tables, target
    function = cpu.load(_sum_tiles, launch, float_type(x.dtype))
    parallel_for(cpu, launch, function, args, partials * results, x.nbytes + x.size)
    if partials > 1:
        counters.count("cpu.masked_sum.partial_sums")
        totals = out if out.dtype == FLOAT64 else launch.alloc.empty(FLOAT64, out.shape)
        masked_sum(cpu, launch, _zeros(BOOL, target.shape), False, target, totals.reshaped((1, out.size)))
        if totals is not out:
            cast(cpu, launch, totals, out)


def _zeros(dtype: DType, shape: Shape) -> View:
    return View(_ZERO, dtype, shape, (0,) * len(shape))


@functools.lru_cache(1024)
def _choose_tiling(shape: Shape, out_shape: Shape) -> _Tiling:
    moving = [(extent, kept == 1) for extent, kept in zip(shape, out_shape, strict=True) if extent > 1]
    groups = [
        (math.prod(n for n, _ in group), flag) for flag, group in itertools.groupby(moving, lambda a: a[1])
    ]
    extents, is_summed = zip(*groups, strict=True)
    strides = dense_strides(extents)
    tiled_axis = next(axis for axis, stride in enumerate(strides) if stride <= TILE_ITEMS)
    slices = -(-extents[tiled_axis] // (TILE_ITEMS // strides[tiled_axis]))
    height = -(-extents[tiled_axis] // slices)
    if strides[tiled_axis] == 1:  # Whole vectors keep a tile aligned.
        height = min(height + -height % LANES, extents[tiled_axis])
    slices = -(-extents[tiled_axis] // height)
    kept, summed = ([axis for axis in range(tiled_axis) if is_summed[axis] == flag] for flag in (False, True))
    kept_slices, summed_slices = (1, slices) if is_summed[tiled_axis] else (slices, 1)
    results = math.prod(extents[axis] for axis in kept) * kept_slices
    addends = math.prod(extents[axis] for axis in summed) * summed_slices
    partials = -(-addends // TILES_PER_PARTIAL)
    folded = [axis for axis in range(tiled_axis, len(extents)) if is_summed[axis]]
    tile = (*extents[:tiled_axis], height, *extents[tiled_axis + 1 :])
    folds = [len(folded), *(field for axis in folded for field in (tile[axis], strides[axis]))]
    axis_sizes = extents[tiled_axis], height, strides[tiled_axis]
    sizes = *axis_sizes, kept_slices, summed_slices, results, addends, partials
    layouts = (
        layout(tuple(extents[axis] for axis in axes), tuple(strides[axis] for axis in axes))
        for axes in (kept, summed)
    )
    kept_layout, summed_layout = layouts
    return _Tiling(
        kept_layout, summed_layout, int64s(folds), int64s((*sizes, math.prod(out_shape))), results, partials
    )


@kernel(T=FLOATS)
def _sum_tiles(
    work: Work,
    condition: Bytes,
    condition_layout: Layout,
    when: bool,
    x: Ptr[T],
    x_layout: Layout,
    kept: Layout,
    summed: Layout,
    folds: Ptr[np.int64],
    sizes: Ptr[np.int64],
    out: Ptr[T],
) -> None:
    """Sum tiles. The unit of work is one partial sum of one tile of results.

    With several partial sums, `out` holds float64.
    """
    extent, height, inner = sizes[0], sizes[1], sizes[2]  # Of the tiled axis.
    kept_slices, summed_slices = sizes[3], sizes[4]  # One of them is 1.
    results, addends, partials, out_size = sizes[5], sizes[6], sizes[7], sizes[8]
    cursor, x_stage = stack(np.int64, CURSOR_SIZE), stack(x, TILE_ITEMS)
    condition_stage = stack(condition, TILE_ITEMS)
    totals, spare = stack(np.float64, TOTALS_ITEMS), stack(np.float64, TOTALS_ITEMS)
    conditions, items = condition, x
    for start, stop in parts(work):
        for unit in range(start, stop):
            partial, result = divmod(unit, results)
            corner, kept_slice = divmod(result, kept_slices)
            seek(cursor, kept, corner)
            origin, rows = cursor[OFFSET], min(height, extent - kept_slice * height)
            for i in range(0, rows * inner + LANES - 1 & -LANES, LANES):
                store(totals + i, splat(totals, LANES, 0))
            for addend in range(addends * partial // partials, addends * (partial + 1) // partials):
                outer, summed_slice = divmod(addend, summed_slices)
                top = (kept_slice + summed_slice) * height
                seek(cursor, summed, outer)
                position, count = origin + cursor[OFFSET] + top * inner, min(height, extent - top) * inner
                earlier = address(conditions), address(items)
                seek(cursor, condition_layout, position)
                conditions = read(condition, cursor, count, condition_stage)
                seek(cursor, x_layout, position)
                items = read(x, cursor, count, x_stage)
                _accumulate(totals, conditions, when, items, count, earlier)
            sums, count = _fold_tile(totals, spare, rows * inner, folds)
            # Where the tiled axis is kept, each of its rows yields `count // rows` results.
            at = corner * count
            if kept_slices > 1:
                at = (corner * extent + kept_slice * height) * (count // rows)
            if partials > 1:
                _round(sums, count, recast(out, np.float64) + partial * out_size + at)
            else:
                _round(sums, count, out + at)


@inline
def _accumulate(
    totals: Totals, condition: Bytes, when: bool, x: Ptr[T], count: int, earlier: tuple[int, int]
) -> None:
    """Add a tile, and prefetch the next, assuming the same step as from the `earlier` addresses to these."""
    next_condition = condition + (address(condition) - earlier[0])
    next_x = recast(recast(x, condition) + (address(x) - earlier[1]), x)
    tail = count - count % LANES
    for i in range(0, tail, LANES):
        prefetch_far(next_condition + i)
        prefetch_far(next_x + i)
        chosen = select((load(condition + i, LANES) != 0) == when, widen(load(x + i, LANES)), 0)
        store(totals + i, load(totals + i, LANES) + convert(chosen, totals))
    if tail < count:
        conditions = load_tail(condition + tail, LANES, count - tail, address(condition + count))
        wanted = ((conditions != 0) == when) & (iota(conditions, LANES) < count - tail)
        chosen = select(wanted, widen(load_tail(x + tail, LANES, count - tail, address(x + count))), 0)
        store(totals + tail, load(totals + tail, LANES) + convert(chosen, totals))


@routine
def _fold_tile(totals: Totals, spare: Totals, count: int, folds: Ptr[np.int64]) -> tuple[Totals, int]:
    """Reduce a tile's summed axes, alternating between two buffers. Returns the sums and their count."""
    for fold in range(folds[0]):
        n, inner = folds[1 + 2 * fold], folds[2 + 2 * fold]
        count //= n
        if inner > 1:
            _fold_inner_axis(totals, count // inner, n, inner, spare)
        else:
            _fold_last_axis(totals, count, n, spare)
        totals, spare = spare, totals
    return totals, count


@inline
def _fold_inner_axis(x: Totals, outer: int, n: int, inner: int, out: Totals) -> None:
    """Sum `[outer, n, inner]` over `n`. Lanes past the end of a row are overwritten by the next."""
    for slab in range(outer):
        for column in range(0, inner, FOLD_LANES):
            first = x + slab * n * inner + column
            total = load(first, FOLD_LANES)
            for row in range(1, n):
                total += load(first + row * inner, FOLD_LANES)
            store(out + slab * inner + column, total)


@inline
def _fold_last_axis(x: Totals, outer: int, n: int, out: Totals) -> None:
    """Sum `[outer, n]` over `n`."""
    if n < FOLD_LANES:
        for row in range(outer):
            out[row] = x[row * n] + x[row * n + 1]
        for column in range(2, n):
            for row in range(outer):
                out[row] += x[row * n + column]
        return
    # The last vector of a row overlaps the one before it.
    is_new = iota(x, FOLD_LANES) >= -n % FOLD_LANES
    for row in range(outer):
        total = select(is_new, load(x + (row + 1) * n - FOLD_LANES, FOLD_LANES), 0)
        for column in range(0, n - FOLD_LANES, FOLD_LANES):
            total += load(x + row * n + column, FOLD_LANES)
        out[row] = sum_lanes(total)


@inline
def _round(sums: Totals, count: int, out: Ptr[T]) -> None:
    for i in range(0, count, LANES):
        store_tail(out + i, narrow(load(sums + i, LANES), out), LANES, count - i)
