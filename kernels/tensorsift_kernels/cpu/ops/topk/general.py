"""The top-k for any shape, with a candidate list for each column.

Threads divide the columns among them, in *panels* of neighbouring columns. When columns are few and long,
each is cut into *splits* that are scanned separately and merged. On an inner axis, a panel is transposed a
chunk at a time, so that every cache line of the input is read once.
"""

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS, Ptr, T
from tensorsift_kernels.cpu.ops.topk.candidates import (
    COUNT,
    LANES,
    TILE,
    WORD_BYTES,
    Sizes,
    candidates_at,
    clear,
    sizes_for,
)
from tensorsift_kernels.cpu.ops.topk.keys import Order
from tensorsift_kernels.cpu.ops.topk.masks import Axes
from tensorsift_kernels.cpu.ops.topk.merge import finish, finish_splits, finish_words
from tensorsift_kernels.cpu.ops.topk.parallel_merge import finish_in_parallel, sort_traffic
from tensorsift_kernels.cpu.ops.topk.prefilter import (
    CHUNK,
    Chunk,
    is_worth_filtering,
    offer_chunk,
    prefilter_scratch_at,
    prefilter_words,
)
from tensorsift_kernels.cpu.ops.topk.problem import CACHED_SHAPES, Problem, Table, split_count
from tensorsift_kernels.cpu.ops.topk.sample_threshold import choose_sample, sample_threshold
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, int64s, invoke, kernel, unpack
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts, thread_count
from tensorsift_kernels.cpu.simd.prefetch import prefetch_far
from tensorsift_kernels.cpu.simd.shuffle import SQUARE, transpose_16x16
from tensorsift_kernels.cpu.simd.vector import address, load, poll, recast, stack, store
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import INT64, Shape

PANEL = 16  # Columns at once: a cache line of 4-byte elements.
PANEL_BYTES = 4 << 20  # Longer lists make a narrower panel: sorting them costs more than rereading lines.


class ScanParams(NamedTuple):
    """How `_scan` divides its work and its scratch."""

    panel: int
    span: int  #: Elements in a split.
    chunk: int
    pitch: int  #: Elements from one transposed column to the next.
    tiles: int
    #: From `choose_sample`.
    samples: int
    sample_rank: int
    # The offsets of the regions of a thread's scratch. Its candidate lists come first.
    prefilter_at: int
    stage_at: int
    finish_at: int


class _Setup(NamedTuple):
    """Everything that depends only on a problem's shape and the number of threads."""

    sizes: Sizes
    sizes_table: Table
    params: ScanParams
    params_table: Table
    units: int  #: Units of work for `_scan`.
    scratch_shape: Shape


def topk_general(cpu: Cpu, launch: Launch, problem: Problem, threads: int) -> None:
    x, order, values, indices, mask = problem
    setup = _setup_for(x.shape, values.shape[1], x.dtype.size, threads)
    sizes, word = setup.sizes, WORD_OF_SIZE[x.dtype.size]
    if is_worth_filtering(-(-setup.params.chunk // TILE), sizes.k):
        counters.count("cpu.topk.prefilter")
    if setup.params.samples and mask is None:
        counters.count("cpu.topk.sampled_threshold")
    scan, finisher = cpu.load(_scan, launch, word), cpu.load(finish, launch, word)
    operands = (x, values, indices, order, setup.sizes_table, ctypes.byref(launch.stop))
    scratch, lists = launch.alloc.empty(INT64, setup.scratch_shape), None
    if sizes.splits > 1:
        counters.count("cpu.topk.split_columns")
        lists = launch.alloc.empty(INT64, (sizes.splits * sizes.columns * sizes.list_words,))
    partitions = thread_count(cpu, sort_traffic(sizes.k)) if sizes.columns == 1 else 1
    args = *operands, *problem.mask_arguments, setup.params_table, None if partitions > 1 else finisher, lists
    parallel_for(cpu, launch, scan, args, setup.units, problem.traffic, scratch=scratch)
    if partitions > 1:
        counters.count("cpu.topk.parallel_merge")
        finish_in_parallel(cpu, launch, problem, sizes, lists or scratch, partitions)
    elif lists is not None:
        finish_splits(cpu, launch, finisher, operands, sizes, lists, scratch)


@functools.lru_cache(CACHED_SHAPES)
def _setup_for(shape: Shape, k: int, size: int, threads: int) -> _Setup:
    outer, n, inner = shape
    splits = split_count(n, k, threads) if outer * -(-inner // PANEL) < 2 * threads else 1
    sizes = sizes_for((outer, n, inner), k, size, splits)
    params = _choose_params(sizes, size, threads)
    units = splits * (outer * -(-inner // params.panel) if inner > 1 else -(-outer // params.panel))
    scratch_shape = min(threads, units), params.finish_at + finish_words(sizes, size)
    return _Setup(sizes, int64s(sizes), params, int64s(params), units, scratch_shape)


def _choose_params(sizes: Sizes, size: int, threads: int) -> ScanParams:
    columns, n, inner = sizes.columns, sizes.n, sizes.inner
    per_thread = columns if sizes.splits > 1 else -(-columns // threads)
    panel = max(1, min(PANEL, per_thread, PANEL_BYTES // (sizes.list_words * WORD_BYTES)))
    if inner > 1:
        panel = min(panel, inner)
    elif n >= CHUNK // PANEL:  # A panel of rows saves only calls of `finish`, which matter for short rows.
        panel = 1
    span = -(-n // sizes.splits)
    chunk = min(span, CHUNK // panel // TILE * TILE if inner > 1 else CHUNK)
    tiles = -(-chunk // (TILE * TILE)) * TILE
    # An odd multiple, so that columns use different sets of the cache.
    pitch = (-(-chunk // TILE) | 1) * TILE
    prefilter_at = 0 if sizes.splits > 1 else panel * sizes.list_words
    stage_at = prefilter_at + prefilter_words(tiles, size)
    finish_at = stage_at + (panel * pitch * size // WORD_BYTES if inner > 1 else 0)
    sampling = choose_sample(n, sizes.k) if sizes.splits == inner == 1 else (0, 0)
    return ScanParams(panel, span, chunk, pitch, tiles, *sampling, prefilter_at, stage_at, finish_at)


@kernel(T=WORDS)
def _scan(
    work: Work,
    x: Ptr[T],
    values: Ptr[T],
    indices: Ptr[np.int64],
    order_table: Ptr[np.int64],
    sizes_table: Ptr[np.int64],
    stop: Ptr[np.int64],
    mask: Ptr[np.int8],
    mask_table: Ptr[np.int64],
    params_table: Ptr[np.int64],
    finisher: Ptr[np.uint8],
    split_lists: Ptr[np.int64],
    scratch: Ptr[np.int64],
) -> None:
    """Scan columns into candidate lists. The unit of work is one split of a panel.

    Split columns fill `split_lists`. Whole columns go to `finisher`, a loaded `finish`, unless it is null.
    """
    order = unpack(order_table, Order)
    sizes = unpack(sizes_table, Sizes)
    params = unpack(params_table, ScanParams)
    n, inner, steps = sizes.n, sizes.inner, unpack(mask_table, Axes)
    buffers = prefilter_scratch_at(scratch + params.prefilter_at, params.tiles, x)
    stage = recast(scratch + params.stage_at, x)
    readable = address(x + sizes.columns * n if inner == 1 else stage + params.panel * params.pitch)
    # The distance from one column of a panel to the next.
    pitch, mask_pitch = (n, steps.outer) if inner == 1 else (params.pitch, steps.inner)
    # On an inner axis, a panel stays within one group of `inner` neighbouring columns.
    group = inner if inner > 1 else sizes.columns
    for first_unit, last_unit in parts(work):
        for unit in range(first_unit, last_unit):
            panel, split = divmod(unit, sizes.splits)
            group_number, panel = divmod(panel, -(-group // params.panel))
            first = group_number * group + panel * params.panel
            width = min(params.panel, group - panel * params.panel)
            outer, inner_index = divmod(first, inner)
            lists = scratch
            if sizes.splits > 1:
                lists = split_lists + (split * sizes.columns + first) * sizes.list_words
            for column in range(width):
                clear(candidates_at(lists + column * sizes.list_words, sizes, x, stop))
            start, end = split * params.span, min((split + 1) * params.span, n)
            is_sampled = params.samples > 0 and not address(mask)  # Such a panel is one whole column.
            if is_sampled:
                best = candidates_at(lists, sizes, x, stop)
                sample_threshold(x + first * n, n, (params.samples, params.sample_rank), order, best)
            while start < end:
                if poll(stop):
                    return
                count = min(params.chunk, end - start)
                source = x + ((outer * n + start) * inner + inner_index)
                if inner > 1:
                    _transpose(source, inner, (count, width), stage, pitch, address(x + sizes.columns * n))
                    source = stage
                kept = mask + (outer * steps.outer + start * steps.n + inner_index * steps.inner)
                for column in range(width):
                    chunk = Chunk(
                        source + column * pitch, count, start, readable, kept + column * mask_pitch, steps.n
                    )
                    offer_chunk(
                        chunk,
                        order,
                        candidates_at(lists + column * sizes.list_words, sizes, x, stop),
                        buffers,
                    )
                start += count
                if is_sampled and start == end and lists[COUNT] < sizes.k:
                    clear(candidates_at(lists, sizes, x, stop))
                    start, is_sampled = 0, False
            if sizes.splits == 1 and address(finisher):
                operands = (x, values, indices, order_table, sizes_table, stop)
                invoke(finisher, operands + (lists, scratch + params.finish_at, first, width))  # noqa: RUF005


@inline
def _transpose(x: Ptr[Any], step: int, shape: tuple[int, int], out: Ptr[Any], pitch: int, end: int) -> None:
    """Copy rows that are `step` apart into columns that are `pitch` apart, reading nothing from `end` on."""
    rows, width = shape
    square, first = stack(x, SQUARE), 0
    while first + LANES <= rows and address(x + ((first + LANES - 1) * step + LANES)) <= end:
        if step > PANEL:  # The hardware prefetcher does not follow long strides.
            for row in range(first + LANES, first + 2 * LANES):
                prefetch_far(x + row * step)
                prefetch_far(x + (row * step + width - 1))
        transpose_16x16(x + first * step, step, square)
        for column in range(width):
            store(out + (column * pitch + first), load(square + column * LANES, LANES))
        first += LANES
    for row in range(first, rows):
        for column in range(width):
            out[column * pitch + row] = x[row * step + column]
