"""`cond_take` and `nonzero`, by single-pass stream compaction.

A block tests a tile, lists the positions that pass in shared memory, and finds their output offset by
look-back. Its threads then divide that list among them, so writes are contiguous and only kept values are
read.
"""

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.backend import KeyRange
from tensorsift_kernels.compiler.signature import WORDS, Ptr, T, U
from tensorsift_kernels.cuda.ops.copy import copy
from tensorsift_kernels.cuda.ops.indices import Indices
from tensorsift_kernels.cuda.primitives.collectives import block_scan
from tensorsift_kernels.cuda.primitives.dtypes import KeyTest, key_test, passes, word_type
from tensorsift_kernels.cuda.primitives.fast_divmod import Divisor, divisor, fast_divmod
from tensorsift_kernels.cuda.primitives.intrinsics import (
    address_of,
    count_ones,
    grid_thread,
    grid_threads,
    load_vector,
    local,
    pointer_to,
    shared,
    steps,
    thread,
)
from tensorsift_kernels.cuda.primitives.lookback import (
    TileStates,
    claim_tile,
    grand_total,
    look_back,
    new_tile_states,
)
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import THREADS, WARPS, inline, kernel
from tensorsift_kernels.launch import Empty, Launch
from tensorsift_kernels.view import INT64, View

ITEMS = 16  # Items per thread: for bools, one 16-byte load.
TILE = THREADS * ITEMS
IN_FLIGHT = 4  # Values that a thread reads before it writes any, to hide their latency.
# Outputs are allocated for the worst case, if that takes at most this share of the budget's room. Otherwise a
# first pass counts.
WORST_CASE_SHARE = 0.5
SLACK = 4  # A result more than this many times smaller than its buffer is copied to one that fits.


def cond_take(
    gpu: Gpu, launch: Launch, x: View, tested: View, test: KeyRange, empty: Empty | None = None
) -> tuple[View, View]:
    indices, values = _select(gpu, launch, tested, test, x)
    return values, indices


def nonzero(gpu: Gpu, launch: Launch, x: View, test: KeyRange, empty: Empty | None = None) -> View:
    (flat,) = _select(gpu, launch, x, test, None)
    if x.rank == 1:
        counters.count("cuda.nonzero.flat")
        return flat.reshaped((1, flat.size))
    out = launch.alloc.empty(INT64, (x.rank, flat.size))
    if flat.size:
        extents = [word for extent in x.shape for word in divisor(extent)]
        gpu.run(launch, _unravel, gpu.blocks_for(flat.size), flat, flat.size, extents, x.rank, out)
    return out


def _select(gpu: Gpu, launch: Launch, tested: View, test: KeyRange, x: View | None) -> list[View]:
    """The flat indices of the elements that pass, and then their values in `x`, if that is given."""
    dtypes, tiles = [INT64] if x is None else [INT64, x.dtype], -(-tested.size // TILE)

    def compact(indices: View | None = None, values: View | None = None) -> int:
        tile_states = new_tile_states(gpu, launch, tiles)
        testing = tested, tested.size, key_test(tested.dtype, test)
        taking = x, values, values.dtype.size if values else 0
        gpu.run(launch, _compact[word_type(tested)], tiles, *testing, tile_states, indices, *taking)
        return grand_total(gpu, tile_states) if tiles else 0

    worst_bytes = tested.size * sum(dtype.size for dtype in dtypes)
    if worst_bytes <= WORST_CASE_SHARE * launch.alloc.room():
        counters.count("cuda.compact.one_pass")
        capacity = tested.size
    else:
        capacity = compact()
    outputs = [launch.alloc.empty(dtype, (capacity,)) for dtype in dtypes]
    count = compact(*outputs)
    outputs = [output.sliced(0, 0, count) for output in outputs]
    if count * SLACK >= capacity:
        return outputs
    counters.count("cuda.compact.shrink")
    fitted = [launch.alloc.empty(dtype, (count,)) for dtype in dtypes]
    for oversized, out in zip(outputs, fitted, strict=True):
        copy(gpu, launch, oversized, out)
    return fitted


@inline
def _test_items(tested: Ptr[T], count: int, test: KeyTest) -> int:
    """A bit for each of the next `ITEMS` items that passes, of which only `count` exist."""
    flags = 0
    if count >= ITEMS and address_of(tested) & 15 == 0:
        items = local(tested, ITEMS)
        load_vector(items, tested, ITEMS)
        for i in range(ITEMS):
            flags |= passes(items[i], test, tested) << i
    else:
        for i in range(min(count, ITEMS)):
            flags |= passes(tested[i], test, tested) << i
    return flags


@inline
def _take_values(x: Ptr[np.int8], out: Ptr[np.int8], like: Ptr[U], kept: Ptr[np.uint16], count: int) -> None:
    """Copy the tile's `count` kept values, as items of type `like`."""
    source, target, items = pointer_to(like, x), pointer_to(like, out), local(like, IN_FLIGHT)
    for slot in steps(thread(), count, IN_FLIGHT * THREADS):
        for i in range(IN_FLIGHT):
            if slot + i * THREADS < count:
                items[i] = source[kept[slot + i * THREADS]]
        for i in range(IN_FLIGHT):
            if slot + i * THREADS < count:
                target[slot + i * THREADS] = items[i]


@kernel(T=("int8", *(word for word in WORDS if word != "int8")))
def _compact(
    tested: Ptr[T],
    size: int,
    test: KeyTest,
    tile_states: TileStates,
    indices: Indices,
    x: Ptr[np.int8],
    values: Ptr[np.int8],
    value_bytes: int,
) -> None:
    """Compact one tile.

    With null `indices` it only counts, and with `value_bytes` of 0 it takes no values.
    """
    broadcasts, totals, kept = shared(np.int64, 2), shared(np.int32, WARPS), shared(np.uint16, TILE)
    tile = claim_tile(tile_states, broadcasts)
    first, own = tile * TILE, thread() * ITEMS
    flags = _test_items(tested + first + own, size - first - own, test)
    slot, count = block_scan(count_ones(flags), totals)
    for i in range(ITEMS):
        if flags >> i & 1:
            kept[slot] = own + i
            slot += 1
    before = look_back(tile_states, tile, count, broadcasts + 1)
    if address_of(indices) == 0:
        return
    for slot in steps(thread(), count, THREADS):
        indices[before + slot] = first + np.int64(kept[slot])
    source, target = x + first * value_bytes, values + before * value_bytes
    if value_bytes == 4:
        _take_values(source, target, pointer_to(np.int32, x), kept, count)
    elif value_bytes == 8:
        _take_values(source, target, pointer_to(np.int64, x), kept, count)
    elif value_bytes == 2:
        _take_values(source, target, pointer_to(np.int16, x), kept, count)
    elif value_bytes == 1:
        _take_values(source, target, x, kept, count)


@kernel()
def _unravel(flat: Indices, count: int, extents: Ptr[np.int64], rank: int, out: Indices) -> None:
    """Turn flat indices into coordinates `[rank, count]`. `extents` holds a `Divisor` for each axis."""
    for i in steps(grid_thread(), count, grid_threads()):
        rest = flat[i]
        for axis in range(rank - 1, 0, -1):
            extent = extents + 3 * axis
            rest, out[axis * count + i] = fast_divmod(rest, Divisor(extent[0], extent[1], extent[2]))
        out[i] = rest
