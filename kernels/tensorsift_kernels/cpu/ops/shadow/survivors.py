"""One query's *survivors*, the rows whose bound reaches its *floor*, and the best k that they have given.

A floor is the k-th best score of some rows, so a row whose bound is below it cannot be in the result.
Survivors wait in a queue. At intervals, only the k with the highest bounds are scored, which usually
raises the floor past most of the rest.

An *item* is an int64 that sorts as a row ranks: the key of its score or bound, and then its inverted number.
"""

from typing import NamedTuple

import numpy as np

from tensorsift_kernels.backend import NO_INDEX
from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.ops.criteria import boost
from tensorsift_kernels.cpu.ops.score.common import L2, Scoring
from tensorsift_kernels.cpu.runtime.kernel import inline, inline_or_python, invoke, routine, unpack
from tensorsift_kernels.cpu.simd.prefetch import prefetch_lines
from tensorsift_kernels.cpu.simd.scalar import zero
from tensorsift_kernels.cpu.simd.vector import poll, recast, stack

SCORED_AT_ONCE = 64
_NO_ITEM = -1 << 63
_ROW, _MAGNITUDE, _INFINITY, _NAN = 0xFFFF_FFFF, 0x7FFF_FFFF, 0x7F80_0000, 0x7FC0_0000
_PREFETCHED_ROWS, _PREFETCHED_BYTES = 12, 1024  # `score_rows` prefetches the rest.


class FloatTable(NamedTuple):
    """The float table, and a loaded `score_rows` with its arguments."""

    rows: Ptr[np.uint8]
    row_bytes: int
    scorer: Ptr[np.uint8]
    scoring: Ptr[np.int64]
    stop: Ptr[np.int64]


class Survivors(NamedTuple):
    """One thread's state for a query."""

    query: Ptr[np.float32]
    record: Ptr[np.int64]  #: Its `Criteria`.
    floor: Ptr[np.float32]  #: Threads share it. They race, but whatever one writes is a true floor.
    #: The length of the queue, and the length at which it is next settled.
    size: Ptr[np.int64]
    due: Ptr[np.int64]
    best: Ptr[np.int64]  #: A min-heap of k items.
    k: int
    queue: Ptr[np.int64]


@inline_or_python
def state_words(k: int, d: int) -> int:
    """The size of the state that `survivors_at` lays out."""
    return 2 + k + _most_waiting(k, d) + _interval(k)


@inline_or_python
def _interval(k: int) -> int:
    return 8 * k + 64


@inline_or_python
def _most_waiting(k: int, d: int) -> int:
    """Wider rows have looser bounds, and cost more to score."""
    return 4 * k + 2 * d


@inline
def survivors_at(
    state: Ptr[np.int64], k: int, query: Ptr[np.float32], record: Ptr[np.int64], floor: Ptr[np.float32]
) -> Survivors:
    return Survivors(query, record, floor, state, state + 1, state + 2, k, state + (2 + k))


@inline
def _item_of(key: int, row: int) -> int:
    return key << 32 | ~row & _ROW


@inline
def _key_at(number: Ptr[np.float32]) -> int:
    """An integer that sorts as the number does, with the zeros equal and NaN on top."""
    bits: int = recast(number, np.int32)[0]
    magnitude = bits & _MAGNITUDE
    return _NAN if magnitude > _INFINITY else -magnitude if bits < 0 else magnitude


@inline
def _bits_of(key: int) -> int:
    return key if key >= 0 else -key | ~_MAGNITUDE


@inline
def clear(own: Survivors) -> None:
    own.size[0], own.due[0] = 0, _interval(own.k)
    for at in range(own.k):
        own.best[at] = _NO_ITEM


@inline
def enqueue(own: Survivors, bound: Ptr[np.float32], row: int, table: FloatTable) -> int:
    """Add a survivor. Returns how many were scored meanwhile."""
    own.queue[own.size[0]] = _item_of(_key_at(bound), row)
    own.size[0] += 1
    if own.size[0] < own.due[0]:
        return 0
    return settle(own, table, _most_waiting(own.k, unpack(table.scoring, Scoring).d))


@routine
def settle(own: Survivors, table: FloatTable, room: int) -> int:
    """Score or drop survivors until at most `room` are left. Returns how many were scored."""
    queue, count, scored = own.queue, own.size[0], zero()
    now = min(own.k, count)
    for at in range(now // 2):
        _sink(queue, now, now // 2 - 1 - at, queue[now // 2 - 1 - at])
    for at in range(now, count):
        if queue[at] > queue[0]:
            item, queue[at] = queue[at], queue[0]
            _sink(queue, now, zero(), item)
    while now:
        scored += _score(own, table, now)
        kept, floor = zero(), _key_at(own.floor)
        for at in range(now, count):
            queue[kept], kept = queue[at], kept + (queue[at] >> 32 >= floor)
        count, now = kept, kept if kept > room else zero()
    own.size[0], own.due[0] = count, count + _interval(own.k)
    return int(scored)


@inline
def _score(own: Survivors, table: FloatTable, count: int) -> int:
    """Score those of the first `count` survivors that still reach the floor. Returns how many did."""
    rows, scores = stack(np.int64, SCORED_AT_ONCE), stack(np.float32, SCORED_AT_ONCE)
    sign, at, scored = -1 if unpack(table.scoring, Scoring).metric == L2 else 1, 0, 0
    while at < count and not poll(table.stop):
        listed, floor = zero(), _key_at(own.floor)
        while at < count and listed < SCORED_AT_ONCE:
            rows[listed], listed, at = ~own.queue[at] & _ROW, listed + (own.queue[at] >> 32 >= floor), at + 1
        for i in range(min(listed, _PREFETCHED_ROWS)):
            prefetch_lines(table.rows + rows[i] * table.row_bytes, min(table.row_bytes, _PREFETCHED_BYTES))
        invoke(
            table.scorer, (table.rows, rows, listed, own.query, zero() + 1, scores, table.scoring, table.stop)
        )
        boost(own.record, scores, listed, zero(), rows)
        for i in range(listed):
            _offer(own, _item_of(sign * _key_at(scores + i), rows[i]))
        least = min(own.best[0] >> 32, _INFINITY)
        if least > _key_at(own.floor):
            recast(own.floor, np.int32)[0] = _bits_of(least)
        scored += listed
    return scored


@routine
def _sink(heap: Ptr[np.int64], size: int, at: int, item: int) -> None:
    """Put an item at this place of a min-heap, or below it."""
    while 2 * at + 1 < size:
        child = 2 * at + 1 + (heap[min(2 * at + 2, size - 1)] < heap[2 * at + 1])
        if item <= heap[child]:
            break
        heap[at], at = heap[child], child
    heap[at] = item


@inline
def _offer(own: Survivors, item: int) -> None:
    if item > own.best[0]:
        _sink(own.best, own.k, zero(), item)


@inline
def merge(own: Survivors, other: Survivors) -> None:
    for at in range(own.k):
        _offer(own, other.best[at])


@inline
def write_best(own: Survivors, metric: int, values: Ptr[np.int32], indices: Ptr[np.int64]) -> None:
    """Empty the heap into the bits of k scores, and their rows, best first."""
    for taken in range(own.k):
        item, rank = own.best[0], own.k - 1 - taken
        _sink(own.best, rank, zero(), own.best[rank])
        key, indices[rank] = (-_INFINITY, NO_INDEX) if item == _NO_ITEM else (item >> 32, ~item & _ROW)
        values[rank] = _bits_of(-key if metric == L2 else key)
