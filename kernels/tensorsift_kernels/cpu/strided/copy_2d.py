"""Copies a matrix with any strides, for kernels."""

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cpu.runtime.kernel import inline, routine
from tensorsift_kernels.cpu.simd.prefetch import AHEAD_BYTES, prefetch
from tensorsift_kernels.cpu.simd.shuffle import permute, permute_bytes, reverse
from tensorsift_kernels.cpu.simd.vector import (
    LINE_BYTES,
    Vec,
    convert,
    iota,
    item_bytes,
    load,
    per_line,
    recast,
    stack,
    store,
)
from tensorsift_kernels.cpu.strided.memcpy import Bytes, copy_run, copy_short, fill_run, splat_line

Pair = tuple[int, int]

FEW_COLUMNS = 8  # A loop over fewer items spends more on looping than on moving them.
SHUFFLED_BYTES = 128  # A smaller block is copied in less time than it takes to work out a shuffle.


@inline
def _byte_order(x: Ptr[T], strides: Pair, columns: int) -> Vec:
    """For each byte of a vector of dense rows, its offset from the first item of the first row."""
    size, lanes = item_bytes(x), iota(np.int32, permute_bytes(x))
    # Division by a reciprocal, exact for this few lanes.
    row = lanes * (0xFFFF // (columns * size) + 1) >> 16
    byte = lanes - row * (columns * size)
    return convert(row * (strides[0] * size) + (byte & -size) * strides[1] + (byte & size - 1), np.int8)


@inline
def _shuffle_rows(out: Bytes, x: Ptr[T], strides: Pair, shape: Pair) -> bool:
    """Pack short rows with byte shuffles, or return False if a vector would hold fewer than two rows.

    One order of bytes serves every group of rows, whether they repeat, skip or reverse items.
    """
    (rows, columns), size, width = shape, item_bytes(x), permute_bytes(x)
    pitch, row_bytes, row_span = strides[0] * size, columns * size, (columns - 1) * strides[1] * size
    extent_bytes = abs(row_span) + size
    last_load, nbytes = (rows - 1) * pitch + extent_bytes - width, rows * row_bytes
    if (
        pitch <= 0
        or last_load < 0
        or nbytes < SHUFFLED_BYTES
        or max(2 * row_bytes, pitch + extent_bytes) > width
    ):
        return False
    group = min(width // row_bytes, (width - extent_bytes) // pitch + 1)
    source, order = recast(x, np.int8) + min(0, row_span), _byte_order(x, strides, columns) - min(0, row_span)
    buffer, read, written = stack(out, LINE_BYTES), 0, 0
    while written < nbytes:
        early = max(0, read - last_load)  # The last loads start early, to stay inside the block.
        packed = permute(load(source + read - early, width), order + early & width - 1)
        if written + width <= nbytes:
            store(out + written, packed)
        else:
            store(buffer, packed)
            copy_short(out + written, buffer, nbytes - written)
        read, written = read + group * pitch, written + group * row_bytes
    return True


@routine
def _copy_rows(out: Bytes, x: Bytes, pitches: Pair, rows: int, nbytes: int, streaming: bool) -> None:
    if streaming or nbytes > AHEAD_BYTES or pitches[0] < LINE_BYTES // 2:
        for row in range(rows):
            copy_run(out + row * pitches[0], x + row * pitches[1], nbytes, streaming)
        return
    later = out + -(-AHEAD_BYTES // pitches[0]) * pitches[0]  # Prefetch the output, as `write_ahead` does.
    for row in range(rows):
        for at in range(0, nbytes, LINE_BYTES):
            prefetch(later + (row * pitches[0] + at))
        copy_run(out + row * pitches[0], x + row * pitches[1], nbytes, False)


@inline
def _reverse_rows(out: Ptr[T], x: Ptr[T], pitches: Pair, shape: Pair, lanes: int) -> None:
    """Reverse rows of `lanes` items or more. The last vector of each may overlap the one before it."""
    rows, columns = shape
    for row in range(rows):
        target, source, column = out + row * pitches[0], x + (row * pitches[1] + 1 - lanes), 0
        while column < columns - lanes:
            store(target + column, reverse(load(source - column, lanes)))
            column += lanes
        store(target + (columns - lanes), reverse(load(source - (columns - lanes), lanes)))


@inline
def _copy_items(out: Ptr[T], out_strides: Pair, x: Ptr[T], x_strides: Pair, shape: Pair) -> None:
    if shape[1] < min(shape[0], FEW_COLUMNS):
        shape, out_strides, x_strides = shape[::-1], out_strides[::-1], x_strides[::-1]
    (rows, columns), (out_pitch, out_step), (x_pitch, x_step) = shape, out_strides, x_strides
    for row in range(rows):
        for column in range(columns):
            out[row * out_pitch + column * out_step] = x[row * x_pitch + column * x_step]


@routine
def copy_block(
    out: Ptr[T], out_strides: Pair, x: Ptr[T], x_strides: Pair, shape: Pair, streaming: bool
) -> None:
    """Copy a matrix with any strides, by the fastest loop that they allow."""
    (rows, columns), (out_pitch, out_step), (x_pitch, x_step) = shape, out_strides, x_strides
    size, target = item_bytes(x), recast(out, np.int8)
    if out_step == 1 and rows == 1 and x_step > 1:  # Items with gaps between them are rows of one column.
        rows, columns, out_pitch, x_pitch = columns, 1, 1, x_step
    row_bytes, nbytes = columns * size, rows * columns * size
    if out_step == 1 and out_pitch == columns and row_bytes < LINE_BYTES:
        if _shuffle_rows(target, x, (x_pitch, x_step), (rows, columns)):
            return
        if not x_pitch:
            rows = 1
    if out_step == 1 and x_step == 1:
        _copy_rows(target, recast(x, np.int8), (out_pitch * size, x_pitch * size), rows, row_bytes, streaming)
    elif out_step == 1 and x_step == 0:
        for row in range(rows):
            fill_run(target + row * out_pitch * size, splat_line(x + row * x_pitch), row_bytes, streaming)
    elif out_step == 1 and x_step == -1 and row_bytes >= LINE_BYTES:
        _reverse_rows(out, x, (out_pitch, x_pitch), (rows, columns), per_line(x))
    elif out_step == 1 and x_step == -1 and columns >= FEW_COLUMNS:
        _reverse_rows(out, x, (out_pitch, x_pitch), (rows, columns), FEW_COLUMNS)
    else:
        _copy_items(out, (out_pitch, out_step), x, (x_pitch, x_step), (rows, columns))
    done = rows * row_bytes
    while done < nbytes:  # A short row that repeats was copied once. Replicate it by doubling.
        _copy_rows(target + done, target, (0, 0), 1, min(done, nbytes - done), False)
        done *= 2
