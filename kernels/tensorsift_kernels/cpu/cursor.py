"""Walks a strided view in row-major order, a block of rows at a time, and copies such blocks.

A kernel gets a view's `layout`, and keeps its place in a cursor on its stack. Moving on takes no division,
and short rows cost one step for each block of them.
"""

import ctypes

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cpu.kernel import inline, int64s, routine
from tensorsift_kernels.cpu.runs import Bytes, copy_run, fill_run, repeated
from tensorsift_kernels.cpu.simd import item_bytes, recast
from tensorsift_kernels.view import Shape, View, merge_axes

#: A rank of 2 or more, then the extent and the stride of each axis, innermost first.
Layout = Ptr[np.int64]
#: The offset of the current element and the rank, then three fields for each axis, innermost first.
Cursor = Ptr[np.int64]
OFFSET, RANK, AXES = range(3)
EXTENT, STRIDE, INDEX, AXIS_FIELDS = range(4)
WIDTH, STEP, COLUMN, HEIGHT, PITCH, ROW = range(AXES, AXES + 2 * AXIS_FIELDS)  # The two innermost axes.
CURSOR_SIZE = AXES + AXIS_FIELDS * 64  # Extents of 1 are dropped, so no size in 64 bits has more axes.

FEW_COLUMNS = 8  # A loop over fewer items spends more on looping than on moving them.


def layout(shape: Shape, strides: Shape) -> ctypes.Array[ctypes.c_int64]:
    fields = [max(2, len(shape))]
    for axis in zip(shape[::-1], strides[::-1], strict=True):
        fields += axis
    return int64s(fields + [1, 0] * (2 - len(shape)))


#: Dense views and scalars of any size share these, which saves small calls from building a table.
_DENSE, _SCALAR = layout((1 << 62,), (1,)), layout((1 << 62,), (0,))


def layout_of(x: View) -> ctypes.Array[ctypes.c_int64]:
    """The layout with the fewest axes."""
    if x.is_dense:
        return _DENSE
    if not any(x.strides):
        return _SCALAR
    shape, (strides,) = merge_axes(x.shape, x.strides)
    return layout(shape, strides)


@routine
def seek(cursor: Cursor, layout: Layout, position: int) -> None:
    """Put the cursor on an element, counted in row-major order."""
    cursor[OFFSET], cursor[RANK] = 0, layout[0]
    for axis in range(layout[0]):
        fields, extent, stride = (
            cursor + AXES + AXIS_FIELDS * axis,
            layout[1 + 2 * axis],
            layout[2 + 2 * axis],
        )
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
def advance(cursor: Cursor, rows: int, columns: int) -> None:
    """Move past a block."""
    first, steps = (0, columns) if rows == 1 else (1, rows)
    for axis in range(first, cursor[RANK]):
        fields = cursor + AXES + AXIS_FIELDS * axis
        fields[INDEX] += steps
        cursor[OFFSET] += steps * fields[STRIDE]
        if fields[INDEX] < fields[EXTENT]:
            return
        cursor[OFFSET] -= fields[EXTENT] * fields[STRIDE]
        fields[INDEX], steps = 0, 1


@inline
def _copy_rows(
    out: Bytes, x: Bytes, pitches: tuple[int, int], rows: int, nbytes: int, streaming: bool
) -> None:
    for row in range(rows):
        copy_run(out + row * pitches[0], x + row * pitches[1], nbytes, streaming)


@routine
def copy_block(
    out: Ptr[T],
    out_strides: tuple[int, int],
    x: Ptr[T],
    x_strides: tuple[int, int],
    shape: tuple[int, int],
    streaming: bool,
) -> None:
    """Copy a matrix with any strides, by the fastest loop that they allow."""
    (rows, columns), (out_pitch, out_step), (x_pitch, x_step) = shape, out_strides, x_strides
    size = item_bytes(x)
    if out_step == 1 and x_step == 1:
        pitches = out_pitch * size, x_pitch * size
        _copy_rows(recast(out, np.int8), recast(x, np.int8), pitches, rows, columns * size, streaming)
    elif out_step == 1 and x_step == 0:
        for row in range(rows):
            fill_run(
                recast(out + row * out_pitch, np.int8), repeated(x + row * x_pitch), columns * size, streaming
            )
    else:
        if columns < min(rows, FEW_COLUMNS):
            rows, columns, out_pitch, out_step, x_pitch, x_step = (
                columns,
                rows,
                out_step,
                out_pitch,
                x_step,
                x_pitch,
            )
        for row in range(rows):
            for column in range(columns):
                out[row * out_pitch + column * out_step] = x[row * x_pitch + column * x_step]


@routine
def _stage(x: Ptr[T], cursor: Cursor, count: int, stage: Ptr[T]) -> None:
    strides = cursor[PITCH], cursor[STEP]
    while count:
        rows, columns = next_block(cursor, count)
        copy_block(stage, (columns, 1), x + cursor[OFFSET], strides, (rows, columns), False)
        advance(cursor, rows, columns)
        stage += rows * columns
        count -= rows * columns


@inline
def read(x: Ptr[T], cursor: Cursor, count: int, stage: Ptr[T]) -> Ptr[T]:
    """The next `count` elements side by side: where they are if they are adjacent, else in `stage`."""
    if cursor[STEP] == 1 and cursor[COLUMN] + count <= cursor[WIDTH]:
        found = x + cursor[OFFSET]
        advance(cursor, 1, count)
        return found
    _stage(x, cursor, count, stage)
    return stage
