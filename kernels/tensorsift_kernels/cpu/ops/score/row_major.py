"""The row-major scoring kernel: a row's accumulators are vector lanes.

A *tile* is a few rows and a few queries. A chunk of the table is split into `STREAMS` runs of rows, and a
tile has a row from each. Reading neighbouring rows in step would defeat the hardware prefetcher, and halve
the speed of a scan.
"""

from typing import Any

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.ops.score.common import (
    ACCUMULATORS,
    COSINE,
    L2,
    PASS_QUERIES,
    Chunk,
    Queries,
    Scoring,
    cosines,
    lengths_or_nan,
    not_finite,
    unsigned_zeros,
)
from tensorsift_kernels.cpu.runtime.kernel import forbid_inlining, inline, noinline
from tensorsift_kernels.cpu.simd.floats import add_pairs, fma, square_root, wide, widen
from tensorsift_kernels.cpu.simd.partial import store_tail
from tensorsift_kernels.cpu.simd.prefetch import prefetch_far
from tensorsift_kernels.cpu.simd.scalar import zero
from tensorsift_kernels.cpu.simd.shuffle import join, unzip, unzip_fours
from tensorsift_kernels.cpu.simd.vector import (
    Vec,
    address,
    iota,
    load,
    per_line,
    poll,
    register_items,
    select,
    splat,
    stack,
    store,
)

STREAMS = 4
MAX_TILE_QUERIES = 8  #: The most queries in a tile. Scoring that many takes about as long as reading the row.
_SUMS = STREAMS * ACCUMULATORS  # The accumulators of one query in a tile.
_BLOCK_TILES = 16  # Tiles whose scores are reordered together: a cache line for each stream.
BLOCK = STREAMS * _BLOCK_TILES
_TILE_SUMS, _PASS_SCORES = MAX_TILE_QUERIES * _SUMS, PASS_QUERIES * BLOCK
# The hardware prefetcher cannot predict listed rows, and falls behind from this many queries per row.
_PREFETCH_QUERIES = 4
_TILES_AHEAD = 3
_LINES_AHEAD = 16  # The hardware prefetcher follows the rest of a long row.

_Rows = tuple[Ptr[Any], Ptr[Any], Ptr[Any], Ptr[Any]]


@noinline
def score_row_major(chunk: Chunk, queries: Queries, scoring: Scoring, stop: Ptr[np.int64]) -> bool:
    """Score a chunk whose rows have `ACCUMULATORS` items or more. Returns whether to call `rescore`."""
    forbid_inlining()
    d, q, cosine, stream_rows = scoring.d, queries.size, scoring.metric == COSINE, -(-chunk.size // STREAMS)
    # A block holds the scores of `_BLOCK_TILES` tiles. Each query has one, and so do the rows' lengths.
    blocks, lengths = stack(queries.items, _PASS_SCORES), stack(queries.items, BLOCK)
    non_finite = 0
    for first in range(0, stream_rows, _BLOCK_TILES):
        for tile in range(first, min(first + _BLOCK_TILES, stream_rows)):
            if poll(stop):
                return False
            rows = _tile_rows(chunk, d, tile, stream_rows)
            if address(chunk.listed) or q >= _PREFETCH_QUERIES:
                _prefetch(_tile_rows(chunk, d, min(tile + _TILES_AHEAD, stream_rows - 1), stream_rows), d)
            at = (tile - first) * STREAMS
            _tiles(rows, queries.items, q, blocks + at, scoring)
            if cosine:
                store(lengths + at, lengths_or_nan(_lengths(rows, d)))
        for query in range(q):
            scores = load(blocks + query * BLOCK, BLOCK)
            if cosine:
                scores = cosines(scores, load(lengths, BLOCK), queries.lengths[query])
            non_finite |= not_finite(scores)
            _write(scores, queries.out + query * scoring.pitch, first, stream_rows, chunk.size)
    return non_finite != 0


@inline
def compute_lengths(queries: Queries, d: int) -> None:
    """Fill `queries.lengths`."""
    if d >= ACCUMULATORS:
        for query in range(0, queries.size, STREAMS):
            store(queries.lengths + query, _lengths(_rows(queries.items, d, query, 1, queries.size), d))
        return
    for query in range(queries.size):
        total = splat(queries.items, 1, 0)
        for at in range(query * d, (query + 1) * d):
            total = fma(load(queries.items + at, 1), load(queries.items + at, 1), total)
        store(queries.lengths + query, square_root(total))


@inline
def _rows(table: Ptr[Any], d: int, first: int, step: int, count: int) -> _Rows:
    """Four rows `step` apart. Rows past `count` are clamped to the last."""
    last = count - 1
    return (
        table + first * d,
        table + min(first + step, last) * d,
        table + min(first + 2 * step, last) * d,
        table + min(first + 3 * step, last) * d,
    )


@inline
def _tile_rows(chunk: Chunk, d: int, tile: int, stream_rows: int) -> _Rows:
    if not address(chunk.listed):
        return _rows(chunk.table, d, tile, stream_rows, chunk.size)
    row0, row1, row2, row3 = _rows(chunk.listed, 1, tile, stream_rows, chunk.size)
    table = chunk.table
    return table + row0[0] * d, table + row1[0] * d, table + row2[0] * d, table + row3[0] * d


@inline
def _prefetch(rows: _Rows, d: int) -> None:
    line = per_line(rows[0])
    for at in range(min(-(-d // line), _LINES_AHEAD)):
        _prefetch_at(rows, at * line)


@inline
def _prefetch_at(rows: _Rows, at: int) -> None:
    prefetch_far(rows[0] + at)
    prefetch_far(rows[1] + at)
    prefetch_far(rows[2] + at)
    prefetch_far(rows[3] + at)


@inline
def _tiles(rows: _Rows, queries: Ptr[Any], q: int, blocks: Ptr[Any], scoring: Scoring) -> None:
    """Cover `q` queries with the widest tiles whose sums take no more than half the registers."""
    done, widest = zero(), register_items(queries) // (2 * _SUMS)
    while widest >= 8 and q - done >= 8:
        done += _tile(rows, queries + done * scoring.d, zero() + 8, blocks + done * BLOCK, scoring)
    while widest >= 4 and q - done >= 4:
        done += _tile(rows, queries + done * scoring.d, zero() + 4, blocks + done * BLOCK, scoring)
    while widest >= 2 and q - done >= 2:
        done += _tile(rows, queries + done * scoring.d, zero() + 2, blocks + done * BLOCK, scoring)
    while done < q:
        done += _tile(rows, queries + done * scoring.d, zero() + 1, blocks + done * BLOCK, scoring)


@inline
def _tile(rows: _Rows, queries: Ptr[Any], width: int, blocks: Ptr[Any], scoring: Scoring) -> int:
    """Score one tile, and return `width`.

    `width` is a constant once inlined, so the loops over it unroll and `sums` become registers.
    """
    d, sums = scoring.d, stack(queries, _TILE_SUMS)
    if scoring.metric == L2:
        _sum(sums, rows, queries, (width, d), True)
    else:
        _sum(sums, rows, queries, (width, d), False)
    if width < 4:
        for query in range(width):
            store(sums + query * STREAMS, _totals(load(sums + query * _SUMS, _SUMS)))
    for query in range(0, width - 3, 4):
        store(sums + query * STREAMS, _four_totals(sums + query * _SUMS))
    for query in range(width):
        store(blocks + query * BLOCK, load(sums + query * STREAMS, STREAMS))
    return width


@inline
def _sum(sums: Ptr[Any], rows: _Rows, queries: Ptr[Any], shape: tuple[int, int], l2: bool) -> None:
    width, d = shape
    for query in range(width):
        store(sums + query * _SUMS, splat(sums, _SUMS, 0))
    for at in range(0, d - ACCUMULATORS + 1, ACCUMULATORS):
        _step(sums, _read(rows, at), queries + at, (width, d, zero()), l2)
    if d % ACCUMULATORS:
        _step(sums, _read_last(rows, d), queries + (d - ACCUMULATORS), (width, d, -d % ACCUMULATORS), l2)


@inline
def _step(sums: Ptr[Any], x: Vec, queries: Ptr[Any], shape: tuple[int, int, int], l2: bool) -> None:
    width, d, counted = shape
    for query in range(width):
        y = _zero_first(load(queries + query * d, ACCUMULATORS), counted)
        y = join(join(y, y), join(y, y))
        # Subtracting first keeps a distance accurate far from the origin.
        left, right = (x - y, x - y) if l2 else (x, y)
        store(sums + query * _SUMS, fma(left, right, load(sums + query * _SUMS, _SUMS)))


@inline
def _zero_first(items: Vec, counted: int) -> Vec:
    return select(iota(np.int32, ACCUMULATORS) < counted, 0, items)


@inline
def _read(rows: _Rows, at: int) -> Vec:
    """`ACCUMULATORS` items of each row, side by side."""
    low = join(widen(load(rows[0] + at, ACCUMULATORS)), widen(load(rows[1] + at, ACCUMULATORS)))
    return join(low, join(widen(load(rows[2] + at, ACCUMULATORS)), widen(load(rows[3] + at, ACCUMULATORS))))


@inline
def _read_last(rows: _Rows, d: int) -> Vec:
    """The last `ACCUMULATORS` items of each row, with zeros for those already summed."""
    return select(
        iota(np.int32, _SUMS) & ACCUMULATORS - 1 < -d % ACCUMULATORS, 0, _read(rows, d - ACCUMULATORS)
    )


@inline
def _totals(sums: Vec) -> Vec:
    """Each row's total."""
    even, odd = unzip(sums)
    even_pairs, odd_pairs = unzip(even + odd)
    low, high = unzip(even_pairs + odd_pairs)
    return low + high


@inline
def _four_totals(sums: Ptr[Any]) -> Vec:
    """`_totals` of four queries, which share each shuffle."""
    first = add_pairs(load(sums, _SUMS), load(sums + _SUMS, _SUMS))
    second = add_pairs(load(sums + 2 * _SUMS, _SUMS), load(sums + 3 * _SUMS, _SUMS))
    low, high = unzip_fours(add_pairs(first, second))
    return low + high


@inline
def _lengths(rows: _Rows, d: int) -> Vec:
    sums = splat(wide(rows[0]), _SUMS, 0)
    for at in range(0, d - ACCUMULATORS + 1, ACCUMULATORS):
        x = _read(rows, at)
        sums = fma(x, x, sums)
        _prefetch_at(rows, d + at)  # These rows are cached already, so memory is free to fetch the next.
    if d % ACCUMULATORS:
        x = _read_last(rows, d)
        sums = fma(x, x, sums)
    return square_root(_totals(sums))


@inline
def _write(block: Vec, out: Ptr[Any], first: int, stream_rows: int, count: int) -> None:
    """Write a block's scores in the order of their rows."""
    even, odd = unzip(unsigned_zeros(block))
    (stream0, stream2), (stream1, stream3) = unzip(even), unzip(odd)
    stream_left, left = stream_rows - first, count - first
    store_tail(out + first, stream0, _BLOCK_TILES, stream_left)
    store_tail(
        out + (first + stream_rows), stream1, _BLOCK_TILES, max(0, min(stream_left, left - stream_rows))
    )
    store_tail(
        out + (first + 2 * stream_rows),
        stream2,
        _BLOCK_TILES,
        max(0, min(stream_left, left - 2 * stream_rows)),
    )
    store_tail(
        out + (first + 3 * stream_rows),
        stream3,
        _BLOCK_TILES,
        max(0, min(stream_left, left - 3 * stream_rows)),
    )
