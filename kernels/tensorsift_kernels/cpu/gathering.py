"""`gather`, `gather_elements` and `put_rows`.

Indices are turned into byte offsets a batch at a time, which also checks them, and one loop then moves rows
of any length from those offsets while it prefetches later ones. An index out of bounds reads row 0 and sets a
flag; only then does a second pass find it, or write the fill.
"""

import numpy as np

from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS, Ptr, T
from tensorsift_kernels.cpu.copying import copy, in_reading_order
from tensorsift_kernels.cpu.cpu import Cpu
from tensorsift_kernels.cpu.cursor import (
    CURSOR_SIZE,
    OFFSET,
    PITCH,
    STEP,
    Cursor,
    Layout,
    advance,
    layout_of,
    next_block,
    read,
    seek,
)
from tensorsift_kernels.cpu.kernel import inline, kernel, routine
from tensorsift_kernels.cpu.positions import Indices, check_indices, resolve
from tensorsift_kernels.cpu.runs import Bytes, copy_run, copy_short, drain, fill_run, repeated, skew
from tensorsift_kernels.cpu.sharing import Work, parts, share
from tensorsift_kernels.cpu.simd import LINE_BYTES, fence, load, prefetch, stack, store
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View

Offsets = Ptr[np.int64]
#: What to prefetch while each row of a batch is moved: a base, and an offset from it for each row.
Hints = tuple[Bytes, Offsets]

BATCH_ROWS = 1024
BATCH_BYTES = 8 << 10
STAGE_BYTES = LINE_BYTES + BATCH_BYTES
LONG_ROW_BYTES = 4 << 10  # From here up, the processor's own prefetching covers most of a row.
AHEAD_ROWS = 64  # How far prefetching runs ahead, in rows or in bytes, whichever is nearer.
AHEAD_BYTES = 4 << 10
REUSED_INDICES = 4096  # The offsets of up to this many indices are computed once, for every slab.
TABLE_ROWS = REUSED_INDICES + BATCH_ROWS + AHEAD_ROWS
SWEPT_SLAB_BYTES = 256 << 10  # Two slabs of this size fit in the second-level cache.


@inline
def _prefetch_run(x: Bytes, nbytes: int) -> None:
    for at in range(0, nbytes, LINE_BYTES):
        prefetch(x + at)
    prefetch(x + nbytes - 1)


@inline
def _move_words(out: Bytes, x: Bytes, offsets: Offsets, hints: Hints, count: int, size: int) -> None:
    for row in range(count):
        prefetch(hints[0] + hints[1][row])
        store(out + row * size, load(x + offsets[row], size))


@routine
def _move_rows(
    out: Bytes, x: Bytes, offsets: Offsets, hints: Hints, count: int, row_bytes: int, streaming: bool
) -> None:
    if row_bytes == 1:
        _move_words(out, x, offsets, hints, count, 1)
    elif row_bytes == 2:
        _move_words(out, x, offsets, hints, count, 2)
    elif row_bytes == 4:
        _move_words(out, x, offsets, hints, count, 4)
    elif row_bytes == 8:
        _move_words(out, x, offsets, hints, count, 8)
    elif row_bytes < LINE_BYTES:
        for row in range(count):
            prefetch(hints[0] + hints[1][row])
            prefetch(hints[0] + hints[1][row] + row_bytes - 1)
            copy_short(out + row * row_bytes, x + offsets[row], row_bytes)
    else:
        for row in range(count):
            _prefetch_run(hints[0] + hints[1][row], row_bytes)
            copy_run(out + row * row_bytes, x + offsets[row], row_bytes, streaming)


@routine
def _to_offsets(indices: Indices, count: int, extent: int, stride: int, offsets: Offsets) -> bool:
    """Fill in the offsets, and return whether any index is out of bounds."""
    any_bad = False
    for i in range(count):
        index, is_bad = resolve(indices[i], extent)
        offsets[i] = index * stride
        any_bad |= is_bad
    return any_bad


@kernel()
def _gather(
    work: Work,
    x: Bytes,
    outer: int,
    n: int,
    row_bytes: int,
    indices: Indices,
    m: int,
    out: Bytes,
    streaming: bool,
) -> bool:
    """Gather rows from each of the `outer` slabs of `x`. The unit of work is a row of the output."""
    table, sweep = stack(indices, TABLE_ROWS), stack(indices, BATCH_ROWS)
    stage = stack(x, STAGE_BYTES) + LINE_BYTES
    slab_bytes, any_bad = n * row_bytes, False
    batch, ahead = min(BATCH_ROWS, BATCH_BYTES // row_bytes), min(AHEAD_ROWS, AHEAD_BYTES // row_bytes)
    # A table that runs on into the following slabs lets a batch cross them, however few the indices.
    reuses = outer > 1 and m <= REUSED_INDICES
    if reuses:
        any_bad = _to_offsets(indices, m, n, row_bytes, table)
        for row in range(m, min(m + batch, outer * m) + ahead):
            table[row] = table[row - m] + slab_bytes
    # If most lines of a slab are wanted, it is faster to prefetch all of the next slab, in order.
    sweeps = outer > 1 and slab_bytes <= min(SWEPT_SLAB_BYTES, m * max(row_bytes, LINE_BYTES))
    if sweeps:
        step = slab_bytes // m
        for row in range(min(batch, outer * m)):
            sweep[row] = row * step
    stages = streaming and (row_bytes % LINE_BYTES != 0 or skew(out) != 0)
    for start, stop in parts(work):
        row = start
        while row < stop:
            slab, first = divmod(row, m)
            source, count, offsets = x + slab * slab_bytes, min(batch, stop - row), table + first
            if not reuses:
                count, offsets = min(count, m - first), table
                known = min(count + ahead, m - first)
                any_bad |= _to_offsets(indices + first, known, n, row_bytes, table)
                for unknown in range(known, count + ahead):
                    table[unknown] = 0
            hints = source, offsets + ahead
            if sweeps:
                hints = source + max(slab_bytes, AHEAD_BYTES) + first * slab_bytes // m, sweep
            target = stage if stages else out + row * row_bytes
            _move_rows(target, source, offsets, hints, count, row_bytes, streaming and not stages)
            if stages:
                sent, final = (row - start) * row_bytes, row + count == stop
                drain(out + start * row_bytes, sent, stage, count * row_bytes, final, streaming)
            row += count
    fence()
    return any_bad


@kernel()
def _gather_long(
    work: Work, x: Bytes, n: int, row_bytes: int, indices: Indices, m: int, out: Bytes, streaming: bool
) -> bool:
    """The unit of work is a byte of the output, so that threads can share even one row."""
    any_bad = False
    for start, stop in parts(work):
        at = start
        while at < stop:
            row, column = divmod(at, row_bytes)
            index, is_bad = resolve(indices[row % m], n)
            following = (row + 1) // m * n + resolve(indices[(row + 1) % m], n)[0]
            _prefetch_run(x + following * row_bytes, LONG_ROW_BYTES // 4)
            nbytes = min(row_bytes - column, stop - at)
            copy_run(out + at, x + (row // m * n + index) * row_bytes + column, nbytes, streaming)
            any_bad |= is_bad
            at += nbytes
    fence()
    return any_bad


@kernel(T=WORDS)
def _fill_missing(
    work: Work, fill: Ptr[T], n: int, row_bytes: int, indices: Indices, m: int, out: Bytes
) -> None:
    line = repeated(fill)
    for start, stop in parts(work):
        i = start % m
        for row in range(start, stop):
            if resolve(indices[i], n)[1]:
                fill_run(out + row * row_bytes, line, row_bytes, False)
            i = i + 1 if i + 1 < m else 0


def gather(cpu: Cpu, launch: Launch, x: View, indices: View, out: View, fill: View | None = None) -> None:
    (outer, n, inner), m = x.shape, indices.size
    if not (x.size and m):
        if fill is None:
            return check_indices(cpu, launch, indices, n)
        return copy(cpu, launch, fill.restrided(out.shape, (0, 0, 0)), out)
    rows, row_bytes, nbytes = outer * m, inner * x.element.size, out.nbytes
    traffic = nbytes + rows * max(row_bytes, min(LINE_BYTES, n * row_bytes // m + 8))
    args = n, row_bytes, indices, m, out
    streaming = nbytes >= cpu.stream_bytes
    if row_bytes < LONG_ROW_BYTES:
        bad = share(cpu, launch, cpu.load(_gather, launch), (x, outer, *args, streaming), rows, traffic)
    else:
        function = cpu.load(_gather_long, launch)
        bad = share(cpu, launch, function, (x, *args, streaming), nbytes, traffic, LINE_BYTES)
    if any(bad):
        if fill is None:
            return check_indices(cpu, launch, indices, n)
        function = cpu.load(_fill_missing, launch, WORD_OF_SIZE[x.element.size])
        share(cpu, launch, function, (fill, *args), rows, traffic)


@inline
def _add_places(cursor: Cursor, count: int, size: int, offsets: Offsets) -> None:
    """Add the byte offsets of the cursor's next `count` elements."""
    pitch, step = cursor[PITCH] * size, cursor[STEP] * size
    while count:
        rows, columns = next_block(cursor, count)
        corner = cursor[OFFSET] * size
        for row in range(rows):
            for column in range(columns):
                offsets[row * columns + column] += corner + row * pitch + column * step
        advance(cursor, rows, columns)
        offsets += rows * columns
        count -= rows * columns


@kernel()
def _gather_elements(
    work: Work,
    x: Bytes,
    places: Layout,
    size: int,
    extent: int,
    stride: int,
    indices: Indices,
    indices_layout: Layout,
    out: Bytes,
) -> bool:
    """`places` walks `x` in the shape of the output, standing still along the indexed axis."""
    in_x, in_indices = stack(indices, CURSOR_SIZE), stack(indices, CURSOR_SIZE)
    stage, offsets = stack(indices, BATCH_ROWS), stack(indices, TABLE_ROWS)
    any_bad = False
    for start, stop in parts(work):
        seek(in_x, places, start)
        seek(in_indices, indices_layout, start)
        for at in range(start, stop, BATCH_ROWS):
            count = min(BATCH_ROWS, stop - at)
            any_bad |= _to_offsets(
                read(indices, in_indices, count, stage), count, extent, stride * size, offsets
            )
            _add_places(in_x, count, size, offsets)
            for unknown in range(count, count + AHEAD_ROWS):
                offsets[unknown] = 0
            _move_rows(out + at * size, x, offsets, (x, offsets + AHEAD_ROWS), count, size, False)
    return any_bad


def gather_elements(cpu: Cpu, launch: Launch, x: View, indices: View, axis: int, out: View) -> None:
    extent = x.shape[axis]
    if x.size and out.size:
        indices = in_reading_order(cpu, launch, indices)
        places = x.restrided(out.shape, (*x.strides[:axis], 0, *x.strides[axis + 1 :]))
        args = x, layout_of(places), x.element.size, extent, x.strides[axis], indices, layout_of(indices), out
        traffic = indices.nbytes + out.nbytes + min(x.nbytes, out.size * LINE_BYTES)
        if not any(share(cpu, launch, cpu.load(_gather_elements, launch), args, out.size, traffic)):
            return
    check_indices(cpu, launch, indices, extent)


@kernel()
def _put_rows(work: Work, x: Bytes, positions: Indices, m: int, rows: Bytes, row_bytes: int) -> None:
    ahead, wanted = max(1, min(AHEAD_ROWS, AHEAD_BYTES // row_bytes)), min(row_bytes, AHEAD_BYTES)
    for start, stop in parts(work):
        for row in range(start, stop):
            _prefetch_run(x + positions[min(row + ahead, m - 1)] * row_bytes, wanted)
            copy_run(x + positions[row] * row_bytes, rows + row * row_bytes, row_bytes, False)


def put_rows(cpu: Cpu, launch: Launch, x: View, positions: View, rows: View) -> None:
    if rows.size:
        m, row_bytes = positions.size, x.shape[1] * x.element.size
        args = x, positions, m, rows, row_bytes
        share(cpu, launch, cpu.load(_put_rows, launch), args, m, m * (2 * row_bytes + LINE_BYTES))
