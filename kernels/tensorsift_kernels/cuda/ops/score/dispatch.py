"""Scores of table rows against queries, as a tiled matrix product.

One thread computes a whole score, by fused multiply-adds in column order, so its bits depend only on the row
and the query. A block stages 128 rows and its queries in shared memory, a slice of columns at a time, and
each thread keeps the sums of a few rows by a few queries in registers. Under a mask, the block first lists
the rows that any of its queries keeps, and stages only those.

A score is never -0.0 or NaN, so `topk` can recover every score from its sort key.
"""

from typing import Any, NamedTuple, cast

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.backend import Metric
from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cuda.ops.score.rescore import rescored
from tensorsift_kernels.cuda.ops.score.tiles import (
    CHUNKS,
    LINE_WORDS,
    MOST_ITEMS,
    TILE_ROWS,
    Tiling,
    accumulate,
    add_squares,
    cosine,
    length_of,
    line_of,
    stage,
)
from tensorsift_kernels.cuda.primitives.fast_divmod import Divisor, divisor, fast_divmod
from tensorsift_kernels.cuda.primitives.intrinsics import (
    address_of,
    atomic_add,
    block,
    from_bits,
    leading_zeros,
    local,
    per_chunk,
    pointer_to,
    shared,
    steps,
    sync_block,
    thread,
    wide,
)
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import THREADS, inline, kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import FLOAT32, FLOAT64, DType, Kind, View

_FEW = Tiling(1, 4, 7, 8)  # For few queries, where memory is the limit. It wastes little arithmetic.
_MANY = Tiling(4, 8, 5, 64)  # Twelve reads of shared memory feed 128 multiply-adds.
_MAX_SPAN = 8 * TILE_ROWS  # A span is the rows from which one block lists those that the mask keeps.
_SPANS_SHARE = 16  # Spans grow only while there are `max_blocks / 16` blocks: two for each multiprocessor.

_LINES = TILE_ROWS + _MANY.batch
_TILE_WORDS = _LINES * LINE_WORDS
_LISTED = _MAX_SPAN + _MANY.batch + 1  # The block's rows, its queries, and how many rows there are.

_TABLES = {
    FLOAT32: "float32",
    DType(Kind.FLOAT, 2): "uint16",
    DType(Kind.BFLOAT, 2): "int16",
    FLOAT64: "float64",
}
_COSINE, _L2 = int(Metric.COSINE), int(Metric.L2)


class _Job(NamedTuple):
    """The arguments of a launch."""

    table: Ptr[T]  # type: ignore[valid-type]
    queries: Ptr[np.uint8]
    out: Ptr[np.uint8]
    mask: Ptr[np.uint8]  #: Or null.
    mask_pitch: int
    n: int
    d: int
    q: int
    metric: int
    span: int  #: Rows per block.
    batches: Divisor  #: Batches of queries. Blocks with the same rows are adjacent, for cache hits.


def score(
    gpu: Gpu, launch: Launch, table: View, queries: View, metric: Metric, out: View, mask: View | None = None
) -> None:
    """As `Backend.score`. Scores that the `mask [q, n]` drops may be left unwritten."""
    if not out.size:
        return
    (n, d), q = table.shape, queries.shape[0]
    if q <= _FEW.batch:
        counters.count("cuda.score.few_queries")
        chosen, batches = _score_few, 1
    else:
        counters.count("cuda.score.many_queries")
        chosen, batches = _score_many, -(-q // _MANY.batch)
    span = TILE_ROWS
    while mask and span < _MAX_SPAN and n * batches * _SPANS_SHARE > span * gpu.max_blocks:
        span *= 2
    if mask:
        counters.count("cuda.score.skip_masked_rows")
    if span > TILE_ROWS:
        counters.count("cuda.score.long_spans")
    pointers = cast(tuple[Any, Any, Any, Any], (table, queries, out, mask))
    job = _Job(*pointers, mask.strides[0] if mask else 0, n, d, q, metric, span, divisor(batches))
    gpu.run(launch, chosen[_TABLES[table.dtype]], -(-n // span) * batches, job)


@kernel(T=tuple(_TABLES.values()))
def _score_few(job: _Job) -> None:
    tile = pointer_to(wide(job.table), shared(np.int64, _TILE_WORDS))
    _score_span(job, _FEW, tile, shared(tile, _LINES), shared(np.int32, _LISTED))


@kernel(T=tuple(_TABLES.values()))
def _score_many(job: _Job) -> None:
    tile = pointer_to(wide(job.table), shared(np.int64, _TILE_WORDS))
    _score_span(job, _MANY, tile, shared(tile, _LINES), shared(np.int32, _LISTED))


@inline
def _score_span(job: _Job, tiling: Tiling, tile: Ptr[Any], lengths: Ptr[Any], listed: Ptr[np.int32]) -> None:
    """Score this block's span of rows against its batch of queries, a tile at a time."""
    span, batch = fast_divmod(block(), job.batches)
    first_row, first_query = span * job.span, batch * tiling.batch
    query_count = min(tiling.batch, job.q - first_query)
    count = _list_lines(job, first_row, first_query, query_count, listed)
    table, queries = job.table + first_row * job.d, pointer_to(tile, job.queries) + first_query * job.d
    out = pointer_to(tile, job.out) + (first_query * job.n + first_row)
    my_row, my_query = (
        thread() & (1 << tiling.across_bits) - 1,
        (thread() >> tiling.across_bits) * tiling.queries,
    )
    per, sums = per_chunk(tile), local(tile, MOST_ITEMS)
    for start in range(0, count, TILE_ROWS):
        rows, square, is_zero = min(TILE_ROWS, count - start), from_bits(tile, 0), True
        for i in range(tiling.rows * tiling.queries):
            sums[i] = 0
        for column in steps(0, job.d, CHUNKS * per):
            stage(table, job.d, column, listed + start, rows, TILE_ROWS, tile)
            stage(
                queries,
                job.d,
                column,
                listed + _MAX_SPAN,
                query_count,
                tiling.batch,
                line_of(tile, TILE_ROWS),
            )
            sync_block()
            for at in steps(0, min(CHUNKS * per, job.d - column), per):
                if my_query < query_count:
                    mine = line_of(tile, my_row) + at, line_of(tile, TILE_ROWS + my_query) + at
                    if job.metric == _L2:  # Two copies, so that the inner loop has no branch.
                        accumulate(sums, tiling, mine[0], mine[1], True)
                    else:
                        accumulate(sums, tiling, mine[0], mine[1], False)
                if job.metric == _COSINE and thread() < TILE_ROWS + query_count:
                    square, is_zero = add_squares(square, is_zero, line_of(tile, thread()) + at)
            sync_block()
        if thread() < _LINES:
            lengths[thread()] = length_of(square, is_zero)
        sync_block()
        nonfinite = 0
        for i in range(tiling.rows):
            for j in range(tiling.queries):
                row, query = my_row + (i << tiling.across_bits), my_query + j
                if row < rows and query < query_count:
                    total = sums[i * tiling.queries + j]
                    if job.metric == _COSINE:
                        total = cosine(total, lengths[row], lengths[TILE_ROWS + query])
                    out[query * job.n + listed[start + row]] = total + from_bits(tile, 0)  # Never -0.0.
                    nonfinite |= (total - total != 0) << i * tiling.queries + j
        while nonfinite:
            bit = 63 - leading_zeros(nonfinite)
            nonfinite ^= 1 << bit
            row = listed[start + my_row + (bit // tiling.queries << tiling.across_bits)]
            query = my_query + bit % tiling.queries
            out[query * job.n + row] = rescored(
                table + row * job.d, queries + query * job.d, job.d, job.metric
            )
        sync_block()


@inline
def _list_lines(job: _Job, first_row: int, first_query: int, query_count: int, listed: Ptr[np.int32]) -> int:
    """List the block's rows and queries, counted from its first, and return how many rows there are."""
    count = listed + (_LISTED - 1)
    if thread() < query_count:
        listed[_MAX_SPAN + thread()] = thread()
    count[0] = 0
    sync_block()
    mask = job.mask + (first_query * job.mask_pitch + first_row)
    for row in range(thread(), min(job.span, job.n - first_row), THREADS):
        wanted = address_of(job.mask) == 0
        for query in range(0 if wanted else query_count if job.mask_pitch else 1):
            wanted |= mask[query * job.mask_pitch + row] != 0
        if wanted:
            listed[atomic_add(count, 1)] = row
    sync_block()
    return int(count[0])
