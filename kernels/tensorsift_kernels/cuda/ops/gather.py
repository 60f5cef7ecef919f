"""`gather` and `put_rows`.

A thread moves 16 bytes of a row. Rows of a single item go to the kernel of `gather_elements`.
"""

import contextlib
from typing import NamedTuple

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS, Ptr, T
from tensorsift_kernels.cuda.ops.gather_elements import gather_items, gather_items_kernel
from tensorsift_kernels.cuda.ops.indices import FirstBad, Indices, check_indices, element_check, resolve
from tensorsift_kernels.cuda.primitives.dtypes import word_type
from tensorsift_kernels.cuda.primitives.fast_divmod import Divisor, divisor, fast_divmod
from tensorsift_kernels.cuda.primitives.intrinsics import (
    CHUNK_BYTES,
    address_of,
    atomic_min,
    grid_thread,
    grid_threads,
    local,
    per_chunk,
    steps,
)
from tensorsift_kernels.cuda.primitives.strided import load_chunk, store_chunk
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import inline, kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import DType, Kind, View


class _Rows(NamedTuple):
    """The shapes of a table `[outer, extent, width]` and its picked rows `[outer, index_count, width]`."""

    chunks: int
    chunks_per_row: Divisor
    index_count: Divisor
    extent: int
    width: int


def _rows_of(table: View, picked: View) -> _Rows:
    outer, m, width = picked.shape
    per_row = -(-width * picked.dtype.size // CHUNK_BYTES)
    return _Rows(outer * m * per_row, divisor(per_row), divisor(m), table.shape[1], width)


def _in_widest_words(*views: View) -> list[View]:
    """Dense views with rows of one length, viewed as the widest integers that their alignment allows.

    Rows that are not aligned to 16 bytes then take fewer accesses.
    """
    dtype, row_bytes = views[0].dtype, views[0].shape[-1] * views[0].dtype.size
    size = max(
        size for size in WORD_OF_SIZE if not any(n % size for n in (row_bytes, *(v.address for v in views)))
    )
    if size > dtype.size:
        counters.count("cuda.gather.wide_words")
    return [
        View(v.buffer, DType(Kind.INT, size), (*v.shape[:-1], row_bytes // size), None, offset)
        for v in views
        for offset in [v.offset * dtype.size // size]
    ]


def gather(gpu: Gpu, launch: Launch, x: View, indices: View, out: View, fill: View | None = None) -> None:
    if not out.size:
        if fill is None:
            check_indices(gpu, launch, indices, x.shape[1])
        return
    if fill is None:
        x, out = _in_widest_words(x, out)
    with element_check(gpu, launch) if fill is None else contextlib.nullcontext() as first_bad:
        if out.shape[2] == 1:
            counters.count("cuda.gather.single_items")
            repeated = indices.reshaped((indices.size, 1)).broadcast_to(out.shape)
            gather_items(gpu, launch, (x, repeated, out), 1, (fill, first_bad))
        else:
            rows = _rows_of(x, out)
            blocks = gpu.blocks_for(rows.chunks)
            gpu.run(launch, _gather_rows[word_type(x)], blocks, x, indices, out, rows, fill, first_bad)


def load_commit_kernels(gpu: Gpu, launch: Launch) -> None:
    for word in WORDS:
        for needed in _put_rows, _gather_rows, gather_items_kernel:
            gpu.load(needed[word], launch)


def put_rows(gpu: Gpu, launch: Launch, x: View, positions: View, rows: View) -> None:
    if rows.size:
        x, rows = _in_widest_words(x.reshaped((1, *x.shape)), rows.reshaped((1, *rows.shape)))
        layout = _rows_of(x, rows)
        gpu.run(launch, _put_rows[word_type(x)], gpu.blocks_for(layout.chunks), x, positions, rows, layout)


@inline
def _locate_chunk(rows: _Rows, chunk: int, like: Ptr[T]) -> tuple[int, int, int]:
    """A chunk's row, first column and length."""
    row, column = fast_divmod(chunk, rows.chunks_per_row)
    column *= per_chunk(like)
    return row, column, min(per_chunk(like), rows.width - column)


@kernel(T=("int64", *(word for word in WORDS if word != "int64")))
def _gather_rows(
    x: Ptr[T], indices: Indices, out: Ptr[T], rows: _Rows, fill: Ptr[T], first_bad: FirstBad
) -> None:
    """Exactly one of `fill` and `first_bad` is null, which decides what a bad index does."""
    items = local(x, per_chunk(x))
    for chunk in steps(grid_thread(), rows.chunks, grid_threads()):
        row, column, count = _locate_chunk(rows, chunk, x)
        outer, position = fast_divmod(row, rows.index_count)
        at = resolve(indices[position], rows.extent)
        if at >= 0:
            load_chunk(items, x + (outer * rows.extent + at) * rows.width + column, 1, count, x)
        elif address_of(fill):
            load_chunk(items, fill, 0, count, x)
        else:
            atomic_min(first_bad, position)
        store_chunk(out + row * rows.width + column, 1, count, items, x)


@kernel(T=WORDS)
def _put_rows(x: Ptr[T], positions: Indices, updates: Ptr[T], rows: _Rows) -> None:
    items = local(x, per_chunk(x))
    for chunk in steps(grid_thread(), rows.chunks, grid_threads()):
        row, column, count = _locate_chunk(rows, chunk, x)
        load_chunk(items, updates + row * rows.width + column, 1, count, x)
        store_chunk(x + positions[row] * rows.width + column, 1, count, items, x)
