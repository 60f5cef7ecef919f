"""Walks a strided view in row-major order, a block of rows at a time.

A kernel gets a view's `layout`, and keeps its position in a cursor on its stack. Advancing takes no division,
and short rows cost one step for each block of them.
"""

import ctypes
import functools

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cpu.runtime.kernel import inline, int64s, routine
from tensorsift_kernels.cpu.strided.copy_2d import copy_block
from tensorsift_kernels.view import Shape, View, merge_axes

#: A rank of 2 or more, then the extent and the stride of each axis, innermost first.
Layout = Ptr[np.int64]
#: The offset of the current element and the rank, then three fields for each axis, innermost first.
Cursor = Ptr[np.int64]
OFFSET, RANK, AXES = range(3)
EXTENT, STRIDE, INDEX, AXIS_FIELDS = range(4)
#: The fields of the three innermost axes.
WIDTH, STEP, COLUMN, HEIGHT, PITCH, ROW, DEPTH, PLANE_PITCH, PLANE = range(AXES, AXES + 3 * AXIS_FIELDS)
CURSOR_SIZE = AXES + AXIS_FIELDS * 64  # Extents of 1 are dropped, so no size in 64 bits has more axes.
CHUNK_ITEMS = 1024
STAGE_ITEMS = 2 * CHUNK_ITEMS
SMALL_PLANE_ITEMS = 32  # A block of fewer items takes longer to start than to copy.


def layout(shape: Shape, strides: Shape) -> ctypes.Array[ctypes.c_int64]:
    fields = [max(2, len(shape))]
    for axis in zip(shape[::-1], strides[::-1], strict=True):
        fields += axis
    return int64s(fields + [1, 0] * (2 - len(shape)))


#: Dense views and scalars of any size share these, which saves small calls from building a table.
_DENSE, _SCALAR = layout((1 << 62,), (1,)), layout((1 << 62,), (0,))


@functools.lru_cache(256)
def merged_layout(shape: Shape, strides: Shape) -> ctypes.Array[ctypes.c_int64]:
    """The layout with the fewest axes. Cached, since building one takes longer than a small kernel runs."""
    extents, (steps,) = merge_axes(shape, strides)
    return layout(extents, steps)


def layout_of(x: View) -> ctypes.Array[ctypes.c_int64]:
    if x.is_dense:
        return _DENSE
    return merged_layout(x.shape, x.strides) if any(x.strides) else _SCALAR


@routine
def seek(cursor: Cursor, layout: Layout, position: int) -> None:
    """Put the cursor on an element, counted in row-major order."""
    cursor[OFFSET], cursor[RANK] = 0, layout[0]
    for axis in range(layout[0]):
        fields = cursor + AXES + AXIS_FIELDS * axis
        extent = layout[1 + 2 * axis]
        stride = layout[2 + 2 * axis]
        position, index = divmod(position, extent)
        fields[EXTENT], fields[STRIDE], fields[INDEX] = extent, stride, index
        cursor[OFFSET] += index * stride


@inline
def next_block(cursor: Cursor, limit: int) -> tuple[int, int]:
    """The rows and columns of the next block of at most `limit` elements: whole rows, or part of one."""
    width, rows = cursor[WIDTH], cursor[HEIGHT] - cursor[ROW]
    if cursor[COLUMN] or limit < width:
        return 1, min(limit, width - cursor[COLUMN])
    return rows if rows * width <= limit else limit // width, width


@inline
def _step(cursor: Cursor, first: int, steps: int) -> None:
    """Move along one axis, no further than its end, and carry into the axes outside it."""
    for axis in range(first, cursor[RANK]):
        fields = cursor + AXES + AXIS_FIELDS * axis
        fields[INDEX] += steps
        cursor[OFFSET] += steps * fields[STRIDE]
        if fields[INDEX] < fields[EXTENT]:
            return
        cursor[OFFSET] -= fields[EXTENT] * fields[STRIDE]
        fields[INDEX], steps = 0, 1


@inline
def advance(cursor: Cursor, rows: int, columns: int) -> None:
    """Move past a block."""
    _step(cursor, 0 if rows == 1 else 1, columns if rows == 1 else rows)


@routine
def copy_dense(x: Ptr[T], cursor: Cursor, count: int, out: Ptr[T]) -> None:
    """Copy the next `count` elements to dense `out`. Small planes are batched, one row of each at a time."""
    width, height, pitch, step = cursor[WIDTH], cursor[HEIGHT], cursor[PITCH], cursor[STEP]
    has_small_planes = cursor[RANK] > 2 and width * height <= SMALL_PLANE_ITEMS
    while count:
        corner = x + cursor[OFFSET]
        if has_small_planes and count >= width * height and not (cursor[COLUMN] or cursor[ROW]):
            planes = min(count // (width * height), cursor[DEPTH] - cursor[PLANE])
            out_strides, strides = (width * height, 1), (cursor[PLANE_PITCH], step)
            for row in range(height):
                copy_block(
                    out + row * width, out_strides, corner + row * pitch, strides, (planes, width), False
                )
            _step(cursor, 2, planes)
            done = planes * width * height
        else:
            rows, columns = next_block(cursor, count)
            copy_block(out, (columns, 1), corner, (pitch, step), (rows, columns), False)
            advance(cursor, rows, columns)
            done = rows * columns
        out, count = out + done, count - done


@inline
def read(x: Ptr[T], cursor: Cursor, count: int, stage: Ptr[T]) -> Ptr[T]:
    """A pointer to the next `count` elements: in `x` if they are contiguous, else copied to `stage`."""
    if cursor[STEP] == 1 and cursor[COLUMN] + count <= cursor[WIDTH]:
        found: Ptr[T] = x + cursor[OFFSET]
        advance(cursor, 1, count)
        return found
    copy_dense(x, cursor, count, stage)
    return stage


@inline
def read_chunk(x: Ptr[T], cursor: Cursor, count: int, stage: Ptr[T], done: int, chunk: int) -> Ptr[T]:
    """As `read`, for up to `chunk` elements that lie `done` after a `seek`, and a stage of twice as many.

    A scalar, or one short row that repeats, is staged only once, with enough repeats for a chunk to start on
    any of its items. No chunk is longer than the first. Merged axes have no two zero strides side by side.
    """
    period = cursor[WIDTH] if cursor[STEP] else 1
    if cursor[RANK] > 2 or cursor[PITCH] or period > chunk:
        return read(x, cursor, count, stage)
    if not done:
        copy_dense(x, cursor, count + period - 1, stage)
    return stage + done % period
