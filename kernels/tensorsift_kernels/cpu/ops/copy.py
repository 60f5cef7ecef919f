"""`copy` between views of any strides.

A transposing copy goes through cache-sized tiles. Short rows into a dense output are copied in chunks that
span rows. Anything else is copied row by row.
"""

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS, Ptr, T
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, kernel
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.shuffle import square_side, transpose_square
from tensorsift_kernels.cpu.simd.vector import LINE_BYTES, fence, item_bytes, recast, stack
from tensorsift_kernels.cpu.strided.copy_2d import copy_block
from tensorsift_kernels.cpu.strided.cursor import (
    CHUNK_ITEMS,
    CURSOR_SIZE,
    HEIGHT,
    OFFSET,
    PITCH,
    STAGE_ITEMS,
    STEP,
    WIDTH,
    Layout,
    advance,
    copy_dense,
    layout,
    layout_of,
    next_block,
    read_chunk,
    seek,
)
from tensorsift_kernels.cpu.strided.memcpy import copy_run
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import Shape, View, merge_axes

BLOCK_ITEMS = 2048  # A block may be walked a column at a time, so it has to fit in the first-level cache.
LONG_ROW_BYTES = 4096  # Streaming shorter rows loses more on partial cache lines than it gains.
TILE_BYTES = 32 << 10
TILE_ROW_BYTES = 512
MIN_TILED_ITEMS = 1024  # A smaller matrix stays in the cache, in whatever order it is read.


@kernel(T=WORDS)
def _copy(work: Work, x: Ptr[T], x_layout: Layout, out: Ptr[T], out_layout: Layout, streaming: bool) -> None:
    """Copy between two layouts of one shape, a block of rows at a time."""
    source, target = stack(work, CURSOR_SIZE), stack(work, CURSOR_SIZE)
    for start, stop in parts(work):
        seek(source, x_layout, start)
        seek(target, out_layout, start)
        x_strides, out_strides = (source[PITCH], source[STEP]), (target[PITCH], target[STEP])
        left = stop - start
        while left:
            rows, columns = next_block(target, min(left, max(BLOCK_ITEMS, target[WIDTH])))
            copy_block(
                out + target[OFFSET], out_strides, x + source[OFFSET], x_strides, (rows, columns), streaming
            )
            advance(source, rows, columns)
            advance(target, rows, columns)
            left -= rows * columns
    fence()


@kernel(T=WORDS)
def _copy_to_dense(work: Work, x: Ptr[T], x_layout: Layout, out: Ptr[T], streaming: bool) -> None:
    """Copy to a dense output. Streamed chunks are staged on the stack, so that lines are written whole."""
    source, stage = stack(work, CURSOR_SIZE), stack(x, STAGE_ITEMS)
    for start, stop in parts(work):
        seek(source, x_layout, start)
        for at in range(start, stop, CHUNK_ITEMS):
            count = min(CHUNK_ITEMS, stop - at)
            if streaming:
                chunk = recast(read_chunk(x, source, count, stage, at - start, CHUNK_ITEMS), np.int8)
                copy_run(recast(out + at, np.int8), chunk, count * item_bytes(x), True)
            else:
                copy_dense(x, source, count, out + at)
    fence()


@inline
def _transpose_tile(tile: Ptr[T], x: Ptr[T], x_step: int, rows: int, columns: int) -> None:
    """Fill a dense tile from adjacent columns. The last squares overlap their neighbours."""
    side = square_side(x)
    for column in range(0, columns, side):
        left = min(column, columns - side)
        for row in range(0, rows, side):
            top = min(row, rows - side)
            transpose_square(tile + top * columns + left, columns, x + top + left * x_step, x_step)


@kernel(T=WORDS)
def _copy_tiles(
    work: Work,
    x: Ptr[T],
    x_layout: Layout,
    out: Ptr[T],
    out_layout: Layout,
    tile_height: int,
    tile_width: int,
    streaming: bool,
) -> None:
    """Copy a stack of matrices that `x` holds by columns and `out` by rows. The unit of work is a tile."""
    source, target = stack(work, CURSOR_SIZE), stack(work, CURSOR_SIZE)
    tile = recast(stack(np.int8, TILE_BYTES), x)
    for start, stop in parts(work):
        seek(target, out_layout, start)
        height, width = target[HEIGHT], target[WIDTH]
        down, across = -(-height // tile_height), -(-width // tile_width)
        for number in range(start, stop):
            matrix, tile_number = divmod(number, down * across)
            top, left = tile_number % down * tile_height, tile_number // down * tile_width
            seek(source, x_layout, (matrix * height + top) * width + left)
            seek(target, out_layout, (matrix * height + top) * width + left)
            shape = rows, columns = min(tile_height, height - top), min(tile_width, width - left)
            corner, out_strides = x + source[OFFSET], (target[PITCH], target[STEP])
            if source[PITCH] == 1 and min(rows, columns) >= square_side(x):
                _transpose_tile(tile, corner, source[STEP], rows, columns)
                copy_block(out + target[OFFSET], out_strides, tile, (columns, 1), shape, streaming)
            else:
                copy_block(
                    out + target[OFFSET], out_strides, corner, (source[PITCH], source[STEP]), shape, False
                )
    fence()


def transposed_axis(shape: Shape, strides: Shape) -> int | None:
    """The axis with the smallest stride, if it is not the last and row-major reads would waste the cache."""
    moving = [axis for axis, stride in enumerate(strides) if stride]
    if not moving or not strides[-1]:
        return None
    axis = min(reversed(moving), key=lambda axis: abs(strides[axis]))
    return axis if axis != moving[-1] and shape[axis] * shape[-1] >= MIN_TILED_ITEMS else None


def copy(cpu: Cpu, launch: Launch, x: View, out: View) -> None:
    if not out.size:
        return
    if x.is_dense and out.is_dense:
        return _copy_by_rows(cpu, launch, x, out, (layout_of(x), layout_of(out)), long_rows=True)
    if out.is_dense and out.size <= MIN_TILED_ITEMS:
        return _copy_by_chunks(cpu, launch, x, out)
    if not out.is_dense:
        order = tuple(sorted(range(out.rank), key=lambda axis: -abs(out.strides[axis])))
        x, out = x.transposed(order), out.transposed(order)
    shape, (x_strides, out_strides) = merge_axes(out.shape, x.strides, out.strides)
    if (axis := transposed_axis(shape, x_strides)) is not None:
        order = (*range(axis), *range(axis + 1, len(shape) - 1), axis, len(shape) - 1)
        x, out = x.restrided(shape, x_strides), out.restrided(shape, out_strides)
        return _copy_transposed(cpu, launch, x.transposed(order), out.transposed(order))
    long_rows = x_strides[-1] in (0, 1) and shape[-1] * out.dtype.size >= LONG_ROW_BYTES
    if out.is_dense and not long_rows:
        return _copy_by_chunks(cpu, launch, x, out)
    _copy_by_rows(cpu, launch, x, out, (layout(shape, x_strides), layout(shape, out_strides)), long_rows)


def _copy_by_rows(
    cpu: Cpu, launch: Launch, x: View, out: View, layouts: tuple[object, object], long_rows: bool
) -> None:
    streaming = long_rows and out.nbytes >= cpu.stream_bytes
    if streaming:
        counters.count("cpu.copy.streaming_rows")
    args = x, layouts[0], out, layouts[1], streaming
    function = cpu.load(_copy, launch, WORD_OF_SIZE[out.dtype.size])
    parallel_for(cpu, launch, function, args, out.size, 2 * out.nbytes, LINE_BYTES)


def _copy_by_chunks(cpu: Cpu, launch: Launch, x: View, out: View) -> None:
    streaming = out.nbytes >= cpu.stream_bytes and not out.address % LINE_BYTES
    counters.count("cpu.copy.chunks")
    if streaming:
        counters.count("cpu.copy.streaming_chunks")
    function = cpu.load(_copy_to_dense, launch, WORD_OF_SIZE[out.dtype.size])
    parallel_for(
        cpu, launch, function, (x, layout_of(x), out, streaming), out.size, 2 * out.nbytes, LINE_BYTES
    )


def _copy_transposed(cpu: Cpu, launch: Launch, x: View, out: View) -> None:
    size, (height, width) = out.dtype.size, out.shape[-2:]
    tile_items = TILE_BYTES // size
    tile_width = min(width, max(TILE_ROW_BYTES // size, tile_items // height // LINE_BYTES * LINE_BYTES))
    tile_height = tile_items // tile_width
    tiles = out.size // (height * width) * -(-height // tile_height) * -(-width // tile_width)
    aligned = not any(n % LINE_BYTES for n in (out.address, *(step * size for step in out.strides[:-1])))
    streaming = aligned and out.nbytes >= cpu.stream_bytes
    counters.count("cpu.copy.tiles")
    if streaming:
        counters.count("cpu.copy.streaming_tiles")
    operands = x, layout(x.shape, x.strides), out, layout(out.shape, out.strides)
    function = cpu.load(_copy_tiles, launch, WORD_OF_SIZE[size])
    parallel_for(
        cpu, launch, function, (*operands, tile_height, tile_width, streaming), tiles, 2 * out.nbytes
    )


def reorder_if_transposed(cpu: Cpu, launch: Launch, x: View) -> View:
    """`x`, or a row-major copy if it is large and reading it in row-major order would waste the cache."""
    if x.is_dense or x.nbytes < cpu.split_bytes:
        return x
    shape, (strides,) = merge_axes(x.shape, x.strides)
    if transposed_axis(shape, strides) is None:
        return x
    counters.count("cpu.copy.reordered_operand")
    distinct = tuple(extent if stride else 1 for extent, stride in zip(x.shape, x.strides, strict=True))
    dense = launch.alloc.empty(x.dtype, distinct)
    copy(cpu, launch, x.restrided(distinct, x.strides), dense)
    return dense.broadcast_to(x.shape)
