"""Filters a chunk of adjacent elements by per-tile maxima, so that few reach the candidate list.

One pass over the chunk finds the maximum of each tile. Each is a different element's key, so the k-th largest
of them is a valid threshold, whatever the order of the chunk. Only the tiles that reach it are read again,
from the cache. With too few tiles, the threshold comes from each tile's `LANES` per-lane maxima instead.
"""

from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.ops.topk.candidates import (
    LANES,
    TILE,
    WORD_BYTES,
    Candidates,
    admitted_bits,
    append_tile,
    find_threshold,
    first_bits,
    key_words,
    min_admitted,
    prune_if_full,
    raise_threshold,
)
from tensorsift_kernels.cpu.ops.topk.keys import Order, key_type, raw_to_keys, to_keys, to_raw_keys
from tensorsift_kernels.cpu.ops.topk.masks import kept_bits
from tensorsift_kernels.cpu.ops.topk.sort import count_above
from tensorsift_kernels.cpu.runtime.kernel import inline, inline_or_python
from tensorsift_kernels.cpu.simd.prefetch import read_ahead
from tensorsift_kernels.cpu.simd.scalar import min_value
from tensorsift_kernels.cpu.simd.shuffle import fold_maximum, unzip
from tensorsift_kernels.cpu.simd.vector import (
    Vec,
    address,
    convert,
    from_bits,
    load,
    lowest_bit,
    maximum,
    minimum,
    popcount,
    recast,
    select,
    smallest_lane,
    splat,
    stack,
    store,
)

CHUNK = 1 << 16  #: The most elements at once. They stay in the second-level cache for the second pass.
_BLOCK = LANES * TILE  # Elements whose tiles' maxima fill a vector.
_BLOCK_LANES = LANES * LANES
_FOLDED = 4  # Reducing one tile to fewer maxima than this would waste most lanes.
_BLOCK_FOLDED = LANES * _FOLDED
_MAX_COUNTED = 2 * LANES  # Up to this many keys, comparing every pair is faster than bisection.


class Chunk(NamedTuple):
    """Adjacent elements of one column, with their mask."""

    x: Ptr[Any]
    size: int
    first_index: int
    readable: int  #: The address at which the array that holds `x` ends.
    mask: Ptr[np.int8]  #: May be null.
    mask_step: int


class PrefilterScratch(NamedTuple):
    """The prefilter's scratch memory. The maxima are raw keys."""

    last_tile: Ptr[Any]
    tile_maxima: Ptr[Any]
    lane_maxima: Ptr[Any]  #: A vector for each tile.
    groups: Ptr[Any]


def prefilter_words(tiles: int, element_bytes: int) -> int:
    """The words of scratch for chunks of up to `tiles` tiles, which is a multiple of `TILE`."""
    elements = TILE + tiles + tiles * LANES
    return elements * element_bytes // WORD_BYTES + key_words((tiles + 1) * LANES, element_bytes)


@inline
def prefilter_scratch_at(memory: Ptr[np.int64], tiles: int, like: Ptr[Any]) -> PrefilterScratch:
    last_tile = recast(memory, like)
    lane_maxima = last_tile + (TILE + tiles)
    return PrefilterScratch(
        last_tile, last_tile + TILE, lane_maxima, recast(lane_maxima + tiles * LANES, key_type(like))
    )


@inline_or_python
def is_worth_filtering(tiles: int, k: int) -> bool:
    """Whether a chunk has enough maxima, at a vector for each tile, to give a threshold."""
    return tiles * LANES > k + k // 2


@inline
def offer_chunk(chunk: Chunk, order: Order, best: Candidates, buffers: PrefilterScratch) -> None:
    """Add the chunk's elements that may be among the best k to `best`."""
    # The last tile is read whole, and so from a copy if that would leave the array.
    whole, tiles = chunk.size - chunk.size % TILE, -(-chunk.size // TILE)
    last = chunk.x + whole
    if address(last + TILE) > chunk.readable:
        for at in range(chunk.size - whole):
            buffers.last_tile[at] = last[at]
        last = buffers.last_tile

    is_filtered, by_lane = is_worth_filtering(tiles, best.k), tiles < 2 * best.k
    if is_filtered:
        _find_maxima(chunk, last, order, buffers, by_lane)
        passing = 0
        for first in range(0, tiles, TILE):
            passing += popcount(_passing_tiles(buffers, first, order, best) & first_bits(tiles - first))
        if passing > min(best.k, tiles // 2):
            maxima, total = (buffers.lane_maxima, tiles * LANES) if by_lane else (buffers.tile_maxima, tiles)
            raise_threshold(best, _threshold_of(maxima, total, order, buffers.groups, best))
            if not (by_lane or address(chunk.mask)):
                raise_threshold(best, _min_of_last(chunk, best.k, order))

    for first in range(0, tiles, TILE):
        pending, least = first_bits(tiles - first), min_value(best.keys)
        while pending:
            if is_filtered and min_admitted(best) > least:
                pending, least = pending & _passing_tiles(buffers, first, order, best), min_admitted(best)
                continue
            start, pending = (first + lowest_bit(pending)) * TILE, pending & pending - 1
            keys = convert(to_keys(load(last if start == whole else chunk.x + start, TILE), order), best.keys)
            append_tile(
                best, keys, chunk.first_index + start, admitted_bits(best, keys) & _kept(chunk, start)
            )
            prune_if_full(best)


@inline
def _kept(chunk: Chunk, start: int) -> int:
    if address(chunk.mask):
        return kept_bits(chunk.mask + start * chunk.mask_step, chunk.mask_step, chunk.size - start)
    return first_bits(chunk.size - start)


@inline
def _find_maxima(
    chunk: Chunk, last: Ptr[Any], order: Order, buffers: PrefilterScratch, keep_lanes: bool
) -> None:
    """Fill the maxima, in whole blocks. Elements that are masked out or past the end count as the worst."""
    whole, out, folded = chunk.size - chunk.size % TILE, buffers.lane_maxima, stack(last, _BLOCK_FOLDED)
    for block in range(0, chunk.size, _BLOCK):
        if block + _BLOCK <= whole and not address(chunk.mask):
            for tile in range(LANES):
                read_ahead(chunk.x + (block + tile * TILE), TILE)
                raw = to_raw_keys(load(chunk.x + (block + tile * TILE), TILE), order)
                _keep_maxima(raw, out + tile * LANES, folded + tile * _FOLDED)
        else:
            store(out, splat(out, _BLOCK_LANES, min_value(out)))
            store(folded, splat(out, _BLOCK_FOLDED, min_value(out)))
            for tile in range(min(LANES, -((block - chunk.size) // TILE))):
                start = block + tile * TILE
                read_ahead(chunk.x + start, TILE)
                raw = to_raw_keys(load(last if start == whole else chunk.x + start, TILE), order)
                if start == whole or address(chunk.mask):
                    raw = select(from_bits(_kept(chunk, start), TILE), raw, min_value(out))
                _keep_maxima(raw, out + tile * LANES, folded + tile * _FOLDED)
        store(
            buffers.tile_maxima + block // TILE,
            _larger_of_pairs(_larger_of_pairs(load(folded, _BLOCK_FOLDED))),
        )
        if keep_lanes:
            out += _BLOCK_LANES


@inline
def _keep_maxima(tile: Vec, lanes: Ptr[Any], folded: Ptr[Any]) -> None:
    store(lanes, fold_maximum(tile, LANES))
    store(folded, fold_maximum(tile, _FOLDED))


@inline
def _min_of_last(chunk: Chunk, k: int, order: Order) -> int:
    """A key that the last k elements all reach. For an ascending chunk, this is a near-exact threshold."""
    end = chunk.x + (chunk.size - LANES)
    least = to_keys(load(end, LANES), order)
    for back in range(LANES, k, LANES):
        least = minimum(least, to_keys(load(end - back, LANES), order))
    threshold: int = smallest_lane(least)
    return threshold


@inline
def _larger_of_pairs(keys: Vec) -> Vec:
    even, odd = unzip(keys)
    return maximum(even, odd)


@inline
def _passing_tiles(buffers: PrefilterScratch, first: int, order: Order, best: Candidates) -> int:
    """A bit for each of 64 tiles whose maximum the list admits."""
    return admitted_bits(
        best, convert(raw_to_keys(load(buffers.tile_maxima + first, TILE), order), best.keys)
    )


@inline
def _threshold_of(maxima: Ptr[Any], total: int, order: Order, groups: Ptr[Any], best: Candidates) -> int:
    """Reduce the maxima to a small multiple of k groups, and return a key that k of the groups reach."""
    count = min(total, (2 if 2 * best.k <= _MAX_COUNTED else 4) * best.k)
    count += -count % LANES
    for first in range(0, count, LANES):
        folded, at = load(maxima + first, LANES), first + count
        while at < total:
            folded = maximum(folded, load(maxima + at, LANES))
            at += count
        store(groups + first, convert(raw_to_keys(folded, order), groups))
    if count > _MAX_COUNTED:
        return find_threshold(groups, count, (best.k, best.k // 4), best.stop)[0]
    thresholds = splat(groups, LANES, ~min_value(groups))
    for first in range(0, count, LANES):
        vector = load(groups + first, LANES)
        thresholds = select(
            count_above(vector, groups, count) < best.k, minimum(thresholds, vector), thresholds
        )
    threshold: int = smallest_lane(thresholds)
    return threshold
