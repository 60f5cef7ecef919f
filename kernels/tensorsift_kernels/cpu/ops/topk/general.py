"""The top-k of any shape, through a shortlist for each column.

Threads share the columns, in panels. When columns are few and long, each is cut into parts that are sifted
apart and merged. On an inner axis, a panel of neighbouring columns is transposed a chunk at a time, so
that every line of the input is read once.
"""

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS, Ptr, T
from tensorsift_kernels.cpu.ops.topk.candidates import (
    COUNT,
    LANES,
    TILE,
    WORD_BYTES,
    Sizes,
    clear,
    shortlist_at,
    sizes_for,
)
from tensorsift_kernels.cpu.ops.topk.keys import Order
from tensorsift_kernels.cpu.ops.topk.masks import Axes
from tensorsift_kernels.cpu.ops.topk.merge import finish, finish_parts, finish_words
from tensorsift_kernels.cpu.ops.topk.parallel_merge import finish_in_bands
from tensorsift_kernels.cpu.ops.topk.prefilter import CHUNK, Chunk, sieve_at, sieve_words, sift
from tensorsift_kernels.cpu.ops.topk.problem import PLANS_KEPT, RESULT_BYTES, Problem, Table, parts_for
from tensorsift_kernels.cpu.ops.topk.sample_threshold import guess_floor, plan_guess
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, int64s, invoke, kernel, unpack
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parts, share, team_for
from tensorsift_kernels.cpu.simd.prefetch import prefetch_far
from tensorsift_kernels.cpu.simd.shuffle import SQUARE, transpose_16x16
from tensorsift_kernels.cpu.simd.vector import address, load, poll, recast, stack, store
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import INT64, Shape

PANEL = 16  # Columns at once: a cache line of 4-byte elements.
PANEL_BYTES = 4 << 20  # Longer lists make a narrower panel. Sorting them outweighs reading lines again.


class Plan(NamedTuple):
    panel: int
    span: int  #: Elements in a part.
    chunk: int
    pitch: int  #: Elements from one transposed column to the next.
    tiles: int
    #: From `plan_guess`.
    samples: int
    reaching: int
    # Where the pieces of a thread's scratch start. Its lists come first.
    sieve_at: int
    stage_at: int
    finish_at: int


def rank_columns(cpu: Cpu, launch: Launch, problem: Problem, threads: int) -> None:
    x, order, values, indices, _ = problem
    sizes, sizes_table, plan, units, scratch_shape = _prepare(x.shape, values.shape[1], x.dtype.size, threads)
    word = WORD_OF_SIZE[x.dtype.size]
    scan, complete = cpu.load(_scan, launch, word), cpu.load(finish, launch, word)
    shared = (x, values, indices, order, sizes_table, ctypes.byref(launch.stop))
    scratch, lists = launch.alloc.empty(INT64, scratch_shape), None
    if sizes.parts > 1:
        lists = launch.alloc.empty(INT64, (sizes.parts * sizes.columns * sizes.list_words,))
    bands = team_for(cpu, sizes.k * RESULT_BYTES // 2) if sizes.columns == 1 else 1
    args = *shared, *problem.masking, plan, None if bands > 1 else complete, lists
    share(cpu, launch, scan, args, units, problem.traffic, scratch=scratch)
    if bands > 1:
        finish_in_bands(cpu, launch, problem, sizes, lists or scratch, bands)
    elif lists is not None:
        finish_parts(cpu, launch, functools.partial(complete, *shared), sizes, lists, scratch)


@functools.lru_cache(PLANS_KEPT)
def _prepare(shape: Shape, k: int, size: int, threads: int) -> tuple[Sizes, Table, Table, int, Shape]:
    """The sizes, the tables of those and of the `Plan`, the units of work, and the shape of the scratch."""
    outer, n, inner = shape
    cuts = parts_for(n, k, threads) if outer * -(-inner // PANEL) < 2 * threads else 1
    sizes = sizes_for((outer, n, inner), k, size, cuts)
    plan = _plan(sizes, size, threads)
    units = cuts * (outer * -(-inner // plan.panel) if inner > 1 else -(-outer // plan.panel))
    scratch_shape = min(threads, units), plan.finish_at + finish_words(sizes, size)
    return sizes, int64s(sizes), int64s(plan), units, scratch_shape


def _plan(sizes: Sizes, size: int, threads: int) -> Plan:
    columns, n, inner = sizes.columns, sizes.n, sizes.inner
    each = columns if sizes.parts > 1 else -(-columns // threads)
    panel = max(1, min(PANEL, each, PANEL_BYTES // (sizes.list_words * WORD_BYTES)))
    if inner > 1:
        panel = min(panel, inner)
    elif n >= CHUNK // PANEL:  # Rows gain from a panel only while the call that finishes them counts.
        panel = 1
    span = -(-n // sizes.parts)
    chunk = min(span, CHUNK // panel // TILE * TILE if inner > 1 else CHUNK)
    tiles = -(-chunk // (TILE * TILE)) * TILE
    # An odd multiple, so that columns use different sets of the cache.
    pitch = (-(-chunk // TILE) | 1) * TILE
    sieve_at = 0 if sizes.parts > 1 else panel * sizes.list_words
    stage_at = sieve_at + sieve_words(tiles, size)
    finish_at = stage_at + (panel * pitch * size // WORD_BYTES if inner > 1 else 0)
    guess = plan_guess(n, sizes.k) if sizes.parts == inner == 1 else (0, 0)
    return Plan(panel, span, chunk, pitch, tiles, *guess, sieve_at, stage_at, finish_at)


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
    plan_table: Ptr[np.int64],
    finisher: Ptr[np.uint8],
    part_lists: Ptr[np.int64],
    scratch: Ptr[np.int64],
) -> None:
    """Finish whole columns through `finisher`, if there is one, or fill `part_lists` if they are in parts.

    The unit of work is one part of a panel.
    """
    order, sizes, plan = unpack(order_table, Order), unpack(sizes_table, Sizes), unpack(plan_table, Plan)
    n, inner, steps = sizes.n, sizes.inner, unpack(mask_table, Axes)
    sieve, stage = sieve_at(scratch + plan.sieve_at, plan.tiles, x), recast(scratch + plan.stage_at, x)
    readable = address(x + sizes.columns * n if inner == 1 else stage + plan.panel * plan.pitch)
    # From one column of a panel to the next.
    pitch, mask_pitch = (n, steps.outer) if inner == 1 else (plan.pitch, steps.inner)
    # On an inner axis, a panel stays within one run of neighbouring columns.
    run = inner if inner > 1 else sizes.columns
    for first_unit, last_unit in parts(work):
        for unit in range(first_unit, last_unit):
            panel, part = divmod(unit, sizes.parts)
            runs, panel = divmod(panel, -(-run // plan.panel))
            first, width = runs * run + panel * plan.panel, min(plan.panel, run - panel * plan.panel)
            outer, place = divmod(first, inner)
            lists = scratch
            if sizes.parts > 1:
                lists = part_lists + (part * sizes.columns + first) * sizes.list_words
            for column in range(width):
                clear(shortlist_at(lists + column * sizes.list_words, sizes, x, stop))
            start, end = part * plan.span, min((part + 1) * plan.span, n)
            is_guessed = plan.samples > 0 and not address(mask)  # Such a panel is one whole column.
            if is_guessed:
                only = shortlist_at(lists, sizes, x, stop)
                guess_floor(x + first * n, n, (plan.samples, plan.reaching), order, only)
            while start < end:
                if poll(stop):
                    return
                count, source = min(plan.chunk, end - start), x + ((outer * n + start) * inner + place)
                if inner > 1:
                    _transpose(source, inner, (count, width), stage, pitch, address(x + sizes.columns * n))
                    source = stage
                kept = mask + (outer * steps.outer + start * steps.n + place * steps.inner)
                for column in range(width):
                    chunk = Chunk(
                        source + column * pitch, count, start, readable, kept + column * mask_pitch, steps.n
                    )
                    sift(chunk, order, shortlist_at(lists + column * sizes.list_words, sizes, x, stop), sieve)
                start += count
                if is_guessed and start == end and lists[COUNT] < sizes.k:
                    clear(shortlist_at(lists, sizes, x, stop))
                    start, is_guessed = 0, False
            if sizes.parts == 1 and address(finisher):
                shared = (x, values, indices, order_table, sizes_table, stop)
                invoke(finisher, shared + (lists, scratch + plan.finish_at, first, width))  # noqa: RUF005


@inline
def _transpose(x: Ptr[Any], step: int, shape: tuple[int, int], out: Ptr[Any], pitch: int, end: int) -> None:
    """Copy rows that are `step` apart into columns that are `pitch` apart, reading nothing from `end` on."""
    rows, width = shape
    square, first = stack(x, SQUARE), 0
    while first + LANES <= rows and address(x + ((first + LANES - 1) * step + LANES)) <= end:
        if step > PANEL:  # The hardware does not follow long strides.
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
