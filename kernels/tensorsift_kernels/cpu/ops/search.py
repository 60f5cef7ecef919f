"""`search`: the top-k of scores, without storing them all.

The unit of work is a *split*, a range of the table's rows, and a batch of queries. A thread lists a chunk of
the rows that the mask keeps, scores it into a buffer that fits in the cache, and offers the scores to each
query's candidate list. A unit can take far longer than a slice, so each has a *cursor*: the row from which it
continues after a pause.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.backend import Metric, SkippedRows
from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, Ptr, T
from tensorsift_kernels.cpu.ops.score.common import PASS_QUERIES, Scoring
from tensorsift_kernels.cpu.ops.score.dispatch import chunk_rows, scan_traffic, score_rows, scoring_for
from tensorsift_kernels.cpu.ops.score.row_major import MAX_TILE_QUERIES
from tensorsift_kernels.cpu.ops.topk.candidates import (
    LANES,
    TILE,
    WORD_BYTES,
    Candidates,
    Sizes,
    admitted_bits,
    append,
    candidates_at,
    clear,
    first_bits,
    inherit_threshold,
    key_words,
    min_admitted,
    prune_if_full,
    sizes_for,
)
from tensorsift_kernels.cpu.ops.topk.keys import Order, order_of, to_keys
from tensorsift_kernels.cpu.ops.topk.masks import kept_bits
from tensorsift_kernels.cpu.ops.topk.merge import finish, finish_splits, finish_words
from tensorsift_kernels.cpu.ops.topk.problem import RESULT_BYTES, split_count
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, int64s, invoke, kernel, unpack
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parts, run_slice, thread_count
from tensorsift_kernels.cpu.simd.floats import float_type
from tensorsift_kernels.cpu.simd.prefetch import gather
from tensorsift_kernels.cpu.simd.scalar import null
from tensorsift_kernels.cpu.simd.shuffle import compress_store
from tensorsift_kernels.cpu.simd.vector import (
    address,
    iota,
    load,
    lowest_bit,
    poll,
    popcount,
    recast,
    splat,
    store,
    to_bits,
)
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import INT64, View

LIST_BYTES = 32 << 20  # Queries whose candidate lists need more than this are processed in several rounds.
BATCH = 256  # The most queries in a unit. They and their lists stay in the second-level cache.
# A row is scored for a whole batch if any query's mask keeps it, so batches with per-query masks are small.
PER_QUERY_MASK_BATCH = 2 * MAX_TILE_QUERIES
_SPARSE = 4  # Up to this many rows of a tile are listed faster one by one.
_NOT_BEGUN, _FINISHED = -1, (1 << 63) - 1  # Cursors.


class ScanParams(NamedTuple):
    """How `_scan` divides its work."""

    batch: int
    span: int  #: Rows in a split.
    row_bytes: int
    mask_pitch: int  #: The distance from one query's mask to the next, or 0 if they share one.


class Masks(NamedTuple):
    """The masks of a batch of queries."""

    first: Ptr[np.int8]
    size: int
    pitch: int


class Skipped(NamedTuple):
    """The sorted rows that no list admits."""

    rows: Ptr[np.int64]
    size: int


class Scored(NamedTuple):
    """One query's scores for a chunk."""

    bits: Ptr[Any]
    size: int
    first: int  #: The first row, if the rows are consecutive.
    listed: Ptr[np.int64]  #: The rows' indices otherwise.
    mask: Ptr[np.int8]  #: Null if every row is kept.


def search(
    cpu: Cpu,
    launch: Launch,
    table: View,
    queries: View,
    metric: Metric,
    largest: bool,
    values: View,
    indices: View,
    mask: View | None = None,
    skipped: SkippedRows | None = None,
) -> None:
    if not values.size:
        return
    (n, d), (q, k), size = table.shape, values.shape, values.dtype.size
    traffic = scan_traffic(table, queries) + values.size * RESULT_BYTES
    threads = thread_count(cpu, traffic)
    splits = split_count(n, k, threads) if q < 2 * threads * BATCH else 1
    if splits > 1:
        counters.count("cpu.search.split_rows")
    sizes = sizes_for((q, n, 1), k, size, splits)
    round_size = min(q, max(-(-threads // splits), LIST_BYTES // (splits * sizes.list_words * WORD_BYTES)))
    mask_pitch = mask.strides[0] if mask is not None and q > 1 else 0
    # The queries are divided among threads only if there are too few splits.
    batch = min(
        PER_QUERY_MASK_BATCH if mask_pitch else BATCH,
        round_size if splits > threads else -(-round_size // threads),
    )
    params = int64s(ScanParams(batch, -(-n // splits), d * table.dtype.size, mask_pitch))

    chunk, word, stop = chunk_rows(table), WORD_OF_SIZE[size], ctypes.byref(launch.stop)
    scoring, order = scoring_for(cpu, table, metric, batch, chunk + LANES), order_of(values.dtype, largest)
    scan, finisher = cpu.load(_scan, launch, word), cpu.load(finish, launch, word)
    scorer = cpu.load(score_rows, launch, float_type(table.dtype))
    scan_words = chunk + TILE + key_words(min(batch, PASS_QUERIES) * (chunk + LANES), size)
    scratch = launch.alloc.empty(INT64, (threads, max(scan_words, finish_words(sizes, size))))
    lists = launch.alloc.empty(INT64, (splits * round_size * sizes.list_words,))
    for first in range(0, q, round_size):
        sizes = sizes._replace(columns=min(round_size, q - first))
        tables = (order, int64s(sizes), stop)
        query_data = queries.address + first * d * size
        kept = mask and mask.sliced(0, first, 1)
        args = table, query_data, kept, scoring, scorer, params, *tables, ctypes.byref(launch.slice_over)
        cursors = int64s([_NOT_BEGUN] * (splits * -(-sizes.columns // batch)))
        while unfinished := [unit for unit, cursor in enumerate(cursors) if cursor != _FINISHED]:
            launch.pause()
            rows = skipped() if skipped else ()
            progress = lists, cursors, rows.ctypes.data if len(rows) else None, len(rows)  # type: ignore[union-attr]
            run_slice(cpu, launch, scan, (*args, *progress), len(cursors), traffic, 1, scratch, unfinished[0])
        out = (values.address + first * k * size, indices.address + first * k * WORD_BYTES)
        finish_splits(cpu, launch, finisher, (None, *out, *tables), sizes, lists, scratch)


@kernel(T=("int32", "int64"))
def _scan(
    work: Work,
    table: Ptr[np.uint8],
    queries: Ptr[T],
    mask: Ptr[np.int8],
    scoring_table: Ptr[np.int64],
    scorer: Ptr[np.uint8],
    params_table: Ptr[np.int64],
    order_table: Ptr[np.int64],
    sizes_table: Ptr[np.int64],
    stop: Ptr[np.int64],
    slice_over: Ptr[np.int64],
    split_lists: Ptr[np.int64],
    cursors: Ptr[np.int64],
    skipped_rows: Ptr[np.int64],
    skipped_count: int,
    scratch: Ptr[np.int64],
) -> None:
    """Fill `split_lists` from the scores that `scorer`, a loaded `score_rows`, gives.

    `T` holds their bits.
    """
    scoring, params = unpack(scoring_table, Scoring), unpack(params_table, ScanParams)
    order, sizes = unpack(order_table, Order), unpack(sizes_table, Sizes)
    listed = scratch if address(mask) else null(scratch)
    scores = recast(scratch + scoring.chunk + TILE, queries)
    earlier, earlier_batch, skipped = split_lists, -1, Skipped(skipped_rows, skipped_count)
    for first_unit, last_unit in parts(work):
        for unit in range(first_unit, last_unit):
            batch, split = divmod(unit, sizes.splits)
            first = batch * params.batch
            width = min(params.batch, sizes.columns - first)
            lists = split_lists + (split * sizes.columns + first) * sizes.list_words
            for query in range(width if cursors[unit] == _NOT_BEGUN else 0):
                best = candidates_at(lists + query * sizes.list_words, sizes, queries, stop)
                clear(best)
                if batch == earlier_batch:
                    inherit_threshold(
                        best, candidates_at(earlier + query * sizes.list_words, sizes, queries, stop)
                    )
            earlier, earlier_batch = lists, batch
            start, end = max(cursors[unit], split * params.span), min((split + 1) * params.span, sizes.n)
            while start < end and not poll(stop):
                count = min(scoring.chunk, end - start)
                rows, after = table + start * params.row_bytes, start + count
                if address(mask):
                    masks = Masks(
                        mask + first * params.mask_pitch, width if params.mask_pitch else 1, params.mask_pitch
                    )
                    rows, (count, after) = table, _list_rows(masks, (start, end), listed, scoring.chunk, stop)
                for done in range(0, width, PASS_QUERIES):
                    pass_size = min(PASS_QUERIES, width - done)
                    query_data = queries + (first + done) * scoring.d
                    invoke(scorer, (rows, listed, count, query_data, pass_size, scores, scoring_table, stop))
                    for query in range(done, done + pass_size):
                        own_mask = (
                            mask + (first + query) * params.mask_pitch if params.mask_pitch else null(mask)
                        )
                        scored = Scored(
                            scores + (query - done) * scoring.pitch, count, start, listed, own_mask
                        )
                        _offer(
                            scored,
                            skipped,
                            order,
                            candidates_at(lists + query * sizes.list_words, sizes, queries, stop),
                        )
                start = after
                if poll(slice_over):
                    break
            cursors[unit] = start if start < end else _FINISHED


@inline
def _list_rows(
    masks: Masks, span: tuple[int, int], listed: Ptr[np.int64], limit: int, stop: Ptr[np.int64]
) -> tuple[int, int]:
    """List up to `limit` rows of a span that any mask keeps. Returns how many, and where to resume."""
    (at, end), count = span, 0
    while at < end and not poll(stop):
        bits = 0
        for query in range(masks.size):
            bits |= kept_bits(masks.first + (query * masks.pitch + at), 1, end - at)
        found = popcount(bits)
        if count + found > limit:
            break
        if found <= _SPARSE:
            for slot in range(_SPARSE):
                listed[count + slot], bits = at + lowest_bit(bits), bits & bits - 1
        else:
            compress_store(listed + count, iota(np.int64, TILE) + at, bits)
        count, at = count + found, at + TILE
    store(listed + count, splat(listed, LANES, 0))  # `_offer` looks up whole vectors of rows in a mask.
    return count, at


@inline
def _offer(scored: Scored, skipped: Skipped, order: Order, best: Candidates) -> None:
    """Add a chunk's scores that pass the threshold and the mask to `best`."""
    least = min_admitted(best)
    for start in range(0, scored.size, TILE):
        if not to_bits(to_keys(load(scored.bits + start, TILE), order) >= least):
            continue
        for at in range(start, min(start + TILE, scored.size), LANES):
            keys = to_keys(load(scored.bits + at, LANES), order)
            rows = iota(np.int64, LANES) + (scored.first + at)
            bits = admitted_bits(best, keys) & first_bits(scored.size - at)
            if address(scored.listed):
                rows = load(scored.listed + at, LANES)
            if address(scored.mask):
                bits &= to_bits(gather(scored.mask, scored.listed + at, LANES) != 0)
            if skipped.size:
                bits = _without_skipped(bits, scored, at, skipped)
            append(best, keys, rows, bits)
        prune_if_full(best)
        least = min_admitted(best)


@inline
def _without_skipped(bits: int, scored: Scored, at: int, skipped: Skipped) -> int:
    """Clear the bits of the skipped rows, among the chunk's rows from `at`. Few bits are ever set."""
    left = bits
    while left:
        lane, left = lowest_bit(left), left & left - 1
        row = scored.listed[at + lane] if address(scored.listed) else scored.first + at + lane
        low, high = 0, skipped.size - 1
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if skipped.rows[middle] < row else (low, middle)
        if skipped.rows[low] == row:
            bits ^= 1 << lane
    return bits
