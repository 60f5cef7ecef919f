"""`compare` and `isclose`.

As in `where`, operands are read in chunks that ignore their rows, so one vector loop serves every broadcast.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.backend import Relation
from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS, Ptr, T
from tensorsift_kernels.cpu.ops.copy import reorder_if_transposed
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, kernel
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.floats import FLOATS, float_type, widen
from tensorsift_kernels.cpu.simd.partial import load_tail, store_tail
from tensorsift_kernels.cpu.simd.prefetch import prefetch_far
from tensorsift_kernels.cpu.simd.vector import (
    LINE_BYTES,
    Vec,
    address,
    convert,
    fence,
    item_bytes,
    load,
    maximum,
    minimum,
    per_line,
    stack,
)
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
from tensorsift_kernels.view import Kind, View

CLOSE = len(Relation)  # `isclose`, as one more relation.


def compare(cpu: Cpu, launch: Launch, relation: Relation, x: View, y: View, out: View) -> None:
    _compare(cpu, launch, relation, 0.0, x, y, out)


def isclose(cpu: Cpu, launch: Launch, x: View, y: View, tolerance: float, out: View) -> None:
    _compare(cpu, launch, CLOSE, tolerance, x, y, out)


def _compare(cpu: Cpu, launch: Launch, relation: int, tolerance: float, x: View, y: View, out: View) -> None:
    dtype = x.dtype
    if dtype.is_float:
        function = cpu.load(_compare_floats, launch, float_type(dtype))
        test: tuple[float, ...] = relation, tolerance
    else:
        function = cpu.load(_compare_integers, launch, WORD_OF_SIZE[dtype.size])
        widest = 2 * dtype.magnitude_mask + 1
        max_distance = 0 if not tolerance > 0 else widest if tolerance > widest else math.ceil(tolerance) - 1
        test = relation, dtype.kind, max_distance
    x, y = reorder_if_transposed(cpu, launch, x), reorder_if_transposed(cpu, launch, y)
    streaming = out.size >= cpu.stream_bytes and not out.address % LINE_BYTES
    if streaming:
        counters.count("cpu.compare.streaming")
    args = x, layout_of(x), y, layout_of(y), out, streaming, *test
    parallel_for(cpu, launch, function, args, out.size, 2 * x.nbytes + out.size, LINE_BYTES)


@kernel(T=FLOATS)
def _compare_floats(
    work: Work,
    x: Ptr[T],
    x_layout: Layout,
    y: Ptr[T],
    y_layout: Layout,
    out: Bytes,
    streaming: bool,
    relation: int,
    tolerance: float,
) -> None:
    _test_pairs(work, (x, x_layout, y, y_layout), _test_floats, (relation, tolerance), out, streaming)


@kernel(T=WORDS)
def _compare_integers(
    work: Work,
    x: Ptr[T],
    x_layout: Layout,
    y: Ptr[T],
    y_layout: Layout,
    out: Bytes,
    streaming: bool,
    relation: int,
    kind: int,
    max_distance: int,
) -> None:
    """Compare integers or bools. `max_distance`, as an unsigned word, is the greatest that is close."""
    _test_pairs(
        work, (x, x_layout, y, y_layout), _test_integers, (relation, kind, max_distance), out, streaming
    )


@inline
def _test_pairs(
    work: Work,
    operands: tuple[Ptr[T], Layout, Ptr[T], Layout],
    test: Callable[[Vec, Vec, Any], Vec],
    settings: Any,
    out: Bytes,
    streaming: bool,
) -> None:
    x, x_layout, y, y_layout = operands
    x_cursor, x_stage = stack(np.int64, CURSOR_SIZE), stack(x, STAGE_ITEMS)
    y_cursor, y_stage = stack(np.int64, CURSOR_SIZE), stack(y, STAGE_ITEMS)
    for start, stop in parts(work):
        seek(x_cursor, x_layout, start)
        seek(y_cursor, y_layout, start)
        for at in range(start, stop, CHUNK_ITEMS):
            count = min(CHUNK_ITEMS, stop - at)
            xs = read_chunk(x, x_cursor, count, x_stage, at - start)
            ys = read_chunk(y, y_cursor, count, y_stage, at - start)
            tail = count - count % LINE_BYTES
            for i in range(0, tail, LINE_BYTES):
                # Prefetching keeps memory busy while a broadcast operand's next chunk is staged.
                for ahead in range(item_bytes(x)):
                    prefetch_far(xs + CHUNK_ITEMS + i + ahead * per_line(x))
                    prefetch_far(ys + CHUNK_ITEMS + i + ahead * per_line(x))
                line = test(load(xs + i, LINE_BYTES), load(ys + i, LINE_BYTES), settings)
                store_line(out + at + i, line, streaming)
            if tail < count:
                last_xs = load_tail(xs + tail, LINE_BYTES, count - tail, address(xs + count))
                last_ys = load_tail(ys + tail, LINE_BYTES, count - tail, address(ys + count))
                store_tail(out + at + tail, test(last_xs, last_ys, settings), LINE_BYTES, count - tail)
    fence()


@inline
def _test_floats(x: Vec, y: Vec, settings: tuple[int, float]) -> Vec:
    relation, tolerance = settings
    if relation != CLOSE:
        return _test_relation(widen(x), widen(y), relation)
    a, b = convert(widen(x), np.float64), convert(widen(y), np.float64)
    return convert((a == b) | (a - b < tolerance) & (b - a < tolerance), np.int8)


@inline
def _test_integers(x: Vec, y: Vec, settings: tuple[int, int, int]) -> Vec:
    relation, kind, max_distance = settings
    top_bit = 1 << 8 * item_bytes(x) - 1  # Flipping this turns unsigned order into signed order.
    if item_bytes(x) == 1 and kind == Kind.BOOL:
        x, y = convert(x != 0, x), convert(y != 0, y)
        if relation == Relation.AND:
            return convert(x & y, np.int8)
        if relation == Relation.OR:
            return convert(x | y, np.int8)
    elif kind == Kind.UINT:
        x, y = x ^ top_bit, y ^ top_bit
    if relation == CLOSE:
        return convert(maximum(x, y) - minimum(x, y) ^ top_bit <= max_distance ^ top_bit, np.int8)
    return _test_relation(x, y, relation)


@inline
def _test_relation(x: Vec, y: Vec, relation: int) -> Vec:
    if relation == Relation.LESS:
        return convert(x < y, np.int8)
    if relation == Relation.LESS_EQUAL:
        return convert(x <= y, np.int8)
    return convert(x == y, np.int8) ^ (relation == Relation.NOT_EQUAL)
