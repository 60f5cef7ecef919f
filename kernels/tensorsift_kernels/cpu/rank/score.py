"""Scores rows against queries, a tile of both at a time, with the sums in registers.

Only the length of a row decides the order of its sum: `LANES` running sums along it, and then those in
neighbouring pairs. So a score has the same bits alone or in a batch, masked or not, on any number of threads.

A chunk of the table is cut into `STREAMS` runs, and a tile has a row from each. Neighbouring rows read in
step would defeat the hardware's prefetcher, and halve the speed of a scan.
"""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels.backend import Metric
from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cpu.cpu import Cpu
from tensorsift_kernels.cpu.fetching import prefetch_far
from tensorsift_kernels.cpu.floats import FLOATS, float_type, wide, widen
from tensorsift_kernels.cpu.kernel import inline, int64s, kernel
from tensorsift_kernels.cpu.rank.intrinsics import (
    add_pairs,
    gather,
    join,
    multiply_add,
    register_items,
    square_root,
    unpack,
    unzip,
    unzip_fours,
    zero,
)
from tensorsift_kernels.cpu.simd import (
    Vec,
    address,
    iota,
    load,
    load_first,
    minimum,
    per_line,
    poll,
    recast,
    select,
    splat,
    stack,
    store,
    store_first,
)
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View

LANES = 8  # This fixes the order of summation, so it must not follow the host's vector width.
STREAMS = 4
PASS = 32  #: Queries in one pass over a chunk. They stay in the first-level cache.
WIDEST = 8  #: The most queries in a tile. Scoring that many takes about as long as reading the row.
_SUMS = STREAMS * LANES  # What one query adds to a tile.
_RUN = 16  # Tiles whose scores are put in order together: a cache line for each stream.
BLOCK = STREAMS * _RUN
_TILE_SUMS, _PASS_SCORES = WIDEST * _SUMS, PASS * BLOCK
_SHORT_ROWS = 32  # Short rows at once: enough to hide the loop over their few items.
_SHORT_ITEMS = _SHORT_ROWS * LANES
_CHUNK_BYTES = 512 << 10  # Long streams, which are still in the second-level cache for the next pass.
_CHUNK_ROWS = 4096
# The hardware cannot foresee listed rows, and falls behind when each row has many queries.
_PREFETCH_QUERIES = 4
_TILES_AHEAD = 3
_LINES_AHEAD = 16  # It does follow the rest of a long row.

_COSINE, _L2 = int(Metric.COSINE), int(Metric.L2)

_Rows = tuple[Ptr[Any], Ptr[Any], Ptr[Any], Ptr[Any]]


class Scoring(NamedTuple):
    d: int
    metric: int
    chunk: int  #: The rows that are scored at once, in whole blocks.
    pitch: int  #: From one query's scores to the next.


class Chunk(NamedTuple):
    table: Ptr[Any]
    listed: Ptr[np.int64]  #: Null if the rows are the table's first.
    count: int


def chunk_rows(table: View) -> int:
    rows = min(_CHUNK_ROWS, table.shape[0], _CHUNK_BYTES // max(1, table.shape[1] * table.element.size))
    return rows + -rows % BLOCK or BLOCK


def scan_traffic(table: View, queries: View) -> int:
    """The bytes that take as long to read as this takes to score."""
    (n, d), q = table.shape, queries.shape[0]
    return n * (d + 2 * LANES) * queries.element.size * -(-q // WIDEST)


def score(cpu: Cpu, launch: Launch, table: View, queries: View, metric: Metric, out: View) -> None:
    if not out.size:
        return
    (q, n), d = out.shape, table.shape[1]
    work, stop = cpu.load(score_rows, launch, float_type(table.element)), ctypes.byref(launch.stop)
    scoring, traffic = int64s(Scoring(d, metric, chunk_rows(table), n)), scan_traffic(table, queries)

    def part(first: int, last: int, first_query: int, last_query: int) -> None:
        rows = table.address + first * d * table.element.size
        asked = queries.address + first_query * d * out.element.size
        scores = out.address + (first_query * n + first) * out.element.size
        work(rows, None, last - first, asked, last_query - first_query, scores, scoring, stop)

    if n >= q:
        cpu.map(launch, part, [(*span, 0, q) for span in cpu.spans(n, traffic, _RUN)])
    else:
        cpu.map(launch, part, [(0, n, *span) for span in cpu.spans(q, traffic, WIDEST)])
    launch.check()


@kernel(T=FLOATS)
def score_rows(
    table: Ptr[T],
    listed: Ptr[np.int64],
    n: int,
    query_bytes: Ptr[np.uint8],
    q: int,
    out_bytes: Ptr[np.uint8],
    scoring_table: Ptr[np.int64],
    stop: Ptr[np.int64],
) -> None:
    """Score the first `n` rows, or `n` listed ones if those are no more than a chunk, against `q` queries."""
    scoring = unpack(scoring_table, Scoring)
    queries, out = recast(query_bytes, wide(table)), recast(out_bytes, wide(table))
    first = 0
    while first < n:
        chunk = Chunk(table + first * scoring.d, listed, min(scoring.chunk, n - first))
        for query in range(0, q, PASS):
            scores = out + (query * scoring.pitch + first)
            if scoring.d < LANES:
                if poll(stop):
                    return
                _short_pass(chunk, queries + query * scoring.d, min(PASS, q - query), scores, scoring)
            elif not _pass(chunk, queries + query * scoring.d, min(PASS, q - query), scores, scoring, stop):
                return
        first += scoring.chunk


@inline
def _pass(
    chunk: Chunk, queries: Ptr[Any], q: int, out: Ptr[Any], scoring: Scoring, stop: Ptr[np.int64]
) -> bool:
    """Score a chunk against up to `PASS` queries, or return False if cancelled."""
    d, cosine, share = scoring.d, scoring.metric == _COSINE, -(-chunk.count // STREAMS)
    # A block holds `_RUN` tiles in turn. There is one for each query, and one for the rows' lengths.
    blocks, lengths = stack(queries, _PASS_SCORES), stack(queries, BLOCK)
    query_lengths = stack(queries, PASS)
    if cosine:
        for query in range(0, q, STREAMS):
            store(query_lengths + query, _lengths(_rows(queries, d, query, 1, q), d))
    for first in range(0, share, _RUN):
        for tile in range(first, min(first + _RUN, share)):
            if poll(stop):
                return False
            rows = _tile_rows(chunk, d, tile, share)
            if address(chunk.listed) or q >= _PREFETCH_QUERIES:
                _prefetch(_tile_rows(chunk, d, min(tile + _TILES_AHEAD, share - 1), share), d)
            at = (tile - first) * STREAMS
            _tiles(rows, queries, q, blocks + at, scoring)
            if cosine:
                store(lengths + at, _lengths(rows, d))
        for query in range(q):
            scores = load(blocks + query * BLOCK, BLOCK)
            if cosine:
                scores = _cosines(scores, load(lengths, BLOCK), query_lengths[query])
            _write(scores, out + query * scoring.pitch, first, share, chunk.count)
    return True


@inline
def _short_pass(chunk: Chunk, queries: Ptr[Any], q: int, out: Ptr[Any], scoring: Scoring) -> None:
    """As `_pass`, for rows that would not fill `LANES`. Each has a lane, and is summed from left to right."""
    d, cosine = scoring.d, scoring.metric == _COSINE
    starts, columns = stack(np.int64, _SHORT_ROWS), stack(queries, _SHORT_ITEMS)
    query_lengths, nothing = stack(queries, PASS), splat(queries, _SHORT_ROWS, 0)
    if cosine:
        for query in range(0, q, STREAMS):
            store(query_lengths + query, _lengths(_rows(queries, d, query, 1, q), d))
    for first in range(0, chunk.count, _SHORT_ROWS):
        rows = minimum(iota(np.int64, _SHORT_ROWS) + first, chunk.count - 1)
        store(starts, rows * d)
        if address(chunk.listed):
            for row in range(_SHORT_ROWS):
                starts[row] = chunk.listed[min(first + row, chunk.count - 1)] * d
        squares = nothing
        for at in range(d):
            x = widen(gather(chunk.table + at, starts, _SHORT_ROWS))
            store(columns + at * _SHORT_ROWS, x)
            squares = multiply_add(x, x, squares)
        for query in range(q):
            scores = nothing
            for at in range(d):
                x = load(columns + at * _SHORT_ROWS, _SHORT_ROWS)
                y = splat(queries, _SHORT_ROWS, queries[query * d + at])
                left, right = (x - y, x - y) if scoring.metric == _L2 else (x, y)
                scores = multiply_add(left, right, scores)
            if cosine:
                scores = _cosines(scores, square_root(squares), query_lengths[query])
            store_first(out + (query * scoring.pitch + first), _plain(scores), chunk.count - first)


@inline
def _cosines(dots: Vec, lengths: Vec, query_length: float) -> Vec:
    return select((lengths == 0) | (query_length == 0), 0, dots / (lengths * query_length))


@inline
def _plain(scores: Vec) -> Vec:
    """Zeros and NaNs lose their signs and payloads, which `search` could not get back from its keys."""
    return select(scores == scores, scores + 0, math.nan)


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
        return _rows(chunk.table, d, tile, share, chunk.count)
    one, two, three, four = _rows(chunk.listed, 1, tile, share, chunk.count)
    table = chunk.table
    return table + one[0] * d, table + two[0] * d, table + three[0] * d, table + four[0] * d


@inline
def _prefetch(rows: _Rows, d: int) -> None:
    line = per_line(rows[0])
    for at in range(min(-(-d // line), _LINES_AHEAD)):
        prefetch_far(rows[0] + at * line)
        prefetch_far(rows[1] + at * line)
        prefetch_far(rows[2] + at * line)
        prefetch_far(rows[3] + at * line)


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
    if scoring.metric == _L2:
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
    whole, lanes = d - d % LANES, zero() + LANES
    for query in range(width):
        store(sums + query * _SUMS, splat(sums, _SUMS, 0))
    for at in range(0, whole, LANES):
        _step(sums, _read(rows, at, lanes), queries + at, (width, d, lanes), l2)
    if whole < d:
        _step(sums, _read(rows, whole, d - whole), queries + whole, (width, d, d - whole), l2)


@inline
def _step(sums: Ptr[Any], x: Vec, queries: Ptr[Any], shape: tuple[int, int, int], l2: bool) -> None:
    width, d, count = shape
    for query in range(width):
        y = load_first(queries + query * d, LANES, count)
        y = join(join(y, y), join(y, y))
        # Subtracting first keeps a distance accurate far from the origin.
        left, right = (x - y, x - y) if l2 else (x, y)
        store(sums + query * _SUMS, multiply_add(left, right, load(sums + query * _SUMS, _SUMS)))


@inline
def _read(rows: _Rows, at: int, count: int) -> Vec:
    """`count` items of each row, side by side and padded with zeros."""
    low = join(load_first(rows[0] + at, LANES, count), load_first(rows[1] + at, LANES, count))
    high = join(load_first(rows[2] + at, LANES, count), load_first(rows[3] + at, LANES, count))
    return join(widen(low), widen(high))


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
    sums, whole = splat(wide(rows[0]), _SUMS, 0), d - d % LANES
    for at in range(0, whole, LANES):
        x = _read(rows, at, zero() + LANES)
        sums = multiply_add(x, x, sums)
    if whole < d:
        x = _read(rows, whole, d - whole)
        sums = multiply_add(x, x, sums)
    return square_root(_totals(sums))


@inline
def _write(block: Vec, out: Ptr[Any], first: int, share: int, count: int) -> None:
    """Put a block's scores in the order of their rows."""
    even, odd = unzip(_plain(block))
    (one, three), (two, four) = unzip(even), unzip(odd)
    run, left = share - first, count - first
    store_first(out + first, one, run)
    store_first(out + (first + share), two, max(0, min(run, left - share)))
    store_first(out + (first + 2 * share), three, max(0, min(run, left - 2 * share)))
    store_first(out + (first + 3 * share), four, max(0, min(run, left - 3 * share)))
