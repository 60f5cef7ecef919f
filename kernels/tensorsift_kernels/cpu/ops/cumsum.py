"""`cumsum`.

Each sum adds its terms strictly in order, so it does not depend on the threads, and terms that are not
negative never lower it. Threads share out the rows or the columns. A long axis runs a *segment* at a time,
with its totals carried from one to the next, so that a launch can be paused.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS, Ptr, T, U
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, int64s, kernel, unpack
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.floats import FLOATS, float_type
from tensorsift_kernels.cpu.simd.partial import load_tail, store_tail
from tensorsift_kernels.cpu.simd.prefetch import AHEAD_BYTES, prefetch_far, read_ahead, write_ahead
from tensorsift_kernels.cpu.simd.sums import lift_floats, lift_integers, round_sums
from tensorsift_kernels.cpu.simd.vector import (
    LINE_BYTES,
    Vec,
    address,
    fence,
    item_bytes,
    load,
    splat,
    stack,
    store,
    stream,
)
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import INT64, View

LANES = 8
BATCH = 32  # The items of a row that are converted at a time. The next batch's conversion overlaps its sums.
SHORT_ROW = 16
WIDTH = 1024  # The most columns in a tile.
BLOCK_ROWS = 4  # The rows that are added in registers, between updates of the totals.
_TOTALS = WIDTH + LANES


class _Segment(NamedTuple):
    n: int
    inner: int
    #: The segment's first row and its length.
    first: int
    rows: int
    tiles: int
    size: int
    #: Whether rows are written with non-temporal stores.
    streaming: int


def cumsum(cpu: Cpu, launch: Launch, x: View, out: View) -> None:
    if not x.size:
        return
    (outer, n, inner), dtype = x.shape, x.dtype
    tiles, row_bytes = -(-inner // WIDTH), dtype.size + out.dtype.size
    rows = max(WIDTH, cpu.part_bytes // (min(inner, WIDTH) * row_bytes))
    carried = None
    if n > rows:
        counters.count("cpu.cumsum.segments")
        carried = launch.alloc.empty(INT64, (outer, inner))
    if streaming := inner == 1 and out.nbytes >= cpu.stream_bytes:
        counters.count("cpu.cumsum.streaming")
    multiple = BATCH if inner == 1 and n < SHORT_ROW else 1  # Parts then start on a cache line.
    if dtype.is_float:
        function = cpu.load(_accumulate_floats, launch, float_type(dtype))
    else:
        function = cpu.load(_accumulate_integers, launch, WORD_OF_SIZE[dtype.size])
    for first in range(0, n, rows):
        launch.pause()
        segment = _Segment(n, inner, first, min(rows, n - first), tiles, x.size, streaming)
        args = x, int64s(segment), dtype.kind, carried, out
        traffic = outer * segment.rows * inner * row_bytes
        parallel_for(cpu, launch, function, args, outer * tiles, traffic, multiple)


@kernel(T=FLOATS)
def _accumulate_floats(
    work: Work, x: Ptr[T], segment: Ptr[np.int64], kind: int, carried: Ptr[np.float64], out: Ptr[T]
) -> None:
    _accumulate(work, x, unpack(segment, _Segment), kind, carried, -0.0, out, lift_floats, round_sums)


@kernel(T=WORDS)
def _accumulate_integers(
    work: Work, x: Ptr[T], segment: Ptr[np.int64], kind: int, carried: Ptr[np.int64], out: Ptr[np.int64]
) -> None:
    _accumulate(work, x, unpack(segment, _Segment), kind, carried, 0, out, lift_integers, _unchanged)


@inline
def _unchanged(totals: Vec, _: Ptr[T]) -> Vec:
    return totals


@inline
def _accumulate(
    work: Work,
    x: Ptr[T],
    segment: _Segment,
    kind: int,
    carried: Ptr[Any],
    nothing: Any,
    out: Ptr[U],
    lift: Callable[[Vec, int], Vec],
    finish: Callable[[Vec, Ptr[U]], Vec],
) -> None:
    """The unit of work is one tile of one slab. `carried` is null if the segment is the whole axis."""
    n, inner, first, rows, tiles, size, streaming = segment
    totals, end = stack(carried, _TOTALS), address(x + size)
    for start, stop in parts(work):
        (slab, tile), unit = divmod(start, tiles), start
        while unit < stop:
            column = tile * WIDTH
            width, at = min(WIDTH, inner - column), (slab * n + first) * inner + column
            for i in range(0, width, LANES):
                store(totals + i, splat(totals, LANES, nothing))
            for i in range(width if first else 0):
                totals[i] = carried[slab * inner + column + i]
            units = stop - unit if inner == 1 and rows == n else 1
            if inner == 1 and n < SHORT_ROW:
                _add_along_short_rows(
                    x + at, (units, n), kind, end, totals, out + at, streaming, lift, finish
                )
            elif inner == 1:
                _add_along_rows(
                    x + at, (units, rows), kind, end, totals, nothing, out + at, streaming, lift, finish
                )
            elif inner <= LANES:
                _add_down_narrow_columns(x + at, rows, inner, kind, end, totals, out + at, lift, finish)
            else:
                # Lanes may run past a row while they fall on later rows that this thread has yet to write.
                own = 0 if tiles > 1 else (stop - unit) * n * inner if rows == n else rows * inner
                _add_down_columns(
                    x + at, (rows, width, inner, own), kind, end, totals, out + at, lift, finish
                )
            for i in range(width if address(carried) else 0):
                carried[slab * inner + column + i] = totals[i]
            unit += units
            slab, tile = (slab + units, 0) if tile + 1 == tiles else (slab, tile + 1)
    fence()


@inline
def _write_batch(out: Ptr[U], sums: Vec, count: int, streaming: int) -> None:
    if streaming and count >= BATCH and not address(out) % LINE_BYTES:
        stream(out, sums)
    else:
        write_ahead(out, BATCH)
        store_tail(out, sums, BATCH, count)


@inline
def _add_along_rows(
    x: Ptr[T],
    extents: tuple[int, int],
    kind: int,
    end: int,
    totals: Ptr[Any],
    nothing: Any,
    out: Ptr[U],
    streaming: int,
    lift: Any,
    finish: Any,
) -> None:
    """Run through consecutive rows of `n` items. The first starts from `totals[0]`, where the last ends."""
    rows, n = extents
    batch, total, left = stack(totals, BATCH), totals[0], n
    for at in range(0, rows * n, BATCH):
        count = min(BATCH, rows * n - at)
        read_ahead(x + at, BATCH)
        store(batch, lift(load_tail(x + at, BATCH, count, end), kind))
        if not left:
            total, left = nothing, n
        if left >= BATCH:
            for i in range(BATCH):
                total += batch[i]
                batch[i] = total
            left -= BATCH
        else:
            for i in range(count):
                if not left:
                    total, left = nothing, n
                total += batch[i]
                batch[i] = total
                left -= 1
        _write_batch(out + at, finish(load(batch, BATCH), out), count, streaming)
    totals[0] = total


@inline
def _add_along_short_rows(
    x: Ptr[T],
    extents: tuple[int, int],
    kind: int,
    end: int,
    batch: Ptr[Any],
    out: Ptr[U],
    streaming: int,
    lift: Any,
    finish: Any,
) -> None:
    """Take `BATCH` rows at a time, a column at a time, so that no addition waits for the one before."""
    rows, n = extents
    for first in range(0, rows, BATCH):
        at, count = first * n, min(BATCH, rows - first) * n
        for i in range(0, count, BATCH):
            read_ahead(x + (at + i), BATCH)
            store(batch + i, lift(load_tail(x + (at + i), BATCH, count - i, end), kind))
        for column in range(1, n):
            for row in range(BATCH):
                batch[row * n + column] += batch[row * n + column - 1]
        for i in range(0, count, BATCH):
            _write_batch(out + (at + i), finish(load(batch + i, BATCH), out), count - i, streaming)


@inline
def _add_down_narrow_columns(
    x: Ptr[T],
    rows: int,
    width: int,
    kind: int,
    end: int,
    totals: Ptr[Any],
    out: Ptr[U],
    lift: Any,
    finish: Any,
) -> None:
    """The totals stay in a register. Their values after each row are then converted in whole vectors."""
    total = load(totals, LANES)
    for first in range(0, rows, BATCH):
        at, count = first * width, min(BATCH, rows - first) * width
        for row in range(min(BATCH, rows - first)):
            total += lift(load_tail(x + (at + row * width), LANES, width, end), kind)
            store(totals + row * width, total)
        for i in range(0, count, BATCH):
            read_ahead(x + (at + count + i), BATCH)
            write_ahead(out + (at + i), BATCH)
            store_tail(out + (at + i), finish(load(totals + i, BATCH), out), BATCH, count - i)
    store(totals, total)


@inline
def _add_down_columns(
    x: Ptr[T],
    shape: tuple[int, int, int, int],
    kind: int,
    end: int,
    totals: Ptr[Any],
    out: Ptr[U],
    lift: Any,
    finish: Any,
) -> None:
    """The first `own` items of `out` are this thread's to write, in any order."""
    rows, width, pitch, own = shape
    ahead = (
        BLOCK_ROWS * pitch if rows > BLOCK_ROWS else AHEAD_BYTES // item_bytes(x)
    )  # The next block or tile.
    for block in range(0, rows, BLOCK_ROWS):
        # The last vector goes first, so that the others overwrite what it spills into the next row.
        last = (width - 1) // LANES * LANES
        for turn in range(0, width, LANES):
            column = turn - LANES if turn else last
            total = load(totals + column, LANES)
            for row in range(block, min(block + BLOCK_ROWS, rows)):
                at = row * pitch + column
                prefetch_far(x + (at + ahead))
                total += lift(load_tail(x + at, LANES, width - column, end), kind)
                store_tail(
                    out + at, finish(total, out), LANES, LANES if at + LANES <= own else width - column
                )
            store(totals + column, total)
