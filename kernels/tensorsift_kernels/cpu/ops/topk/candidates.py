"""The candidate list: keys that may be among a column's best k, kept in index order during a scan.

A key is admitted if it is above the list's *threshold*, or equal to it while fewer than k keys have reached
it. A full list is pruned to little more than k, which raises the threshold. That takes a few vector passes
and frees a third of the list or more, so any order of input costs linear time, and a run of ties costs none.
"""

from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.ops.topk.keys import key_type
from tensorsift_kernels.cpu.runtime.kernel import inline, routine
from tensorsift_kernels.cpu.simd.scalar import min_value, zero
from tensorsift_kernels.cpu.simd.shuffle import compress_store
from tensorsift_kernels.cpu.simd.vector import (
    Vec,
    iota,
    largest_lane,
    load,
    lowest_bit,
    maximum,
    minimum,
    poll,
    popcount,
    recast,
    select,
    smallest_lane,
    splat,
    stack,
    store,
    to_bits,
)

LANES = 16  #: Keys in a vector.
TILE = 64  #: Elements between two calls of `prune_if_full`. One int64 has a bit for each.
SLACK = TILE + LANES  # A tile may be appended to a full list, and stores are whole vectors.
WORD_BYTES = 8  #: Scratch is laid out in int64s.

_DENSE = 24  # Up to this many of a tile's keys are appended faster one by one.
_UNROLL = 4  # That loop is unrolled, so that its exit is easier to predict.
_TILE_AND_ONE = TILE + 1  # The unrolled loop's extra steps read one item past the tile.

# A list's header: its length, its threshold, and the length from which a key must exceed the threshold.
COUNT, THRESHOLD, TIES_UNTIL = range(3)
HEADER_WORDS = 8


class Sizes(NamedTuple):
    """The shape of a top-k, and of its candidate lists.

    A *column* is one of `outer * inner` ranked vectors.
    """

    columns: int
    n: int
    inner: int
    k: int
    #: How many ranges a column is split into, each with its own list. Lists are laid out as
    #: `[splits, columns]`.
    splits: int
    limit: int  #: A longer list is pruned.
    capacity: int  #: The keys, and the indices, that a list can hold.
    list_words: int


def sizes_for(shape: tuple[int, int, int], k: int, element_bytes: int, splits: int = 1) -> Sizes:
    outer, n, inner = shape
    limit = min(n, 2 * k + TILE)
    capacity = whole_vectors(limit + SLACK)
    list_words = HEADER_WORDS + capacity + key_words(capacity, element_bytes)
    return Sizes(outer * inner, n, inner, k, splits, limit, capacity, list_words)


def whole_vectors(count: int) -> int:
    return count + -count % LANES


def key_words(count: int, element_bytes: int) -> int:
    """The words of scratch for an even `count` of keys."""
    return count if element_bytes == WORD_BYTES else count // 2


class Candidates(NamedTuple):
    """A candidate list in scratch memory, with the launch's stop flag."""

    header: Ptr[np.int64]
    indices: Ptr[np.int64]
    keys: Ptr[Any]
    k: int
    limit: int
    stop: Ptr[np.int64]


@inline
def candidates_at(memory: Ptr[np.int64], sizes: Sizes, like: Ptr[Any], stop: Ptr[np.int64]) -> Candidates:
    """The list in `memory`, for elements of the type of `like`."""
    indices = memory + HEADER_WORDS
    return Candidates(
        memory, indices, recast(indices + sizes.capacity, key_type(like)), sizes.k, sizes.limit, stop
    )


@inline
def clear(best: Candidates) -> None:
    best.header[COUNT], best.header[THRESHOLD], best.header[TIES_UNTIL] = 0, min_value(best.keys), best.k


@inline
def raise_threshold(best: Candidates, threshold: int) -> None:
    """Raise the threshold, given that k of the keys still to come reach `threshold`."""
    if threshold > best.header[THRESHOLD]:
        best.header[THRESHOLD], best.header[TIES_UNTIL] = threshold, best.header[COUNT] + best.k


@inline
def inherit_threshold(best: Candidates, earlier: Candidates) -> None:
    """Start an empty list at the threshold of `earlier`, which it will be merged after and so must beat."""
    if earlier.header[COUNT] >= earlier.header[TIES_UNTIL]:
        best.header[THRESHOLD], best.header[TIES_UNTIL] = earlier.header[THRESHOLD], 0


@inline
def min_admitted(best: Candidates) -> int:
    """A lower bound on the keys that the list admits."""
    threshold: int = best.header[THRESHOLD]
    ties_lose: bool = (best.header[COUNT] >= best.header[TIES_UNTIL]) & (threshold != ~min_value(best.keys))
    return threshold + ties_lose


@inline
def admitted_bits(best: Candidates, keys: Vec) -> int:
    """A bit for each of the keys that the list admits."""
    # Use one comparison. LLVM would merge two into a select between masks, which AVX2 does lane by lane.
    is_closed = (best.header[COUNT] >= best.header[TIES_UNTIL]) & (
        best.header[THRESHOLD] == ~min_value(best.keys)
    )
    bits: int = to_bits(keys >= min_admitted(best)) & is_closed - 1
    return bits


@inline
def append(best: Candidates, keys: Vec, indices: Vec, bits: int) -> None:
    """Append the lanes whose bit is set. Call `prune_if_full` at least once per tile."""
    count = best.header[COUNT]
    compress_store(best.keys + count, keys, bits)
    compress_store(best.indices + count, indices, bits)
    best.header[COUNT] = count + popcount(bits)


@inline
def append_tile(best: Candidates, keys: Vec, first_index: int, bits: int) -> None:
    """As `append`, for a tile of consecutive elements."""
    count, found = best.header[COUNT], popcount(bits)
    best.header[COUNT] = count + found
    if found > _DENSE:
        compress_store(best.keys + count, keys, bits)
        compress_store(best.indices + count, iota(np.int64, TILE) + first_index, bits)
        return
    buffer = stack(best.keys, _TILE_AND_ONE)
    store(buffer, keys)
    for first in range(count, count + found, _UNROLL):
        for step in range(_UNROLL):
            at, bits = lowest_bit(bits), bits & bits - 1
            best.keys[first + step], best.indices[first + step] = buffer[at], first_index + at


@inline
def prune_if_full(best: Candidates) -> None:
    if best.header[COUNT] > best.limit:
        prune(best)


@inline
def first_bits(count: int) -> int:
    """A mask of the lowest `count` bits, or of all 64."""
    return -1 if count >= TILE else (1 << count) - 1


@routine
def prune(best: Candidates) -> None:
    """Drop most entries that are not among the best k. The list must have k entries or more."""
    count = best.header[COUNT]
    threshold, above = find_threshold(best.keys, count, (best.k, best.k // 4), best.stop)
    kept, ties = 0, best.k - above
    for at in range(0, count, LANES):
        if poll(best.stop):
            break
        keys, indices = load(best.keys + at, LANES), load(best.indices + at, LANES)
        tied = to_bits(keys == threshold) if ties > 0 else 0
        bits = (to_bits(keys > threshold) | tied) & first_bits(count - at)
        compress_store(best.keys + kept, keys, bits)
        compress_store(best.indices + kept, indices, bits)
        kept, ties = kept + popcount(bits), ties - popcount(tied)
    best.header[COUNT], best.header[THRESHOLD], best.header[TIES_UNTIL] = kept, threshold, 0


@routine
def find_threshold(keys: Ptr[Any], count: int, goal: tuple[int, int], stop: Ptr[np.int64]) -> tuple[int, int]:
    """A value that k of the keys reach, and a lower bound on how many are above it, by bisection.

    The `goal` is k and a slack. Either the value is the k-th largest and the bound is exact, or no more than
    `k + slack` keys reach it. Each pass halves a range of values and shrinks it to the keys inside, so no
    input takes more passes than a key has bits. One vector after the keys is overwritten.
    """
    k, slack = goal
    low, high, above = min_value(keys), ~min_value(keys), zero()
    store(keys + count, splat(keys, LANES, low))
    while low < high:
        middle = (low | high) - ((low ^ high) >> 1)  # The mean, rounded up, without overflow.
        reached, next_up, next_down = 0, splat(keys, LANES, high), splat(keys, LANES, low)
        for at in range(0, count, LANES):
            if poll(stop):
                return high, above
            vector = load(keys + at, LANES)
            reaches = vector >= middle
            reached += popcount(to_bits(reaches))
            next_up = select(reaches, minimum(next_up, vector), next_up)
            next_down = select(reaches, next_down, maximum(next_down, vector))
        if reached < k:
            high, above = largest_lane(next_down), reached
        else:
            low = smallest_lane(next_up)
            if reached <= k + slack:
                break
    return low, above
