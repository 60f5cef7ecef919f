"""The top-k for a small k, with a column in each lane of a vector.

Every lane keeps its best k in order, and a new element is inserted into all lanes at once. Nothing is paid
for each column, which suits short ones, and neighbouring columns of an inner axis load as they lie.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS, Ptr, T
from tensorsift_kernels.cpu.cpu import Cpu
from tensorsift_kernels.cpu.kernel import inline, int64s, kernel
from tensorsift_kernels.cpu.rank.intrinsics import claim, gather, key_type, unpack
from tensorsift_kernels.cpu.rank.masks import Axes
from tensorsift_kernels.cpu.rank.order import NO_INDEX, Order, to_keys
from tensorsift_kernels.cpu.rank.shortlist import LANES, key_words, whole_vectors
from tensorsift_kernels.cpu.rank.team import Problem, batch_for, run_team, team_for
from tensorsift_kernels.cpu.simd import (
    Vec,
    address,
    convert,
    from_bits,
    load,
    poll,
    prefetch,
    recast,
    select,
    splat,
    stack,
    store,
    to_bits,
)
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import INT64

MAX_N = (1 << 31) - 1  #: Positions are held in lanes as wide as the keys.
PANEL = 128  # Columns at once: enough of each row to stream, with their best k in the first-level cache.
_ROWS_AHEAD = 8
_EMPTY = -1  # The position in a place that nothing has filled.


class Plan(NamedTuple):
    columns: int
    n: int
    inner: int
    k: int
    panel: int
    batch: int  #: Columns in a claim.


class Panel(NamedTuple):
    """Where each column starts in the operands, and whether each vector of columns lies side by side."""

    x: Ptr[np.int64]
    mask: Ptr[np.int64]
    out: Ptr[np.int64]
    adjacent: Ptr[np.int8]


def rank_lanes(cpu: Cpu, launch: Launch, problem: Problem) -> None:
    x, size = problem.x, problem.x.element.size
    outer, n, inner = x.shape
    columns, k, threads = outer * inner, problem.values.shape[1], team_for(cpu, problem.traffic)
    panel = min(PANEL, whole_vectors(-(-columns // threads)))
    plan = Plan(columns, n, inner, k, panel, batch_for(columns, n, panel, threads))
    scratch = launch.alloc.empty(INT64, (threads, key_words(2 * k * panel, size)))
    operands = (x, problem.values, problem.indices, problem.order, *problem.masking)
    work = cpu.load(_rank, launch, WORD_OF_SIZE[size])
    run_team(cpu, launch, work, (*operands, int64s(plan), ctypes.byref(launch.stop)), scratch)


@kernel(T=WORDS)
def _rank(
    x: Ptr[T],
    values: Ptr[T],
    indices: Ptr[np.int64],
    order_table: Ptr[np.int64],
    mask: Ptr[np.int8],
    mask_table: Ptr[np.int64],
    plan_table: Ptr[np.int64],
    stop: Ptr[np.int64],
    claims: Ptr[np.int64],
    scratch: Ptr[np.int64],
) -> None:
    order, plan, steps = unpack(order_table, Order), unpack(plan_table, Plan), unpack(mask_table, Axes)
    n, k, inner = plan.n, plan.k, plan.inner
    starts = Panel(
        stack(np.int64, PANEL), stack(np.int64, PANEL), stack(np.int64, PANEL), stack(np.int8, PANEL)
    )
    # For each vector of columns, k places, each a vector of keys and a vector of positions.
    places = recast(scratch, key_type(x))
    # Fetch later rows of these columns, or else the next panel's columns, which follow them.
    ahead, pace = (_ROWS_AHEAD * inner, inner) if inner >= LANES else (plan.panel * n, plan.panel)
    first = last = 0
    while True:
        if first >= last:
            first = claim(claims) * plan.batch
            last = min(first + plan.batch, plan.columns)
            if first >= last:
                return
        width = min(plan.panel, last - first)
        _locate(starts, first, width, plan, steps)
        for at in range(0, 2 * k * (width + -width % LANES), LANES):
            store(places + at, splat(places, LANES, _EMPTY))
        for position in range(n):
            if poll(stop):
                return
            row, mask_row = x + position * inner, mask + position * steps.n
            for column in range(0, width, LANES):
                prefetch(
                    x
                    + (
                        starts.x[column if inner >= LANES else 0]
                        + position * pace
                        + ahead
                        + column * (inner < LANES)
                    )
                )
                adjacent = starts.adjacent[column]
                some = (
                    load(row + starts.x[column], LANES) if adjacent else gather(row, starts.x + column, LANES)
                )
                kept = from_bits(-1, LANES)
                if address(mask) and adjacent and steps.inner == 1:
                    kept = load(mask_row + starts.mask[column], LANES) != 0
                elif address(mask):
                    kept = gather(mask_row, starts.mask + column, LANES) != 0
                _insert(places + 2 * k * column, k, convert(to_keys(some, order), places), kept, position)
        for rank in range(k):
            for column in range(width):
                lane = column % LANES
                position = places[2 * k * (column - lane) + (2 * rank + 1) * LANES + lane]
                at = starts.out[column] + rank * inner
                value = x[starts.x[column] + max(position, 0) * inner]
                values[at], indices[at] = (
                    (order.worst, NO_INDEX) if position == _EMPTY else (value + 0, position + 0)
                )
        first += width


@inline
def _locate(starts: Panel, first: int, width: int, plan: Plan, steps: Axes) -> None:
    outer, place = divmod(first, plan.inner)
    for column in range(width):
        starts.x[column] = outer * plan.n * plan.inner + place
        starts.out[column] = outer * plan.k * plan.inner + place
        starts.mask[column] = outer * steps.outer + place * steps.inner
        starts.adjacent[column] = (place + LANES <= plan.inner) & (column + LANES <= width)
        outer, place = (outer + 1, 0) if place + 1 == plan.inner else (outer, place + 1)
    for column in range(width, width + -width % LANES):  # Spare lanes repeat the last column.
        starts.x[column], starts.mask[column] = starts.x[width - 1], starts.mask[width - 1]


@inline
def _beats(keys: Vec, kept: Vec, held: Vec, held_at: Vec) -> Vec:
    return kept & ((keys > held) | (held_at == _EMPTY))


@inline
def _insert(places: Ptr[Any], k: int, keys: Vec, kept: Vec, position: int) -> None:
    """Put each lane's key before the first that it beats, and move the rest down a place."""
    last = places + 2 * (k - 1) * LANES
    # Early on, some lane nearly always has a new entry, and a test would only be mispredicted.
    if position > LANES * k and not to_bits(_beats(keys, kept, load(last, LANES), load(last + LANES, LANES))):
        return
    moving, moving_at = keys, splat(places, LANES, position)
    for rank in range(min(k, position + 1)):
        place = places + 2 * rank * LANES
        held, held_at = load(place, LANES), load(place + LANES, LANES)
        beaten = _beats(keys, kept, held, held_at)
        store(place, select(beaten, moving, held))
        store(place + LANES, select(beaten, moving_at, held_at))
        moving, moving_at = select(beaten, held, keys), select(beaten, held_at, position)
