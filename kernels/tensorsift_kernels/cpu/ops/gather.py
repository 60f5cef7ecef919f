"""`gather` and `put_rows`.

Indices are turned into byte offsets a batch at a time, which also checks them, and then the batch's rows are
moved. An index out of bounds reads some row and sets a flag; only then does a second pass find it, or write
the fill.
"""

import math

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS, Ptr, T
from tensorsift_kernels.cpu.ops.copy import copy
from tensorsift_kernels.cpu.ops.indices import Indices, check_indices, resolve, to_offsets
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline_or_python, kernel
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.vector import LINE_BYTES, address, fence, stack
from tensorsift_kernels.cpu.strided.copy_rows import (
    AHEAD_BYTES,
    AHEAD_ROWS,
    PrefetchHints,
    choose_prefetch,
    is_word,
    move_rows,
    prefetch_run,
)
from tensorsift_kernels.cpu.strided.memcpy import Bytes, copy_run, fill_run, splat_line
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View

BATCH_ROWS = 512
LONG_ROW_BYTES = 4 << 10  # From this size, the hardware prefetcher covers most of a row.
REUSED_INDICES = 8192  # The offsets of up to this many indices are computed once, and reused for every slab.
TABLE_ROWS = REUSED_INDICES + BATCH_ROWS + AHEAD_ROWS


@inline_or_python
def _stream_alignment(row_bytes: int) -> int:
    """What the output's address and `row_bytes` must be multiples of, for rows to be streamed.

    Rows that straddle lines are not streamed: collecting them into whole lines costs more than it saves.
    """
    return row_bytes if is_word(row_bytes) else LINE_BYTES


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
    ahead: int,
    lead: int,
    sweep_rate: float,
) -> bool:
    """Gather rows from each *slab* `x[i]`. Returns whether any index is out of bounds.

    The unit of work is a row of the output.
    """
    table, slab_bytes, any_bad = stack(indices, TABLE_ROWS), n * row_bytes, False
    streaming &= not (address(out) | row_bytes) % _stream_alignment(row_bytes)
    # The table continues into the following slabs, so a batch can span slabs however few the indices.
    reuses = outer > 1 and m <= REUSED_INDICES
    if reuses:
        any_bad = to_offsets(indices, m, n, row_bytes, table)
        for row in range(m, min(m + BATCH_ROWS, outer * m) + ahead):
            table[row] = table[row - m] + slab_bytes
    for start, stop in parts(work):
        row = start
        while row < stop:
            slab, first = divmod(row, m)
            # After a batch that a slab's end cut short, realign with the cache lines of `out`.
            count = min(BATCH_ROWS - row % LINE_BYTES, stop - row)
            offsets, upcoming = table + first, table
            if not reuses:
                count, offsets, upcoming = min(count, m - first), table, indices + first + BATCH_ROWS + ahead
                known = min(count + ahead, m - first)
                any_bad |= to_offsets(indices + first, known, n, row_bytes, table)
                for unknown in range(known, count + ahead):
                    table[unknown] = 0
            hints = PrefetchHints(ahead, x + lead + int(row * sweep_rate), math.ceil(sweep_rate), upcoming)
            move_rows(
                out + row * row_bytes, x + slab * slab_bytes, offsets, count, row_bytes, hints, streaming
            )
            row += count
    fence()
    return any_bad


@kernel()
def _gather_long(
    work: Work, x: Bytes, n: int, row_bytes: int, indices: Indices, m: int, out: Bytes, streaming: bool
) -> bool:
    """Gather long rows. The unit of work is a byte of the output, so that threads can share even one row."""
    any_bad = False
    for start, stop in parts(work):
        at = start
        while at < stop:
            row, column = divmod(at, row_bytes)
            index, is_bad = resolve(indices[row % m], n)
            following = (row + 1) // m * n + resolve(indices[(row + 1) % m], n)[0]
            prefetch_run(x + following * row_bytes, LONG_ROW_BYTES)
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
    line = splat_line(fill)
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
    rows, row_bytes, nbytes = outer * m, inner * x.dtype.size, out.nbytes
    traffic = nbytes + rows * max(row_bytes, min(LINE_BYTES, n * row_bytes // m + 8))
    args = n, row_bytes, indices, m, out
    streaming = nbytes >= cpu.stream_bytes
    if row_bytes < LONG_ROW_BYTES:
        ahead, lead, sweep_rate = choose_prefetch(outer, n * row_bytes, m, row_bytes)
        if ahead:
            counters.count("cpu.gather.prefetch_by_offset")
        if sweep_rate:
            counters.count("cpu.gather.prefetch_sweep")
        if outer > 1 and m <= REUSED_INDICES:
            counters.count("cpu.gather.reused_offsets")
        if streaming and not (out.address | row_bytes) % _stream_alignment(row_bytes):
            counters.count("cpu.gather.streaming")
        function = cpu.load(_gather, launch)
        short_args = (x, outer, *args, streaming, ahead, lead, sweep_rate)
        bad = parallel_for(cpu, launch, function, short_args, rows, traffic, LINE_BYTES)
    else:
        counters.count("cpu.gather.long_rows")
        if streaming:
            counters.count("cpu.gather.streaming_long_rows")
        function = cpu.load(_gather_long, launch)
        bad = parallel_for(cpu, launch, function, (x, *args, streaming), nbytes, traffic, LINE_BYTES)
    if any(bad):
        if fill is None:
            return check_indices(cpu, launch, indices, n)
        function = cpu.load(_fill_missing, launch, WORD_OF_SIZE[x.dtype.size])
        parallel_for(cpu, launch, function, (fill, *args), rows, traffic)


@kernel()
def _put_rows(work: Work, x: Bytes, positions: Indices, m: int, rows: Bytes, row_bytes: int) -> None:
    ahead, wanted = max(1, min(AHEAD_ROWS, AHEAD_BYTES // row_bytes)), min(row_bytes, AHEAD_BYTES)
    for start, stop in parts(work):
        for row in range(start, stop):
            prefetch_run(x + positions[min(row + ahead, m - 1)] * row_bytes, wanted)
            copy_run(x + positions[row] * row_bytes, rows + row * row_bytes, row_bytes, False)


def load_commit_kernels(cpu: Cpu, launch: Launch) -> None:
    for needed in _put_rows, _gather, _gather_long:
        cpu.load(needed, launch)


def put_rows(cpu: Cpu, launch: Launch, x: View, positions: View, rows: View) -> None:
    if rows.size:
        m, row_bytes = positions.size, x.shape[1] * x.dtype.size
        args = x, positions, m, rows, row_bytes
        parallel_for(cpu, launch, cpu.load(_put_rows, launch), args, m, m * (2 * row_bytes + LINE_BYTES))
