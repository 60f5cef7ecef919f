"""Warp select, for small k: in one pass, a warp keeps the best k of its part of a row in shared memory.

The list is sorted, so an element costs one comparison with the k-th best. The few that pass wait in a queue,
and are merged in 32 at a time. A warp reads its *stripes* of the row in a scattered order, so that sorted
rows do not make every element pass. Rows that are few and long are divided among many warps, whose lists are
then sorted together.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cuda.ops.topk.packed_keys import (
    GROUP_BYTES,
    VARIANTS,
    group_size,
    pack,
    packed_like,
    precedes,
)
from tensorsift_kernels.cuda.ops.topk.row_reader import Rows, locate, read_group
from tensorsift_kernels.cuda.primitives.fast_divmod import Divisor, divisor, fast_divmod
from tensorsift_kernels.cuda.primitives.intrinsics import (
    address_of,
    atomic_add,
    ballot,
    block,
    count_ones,
    lane,
    local,
    pointer_to,
    shared,
    sync_block,
    sync_warp,
    thread,
    warp,
)
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import WARP, WARPS, inline, int32, kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View

LIST_BYTES = 2048  #: The room for a warp's k packed keys. Six blocks then fit on a multiprocessor.
_QUEUE_BYTES = WARP * (GROUP_BYTES + 16)  # A group from each lane, on top of less than one batch.
_WARP_WORDS = (LIST_BYTES + _QUEUE_BYTES) // 8
_BLOCK_WORDS = WARPS * _WARP_WORDS
_WARP_BITS = WARPS.bit_length() - 1
# A part is long enough to amortise filling its list, and to leave the final sort a small share of the row.
_PART_ELEMENTS, _PART_PER_K = 2048, 16
_GOLDEN = 0.618  # Steps of this fraction of a cycle stay evenly spread however many are taken.


class _Config(NamedTuple):
    """The sizes of a selection. A row is divided into `parts`, one for each warp."""

    k: int
    parts: Divisor
    rounds: int  #: In each round a warp reads one stripe: a group for each lane.
    stripe_step: int  #: From one round's stripe to the next. It is coprime with `rounds`.
    pitch: int  #: The output's row stride.


class WarpSelection:
    """A `Selection` for k packed keys that fit `LIST_BYTES`."""

    def __init__(self, gpu: Gpu, launch: Launch, variant: str, k: int, rows: int, n: int) -> None:
        self._gpu, self._launch, self._variant, self._k = gpu, launch, variant, k
        warps = gpu.max_blocks  # About as many as the card runs at once.
        self._parts = max(1, min(-(-warps // rows), n // max(_PART_ELEMENTS, _PART_PER_K * k)))
        self.width, self.is_sorted = self._parts * k, self._parts == 1

    def select(self, rows: Rows, out: View, thresholds: View | None) -> None:
        if self._parts > 1:
            counters.count("cuda.topk.warps_share_row")
        if thresholds:
            counters.count("cuda.search.threshold")
        rounds = -(-rows.groups // (self._parts * WARP))
        stripe_step = round(rounds * _GOLDEN)
        while math.gcd(stripe_step, rounds) > 1:
            stripe_step += 1
        config = _Config(self._k, divisor(self._parts), rounds, stripe_step, out.strides[0])
        blocks = -(-rows.total * self._parts // WARPS)
        self._gpu.run(self._launch, _warp_select[self._variant], blocks, rows, config, out, thresholds)


@kernel(T=VARIANTS)
def _warp_select(rows: Rows, config: _Config, out: Ptr[np.int64], thresholds: Ptr[np.int64]) -> None:
    x, k = rows.x, int32(config.k)
    memory, queued = shared(np.int64, _BLOCK_WORDS), shared(np.int32, WARPS)
    best, queue = _lists_of(x, memory, warp())
    threshold = _threshold_of(rows, config, thresholds)
    for i in range(lane(), k, WARP):
        best[i] = threshold  # Copies of it fill the list until better packed keys push them out.
    if lane() == 0:
        queued[warp()] = 0

    # With an inner axis, neighbours in memory belong to neighbouring warps, so threads read for each other.
    across = rows.inner.value > 1
    owner, slot = (thread() & WARPS - 1, thread() >> _WARP_BITS) if across else (warp(), lane())
    owners_best, owners_queue = _lists_of(x, memory, owner)
    row, part = _task_of(rows, config, owner)
    located, packed_keys, stripe = locate(rows, row), local(best, group_size(x)), int32(0)
    for round_number in range(int32(config.rounds)):
        group = (stripe * config.parts.value + part) * WARP + slot
        kept = read_group(
            rows, located, group if row < rows.total else rows.groups + 1, packed_keys
        )  # Past the last row, this reads nothing.
        stripe = int32(
            stripe
            + config.stripe_step
            - (config.rounds if stripe + config.stripe_step >= config.rounds else 0)
        )
        _sync_readers(across)
        _enqueue(x, packed_keys, kept, owners_best[k - 1], owners_queue, queued + owner)
        _sync_readers(across)
        _drain(best, k, queue, queued + warp(), WARP if round_number + 1 < config.rounds else 1)

    row, part = _task_of(rows, config, warp())
    if row < rows.total:
        found = pointer_to(best, out) + (row * config.pitch + part * k)
        threshold = _threshold_of(rows, config, thresholds)  # Read again, to spare the loop its registers.
        for i in range(lane(), k, WARP):
            found[i] = best[i] if precedes(best[i], threshold) else pack(x, -1, -1)


@inline
def _threshold_of(rows: Rows, config: _Config, thresholds: Ptr[np.int64]) -> Any:
    """The packed key that a candidate of this warp's row must precede."""
    row, _ = _task_of(rows, config, warp())
    if address_of(thresholds) and row < rows.total:
        return pointer_to(packed_like(rows.x), thresholds)[row * config.pitch]
    return pack(rows.x, -1, -1)


@inline
def _lists_of(like: Ptr[Any], memory: Ptr[np.int64], owner: int) -> tuple[Ptr[Any], Ptr[Any]]:
    """A warp's list of best packed keys, and its queue."""
    start = memory + owner * _WARP_WORDS
    return pointer_to(packed_like(like), start), pointer_to(packed_like(like), start + (LIST_BYTES >> 3))


@inline
def _task_of(rows: Rows, config: _Config, owner: int) -> tuple[int, int]:
    """A warp's row and part. Neighbouring warps get neighbouring memory."""
    outer_part, column = fast_divmod(block() * WARPS + owner, rows.inner)
    outer, part = fast_divmod(outer_part, config.parts)
    return outer * rows.inner.value + column, part


@inline
def _sync_readers(across: bool) -> None:
    """Synchronise the threads that fill one queue: the block if they read across rows, or else the warp."""
    if across:
        sync_block()
    else:
        sync_warp()


@inline
def _enqueue(
    like: Ptr[Any], packed_keys: Ptr[Any], kept: int, threshold: Any, queue: Ptr[Any], queued: Ptr[np.int32]
) -> None:
    """Append the group's kept packed keys that precede `threshold` to the queue."""
    passed = 0
    for i in range(group_size(like)):
        passed |= precedes(packed_keys[i], threshold) << i
    passed &= kept
    if passed:
        end = queue + atomic_add(queued, count_ones(passed))
        for i in range(group_size(like)):
            if passed >> i & 1:
                end[0] = packed_keys[i]
                end = end + 1


@inline
def _drain(best: Ptr[Any], k: int, queue: Ptr[Any], queued: Ptr[np.int32], least: int) -> None:
    """Merge batches from the end of the queue for as long as it holds at least `least` packed keys."""
    length = queued[0]
    if length >= least:
        while length >= least:
            count = int32(min(length, WARP))
            length = int32(length - count)
            _merge_batch(best, k, queue + length, count)
        if lane() == 0:
            queued[0] = length


@inline
def _merge_batch(best: Ptr[Any], k: int, batch: Ptr[Any], count: int) -> None:
    """Merge a batch into `best`. Each packed key moves to its rank in its own list plus that in the other."""
    mine = batch[min(lane(), count - 1)]
    wanted = lane() < count and precedes(mine, best[k - 1])  # The list may have improved since it was queued.
    votes = ballot(wanted)
    sync_warp()
    if not votes:
        return
    count, rank = int32(count_ones(votes)), 0
    if wanted:
        batch[count_ones(votes & (1 << lane()) - 1)] = mine
    sync_warp()
    for other in range(count):
        rank += precedes(batch[other], mine)
    position = int32(rank + _rank_in(best, k, mine))
    sync_warp()
    if wanted:
        batch[rank] = mine
    sync_warp()
    for back in range(int32(k + WARP - 1 >> 5)):  # From the end, since packed keys only move towards it.
        at = int32((k - 1 & -WARP) - back * WARP + lane())
        listed = best[min(at, int32(k - 1))]
        moved = int32(at + _rank_in(batch, count, listed))
        sync_warp()
        if moved < k:
            best[moved] = listed
    if wanted and position < k:
        best[position] = mine
    sync_warp()


@inline
def _rank_in(packed_keys: Ptr[Any], count: int, packed_key: Any) -> int:
    """How many of the sorted `packed_keys` precede `packed_key`. All lanes take equally many steps."""
    low, left = int32(0), int32(count)
    while left > 1:
        half = int32(left >> 1)
        if precedes(packed_keys[int32(low + half - 1)], packed_key):
            low = int32(low + half)
        left = int32(left - half)
    return int32(low + precedes(packed_keys[low], packed_key))
