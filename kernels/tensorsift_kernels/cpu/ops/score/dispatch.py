"""`score`. A score has the same bits alone or in a batch, masked or not, on any number of threads."""

import ctypes

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.backend import Metric
from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cpu.ops.score.common import (
    ACCUMULATORS,
    COSINE,
    PASS_QUERIES,
    Chunk,
    Queries,
    Scoring,
)
from tensorsift_kernels.cpu.ops.score.rescore import rescore
from tensorsift_kernels.cpu.ops.score.row_major import (
    BLOCK,
    MAX_TILE_QUERIES,
    compute_lengths,
    score_row_major,
)
from tensorsift_kernels.cpu.ops.score.transposed import MAX_ROW_ITEMS, ROWS, score_transposed
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import int64s, invoke, kernel, unpack
from tensorsift_kernels.cpu.runtime.parallel_for import PARTS_PER_THREAD, Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.floats import FLOATS, float_type, wide
from tensorsift_kernels.cpu.simd.scalar import null
from tensorsift_kernels.cpu.simd.vector import poll, recast, stack
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View

_CHUNK_BYTES = 512 << 10  # Long enough to stream, and still in the second-level cache for the next pass.
_CHUNK_ROWS = 4096
# Transposing this many items of a row costs as much as one query's horizontal sum. AVX-512 halves the latter,
# since its tiles hold several queries that share their shuffles.
_ITEMS_PER_QUERY = 24


def scoring_for(cpu: Cpu, table: View, metric: Metric, q: int, pitch: int) -> ctypes.Array[ctypes.c_int64]:
    """A `Scoring` for batches of `q` queries, ready to pass to a kernel."""
    d, items = table.shape[1], _ITEMS_PER_QUERY // (2 if cpu.level == "avx512" else 1)
    transposed_from = d // items if d <= MAX_ROW_ITEMS else PASS_QUERIES + 1
    is_transposed = min(q, PASS_QUERIES) >= transposed_from  # What `score_rows` chooses for a full pass.
    counters.count("cpu.score.transposed" if is_transposed else "cpu.score.row_major")
    return int64s(Scoring(d, metric, chunk_rows(table), pitch, transposed_from))


def chunk_rows(table: View) -> int:
    """How many rows to score at once."""
    rows = min(_CHUNK_ROWS, table.shape[0], _CHUNK_BYTES // max(1, table.shape[1] * table.dtype.size))
    return rows + -rows % BLOCK or BLOCK


def scan_traffic(table: View, queries: View) -> int:
    """The cost of scoring, as the number of bytes that take as long to read."""
    (n, d), q = table.shape, queries.shape[0]
    return n * (d + 2 * ACCUMULATORS) * queries.dtype.size * -(-q // MAX_TILE_QUERIES)


def score(cpu: Cpu, launch: Launch, table: View, queries: View, metric: Metric, out: View) -> None:
    if not out.size:
        return
    (q, n), d = out.shape, table.shape[1]
    scorer, stop = cpu.load(score_rows, launch, float_type(table.dtype)), ctypes.byref(launch.stop)
    by_rows = n >= q
    if not by_rows:
        counters.count("cpu.score.by_queries")
    # Parts are whole blocks of rows, or whole passes of queries, unless that would leave threads idle.
    count, preferred, least = (n, BLOCK, ROWS) if by_rows else (q, PASS_QUERIES, MAX_TILE_QUERIES)
    multiple = preferred if count >= PARTS_PER_THREAD * cpu.threads * preferred else least
    sizes = n, q, d * table.dtype.size, out.dtype.size
    args = scorer, table, queries, out, *sizes, by_rows, scoring_for(cpu, table, metric, q, n), stop
    parallel_for(cpu, launch, cpu.load(_score, launch), args, count, scan_traffic(table, queries), multiple)


@kernel()
def _score(
    work: Work,
    scorer: Ptr[np.uint8],
    table: Ptr[np.uint8],
    queries: Ptr[np.uint8],
    out: Ptr[np.uint8],
    n: int,
    q: int,
    row_bytes: int,
    score_bytes: int,
    by_rows: bool,
    scoring_table: Ptr[np.int64],
    stop: Ptr[np.int64],
) -> None:
    """Call `scorer`, a loaded `score_rows`, on each part. The unit of work is a row, or else a query."""
    query_bytes = unpack(scoring_table, Scoring).d * score_bytes
    for start, end in parts(work):
        row, rows = (start, end - start) if by_rows else (0, n)
        query, batch = (0, q) if by_rows else (start, end - start)
        inputs = table + row * row_bytes, null(scoring_table), rows, queries + query * query_bytes, batch
        invoke(scorer, inputs + (out + (query * n + row) * score_bytes, scoring_table, stop))  # noqa: RUF005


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
    """Score the first `n` rows, or `n` listed ones (at most a chunk), against `q` queries."""
    scoring = unpack(scoring_table, Scoring)
    queries, out = recast(query_bytes, wide(table)), recast(out_bytes, wide(table))
    first, lengths = 0, stack(queries, PASS_QUERIES)
    while first < n and not poll(stop):
        chunk = Chunk(table + first * scoring.d, listed, min(scoring.chunk, n - first))
        for query in range(0, q, PASS_QUERIES):
            scores = out + (query * scoring.pitch + first)
            batch = Queries(queries + query * scoring.d, min(PASS_QUERIES, q - query), lengths, scores)
            if scoring.metric == COSINE:
                compute_lengths(batch, scoring.d)
            if batch.size >= scoring.transposed_from:
                needs_rescore = score_transposed(chunk, batch, scoring, stop)
            else:
                needs_rescore = score_row_major(chunk, batch, scoring, stop)
            if needs_rescore:
                rescore(chunk, batch, scoring, stop)
        first += scoring.chunk
