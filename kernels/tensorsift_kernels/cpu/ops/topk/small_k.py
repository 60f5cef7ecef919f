"""The top-k for a small k or short columns, with a column in each lane of a vector.

Every lane keeps its best k in order, and a new element is inserted into all lanes at once. Nothing is paid
for each column, which suits short ones, and neighbouring columns of an inner axis load as they lie.
"""

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS, Ptr, T
from tensorsift_kernels.cpu.ops.topk.candidates import LANES, key_words, whole_vectors
from tensorsift_kernels.cpu.ops.topk.keys import NO_INDEX, Order, from_keys, key_type, to_keys
from tensorsift_kernels.cpu.ops.topk.masks import Axes
from tensorsift_kernels.cpu.ops.topk.problem import PLANS_KEPT, Problem, Table
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, int64s, kernel, unpack
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parts, share
from tensorsift_kernels.cpu.simd.prefetch import gather, prefetch_far
from tensorsift_kernels.cpu.simd.scalar import lowest, zero
from tensorsift_kernels.cpu.simd.shuffle import SQUARE, transpose_16x16
from tensorsift_kernels.cpu.simd.vector import (
    Vec,
    address,
    convert,
    iota,
    item_bytes,
    load,
    lowest_bit,
    minimum,
    per_line,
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
from tensorsift_kernels.view import INT64, Shape

MAX_N = (1 << 31) - 1  #: Positions are held in lanes as wide as the keys.
PANEL = 512  # Columns at once: a long enough run of each row to stream,
_PLACES = 8192  # but with no more places than stay in the cache.
_NARROW_ELEMENTS = 512
_SLAB = LANES  # Positions that are read at once.
_GATHERED = 3  # So few are read faster item by item than by transposing a square.
_EMPTY = -1  # The position in a place that nothing has filled.


class Plan(NamedTuple):
    columns: int
    n: int
    inner: int
    k: int
    panel: int


class Operand(NamedTuple):
    """The input or the mask, as a panel of columns."""

    items: Ptr[Any]
    steps: Axes
    starts: Ptr[np.int64]  #: Where each column starts.
    end: int  #: The address after the last item.


class Results(NamedTuple):
    values: Ptr[Any]
    indices: Ptr[np.int64]
    starts: Ptr[np.int64]


def rank_lanes(cpu: Cpu, launch: Launch, problem: Problem, threads: int) -> None:
    x, order, values, indices, _ = problem
    plan, panels, scratch_shape = _plan(x.shape, values.shape[1], x.dtype.size, threads)
    work = cpu.load(_rank, launch, WORD_OF_SIZE[x.dtype.size])
    args = (x, values, indices, order, *problem.masking, plan, ctypes.byref(launch.stop))
    share(cpu, launch, work, args, panels, problem.traffic, scratch=launch.alloc.empty(INT64, scratch_shape))


@functools.lru_cache(PLANS_KEPT)
def _plan(shape: Shape, k: int, size: int, threads: int) -> tuple[Table, int, Shape]:
    """A `Plan`, its count of panels, and the shape of its scratch."""
    outer, n, inner = shape
    columns = outer * inner
    panel = min(PANEL, whole_vectors(min(_PLACES // k, -(-columns // threads))))
    if inner < LANES:  # Such columns lie one after another, so a narrow panel streams too.
        panel = min(panel, whole_vectors(max(1, _NARROW_ELEMENTS // n)))
    plan = Plan(columns, n, inner, k, panel)
    return int64s(plan), -(-columns // panel), (threads, key_words(2 * k * panel, size))


@kernel(T=WORDS)
def _rank(
    work: Work,
    x: Ptr[T],
    values: Ptr[T],
    indices: Ptr[np.int64],
    order_table: Ptr[np.int64],
    mask: Ptr[np.int8],
    mask_table: Ptr[np.int64],
    plan_table: Ptr[np.int64],
    stop: Ptr[np.int64],
    scratch: Ptr[np.int64],
) -> None:
    order, plan, steps = unpack(order_table, Order), unpack(plan_table, Plan), unpack(mask_table, Axes)
    n, k, inner = plan.n, plan.k, plan.inner
    source = Operand(
        x, Axes(n * inner, inner, zero() + 1), stack(np.int64, PANEL), address(x + plan.columns * n)
    )
    kept = Operand(mask, steps, stack(np.int64, PANEL), _end_of(mask, steps, plan))
    out = Results(values, indices, stack(np.int64, PANEL))
    # For each vector of columns, k places, each a vector of keys and a vector of positions.
    places = recast(scratch, key_type(x))
    for start, end in parts(work):
        for panel in range(start, end):
            first = panel * plan.panel
            width = min(plan.panel, plan.columns - first)
            _locate(source.starts, source.steps, first, width, inner)
            _locate(out.starts, Axes(k * inner, inner, zero() + 1), first, width, inner)
            if address(mask):
                _locate(kept.starts, steps, first, width, inner)
            for at in range(0, 2 * k * (width + -width % LANES), 2 * LANES):
                store(places + at, splat(places, LANES, lowest(places)))
                store(places + (at + LANES), splat(places, LANES, _EMPTY))
            for position in range(0, n, _SLAB):
                if poll(stop):
                    return
                for column in range(0, width, LANES):
                    _prefetch(source, column, position, plan)
                    _offer(source, kept, (column, position), order, places + 2 * k * column, plan)
            for column in range(0, width, LANES):
                held = places + 2 * k * column
                if not _write_neighbours(source, column, held, out, order, plan):
                    for one in range(min(LANES, width - column)):
                        done = _write_column(source, column + one, held + one, out, plan)
                        if done < k:
                            _fill(source, kept, (column + one, done), out, order, plan)


@inline
def _end_of(mask: Ptr[np.int8], steps: Axes, plan: Plan) -> int:
    outer = plan.columns // plan.inner
    reach = max(0, (outer - 1) * steps.outer) + max(0, (plan.n - 1) * steps.n)
    end: int = address(mask + (reach + max(0, (plan.inner - 1) * steps.inner) + 1))
    return end


@inline
def _locate(starts: Ptr[np.int64], steps: Axes, first: int, width: int, inner: int) -> None:
    """Find where `width` columns start. The spare lanes of the last vector repeat the last column."""
    outer, place = divmod(first, inner)
    if inner == 1 or place + width <= inner:
        start, step = outer * steps.outer + place * steps.inner, steps.outer if inner == 1 else steps.inner
        for column in range(0, width, LANES):
            store(starts + column, minimum(iota(np.int64, LANES) + column, width - 1) * step + start)
        return
    for column in range(width + -width % LANES):
        starts[column] = outer * steps.outer + place * steps.inner
        if column + 1 < width:
            outer, place = (outer + 1, 0) if place + 1 == inner else (outer, place + 1)


@inline
def _prefetch(source: Operand, column: int, position: int, plan: Plan) -> None:
    """The hardware follows neither pattern of reads."""
    x = source.items + source.starts[0]
    if plan.inner >= LANES:  # As much of the next slab, a row at a time, which memory serves far faster.
        x += (position + _SLAB) * plan.inner if position + _SLAB < plan.n else plan.panel
        row, place = divmod(column * min(_SLAB, plan.n), plan.panel)
        for _ in range(min(_SLAB, plan.n)):
            prefetch_far(x + (row * plan.inner + place))
            row, place = (row + 1, 0) if place + LANES == plan.panel else (row, place + LANES)
    else:  # As much of the next panel, which follows this one.
        x += (plan.panel + column) * plan.n + position * LANES
        for line in range(SQUARE // per_line(x)):
            prefetch(x + line * per_line(x))


@inline
def _read_slab(operand: Operand, column: int, position: int, count: int, slab: Ptr[Any]) -> None:
    """Copy a vector of columns at each of `count` positions."""
    items, step, starts = operand.items + position * operand.steps.n, operand.steps.n, operand.starts + column
    first, pitch = items + starts[0], starts[1] - starts[0]
    even = not to_bits(load(starts, LANES) != iota(np.int64, LANES) * pitch + starts[0])
    square_end = first + (max(0, (LANES - 1) * pitch) + _SLAB)
    if even and pitch == 1:
        for at in range(count):
            store(slab + at * LANES, load(first + at * step, LANES))
    elif even and step == 1 and count > _GATHERED and address(square_end) <= operand.end:
        transpose_16x16(first, pitch, slab)
    else:
        for at in range(count):
            store(slab + at * LANES, gather(items + at * step, starts, LANES))


@inline
def _offer(
    source: Operand, kept: Operand, corner: tuple[int, int], order: Order, places: Ptr[Any], plan: Plan
) -> None:
    """Insert a slab into a vector of columns, but for the positions that beat no lane's last place."""
    (column, position), k = corner, plan.k
    count = min(_SLAB, plan.n - position)
    slab, flags = stack(source.items, SQUARE), stack(np.int8, SQUARE)
    _read_slab(source, column, position, count, slab)
    if address(kept.items):
        _read_slab(kept, column, position, count, flags)
    keys, bar, entering = stack(places, SQUARE), load(places + 2 * (k - 1) * LANES, LANES), 0
    for at in range(count):
        some = convert(to_keys(load(slab + at * LANES, LANES), order), places)
        if address(kept.items):
            some = select(load(flags + at * LANES, LANES) != 0, some, lowest(places))
        store(keys + at * LANES, some)
        entering |= (to_bits(some > bar) != 0) << at
    while entering:
        one, entering = lowest_bit(entering), entering & entering - 1
        two = lowest_bit(entering) if entering else one
        second = load(keys + two * LANES, LANES) if entering else splat(places, LANES, lowest(places))
        pair, depth = (load(keys + one * LANES, LANES), second), min(k, position + two + 1)
        _insert(places, depth, pair, (position + one, position + two))
        entering &= entering - 1


@inline
def _insert(places: Ptr[Any], depth: int, keys: tuple[Vec, Vec], positions: tuple[int, int]) -> None:
    """Put each key before the first that it beats, and move the rest down. Two at once halve the stores."""
    first = (keys[0], splat(places, LANES, positions[0]))
    second = (keys[1], splat(places, LANES, positions[1]))
    for rank in range(depth):
        place = places + 2 * rank * LANES
        held = (load(place, LANES), load(place + LANES, LANES))
        held, first = _exchange(keys[0] > held[0], held, first)
        held, second = _exchange(keys[1] > held[0], held, second)
        store(place, held[0])
        store(place + LANES, held[1])


@inline
def _exchange(lanes: Vec, x: tuple[Vec, Vec], y: tuple[Vec, Vec]) -> tuple[tuple[Vec, Vec], tuple[Vec, Vec]]:
    return (
        (select(lanes, y[0], x[0]), select(lanes, y[1], x[1])),
        (select(lanes, x[0], y[0]), select(lanes, x[1], y[1])),
    )


@inline
def _write_neighbours(
    source: Operand, column: int, places: Ptr[Any], out: Results, order: Order, plan: Plan
) -> bool:
    """Write a vector of columns if they are full and their results lie side by side, or return False."""
    start, last_place = out.starts[column], places + (2 * plan.k - 1) * LANES
    apart = load(out.starts + column, LANES) != iota(np.int64, LANES) + start
    if to_bits(apart | (load(last_place, LANES) == _EMPTY)):
        return False
    for rank in range(plan.k):
        place, at = places + 2 * rank * LANES, start + rank * plan.inner
        found, shared = from_keys(convert(load(place, LANES), out.values), order)
        store(out.values + at, found)
        store(out.indices + at, convert(load(place + LANES, LANES), np.int64))
        while shared:
            one, shared = lowest_bit(shared), shared & shared - 1
            out.values[at + one] = source.items[source.starts[column + one] + place[LANES + one] * plan.inner]
    return True


@inline
def _write_column(source: Operand, column: int, places: Ptr[Any], out: Results, plan: Plan) -> int:
    """Write the places of one lane, and return how many are full."""
    elements, at = source.items + source.starts[column], out.starts[column]
    for rank in range(plan.k):
        position = places[(2 * rank + 1) * LANES]
        if position == _EMPTY:
            return rank
        out.values[at], out.indices[at] = elements[position * plan.inner], position
        at += plan.inner
    return plan.k


@inline
def _fill(
    source: Operand, kept: Operand, place: tuple[int, int], out: Results, order: Order, plan: Plan
) -> None:
    """End a column that has empty places: with elements of the lowest key, which beat none, then padding."""
    (column, done), inner = place, plan.inner
    values, indices = out.values + out.starts[column], out.indices + out.starts[column]
    if not order.infinity and item_bytes(values) >= 4:  # No other element has that key.
        for position in range(plan.n):
            if done == plan.k:
                return
            value = source.items[source.starts[column] + position * inner]
            is_kept = (
                not address(kept.items) or kept.items[kept.starts[column] + position * kept.steps.n] != 0
            )
            values[done * inner], indices[done * inner] = value, position
            done += is_kept & (value ^ order.flip == lowest(values))
    for rank in range(done, plan.k):
        values[rank * inner], indices[rank * inner] = order.worst, NO_INDEX
