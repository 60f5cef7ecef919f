"""How a scatter's updates are shared among threads, and turned into offsets in `x`.

Updates form a list, in row-major order. Each goes to a *row* of `x`: a run along the last axis if the indices
are broadcast along it, and otherwise one element. Threads never share a place, so there are no atomics and
every sum has one order. They take different *slabs*, the positions along the axes before the indexed one.
A slab that is too large, or one of too few, is divided into *shares*:

- by columns, if the axes after the indexed one are long. Narrow *panels* also keep their places in the cache;
- otherwise by blocks of `x`. Each *owner* reads all of the slab's indices, and keeps those in its own blocks.
"""

import ctypes
import functools
import math
from typing import NamedTuple

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.ops.indices import Indices, screen
from tensorsift_kernels.cpu.runtime.kernel import apart, inline, int64s, keep_apart, routine
from tensorsift_kernels.cpu.simd.partial import load_tail
from tensorsift_kernels.cpu.simd.prefetch import prefetch_far
from tensorsift_kernels.cpu.simd.shuffle import store_chosen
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
MOST_PERIOD = 512
SEGMENT_ROWS = 2048  # The most updates whose places come from one `seek`.
PATTERN_ROWS = MOST_PERIOD + SEGMENT_ROWS + LANES
AHEAD_INDICES = 512
AHEAD_ROWS = 96  # How far the prefetching of targets runs ahead, in rows or in bytes, whichever is nearer.
AHEAD_BYTES = 8 << 10
SHARE_BYTES = 64 << 10  # The most of a row in one share, so that cancellation is noticed soon.
LEAST_SHARE_BYTES = 2 << 10  # Shorter pieces of rows would defeat the processor's prefetching.
LEAST_PANEL = 64  # In columns. Moving to the next line of a panel costs as much as a few dozen updates.
CACHED_BYTES = 256 << 10  # Places within this much memory stay in a core's own cache.
SWEPT_BYTES = 32  # With no more of `x` than this for each update, it is prefetched whole and in order.
BLOCK_BYTES = 4 << 10  # The processor prefetches within a page, and would steal lines from smaller blocks.
EVERY_BLOCK = -1
MOST_OWNERS = 8  # With more, reading every index takes each of them longer than its own updates do.


class Sizes(NamedTuple):
    """What a kernel needs to know of a scatter. Lengths count items."""

    extent: int  #: Of the indexed axis.
    stride: int
    width: int  #: Of a row.
    slabs: int
    slab_rows: int
    #: Places repeat, shifted, after each `period` of updates, until the end of a `span` of them.
    period: int
    span: int
    line: int  #: With panels, the updates from one position along the indexed axis to the next. Else 0.
    share_width: int  #: The columns of a row, or of a line, in one share.
    owners: int
    block_bits: int
    ahead: int  #: How many rows early a target is prefetched, or 0 for not at all.
    is_direct: int  #: Whether an index that counts from the front is its target's offset in the slab.
    lead: int  #: How many places further on in the list an index or a single update is prefetched.
    sweep: int  #: If `x` is prefetched in order, its bytes for each 256 updates. Else 0.


class Plan(NamedTuple):
    #: The layout of `x` in the shape of the list of updates, standing still along the indexed axis.
    places: ctypes.Array[ctypes.c_int64]
    indices: ctypes.Array[ctypes.c_int64]
    sizes: ctypes.Array[ctypes.c_int64]
    units: int  #: Shares in all.
    rows: int
    traffic: int


@functools.lru_cache(256)
def make_plan(
    x: tuple[Shape, Shape, int], indices: tuple[Shape, Shape], axis: int, threads: int, split_bytes: int
) -> Plan:
    """From the shape, strides and item size of `x`, and the shape and strides of the indices."""
    (x_shape, x_strides, size), (shape, index_strides), width = x, indices, 1
    while len(shape) - 1 > axis and (shape[-1] == 1 or (index_strides[-1], x_strides[-1]) == (0, width)):
        width *= shape[-1]
        shape, index_strides, x_strides = shape[:-1], index_strides[:-1], x_strides[:-1]
    extent, stride, rows = x_shape[axis], x_strides[axis], math.prod(shape)
    slabs, line, row_bytes = math.prod(shape[:axis]), math.prod(shape[axis + 1 :]), width * size
    place_extents, (place_strides,) = merge_axes(shape, (*x_strides[:axis], 0, *x_strides[axis + 1 :]))
    index_extents, (index_steps,) = merge_axes(shape, index_strides)
    axes = zip(place_extents, dense_strides(place_extents), strict=True)
    period, span = next((step, n * step) for n, step in axes if step <= MOST_PERIOD)

    reached = extent * line * row_bytes  # By the updates of one slab.
    traffic = rows * (8 + row_bytes) + 2 * min(slabs * reached, rows * max(row_bytes, LINE_BYTES))
    wanted = -(-threads // slabs) if traffic >= split_bytes else 1
    if width == 1 and line >= 2 * LEAST_PANEL and (wanted > 1 or reached > CACHED_BYTES):
        columns = min(line // LEAST_PANEL, max(wanted, -(-reached // CACHED_BYTES)))
        divided = line
    else:
        columns = max(-(-row_bytes // SHARE_BYTES), min(wanted, row_bytes // LEAST_SHARE_BYTES))
        divided, line = width, 0
    share_width = -(-divided * size // (columns * LINE_BYTES)) * LINE_BYTES // size
    columns = -(-divided // share_width)
    owners = max(1, min(wanted // columns, MOST_OWNERS, reached // (2 * BLOCK_BYTES)))
    if width == 1 and reached < split_bytes // 4:  # In the cache, an update costs no more than skipping it.
        owners = 1

    x_bytes = size * (extent * stride + sum((n - 1) * x_strides[a] for a, n in enumerate(shape[:axis])))
    sweeps = width == columns == owners == 1 and reached <= CACHED_BYTES and x_bytes <= SWEPT_BYTES * rows
    ahead = 0 if sweeps else max(1, min(AHEAD_ROWS, AHEAD_BYTES // (min(width, share_width) * size)))
    sweep = x_bytes * 256 // rows if sweeps and slabs > 1 else 0
    lead = line * -(-AHEAD_INDICES // share_width) or AHEAD_INDICES
    block_bits = (max(BLOCK_BYTES, reached // 32) // size).bit_length() - 1
    is_direct = width == stride == period == 1 and not place_strides[-1]
    if (is_direct or (slabs == 1 and row_bytes < LINE_BYTES)) and owners == 1 and reached <= CACHED_BYTES:
        ahead = 0
    shares, fetching = (line, share_width, owners, block_bits), (ahead, is_direct, lead, sweep)
    sizes = Sizes(extent, stride, width, slabs, rows // slabs, period, span, *shares, *fetching)
    layouts = layout(place_extents, place_strides), layout(index_extents, index_steps)
    return Plan(*layouts, int64s(sizes), columns * owners * slabs, rows, traffic)


@inline
def read_sizes(s: Ptr[np.int64]) -> Sizes:
    return Sizes(
        s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7], s[8], s[9], s[10], s[11], s[12], s[13], s[14]
    )


@routine
def list_places(places: Cursor, count: int, out: Offsets) -> None:
    """The offsets of the cursor's next elements."""
    pitch, step = places[PITCH], places[STEP]
    while count:
        rows, columns = next_block(places, count)
        corner = places[OFFSET]
        for row in range(rows):
            for column in range(columns):
                out[row * columns + column] = corner + row * pitch + column * step
        advance(places, rows, columns)
        out += rows * columns
        count -= rows * columns


@inline
def owned_blocks(owner: int, owners: int) -> int:
    """A bit for each of 64 blocks, after which the owners repeat."""
    if owners == 1:
        return EVERY_BLOCK
    owned = 0
    while owner < 64:
        owned, owner = owned | 1 << owner, owner + owners
    return owned


@inline
def are_offsets(indices: Indices, count: int, sizes: Sizes) -> bool:
    """Whether a batch's indices can stand for its targets as they are, which saves listing those."""
    if not sizes.is_direct or count % LANES:
        return False
    signs = splat(indices, LANES, 0)
    for i in range(0, count, LANES):
        prefetch_far(indices + sizes.lead + i)
        signs |= load(indices + i, LANES) | sizes.extent - 1 - load(indices + i, LANES)
    return not to_bits(signs < 0)


@apart
def keep_own(
    batch: tuple[Indices, int],
    origins: tuple[int, int],
    owned: int,
    block_bits: int,
    out: tuple[Offsets, Offsets],
) -> int:
    """As `locate`, for a batch whose indices `are_offsets`. Packing vectors would be slower."""
    keep_apart()
    (indices, count), (targets, sources), kept = batch, out, 0
    if _in_one_block(indices, count, origins[0], block_bits):  # As sorted indices mostly are.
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


@apart
def locate(
    batch: tuple[Indices, Offsets, int],
    origins: tuple[int, int],
    owned: int,
    sizes: Sizes,
    out: tuple[Offsets, Offsets],
) -> int:
    """List the offsets of a batch's own targets and updates. Returns how many, or -1 for a bad index.

    The batch is its indices, their places and their count. `origins` are added to the two lists.
    """
    keep_apart()
    (indices, places, count), (targets, sources) = batch, out
    updates, kept, tail = iota(sources, LANES) * sizes.width + origins[1], 0, count - count % LANES
    coming, any_bad = indices + sizes.lead, splat(indices, LANES, 0)
    for i in range(0, tail, LANES):
        prefetch_far(coming + i)
        index, is_bad = screen(load(indices + i, LANES), sizes.extent)
        offsets = index * sizes.stride + load(places + i, LANES) + origins[0]
        kept += _keep(offsets, updates, LANES, owned, sizes.block_bits, (targets + kept, sources + kept))
        updates, any_bad = updates + LANES * sizes.width, any_bad | is_bad
    left = count - tail
    if left:
        last = load_tail(indices + tail, LANES, left, address(indices + count))
        index, is_bad = screen(select(iota(last, LANES) < left, last, 0), sizes.extent)
        offsets = index * sizes.stride + load(places + tail, LANES) + origins[0]
        kept += _keep(offsets, updates, left, owned, sizes.block_bits, (targets + kept, sources + kept))
        any_bad |= is_bad
    return -1 if to_bits(any_bad < 0) else kept


@inline
def _keep(
    offsets: Vec, updates: Vec, count: int, owned: int, block_bits: int, out: tuple[Offsets, Offsets]
) -> int:
    """Store those of the first `count` lanes whose blocks are `owned`, and count them."""
    if owned == EVERY_BLOCK:
        store(out[0], offsets)
        store(out[1], updates)
        return count
    blocks = reinterpret(reinterpret(offsets, np.uint64) >> block_bits, np.int64)
    own = to_bits(owned << (~blocks & 63) < 0) & (1 << count) - 1
    store_chosen(out[0], offsets, own)
    store_chosen(out[1], updates, own)
    return int(popcount(own))
