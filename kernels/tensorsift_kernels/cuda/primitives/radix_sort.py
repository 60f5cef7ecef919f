"""A stable LSD radix sort of int64 words by a range of their bits, for the scatters.

A pass counts each tile's digits, and takes the prefix sum of those counts in the order (digit, tile). Each
word then moves to that sum plus its rank among the tile's words with the same digit.
"""

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cuda.primitives.collectives import block_scan
from tensorsift_kernels.cuda.primitives.intrinsics import (
    atomic_add,
    block,
    blocks,
    count_ones,
    lane,
    local,
    match_any,
    shared,
    sync_block,
    sync_warp,
    thread,
    warp,
)
from tensorsift_kernels.cuda.primitives.lookback import TileStates, claim_tile, look_back, new_tile_states
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import THREADS, WARP, WARPS, kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import INT64, View

Words = Ptr[np.int64]

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS  # Equal to THREADS, so that each thread handles one digit.
COUNTERS = WARPS * DIGITS
ITEMS = 8  # Words per thread.
TILE = THREADS * ITEMS


def sort_by_bits(gpu: Gpu, launch: Launch, words: View, low: int, high: int) -> View:
    """The words, sorted by their bits from `low` up to `high`. The input is overwritten as scratch."""
    tiles = -(-words.size // TILE)
    spare, starts = launch.alloc.empty(INT64, words.shape), launch.alloc.empty(INT64, (DIGITS, tiles))
    for shift in range(low, high, DIGIT_BITS):
        gpu.run(launch, _count_digits, tiles, words, words.size, shift, starts)
        gpu.run(launch, _sum_counts, tiles, starts, new_tile_states(gpu, launch, tiles))
        gpu.run(launch, _place_words, tiles, words, words.size, shift, starts, spare)
        words, spare = spare, words
    return words


@kernel()
def _count_digits(words: Words, size: int, shift: int, counts: Words) -> None:
    seen = shared(np.int32, DIGITS)
    seen[thread()] = 0
    sync_block()
    for i in range(ITEMS):
        at = block() * TILE + i * THREADS + thread()
        if at < size:
            atomic_add(seen + (words[at] >> shift & DIGITS - 1), 1)
    sync_block()
    counts[thread() * blocks() + block()] = seen[thread()]


@kernel()
def _sum_counts(counts: Words, tile_states: TileStates) -> None:
    """Replace each count by the total of those before it."""
    broadcasts, totals = shared(np.int64, 2), shared(np.int32, WARPS)
    tile = claim_tile(tile_states, broadcasts)
    at = tile * THREADS + thread()
    before, total = block_scan(counts[at], totals)
    counts[at] = look_back(tile_states, tile, total, broadcasts + 1) + before


@kernel()
def _place_words(words: Words, size: int, shift: int, starts: Words, out: Words) -> None:
    """Move each word to its sorted position.

    Each warp ranks a contiguous part of the tile with counters of its own, which keeps the sort stable.
    """
    counters, items, ranks = shared(np.int64, COUNTERS), local(words, ITEMS), local(np.int32, ITEMS)
    for other in range(WARPS):
        counters[other * DIGITS + thread()] = 0
    sync_block()
    own, first = counters + warp() * DIGITS, block() * TILE + warp() * WARP * ITEMS + lane()
    for i in range(ITEMS):
        items[i] = words[first + i * WARP] if first + i * WARP < size else -1  # Padding ranks last.
    for i in range(ITEMS):
        digit = items[i] >> shift & DIGITS - 1
        alike = match_any(digit)
        rank = own[digit] + count_ones(alike & (1 << lane()) - 1)
        ranks[i] = rank
        sync_warp()  # Every lane has read its counter.
        if alike >> lane() == 1:
            own[digit] = rank + 1
        sync_warp()
    sync_block()
    start = starts[thread() * blocks() + block()]
    for other in range(WARPS):
        count = counters[other * DIGITS + thread()]
        counters[other * DIGITS + thread()] = start
        start += count
    sync_block()
    for i in range(ITEMS):
        if first + i * WARP < size:
            out[own[items[i] >> shift & DIGITS - 1] + ranks[i]] = items[i]
