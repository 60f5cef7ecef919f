"""Finishes one column with a large k on several threads.

Each thread sorts the entries in one *band* of keys. Bands follow each other in the results, and ties share a
band, so nothing is left to merge.
"""

import ctypes
from typing import Any

import numpy as np

from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, Ptr, T
from tensorsift_kernels.cpu.ops.topk.candidates import (
    COUNT,
    LANES,
    WORD_BYTES,
    Sizes,
    append,
    candidates_at,
    clear,
    find_threshold,
    first_bits,
    sizes_for,
)
from tensorsift_kernels.cpu.ops.topk.merge import finish, finish_words, merge_splits
from tensorsift_kernels.cpu.ops.topk.problem import Problem
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import int64s, kernel, unpack
from tensorsift_kernels.cpu.simd.vector import load, poll, popcount, recast, to_bits
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import INT64, View

_KEYS = ("int32", "int64")
_TOLERANCE = 16  # A band may exceed its share of the entries by one part in so many.


def finish_in_parallel(
    cpu: Cpu, launch: Launch, problem: Problem, sizes: Sizes, lists: View, partitions: int
) -> None:
    x, order, values, indices, _ = problem
    size, stop = x.dtype.size, ctypes.byref(launch.stop)
    key = _KEYS[size == WORD_BYTES]
    merge, cut, fill = (cpu.load(entry, launch, key) for entry in (_merge, _cut, _fill))
    finisher, whole = cpu.load(finish, launch, WORD_OF_SIZE[size]), (lists, int64s(sizes), stop)
    total = merge(*whole)
    quota = max(1, total // partitions)

    def edge(rank: int) -> tuple[int, int]:
        threshold = ctypes.c_int64()
        return cut(*whole, rank, quota // _TOLERANCE, ctypes.byref(threshold)), threshold.value

    def sort(keys: tuple[int, int], above: int, own: Sizes, memory: View) -> None:
        table, scratch = int64s(own), memory.address + own.list_words * WORD_BYTES
        fill(*whole, *keys, memory, table)
        results = values.address + above * size, indices.address + above * WORD_BYTES
        finisher(x, *results, order, table, stop, memory, scratch, 0, 1)

    least, ceiling = (int(limit) for limit in (np.iinfo(key).min, np.iinfo(key).max))
    edges = sorted(cpu.map(launch, edge, [(quota * partition,) for partition in range(1, partitions)]))
    launch.check()
    jobs: list[Any] = []
    above = 0
    for reached, threshold in [*edges, (max(total, sizes.k), least)]:  # The last band takes any padding.
        if (k := min(reached, sizes.k) - above) > 0:
            own = sizes_for((1, reached - above, 1), reached - above, size)._replace(k=k)
            memory = launch.alloc.empty(INT64, (own.list_words + finish_words(own, size),))
            keys = (
                (threshold, ceiling) if threshold <= ceiling else (1, 0)
            )  # `ceiling` may be below every key.
            jobs.append((keys, above, own, memory))
        above, ceiling = reached, threshold - 1
    cpu.map(launch, sort, jobs)
    launch.check()


@kernel(T=_KEYS)
def _merge(lists: Ptr[T], sizes_table: Ptr[np.int64], stop: Ptr[np.int64]) -> int:
    """Leave one list, and return its length. Here and below, `lists` has the type of its keys."""
    sizes = unpack(sizes_table, Sizes)
    best = candidates_at(recast(lists, np.int64), sizes, lists, stop)
    merge_splits(best, sizes)
    return int(best.header[COUNT])


@kernel(T=_KEYS)
def _cut(
    lists: Ptr[T], sizes_table: Ptr[np.int64], stop: Ptr[np.int64], rank: int, slack: int, out: Ptr[np.int64]
) -> int:
    """Find a key that `rank` entries or a few more reach, and return how many do."""
    best = candidates_at(recast(lists, np.int64), unpack(sizes_table, Sizes), lists, stop)
    count, reached = best.header[COUNT], 0
    out[0] = threshold = find_threshold(best.keys, count, (rank, slack), stop)[0]
    for at in range(0, count, LANES):
        reached += popcount(to_bits(load(best.keys + at, LANES) >= threshold) & first_bits(count - at))
    return reached


@kernel(T=_KEYS)
def _fill(
    lists: Ptr[T],
    sizes_table: Ptr[np.int64],
    stop: Ptr[np.int64],
    threshold: int,
    ceiling: int,
    memory: Ptr[np.int64],
    own_table: Ptr[np.int64],
) -> None:
    """List the entries from `threshold` to `ceiling` in `memory`."""
    best = candidates_at(recast(lists, np.int64), unpack(sizes_table, Sizes), lists, stop)
    partition, count = candidates_at(memory, unpack(own_table, Sizes), lists, stop), best.header[COUNT]
    clear(partition)
    for at in range(0, count, LANES):
        if poll(stop):
            return
        keys = load(best.keys + at, LANES)
        inside = to_bits((keys >= threshold) & (keys <= ceiling)) & first_bits(count - at)
        append(partition, keys, load(best.indices + at, LANES), inside)
