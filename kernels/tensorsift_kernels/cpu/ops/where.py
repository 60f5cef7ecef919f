"""`where`.

The output is made in chunks that ignore its rows. Each operand's elements for a chunk are read in place if
they are contiguous, and is otherwise staged on the stack, so one vector loop serves every shape and
broadcast.
"""

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS, Ptr, T
from tensorsift_kernels.cpu.ops.copy import reorder_if_transposed
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, kernel
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.prefetch import read_ahead
from tensorsift_kernels.cpu.simd.vector import LINE_BYTES, fence, load, per_line, select, stack
from tensorsift_kernels.cpu.strided.cursor import (
    CHUNK_ITEMS,
    CURSOR_SIZE,
    STAGE_ITEMS,
    Layout,
    layout_of,
    read_chunk,
    seek,
)
from tensorsift_kernels.cpu.strided.memcpy import Bytes, store_line
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View


@inline
def _blend(condition: Bytes, x: Ptr[T], y: Ptr[T], out: Ptr[T], count: int, streaming: bool) -> None:
    lanes = per_line(out)
    tail = count - count % lanes
    for i in range(0, tail, lanes):
        read_ahead(x + i, lanes)
        read_ahead(y + i, lanes)
        chosen = select(load(condition + i, lanes) != 0, load(x + i, lanes), load(y + i, lanes))
        store_line(out + i, chosen, streaming)
    for i in range(tail, count):
        out[i] = x[i] if condition[i] else y[i]


@kernel(T=WORDS)
def _where(
    work: Work,
    condition: Bytes,
    condition_layout: Layout,
    x: Ptr[T],
    x_layout: Layout,
    y: Ptr[T],
    y_layout: Layout,
    out: Ptr[T],
    streaming: bool,
) -> None:
    condition_cursor, condition_stage = stack(np.int64, CURSOR_SIZE), stack(condition, STAGE_ITEMS)
    x_cursor, x_stage = stack(np.int64, CURSOR_SIZE), stack(x, STAGE_ITEMS)
    y_cursor, y_stage = stack(np.int64, CURSOR_SIZE), stack(y, STAGE_ITEMS)
    for start, stop in parts(work):
        seek(condition_cursor, condition_layout, start)
        seek(x_cursor, x_layout, start)
        seek(y_cursor, y_layout, start)
        for at in range(start, stop, CHUNK_ITEMS):
            count = min(CHUNK_ITEMS, stop - at)
            conditions = read_chunk(condition, condition_cursor, count, condition_stage, at - start)
            xs = read_chunk(x, x_cursor, count, x_stage, at - start)
            ys = read_chunk(y, y_cursor, count, y_stage, at - start)
            _blend(conditions, xs, ys, out + at, count, streaming)
    fence()


def where(cpu: Cpu, launch: Launch, condition: View, x: View, y: View, out: View) -> None:
    nbytes = out.nbytes
    # An in-place output is in the cache already, so it is not streamed.
    streaming = (
        nbytes >= cpu.stream_bytes
        and not out.address % LINE_BYTES
        and out.address not in (x.address, y.address)
    )
    if streaming:
        counters.count("cpu.where.streaming")
    if nbytes >= cpu.split_bytes:
        condition, x, y = (reorder_if_transposed(cpu, launch, operand) for operand in (condition, x, y))
    args = condition, layout_of(condition), x, layout_of(x), y, layout_of(y), out, streaming
    function = cpu.load(_where, launch, WORD_OF_SIZE[out.dtype.size])
    parallel_for(cpu, launch, function, args, out.size, 3 * nbytes, LINE_BYTES)
