"""The top-k for a small k or short columns: insertion sort, with a column in each vector lane.

Every lane keeps its best k in sorted *slots*, and a new element is inserted into all lanes at once. There is
no fixed cost per column, which suits short ones, and neighbouring columns of an inner axis need no transpose.
"""

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.backend import NO_INDEX
from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS, Ptr, T
from tensorsift_kernels.cpu.ops.topk.candidates import LANES, key_words, whole_vectors
from tensorsift_kernels.cpu.ops.topk.keys import Order, from_keys, key_type, to_keys
from tensorsift_kernels.cpu.ops.topk.masks import Axes
from tensorsift_kernels.cpu.ops.topk.problem import CACHED_SHAPES, Problem, Table
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, int64s, kernel, unpack
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.prefetch import gather, prefetch, prefetch_far
from tensorsift_kernels.cpu.simd.scalar import min_value, zero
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
PANEL = 512  # The most columns at once: enough of each row for sequential reads.
_MAX_SLOTS = 8192  # The most slots in a panel, so that they stay in the cache.
_NARROW_ELEMENTS = 512
_BLOCK = LANES  # Positions that are read at once.
_MAX_GATHERED = 3  # Up to this many positions are read faster item by item than by transposing a square.
_EMPTY = -1  # The position in an empty slot.


class PanelParams(NamedTuple):
    """The shape of a top-k, and the columns in a panel, which is the unit of work."""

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
    """The outputs, and where each column of a panel starts in them."""

    values: Ptr[Any]
    indices: Ptr[np.int64]
    starts: Ptr[np.int64]


def topk_small_k(cpu: Cpu, launch: Launch, problem: Problem, threads: int) -> None:
    counters.count("cpu.topk.small_k")
    x, order, values, indices, _ = problem
    params, panels, scratch_shape = _choose_panels(x.shape, values.shape[1], x.dtype.size, threads)
    function = cpu.load(_select, launch, WORD_OF_SIZE[x.dtype.size])
    args = (x, values, indices, order, *problem.mask_arguments, params, ctypes.byref(launch.stop))
    parallel_for(
        cpu, launch, function, args, panels, problem.traffic, scratch=launch.alloc.empty(INT64, scratch_shape)
    )


@functools.lru_cache(CACHED_SHAPES)
def _choose_panels(shape: Shape, k: int, size: int, threads: int) -> tuple[Table, int, Shape]:
    """A `PanelParams`, its count of panels, and the shape of its scratch."""
    outer, n, inner = shape
    columns = outer * inner
    panel = min(PANEL, whole_vectors(min(_MAX_SLOTS // k, -(-columns // threads))))
    if inner < LANES:  # Such columns are contiguous, so a narrow panel is read sequentially too.
        panel = min(panel, whole_vectors(max(1, _NARROW_ELEMENTS // n)))
    params = PanelParams(columns, n, inner, k, panel)
    return int64s(params), -(-columns // panel), (threads, key_words(2 * k * panel, size))


@kernel(T=WORDS)
def _select(
    work: Work,
    x: Ptr[T],
    values: Ptr[T],
    indices: Ptr[np.int64],
    order_table: Ptr[np.int64],
    mask: Ptr[np.int8],
    mask_table: Ptr[np.int64],
    params_table: Ptr[np.int64],
    stop: Ptr[np.int64],
    scratch: Ptr[np.int64],
) -> None:
    order = unpack(order_table, Order)
    params = unpack(params_table, PanelParams)
    steps = unpack(mask_table, Axes)
    n, k, inner = params.n, params.k, params.inner
    source = Operand(
        x, Axes(n * inner, inner, zero() + 1), stack(np.int64, PANEL), address(x + params.columns * n)
    )
    kept = Operand(mask, steps, stack(np.int64, PANEL), _end_of(mask, steps, params))
    out = Results(values, indices, stack(np.int64, PANEL))
    # For each vector of columns, k slots. A slot is a vector of keys and a vector of positions.
    slots = recast(scratch, key_type(x))
    for start, end in parts(work):
        for panel in range(start, end):
            first = panel * params.panel
            width = min(params.panel, params.columns - first)
            _find_starts(source.starts, source.steps, first, width, inner)
            _find_starts(out.starts, Axes(k * inner, inner, zero() + 1), first, width, inner)
            if address(mask):
                _find_starts(kept.starts, steps, first, width, inner)
            for at in range(0, 2 * k * (width + -width % LANES), 2 * LANES):
                store(slots + at, splat(slots, LANES, min_value(slots)))
                store(slots + (at + LANES), splat(slots, LANES, _EMPTY))
            for position in range(0, n, _BLOCK):
                if poll(stop):
                    return
                for column in range(0, width, LANES):
                    _prefetch(source, column, position, params)
                    _insert_block(source, kept, (column, position), order, slots + 2 * k * column, params)
            for column in range(0, width, LANES):
                column_slots = slots + 2 * k * column
                if not _write_neighbours(source, column, column_slots, out, order, params):
                    for lane in range(min(LANES, width - column)):
                        done = _write_column(source, column + lane, column_slots + lane, out, params)
                        if done < k:
                            _pad_column(source, kept, (column + lane, done), out, order, params)


@inline
def _end_of(mask: Ptr[np.int8], steps: Axes, params: PanelParams) -> int:
    outer = params.columns // params.inner
    reach = max(0, (outer - 1) * steps.outer) + max(0, (params.n - 1) * steps.n)
    end: int = address(mask + (reach + max(0, (params.inner - 1) * steps.inner) + 1))
    return end


@inline
def _find_starts(starts: Ptr[np.int64], steps: Axes, first: int, width: int, inner: int) -> None:
    """Find where `width` columns start. The spare lanes of the last vector repeat the last column."""
    outer, inner_index = divmod(first, inner)
    if inner == 1 or inner_index + width <= inner:
        start = outer * steps.outer + inner_index * steps.inner
        step = steps.outer if inner == 1 else steps.inner
        for column in range(0, width, LANES):
            store(starts + column, minimum(iota(np.int64, LANES) + column, width - 1) * step + start)
        return
    for column in range(width + -width % LANES):
        starts[column] = outer * steps.outer + inner_index * steps.inner
        if column + 1 < width:
            outer, inner_index = (outer + 1, 0) if inner_index + 1 == inner else (outer, inner_index + 1)


@inline
def _prefetch(source: Operand, column: int, position: int, params: PanelParams) -> None:
    """Prefetch as much as one block reads. The hardware prefetcher follows neither access pattern."""
    x = source.items + source.starts[0]
    if params.inner >= LANES:  # From the next block, a row at a time, which memory serves far faster.
        x += (position + _BLOCK) * params.inner if position + _BLOCK < params.n else params.panel
        row, offset = divmod(column * min(_BLOCK, params.n), params.panel)
        for _ in range(min(_BLOCK, params.n)):
            prefetch_far(x + (row * params.inner + offset))
            row, offset = (row + 1, 0) if offset + LANES == params.panel else (row, offset + LANES)
    else:  # From the next panel, which follows this one.
        x += (params.panel + column) * params.n + position * LANES
        for line in range(SQUARE // per_line(x)):
            prefetch(x + line * per_line(x))


@inline
def _read_block(operand: Operand, column: int, position: int, count: int, block: Ptr[Any]) -> None:
    """Copy a vector of columns at each of `count` positions."""
    items, step, starts = operand.items + position * operand.steps.n, operand.steps.n, operand.starts + column
    first, pitch = items + starts[0], starts[1] - starts[0]
    even = not to_bits(load(starts, LANES) != iota(np.int64, LANES) * pitch + starts[0])
    square_end = first + (max(0, (LANES - 1) * pitch) + _BLOCK)
    if even and pitch == 1:
        for at in range(count):
            store(block + at * LANES, load(first + at * step, LANES))
    elif even and step == 1 and count > _MAX_GATHERED and address(square_end) <= operand.end:
        transpose_16x16(first, pitch, block)
    else:
        for at in range(count):
            store(block + at * LANES, gather(items + at * step, starts, LANES))


@inline
def _insert_block(
    source: Operand,
    kept: Operand,
    corner: tuple[int, int],
    order: Order,
    slots: Ptr[Any],
    params: PanelParams,
) -> None:
    """Insert a block into a vector of columns, skipping the positions that beat no lane's last slot."""
    (column, position), k = corner, params.k
    count = min(_BLOCK, params.n - position)
    block, flags = stack(source.items, SQUARE), stack(np.int8, SQUARE)
    _read_block(source, column, position, count, block)
    if address(kept.items):
        _read_block(kept, column, position, count, flags)
    keys, threshold, entering = stack(slots, SQUARE), load(slots + 2 * (k - 1) * LANES, LANES), 0
    for at in range(count):
        vector = convert(to_keys(load(block + at * LANES, LANES), order), slots)
        if address(kept.items):
            vector = select(load(flags + at * LANES, LANES) != 0, vector, min_value(slots))
        store(keys + at * LANES, vector)
        entering |= (to_bits(vector > threshold) != 0) << at
    while entering:
        earlier, entering = lowest_bit(entering), entering & entering - 1
        later = lowest_bit(entering) if entering else earlier
        second = load(keys + later * LANES, LANES) if entering else splat(slots, LANES, min_value(slots))
        pair, depth = (load(keys + earlier * LANES, LANES), second), min(k, position + later + 1)
        _insert(slots, depth, pair, (position + earlier, position + later))
        entering &= entering - 1


@inline
def _insert(slots: Ptr[Any], depth: int, keys: tuple[Vec, Vec], positions: tuple[int, int]) -> None:
    """Insert two keys, each before the first that it beats. Inserting two at once halves the stores."""
    first = (keys[0], splat(slots, LANES, positions[0]))
    second = (keys[1], splat(slots, LANES, positions[1]))
    for rank in range(depth):
        slot = slots + 2 * rank * LANES
        current = (load(slot, LANES), load(slot + LANES, LANES))
        current, first = _exchange(keys[0] > current[0], current, first)
        current, second = _exchange(keys[1] > current[0], current, second)
        store(slot, current[0])
        store(slot + LANES, current[1])


@inline
def _exchange(lanes: Vec, x: tuple[Vec, Vec], y: tuple[Vec, Vec]) -> tuple[tuple[Vec, Vec], tuple[Vec, Vec]]:
    return (
        (select(lanes, y[0], x[0]), select(lanes, y[1], x[1])),
        (select(lanes, x[0], y[0]), select(lanes, x[1], y[1])),
    )


@inline
def _write_neighbours(
    source: Operand, column: int, slots: Ptr[Any], out: Results, order: Order, params: PanelParams
) -> bool:
    """Write a vector of columns if they are full and their results lie side by side, or return False."""
    start, last_slot = out.starts[column], slots + (2 * params.k - 1) * LANES
    scattered = load(out.starts + column, LANES) != iota(np.int64, LANES) + start
    if to_bits(scattered | (load(last_slot, LANES) == _EMPTY)):
        return False
    for rank in range(params.k):
        slot, at = slots + 2 * rank * LANES, start + rank * params.inner
        found, ambiguous = from_keys(convert(load(slot, LANES), out.values), order)
        store(out.values + at, found)
        store(out.indices + at, convert(load(slot + LANES, LANES), np.int64))
        while ambiguous:
            lane, ambiguous = lowest_bit(ambiguous), ambiguous & ambiguous - 1
            out.values[at + lane] = source.items[
                source.starts[column + lane] + slot[LANES + lane] * params.inner
            ]
    return True


@inline
def _write_column(source: Operand, column: int, slots: Ptr[Any], out: Results, params: PanelParams) -> int:
    """Write the slots of one lane, and return how many are full."""
    elements, at = source.items + source.starts[column], out.starts[column]
    for rank in range(params.k):
        position = slots[(2 * rank + 1) * LANES]
        if position == _EMPTY:
            return rank
        out.values[at], out.indices[at] = elements[position * params.inner], position
        at += params.inner
    return params.k


@inline
def _pad_column(
    source: Operand, kept: Operand, progress: tuple[int, int], out: Results, order: Order, params: PanelParams
) -> None:
    """Complete a column with empty slots: first elements of the lowest key, never inserted, then padding."""
    (column, done), inner = progress, params.inner
    values, indices = out.values + out.starts[column], out.indices + out.starts[column]
    if not order.infinity and item_bytes(values) >= 4:  # Only these dtypes can have the lowest key.
        for position in range(params.n):
            if done == params.k:
                return
            value = source.items[source.starts[column] + position * inner]
            is_kept = (
                not address(kept.items) or kept.items[kept.starts[column] + position * kept.steps.n] != 0
            )
            values[done * inner], indices[done * inner] = value, position
            done += is_kept & (value ^ order.flip == min_value(values))
    for rank in range(done, params.k):
        values[rank * inner], indices[rank * inner] = order.worst, NO_INDEX
