"""Radix select, for any k: find a threshold that few more than k packed keys reach, then collect those.

Each pass makes a histogram of one digit of the packed keys that share the digits chosen so far, and chooses
the digit of the k-th. The key's digits come first and the index's after them, which settles ties. A row is
done as soon as the packed keys up to its threshold fit the output, usually after two passes. The host does
not read that back: it queues every pass that could be needed, and the needless ones return at once.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cuda.ops.topk.packed_keys import (
    VARIANTS,
    group_size,
    index_in,
    key_in,
    pack,
    packed_like,
    precedes,
)
from tensorsift_kernels.cuda.ops.topk.row_reader import Rows, locate, read_group
from tensorsift_kernels.cuda.ops.topk.sort import padded_length
from tensorsift_kernels.cuda.primitives.collectives import block_scan
from tensorsift_kernels.cuda.primitives.fast_divmod import Divisor, divisor, fast_divmod
from tensorsift_kernels.cuda.primitives.intrinsics import (
    atomic_add,
    block,
    count_ones,
    fence,
    load_coherent,
    local,
    pointer_to,
    shared,
    shift_right,
    steps,
    sync_block,
    sync_count,
    thread,
)
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import THREADS, WARPS, Int64s, inline, kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import INT64, View

_DIGIT_BITS = 11  # Three digits cover a float32.
_BINS = 1 << _DIGIT_BITS
_BINS_PER_THREAD = _BINS // THREADS
_SLACK = 16  # The output has room for a sixteenth more than k: sorting that is cheaper than another pass.
_PART_ELEMENTS = 2 * _BINS  # Minimum elements per block, to amortise clearing and adding its histogram.
_WAVES = 4  # `max_blocks` is this many times the blocks that the card runs at once.
_LOW_BITS = 20  # `block_scan` adds 31 bits, so larger counts go through it in two halves.
_SCAN_TOTALS = 2 * WARPS

# A row's state, which starts as zeros. If several blocks share the row, their summed counts follow it.
_KEY, _INDEX = 0, 1  # The digits chosen so far, and once the row is done, its threshold.
_COUNT = 2  # The packed keys below those digits, and once the row is done, all up to its threshold.
_DONE, _ARRIVED, _COLLECTED, _STATE_WORDS = 3, 4, 5, 6


class _Config(NamedTuple):
    """The sizes of a selection, and its rows' states. A row is divided into `parts`, one for each block."""

    k: int
    width: int
    parts: Divisor
    states: Int64s
    state_pitch: int


class _Digit(NamedTuple):
    """The digit that one pass counts."""

    field: int  #: `_KEY` or `_INDEX`.
    shift: int
    mask: int
    open_key: int  #: The bits that no earlier pass has chosen.
    open_index: int


class RadixSelection:
    """A `Selection` for any k."""

    is_sorted = False

    def __init__(self, gpu: Gpu, launch: Launch, variant: str, k: int, rows: int, n: int) -> None:
        self._gpu, self._launch, self._variant = gpu, launch, variant
        self.width = min(n, padded_length(k + k // _SLACK))
        parts = max(1, min(-(-gpu.max_blocks // (_WAVES * rows)), n // _PART_ELEMENTS))
        if parts > 1:
            counters.count("cuda.topk.blocks_share_row")
        pitch = _STATE_WORDS + (_BINS if parts > 1 else 0)
        self._states = launch.alloc.empty(INT64, (rows, pitch))
        self._config = _Config(k, self.width, divisor(parts), self._states, pitch)

    def select(self, rows: Rows, out: View, thresholds: View | None) -> None:
        gpu, config, blocks = self._gpu, self._config, rows.total * self._config.parts.value
        gpu.fill_bytes(self._states)
        for digit in self._digits(rows):
            gpu.run(self._launch, _count_digits[self._variant], blocks, rows, config, digit)
            if rows.n <= self.width:  # The whole row fits the output, so one pass finishes it.
                counters.count("cuda.topk.whole_row")
                break
        gpu.run(self._launch, _collect[self._variant], blocks, rows, config, out, out.strides[0])

    def _digits(self, rows: Rows) -> Iterator[_Digit]:
        index_bits = (rows.first_index + rows.n - 1).bit_length()
        open_bits = [8 * np.dtype(self._variant).itemsize, index_bits]
        # Packed keys that differ only in these low bits are so few that the slack holds them all.
        skipped_bits = (self.width - self._config.k + 1).bit_length() - 1
        if skipped_bits:
            counters.count("cuda.topk.skip_index_bits")
        for field, lowest in (_KEY, 0), (_INDEX, skipped_bits):
            while open_bits[field] > lowest:
                shift = max(open_bits[field] - _DIGIT_BITS, 0)
                mask = (1 << open_bits[field] - shift) - 1
                yield _Digit(field, shift, mask, *((1 << bits) - 1 for bits in open_bits))
                open_bits[field] = shift


@kernel(T=VARIANTS)
def _count_digits(rows: Rows, config: _Config, digit: _Digit) -> None:
    x, bins, totals = rows.x, shared(np.int32, _BINS), shared(np.int32, _SCAN_TOTALS)
    row, part = _task_of(rows, config)
    state = config.states + row * config.state_pitch
    if state[_DONE]:
        return
    key, index, below = state[_KEY], state[_INDEX], state[_COUNT]
    lowest, threshold = pack(x, key, index), pack(x, key | digit.open_key, index | digit.open_index)
    for i in range(_BINS_PER_THREAD):
        bins[i * THREADS + thread()] = 0
    sync_block()

    located, packed_keys = locate(rows, row), local(packed_like(x), group_size(x))
    for group in steps(part * THREADS + thread(), rows.groups, config.parts.value * THREADS):
        kept = read_group(rows, located, group, packed_keys)
        for i in range(group_size(x)):
            packed_key = packed_keys[i]
            if (
                (kept >> i & 1 != 0)
                & (not precedes(packed_key, lowest))
                & (not precedes(threshold, packed_key))
            ):
                word = key_in(x, packed_key) if digit.field == _KEY else index_in(x, packed_key)
                atomic_add(bins + np.int32(shift_right(word, digit.shift) & digit.mask), 1)
    sync_block()

    counts = local(np.int64, _BINS_PER_THREAD)
    if _sum_counts(bins, state, config.parts.value, counts):
        _choose_digit(counts, below, totals, state, config, digit)


@inline
def _task_of(rows: Rows, config: _Config) -> tuple[int, int]:
    """This block's row and part. Neighbouring blocks get neighbouring memory, which the cache then shares."""
    outer_part, column = fast_divmod(block(), rows.inner)
    outer, part = fast_divmod(outer_part, config.parts)
    return outer * rows.inner.value + column, part


@inline
def _sum_counts(bins: Ptr[np.int32], state: Ptr[np.int64], parts: int, counts: Ptr[np.int64]) -> bool:
    """Add this block's histogram to its row's, and return whether the block was the last to do so.

    If it was, each thread's `counts` gets the row's counts of its own range of digits.
    """
    first, sums = thread() * _BINS_PER_THREAD, state + _STATE_WORDS
    if parts == 1:
        for i in range(_BINS_PER_THREAD):
            counts[i] = bins[first + i]
        return True
    for i in range(thread(), _BINS, THREADS):
        if bins[i]:
            atomic_add(sums + i, bins[i])
    fence()
    sync_block()
    if not sync_count(thread() == 0 and atomic_add(state + _ARRIVED, 1) == parts - 1):
        return False
    fence()
    for i in range(_BINS_PER_THREAD):
        counts[i] = load_coherent(sums + (first + i))
    for i in range(_BINS_PER_THREAD):
        sums[first + i] = 0
    state[_ARRIVED] = 0
    return True


@inline
def _choose_digit(
    counts: Ptr[np.int64],
    below: int,
    totals: Ptr[np.int32],
    state: Ptr[np.int64],
    config: _Config,
    digit: _Digit,
) -> None:
    """Record the digit of the k-th packed key, and whether the row is done."""
    mine = 0
    for i in range(_BINS_PER_THREAD):
        mine += counts[i]
    low, all_low = block_scan(mine & (1 << _LOW_BITS) - 1, totals)
    high, all_high = block_scan(mine >> _LOW_BITS, totals + WARPS)
    total = below + all_low + (all_high << _LOW_BITS)
    if total < config.k:  # The mask keeps too few to choose from.
        if thread() == 0:
            _finish(state, digit.open_key, digit.open_index, total)
        return
    below += low + (high << _LOW_BITS)
    chosen, through = thread() * _BINS_PER_THREAD, below + mine
    if below < config.k <= through:
        through = below
        for i in range(_BINS_PER_THREAD):
            if through < config.k:
                chosen, below, through = thread() * _BINS_PER_THREAD + i, through, through + counts[i]
        state[digit.field] |= chosen << digit.shift
        state[_COUNT] = below
        if through <= config.width:
            rest = (1 << digit.shift) - 1
            open_key, open_index = (rest, digit.open_index) if digit.field == _KEY else (0, rest)
            _finish(state, open_key, open_index, through)


@inline
def _finish(state: Ptr[np.int64], open_key: int, open_index: int, count: int) -> None:
    state[_KEY] |= open_key
    state[_INDEX] |= open_index
    state[_COUNT], state[_DONE] = count, 1


@kernel(T=VARIANTS)
def _collect(rows: Rows, config: _Config, out: Ptr[np.int64], pitch: int) -> None:
    """Write the packed keys up to each row's threshold, in any order, and pad the rest."""
    x, totals, claimed = rows.x, shared(np.int32, WARPS), shared(np.int64, 1)
    row, part = _task_of(rows, config)
    state, stride = config.states + row * config.state_pitch, config.parts.value * THREADS
    threshold, found = pack(x, state[_KEY], state[_INDEX]), pointer_to(packed_like(x), out) + row * pitch
    for i in steps(state[_COUNT] + part * THREADS + thread(), config.width, stride):
        found[i] = pack(x, -1, -1)

    located, packed_keys = locate(rows, row), local(found, group_size(x))
    for first in steps(part * THREADS, rows.groups, stride):
        kept = read_group(rows, located, first + thread(), packed_keys)
        for i in range(group_size(x)):
            kept &= ~(precedes(threshold, packed_keys[i]) << i)
        slot, total = block_scan(count_ones(kept), totals)
        if thread() == 0 and total:
            claimed[0] = atomic_add(state + _COLLECTED, total)
        sync_block()
        for i in range(group_size(x)):
            if kept >> i & 1:
                found[claimed[0] + slot] = packed_keys[i]
                slot += 1
