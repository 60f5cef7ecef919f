"""`scatter` and `scatter_elements`.

Both apply a list of updates in order, each to a row of `x`; for `scatter_elements` a row is one element.
Indices are turned into offsets a batch at a time, which also checks them.

Threads never share a place, so there are no atomics and every sum has one order. They take different *slabs*,
which are the positions along the axes before the indexed one. Where slabs are few, each is divided into
*shares*: by columns if rows are long, and otherwise by blocks of `x`. Then every thread reads all the indices
of the slab, and keeps those that fall in its own blocks.
"""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels.backend import Reduce
from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS, Ptr, T
from tensorsift_kernels.cpu import halves
from tensorsift_kernels.cpu.casting import cast
from tensorsift_kernels.cpu.copying import copy, in_reading_order
from tensorsift_kernels.cpu.cpu import Cpu
from tensorsift_kernels.cpu.cursor import (
    CURSOR_SIZE,
    OFFSET,
    PITCH,
    STEP,
    Cursor,
    Layout,
    advance,
    layout_of,
    next_block,
    read,
    seek,
)
from tensorsift_kernels.cpu.floats import FLOATS, float_type
from tensorsift_kernels.cpu.kernel import inline, kernel, routine
from tensorsift_kernels.cpu.positions import Indices, check_indices, resolve
from tensorsift_kernels.cpu.reducing import AHEAD_ROWS, Offsets, reduce_floats, reduce_integers
from tensorsift_kernels.cpu.sharing import Work, parts, share
from tensorsift_kernels.cpu.shuffles import compress
from tensorsift_kernels.cpu.simd import LINE_BYTES, iota, load, poll, popcount, stack, store, to_bits
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import FLOAT32, INT64, View

LANES = 8
BATCH_ROWS = 1024
TABLE_ROWS = BATCH_ROWS + AHEAD_ROWS + LANES
SHARE_BYTES = 16 << 10  # The most of a row in one share, so that a batch takes only milliseconds.
LEAST_SHARE_BYTES = 2 << 10  # Shorter pieces of rows would defeat the processor's prefetching.
BLOCK_BYTES = 4 << 10  # The processor prefetches within a page, and would steal lines from smaller blocks.
MOST_OWNERS = 8  # With more, reading every index takes each of them longer than its own updates do.
CHAIN_ITEMS = 32  # Finding an update's duplicates costs as much as widening this many items and back.

#: The fields of a kernel's table of sizes.
EXTENT, STRIDE, WIDTH, SLABS, SLAB_ROWS, SHARE_WIDTH, OWNERS, BLOCK_BITS, REDUCE, KIND = range(10)
_Sizes = ctypes.c_int64 * 10


class _Rows(NamedTuple):
    """Which rows of `x` the updates go to."""

    places: View  #: `x` in the shape of `indices`, standing still along the indexed axis.
    indices: View
    extent: int  #: Of the indexed axis.
    stride: int
    width: int  #: The items in a row.
    slabs: int


def scatter(cpu: Cpu, launch: Launch, x: View, indices: View, updates: View, reduce: Reduce) -> None:
    (outer, n, inner), m = x.shape, indices.size

    def rows_of(x: View) -> _Rows:
        each_slab = indices.restrided((outer, m), (0, 1)) if outer > 1 else indices
        return _Rows(x.restrided((outer, m), (n * inner, 0)), each_slab, n, inner, inner, outer)

    if not (x.size and m) or _update(cpu, launch, x, rows_of, updates, reduce):
        check_indices(cpu, launch, indices, n)


def scatter_elements(
    cpu: Cpu, launch: Launch, x: View, indices: View, updates: View, axis: int, reduce: Reduce
) -> None:
    n, shape = x.shape[axis], indices.shape

    def rows_of(x: View) -> _Rows:
        places = x.restrided(shape, (*x.strides[:axis], 0, *x.strides[axis + 1 :]))
        ordered = in_reading_order(cpu, launch, indices)
        return _Rows(places, ordered, n, x.strides[axis], 1, math.prod(shape[:axis]))

    if not (x.size and indices.size) or _update(cpu, launch, x, rows_of, updates, reduce):
        check_indices(cpu, launch, indices, n)


def _update(
    cpu: Cpu, launch: Launch, x: View, rows_of: Callable[[View], _Rows], updates: View, reduce: Reduce
) -> bool:
    """Apply the updates, and return whether any index is out of bounds."""
    rows = rows_of(x)
    if reduce != Reduce.ADD or not x.element.is_float or x.element.size > 2:
        return _apply(cpu, launch, rows, updates, reduce)
    # 16-bit floats round once, so they need either float32 totals for all of `x`, or each place's updates.
    if x.size > CHAIN_ITEMS * rows.indices.size:
        targets = launch.alloc.empty(INT64, (rows.indices.size,))
        args = layout_of(rows.places), rows.indices, layout_of(rows.indices), rows.extent, rows.stride
        function = cpu.load(_list_targets, launch)
        if any(share(cpu, launch, function, (*args, targets), targets.size, 2 * targets.nbytes)):
            return True
        halves.add_by_place(cpu, launch, x, targets, updates)
        return False
    dense, totals = x, launch.alloc.empty(FLOAT32, x.shape)
    if not x.is_dense:
        dense = launch.alloc.empty(x.element, x.shape)
        copy(cpu, launch, x, dense)
    cast(cpu, launch, dense, totals)
    any_bad = _apply(cpu, launch, rows_of(totals), updates, reduce)
    halves.round_totals(cpu, launch, totals, dense)
    if dense is not x:
        copy(cpu, launch, dense, x)
    return any_bad


def _apply(cpu: Cpu, launch: Launch, rows: _Rows, updates: View, reduce: Reduce) -> bool:
    places, indices, extent, stride, width, slabs = rows
    element, size = updates.element, places.element.size
    if element.is_float and reduce != Reduce.REPLACE:
        function = cpu.load(_scatter_floats, launch, float_type(element))
    else:
        function = cpu.load(_scatter_integers, launch, WORD_OF_SIZE[size])
    row_bytes = width * size
    traffic = indices.nbytes + 2 * updates.nbytes + min(indices.size, slabs * extent * stride) * LINE_BYTES
    wanted = -(-cpu.threads // slabs) if traffic >= cpu.split_bytes else 1
    columns = max(-(-row_bytes // SHARE_BYTES), min(wanted, row_bytes // LEAST_SHARE_BYTES))
    share_width = -(-row_bytes // (columns * LINE_BYTES)) * LINE_BYTES // size
    columns = -(-width // share_width)
    block_bits = (BLOCK_BYTES // size).bit_length() - 1
    owners = max(1, min(wanted // columns, MOST_OWNERS, extent * stride >> block_bits + 1))
    slab_rows = indices.size // slabs
    sizes = _Sizes(
        extent, stride, width, slabs, slab_rows, share_width, owners, block_bits, reduce, element[0]
    )
    stop_flag = ctypes.addressof(launch.stop)
    args = places, layout_of(places), indices, layout_of(indices), updates, sizes, stop_flag
    return any(share(cpu, launch, function, args, columns * owners * slabs, traffic))


@kernel(T=FLOATS)
def _scatter_floats(
    work: Work,
    x: Ptr[T],
    places: Layout,
    indices: Indices,
    indices_layout: Layout,
    updates: Ptr[T],
    sizes: Ptr[np.int64],
    stop_flag: Ptr[np.int64],
) -> bool:
    return _scatter(work, x, (places, indices, indices_layout), updates, sizes, stop_flag, reduce_floats)


@kernel(T=WORDS)
def _scatter_integers(
    work: Work,
    x: Ptr[T],
    places: Layout,
    indices: Indices,
    indices_layout: Layout,
    updates: Ptr[T],
    sizes: Ptr[np.int64],
    stop_flag: Ptr[np.int64],
) -> bool:
    return _scatter(work, x, (places, indices, indices_layout), updates, sizes, stop_flag, reduce_integers)


@inline
def _scatter(
    work: Work,
    x: Ptr[T],
    rows: tuple[Layout, Indices, Layout],
    updates: Ptr[T],
    sizes: Ptr[np.int64],
    stop_flag: Ptr[np.int64],
    reduce_batch: Callable[..., Any],
) -> bool:
    """The unit of work is one share of one slab. Returns whether any index is out of bounds."""
    places, indices, indices_layout = rows
    width, slabs, owners = sizes[WIDTH], sizes[SLABS], sizes[OWNERS]
    in_x, in_indices = stack(indices, CURSOR_SIZE), stack(indices, CURSOR_SIZE)
    targets, sources = stack(indices, TABLE_ROWS), stack(indices, TABLE_ROWS)
    for unit, stop in parts(work):
        while unit < stop:
            share, slab = divmod(unit, slabs)
            column, owner = share // owners * sizes[SHARE_WIDTH], share % owners
            share_width, run = min(sizes[SHARE_WIDTH], width - column), min(stop - unit, slabs - slab)
            first, last = slab * sizes[SLAB_ROWS], (slab + run) * sizes[SLAB_ROWS]
            seek(in_x, places, first)
            seek(in_indices, indices_layout, first)
            in_x[OFFSET] += column
            for at in range(first, last, BATCH_ROWS):
                count = min(BATCH_ROWS, last - at)
                batch = read(indices, in_indices, count, sources)
                if _locate(batch, count, sizes[EXTENT], sizes[STRIDE], in_x, targets) or poll(stop_flag):
                    return True
                count = _keep_own(targets, sources, count, at * width + column, owner, sizes)
                reduce_batch(x, updates, (targets, sources, count, share_width), sizes[REDUCE], sizes[KIND])
            unit += run
    return False


@routine
def _locate(indices: Indices, count: int, extent: int, stride: int, places: Cursor, out: Offsets) -> bool:
    """Find the offsets in `x` of the cursor's next rows, and return whether any index is out of bounds."""
    any_bad, pitch, step = False, places[PITCH], places[STEP]
    for i in range(count):
        index, is_bad = resolve(indices[i], extent)
        out[i] = index * stride
        any_bad |= is_bad
    while count:
        rows, columns = next_block(places, count)
        corner = places[OFFSET]
        for row in range(rows):
            for column in range(columns):
                out[row * columns + column] += corner + row * pitch + column * step
        advance(places, rows, columns)
        out += rows * columns
        count -= rows * columns
    return any_bad


@routine
def _keep_own(
    targets: Offsets, sources: Offsets, count: int, first: int, owner: int, sizes: Ptr[np.int64]
) -> int:
    """Drop the targets in other owners' blocks, list where the updates of the rest are, and count them."""
    width, owners, block_bits = sizes[WIDTH], sizes[OWNERS], sizes[BLOCK_BITS]
    positions = iota(sources, LANES) * width + first
    if owners == 1:
        for i in range(0, count + AHEAD_ROWS, LANES):
            store(sources + i, positions)
            positions += LANES * width
        kept = count
    else:
        owned, block, kept = 0, owner, 0  # A bit for each of 64 blocks, after which the owners repeat.
        while block < 64:
            owned, block = owned | 1 << block, block + owners
        for i in range(0, count, LANES):
            offsets = load(targets + i, LANES)
            is_own = (owned >> (offsets >> block_bits & 63) & 1) != 0
            bits = to_bits(is_own) & (1 << min(count - i, LANES)) - 1
            store(targets + kept, compress(offsets, bits))
            store(sources + kept, compress(positions, bits))
            positions += LANES * width
            kept += popcount(bits)
    for i in range(kept, kept + AHEAD_ROWS):
        targets[i], sources[i] = targets[0], sources[0]
    return kept


@kernel()
def _list_targets(
    work: Work,
    places: Layout,
    indices: Indices,
    indices_layout: Layout,
    extent: int,
    stride: int,
    out: Offsets,
) -> bool:
    in_x, in_indices = stack(indices, CURSOR_SIZE), stack(indices, CURSOR_SIZE)
    stage = stack(indices, BATCH_ROWS)
    for start, stop in parts(work):
        seek(in_x, places, start)
        seek(in_indices, indices_layout, start)
        for at in range(start, stop, BATCH_ROWS):
            count = min(BATCH_ROWS, stop - at)
            if _locate(read(indices, in_indices, count, stage), count, extent, stride, in_x, out + at):
                return True
    return False
