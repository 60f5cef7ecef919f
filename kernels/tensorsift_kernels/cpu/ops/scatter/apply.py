"""The inner loops of the scatters, which apply a batch of updates to their targets in order."""

from collections.abc import Callable

import numpy as np

from tensorsift_kernels.backend import Reduce
from tensorsift_kernels.compiler.signature import Ptr, T, U
from tensorsift_kernels.cpu.ops.scatter.partition import Offsets
from tensorsift_kernels.cpu.runtime.kernel import forbid_inlining, inline, noinline
from tensorsift_kernels.cpu.simd.floats import wide, widen
from tensorsift_kernels.cpu.simd.prefetch import prefetch_far
from tensorsift_kernels.cpu.simd.vector import (
    LINE_BYTES,
    Vec,
    convert,
    item_bytes,
    load,
    recast,
    select,
    store,
    to_bits,
)
from tensorsift_kernels.view import Kind

#: The offsets of target rows, the offsets of their updates, their count, the items in a row, the prefetch
#: distance in rows, and the origin of the offsets in `x`. Both tables can be read that distance past their
#: ends.
Batch = tuple[Offsets, Offsets, int, int, int, int]
#: Takes the targets' current values, their updates and a setting, and returns the new values.
Combiner = Callable[[Vec, Vec, int], Vec]

UNROLLED = 4
# With this many updates to one target, a register saves more than the mispredicted branch costs.
LONG_RUN = 16
PREFETCHED_BYTES = 4 << 10  # Further into a row, the hardware prefetcher takes over.


@inline
def reduce_integers(x: Ptr[T], updates: Ptr[T], batch: Batch, reduce: int, kind: int) -> None:
    """Apply a batch of integers or bools, or replace elements of any dtype."""
    if reduce == Reduce.REPLACE:
        _apply(x, updates, batch, _replace, 0)
    elif item_bytes(x) == 1 and kind == Kind.BOOL:
        _apply(x, updates, batch, _logical, 1 if reduce == Reduce.MIN else 0)
    elif reduce == Reduce.ADD:
        _apply(x, updates, batch, _add, 0)
    else:
        # Flipping the top bit turns unsigned order into signed order, and flipping all reverses an order.
        flip = 1 << 8 * item_bytes(x) - 1 if kind == Kind.UINT else 0
        _apply(x, updates, batch, _greater_integer, ~flip if reduce == Reduce.MIN else flip)


@inline
def reduce_floats(x: Ptr[T], updates: Ptr[T], batch: Batch, reduce: int, kind: int) -> None:
    """Apply a batch of floats. To add 16-bit floats, `x` must hold float32."""
    if reduce == Reduce.ADD:
        _apply(recast(x, wide(x)), updates, batch, _add_float, 0)
    else:
        _apply(x, updates, batch, _greater_float, -1 if reduce == Reduce.MIN else 1)


@inline
def _replace(current: Vec, update: Vec, unused: int) -> Vec:
    return update


@inline
def _logical(current: Vec, update: Vec, needs_both: int) -> Vec:
    return convert(convert(current != 0, current) + convert(update != 0, current) > needs_both, current)


@inline
def _add(current: Vec, update: Vec, unused: int) -> Vec:
    return current + update


@inline
def _add_float(current: Vec, update: Vec, unused: int) -> Vec:
    return current + widen(update)


@inline
def _greater_integer(current: Vec, update: Vec, flip: int) -> Vec:
    return select(update ^ flip > current ^ flip, update, current)


@inline
def _greater_float(current: Vec, update: Vec, sign: int) -> Vec:
    old, new = widen(current) * sign, widen(update) * sign
    return select((new <= old) | (old != old), current, update)


@inline
def _apply(x: Ptr[U], updates: Ptr[T], batch: Batch, combiner: Combiner, setting: int) -> None:
    if batch[3] == 1:
        _apply_items(x + batch[5], updates, batch, combiner, setting)
    else:
        _apply_rows(x + batch[5], updates, batch, combiner, setting)


@noinline
def _apply_items(x: Ptr[U], updates: Ptr[T], batch: Batch, combiner: Combiner, setting: int) -> None:
    forbid_inlining()
    targets, sources, count, _, ahead, _ = batch
    if count > LONG_RUN and not to_bits(load(targets + 1, LONG_RUN) != targets[0]):
        # Keep the value in a register: waiting for each store takes several times as long as the update.
        target = targets[0]
        current = load(x + target, 1)
        for i in range(count):
            if targets[i] != target:
                store(x + target, current)
                target = targets[i]
                current = load(x + target, 1)
            current = combiner(current, load(updates + sources[i], 1), setting)
        store(x + target, current)
        return
    tail = count - count % UNROLLED
    for first in range(0, tail, UNROLLED):
        if ahead:
            for i in range(UNROLLED):
                prefetch_far(x + targets[first + i + ahead])
        for i in range(UNROLLED):
            _combine(x + targets[first + i], updates + sources[first + i], combiner, setting, 1)
    for i in range(tail, count):
        prefetch_far(x + targets[i + ahead])
        _combine(x + targets[i], updates + sources[i], combiner, setting, 1)


@noinline
def _apply_rows(x: Ptr[U], updates: Ptr[T], batch: Batch, combiner: Combiner, setting: int) -> None:
    forbid_inlining()
    targets, sources, count, width, ahead, _ = batch
    for i in range(count):
        if ahead:
            prefetch_row(x + targets[i + ahead], width)
            prefetch_row(updates + sources[i + ahead], width)
        current, update, column = x + targets[i], updates + sources[i], 0
        while column + 16 <= width:
            _combine(current + column, update + column, combiner, setting, 16)
            column += 16
        while column + 4 <= width:
            _combine(current + column, update + column, combiner, setting, 4)
            column += 4
        while column < width:
            _combine(current + column, update + column, combiner, setting, 1)
            column += 1


@inline
def _combine(current: Ptr[U], update: Ptr[T], combiner: Combiner, setting: int, lanes: int) -> None:
    store(current, combiner(load(current, lanes), load(update, lanes), setting))


@inline
def prefetch_row(row: Ptr[T], width: int) -> None:
    first, nbytes = recast(row, np.int8), min(width * item_bytes(row), PREFETCHED_BYTES)
    for at in range(0, nbytes, LINE_BYTES):
        prefetch_far(first + at)
    prefetch_far(first + nbytes - 1)
