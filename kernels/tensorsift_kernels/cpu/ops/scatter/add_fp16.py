"""Scatter-add into 16-bit floats. Each target's total is kept in float32 and rounded once."""

import ctypes

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cpu.ops.scatter.apply import prefetch_row
from tensorsift_kernels.cpu.ops.scatter.partition import AHEAD_BYTES, AHEAD_ROWS, Offsets
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, kernel
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.floats import BFLOAT16, FLOAT16, float_type, narrow, widen
from tensorsift_kernels.cpu.simd.prefetch import prefetch_far
from tensorsift_kernels.cpu.simd.vector import LINE_BYTES, item_bytes, load, poll, select, store
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import INT64, View

SHORT_FLOATS = (FLOAT16, BFLOAT16)
LANES = 32
NONE = -1
GOLDEN_RATIO = np.uint64(0x9E37_79B9_7F4A_7C15)  # Fibonacci hashing spreads evenly spaced keys evenly.


def round_totals(cpu: Cpu, launch: Launch, totals: View, x: View) -> None:
    """Round float32 `totals`, which started as a copy of `x`, into `x`. A NaN in `x` keeps its bits."""
    function = cpu.load(_round_totals, launch, float_type(x.dtype))
    parallel_for(cpu, launch, function, (totals, x), x.size, 2 * totals.nbytes, LINE_BYTES)


@kernel(T=SHORT_FLOATS)
def _round_totals(work: Work, totals: Ptr[np.float32], x: Ptr[T]) -> None:
    for start, stop in parts(work):
        tail = stop - stop % LANES
        for i in range(start, tail, LANES):
            _round_into(x + i, totals + i, LANES)
        for i in range(tail, stop):
            _round_into(x + i, totals + i, 1)


@inline
def _round_into(x: Ptr[T], totals: Ptr[np.float32], lanes: int) -> None:
    current = load(x, lanes)
    store(x, select(widen(current) != widen(current), current, narrow(load(totals, lanes), x)))


def add_by_chaining(cpu: Cpu, launch: Launch, x: View, targets: View, updates: View) -> None:
    """Add each row of `updates` at its offset from `x`, with no scratch the size of `x`.

    Updates to one target form a linked list, or *chain*, and each chain is summed in registers. Overwrites
    `targets`.
    """
    count = targets.size
    table_bits = (2 * count).bit_length()
    following, table = (launch.alloc.empty(INT64, (n,)) for n in (count, 1 << table_bits))
    cpu.load(_link, launch)(targets, count, table, table_bits, following, ctypes.addressof(launch.stop))
    launch.check()
    args = x, targets, following, count, updates, updates.size // count, ctypes.addressof(launch.stop)
    function = cpu.load(_add_chains, launch, float_type(x.dtype))
    parallel_for(cpu, launch, function, args, count, 3 * updates.nbytes + count * LINE_BYTES)


@inline
def _hash(target: int, bits: int) -> int:
    return int(np.int64(np.uint64(target) * GOLDEN_RATIO >> np.uint64(64 - bits)))


@kernel()
def _link(
    targets: Offsets,
    count: int,
    table: Offsets,
    table_bits: int,
    following: Offsets,
    stop_flag: Ptr[np.int64],
) -> None:
    """Link each update to the next with the same target, through a hash table.

    Only the head of each chain keeps its target. The other targets become `NONE`.
    """
    for slot in range(1 << table_bits):
        table[slot] = NONE
    for i in range(count - 1, -1, -1):
        if poll(stop_flag):
            return
        prefetch_far(table + _hash(targets[max(i - AHEAD_ROWS, 0)], table_bits))
        slot = _hash(targets[i], table_bits)
        while table[slot] != NONE and targets[table[slot]] != targets[i]:
            slot = slot + 1 & (1 << table_bits) - 1
        following[i], table[slot] = table[slot], i
        if following[i] != NONE:
            targets[following[i]] = NONE


@kernel(T=SHORT_FLOATS)
def _add_chains(
    work: Work,
    x: Ptr[T],
    targets: Offsets,
    following: Offsets,
    count: int,
    updates: Ptr[T],
    width: int,
    stop_flag: Ptr[np.int64],
) -> None:
    ahead = max(1, min(AHEAD_ROWS, AHEAD_BYTES // (width * item_bytes(x))))
    for start, stop in parts(work):
        for first in range(start, stop):
            upcoming = min(first + ahead, count - 1)
            prefetch_row(x + targets[upcoming], width)
            if following[upcoming] != NONE:
                prefetch_row(updates + following[upcoming] * width, width)
            if targets[first] == NONE:
                continue
            row, chain, column = x + targets[first], (following, first, width), 0
            while column + LANES <= width and not poll(stop_flag):
                _add_chain(row + column, updates + column, chain, LANES)
                column += LANES
            while column + 4 <= width and not poll(stop_flag):
                _add_chain(row + column, updates + column, chain, 4)
                column += 4
            while column < width and not poll(stop_flag):
                _add_chain(row + column, updates + column, chain, 1)
                column += 1


@inline
def _add_chain(x: Ptr[T], updates: Ptr[T], chain: tuple[Offsets, int, int], lanes: int) -> None:
    following, update, width = chain
    total = widen(load(x, lanes))
    while update != NONE:
        total += widen(load(updates + update * width, lanes))
        update = following[update]
    store(x, narrow(total, x))
