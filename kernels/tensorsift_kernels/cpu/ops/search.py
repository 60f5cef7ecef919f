"""`search`: the top-k of scores, without storing them all.

The unit of work is a *split*, a range of the table's rows, and a batch of queries. A thread lists a chunk of
the rows that the mask keeps, scores it into a buffer that fits in the cache, and offers the scores to each
query's candidate list. A unit can take far longer than a slice, so each has a *cursor*: the row from which it
continues after a pause.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.backend import Metric, SkippedRows
from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, Ptr, T
from tensorsift_kernels.cpu.ops.criteria import (
    FIELDS,
    Criteria,
    SliceArguments,
    SortedRows,
    boost,
    is_left_out,
    listing_masks,
    mask_of,
)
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
    item_bytes,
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
from tensorsift_kernels.query_groups import QueryGroup, groups_of
from tensorsift_kernels.view import INT64, View

LIST_BYTES = 32 << 20  # Queries whose candidate lists need more than this are processed in several rounds.
BATCH = 256  # The most queries in a unit. They and their lists stay in the second-level cache.
# A row is scored for a whole batch if any query's mask keeps it, so batches of sparse masks are small.
SPARSE_MASKS_BATCH, SPARSE_DENSITY = 2 * MAX_TILE_QUERIES, 0.25
_SPARSE = 4  # Up to this many rows of a tile are listed faster one by one.
_NOT_BEGUN, _FINISHED = -1, (1 << 63) - 1  # Cursors.


class ScanParams(NamedTuple):
    """How `_scan` divides its work."""

    batch: int
    span: int  #: Rows in a split.
    row_bytes: int
    #: Rows are listed by the masks of up to this many of a batch's queries: 1 if they share one.
    listing_masks: int


class Scored(NamedTuple):
    """One query's scores for a chunk."""

    bits: Ptr[Any]
    size: int
    first: int  #: The first row, if the rows are consecutive.
    listed: Ptr[np.int64]  #: The rows' indices otherwise.
    mask: Ptr[np.int8]  #: Null if each of the rows is kept.
    record: Ptr[np.int64]  #: The query's `Criteria`.


def search(
    cpu: Cpu,
    launch: Launch,
    table: View,
    queries: View,
    metric: Metric,
    largest: bool,
    values: View,
    indices: View,
    groups: Sequence[QueryGroup],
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
    masks = listing_masks(groups)
    is_sparse = masks > 1 and all(group.density < SPARSE_DENSITY for group in groups)
    # The queries are divided among threads only if there are too few splits.
    batch = min(
        SPARSE_MASKS_BATCH if is_sparse else BATCH,
        round_size if splits > threads else -(-round_size // threads),
    )
    params = int64s(ScanParams(batch, -(-n // splits), d * table.dtype.size, masks))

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
        own_groups = groups_of(groups, first, sizes.columns)
        args = table, query_data, scoring, scorer, params, *tables, ctypes.byref(launch.slice_over)
        cursors = int64s([_NOT_BEGUN] * (splits * -(-sizes.columns // batch)))
        while unfinished := [unit for unit, cursor in enumerate(cursors) if cursor != _FINISHED]:
            launch.pause()
            current = SliceArguments(own_groups, skipped)
            progress = lists, cursors, *current.values
            run_slice(cpu, launch, scan, (*args, *progress), len(cursors), traffic, 1, scratch, unfinished[0])
        out = (values.address + first * k * size, indices.address + first * k * WORD_BYTES)
        finish_splits(cpu, launch, finisher, (None, *out, *tables), sizes, lists, scratch)


@kernel(T=("int32", "int64"))
def _scan(
    work: Work,
    table: Ptr[np.uint8],
    queries: Ptr[T],
    scoring_table: Ptr[np.int64],
    scorer: Ptr[np.uint8],
    params_table: Ptr[np.int64],
    order_table: Ptr[np.int64],
    sizes_table: Ptr[np.int64],
    stop: Ptr[np.int64],
    slice_over: Ptr[np.int64],
    split_lists: Ptr[np.int64],
    cursors: Ptr[np.int64],
    records: Ptr[np.int64],
    skipped_rows: Ptr[np.int64],
    skipped_count: int,
    scratch: Ptr[np.int64],
) -> None:
    """Fill `split_lists` from the scores that `scorer`, a loaded `score_rows`, gives.

    `T` holds their bits.
    """
    scoring, params = unpack(scoring_table, Scoring), unpack(params_table, ScanParams)
    order, sizes = unpack(order_table, Order), unpack(sizes_table, Sizes)
    listed = scratch if params.listing_masks else null(scratch)
    scores = recast(scratch + scoring.chunk + TILE, queries)
    earlier, earlier_batch, skipped = split_lists, -1, SortedRows(skipped_rows, skipped_count)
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
                if params.listing_masks:
                    masks = records + first * FIELDS, min(width, params.listing_masks)
                    rows, (count, after) = table, _list_rows(masks, (start, end), listed, scoring.chunk, stop)
                for done in range(0, width, PASS_QUERIES):
                    pass_size = min(PASS_QUERIES, width - done)
                    query_data = queries + (first + done) * scoring.d
                    invoke(scorer, (rows, listed, count, query_data, pass_size, scores, scoring_table, stop))
                    for query in range(done, done + pass_size):
                        record, own = (
                            records + (first + query) * FIELDS,
                            scores + (query - done) * scoring.pitch,
                        )
                        if unpack(record, Criteria).is_boosted:
                            _boost(record, own, count, start, listed)
                        mask = null(mask_of(record)) if params.listing_masks == 1 else mask_of(record)
                        scored = Scored(own, count, start, listed, mask, record)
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
def _boost(record: Ptr[np.int64], bits: Ptr[Any], count: int, first: int, listed: Ptr[np.int64]) -> None:
    if item_bytes(bits) == 4:
        boost(record, recast(bits, np.float32), count, first, listed)
    else:
        boost(record, recast(bits, np.float64), count, first, listed)


@inline
def _list_rows(
    masks: tuple[Ptr[np.int64], int],
    span: tuple[int, int],
    listed: Ptr[np.int64],
    limit: int,
    stop: Ptr[np.int64],
) -> tuple[int, int]:
    """List up to `limit` rows of a span that the mask of any of so many records keeps.

    Returns how many, and where to resume.
    """
    (records, queries), (at, end), count = masks, span, 0
    while at < end and not poll(stop):
        bits = 0
        for query in range(queries):
            bits |= kept_bits(mask_of(records + query * FIELDS) + at, 1, end - at)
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
def _offer(scored: Scored, skipped: SortedRows, order: Order, best: Candidates) -> None:
    """Add a chunk's scores that pass the threshold and the mask to `best`."""
    least, leaves_out = min_admitted(best), skipped.size + unpack(scored.record, Criteria).excluded_count
    for start in range(0, scored.size, TILE):
        if not to_bits(to_keys(load(scored.bits + start, TILE), order) >= least):
            continue
        for at in range(start, min(start + TILE, scored.size), LANES):
            keys = to_keys(load(scored.bits + at, LANES), order)
            rows = iota(np.int64, LANES) + (scored.first + at)
            bits = admitted_bits(best, keys) & first_bits(scored.size - at)
            if address(scored.listed):
                rows = load(scored.listed + at, LANES)
            if address(scored.mask) and address(scored.listed):
                bits &= to_bits(gather(scored.mask, scored.listed + at, LANES) != 0)
            elif address(scored.mask):
                bits &= kept_bits(scored.mask + (scored.first + at), 1, scored.size - at)
            if leaves_out:
                bits = _without_left_out(bits, scored, at, skipped)
            append(best, keys, rows, bits)
        prune_if_full(best)
        least = min_admitted(best)


@inline
def _without_left_out(bits: int, scored: Scored, at: int, skipped: SortedRows) -> int:
    """Clear the bits of skipped and excluded rows, among the chunk's from `at`. Few bits are ever set."""
    left = bits
    while left:
        lane, left = lowest_bit(left), left & left - 1
        row = scored.listed[at + lane] if address(scored.listed) else scored.first + at + lane
        if is_left_out(row, scored.record, skipped):
            bits ^= 1 << lane
    return bits
