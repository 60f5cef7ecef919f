"""Scores with a row's running sums in the lanes, a tile of rows and queries at a time.

A chunk of the table is cut into `STREAMS` runs, and a tile has a row from each. Neighbouring rows read in
step would defeat the hardware's prefetcher, and halve the speed of a scan.
"""

from typing import Any

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.ops.score.common import (
    CHAINS,
    COSINE,
    L2,
    PASS,
    Chunk,
    Queries,
    Scoring,
    cosines,
    measurable,
    not_finite,
    unsigned_zeros,
)
from tensorsift_kernels.cpu.runtime.kernel import apart, inline, keep_apart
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
WIDEST = 8  #: The most queries in a tile. Scoring that many takes about as long as reading the row.
_SUMS = STREAMS * CHAINS  # What one query adds to a tile.
_RUN = 16  # Tiles whose scores are put in order together: a cache line for each stream.
BLOCK = STREAMS * _RUN
_TILE_SUMS, _PASS_SCORES = WIDEST * _SUMS, PASS * BLOCK
# The hardware cannot foresee listed rows, and falls behind when each row has many queries.
_PREFETCH_QUERIES = 4
_TILES_AHEAD = 3
_LINES_AHEAD = 16  # It does follow the rest of a long row.

_Rows = tuple[Ptr[Any], Ptr[Any], Ptr[Any], Ptr[Any]]


@apart
def score_along(chunk: Chunk, queries: Queries, scoring: Scoring, stop: Ptr[np.int64]) -> bool:
    """For rows of `CHAINS` items or more. Returns whether some score may not be finite."""
    keep_apart()
    d, q, cosine, share = scoring.d, queries.size, scoring.metric == COSINE, -(-chunk.size // STREAMS)
    # A block holds `_RUN` tiles in turn. There is one for each query, and one for the rows' lengths.
    blocks, lengths = stack(queries.items, _PASS_SCORES), stack(queries.items, BLOCK)
    doubtful = 0
    for first in range(0, share, _RUN):
        for tile in range(first, min(first + _RUN, share)):
            if poll(stop):
                return False
            rows = _tile_rows(chunk, d, tile, share)
            if address(chunk.listed) or q >= _PREFETCH_QUERIES:
                _prefetch(_tile_rows(chunk, d, min(tile + _TILES_AHEAD, share - 1), share), d)
            at = (tile - first) * STREAMS
            _tiles(rows, queries.items, q, blocks + at, scoring)
            if cosine:
                store(lengths + at, measurable(_lengths(rows, d)))
        for query in range(q):
            scores = load(blocks + query * BLOCK, BLOCK)
            if cosine:
                scores = cosines(scores, load(lengths, BLOCK), queries.lengths[query])
            doubtful |= not_finite(scores)
            _write(scores, queries.out + query * scoring.pitch, first, share, chunk.size)
    return doubtful != 0


@inline
def measure(queries: Queries, d: int) -> None:
    """Set their lengths."""
    if d >= CHAINS:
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
    """Four rows `step` apart. Any that lie past `count` repeat the last."""
    last = count - 1
    return (
        table + first * d,
        table + min(first + step, last) * d,
        table + min(first + 2 * step, last) * d,
        table + min(first + 3 * step, last) * d,
    )


@inline
def _tile_rows(chunk: Chunk, d: int, tile: int, share: int) -> _Rows:
    if not address(chunk.listed):
        return _rows(chunk.table, d, tile, share, chunk.size)
    one, two, three, four = _rows(chunk.listed, 1, tile, share, chunk.size)
    table = chunk.table
    return table + one[0] * d, table + two[0] * d, table + three[0] * d, table + four[0] * d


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
    """`width` is a constant once inlined, so the loops over it unroll and `sums` become registers."""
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
    for at in range(0, d - CHAINS + 1, CHAINS):
        _step(sums, _read(rows, at), queries + at, (width, d, zero()), l2)
    if d % CHAINS:
        _step(sums, _read_last(rows, d), queries + (d - CHAINS), (width, d, -d % CHAINS), l2)


@inline
def _step(sums: Ptr[Any], x: Vec, queries: Ptr[Any], shape: tuple[int, int, int], l2: bool) -> None:
    width, d, counted = shape
    for query in range(width):
        y = _without(load(queries + query * d, CHAINS), counted)
        y = join(join(y, y), join(y, y))
        # Subtracting first keeps a distance accurate far from the origin.
        left, right = (x - y, x - y) if l2 else (x, y)
        store(sums + query * _SUMS, fma(left, right, load(sums + query * _SUMS, _SUMS)))


@inline
def _without(items: Vec, counted: int) -> Vec:
    return select(iota(np.int32, CHAINS) < counted, 0, items)


@inline
def _read(rows: _Rows, at: int) -> Vec:
    """A turn's items of each row, side by side."""
    low = join(widen(load(rows[0] + at, CHAINS)), widen(load(rows[1] + at, CHAINS)))
    return join(low, join(widen(load(rows[2] + at, CHAINS)), widen(load(rows[3] + at, CHAINS))))


@inline
def _read_last(rows: _Rows, d: int) -> Vec:
    """The last items of each row, with zeros for those that whole turns have counted."""
    return select(iota(np.int32, _SUMS) & CHAINS - 1 < -d % CHAINS, 0, _read(rows, d - CHAINS))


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
    for at in range(0, d - CHAINS + 1, CHAINS):
        x = _read(rows, at)
        sums = fma(x, x, sums)
        _prefetch_at(rows, d + at)  # These rows are in the cache by now, so memory is free to send the next.
    if d % CHAINS:
        x = _read_last(rows, d)
        sums = fma(x, x, sums)
    return square_root(_totals(sums))


@inline
def _write(block: Vec, out: Ptr[Any], first: int, share: int, count: int) -> None:
    """Put a block's scores in the order of their rows."""
    even, odd = unzip(unsigned_zeros(block))
    (one, three), (two, four) = unzip(even), unzip(odd)
    run, left = share - first, count - first
    store_tail(out + first, one, _RUN, run)
    store_tail(out + (first + share), two, _RUN, max(0, min(run, left - share)))
    store_tail(out + (first + 2 * share), three, _RUN, max(0, min(run, left - 2 * share)))
    store_tail(out + (first + 3 * share), four, _RUN, max(0, min(run, left - 3 * share)))
