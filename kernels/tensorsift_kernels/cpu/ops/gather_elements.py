"""`gather_elements`.

An element's byte offset is its index times the axis's stride, plus its *base*: the offset that its other
coordinates give. Both are listed a batch at a time, and then the batch is moved. As in `gather`, an index out
of bounds only sets a flag.
"""

import math

from tensorsift_kernels import counters
from tensorsift_kernels.cpu.ops.copy import reorder_if_transposed
from tensorsift_kernels.cpu.ops.indices import Indices, check_indices, is_narrow, resolve_lanes, scale
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, kernel
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.vector import LINE_BYTES, fence, stack
from tensorsift_kernels.cpu.strided.copy_rows import (
    AHEAD_ROWS,
    Offsets,
    PrefetchHints,
    choose_prefetch,
    move_words,
)
from tensorsift_kernels.cpu.strided.cursor import CURSOR_SIZE, Layout, layout_of, merged_layout, read, seek
from tensorsift_kernels.cpu.strided.memcpy import Bytes
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View

BATCH_ITEMS = 512
LISTED_ITEMS = BATCH_ITEMS + AHEAD_ROWS
PATTERN_ITEMS = 2 * BATCH_ITEMS + AHEAD_ROWS


@inline
def _list_pattern(bases: Layout, size: int, pattern: Offsets) -> tuple[int, int]:
    """List the bases of the innermost axes that fit in a batch, and of a batch more along the next axis.

    Every later batch repeats part of this pattern, however short the rows. Return the count of items in those
    innermost axes, and the count with the next axis too.
    """
    pattern[0], period, span = 0, 1, 1
    for axis in range(bases[0]):
        extent, stride = bases[1 + 2 * axis], bases[2 + 2 * axis]
        period, span = span, span * extent
        for item in range(period, min(span, period + LISTED_ITEMS)):
            pattern[item] = pattern[item - period] + stride * size
        if span > BATCH_ITEMS:
            break
    return period, span


@inline
def _base_offset(bases: Layout, position: int) -> int:
    offset = 0
    for axis in range(bases[0]):
        position, index = divmod(position, bases[1 + 2 * axis])
        offset += index * bases[2 + 2 * axis]
    return offset


@inline
def _list_offsets(
    indices: Indices, axis: tuple[int, int, bool], bases: tuple[int, Offsets], count: int, offsets: Offsets
) -> bool:
    (extent, stride, narrow), (corner, pattern), any_bad = axis, bases, 0
    for i in range(count):
        index, is_bad = resolve_lanes(indices[i], extent)
        offsets[i] = corner + pattern[i] + scale(index, stride, narrow)
        any_bad |= is_bad
    return any_bad != 0


@kernel()
def _gather_elements(
    work: Work,
    x: Bytes,
    bases: Layout,
    size: int,
    extent: int,
    stride: int,
    indices: Indices,
    indices_layout: Layout,
    out: Bytes,
    streaming: bool,
    ahead: int,
    lead: int,
    sweep_rate: float,
) -> bool:
    """Returns whether any index is out of bounds.

    `bases` is the layout of `x` in the shape of the output, with stride 0 along the indexed axis.
    """
    cursor, stage = stack(indices, CURSOR_SIZE), stack(indices, LISTED_ITEMS)
    pattern, offsets = stack(indices, PATTERN_ITEMS), stack(indices, LISTED_ITEMS)
    period, span = _list_pattern(bases, size, pattern)
    any_bad = False
    for start, stop in parts(work):
        seek(cursor, indices_layout, start)
        listed = start
        for at in range(start, stop, BATCH_ITEMS):
            goal = min(stop, at + BATCH_ITEMS + ahead)
            for i in range(listed - at):
                offsets[i] = offsets[BATCH_ITEMS + i]
            chunk = read(indices, cursor, goal - listed, stage)
            while listed < goal:
                count, phase = min(goal - listed, span - listed % span), listed % period
                found = (_base_offset(bases, listed - phase) * size, pattern + phase)
                rest = offsets + (listed - at)
                if is_narrow(extent, stride * size):
                    any_bad |= _list_offsets(chunk, (extent, stride * size, True), found, count, rest)
                else:
                    any_bad |= _list_offsets(chunk, (extent, stride * size, False), found, count, rest)
                chunk, listed = chunk + count, listed + count
            count = min(BATCH_ITEMS, stop - at)
            for unknown in range(listed - at, count + ahead):
                offsets[unknown] = 0
            hints = PrefetchHints(ahead, x + lead + int(at * sweep_rate), math.ceil(sweep_rate), chunk)
            move_words(out + at * size, x, offsets, count, size, hints, streaming)
    fence()
    return any_bad


def gather_elements(cpu: Cpu, launch: Launch, x: View, indices: View, axis: int, out: View) -> None:
    extent, size = x.shape[axis], x.dtype.size
    if x.size and out.size:
        indices = reorder_if_transposed(cpu, launch, indices)
        bases = merged_layout(out.shape, (*x.strides[:axis], 0, *x.strides[axis + 1 :]))
        slabs = math.prod(x.shape[:axis]) if x.is_dense else 1
        prefetching = ahead, _, sweep_rate = choose_prefetch(
            slabs, x.nbytes // slabs, out.size // slabs, size
        )
        streaming = out.nbytes >= cpu.stream_bytes
        if ahead:
            counters.count("cpu.gather_elements.prefetch_by_offset")
        if sweep_rate:
            counters.count("cpu.gather_elements.prefetch_sweep")
        if streaming:
            counters.count("cpu.gather_elements.streaming")
        source = x, bases, size, extent, x.strides[axis]
        args = *source, indices, layout_of(indices), out, streaming, *prefetching
        traffic = indices.nbytes + out.nbytes + min(x.nbytes, out.size * LINE_BYTES)
        function = cpu.load(_gather_elements, launch)
        if not any(parallel_for(cpu, launch, function, args, out.size, traffic, LINE_BYTES)):
            return
    check_indices(cpu, launch, indices, extent)
