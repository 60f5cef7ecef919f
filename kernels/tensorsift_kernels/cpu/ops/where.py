"""`where`.

The output is made in chunks that ignore its rows. Each operand's share of a chunk is read where it lies if it
is adjacent, and is otherwise staged on the stack, so one vector loop serves every shape and broadcast.
"""

import numpy as np

from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS, Ptr, T
from tensorsift_kernels.cpu.ops.copy import in_reading_order
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, kernel
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parts, share
from tensorsift_kernels.cpu.simd.prefetch import read_ahead
from tensorsift_kernels.cpu.simd.vector import LINE_BYTES, fence, load, per_line, select, stack
from tensorsift_kernels.cpu.strided.cursor import (
    CHUNK_ITEMS,
    CHUNK_ROOM,
    CURSOR_SIZE,
    Layout,
    layout_of,
    read_chunk,
    seek,
)
from tensorsift_kernels.cpu.strided.memcpy import Bytes, put_line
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
        put_line(out + i, chosen, streaming)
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
    in_condition, condition_stage = stack(np.int64, CURSOR_SIZE), stack(condition, CHUNK_ROOM)
    in_x, x_stage = stack(np.int64, CURSOR_SIZE), stack(x, CHUNK_ROOM)
    in_y, y_stage = stack(np.int64, CURSOR_SIZE), stack(y, CHUNK_ROOM)
    for start, stop in parts(work):
        seek(in_condition, condition_layout, start)
        seek(in_x, x_layout, start)
        seek(in_y, y_layout, start)
        for at in range(start, stop, CHUNK_ITEMS):
            count = min(CHUNK_ITEMS, stop - at)
            conditions = read_chunk(condition, in_condition, count, condition_stage, at - start)
            xs = read_chunk(x, in_x, count, x_stage, at - start)
            ys = read_chunk(y, in_y, count, y_stage, at - start)
            _blend(conditions, xs, ys, out + at, count, streaming)
    fence()


def where(cpu: Cpu, launch: Launch, condition: View, x: View, y: View, out: View) -> None:
    nbytes = out.nbytes
    # In place, each line of the output is in the cache already.
    streaming = (
        nbytes >= cpu.stream_bytes
        and not out.address % LINE_BYTES
        and out.address not in (x.address, y.address)
    )
    if nbytes >= cpu.split_bytes:
        condition, x, y = (in_reading_order(cpu, launch, operand) for operand in (condition, x, y))
    args = condition, layout_of(condition), x, layout_of(x), y, layout_of(y), out, streaming
    function = cpu.load(_where, launch, WORD_OF_SIZE[out.dtype.size])
    share(cpu, launch, function, args, out.size, 3 * nbytes, LINE_BYTES)
