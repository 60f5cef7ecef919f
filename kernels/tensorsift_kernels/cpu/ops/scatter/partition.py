"""Partitions a scatter's updates among threads, and turns their indices into offsets in `x`.

Updates form a list, in row-major order. Each goes to a *row* of `x`: a run along the last axis if the indices
are broadcast along it, and otherwise one element. A row's offset is its index times the axis's stride, plus
its *base*, which its other coordinates give.

Threads never share a target, so there are no atomics and every sum has one order. They take different
*slabs*, the positions along the axes before the indexed one. When slabs are too large or too few, each is
divided into *partitions*:

- by columns, if the axes after the indexed one are long. Narrow *panels* also keep their targets cached;
- otherwise by blocks of `x`. Each *owner* reads all of the slab's indices, and keeps those in its own blocks.
"""

import ctypes
import functools
import math
from typing import NamedTuple

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.ops.indices import Indices, resolve_lanes
from tensorsift_kernels.cpu.runtime.kernel import forbid_inlining, inline, int64s, noinline, routine
from tensorsift_kernels.cpu.simd.partial import load_tail
from tensorsift_kernels.cpu.simd.prefetch import prefetch_far
from tensorsift_kernels.cpu.simd.shuffle import compress_store
from tensorsift_kernels.cpu.simd.vector import (
    LINE_BYTES,
    Vec,
    address,
    iota,
    load,
    popcount,
    reinterpret,
    select,
    splat,
    store,
    to_bits,
)
from tensorsift_kernels.cpu.strided.cursor import OFFSET, PITCH, STEP, Cursor, advance, layout, next_block
from tensorsift_kernels.view import Shape, dense_strides, merge_axes

Offsets = Ptr[np.int64]

LANES = 8
MAX_PERIOD = 512
SEGMENT_ROWS = 2048  # The most updates whose bases come from one `seek`.
PATTERN_ROWS = MAX_PERIOD + SEGMENT_ROWS + LANES
AHEAD_INDICES = 512
AHEAD_ROWS = 96  # How far the prefetching of targets runs ahead, in rows or in bytes, whichever is nearer.
AHEAD_BYTES = 8 << 10
MAX_PARTITION_BYTES = 64 << 10  # The most of a row in one partition, so that cancellation is noticed soon.
MIN_PARTITION_BYTES = 2 << 10  # Shorter slices of rows would defeat the hardware prefetcher.
MIN_PANEL = 64  # In columns. Moving to the next line of a panel costs as much as a few dozen updates.
CACHED_BYTES = 256 << 10  # Targets within this much memory stay in a core's own cache.
SWEPT_BYTES = 32  # With at most this much of `x` per update, all of `x` is prefetched in order: a *sweep*.
BLOCK_BYTES = 4 << 10  # The hardware prefetches within a page, so smaller blocks would suffer false sharing.
EVERY_BLOCK = -1
MAX_OWNERS = 8  # With more, each owner spends longer reading every index than applying its own updates.


class ScatterParams(NamedTuple):
    """The parameters of a scatter kernel. Lengths count items."""

    extent: int  #: Of the indexed axis.
    stride: int
    width: int  #: Of a row.
    slabs: int
    slab_rows: int
    #: Bases repeat, shifted, after each `period` of updates, until the end of a `span` of them.
    period: int
    span: int
    line: int  #: With panels, the updates from one position along the indexed axis to the next. Else 0.
    partition_width: int  #: The columns of a row, or of a line, in one partition.
    owners: int
    block_bits: int
    ahead: int  #: The prefetch distance for targets, in rows, or 0 for none.
    is_direct: int  #: Whether a non-negative index equals its target's offset in the slab.
    lead: int  #: The prefetch distance for indices and single-item updates.
    sweep: int  #: The bytes of `x` that the sweep prefetches per 256 updates, or 0 for no sweep.


class Partitioning(NamedTuple):
    """The kernel arguments and the division of work for one shape of scatter."""

    #: The layout of `x` in the shape of the list of updates, with stride 0 along the indexed axis.
    bases: ctypes.Array[ctypes.c_int64]
    indices: ctypes.Array[ctypes.c_int64]
    params: ctypes.Array[ctypes.c_int64]
    units: int  #: The number of partitions in all slabs.
    rows: int
    traffic: int
    optimisations: tuple[str, ...]  #: The counters of the choices that were made.


@functools.lru_cache(256)
def partition_updates(
    x: tuple[Shape, Shape, int], indices: tuple[Shape, Shape], axis: int, threads: int, split_bytes: int
) -> Partitioning:
    """Partition a scatter. `x` is a shape, strides and an item size; `indices` is a shape and strides."""
    (x_shape, x_strides, size), (shape, index_strides), width = x, indices, 1
    while len(shape) - 1 > axis and (shape[-1] == 1 or (index_strides[-1], x_strides[-1]) == (0, width)):
        width *= shape[-1]
        shape, index_strides, x_strides = shape[:-1], index_strides[:-1], x_strides[:-1]
    extent, stride, rows = x_shape[axis], x_strides[axis], math.prod(shape)
    slabs, line, row_bytes = math.prod(shape[:axis]), math.prod(shape[axis + 1 :]), width * size
    base_extents, (base_strides,) = merge_axes(shape, (*x_strides[:axis], 0, *x_strides[axis + 1 :]))
    index_extents, (index_steps,) = merge_axes(shape, index_strides)
    axes = zip(base_extents, dense_strides(base_extents), strict=True)
    period, span = next((step, n * step) for n, step in axes if step <= MAX_PERIOD)

    reached = extent * line * row_bytes  # The bytes that the updates of one slab can reach.
    traffic = rows * (8 + row_bytes) + 2 * min(slabs * reached, rows * max(row_bytes, LINE_BYTES))
    per_slab = -(-threads // slabs) if traffic >= split_bytes else 1
    if width == 1 and line >= 2 * MIN_PANEL and (per_slab > 1 or reached > CACHED_BYTES):
        columns = min(line // MIN_PANEL, max(per_slab, -(-reached // CACHED_BYTES)))
        divided = line
    else:
        columns = max(-(-row_bytes // MAX_PARTITION_BYTES), min(per_slab, row_bytes // MIN_PARTITION_BYTES))
        divided, line = width, 0
    partition_width = -(-divided * size // (columns * LINE_BYTES)) * LINE_BYTES // size
    columns = -(-divided // partition_width)
    owners = max(1, min(per_slab // columns, MAX_OWNERS, reached // (2 * BLOCK_BYTES)))
    if width == 1 and reached < split_bytes // 4:  # In the cache, an update costs no more than skipping it.
        owners = 1

    x_bytes = size * (extent * stride + sum((n - 1) * x_strides[a] for a, n in enumerate(shape[:axis])))
    sweeps = width == columns == owners == 1 and reached <= CACHED_BYTES and x_bytes <= SWEPT_BYTES * rows
    ahead = 0 if sweeps else max(1, min(AHEAD_ROWS, AHEAD_BYTES // (min(width, partition_width) * size)))
    sweep = x_bytes * 256 // rows if sweeps and slabs > 1 else 0
    lead = line * -(-AHEAD_INDICES // partition_width) or AHEAD_INDICES
    block_bits = (max(BLOCK_BYTES, reached // 32) // size).bit_length() - 1
    is_direct = width == stride == period == 1 and not base_strides[-1]
    if (is_direct or (slabs == 1 and row_bytes < LINE_BYTES)) and owners == 1 and reached <= CACHED_BYTES:
        ahead = 0
    partitions, prefetching = (line, partition_width, owners, block_bits), (ahead, is_direct, lead, sweep)
    params = ScatterParams(
        extent, stride, width, slabs, rows // slabs, period, span, *partitions, *prefetching
    )
    layouts = layout(base_extents, base_strides), layout(index_extents, index_steps)
    chosen = {
        "cpu.scatter.column_partitions": columns > 1,
        "cpu.scatter.block_partitions": owners > 1,
        "cpu.scatter.direct_indices": is_direct,
        "cpu.scatter.prefetch_by_offset": ahead > 0,
        "cpu.scatter.prefetch_sweep": sweep > 0,
    }
    optimisations = tuple(name for name, is_chosen in chosen.items() if is_chosen)
    return Partitioning(*layouts, int64s(params), columns * owners * slabs, rows, traffic, optimisations)


@inline
def read_params(p: Ptr[np.int64]) -> ScatterParams:
    return ScatterParams(
        p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7], p[8], p[9], p[10], p[11], p[12], p[13], p[14]
    )


@routine
def list_bases(bases: Cursor, count: int, out: Offsets) -> None:
    """List the offsets of the cursor's next `count` elements."""
    pitch, step = bases[PITCH], bases[STEP]
    while count:
        rows, columns = next_block(bases, count)
        corner = bases[OFFSET]
        for row in range(rows):
            for column in range(columns):
                out[row * columns + column] = corner + row * pitch + column * step
        advance(bases, rows, columns)
        out += rows * columns
        count -= rows * columns


@inline
def owned_blocks(owner: int, owners: int) -> int:
    """A bit for each block that `owner` owns, of the first 64. Ownership repeats after those."""
    if owners == 1:
        return EVERY_BLOCK
    owned = 0
    while owner < 64:
        owned, owner = owned | 1 << owner, owner + owners
    return owned


@inline
def are_offsets(indices: Indices, count: int, params: ScatterParams) -> bool:
    """Whether a batch's indices can be used directly as offsets, which saves listing its targets."""
    if not params.is_direct or count % LANES:
        return False
    signs = splat(indices, LANES, 0)
    for i in range(0, count, LANES):
        prefetch_far(indices + params.lead + i)
        signs |= load(indices + i, LANES) | params.extent - 1 - load(indices + i, LANES)
    return not to_bits(signs < 0)


@noinline
def list_owned(
    batch: tuple[Indices, int],
    origins: tuple[int, int],
    owned: int,
    block_bits: int,
    out: tuple[Offsets, Offsets],
) -> int:
    """As `list_offsets`, for a batch whose indices `are_offsets`. Compressing vectors would be slower."""
    forbid_inlining()
    (indices, count), (targets, sources), kept = batch, out, 0
    if _in_one_block(indices, count, origins[0], block_bits):  # Common for sorted indices.
        if not owned >> (indices[0] + origins[0] >> block_bits & 63) & 1:
            return 0
        for i in range(0, count, LANES):
            store(targets + i, load(indices + i, LANES) + origins[0])
            store(sources + i, iota(sources, LANES) + (origins[1] + i))
        return count
    for first in range(0, count, LANES):
        for i in range(LANES):
            offset = indices[first + i] + origins[0]
            targets[kept], sources[kept] = offset, origins[1] + first + i
            kept += owned >> (offset >> block_bits & 63) & 1
    return kept


@inline
def _in_one_block(indices: Indices, count: int, origin: int, block_bits: int) -> bool:
    first, differences = indices[0] + origin, splat(indices, LANES, 0)
    if (first ^ indices[count - 1] + origin) >> block_bits:
        return False
    for i in range(0, count, LANES):
        differences |= load(indices + i, LANES) + origin ^ first
    return not to_bits(differences >> block_bits != 0)


@noinline
def list_offsets(
    batch: tuple[Indices, Offsets, int],
    origins: tuple[int, int],
    owned: int,
    params: ScatterParams,
    out: tuple[Offsets, Offsets],
) -> int:
    """List the offsets of a batch's owned targets and updates. Returns how many, or -1 for a bad index.

    The batch is its indices, their bases and their count. `origins` are added to the two lists.
    """
    forbid_inlining()
    (indices, bases, count), (targets, sources) = batch, out
    updates, kept, tail = iota(sources, LANES) * params.width + origins[1], 0, count - count % LANES
    upcoming, any_bad = indices + params.lead, splat(indices, LANES, 0)
    for i in range(0, tail, LANES):
        prefetch_far(upcoming + i)
        index, is_bad = resolve_lanes(load(indices + i, LANES), params.extent)
        offsets = index * params.stride + load(bases + i, LANES) + origins[0]
        kept += _store_owned(
            offsets, updates, LANES, owned, params.block_bits, (targets + kept, sources + kept)
        )
        updates, any_bad = updates + LANES * params.width, any_bad | is_bad
    left = count - tail
    if left:
        last = load_tail(indices + tail, LANES, left, address(indices + count))
        index, is_bad = resolve_lanes(select(iota(last, LANES) < left, last, 0), params.extent)
        offsets = index * params.stride + load(bases + tail, LANES) + origins[0]
        kept += _store_owned(
            offsets, updates, left, owned, params.block_bits, (targets + kept, sources + kept)
        )
        any_bad |= is_bad
    return -1 if to_bits(any_bad < 0) else kept


@inline
def _store_owned(
    offsets: Vec, updates: Vec, count: int, owned: int, block_bits: int, out: tuple[Offsets, Offsets]
) -> int:
    """Store the lanes, of the first `count`, whose blocks are `owned`. Returns how many."""
    if owned == EVERY_BLOCK:
        store(out[0], offsets)
        store(out[1], updates)
        return count
    blocks = reinterpret(reinterpret(offsets, np.uint64) >> block_bits, np.int64)
    own = to_bits(owned << (~blocks & 63) < 0) & (1 << count) - 1
    compress_store(out[0], offsets, own)
    compress_store(out[1], updates, own)
    return int(popcount(own))
