"""Turns shortlists into results: merges each column's parts, sorts what is left, and writes the best k."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorsift_kernels.compiler.signature import WORDS, Ptr, T
from tensorsift_kernels.cpu.ops.topk.candidates import (
    COUNT,
    LANES,
    WORD_BYTES,
    Shortlist,
    Sizes,
    append,
    first_bits,
    make_room,
    prune,
    shortlist_at,
    wanted,
)
from tensorsift_kernels.cpu.ops.topk.keys import NO_INDEX, Order, from_keys
from tensorsift_kernels.cpu.ops.topk.problem import RESULT_BYTES
from tensorsift_kernels.cpu.ops.topk.sort import FEW, Entries, sort, spare_words
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, kernel, unpack
from tensorsift_kernels.cpu.runtime.parallel_for import team_for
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
    """The scratch that `finish` needs."""
    return spare_words(min(sizes.n, sizes.k + sizes.k // 4 + LANES), element_bytes)


def finish_parts(
    cpu: Cpu, launch: Launch, complete: Callable[..., None], sizes: Sizes, lists: View, scratch: View
) -> None:
    """Share the columns between threads. `complete` is `finish`, with its arguments up to `lists` given."""
    (team, words), columns = scratch.shape, sizes.columns
    threads = min(team, columns, team_for(cpu, columns * sizes.parts * sizes.k * RESULT_BYTES))
    jobs = []
    for thread in range(threads):
        first, last = columns * thread // threads, columns * (thread + 1) // threads
        own_lists = lists.address + first * sizes.list_words * WORD_BYTES
        jobs.append((own_lists, scratch.address + thread * words * WORD_BYTES, first, last - first))
    cpu.map(launch, complete, jobs)
    launch.check()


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
    """Finish `count` columns from `first`, whose lists start at `lists`.

    Values are made from their keys. Those that share a key are read from `x`, unless it is null.
    """
    order, sizes = unpack(order_table, Order), unpack(sizes_table, Sizes)
    n, k, inner = sizes.n, sizes.k, sizes.inner
    for column in range(count):
        best = shortlist_at(lists + column * sizes.list_words, sizes, x, stop)
        merge_parts(best, sizes)
        if poll(stop):
            return
        sort(Entries(best.keys, best.indices), best.tally[COUNT], scratch, stop)
    # Neighbouring columns share the lines of their outputs, so they are written in step.
    for rank in range(0, k, LANES):
        if poll(stop):
            return
        outer, place = divmod(first, inner) if inner > 1 else (first, 0)
        for column in range(count):
            best = shortlist_at(lists + column * sizes.list_words, sizes, x, stop)
            at = (outer * k + rank) * inner + place
            shared = _write(best, rank, order, values + at, indices + at, inner)
            while shared and address(x):
                here = at + lowest_bit(shared) * inner
                values[here] = x[(outer * n + indices[here]) * inner + place]
                shared &= shared - 1
            outer, place = (outer + 1, 0) if place + 1 == inner else (outer, place + 1)


@inline
def merge_parts(best: Shortlist, sizes: Sizes) -> None:
    """Add a column's later lists to its first, and leave little more than k."""
    for part in range(1, sizes.parts):
        later = best.tally + part * sizes.columns * sizes.list_words
        _merge(best, shortlist_at(later, sizes, best.keys, best.stop))
    if best.tally[COUNT] > max(FEW, best.k + best.k // 4 + LANES):
        prune(best)


@inline
def _merge(best: Shortlist, later: Shortlist) -> None:
    for at in range(0, later.tally[COUNT], LANES):
        if poll(best.stop):
            return
        keys = load(later.keys + at, LANES)
        bits = wanted(best, keys) & first_bits(later.tally[COUNT] - at)
        append(best, keys, load(later.indices + at, LANES), bits)
        make_room(best)


@inline
def _write(
    best: Shortlist, rank: int, order: Order, values: Ptr[Any], indices: Ptr[np.int64], step: int
) -> int:
    """Write a vector of results from `rank`, and return a bit for each whose key does not tell its value."""
    count = min(LANES, best.k - rank)
    real = first_bits(max(0, min(count, best.tally[COUNT] - rank)))
    found, shared = from_keys(convert(load(best.keys + rank, LANES), values), order)
    found = select(from_bits(real, LANES), found, order.worst)
    where = select(from_bits(real, LANES), load(best.indices + rank, LANES), NO_INDEX)
    if step == 1:
        store_tail(values, found, LANES, count)
        store_tail(indices, where, LANES, count)
    else:
        held_values, held_indices = stack(values, LANES), stack(indices, LANES)
        store(held_values, found)
        store(held_indices, where)
        for at in range(count):
            values[at * step], indices[at * step] = held_values[at], held_indices[at]
    return shared & real
