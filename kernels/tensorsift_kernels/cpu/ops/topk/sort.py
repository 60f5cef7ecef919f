"""A stable sort of keys with their indices, largest first.

The algorithm is an MSD radix sort that fits each digit to the range of the bucket's keys, so that clustered
keys spread out as well as uniform ones, and a bucket of ties needs no more passes. Small buckets are ranked
by counting, in vectors and with no branch on the data.
"""

from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.ops.topk.candidates import LANES, first_bits, key_words, whole_vectors
from tensorsift_kernels.cpu.runtime.kernel import inline, routine
from tensorsift_kernels.cpu.simd.partial import store_tail
from tensorsift_kernels.cpu.simd.scalar import bit_length, logical_shift_right, min_value, zero
from tensorsift_kernels.cpu.simd.vector import (
    Vec,
    convert,
    iota,
    largest_lane,
    load,
    maximum,
    minimum,
    poll,
    recast,
    select,
    smallest_lane,
    splat,
    stack,
    store,
    to_bits,
)

MAX_COUNTED = 64  #: Up to this many entries, comparing every pair beats another radix pass.
_MAX_GROUP = 32  # Neighbouring buckets are ranked together up to this size, which fills the vectors.
DIGIT_BITS = 11
# More entries than `_CACHED` overflow the first-level cache. A shorter digit keeps the lines being written in
# it.
_CACHED, _UNCACHED_BITS = 8192, 8
BUCKETS = 1 << DIGIT_BITS
_UNROLL = 8


class Entries(NamedTuple):
    """Keys and their indices. Both arrays can be read for a vector past their end."""

    keys: Ptr[Any]
    indices: Ptr[np.int64]


def sort_words(count: int, element_bytes: int) -> int:
    """The words of scratch for sorting up to `count` entries: a second copy, and a stack of buckets."""
    if count <= MAX_COUNTED:
        return 0
    capacity = whole_vectors(count) + LANES
    return capacity + key_words(capacity, element_bytes) + whole_vectors(3 * (count // MAX_COUNTED))


@inline
def sort(primary: Entries, count: int, scratch: Ptr[np.int64], stop: Ptr[np.int64]) -> None:
    if count <= MAX_COUNTED:
        _rank_few(primary, primary, zero(), count)
    elif not _sort_monotonic(primary, count, stop):
        _sort_many(primary, count, scratch, stop)


@inline
def count_above(vector: Vec, keys: Ptr[Any], count: int) -> Vec:
    """How many of `keys` are above each lane. `keys` is padded to whole vectors with the lowest key."""
    above = splat(keys, LANES, 0)
    for first in range(0, count, _UNROLL):
        for at in range(_UNROLL):
            above += convert(vector < keys[first + at], keys)
    return above


@routine
def _rank_few(source: Entries, primary: Entries, start: int, end: int) -> None:
    count = end - start
    keys = stack(primary.keys, MAX_COUNTED)
    ranks = stack(primary.keys, MAX_COUNTED)
    indices = stack(np.int64, MAX_COUNTED)
    positions = stack(np.int32, MAX_COUNTED)  # Ties share a rank, and take consecutive positions from it.
    for at in range(0, count, LANES):
        inside = iota(np.int32, LANES) < count - at
        store(keys + at, select(inside, load(source.keys + (start + at), LANES), min_value(keys)))
        store(indices + at, load(source.indices + (start + at), LANES))
        store(positions + at, iota(np.int32, LANES) + at)
    for at in range(0, count, LANES):
        store(ranks + at, count_above(load(keys + at, LANES), keys, count))
    for at in range(count):
        rank = ranks[at]
        position = positions[rank]
        positions[rank] = position + 1
        primary.keys[start + position], primary.indices[start + position] = keys[at], indices[at]


@routine
def _sort_monotonic(primary: Entries, count: int, stop: Ptr[np.int64]) -> bool:
    """Sort keys that are already monotonic, or return False. They are common, and slow to distribute."""
    rises = falls = 0
    for at in range(0, count - 1, LANES):
        keys, later = load(primary.keys + at, LANES), load(primary.keys + (at + 1), LANES)
        rises |= to_bits(later > keys) & first_bits(count - 1 - at)
        falls |= to_bits(later < keys) & first_bits(count - 1 - at)
        if (rises and falls) or poll(stop):
            return False
    if rises:
        _reverse(primary.keys, count, stop)
        _reverse(primary.indices, count, stop)
        start = 0
        for at in range(1, count + 1):  # Put ties back in the order of their indices.
            if poll(stop):
                break
            if at == count or primary.keys[at] != primary.keys[at - 1]:
                _reverse(primary.indices + start, at - start, stop)
                start = at
    return True


@inline
def _reverse(items: Ptr[Any], count: int, stop: Ptr[np.int64]) -> None:
    for at in range(count >> 1):
        if poll(stop):
            return
        items[at], items[count - 1 - at] = items[count - 1 - at], items[at]


@routine
def _sort_many(primary: Entries, count: int, scratch: Ptr[np.int64], stop: Ptr[np.int64]) -> None:
    """Radix sort.

    Each pass moves a bucket between `primary` and the scratch; sorted ones end in `primary`.
    """
    capacity = count + -count % LANES + LANES
    secondary = Entries(recast(scratch + capacity, primary.keys), scratch)
    pending, ends = recast(secondary.keys + capacity, np.int64), stack(np.int64, BUCKETS)
    pending[0], pending[1], pending[2], top = 0, count, False, 3
    while top and not poll(stop):
        top -= 3
        start, end, in_secondary = pending[top], pending[top + 1], pending[top + 2]
        source, moved = (secondary, primary) if in_secondary else (primary, secondary)
        low, high = _extremes(source.keys + start, end - start, stop)
        if low == high:
            if in_secondary:
                _copy(secondary, primary, start, end, stop)
            continue
        bits = _UNCACHED_BITS if end - start >= _CACHED else min(DIGIT_BITS, bit_length(end - start) - 2)
        shift = max(0, bit_length(high - low) - bits)
        digit = Digit(high, shift, logical_shift_right(high - low, shift) + 1)
        if not _distribute(source, moved, (start, end), digit, ends, stop):
            return
        if not shift:  # Every bucket holds one value.
            if not in_secondary:
                _copy(secondary, primary, start, end, stop)
            continue
        ranked = start
        for bucket in range(digit.buckets):
            end = ends[bucket]
            if end - ranked > _MAX_GROUP:
                _rank_few(moved, primary, ranked, start)
                ranked = start
                if end - start > MAX_COUNTED:
                    pending[top], pending[top + 1], pending[top + 2] = start, end, not in_secondary
                    top, ranked = top + 3, end
            start = end
        _rank_few(moved, primary, ranked, end)


class Digit(NamedTuple):
    """One radix pass: a key's bucket is `(high - key) >> shift`."""

    high: int
    shift: int
    buckets: int


@inline
def _distribute(
    source: Entries,
    out: Entries,
    span: tuple[int, int],
    digit: Digit,
    ends: Ptr[np.int64],
    stop: Ptr[np.int64],
) -> bool:
    """Move a span into its buckets and note where each ends, or return False if cancelled."""
    start, end = span
    for bucket in range(digit.buckets):
        ends[bucket] = 0
    for at in range(start, end):
        if poll(stop):
            return False
        ends[logical_shift_right(digit.high - source.keys[at], digit.shift)] += 1
    position = start
    for bucket in range(digit.buckets):
        ends[bucket], position = position, position + ends[bucket]
    for at in range(start, end):
        if poll(stop):
            return False
        key = source.keys[at]
        bucket = logical_shift_right(digit.high - key, digit.shift)
        position = ends[bucket]
        ends[bucket] = position + 1
        out.keys[position], out.indices[position] = key, source.indices[at]
    return True


@inline
def _extremes(keys: Ptr[Any], count: int, stop: Ptr[np.int64]) -> tuple[int, int]:
    low = high = load(keys + (count - LANES), LANES)
    for at in range(0, count - LANES, LANES):
        if poll(stop):
            break
        vector = load(keys + at, LANES)
        low, high = minimum(low, vector), maximum(high, vector)
    return smallest_lane(low) + zero(), largest_lane(high) + zero()


@routine
def _copy(source: Entries, out: Entries, start: int, end: int, stop: Ptr[np.int64]) -> None:
    for at in range(start, end, LANES):
        if poll(stop):
            return
        store_tail(out.keys + at, load(source.keys + at, LANES), LANES, end - at)
        store_tail(out.indices + at, load(source.indices + at, LANES), LANES, end - at)
