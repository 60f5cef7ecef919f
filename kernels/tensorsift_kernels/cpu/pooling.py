"""Pooling rows of a table into bags.

A bag is pooled a panel of columns at a time, with the panel's totals in registers. Rows are added in the
order of their indices and one thread pools a whole bag, so the result does not depend on the threads.
"""

import bisect
import ctypes
import itertools

import numpy as np

from tensorsift_kernels.backend import Pooling
from tensorsift_kernels.compiler.signature import Ptr, T, U
from tensorsift_kernels.cpu.cpu import Cpu
from tensorsift_kernels.cpu.floats import FLOATS, float_type, narrow, wide, widen
from tensorsift_kernels.cpu.kernel import inline, kernel
from tensorsift_kernels.cpu.positions import check_indices, resolve
from tensorsift_kernels.cpu.simd import (
    LINE_BYTES,
    address,
    item_bytes,
    poll,
    prefetch,
    recast,
    select,
    splat,
)
from tensorsift_kernels.cpu.tails import load_tail, store_tail
from tensorsift_kernels.launch import BadElement, Launch
from tensorsift_kernels.view import View

AHEAD_BYTES = 8192  # How far prefetching runs ahead: about what memory delivers during one miss.
MOST_AHEAD = 64  # In rows. A core tracks no more misses than this.
CACHED_BYTES = 512 << 10  # A smaller table stays in a core's own cache, where prefetching only costs time.


def embedding_bag(
    cpu: Cpu,
    launch: Launch,
    table: View,
    indices: View,
    offsets: View,
    weights: View | None,
    pooling: Pooling,
    out: View,
) -> None:
    (n, d), m, bags = table.shape, indices.size, offsets.size
    check = cpu.load(_first_bad_offset, launch)
    for bad in cpu.map(launch, lambda *span: check(offsets, m, *span), cpu.spans(bags, offsets.nbytes)):
        if bad >= 0:
            raise BadElement(bad, "offsets")
    check_indices(cpu, launch, indices, n)
    if not out.size:
        return
    run = cpu.load(_pool_bags, launch, float_type(table.element))
    stop = ctypes.addressof(launch.stop)

    def part(first: int, last: int) -> None:
        run(table, n, d, indices, m, offsets, bags, weights, pooling, out, first, last, stop)

    row_bytes = max(d * table.element.size, LINE_BYTES)
    cpu.map(launch, part, _whole_bags(offsets, cpu.spans(m + bags, (m + bags) * row_bytes)))
    launch.check()


def _whole_bags(offsets: View, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Turn spans of work, in which each index and each bag counts once, into spans of bags."""
    bags = range(offsets.size)
    if len(spans) == 1:
        return [(0, len(bags))]
    starts = ctypes.cast(offsets.address, ctypes.POINTER(ctypes.c_int64))
    edges = {bisect.bisect_left(bags, work, key=lambda bag: starts[bag] + bag) for work, _ in spans}
    return list(itertools.pairwise(sorted({*edges, len(bags)})))


@kernel()
def _first_bad_offset(offsets: Ptr[np.int64], m: int, first: int, last: int) -> int:
    if first == 0 and offsets[0] != 0:
        return 0
    for bag in range(max(first, 1), last):
        if offsets[bag] < offsets[bag - 1] or offsets[bag] > m:
            return bag
    return -1


@kernel(T=FLOATS)
def _pool_bags(
    table: Ptr[T],
    n: int,
    d: int,
    indices: Ptr[np.int64],
    m: int,
    offsets: Ptr[np.int64],
    bags: int,
    weights: Ptr[np.uint8],
    pooling: int,
    out: Ptr[T],
    first: int,
    last: int,
    stop: Ptr[np.int64],
) -> None:
    """Pool bags `first` to `last`. `weights` is null if there are none."""
    ahead = min(AHEAD_BYTES // (min(d, 128) * item_bytes(table)), MOST_AHEAD)
    if n * d * item_bytes(table) <= CACHED_BYTES:
        ahead = m
    rows = (table, n, d, indices, m, ahead, recast(weights, wide(table)))
    for bag in range(first, last):
        members = (offsets[bag], offsets[bag + 1] if bag + 1 < bags else m, pooling, stop)
        result, column = out + bag * d, 0
        while d - column > 64:
            _pool_panel(rows, members, column, result, 128)
            column += 128
        if d - column > 32:
            _pool_panel(rows, members, column, result, 64)
        elif d - column > 16:
            _pool_panel(rows, members, column, result, 32)
        elif d - column > 0:
            _pool_panel(rows, members, column, result, 16)


@inline
def _pool_panel(
    rows: tuple[Ptr[T], int, int, Ptr[np.int64], int, int, Ptr[U]],
    members: tuple[int, int, int, Ptr[np.int64]],
    column: int,
    result: Ptr[T],
    lanes: int,
) -> None:
    """Pool up to `lanes` columns of one bag, starting at `column`."""
    table, n, d, indices, m, ahead, weights = rows
    begin, end, pooling, stop = members
    count, table_end, panel = min(d - column, lanes), address(table + n * d), table + column
    total = splat(weights, lanes, -np.inf if pooling == Pooling.MAX and begin < end else 0.0)
    for i in range(begin, end):
        if poll(stop):
            return
        if i + ahead < m:
            coming = recast(panel + resolve(indices[i + ahead], n)[0] * d, np.uint8)
            for byte in range(0, lanes * item_bytes(table), LINE_BYTES):
                prefetch(coming + min(byte, count * item_bytes(table) - 1))
            prefetch(coming + (count * item_bytes(table) - 1))
        row = widen(load_tail(panel + resolve(indices[i], n)[0] * d, lanes, count, table_end))
        if pooling == Pooling.MAX:
            total = select((row <= total) | (total != total), total, row)
        elif address(weights):
            total += row * weights[i]
        else:
            total += row
    if pooling == Pooling.MEAN:
        total /= max(end - begin, 1)
    store_tail(result + column, narrow(total, result), lanes, count)
