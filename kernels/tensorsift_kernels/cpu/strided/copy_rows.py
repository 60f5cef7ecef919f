"""Gathers a batch of short rows from scattered offsets into contiguous memory, with prefetching.

The hardware cannot predict scattered reads, so there are two kinds of software prefetch. If most lines of the
source will be read, a *sweep* prefetches it sequentially, ahead of the reads. Otherwise later rows are
prefetched by their offsets. A large source may need both: the sweep brings it only as far as the shared
cache.
"""

from typing import NamedTuple

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cpu.runtime.kernel import inline, inline_or_python, routine
from tensorsift_kernels.cpu.simd.prefetch import gather_line, prefetch_far, write_ahead
from tensorsift_kernels.cpu.simd.vector import LINE_BYTES, item_bytes, load, per_line, recast, store, stream
from tensorsift_kernels.cpu.strided.memcpy import Bytes, copy_run, copy_short, line_offset, store_line

Offsets = Ptr[np.int64]

AHEAD_ROWS = 64  # How far prefetching by offset runs ahead, in rows or in bytes, whichever is nearer.
AHEAD_BYTES = 16 << 10
MIN_LEAD_BYTES = 4 << 10
# Two *slabs*, the ranges that indices select from, of this size fit in the second-level cache.
NEAR_BYTES = 256 << 10
SWEPT_BYTES = 8 << 20  # Two slabs of this size fit in the third-level cache.


class PrefetchHints(NamedTuple):
    """What to prefetch during one batch."""

    ahead: int  #: The distance in rows for prefetching by offset, or 0 for none.
    sweep: Bytes  #: Where the sweep starts. It advances `sweep_rate` bytes for each row.
    sweep_rate: int
    indices: Ptr[np.int64]  #: Upcoming indices, of which one is prefetched for each row.


def choose_prefetch(slabs: int, slab_bytes: int, reads: int, row_bytes: int) -> tuple[int, int, float]:
    """`PrefetchHints.ahead`, the sweep's lead in bytes, and its rate, for `reads` rows from each slab."""
    sweeps = slabs > 1 and slab_bytes <= min(SWEPT_BYTES, reads * max(row_bytes, LINE_BYTES))
    # A slab whose every line is read dozens of times need not share the cache with the next.
    near_bytes = 2 * NEAR_BYTES if reads >= slab_bytes else NEAR_BYTES
    is_near = slab_bytes <= near_bytes and (sweeps or slabs == 1)
    ahead = 0 if is_near else min(AHEAD_ROWS, AHEAD_BYTES // row_bytes)
    return ahead, max(slab_bytes, MIN_LEAD_BYTES), slab_bytes / reads if sweeps else 0.0


@inline
def prefetch_run(x: Bytes, nbytes: int) -> None:
    for at in range(0, nbytes, LINE_BYTES):
        prefetch_far(x + at)
    prefetch_far(x + nbytes - 1)


@inline
def _prefetch_sweep(hints: PrefetchHints, row: int, rows: int) -> None:
    for at in range(row * hints.sweep_rate, (row + rows) * hints.sweep_rate, LINE_BYTES):
        prefetch_far(hints.sweep + at)


@inline
def _move_words(
    out: Ptr[T], x: Bytes, offsets: Offsets, count: int, hints: PrefetchHints, streaming: bool
) -> None:
    lanes = per_line(out)
    head = min(count, -line_offset(out) % lanes)
    tail = count - (count - head) % lanes
    for row in range(head, tail, lanes):
        _prefetch_sweep(hints, row, lanes)
        for lane in range(0, lanes, per_line(offsets)):
            prefetch_far(hints.indices + row + lane)
        if hints.ahead:
            for lane in range(lanes):
                prefetch_far(x + offsets[row + hints.ahead + lane])
        store_line(out + row, gather_line(x, offsets + row, out), streaming)
    for leftover in range(head + count - tail):
        row = leftover if leftover < head else leftover - head + tail
        store(recast(out + row, x), load(x + offsets[row], item_bytes(out)))


@inline_or_python
def is_word(row_bytes: int) -> bool:
    return row_bytes <= 8 and not row_bytes & row_bytes - 1


@routine
def move_words(
    out: Bytes, x: Bytes, offsets: Offsets, count: int, size: int, hints: PrefetchHints, streaming: bool
) -> None:
    """Move rows of 1, 2, 4 or 8 bytes. With `streaming`, `out` is aligned to their size."""
    if size == 1:
        _move_words(out, x, offsets, count, hints, streaming)
    elif size == 2:
        _move_words(recast(out, np.int16), x, offsets, count, hints, streaming)
    elif size == 4:
        _move_words(recast(out, np.int32), x, offsets, count, hints, streaming)
    else:
        _move_words(recast(out, np.int64), x, offsets, count, hints, streaming)


@inline
def _move_short(out: Bytes, x: Bytes, offsets: Offsets, count: int, size: int, hints: PrefetchHints) -> None:
    group = per_line(offsets)
    for first in range(0, count, group):
        stop = min(count, first + group)
        _prefetch_sweep(hints, first, group)
        prefetch_far(hints.indices + first)
        write_ahead(out + first * size, group * size)
        if hints.ahead:
            for row in range(first + hints.ahead, stop + hints.ahead):
                prefetch_far(x + offsets[row])
                prefetch_far(x + offsets[row] + size - 1)
        for row in range(first, stop):
            copy_short(out + row * size, x + offsets[row], size)


@inline
def _stream_lines(
    out: Bytes, x: Bytes, offsets: Offsets, count: int, size: int, hints: PrefetchHints
) -> None:
    """Stream rows, prefetching one line for each line written, so that memory reads and writes overlap."""
    for row in range(count):
        _prefetch_sweep(hints, row, 1)
        prefetch_far(hints.indices + row)
        source, later = x + offsets[row], x + offsets[row + hints.ahead]
        if line_offset(later):
            prefetch_far(later + size)
        for at in range(0, size, LINE_BYTES):
            prefetch_far(later + at)
            stream(out + row * size + at, load(source + at, LINE_BYTES))


@routine
def move_rows(
    out: Bytes, x: Bytes, offsets: Offsets, count: int, size: int, hints: PrefetchHints, streaming: bool
) -> None:
    """Move rows of any size. With `streaming`, they are aligned words or whole lines of `out`."""
    if is_word(size):
        move_words(out, x, offsets, count, size, hints, streaming)
    elif size < LINE_BYTES:
        _move_short(out, x, offsets, count, size, hints)
    elif streaming and hints.ahead:
        _stream_lines(out, x, offsets, count, size, hints)
    else:
        for row in range(count):
            _prefetch_sweep(hints, row, 1)
            prefetch_far(hints.indices + row)
            if hints.ahead:
                prefetch_run(x + offsets[row + hints.ahead], size)
            if not streaming:
                write_ahead(out + row * size, size)
            copy_run(out + row * size, x + offsets[row], size, streaming)
