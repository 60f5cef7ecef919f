"""The steps that the scoring kernels share: staging a tile of rows, and adding up their products."""

import math
from typing import Any, NamedTuple

from tensorsift_kernels.backend import LONGEST_ROW, SHORTEST_ROW
from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cuda.primitives.intrinsics import (
    CHUNK_BYTES,
    address_of,
    as_type_of,
    copy_items,
    divide,
    fma,
    from_bits,
    local,
    multiply,
    per_chunk,
    size_of,
    square_root,
    thread,
    widen,
)
from tensorsift_kernels.cuda.runtime.kernel import inline


class Tiling(NamedTuple):
    """How a block divides a tile's scores among its threads."""

    rows: int  #: Rows per thread.
    queries: int  #: Queries per thread.
    across_bits: int  #: log2 of the threads that share queries, and together cover the tile's rows.
    batch: int  #: Queries per block.


TILE_ROWS = 128

# A line of the tile is one row's or query's slice. A spare chunk after it spreads lines over the banks.
_CHUNK_BITS = 3
CHUNKS = 1 << _CHUNK_BITS
_LINE_CHUNKS = CHUNKS + 1
LINE_WORDS = _LINE_CHUNKS * CHUNK_BYTES // 8
_PASS_BITS = 5  # A pass of the block's threads stages 32 lines.
MOST_ITEMS = 32  # Room for any of a thread's arrays. The compiler drops unused items.


@inline
def line_of(tile: Ptr[Any], number: int) -> Ptr[Any]:
    """The start of a line of the tile."""
    return tile + number * _LINE_CHUNKS * int(per_chunk(tile))


@inline
def stage(
    source: Ptr[Any], d: int, column: int, listed: Ptr[Any], count: int, lines: int, tile: Ptr[Any]
) -> None:
    """Widen a slice of the listed rows into `lines` lines of the tile.

    A short chunk is padded with zeros, and lines past `count` repeat the last row.
    """
    per, passes, line = per_chunk(tile), max(1, lines >> _PASS_BITS), thread() >> _CHUNK_BITS
    at = (thread() & CHUNKS - 1) * per
    start, left = source + (column + at), d - column - at
    if left <= 0 or line >= lines:
        return
    items, widened = local(source, MOST_ITEMS), local(tile, per)
    if (address_of(source) | d * size_of(source)) & per * size_of(source) - 1 == 0:
        for i in range(passes):
            copy_items(items + i * per, start + listed[min(line + (i << _PASS_BITS), count - 1)] * d, per)
    else:
        for i in range(passes):
            row = start + listed[min(line + (i << _PASS_BITS), count - 1)] * d
            for j in range(per):
                items[i * per + j] = row[j] if j < left else from_bits(source, 0)
    for i in range(passes):
        for j in range(per):
            widened[j] = widen(items[i * per + j])
        copy_items(line_of(tile, line + (i << _PASS_BITS)) + at, widened, per)


@inline
def accumulate(sums: Ptr[Any], tiling: Tiling, rows: Ptr[Any], queries: Ptr[Any], l2: bool) -> None:
    """Add one chunk of columns to each of a thread's sums."""
    per = per_chunk(sums)
    items, query = local(sums, MOST_ITEMS), local(sums, per)
    for i in range(tiling.rows):
        copy_items(items + i * per, line_of(rows, i << tiling.across_bits), per)
    for j in range(tiling.queries):
        copy_items(query, line_of(queries, j), per)
        for i in range(tiling.rows):
            total = sums[i * tiling.queries + j]
            for c in range(per):
                left, right = items[i * per + c], query[c]
                if l2:
                    left = right = left - right
                total = fma(left, right, total)
            sums[i * tiling.queries + j] = total


@inline
def add_squares(total: Any, is_zero: bool, chunk: Ptr[Any]) -> tuple[Any, bool]:
    """Add a chunk's squares to `total`, and track whether every item so far is zero."""
    items = local(chunk, per_chunk(chunk))
    copy_items(items, chunk, per_chunk(chunk))
    for i in range(per_chunk(chunk)):
        total = fma(items[i], items[i], total)
        is_zero &= items[i] == 0
    return total, is_zero


@inline
def length_of(square: Any, is_zero: bool) -> Any:
    """A vector's length from its square, or NaN if that may have overflowed or underflowed.

    A zero vector gets 1: its dot products are zero, so any length serves.
    """
    length = square_root(square)
    is_measured = as_type_of(square, SHORTEST_ROW) <= length <= as_type_of(square, LONGEST_ROW)
    return as_type_of(square, 1) if is_zero else length if is_measured else as_type_of(square, math.nan)


@inline
def cosine(dot: Any, length: Any, other_length: Any) -> Any:
    ratio, one = divide(dot, multiply(length, other_length)), as_type_of(dot, 1)
    return one if ratio > one else -one if ratio < -one else ratio
