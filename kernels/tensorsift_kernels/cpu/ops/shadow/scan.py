"""The kernels of `search_shadow`. The unit of work is a *chunk* of blocks.

Chunks are taken in a scattered order. In a table that is sorted by rising score, such as by a boost for
recent rows, every row would otherwise survive in its turn.
"""

from typing import NamedTuple

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.ops.criteria import FIELDS, Criteria, SortedRows, is_left_out, mask_of, scale_of
from tensorsift_kernels.cpu.ops.score.common import L2
from tensorsift_kernels.cpu.ops.shadow.bound import (
    FACTOR_WORDS,
    FLOOR,
    OFFSET,
    bounds_of,
    encode_query,
    row_terms,
)
from tensorsift_kernels.cpu.ops.shadow.survivors import (
    FloatTable,
    Survivors,
    clear,
    enqueue,
    merge,
    settle,
    state_words,
    survivors_at,
    write_best,
)
from tensorsift_kernels.cpu.ops.topk.candidates import TILE, first_bits
from tensorsift_kernels.cpu.ops.topk.masks import kept_bits
from tensorsift_kernels.cpu.runtime.kernel import forbid_inlining, inline, kernel, noinline, unpack
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parts
from tensorsift_kernels.cpu.simd.byte_products import SIGNED_WORDS, add_byte_products
from tensorsift_kernels.cpu.simd.prefetch import prefetch_lines
from tensorsift_kernels.cpu.simd.scalar import null, zero
from tensorsift_kernels.cpu.simd.vector import (
    Vec,
    address,
    load,
    load_first,
    lowest_bit,
    pointer_to,
    poll,
    recast,
    splat,
    stack,
    store,
    to_bits,
)
from tensorsift_kernels.shadow import BLOCK_ROWS, FACT_WORDS, GROUP_WORDS

CHUNK_BLOCKS = 244  # Not a power of two, so that its streams fall in different sets of the cache.
#: A scan for a few queries is bound by memory, and reads this many parts of a chunk in step, which keeps more
#: reads in flight than one.
STREAMS = 4
MAX_SUMS = 128  #: The most streams times queries. Their sums stay in the first-level cache.
_LANES = MAX_SUMS * BLOCK_ROWS
#: A thread's scratch has the chunks that it has seen and the rows that it has scored, and then each
#: query's `Survivors`.
_SEEN, _SCORED, _HEADER_WORDS = range(3)


class ScanParams(NamedTuple):
    n: int
    d: int
    q: int
    k: int
    metric: int
    row_bytes: int
    block_words: int
    chunks: int
    stride: int  #: From one chunk to the next in the order. It has no factor in common with `chunks`.
    streams: int
    threads: int
    thread_words: int
    #: If every query has a mask, how many of the first are distinct. Otherwise 0.
    masks: int
    #: A thread gives up once it has scored more rows than this, and `chunk_allowance` more for each chunk.
    allowance: int
    chunk_allowance: int


class Queries(NamedTuple):
    items: Ptr[np.float32]
    #: Each query's factors, and after them all, the codes, as `[groups, q, SIGNED_WORDS]`.
    factors: Ptr[np.float32]
    records: Ptr[np.int64]  #: Their `Criteria`.


class Hits(NamedTuple):
    """The pairs of a block and a query in which some row's bound reaches the floor."""

    queries: Ptr[np.int64]
    rows: Ptr[np.int64]  #: The block's first.
    bits: Ptr[np.int64]  #: One for each such row.
    bounds: Ptr[np.float32]  #: A vector for each pair.


def thread_words(q: int, k: int, d: int) -> int:
    return _HEADER_WORDS + q * state_words(k, d)


@kernel()
def begin(
    items: Ptr[np.float32],
    factors: Ptr[np.float32],
    params_table: Ptr[np.int64],
    scratch: Ptr[np.int64],
    centre: Ptr[np.float64],
) -> bool:
    """Encode the queries, and clear every thread's scratch. Returns False if a query has no bound."""
    params, queries = unpack(params_table, ScanParams), Queries(items, factors, null(scratch))
    codes, pitch = recast(factors + params.q * FACTOR_WORDS, np.int32), params.q * SIGNED_WORDS
    for thread in range(params.threads):
        own = scratch + thread * params.thread_words
        own[_SEEN] = own[_SCORED] = 0
        for query in range(params.q):
            clear(_survivors(queries, query, params, own))
    for query in range(params.q):
        own_factors, own_codes, d = factors + query * FACTOR_WORDS, codes + query * SIGNED_WORDS, params.d
        if not encode_query(items + query * d, centre, d, params.metric, own_factors, own_codes, pitch):
            return False
    return True


@kernel()
def scan(
    work: Work,
    items: Ptr[np.float32],
    factors: Ptr[np.float32],
    params_table: Ptr[np.int64],
    table_rows: Ptr[np.uint8],
    scorer: Ptr[np.uint8],
    scoring_table: Ptr[np.int64],
    stop: Ptr[np.int64],
    gave_up: Ptr[np.int64],
    blocks: Ptr[np.int32],
    records: Ptr[np.int64],
    skipped_rows: Ptr[np.int64],
    skipped_count: int,
    scratch: Ptr[np.int64],
) -> None:
    """Fill the heaps in `scratch`. It leaves no survivor waiting, since rows may change during a pause."""
    params, queries = unpack(params_table, ScanParams), Queries(items, factors, records)
    table = FloatTable(table_rows, params.row_bytes, scorer, scoring_table, stop)
    sums, skipped = stack(np.int32, _LANES), SortedRows(skipped_rows, skipped_count)
    hits = Hits(
        stack(scratch, MAX_SUMS), stack(scratch, MAX_SUMS), stack(scratch, MAX_SUMS), stack(items, _LANES)
    )
    for at in range(params.streams * params.q):
        _reset(sums + at * BLOCK_ROWS, factors + at % params.q * FACTOR_WORDS)
    for first_unit, last_unit in parts(work):
        for unit in range(first_unit, last_unit):
            start = unit * params.stride % params.chunks * CHUNK_BLOCKS * BLOCK_ROWS
            end = min(start + CHUNK_BLOCKS * BLOCK_ROWS, params.n)
            count = -((start - end) // BLOCK_ROWS) if _keeps_any(records, params.masks, start, end) else 0
            scratch[_SEEN] += 1
            streams = params.streams if count == CHUNK_BLOCKS else 1
            for turn in range(count // streams):
                place = start // BLOCK_ROWS + turn, streams, count // streams
                for hit in range(_bound(blocks, place, params_table, queries, sums, hits)):
                    own = _survivors(queries, hits.queries[hit], params, scratch)
                    scratch[_SCORED] += _enqueue(hits, hit, own, params.n, skipped, table)
                if scratch[_SCORED] > params.allowance + scratch[_SEEN] * params.chunk_allowance:
                    gave_up[0] = 1
                if poll(gave_up) or poll(stop):
                    return
    for query in range(params.q):
        scratch[_SCORED] += settle(_survivors(queries, query, params, scratch), table, zero())


@kernel()
def finish(
    items: Ptr[np.float32],
    factors: Ptr[np.float32],
    params_table: Ptr[np.int64],
    scratch: Ptr[np.int64],
    values: Ptr[np.int32],
    indices: Ptr[np.int64],
) -> int:
    """Write the best of every thread's heaps. Returns how many rows they all scored."""
    params, queries, scored = unpack(params_table, ScanParams), Queries(items, factors, null(scratch)), 0
    for query in range(params.q):
        own = _survivors(queries, query, params, scratch)
        for thread in range(1, params.threads):
            merge(own, _survivors(queries, query, params, scratch + thread * params.thread_words))
        write_best(own, params.metric, values + query * params.k, indices + query * params.k)
    for thread in range(params.threads):
        scored += scratch[thread * params.thread_words + _SCORED]
    return scored


@inline
def _survivors(queries: Queries, query: int, params: ScanParams, scratch: Ptr[np.int64]) -> Survivors:
    state = scratch + (_HEADER_WORDS + query * state_words(params.k, params.d))
    items, floor = queries.items + query * params.d, queries.factors + (query * FACTOR_WORDS + FLOOR)
    return survivors_at(state, params.k, items, queries.records + query * FIELDS, floor)


@inline
def _enqueue(hits: Hits, hit: int, own: Survivors, n: int, skipped: SortedRows, table: FloatTable) -> int:
    """Queue the rows of a hit that the query keeps. Returns how many rows were scored to make room."""
    row, mask, scored = hits.rows[hit], mask_of(own.record), 0
    bits = hits.bits[hit] & (kept_bits(mask + row, 1, n - row) if address(mask) else first_bits(n - row))
    while bits:
        at, bits = lowest_bit(bits), bits & bits - 1
        if not is_left_out(row + at, own.record, skipped):
            scored += enqueue(own, hits.bounds + (hit * BLOCK_ROWS + at), row + at, table)
    return scored


@inline
def _keeps_any(records: Ptr[np.int64], masks: int, start: int, end: int) -> bool:
    for query in range(masks):
        for at in range(start, end, TILE):
            if kept_bits(mask_of(records + query * FIELDS) + at, 1, end - at):
                return True
    return not masks


@noinline
def _bound(
    blocks: Ptr[np.int32],
    place: tuple[int, int, int],
    params_table: Ptr[np.int64],
    queries: Queries,
    sums: Ptr[np.int32],
    hits: Hits,
) -> int:
    """Bound the rows of a block from each stream, and return the number of hits.

    The `place` is the first block, the number of streams, and the blocks from one to the next. `sums` has the
    queries' offsets, before and after.
    """
    forbid_inlining()
    (first, streams, step), params = place, unpack(params_table, ScanParams)
    q, words, found = params.q, params.block_words, 0
    codes = recast(queries.factors + q * FACTOR_WORDS, np.int32)
    for at in range(0, words - FACT_WORDS, GROUP_WORDS):
        for stream in range(streams):
            group = blocks + ((first + stream * step) * words + at)
            prefetch_lines(group + GROUP_WORDS, GROUP_WORDS)
            lines = load(group, GROUP_WORDS)
            for query in range(q):
                own = sums + (stream * q + query) * BLOCK_ROWS
                store(own, add_byte_products(load(own, BLOCK_ROWS), lines, codes + query * SIGNED_WORDS))
        codes += q * SIGNED_WORDS
    for stream in range(streams):
        block = first + stream * step
        row, facts = block * BLOCK_ROWS, blocks + ((block + 1) * words - FACT_WORDS)
        prefetch_lines(facts + FACT_WORDS, GROUP_WORDS)
        terms = row_terms(facts, params.metric)
        for query in range(q):
            own, factors = sums + (stream * q + query) * BLOCK_ROWS, queries.factors + query * FACTOR_WORDS
            bounds = bounds_of(load(own, BLOCK_ROWS), terms, factors)
            record = queries.records + query * FIELDS
            _reset(own, factors)
            if unpack(record, Criteria).is_boosted:
                bounds = _boosted(bounds, record, row, params.n - row, params.metric)
            bits = to_bits(~(bounds < factors[FLOOR]))
            if bits:
                store(hits.bounds + found * BLOCK_ROWS, bounds)
                hits.queries[found], hits.rows[found], hits.bits[found], found = query, row, bits, found + 1
    return found


@inline
def _reset(sums: Ptr[np.int32], factors: Ptr[np.float32]) -> None:
    store(sums, splat(sums, BLOCK_ROWS, recast(factors, np.int32)[OFFSET]))


@inline
def _boosted(bounds: Vec, record: Ptr[np.int64], row: int, rows: int, metric: int) -> Vec:
    criteria, scaled = unpack(record, Criteria), bounds * scale_of(record)
    if not criteria.bias:
        return scaled
    bias = pointer_to(np.float32, criteria.bias) + row
    added = load(bias, BLOCK_ROWS) if rows >= BLOCK_ROWS else load_first(bias, BLOCK_ROWS, rows)
    return scaled + added * (-criteria.bias_sign if metric == L2 else criteria.bias_sign)
