"""Offers a chunk of adjacent elements to a shortlist, so that few but the best ever join it.

One pass over the chunk folds each tile into a vector of maxima, and lists the tiles that can beat the floor.
Each maximum is a different element's key, so the k-th largest of them is a floor too, in whatever order the
chunk comes. Only the tiles that reach it are read again, from the cache.
"""

from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.kernel import inline
from tensorsift_kernels.cpu.rank.intrinsics import fold_maximum, key_type, lowest, zero
from tensorsift_kernels.cpu.rank.masks import kept_bits
from tensorsift_kernels.cpu.rank.order import Order, to_keys
from tensorsift_kernels.cpu.rank.shortlist import (
    LANES,
    TILE,
    Shortlist,
    append,
    find_floor,
    first_bits,
    key_words,
    least_wanted,
    make_room,
    raise_floor,
    wanted,
)
from tensorsift_kernels.cpu.rank.sort import count_above
from tensorsift_kernels.cpu.simd import (
    address,
    convert,
    from_bits,
    iota,
    load,
    maximum,
    minimum,
    recast,
    select,
    smallest_lane,
    splat,
    store,
    to_bits,
)

CHUNK = 1 << 16  #: The most elements at once. They stay in the second-level cache for the second pass.
_COUNTED = 2 * LANES  # Up to here, comparing every pair finds a floor sooner than bisecting.
_LANE_BITS = (1 << LANES) - 1


class Chunk(NamedTuple):
    x: Ptr[Any]
    count: int
    first_index: int
    readable: int  #: The address at which the array that holds `x` ends.
    mask: Ptr[np.int8]  #: May be null.
    mask_step: int


class Sieve(NamedTuple):
    """Scratch. The first three have an entry for each listed tile."""

    starts: Ptr[np.int64]
    kept: Ptr[np.int64]
    maxima: Ptr[Any]
    groups: Ptr[Any]
    last_tile: Ptr[Any]


def sieve_words(tiles: int, element_bytes: int) -> int:
    """The scratch for chunks of up to `tiles`, a multiple of 4."""
    return 2 * tiles + key_words((2 * tiles + 1) * LANES, element_bytes) + TILE


@inline
def sieve_at(memory: Ptr[np.int64], tiles: int, like: Ptr[Any]) -> Sieve:
    maxima = recast(memory + 2 * tiles, key_type(like))
    groups = maxima + tiles * LANES
    return Sieve(memory, memory + tiles, maxima, groups, recast(groups + (tiles + 1) * LANES, like))


@inline
def sift(chunk: Chunk, order: Order, best: Shortlist, sieve: Sieve) -> None:
    # The last tile is read whole, and so from a copy if that would leave the array.
    whole = chunk.count - chunk.count % TILE
    last = chunk.x + whole
    if address(last + TILE) > chunk.readable:
        for at in range(chunk.count - whole):
            sieve.last_tile[at] = last[at]
        last = sieve.last_tile

    least, listed = least_wanted(best), zero()
    for start in range(0, chunk.count, TILE):
        kept = first_bits(chunk.count - start)
        if address(chunk.mask):
            kept = kept_bits(chunk.mask + start * chunk.mask_step, chunk.mask_step, chunk.count - start)
        keys = to_keys(load(last if start == whole else chunk.x + start, TILE), order)
        if kept != -1:
            keys = select(from_bits(kept, TILE), keys, lowest(keys))
        maxima = convert(fold_maximum(keys, LANES), best.keys)
        store(sieve.maxima + listed * LANES, maxima)
        sieve.starts[listed], sieve.kept[listed] = start, kept
        listed += to_bits(maxima >= least) != 0

    if listed * LANES > best.k + best.k // 2:
        raise_floor(best, _floor_of_maxima(sieve, listed, best))
        listed = _drop_tiles(sieve, listed, least_wanted(best))

    for tile in range(listed):
        if not wanted(best, load(sieve.maxima + tile * LANES, LANES)):
            continue
        start, kept = sieve.starts[tile], sieve.kept[tile]
        elements = last if start == whole else chunk.x + start
        for at in range(0, min(TILE, chunk.count - start), LANES):
            some = convert(to_keys(load(elements + at, LANES), order), best.keys)
            indices = iota(np.int64, LANES) + (chunk.first_index + start + at)
            append(best, some, indices, wanted(best, some) & kept >> at & _LANE_BITS)
        make_room(best)


@inline
def _floor_of_maxima(sieve: Sieve, listed: int, best: Shortlist) -> int:
    """Fold the maxima into about 2k groups, and find what k of those reach."""
    groups, total = sieve.groups, listed * LANES
    count = min(total, 2 * best.k + -2 * best.k % LANES)
    for first in range(0, count, LANES):
        folded, at = load(sieve.maxima + first, LANES), first + count
        while at < total:
            folded = maximum(folded, load(sieve.maxima + at, LANES))
            at += count
        store(groups + first, folded)
    if count > _COUNTED:
        return find_floor(groups, count, best.k, best.stop)[0]
    floors = splat(groups, LANES, ~lowest(groups))
    for first in range(0, count, LANES):
        some = load(groups + first, LANES)
        floors = select(count_above(some, groups, count) < best.k, minimum(floors, some), floors)
    floor: int = smallest_lane(floors)
    return floor


@inline
def _drop_tiles(sieve: Sieve, listed: int, least: int) -> int:
    """Unlist the tiles with no key that reaches `least`. Which they are is too random to branch on."""
    left = 0
    for tile in range(listed):
        maxima = load(sieve.maxima + tile * LANES, LANES)
        store(sieve.maxima + left * LANES, maxima)
        sieve.starts[left], sieve.kept[left] = sieve.starts[tile], sieve.kept[tile]
        left += to_bits(maxima >= least) != 0
    return left
