"""Turns candidate lists into results: merges each column's splits, sorts them, and writes the best k."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.backend import NO_INDEX
from tensorsift_kernels.compiler.signature import WORDS, Ptr, T
from tensorsift_kernels.cpu.ops.topk.candidates import (
    COUNT,
    LANES,
    Candidates,
    Sizes,
    admitted_bits,
    append,
    candidates_at,
    first_bits,
    prune,
    prune_if_full,
)
from tensorsift_kernels.cpu.ops.topk.keys import Order, from_keys
from tensorsift_kernels.cpu.ops.topk.problem import RESULT_BYTES
from tensorsift_kernels.cpu.ops.topk.sort import MAX_COUNTED, Entries, sort, sort_words
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, invoke, kernel, unpack
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts, thread_count
from tensorsift_kernels.cpu.simd.partial import store_tail
from tensorsift_kernels.cpu.simd.vector import (
    address,
    convert,
    from_bits,
    load,
    lowest_bit,
    poll,
    select,
    stack,
    store,
)
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View


def finish_words(sizes: Sizes, element_bytes: int) -> int:
    """The words of scratch that `finish` needs."""
    return sort_words(min(sizes.n, sizes.k + sizes.k // 4 + LANES), element_bytes)


def finish_splits(
    cpu: Cpu,
    launch: Launch,
    finisher: Callable[..., None],
    operands: tuple[Any, ...],
    sizes: Sizes,
    lists: View,
    scratch: View,
) -> None:
    """Run `finisher`, a loaded `finish`, on every column. `operands` are its arguments before `lists`."""
    traffic = sizes.columns * sizes.splits * sizes.k * RESULT_BYTES
    threads = min(scratch.shape[0], sizes.columns, thread_count(cpu, traffic))
    if threads == 1:
        finisher(*operands, lists, scratch, 0, sizes.columns)
        return launch.check()
    counters.count("cpu.topk.threaded_finish")
    function, args = cpu.load(_finish_columns, launch), (finisher, *operands, lists)
    per_thread = -(-sizes.columns // threads)  # Neighbouring columns share cache lines of the output.
    parallel_for(
        cpu, launch, function, args, sizes.columns, traffic, per_thread, scratch.sliced(0, 0, threads)
    )


@kernel()
def _finish_columns(
    work: Work,
    finisher: Ptr[np.uint8],
    x: Ptr[np.uint8],
    values: Ptr[np.uint8],
    indices: Ptr[np.int64],
    order_table: Ptr[np.int64],
    sizes_table: Ptr[np.int64],
    stop: Ptr[np.int64],
    lists: Ptr[np.int64],
    scratch: Ptr[np.int64],
) -> None:
    """Call `finisher` on each part. The unit of work is a column."""
    operands, sizes = (x, values, indices, order_table, sizes_table, stop), unpack(sizes_table, Sizes)
    for first, last in parts(work):
        invoke(finisher, operands + (lists + first * sizes.list_words, scratch, first, last - first))  # noqa: RUF005


@kernel(T=WORDS)
def finish(
    x: Ptr[T],
    values: Ptr[T],
    indices: Ptr[np.int64],
    order_table: Ptr[np.int64],
    sizes_table: Ptr[np.int64],
    stop: Ptr[np.int64],
    lists: Ptr[np.int64],
    scratch: Ptr[np.int64],
    first: int,
    count: int,
) -> None:
    """Merge, sort and write `count` columns from `first`, whose lists start at `lists`.

    Values are recovered from their keys. Values with an ambiguous key are read from `x`, unless it is null.
    """
    order, sizes = unpack(order_table, Order), unpack(sizes_table, Sizes)
    n, k, inner = sizes.n, sizes.k, sizes.inner
    for column in range(count):
        best = candidates_at(lists + column * sizes.list_words, sizes, x, stop)
        merge_splits(best, sizes)
        if poll(stop):
            return
        sort(Entries(best.keys, best.indices), best.header[COUNT], scratch, stop)
    # Neighbouring columns share the lines of their outputs, so they are written in step.
    for rank in range(0, k, LANES):
        if poll(stop):
            return
        outer, inner_index = divmod(first, inner) if inner > 1 else (first, 0)
        for column in range(count):
            best = candidates_at(lists + column * sizes.list_words, sizes, x, stop)
            at = (outer * k + rank) * inner + inner_index
            ambiguous = _write(best, rank, order, values + at, indices + at, inner)
            while ambiguous and address(x):
                here = at + lowest_bit(ambiguous) * inner
                values[here] = x[(outer * n + indices[here]) * inner + inner_index]
                ambiguous &= ambiguous - 1
            outer, inner_index = (outer + 1, 0) if inner_index + 1 == inner else (outer, inner_index + 1)


@inline
def merge_splits(best: Candidates, sizes: Sizes) -> None:
    """Merge a column's other lists into its first, and prune that to little more than k."""
    for split in range(1, sizes.splits):
        later = best.header + split * sizes.columns * sizes.list_words
        _merge(best, candidates_at(later, sizes, best.keys, best.stop))
    if best.header[COUNT] > max(MAX_COUNTED, best.k + best.k // 4 + LANES):
        prune(best)


@inline
def _merge(best: Candidates, later: Candidates) -> None:
    for at in range(0, later.header[COUNT], LANES):
        if poll(best.stop):
            return
        keys = load(later.keys + at, LANES)
        bits = admitted_bits(best, keys) & first_bits(later.header[COUNT] - at)
        append(best, keys, load(later.indices + at, LANES), bits)
        prune_if_full(best)


@inline
def _write(
    best: Candidates, rank: int, order: Order, values: Ptr[Any], indices: Ptr[np.int64], step: int
) -> int:
    """Write a vector of results from `rank`, and return a bit for each whose key is ambiguous."""
    count = min(LANES, best.k - rank)
    real = first_bits(max(0, min(count, best.header[COUNT] - rank)))
    found, ambiguous = from_keys(convert(load(best.keys + rank, LANES), values), order)
    found = select(from_bits(real, LANES), found, order.worst)
    found_indices = select(from_bits(real, LANES), load(best.indices + rank, LANES), NO_INDEX)
    if step == 1:
        store_tail(values, found, LANES, count)
        store_tail(indices, found_indices, LANES, count)
    else:
        held_values, held_indices = stack(values, LANES), stack(indices, LANES)
        store(held_values, found)
        store(held_indices, found_indices)
        for at in range(count):
            values[at * step], indices[at * step] = held_values[at], held_indices[at]
    return ambiguous & real
