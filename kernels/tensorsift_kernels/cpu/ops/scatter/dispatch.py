"""`scatter` and `scatter_elements`. The first is the second with broadcast indices.

A thread turns its indices into offsets, a short batch at a time, and queues them. It applies each update once
its target's prefetch has had time to complete. `partition` decides which updates a thread takes.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.backend import Reduce
from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS, Ptr, T
from tensorsift_kernels.cpu.ops.copy import copy, reorder_if_transposed
from tensorsift_kernels.cpu.ops.elementwise.interpreter import cast
from tensorsift_kernels.cpu.ops.indices import Indices, check_indices, resolve
from tensorsift_kernels.cpu.ops.scatter import add_fp16
from tensorsift_kernels.cpu.ops.scatter.apply import reduce_floats, reduce_integers
from tensorsift_kernels.cpu.ops.scatter.partition import (
    AHEAD_ROWS,
    BLOCK_BYTES,
    LANES,
    PATTERN_ROWS,
    SEGMENT_ROWS,
    Offsets,
    Partitioning,
    ScatterParams,
    are_offsets,
    list_bases,
    list_offsets,
    list_owned,
    owned_blocks,
    partition_updates,
    read_params,
)
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, kernel
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts, thread_count
from tensorsift_kernels.cpu.simd.floats import FLOATS, float_type
from tensorsift_kernels.cpu.simd.prefetch import prefetch_far
from tensorsift_kernels.cpu.simd.vector import LINE_BYTES, item_bytes, poll, recast, stack
from tensorsift_kernels.cpu.strided.cursor import CURSOR_SIZE, OFFSET, Layout, read, seek
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import FLOAT32, INT64, Kind, Shape, View

BATCH_ROWS = 128  # Few enough that the memory system stays busy while a batch is applied.
QUEUE_ROWS = 512
QUEUE_CAPACITY = QUEUE_ROWS + BATCH_ROWS + AHEAD_ROWS + LANES
SWEEP_LEAD_BYTES = 4 << 10
UPDATES_PER_COPIED_ROW = 2  # With fewer, making and merging a thread's copy costs more than it saves.
CHAIN_ITEMS = 32  # Chaining one update costs as much as converting this many items to float32 and back.


def scatter(cpu: Cpu, launch: Launch, x: View, indices: View, updates: View, reduce: Reduce) -> None:
    if not (x.size and updates.size):
        return check_indices(cpu, launch, indices, x.shape[1])
    if (copies := _private_copy_count(cpu, x, updates, reduce)) > 1:
        counters.count("cpu.scatter.private_copies")
        any_bad = _update_copies(cpu, launch, x, indices, updates, reduce, copies)
    else:
        any_bad = _update(cpu, launch, x, indices, (0, 1, 0), updates, 1, reduce)
    if any_bad:
        check_indices(cpu, launch, indices, x.shape[1])


def scatter_elements(
    cpu: Cpu, launch: Launch, x: View, indices: View, updates: View, axis: int, reduce: Reduce
) -> None:
    if x.rank == 1 and x.is_dense and indices.is_dense:
        counters.count("cpu.scatter_elements.as_scatter")
        x, updates = x.reshaped((1, x.size, 1)), updates.reshaped((1, updates.size, 1))
        return scatter(cpu, launch, x, indices, updates, reduce)
    indices = reorder_if_transposed(cpu, launch, indices)
    if not (x.size and updates.size) or _update(
        cpu, launch, x, indices, indices.strides, updates, axis, reduce
    ):
        check_indices(cpu, launch, indices, x.shape[axis])


def _private_copy_count(cpu: Cpu, x: View, updates: View, reduce: Reduce) -> int:
    """How many threads should reduce into private copies of `x`, so that none has to read every index.

    That regroups the updates, which must not change a bit of the result. It would change a sum of floats.
    """
    (outer, n, inner), dtype = x.shape, x.dtype
    is_exact = reduce in (Reduce.MIN, Reduce.MAX) or (reduce == Reduce.ADD and not dtype.is_float)
    if not is_exact or dtype.kind is Kind.BOOL or outer > 1 or inner * dtype.size >= LINE_BYTES:
        return 1
    m = updates.shape[1]
    return min(thread_count(cpu, 8 * m + updates.nbytes), m // (n * UPDATES_PER_COPIED_ROW))


def _update_copies(
    cpu: Cpu, launch: Launch, x: View, indices: View, updates: View, reduce: Reduce, count: int
) -> bool:
    """Give each of `count` copies a slice of the updates, reduce the copies into `x`, and apply the rest."""
    (_, n, inner), (per_copy, left) = x.shape, divmod(indices.size, count)
    pitch = x.size + BLOCK_BYTES // x.dtype.size  # The gap prevents false sharing.
    zero, storage = launch.alloc.empty(INT64, ()), launch.alloc.empty(x.dtype, (count, pitch))
    copies = storage.restrided((count, n, inner), (pitch, inner, 1))
    ctypes.memset(zero.address, 0, zero.nbytes)
    start = View(zero.buffer, x.dtype, (), None, zero.offset * 8 // x.dtype.size)
    copy(cpu, launch, (start if reduce == Reduce.ADD else x).broadcast_to(copies.shape), copies)
    slices = updates.sliced(1, 0, count * per_copy).reshaped((count, per_copy, inner))
    if _update(cpu, launch, copies, indices, (per_copy, 1, 0), slices, 1, reduce):
        return True
    whole = x.reshaped((1, 1, x.size))
    for number in range(count):
        _update(
            cpu, launch, whole, zero, (0, 0, 0), copies.sliced(0, number, 1).reshaped(whole.shape), 1, reduce
        )
    rest = indices.sliced(0, count * per_copy, left), updates.sliced(1, count * per_copy, left)
    return left > 0 and _update(cpu, launch, x, rest[0], (0, 1, 0), rest[1], 1, reduce)


def _update(
    cpu: Cpu, launch: Launch, x: View, indices: View, strides: Shape, updates: View, axis: int, reduce: Reduce
) -> bool:
    """Apply the updates, and return whether any index is out of bounds.

    `strides` give the indices the shape of the updates.
    """
    dtype = x.dtype

    def partitioning_for(x: View) -> Partitioning:
        target = x.shape, x.strides, x.dtype.size
        return partition_updates(target, (updates.shape, strides), axis, cpu.threads, cpu.split_bytes)

    partitioning = partitioning_for(x)
    if dtype.size != 2 or reduce != Reduce.ADD or not dtype.is_float:
        return _apply(cpu, launch, partitioning, x, indices, updates, reduce)
    # 16-bit floats round once, which takes either each target's updates chained, or float32 totals for all.
    if x.size > CHAIN_ITEMS * partitioning.rows:
        counters.count("cpu.scatter.fp16_chains")
        targets = launch.alloc.empty(INT64, (partitioning.rows,))
        args = partitioning.bases, indices, partitioning.indices, partitioning.params, targets
        if any(
            parallel_for(
                cpu, launch, cpu.load(_list_targets, launch), args, partitioning.rows, 2 * targets.nbytes
            )
        ):
            return True
        add_fp16.add_by_chaining(cpu, launch, x, targets, updates)
        return False
    dense, totals = x, launch.alloc.empty(FLOAT32, x.shape)
    if not x.is_dense:
        dense = launch.alloc.empty(dtype, x.shape)
        copy(cpu, launch, x, dense)
    cast(cpu, launch, dense, totals)
    any_bad = _apply(cpu, launch, partitioning_for(totals), totals, indices, updates, reduce)
    add_fp16.round_totals(cpu, launch, totals, dense)
    if dense is not x:
        copy(cpu, launch, dense, x)
    return any_bad


def _apply(
    cpu: Cpu,
    launch: Launch,
    partitioning: Partitioning,
    x: View,
    indices: View,
    updates: View,
    reduce: Reduce,
) -> bool:
    dtype = updates.dtype
    if reduce != Reduce.REPLACE and dtype.is_float:
        function = cpu.load(_scatter_floats, launch, float_type(dtype))
    else:
        function = cpu.load(_scatter_integers, launch, WORD_OF_SIZE[dtype.size])
    for optimisation in partitioning.optimisations:
        counters.count(optimisation)
    stop_flag = ctypes.addressof(launch.stop)
    operands = x, partitioning.bases, indices, partitioning.indices, updates
    args = *operands, partitioning.params, reduce, dtype.kind, stop_flag
    return any(parallel_for(cpu, launch, function, args, partitioning.units, partitioning.traffic))


@kernel(T=FLOATS)
def _scatter_floats(
    work: Work,
    x: Ptr[T],
    bases: Layout,
    indices: Indices,
    indices_layout: Layout,
    updates: Ptr[T],
    params: Ptr[np.int64],
    reduce: int,
    kind: int,
    stop_flag: Ptr[np.int64],
) -> bool:
    operands = x, bases, indices, indices_layout, updates
    return _scatter(work, operands, read_params(params), reduce_floats, (reduce, kind), stop_flag)


@kernel(T=WORDS)
def _scatter_integers(
    work: Work,
    x: Ptr[T],
    bases: Layout,
    indices: Indices,
    indices_layout: Layout,
    updates: Ptr[T],
    params: Ptr[np.int64],
    reduce: int,
    kind: int,
    stop_flag: Ptr[np.int64],
) -> bool:
    operands = x, bases, indices, indices_layout, updates
    return _scatter(work, operands, read_params(params), reduce_integers, (reduce, kind), stop_flag)


@inline
def _scatter(
    work: Work,
    operands: tuple[Ptr[T], Layout, Indices, Layout, Ptr[T]],
    params: ScatterParams,
    apply: Callable[..., Any],
    how: tuple[int, int],
    stop_flag: Ptr[np.int64],
) -> bool:
    """Apply updates. Returns true for a bad index, or on cancellation.

    The unit of work is one partition of one slab.
    """
    x, bases, indices, indices_layout, updates = operands
    cursor, stage = stack(indices, CURSOR_SIZE), stack(indices, SEGMENT_ROWS)
    targets, sources = stack(indices, QUEUE_CAPACITY), stack(indices, QUEUE_CAPACITY)
    pattern, identity = stack(indices, PATTERN_ROWS), stack(indices, BATCH_ROWS)
    for i in range(BATCH_ROWS):
        identity[i] = i
    seek(cursor, bases, 0)
    list_bases(cursor, min(params.span, PATTERN_ROWS), pattern)
    for unit, stop in parts(work):
        while unit < stop:
            partition, slab = divmod(unit, params.slabs)
            panel, owner = divmod(partition, params.owners)
            slabs, owned = min(stop - unit, params.slabs - slab), owned_blocks(owner, params.owners)
            unit += slabs
            # The partition is runs of updates, `step` apart, and `width` items of each row from `skipped`.
            first, last = slab * params.slab_rows, (slab + slabs) * params.slab_rows
            column = panel * params.partition_width
            if params.line:
                first, step, run = (
                    first + column,
                    params.line,
                    min(params.partition_width, params.line - column),
                )
                skipped, width = 0, 1
            else:
                step = run = last - first
                skipped, width = column, min(params.partition_width, params.width - column)
            at, applied, queued = first, 0, 0
            while at < last:
                count = min(SEGMENT_ROWS, first + run - at, params.span - at % params.span)
                seek(cursor, bases, at)
                shifts = pattern + at % params.period
                origin = cursor[OFFSET] - shifts[0] + skipped
                seek(cursor, indices_layout, at)
                segment = read(indices, cursor, count, stage)
                if at + count == first + run:
                    first += step
                following = max(first, at + count)
                for i in range(0, count, BATCH_ROWS):
                    if poll(stop_flag):
                        return True
                    rows, source = min(BATCH_ROWS, count - i), (at + i) * params.width + skipped
                    is_direct = are_offsets(segment + i, rows, params)
                    if is_direct and not params.ahead:
                        _prefetch_in_order(x, updates, at + i, rows, params)
                        apply(x, updates + source, (segment + i, identity, rows, 1, 0, origin), *how)
                        continue
                    ends = targets + queued, sources + queued
                    if is_direct:
                        kept = list_owned(
                            (segment + i, rows), (origin, source), owned, params.block_bits, ends
                        )
                    else:
                        kept = list_offsets(
                            (segment + i, shifts + i, rows), (origin, source), owned, params, ends
                        )
                    if kept < 0:
                        return True
                    if kept:
                        _prefetch_in_order(x, updates, at + i, rows, params)
                    queued += kept
                    due = queued if following >= last and i + rows == count else queued - params.ahead
                    if due > applied:
                        batch = targets + applied, sources + applied, due - applied, width, params.ahead, 0
                        apply(x, updates, batch, *how)
                        applied = due
                    if queued > QUEUE_ROWS:
                        for j in range(queued - applied):
                            targets[j], sources[j] = targets[applied + j], sources[applied + j]
                        applied, queued = 0, queued - applied
                at = following
    return False


@inline
def _prefetch_in_order(x: Ptr[T], updates: Ptr[T], at: int, rows: int, params: ScatterParams) -> None:
    """Prefetch a batch's worth of later updates, if they are single items, and of `x`, if it has a sweep."""
    if params.width == 1:
        upcoming = recast(updates + at + params.lead, np.int8)
        for byte in range(0, rows * item_bytes(updates), LINE_BYTES):
            prefetch_far(upcoming + byte)
    upcoming = recast(x, np.int8) + ((at + params.slab_rows) * params.sweep >> 8) + SWEEP_LEAD_BYTES
    for byte in range(0, rows * params.sweep >> 8, LINE_BYTES):
        prefetch_far(upcoming + byte)


@kernel()
def _list_targets(
    work: Work, bases: Layout, indices: Indices, indices_layout: Layout, table: Ptr[np.int64], out: Offsets
) -> bool:
    """List the offset in `x` of every update. Returns whether any index is out of bounds."""
    params, any_bad = read_params(table), False
    cursor, stage = stack(indices, CURSOR_SIZE), stack(indices, SEGMENT_ROWS)
    for start, stop in parts(work):
        for at in range(start, stop, SEGMENT_ROWS):
            count = min(SEGMENT_ROWS, stop - at)
            seek(cursor, bases, at)
            list_bases(cursor, count, out + at)
            seek(cursor, indices_layout, at)
            segment = read(indices, cursor, count, stage)
            for i in range(count):
                index, is_bad = resolve(segment[i], params.extent)
                out[at + i] += index * params.stride
                any_bad |= is_bad
    return any_bad
