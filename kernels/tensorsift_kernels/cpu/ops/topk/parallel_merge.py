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
    clear,
    find_floor,
    first_bits,
    shortlist_at,
    sizes_for,
)
from tensorsift_kernels.cpu.ops.topk.merge import finish, finish_words, merge_parts
from tensorsift_kernels.cpu.ops.topk.problem import Problem
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import int64s, kernel, unpack
from tensorsift_kernels.cpu.simd.vector import load, poll, popcount, recast, to_bits
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import INT64, View

_KEYS = ("int32", "int64")
_TOLERANCE = 16  # A band may exceed its share of the entries by one part in so many.


def finish_in_bands(
    cpu: Cpu, launch: Launch, problem: Problem, sizes: Sizes, lists: View, bands: int
) -> None:
    x, order, values, indices, _ = problem
    size, stop = x.dtype.size, ctypes.byref(launch.stop)
    key = _KEYS[size == WORD_BYTES]
    merge, cut, fill = (cpu.load(one, launch, key) for one in (_merge, _cut, _fill))
    complete, whole = cpu.load(finish, launch, WORD_OF_SIZE[size]), (lists, int64s(sizes), stop)
    total = merge(*whole)
    share = max(1, total // bands)

    def edge(rank: int) -> tuple[int, int]:
        floor = ctypes.c_int64()
        return cut(*whole, rank, share // _TOLERANCE, ctypes.byref(floor)), floor.value

    def sort(keys: tuple[int, int], above: int, own: Sizes, memory: View) -> None:
        table, scratch = int64s(own), memory.address + own.list_words * WORD_BYTES
        fill(*whole, *keys, memory, table)
        results = values.address + above * size, indices.address + above * WORD_BYTES
        complete(x, *results, order, table, stop, memory, scratch, 0, 1)

    least, ceiling = (int(limit) for limit in (np.iinfo(key).min, np.iinfo(key).max))
    edges = sorted(cpu.map(launch, edge, [(share * band,) for band in range(1, bands)]))
    launch.check()
    jobs: list[Any] = []
    above = 0
    for reached, floor in [*edges, (max(total, sizes.k), least)]:  # The last band takes any padding.
        if (k := min(reached, sizes.k) - above) > 0:
            own = sizes_for((1, reached - above, 1), reached - above, size)._replace(k=k)
            memory = launch.alloc.empty(INT64, (own.list_words + finish_words(own, size),))
            keys = (floor, ceiling) if floor <= ceiling else (1, 0)  # `ceiling` may be below every key.
            jobs.append((keys, above, own, memory))
        above, ceiling = reached, floor - 1
    cpu.map(launch, sort, jobs)
    launch.check()


@kernel(T=_KEYS)
def _merge(lists: Ptr[T], sizes_table: Ptr[np.int64], stop: Ptr[np.int64]) -> int:
    """Leave one list, and return its length. Here and below, `lists` has the type of its keys."""
    sizes = unpack(sizes_table, Sizes)
    best = shortlist_at(recast(lists, np.int64), sizes, lists, stop)
    merge_parts(best, sizes)
    return int(best.tally[COUNT])


@kernel(T=_KEYS)
def _cut(
    lists: Ptr[T], sizes_table: Ptr[np.int64], stop: Ptr[np.int64], rank: int, slack: int, out: Ptr[np.int64]
) -> int:
    """Find a key that `rank` entries or a few more reach, and return how many do."""
    best = shortlist_at(recast(lists, np.int64), unpack(sizes_table, Sizes), lists, stop)
    count, reached = best.tally[COUNT], 0
    out[0] = floor = find_floor(best.keys, count, (rank, slack), stop)[0]
    for at in range(0, count, LANES):
        reached += popcount(to_bits(load(best.keys + at, LANES) >= floor) & first_bits(count - at))
    return reached


@kernel(T=_KEYS)
def _fill(
    lists: Ptr[T],
    sizes_table: Ptr[np.int64],
    stop: Ptr[np.int64],
    floor: int,
    ceiling: int,
    memory: Ptr[np.int64],
    own_table: Ptr[np.int64],
) -> None:
    """List the entries from `floor` to `ceiling` in `memory`."""
    best = shortlist_at(recast(lists, np.int64), unpack(sizes_table, Sizes), lists, stop)
    band, count = shortlist_at(memory, unpack(own_table, Sizes), lists, stop), best.tally[COUNT]
    clear(band)
    for at in range(0, count, LANES):
        if poll(stop):
            return
        keys = load(best.keys + at, LANES)
        inside = to_bits((keys >= floor) & (keys <= ceiling)) & first_bits(count - at)
        append(band, keys, load(best.indices + at, LANES), inside)
