"""Sorts a selection's candidates and keeps each row's best k, by a merge sort that truncates runs at k.

A block sorts a tile in shared memory. If k is small, what the tiles kept is tiled and sorted again. Otherwise
runs are merged in pairs. Every merge uses merge path: each thread searches both runs for the start of its own
few outputs, so all threads have equal work.
"""

from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cuda.ops.topk.packed_keys import VARIANT_OF_SIZE, pack, packed_like, precedes
from tensorsift_kernels.cuda.primitives.fast_divmod import Divisor, divisor, fast_divmod
from tensorsift_kernels.cuda.primitives.intrinsics import (
    ballot,
    block,
    count_ones,
    lane,
    local,
    pointer_to,
    shared,
    steps,
    sync_block,
    thread,
    warp,
)
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import THREADS, WARP, inline, int32, kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View

_PER_THREAD_BITS = 3
_PER_THREAD = 1 << _PER_THREAD_BITS  # Packed keys per thread.
TILE = THREADS * _PER_THREAD
_TILE_SLOTS = TILE + THREADS  # See `_slot`.
_RETILED_K = TILE // 4  # Up to this k, tiling again does the work of two merges or more.
_VARIANTS = tuple(VARIANT_OF_SIZE.values())


class _Step(NamedTuple):
    """One pass, which cuts each row of `source` into segments and writes the best `keep` of each."""

    source: Ptr[T]  # type: ignore[valid-type]
    source_pitch: int
    out: Ptr[T]  # type: ignore[valid-type]
    out_pitch: int
    rows: int
    length: int  #: The length of a row of `source`.
    segments: Divisor  #: Segments per row.
    segment: int  #: The length of every segment but the last.
    keep: int


def padded_length(length: int) -> int:
    """The longest row that takes no more work to sort than one of this length."""
    return max(_PER_THREAD, 1 << (length - 1).bit_length()) if length < TILE else -(-length // TILE) * TILE


class Sorter:
    """Sorts rows of candidates, and keeps its scratch between calls. The first call must be the largest."""

    def __init__(self, gpu: Gpu, launch: Launch, k: int) -> None:
        self._gpu, self._launch, self._k = gpu, launch, k
        self._scratch_views: dict[int, View] = {}

    def sort(self, packed_keys: View) -> None:
        """Move the best k of `packed_keys [rows, length]` to the front of each row, in order."""
        (rows, length), variant = packed_keys.shape, VARIANT_OF_SIZE[packed_keys.dtype.size]
        source: Any = packed_keys
        segment, merging, turn = min(padded_length(length), TILE), False, 0
        while True:
            segments, keep = -(-length // segment), min(segment, self._k)
            kept = (segments - 1) * keep + min(keep, length - (segments - 1) * segment)
            # The last step may overwrite its input: it reads scratch, or has whole rows in its tiles.
            out: Any = packed_keys if segments == 1 else self._scratch(turn, packed_keys, kept)
            step = _Step(
                source, source.strides[0], out, out.strides[0], rows, length, divisor(segments), segment, keep
            )
            if merging:
                tiles = -(-keep // TILE)
                self._gpu.run(
                    self._launch, _merge_runs[variant], rows * segments * tiles, step, divisor(tiles)
                )
            else:
                blocks = -(-rows * segments * segment // TILE)
                self._gpu.run(self._launch, _sort_tiles[variant], blocks, step, segment.bit_length() - 1)
            if segments == 1:
                return
            source, length, merging, turn = out, kept, self._k > _RETILED_K, 1 - turn
            if merging:
                segment = 2 * keep
            else:
                counters.count("cuda.topk.retile")
                segment = min(padded_length(length), TILE)

    def _scratch(self, turn: int, packed_keys: View, length: int) -> View:
        if turn not in self._scratch_views:
            self._scratch_views[turn] = self._launch.alloc.empty(
                packed_keys.dtype, (packed_keys.shape[0], length)
            )
        return self._scratch_views[turn]


@kernel(T=_VARIANTS)
def _sort_tiles(step: _Step, segment_bits: int) -> None:
    """Sort each segment. Its length is a power of two, and a tile holds one or more."""
    like = step.source
    tile, mine = shared(packed_like(like), _TILE_SLOTS), local(packed_like(like), _PER_THREAD)
    first, threads = thread() * _PER_THREAD, step.segment >> _PER_THREAD_BITS
    source, out, length = _segment_of(step, block() * TILE + first >> segment_bits)
    member = thread() & threads - 1  # Its index among the threads that share this segment.
    for i in range(_PER_THREAD):
        at = i * threads + member
        mine[i] = source[at] if at < length else pack(like, -1, -1)
    for turn in range(_PER_THREAD):  # Odd-even transposition.
        for i in range(_PER_THREAD - 1):
            if (i ^ turn) & 1 and precedes(mine[i + 1], mine[i]):
                mine[i], mine[i + 1] = mine[i + 1], mine[i]
    _store_and_sync(tile, mine)
    for run_bits in range(_PER_THREAD_BITS, segment_bits):
        run = 1 << run_bits
        start, kept = first & -2 * run, min(run, step.keep)
        if first - start < step.keep:
            _merge(like, tile, (start, kept), (start + run, kept), first - start, mine)
        sync_block()
        _store_and_sync(tile, mine)

    for at in steps(member, min(length, step.keep), threads):
        out[at] = tile[_slot((first & -step.segment) + at)]


@kernel(T=_VARIANTS)
def _merge_runs(step: _Step, tiles: Divisor) -> None:
    """Merge each segment's two sorted runs. A block writes one tile of the result."""
    like, cuts = step.source, shared(np.int64, 2)
    tile, mine = shared(packed_like(like), _TILE_SLOTS), local(packed_like(like), _PER_THREAD)
    number, start = fast_divmod(block(), tiles)
    source, out, length = _segment_of(step, number)
    start, run = start * TILE, min(step.segment >> 1, length)
    count = min(TILE, min(length, step.keep) - start)
    if count <= 0:
        return
    if warp() < 2:
        cuts[warp()] = _merge_path_cut(source, run, length - run, start + warp() * count)
    sync_block()

    left, from_left = cuts[0], cuts[1] - cuts[0]
    right = run + start - left
    for i in range(_PER_THREAD):
        at = min(i * THREADS + thread(), count - 1)
        mine[i] = source[left + at if at < from_left else right + at - from_left]
    for i in range(_PER_THREAD):
        tile[_slot(i * THREADS + thread())] = mine[i]
    sync_block()
    _merge(
        like, tile, (0, from_left), (from_left, count - from_left), min(thread() * _PER_THREAD, count), mine
    )
    sync_block()
    _store_and_sync(tile, mine)
    for at in range(thread(), count, THREADS):
        out[start + at] = tile[_slot(at)]


@inline
def _segment_of(step: _Step, number: int) -> tuple[Ptr[Any], Ptr[Any], int]:
    """A segment's start, its output, and its length, which is 0 past the last row."""
    row, segment = fast_divmod(number, step.segments)
    source = pointer_to(packed_like(step.source), step.source) + (
        row * step.source_pitch + segment * step.segment
    )
    out = pointer_to(source, step.out) + (row * step.out_pitch + segment * step.keep)
    return source, out, min(step.segment, step.length - segment * step.segment) if row < step.rows else 0


@inline
def _slot(position: int) -> int:
    """A position's index in shared memory. A gap after each thread's items avoids bank conflicts."""
    return int32(position + (int32(position) >> _PER_THREAD_BITS))


@inline
def _store_and_sync(tile: Ptr[Any], mine: Ptr[Any]) -> None:
    for i in range(_PER_THREAD):
        tile[_slot(thread() * _PER_THREAD) + i] = mine[i]
    sync_block()


@inline
def _merge(
    like: Ptr[Any], tile: Ptr[Any], left: tuple[int, int], right: tuple[int, int], skip: int, out: Ptr[Any]
) -> None:
    """Merge two runs, each a start and a length, and keep one thread's items after the first `skip`."""
    low, high = int32(max(0, skip - right[1])), int32(min(skip, left[1]))
    while low < high:
        middle = int32(int32(low + high) >> 1)
        if precedes(tile[_slot(right[0] + skip - 1 - middle)], tile[_slot(left[0] + middle)]):
            high = middle
        else:
            low = int32(middle + 1)
    a, a_end = int32(left[0] + low), int32(left[0] + left[1])
    b, b_end = int32(right[0] + skip - low), int32(right[0] + right[1])
    none = pack(like, -1, -1)
    from_a, from_b = tile[_slot(a)] if a < a_end else none, tile[_slot(b)] if b < b_end else none
    for i in range(_PER_THREAD):
        take_b = precedes(from_b, from_a)
        out[i] = from_b if take_b else from_a
        a, b = int32(a + (not take_b)), int32(b + take_b)
        at, end = (b, b_end) if take_b else (a, a_end)
        following = tile[_slot(at)] if at < end else none
        from_a, from_b = (from_a, following) if take_b else (following, from_b)


@inline
def _merge_path_cut(runs: Ptr[Any], left: int, right: int, taken: int) -> int:
    """How many of the best `taken` are in the first of two adjacent runs of these lengths.

    The warp probes 32 positions at once, since every step of the search waits for global memory.
    """
    low, high = max(0, taken - right), min(taken, left)
    while low < high:
        gap = high - low + WARP - 1 >> 5
        probe = low + lane() * gap
        inside = count_ones(
            ballot(probe < high and not precedes(runs[left + taken - 1 - probe], runs[probe]))
        )
        low, high = max(low, low + (inside - 1) * gap + 1), min(high, low + inside * gap)
    return low
