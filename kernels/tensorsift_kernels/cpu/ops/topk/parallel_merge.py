"""Sorts the results of one column with a large k on several threads.

The candidates are range-partitioned by key, and each thread sorts one partition. Partitions are consecutive
in the results, and ties share a partition, so the sorted partitions need no merge.
"""

import ctypes
from typing import NamedTuple

import numpy as np

from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, Ptr, T
from tensorsift_kernels.cpu.ops.topk.candidates import (
    COUNT,
    LANES,
    WORD_BYTES,
    Candidates,
    Sizes,
    append,
    candidates_at,
    clear,
    find_threshold,
    first_bits,
    sizes_for,
)
from tensorsift_kernels.cpu.ops.topk.merge import finish, finish_words, merge_splits
from tensorsift_kernels.cpu.ops.topk.problem import RESULT_BYTES, Problem
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, int64s, invoke, kernel, unpack
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.scalar import zero
from tensorsift_kernels.cpu.simd.vector import load, poll, popcount, recast, to_bits
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import INT64, View

_KEYS = ("int32", "int64")
_TOLERANCE = 16  # A partition may exceed its quota of entries by one part in this many.


class Partition(NamedTuple):
    """One range of keys. In the table of partitions, each is followed by the `Sizes` of its own list."""

    low: int
    high: int  #: Inclusive.
    rank: int  #: Where its results start.
    offset: int  #: Where its list and its sort's scratch start, in words.


_PARTITION_FIELDS = len(Partition._fields)
_ROW_WORDS = _PARTITION_FIELDS + len(Sizes._fields)


def sort_traffic(k: int) -> int:
    """The bytes that take as long to read as k results take to sort."""
    return k * RESULT_BYTES // 2


def finish_in_parallel(
    cpu: Cpu, launch: Launch, problem: Problem, sizes: Sizes, lists: View, partitions: int
) -> None:
    """Merge the column's lists, choose the bounds of up to `partitions` partitions, and sort each."""
    x, order, values, indices, _ = problem
    size, traffic = x.dtype.size, sort_traffic(sizes.k)
    key, column = _KEYS[size == WORD_BYTES], (lists, int64s(sizes), ctypes.byref(launch.stop))
    total = cpu.load(_merge, launch, key)(*column)

    found, quota = int64s([0, 0] * (partitions - 1)), max(1, total // partitions)
    find = cpu.load(_find_bounds, launch, key)
    parallel_for(cpu, launch, find, (*column, quota, found), partitions - 1, traffic)
    bounds = sorted(zip(found[::2], found[1::2], strict=True))
    bounds.append((max(total, sizes.k), int(np.iinfo(key).min)))  # The last partition takes any padding.

    table: list[int] = []
    high, rank, words = int(np.iinfo(key).max), 0, 0
    for reached, low in bounds:
        if (k := min(reached, sizes.k) - rank) > 0:
            own = sizes_for((1, reached - rank, 1), reached - rank, size)._replace(k=k)
            keys = (low, high) if low <= high else (1, 0)  # `high` may be below every key.
            table += *Partition(*keys, rank, words), *own
            words += own.list_words + finish_words(own, size)
        high, rank = low - 1, reached

    finisher, memory = cpu.load(finish, launch, WORD_OF_SIZE[size]), launch.alloc.empty(INT64, (words,))
    args = *column, int64s(table), memory, finisher, x, values, size, indices, order
    parallel_for(
        cpu, launch, cpu.load(_sort_partitions, launch, key), args, len(table) // _ROW_WORDS, traffic
    )


@kernel(T=_KEYS)
def _merge(lists: Ptr[T], sizes_table: Ptr[np.int64], stop: Ptr[np.int64]) -> int:
    """Merge the column's lists, and return the length. In this module, `lists` has the type of its keys."""
    sizes = unpack(sizes_table, Sizes)
    best = candidates_at(recast(lists, np.int64), sizes, lists, stop)
    merge_splits(best, sizes)
    return int(best.header[COUNT])


@kernel(T=_KEYS)
def _find_bounds(
    work: Work, lists: Ptr[T], sizes_table: Ptr[np.int64], stop: Ptr[np.int64], quota: int, out: Ptr[np.int64]
) -> None:
    """For each multiple of `quota`, find a key that so many entries, or a few more, reach.

    Writes a pair for each: how many entries reach the key, and the key.
    """
    best = candidates_at(recast(lists, np.int64), unpack(sizes_table, Sizes), lists, stop)
    count = best.header[COUNT]
    for first, last in parts(work):
        for bound in range(first, last):
            goal, reached = (quota * (bound + 1), quota // _TOLERANCE), 0
            low = find_threshold(best.keys, count, goal, stop)[0]
            for at in range(0, count, LANES):
                reached += popcount(to_bits(load(best.keys + at, LANES) >= low) & first_bits(count - at))
            out[2 * bound], out[2 * bound + 1] = reached, low


@kernel(T=_KEYS)
def _sort_partitions(
    work: Work,
    lists: Ptr[T],
    sizes_table: Ptr[np.int64],
    stop: Ptr[np.int64],
    table: Ptr[np.int64],
    memory: Ptr[np.int64],
    finisher: Ptr[np.uint8],
    x: Ptr[np.uint8],
    values: Ptr[np.uint8],
    value_bytes: int,
    indices: Ptr[np.int64],
    order_table: Ptr[np.int64],
) -> None:
    """Copy each partition's entries to its own list, and pass that to `finisher`, a loaded `finish`."""
    best = candidates_at(recast(lists, np.int64), unpack(sizes_table, Sizes), lists, stop)
    for first, last in parts(work):
        for row in range(first, last):
            partition = unpack(table + row * _ROW_WORDS, Partition)
            own_table, own_list = table + (row * _ROW_WORDS + _PARTITION_FIELDS), memory + partition.offset
            own = unpack(own_table, Sizes)
            _copy_range(best, partition, candidates_at(own_list, own, lists, stop))
            results = x, values + partition.rank * value_bytes, indices + partition.rank
            rest = order_table, own_table, stop, own_list, own_list + own.list_words, zero(), zero() + 1
            invoke(finisher, results + rest)


@inline
def _copy_range(best: Candidates, partition: Partition, out: Candidates) -> None:
    count = best.header[COUNT]
    clear(out)
    for at in range(0, count, LANES):
        if poll(best.stop):
            return
        keys = load(best.keys + at, LANES)
        inside = to_bits((keys >= partition.low) & (keys <= partition.high)) & first_bits(count - at)
        append(out, keys, load(best.indices + at, LANES), inside)
