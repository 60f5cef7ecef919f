"""`score_listed`. A block stages a query and a tile of its rows as `score` does, for the same bits."""

from typing import Any, NamedTuple, cast

import numpy as np

from tensorsift_kernels.backend import Metric
from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cuda.ops.indices import resolve
from tensorsift_kernels.cuda.ops.score.rescore import rescored
from tensorsift_kernels.cuda.ops.score.tiles import (
    CHUNKS,
    LINE_WORDS,
    TILE_ROWS,
    Tiling,
    accumulate,
    add_squares,
    cosine,
    length_of,
    line_of,
    stage,
)
from tensorsift_kernels.cuda.primitives.dtypes import FLOATS, float_type
from tensorsift_kernels.cuda.primitives.fast_divmod import Divisor, divisor, fast_divmod
from tensorsift_kernels.cuda.primitives.intrinsics import (
    address_of,
    block,
    from_bits,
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
from tensorsift_kernels.cuda.runtime.kernel import Int64s, kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View

_LINES = TILE_ROWS + 1  # The query's is the last.
_TILE_WORDS = _LINES * LINE_WORDS
_ONE_SCORE = Tiling(1, 1, 7, 1)
_COSINE, _L2 = int(Metric.COSINE), int(Metric.L2)


class _Job(NamedTuple):
    """The arguments of a launch."""

    table: Ptr[T]  # type: ignore[valid-type]
    rows: Int64s  #: Or null.
    queries: Ptr[np.uint8]
    out: Ptr[np.uint8]
    n: int
    d: int
    m: int
    metric: int
    tiles: Divisor  #: For each query.


def score_listed(
    gpu: Gpu, launch: Launch, table: View, rows: View | None, queries: View, metric: Metric, out: View
) -> None:
    if out.size:
        (q, m), pointers = out.shape, cast(tuple[Any, Any, Any, Any], (table, rows, queries, out))
        job = _Job(*pointers, table.shape[0], table.shape[1], m, metric, divisor(-(-m // TILE_ROWS)))
        gpu.run(launch, _score_listed[float_type(table)], q * job.tiles.value, job)


@kernel(T=FLOATS)
def _score_listed(job: _Job) -> None:
    tile = pointer_to(wide(job.table), shared(np.int64, _TILE_WORDS))
    listed, query_length, sums = shared(np.int64, _LINES), shared(tile, 1), local(tile, 1)
    query, number = fast_divmod(block(), job.tiles)
    count, at = min(TILE_ROWS, job.m - number * TILE_ROWS), query * job.m + number * TILE_ROWS + thread()
    if thread() < count:
        listed[thread()] = max(0, resolve(job.rows[at], job.n)) if address_of(job.rows) else at
    elif thread() == TILE_ROWS:
        listed[thread()] = query
    sync_block()
    queries, per = pointer_to(tile, job.queries), per_chunk(tile)
    sums[0], square, is_zero = 0, from_bits(tile, 0), True
    for column in steps(0, job.d, CHUNKS * per):
        stage(job.table, job.d, column, listed, count, TILE_ROWS, tile)
        stage(queries, job.d, column, listed + TILE_ROWS, 1, 1, line_of(tile, TILE_ROWS))
        sync_block()
        for item in steps(0, min(CHUNKS * per, job.d - column), per):
            if thread() < _LINES:
                mine = line_of(tile, thread()) + item
                accumulate(sums, _ONE_SCORE, mine, line_of(tile, TILE_ROWS) + item, job.metric == _L2)
                square, is_zero = add_squares(square, is_zero, mine)
        sync_block()
    if thread() == TILE_ROWS:
        query_length[0] = length_of(square, is_zero)
    sync_block()
    if thread() < count:
        total = (
            cosine(sums[0], length_of(square, is_zero), query_length[0]) if job.metric == _COSINE else sums[0]
        )
        if total - total != 0:
            total = rescored(job.table + listed[thread()] * job.d, queries + query * job.d, job.d, job.metric)
        pointer_to(tile, job.out)[at] = total + from_bits(tile, 0)  # Never -0.0.
