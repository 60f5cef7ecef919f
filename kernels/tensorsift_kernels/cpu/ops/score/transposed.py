"""The transposed scoring kernel, for many queries or short rows: each vector lane holds one row.

A block of rows is transposed once. No query then needs a horizontal sum, and scores come out in order.
"""

from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.ops.score.common import (
    ACCUMULATORS,
    COSINE,
    L2,
    Chunk,
    Queries,
    Scoring,
    cosines,
    lengths_or_nan,
    not_finite,
    unsigned_zeros,
)
from tensorsift_kernels.cpu.runtime.kernel import forbid_inlining, inline, noinline
from tensorsift_kernels.cpu.simd.floats import fma, square_root, widen
from tensorsift_kernels.cpu.simd.partial import store_tail
from tensorsift_kernels.cpu.simd.prefetch import gather, prefetch_far
from tensorsift_kernels.cpu.simd.scalar import zero
from tensorsift_kernels.cpu.simd.shuffle import join, transpose_fours
from tensorsift_kernels.cpu.simd.vector import (
    Vec,
    address,
    iota,
    load,
    minimum,
    per_line,
    poll,
    register_items,
    splat,
    stack,
    store,
)

MAX_ROW_ITEMS = 256  #: A block of longer rows would evict the queries from the first-level cache.
ROWS = 16
_MAX_TILE_QUERIES = 12  # The most queries in a tile.
_BLOCK_ITEMS = MAX_ROW_ITEMS * ROWS
_TILE_SUMS = _MAX_TILE_QUERIES * ROWS
_TILE_ACCUMULATORS = _MAX_TILE_QUERIES * ACCUMULATORS * ROWS
_TWO_BLOCKS = 2 * ROWS
_PRODUCTS, _DISTANCES, _SQUARES = range(3)
_MIN_PREFETCH_ITEMS = 16  # The processor prefetches adjacent rows of fewer items by itself.

#: Queries, and their count.
_QuerySpan = tuple[Ptr[Any], int]


class _Block(NamedTuple):
    """`ROWS` rows, transposed."""

    columns: Ptr[Any]
    d: int
    accumulators: Ptr[Any]  #: Each query's running sums, one after another.
    table: Ptr[Any]
    next_starts: Ptr[np.int64]  #: Where each row of the next block starts in the table.


@noinline
def score_transposed(chunk: Chunk, queries: Queries, scoring: Scoring, stop: Ptr[np.int64]) -> bool:
    """Score a chunk. Returns whether to call `rescore`."""
    forbid_inlining()
    d, q, starts = scoring.d, queries.size, stack(np.int64, _TWO_BLOCKS)
    columns, accumulators = stack(queries.items, _BLOCK_ITEMS), stack(queries.items, _TILE_ACCUMULATORS)
    block, lengths = _Block(columns, d, accumulators, chunk.table, starts + ROWS), splat(columns, ROWS, 0)
    _find_rows(chunk, zero(), d, starts + ROWS)
    non_finite = 0
    for first in range(0, chunk.size, ROWS):
        if poll(stop):
            return False
        store(starts, load(starts + ROWS, ROWS))
        _find_rows(chunk, first + ROWS, d, starts + ROWS)
        _transpose(chunk.table, starts, d, columns)
        done, fetched = 0, zero() if d >= _MIN_PREFETCH_ITEMS or address(chunk.listed) else ROWS
        if scoring.metric == COSINE:
            fetched = _sum(block, (columns, zero() + 1), (zero() + 1, zero() + _SQUARES), fetched)
            lengths = lengths_or_nan(square_root(_total(accumulators, d)))
        while done < q:
            width, fetched = _tile(block, (queries.items + done * d, q - done), scoring.metric, fetched)
            for query in range(done, done + width):
                scores = _total(accumulators + (query - done) * ACCUMULATORS * ROWS, d)
                if scoring.metric == COSINE:
                    scores = cosines(scores, lengths, queries.lengths[query])
                out = queries.out + (query * scoring.pitch + first)
                prefetch_far(out + 4 * ROWS)
                store_tail(out, unsigned_zeros(scores), ROWS, chunk.size - first)
                non_finite |= not_finite(scores)
            done += width
        for row in range(fetched, ROWS):
            _prefetch(block, row)
    return non_finite != 0


@inline
def _find_rows(chunk: Chunk, first: int, d: int, starts: Ptr[np.int64]) -> None:
    """Find where a block's rows start in the table. Rows past the chunk are clamped to its last."""
    if address(chunk.listed):
        for row in range(ROWS):
            starts[row] = chunk.listed[min(first + row, chunk.size - 1)] * d
    else:
        store(starts, minimum(iota(np.int64, ROWS) + first, chunk.size - 1) * d)


@inline
def _transpose(table: Ptr[Any], starts: Ptr[np.int64], d: int, columns: Ptr[Any]) -> None:
    """Transpose a block, four columns at a time. The last four may overlap those before them."""
    if d < 4:
        for at in range(d):
            store(columns + at * ROWS, widen(gather(table + at, starts, ROWS)))
        return
    for step in range(0, d, 4):
        at = min(step, d - 4)
        x, out = table + at, columns + at * ROWS
        column0, column1, column2, column3 = transpose_fours(
            _load_fours(x, starts),
            _load_fours(x, starts + 1),
            _load_fours(x, starts + 2),
            _load_fours(x, starts + 3),
        )
        store(out, join(join(column0, column1), join(column2, column3)))


@inline
def _load_fours(x: Ptr[Any], starts: Ptr[np.int64]) -> Vec:
    """Four items of every fourth row."""
    low = join(load(x + starts[0], 4), load(x + starts[4], 4))
    return join(widen(low), widen(join(load(x + starts[8], 4), load(x + starts[12], 4))))


@inline
def _prefetch(block: _Block, row: int) -> None:
    for at in range(0, block.d, per_line(block.table)):
        prefetch_far(block.table + (block.next_starts[row] + at))


@inline
def _tile(block: _Block, left: _QuerySpan, metric: int, fetched: int) -> tuple[int, int]:
    """Compute sums for some of the remaining queries. Returns how many, and the result of `_sum`.

    The widest tile leaves a quarter of the registers free. A narrow one has just enough sums to hide the
    latency of each, and so takes hardly longer than one query alone.
    """
    widest, count = min(_MAX_TILE_QUERIES, register_items(block.columns) * 3 // (4 * ROWS)), left[1]
    narrow = widest * 2 // 3
    if count == 1:
        return count, _sum_metric(block, left, zero() + 1, metric, fetched)
    if count <= narrow or widest < count <= 2 * narrow:
        return min(count, narrow), _sum_metric(block, left, narrow, metric, fetched)
    return min(count, widest), _sum_metric(block, left, widest, metric, fetched)


@inline
def _sum_metric(block: _Block, queries: _QuerySpan, width: int, metric: int, fetched: int) -> int:
    if metric == L2:
        return _sum(block, queries, (width, zero() + _DISTANCES), fetched)
    return _sum(block, queries, (width, zero() + _PRODUCTS), fetched)


@inline
def _sum(block: _Block, queries: _QuerySpan, tile: tuple[int, int], fetched: int) -> int:
    """Fill `block.accumulators`. Returns how many of the next block's rows have been prefetched by then.

    The loop for each accumulator prefetches one row or, in the last tile, its share of all the rows. The
    tile's width and its kind of terms are constants once inlined, so its sums become registers.
    """
    d, width, sums = block.d, tile[0], stack(block.columns, _TILE_SUMS)
    accumulators, whole = (ACCUMULATORS, d - d % ACCUMULATORS) if d >= ACCUMULATORS else (1, d)
    for accumulator in range(accumulators):
        due = min(ROWS, fetched + (1 if queries[1] > width else ROWS // ACCUMULATORS))
        while fetched < due:
            _prefetch(block, fetched)
            fetched += 1
        for query in range(width):
            store(sums + query * ROWS, splat(sums, ROWS, 0))
        at = accumulator
        while at < whole:
            _step(sums, block, at, queries, tile)
            at += accumulators
        if d - accumulators + accumulator >= whole:
            _step(sums, block, d - accumulators + accumulator, queries, tile)
        for query in range(width):
            store(
                block.accumulators + (query * ACCUMULATORS + accumulator) * ROWS,
                load(sums + query * ROWS, ROWS),
            )
    return fetched


@inline
def _step(sums: Ptr[Any], block: _Block, at: int, queries: _QuerySpan, tile: tuple[int, int]) -> None:
    """Add column `at` to each query's sums. A tile that is wider than its queries repeats the last."""
    (items, count), (width, terms), x = queries, tile, load(block.columns + at * ROWS, ROWS)
    for query in range(width):
        y = x if terms == _SQUARES else splat(sums, ROWS, (items + min(query, count - 1) * block.d)[at])
        left, right = (x - y, x - y) if terms == _DISTANCES else (x, y)
        store(sums + query * ROWS, fma(left, right, load(sums + query * ROWS, ROWS)))


@inline
def _total(accumulators: Ptr[Any], d: int) -> Vec:
    if d < ACCUMULATORS:
        return load(accumulators, ROWS)
    return (_pair(accumulators) + _pair(accumulators + 2 * ROWS)) + (
        _pair(accumulators + 4 * ROWS) + _pair(accumulators + 6 * ROWS)
    )


@inline
def _pair(accumulators: Ptr[Any]) -> Vec:
    return load(accumulators, ROWS) + load(accumulators + ROWS, ROWS)
