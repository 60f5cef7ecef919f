"""Iteration over up to four strided operands of one shape.

Axes are merged, and the last is cut into *chunks* of up to 16 bytes. A thread takes a chunk at a time, and
reads or writes it in one access wherever that operand's chunk is whole, contiguous and aligned.
"""

import math
from typing import NamedTuple

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import Ptr, T, U
from tensorsift_kernels.cuda.primitives.fast_divmod import Divisor, divisor, fast_divmod
from tensorsift_kernels.cuda.primitives.intrinsics import (
    CHUNK_BYTES,
    address_of,
    load_vector,
    per_chunk,
    size_of,
    store_vector,
)
from tensorsift_kernels.cuda.runtime.kernel import Int64s, inline
from tensorsift_kernels.view import Shape, View, merge_axes

_OPERANDS = 4
_AXIS_WORDS = len(Divisor._fields) + _OPERANDS


class Strides(NamedTuple):
    """Each operand's stride along one axis, in items."""

    a: int = 0
    b: int = 0
    c: int = 0
    d: int = 0


class Layout(NamedTuple):
    """The merged axes of the operands, from which `locate` finds any chunk."""

    chunks: int
    length: int  #: The items in a whole chunk.
    width: int  #: The extent of the last axis.
    chunks_per_row: Divisor
    last: Strides  #: Along the last axis.
    first: Strides  #: Along the other axis, if there is just one. The commonest layouts thus need no table.
    table: Int64s  #: With more axes: a `Divisor` and `Strides` for each but the last, innermost first.


def layout_of(shape: Shape, *strides: Shape, length: int = 1) -> Layout:
    """The layout of operands with these strides, in chunks of `length` items."""
    if not math.prod(shape):
        return Layout(0, length, 0, divisor(1), Strides(), Strides(), None)
    (*extents, width), merged = merge_axes(shape, *strides)
    *steps, last = (Strides(*axis_strides) for axis_strides in zip(*merged, strict=True))
    first, table = Strides(), None
    if len(steps) == 1:
        first = steps[0]
    elif steps:
        table = [
            word for axis in reversed(range(len(steps))) for word in (*divisor(extents[axis]), *steps[axis])
        ]
    if table is None:
        counters.count("cuda.strided.no_table")
    per_row = -(-width // length)
    return Layout(math.prod(extents) * per_row, length, width, divisor(per_row), last, first, table)


def chunk_layout(*views: View, item_bytes: int) -> Layout:
    """The layout of views of one shape, in chunks that hold 16 bytes of items of `item_bytes`."""
    return layout_of(views[0].shape, *(view.strides for view in views), length=CHUNK_BYTES // item_bytes)


@inline
def locate(layout: Layout, chunk: int) -> tuple[int, int, int, int, int]:
    """The number of items in a chunk, and its offset in each operand."""
    row, column = fast_divmod(chunk, layout.chunks_per_row)
    column *= layout.length
    last, first, axis = layout.last, layout.first, layout.table
    a, b = column * last.a + row * first.a, column * last.b + row * first.b
    c, d = column * last.c + row * first.c, column * last.d + row * first.d
    while address_of(axis) and row:
        row, at = fast_divmod(row, Divisor(axis[0], axis[1], axis[2]))
        a, b, c, d = a + at * axis[3], b + at * axis[4], c + at * axis[5], d + at * axis[6]
        axis = axis + _AXIS_WORDS
    return min(layout.length, layout.width - column), a, b, c, d


@inline
def _is_one_access(location: Ptr[T], step: int, count: int, like: Ptr[U]) -> bool:
    alignment = min(CHUNK_BYTES, per_chunk(like) * size_of(location))
    return bool((step == 1) & (count == per_chunk(like)) & (address_of(location) & alignment - 1 == 0))


@inline
def load_chunk(items: Ptr[T], x: Ptr[T], step: int, count: int, like: Ptr[U]) -> None:
    """Read a chunk into `per_chunk(like)` local items. Items past its end are copies of its first."""
    if _is_one_access(x, step, count, like):
        load_vector(items, x, per_chunk(like))
        return
    first = x[0]
    for i in range(per_chunk(like)):
        items[i] = x[i * step] if (i > 0) & (i < count) & (step != 0) else first


@inline
def store_chunk(out: Ptr[T], step: int, count: int, items: Ptr[T], like: Ptr[U]) -> None:
    """The inverse of `load_chunk`."""
    if _is_one_access(out, step, count, like):
        store_vector(out, items, per_chunk(like))
        return
    for i in range(per_chunk(like)):
        if i < count:
            out[i * step] = items[i]
