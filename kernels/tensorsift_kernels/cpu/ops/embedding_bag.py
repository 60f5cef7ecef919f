"""`embedding_bag`.

A bag is pooled a panel of columns at a time, with the panel's totals in registers. Rows are added in the
order of their indices and one thread pools a whole bag, so the result does not depend on the threads.
Offsets and indices are checked as they are used; only after a failure does a second pass find the first.
"""

import ctypes
from collections.abc import Callable

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.backend import Pooling
from tensorsift_kernels.compiler.signature import Ptr, T, U
from tensorsift_kernels.cpu.ops.indices import NONE_BAD, Indices, is_narrow, raise_first, scale
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import forbid_inlining, inline, int64s, kernel, noinline
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.floats import (
    FLOATS,
    float_type,
    interleave,
    narrow,
    wide,
    widen,
    widen_deinterleaved,
)
from tensorsift_kernels.cpu.simd.partial import load_tail, store_tail
from tensorsift_kernels.cpu.simd.prefetch import prefetch_far, write_ahead
from tensorsift_kernels.cpu.simd.vector import (
    LINE_BYTES,
    address,
    item_bytes,
    load,
    poll,
    recast,
    select,
    splat,
    stack,
    store,
)
from tensorsift_kernels.launch import BadElement, Launch
from tensorsift_kernels.view import View

AHEAD_BYTES = 12 << 10  # How far prefetching runs ahead, in bytes of a panel or in rows, whichever is nearer.
AHEAD_ROWS = 96
CACHED_BYTES = 512 << 10  # A smaller table stays in a core's own cache, where prefetching only costs time.
NARROW = 16  # A row of fewer columns is pooled in panels of 4 or 8 lanes, with partial loads and stores.
SHORT_ROW = 8  # Rows of up to this many columns have loops of their own.
BLOCK_ROWS = 256  # A long bag is processed in blocks that fit in a window.

#: The header fields below, then the table offsets of the rows that some consecutive indices name. Padding has
#: offset -1.
Window = Ptr[np.int64]
FIRST, LAST, PADDING, HAS_PADDING, WINDOW_FIELDS = range(5)
WINDOW_ROWS = 1024
WINDOW_SIZE = WINDOW_FIELDS + WINDOW_ROWS + AHEAD_ROWS
#: The table, its shape, the indices, their count, the weights, a window, and the stop flag.
Rows = tuple[Ptr[T], int, int, Indices, int, Ptr[U], Window, Ptr[np.int64]]


def embedding_bag(
    cpu: Cpu,
    launch: Launch,
    table: View,
    indices: View,
    offsets: View,
    weights: View | None,
    pooling: Pooling,
    out: View,
    padding: int | None = None,
) -> None:
    (n, d), m, bags = table.shape, indices.size, offsets.size
    skipped = None if padding is None else int64s([padding])
    if out.size:
        if table.nbytes > CACHED_BYTES:
            counters.count("cpu.embedding_bag.prefetch")
        if d <= SHORT_ROW:
            counters.count("cpu.embedding_bag.short_rows")
        function = cpu.load(_embedding_bag, launch, float_type(table.dtype))
        stop = ctypes.addressof(launch.stop)
        args = table, n, d, indices, m, skipped, offsets, bags, weights, pooling, out, stop
        traffic = (m + bags) * max(d * table.dtype.size, LINE_BYTES)
        if not any(parallel_for(cpu, launch, function, args, m + bags, traffic)):
            return
    bad = min(
        parallel_for(
            cpu, launch, cpu.load(_first_bad_offset, launch), (offsets, bags, m), bags, offsets.nbytes
        )
    )
    if bad < bags:
        raise BadElement(bad, "offsets")
    find = cpu.load(_first_bad_index, launch)
    raise_first(parallel_for(cpu, launch, find, (indices, n, skipped), m, indices.nbytes))


@kernel()
def _first_bad_index(work: Work, indices: Indices, n: int, padding: Indices) -> int:
    for start, stop in parts(work):
        for i in range(start, stop):
            if not (0 <= indices[i] < n or (address(padding) and indices[i] == padding[0])):
                return int(i)
    return NONE_BAD


@kernel()
def _first_bad_offset(work: Work, offsets: Indices, bags: int, m: int) -> int:
    """The position of the first offset that is out of order or out of bounds, or `bags`."""
    for start, stop in parts(work):
        for bag in range(start, stop):
            if not (offsets[bag - 1] <= offsets[bag] <= m if bag else offsets[0] == 0):
                return int(bag)
    return bags


@kernel(T=FLOATS)
def _embedding_bag(
    work: Work,
    table: Ptr[T],
    n: int,
    d: int,
    indices: Indices,
    m: int,
    padding: Indices,
    offsets: Indices,
    bags: int,
    weights: Ptr[np.uint8],
    pooling: int,
    out: Ptr[T],
    stop_flag: Ptr[np.int64],
) -> bool:
    """Pool the bags. Each index and each bag is a unit of work.

    Returns true on a bad offset or index, or on cancellation. `padding` and `weights` may be null.
    """
    window = stack(indices, WINDOW_SIZE)
    window[FIRST] = window[LAST] = 0
    window[PADDING], window[HAS_PADDING] = (padding[0], -1) if address(padding) else (0, 0)
    rows = table, n, d, indices, m, recast(weights, wide(table)), window, stop_flag
    for start, stop in parts(work):
        last = bags if stop == m + bags else _first_bag_from(stop, offsets, bags)
        bag_range = offsets, bags, _first_bag_from(start, offsets, bags), last
        if d <= 4:
            is_valid = _reduce_bags(rows, bag_range, pooling, out, _reduce_4_columns)
        elif d <= SHORT_ROW:
            is_valid = _reduce_bags(rows, bag_range, pooling, out, _reduce_8_columns)
        else:
            is_valid = _reduce_bags(rows, bag_range, pooling, out, _reduce_bag)
        if not is_valid or offsets[0] != 0:
            return True
    return False


@noinline
def _reduce_bags(
    rows: Rows[T, U],
    bag_range: tuple[Indices, int, int, int],
    pooling: int,
    out: Ptr[T],
    reduce_bag: Callable[..., bool],
) -> bool:
    """Pool a range of bags with `reduce_bag`. Returns false on bad input or cancellation.

    Short rows get a copy of this loop of their own: for short bags, choosing panels costs more than the sums.
    """
    forbid_inlining()
    (offsets, bags, first, last), d, m = bag_range, rows[2], rows[4]
    for bag in range(first, last):
        begin, end = offsets[bag], offsets[bag + 1] if bag + 1 < bags else m
        if not (0 <= begin <= end <= m and reduce_bag(rows, (begin, end, pooling), out + bag * d)):
            return False
    return True


@inline
def _reduce_4_columns(rows: Rows[T, U], bag: tuple[int, int, int], out: Ptr[T]) -> bool:
    return _reduce_panel(rows, bag, 0, out, 4)


@inline
def _reduce_8_columns(rows: Rows[T, U], bag: tuple[int, int, int], out: Ptr[T]) -> bool:
    return _reduce_panel(rows, bag, 0, out, 8)


@inline
def _first_bag_from(unit: int, offsets: Indices, bags: int) -> int:
    """The first bag that starts at or after a unit of work, by bisection.

    Even if the offsets are out of order, every bag falls in some part.
    """
    low, high = 0, bags if unit else 0
    while low < high:
        middle = (low + high) // 2
        if offsets[middle] + middle < unit:
            low = middle + 1
        else:
            high = middle
    return low


@noinline
def _move_window(window: Window, first: int, indices: Indices, m: int, n: int, d: int) -> bool:
    """Refill the window from index `first`. Returns whether all its indices are in bounds."""
    forbid_inlining()
    window[FIRST], window[LAST] = first, first + WINDOW_ROWS
    listed, starts, narrow_product, any_bad = indices + first, window + WINDOW_FIELDS, is_narrow(n, d), 0
    padding, has_padding = window[PADDING], window[HAS_PADDING]  # Locals let the loop be vectorised.
    for i in range(min(WINDOW_ROWS + AHEAD_ROWS, m - first)):
        is_padding = -(listed[i] == padding) & has_padding
        starts[i] = scale(listed[i], d, narrow_product) | is_padding
        any_bad |= (listed[i] | n - 1 - listed[i]) & ~is_padding
    return bool(any_bad >= 0)


@inline
def _reduce_bag(rows: Rows[T, U], bag: tuple[int, int, int], out: Ptr[T]) -> bool:
    """Cover the columns with the widest panels that fit. The last may overlap the one before it."""
    d, column, is_valid = rows[2], 0, True
    if d < NARROW:
        return _reduce_panel(rows, bag, 0, out, 8) and _reduce_panel(rows, bag, d - 8, out, 8)
    while column < d and is_valid:
        left = d - column
        if d >= 128 and left > 96:
            is_valid = _reduce_panel(rows, bag, min(column, d - 128), out, 128)
            column += 128
        elif d >= 64 and left > 32:
            is_valid = _reduce_panel(rows, bag, min(column, d - 64), out, 64)
            column += 64
        elif d >= 32 and left > 16:
            is_valid = _reduce_panel(rows, bag, min(column, d - 32), out, 32)
            column += 32
        else:
            is_valid = _reduce_panel(rows, bag, min(column, d - 16), out, 16)
            column += 16
    return is_valid


@inline
def _reduce_panel(rows: Rows[T, U], bag: tuple[int, int, int], column: int, out: Ptr[T], lanes: int) -> bool:
    """Pool `lanes` columns of a bag. Returns false on cancellation, or if an index is out of bounds."""
    table, n, d, indices, m, weights, window, stop_flag = rows
    begin, end, pooling = bag
    panel, panel_bytes = table + column, lanes * item_bytes(table)
    ahead, is_cached = min(AHEAD_BYTES // panel_bytes, AHEAD_ROWS), n * d * item_bytes(table) <= CACHED_BYTES
    write_ahead(out + column, lanes)
    total = splat(weights, lanes, -np.inf if pooling == Pooling.MAX else 0.0)
    count = end - begin
    for block in range(begin, end, BLOCK_ROWS):
        block_end = min(block + BLOCK_ROWS, end)
        is_listed = window[FIRST] <= block and block_end <= window[LAST]
        if poll(stop_flag) or not (is_listed or _move_window(window, block, indices, m, n, d)):
            return False
        starts = window + WINDOW_FIELDS - window[FIRST]
        for i in range(block, block_end):
            if not is_cached:
                upcoming = recast(panel + starts[i + ahead], np.uint8)
                for byte in range(0, panel_bytes, LINE_BYTES):
                    prefetch_far(upcoming + byte)
                prefetch_far(upcoming + panel_bytes - 1)
            if starts[i] < 0:
                count -= 1
                continue
            if lanes < NARROW:
                items = load_tail(panel + starts[i], lanes, d, address(table + n * d))
            else:
                items = load(panel + starts[i], lanes)
            row = widen(widen_deinterleaved(items))
            if pooling == Pooling.MAX:
                total = select((row <= total) | (total != total), total, row)
            elif address(weights):
                total += row * weights[i]
            else:
                total += row
    if not count:
        total = splat(weights, lanes, 0)
    elif pooling == Pooling.MEAN:
        total /= count
    if lanes < NARROW:
        store_tail(out + column, interleave(narrow(total, out)), lanes, d)
    else:
        store(out + column, interleave(narrow(total, out)))
    return True
