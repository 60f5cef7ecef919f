"""`reduce`.

Elements are *lifted* to totals: float64, int64, or the keys of an extreme. One set of loops combines any of
them. A row is reduced across the lanes of a vector, and columns are reduced lane by lane.

A long axis is split into *partial* results by the shape alone, so that a sum does not depend on the threads.
A second pass reduces those.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS, Ptr, T, U
from tensorsift_kernels.cpu.ops.elementwise.interpreter import cast
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, int64s, kernel, unpack
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.floats import FLOATS, float_type, sum_lanes
from tensorsift_kernels.cpu.simd.partial import load_tail, store_tail
from tensorsift_kernels.cpu.simd.prefetch import gather, prefetch_lines, read_ahead
from tensorsift_kernels.cpu.simd.scalar import min_value
from tensorsift_kernels.cpu.simd.sums import lift_floats, lift_integers, round_sums
from tensorsift_kernels.cpu.simd.vector import (
    Vec,
    address,
    iota,
    item_bytes,
    lane_count,
    largest_lane,
    load,
    maximum,
    per_line,
    recast,
    select,
    splat,
    stack,
    store,
    to_bits,
)
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.reduction import Keys, Reduction, keys_of
from tensorsift_kernels.view import FLOAT64, View

LANES = 16  # This fixes the order of a float sum, so it must not follow the host's vector width.
PARTIAL_ITEMS = 64 << 10
MIN_PARTIAL_ROWS = 128  # Partial results then add little to the traffic.
WIDTH = 2048  # The most columns that are reduced at a time. Their totals stay in the first-level cache.
BLOCK_ROWS = 8  # The rows that are combined in registers, between updates of the totals.
# Narrow rows are joined end to end into rows of up to this width, which fill their vectors.
JOINED_WIDTH, MIN_JOINED_ROWS = 256, 8
SHORT_ROW = 10  # Combining the lanes of a vector takes as long as gathering this many items.
# A long row is read at several places at once, which keeps more cache misses in flight. Shorter rows, which
# have one partial result each, are read two at a time.
STREAMS, LONG_ROW_BYTES = 4, PARTIAL_ITEMS
# For the same reason, a block of rows is spread over its partial result, if each stream is then this long.
MIN_STREAM_BYTES = 4 << 10
CHECKED_ITEMS = 1024  # How often the answer for a long row is checked for being final.
_AHEAD_BYTES = 768
_TOTALS = WIDTH + 64


class _Shape(NamedTuple):
    n: int
    inner: int
    #: The rows in one partial result, how many of those there are, and how many tiles of `WIDTH` columns.
    rows: int
    partials: int
    tiles: int
    joined: int
    size: int


def reduce(cpu: Cpu, launch: Launch, reduction: Reduction, x: View, out: View) -> None:
    (outer, n, inner), dtype = x.shape, x.dtype
    rows = max(MIN_PARTIAL_ROWS, PARTIAL_ITEMS // inner)
    partials, tiles, joined = -(-n // rows), -(-inner // WIDTH), max(1, JOINED_WIDTH // inner)
    target = out
    if partials > 1:
        counters.count("cpu.reduce.partial_results")
        is_wide = reduction is Reduction.SUM and dtype.is_float
        target = launch.alloc.empty(FLOAT64 if is_wide else out.dtype, (outer, partials, inner))
    if reduction is not Reduction.SUM:
        function = cpu.load(_find_extremes, launch, WORD_OF_SIZE[dtype.size])
        setting: Any = int64s(keys_of(reduction, dtype))
    elif dtype.is_float:
        function, setting = cpu.load(_sum_floats, launch, float_type(dtype)), target.dtype == FLOAT64
    else:
        function, setting = cpu.load(_sum_integers, launch, WORD_OF_SIZE[dtype.size]), dtype.kind
    args = x, int64s(_Shape(n, inner, rows, partials, tiles, joined, x.size)), setting, target
    parallel_for(cpu, launch, function, args, outer * partials * tiles, x.nbytes + target.nbytes)
    if partials > 1 and target.dtype == out.dtype:
        reduce(cpu, launch, reduction, target, out)
    elif partials > 1:
        reduce(cpu, launch, reduction, target, totals := launch.alloc.empty(FLOAT64, out.shape))
        cast(cpu, launch, totals, out)


@kernel(T=FLOATS)
def _sum_floats(work: Work, x: Ptr[T], shape: Ptr[np.int64], is_wide: bool, out: Ptr[T]) -> None:
    """`out` holds float64 if `is_wide`."""
    empty, size = splat(np.float64, LANES, 0), unpack(shape, _Shape)
    _reduce(work, x, size, empty, is_wide, out, lift_floats, _add, _add_lanes, _never, _write_floats)


@kernel(T=WORDS)
def _sum_integers(work: Work, x: Ptr[T], shape: Ptr[np.int64], kind: int, out: Ptr[np.int64]) -> None:
    empty, size = splat(out, LANES, 0), unpack(shape, _Shape)
    _reduce(work, x, size, empty, kind, out, lift_integers, _add, _add_lanes, _never, _write_integers)


@kernel(T=WORDS)
def _find_extremes(work: Work, x: Ptr[T], shape: Ptr[np.int64], table: Ptr[np.int64], out: Ptr[T]) -> None:
    empty, size, keys = splat(x, per_line(x), min_value(x)), unpack(shape, _Shape), unpack(table, Keys)
    _reduce(work, x, size, empty, keys, out, _to_keys, _higher, _highest_lane, _is_decided, _write_extremes)


@inline
def _reduce(
    work: Work,
    x: Ptr[T],
    shape: _Shape,
    empty: Vec,
    settings: Any,
    out: Ptr[U],
    lift: Callable[[Vec, Any], Vec],
    combine: Callable[[Vec, Vec], Vec],
    combine_lanes: Callable[[Vec], Any],
    is_final: Callable[[Vec, Any], bool],
    write: Callable[[Vec, Any, Ptr[U], int, int], None],
) -> None:
    """The unit of work is one partial result of one tile. `empty` has the totals of no elements."""
    totals, lanes, end = stack(empty, _TOTALS), lane_count(empty), address(x + shape.size)
    n, inner = shape.n, shape.inner
    for start, stop in parts(work):
        (slab, partial), tile = divmod(start // shape.tiles, shape.partials), start % shape.tiles
        unit = start
        while unit < stop:
            if inner == 1 and n < SHORT_ROW:
                at, count = unit, min(WIDTH, stop - unit)
                _reduce_short_rows(x + unit * n, (count, n), totals, empty, settings, lift, combine)
                unit += count
            elif inner == 1 and n * item_bytes(x) < LONG_ROW_BYTES:
                at, count = unit, min(WIDTH, stop - unit)
                for row in range(count - count // 2):
                    other = row + count // 2
                    pair = x + (unit + row) * n, x + (unit + other) * n
                    found, also = _reduce_two_rows(pair, n, end, empty, settings, lift, combine)
                    totals[row], totals[other] = combine_lanes(found), combine_lanes(also)
                unit += count
            elif inner == 1:
                at, count = unit, min(WIDTH, stop - unit)
                for i in range(count):
                    first = partial * shape.rows
                    row, length = x + (slab * n + first), min(shape.rows, n - first)
                    found = _reduce_long_row(row, length, end, empty, settings, lift, combine, is_final)
                    totals[i] = combine_lanes(found)
                    slab, partial = (slab + 1, 0) if partial + 1 == shape.partials else (slab, partial + 1)
                unit += count
            elif n <= BLOCK_ROWS and inner >= JOINED_WIDTH:
                slab, tile = divmod(unit, shape.tiles)
                column, count = tile * WIDTH, 0  # It leaves no totals to be written.
                at, corner = slab * inner + column, x + (slab * n * inner + column)
                for i in range(0, min(WIDTH, inner - column), lanes):
                    left = inner - column - i
                    found = _reduce_few_rows(
                        corner + i, (n, left), inner, end, empty, settings, lift, combine
                    )
                    write(found, settings, out, at + i, left)
                unit += 1
            else:
                first, column = partial * shape.rows, tile * WIDTH
                at, count = (slab * shape.partials + partial) * inner + column, min(WIDTH, inner - column)
                corner, rows = x + ((slab * n + first) * inner + column), min(shape.rows, n - first)
                _reduce_columns(corner, (rows, count), shape, end, totals, empty, settings, lift, combine)
                unit, tile = unit + 1, tile + 1
                if tile == shape.tiles:
                    tile = 0
                    slab, partial = (slab + 1, 0) if partial + 1 == shape.partials else (slab, partial + 1)
            for i in range(0, count, lanes):
                write(load(totals + i, lanes), settings, out, at + i, count - i)


@inline
def _reduce_short_rows(
    x: Ptr[T], extents: tuple[int, int], totals: Ptr[U], empty: Vec, settings: Any, lift: Any, combine: Any
) -> None:
    """Each lane takes a row. Lanes past the last row repeat it."""
    (rows, n), lanes, offsets = extents, lane_count(empty), stack(np.int64, lane_count(empty))
    for first in range(0, rows, lanes):
        if not first or first + lanes > rows:
            for i in range(lanes):
                offsets[i] = min(i, rows - first - 1) * n
        total, corner = empty, x + first * n
        for column in range(n):
            read_ahead(corner + column * lanes, lanes)
            total = combine(total, lift(gather(corner + column, offsets, lanes), settings))
        store(totals + first, total)


@inline
def _reduce_long_row(
    x: Ptr[T], n: int, end: int, empty: Vec, settings: Any, lift: Any, combine: Any, is_final: Any
) -> Vec:
    total, lanes, ahead = empty, lane_count(empty), _AHEAD_BYTES // item_bytes(x)
    length = n // (STREAMS * lanes) * lanes
    for block in range(0, length, CHECKED_ITEMS):
        for i in range(block, min(block + CHECKED_ITEMS, length), lanes):
            found = empty
            for stream in range(STREAMS):
                prefetch_lines(x + (stream * length + i + ahead), lanes)
                found = combine(found, lift(load(x + (stream * length + i), lanes), settings))
            total = combine(total, found)
        if is_final(total, settings):
            return total
    for i in range(STREAMS * length, n, lanes):
        total = combine(total, _lift_tail(x + i, n - i, end, empty, settings, lift))
    return total


@inline
def _reduce_two_rows(
    rows: tuple[Ptr[T], Ptr[T]], n: int, end: int, empty: Vec, settings: Any, lift: Any, combine: Any
) -> tuple[Vec, Vec]:
    (x, y), first, second, lanes = rows, empty, empty, lane_count(empty)
    whole, ahead = n - n % lanes, _AHEAD_BYTES // item_bytes(x)
    for i in range(0, whole, lanes):
        prefetch_lines(x + (i + ahead), lanes)
        prefetch_lines(y + (i + ahead), lanes)
        first = combine(first, lift(load(x + i, lanes), settings))
        second = combine(second, lift(load(y + i, lanes), settings))
    if whole < n:
        prefetch_lines(x + (whole + ahead), 1)
        prefetch_lines(y + (whole + ahead), 1)
        first = combine(first, _lift_tail(x + whole, n - whole, end, empty, settings, lift))
        second = combine(second, _lift_tail(y + whole, n - whole, end, empty, settings, lift))
    return first, second


@inline
def _lift_tail(x: Ptr[T], count: int, end: int, empty: Vec, settings: Any, lift: Any) -> Vec:
    lanes = lane_count(empty)
    items = lift(load_tail(x, lanes, count, end), settings)
    return select(iota(empty, lanes) < min(count, lanes), items, empty)


@inline
def _reduce_few_rows(
    x: Ptr[T],
    extents: tuple[int, int],
    pitch: int,
    end: int,
    empty: Vec,
    settings: Any,
    lift: Any,
    combine: Any,
) -> Vec:
    """One vector of columns, whose totals then go straight to the output."""
    (rows, width), total, lanes = extents, empty, lane_count(empty)
    for row in range(rows):
        total = combine(total, lift(load_tail(x + row * pitch, lanes, width, end), settings))
    return total


@inline
def _reduce_columns(
    x: Ptr[T],
    extents: tuple[int, int],
    shape: _Shape,
    end: int,
    totals: Ptr[U],
    empty: Vec,
    settings: Any,
    lift: Any,
    combine: Any,
) -> None:
    """Fill `totals` for some rows and columns. Lanes past the last column hold nothing of use."""
    (rows, width), lanes, joined, done = extents, lane_count(empty), shape.joined, 0
    if joined == 1 or rows < MIN_JOINED_ROWS * joined:
        joined = 1
    while done < rows:  # The joined rows, and then those that are left over.
        count, pitch = (rows - done) // joined, shape.inner * joined
        # A block's rows lie `spacing` apart. An odd one keeps them out of each other's sets of the cache.
        spacing = (count // BLOCK_ROWS - 1) | 1
        if width < shape.inner or spacing * pitch * item_bytes(x) < MIN_STREAM_BYTES:
            spacing = 1
        block = 0
        while block < count:
            is_spaced = spacing > 1 and block < spacing * BLOCK_ROWS
            step, first = (spacing * pitch, block // BLOCK_ROWS) if is_spaced else (pitch, block)
            height, corner = min(BLOCK_ROWS, count - block), x + (done * shape.inner + first * pitch)
            ahead = _AHEAD_BYTES // item_bytes(x) if is_spaced else BLOCK_ROWS * pitch
            is_whole = (
                height == BLOCK_ROWS and address(corner + ((BLOCK_ROWS - 1) * step + pitch + lanes)) <= end
            )
            for i in range(0, width * joined, lanes):
                total, items = load(totals + i, lanes) if done or block else empty, corner + i
                for row in range(BLOCK_ROWS if is_whole else 0):
                    prefetch_lines(items + (row * step + ahead), lanes)
                    total = combine(total, lift(load(items + row * step, lanes), settings))
                for row in range(0 if is_whole else height):
                    read_ahead(items + row * step, lanes)
                    last = load_tail(items + row * step, lanes, width * joined - i, end)
                    total = combine(total, lift(last, settings))
                store(totals + i, total)
            block += BLOCK_ROWS
        for column in range(width if joined > 1 else 0):
            folded = load(totals + column, 1)
            for row in range(1, joined):
                folded = combine(folded, load(totals + (row * width + column), 1))
            store(totals + column, folded)
        done, joined = done + count * joined, 1


@inline
def _add(x: Vec, y: Vec) -> Vec:
    return x + y


@inline
def _add_lanes(x: Vec) -> Any:
    return sum_lanes(x)


@inline
def _never(total: Vec, settings: Any) -> bool:
    return False


@inline
def _write_floats(totals: Vec, is_wide: bool, out: Ptr[T], at: int, count: int) -> None:
    if is_wide:
        doubles = recast(out, np.float64)
        store_tail(doubles + at, round_sums(totals, doubles), LANES, count)
    else:
        store_tail(out + at, round_sums(totals, out), LANES, count)


@inline
def _write_integers(totals: Vec, kind: int, out: Ptr[np.int64], at: int, count: int) -> None:
    store_tail(out + at, totals, LANES, count)


@inline
def _to_keys(words: Vec, keys: Keys) -> Vec:
    if item_bytes(words) == 1 or keys.if_negative == keys.if_positive:
        return words ^ keys.if_positive
    masks = select(words < 0, keys.if_negative, splat(words, lane_count(words), keys.if_positive))
    return (words ^ masks) - keys.offset


@inline
def _higher(x: Vec, y: Vec) -> Vec:
    return maximum(x, y)


@inline
def _highest_lane(x: Vec) -> Any:
    return largest_lane(x)


@inline
def _is_decided(total: Vec, keys: Keys) -> bool:
    return bool(to_bits(total > keys.decided))


@inline
def _write_extremes(totals: Vec, keys: Keys, out: Ptr[T], at: int, count: int) -> None:
    masked = totals + keys.offset
    words = select(masked ^ keys.if_positive < 0, masked ^ keys.if_negative, masked ^ keys.if_positive)
    store_tail(out + at, select(totals > keys.ceiling, keys.nan, words), per_line(out), count)
