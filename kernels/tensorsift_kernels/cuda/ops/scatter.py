"""`scatter` and `scatter_elements`, with updates applied in index order and no atomics.

A *line* is the indices along the indexed axis, and a *target* is the part of `x` that an index selects. Each
index becomes a word, `index << bits | position`, with positions counted line by line. A stable sort on the
index then puts the updates of each target side by side, in their own order, and one thread applies them to
each item of that target.
"""

from typing import Any, NamedTuple

from tensorsift_kernels import counters
from tensorsift_kernels.backend import Reduce
from tensorsift_kernels.compiler.signature import WORDS, Ptr, T
from tensorsift_kernels.cuda.ops.indices import FirstBad, Indices, element_check, resolve
from tensorsift_kernels.cuda.primitives.dtypes import (
    FLOATS,
    Order,
    float_type,
    is_nan,
    order_of,
    signed_key_of,
    word_type,
)
from tensorsift_kernels.cuda.primitives.fast_divmod import Divisor, divisor, fast_divmod
from tensorsift_kernels.cuda.primitives.intrinsics import (
    atomic_min,
    from_bits,
    grid_thread,
    grid_threads,
    narrow,
    steps,
    widen,
)
from tensorsift_kernels.cuda.primitives.radix_sort import Words, sort_by_bits
from tensorsift_kernels.cuda.primitives.strided import Layout, layout_of, locate
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import Int64s, inline, kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import INT64, Kind, Shape, View, dense_strides


class _Groups(NamedTuple):
    """The sorted words, and the layouts that lead from a word to its target and its update."""

    words: Int64s
    size: int
    position_bits: int
    line: Divisor
    index_stride: int  #: The stride of `x` along the indexed axis.
    update_stride: int  #: The stride of the updates along a line.
    lines: Layout  #: From a position to its line in `x`, and its update.
    items: Layout  #: From a work item to its item's offsets in `x` and the updates, and its word.


def scatter(gpu: Gpu, launch: Launch, x: View, indices: View, updates: View, reduce: Reduce) -> None:
    (outer, n, inner), m = x.shape, indices.size
    words, bits = _sort_indices(gpu, launch, indices, 0, n)
    if updates.size:
        lines = layout_of((m,), (0,), (inner,))
        items = layout_of((outer, m, inner), (n * inner, 0, 1), (m * inner, 0, 1), (0, 1, 0))
        _apply(
            gpu, launch, x, updates, _Groups(words, m, bits, divisor(m), inner, inner, lines, items), reduce
        )


def scatter_elements(
    gpu: Gpu, launch: Launch, x: View, indices: View, updates: View, axis: int, reduce: Reduce
) -> None:
    words, bits = _sort_indices(gpu, launch, indices, axis, x.shape[axis])
    if updates.size:
        line_strides = (*x.strides[:axis], 0, *x.strides[axis + 1 :])
        lines = _by_lines(axis, indices.shape, line_strides, updates.strides)
        items = layout_of((indices.size,), (0,), (0,), (1,))
        along = divisor(indices.shape[axis]), x.strides[axis], updates.strides[axis]
        _apply(gpu, launch, x, updates, _Groups(words, indices.size, bits, *along, lines, items), reduce)


def _by_lines(axis: int, *shape_and_strides: Shape) -> Layout:
    """A layout with `axis` moved last, so that positions are counted line by line."""
    return layout_of(
        *((*per_axis[:axis], *per_axis[axis + 1 :], per_axis[axis]) for per_axis in shape_and_strides)
    )


def _sort_indices(gpu: Gpu, launch: Launch, indices: View, axis: int, extent: int) -> tuple[View, int]:
    """The sorted words, and the number of bits in a position. Raises `BadElement` for a bad index."""
    low = (indices.size - 1).bit_length()
    high = low + (extent - 1).bit_length()
    if high > 62:
        raise MemoryError(f"a GPU cannot scatter {indices.size} indices over an axis of {extent} at once")
    words = launch.alloc.empty(INT64, (indices.size,))
    layout = _by_lines(axis, indices.shape, indices.strides, dense_strides(indices.shape))
    with element_check(gpu, launch) as first_bad:
        gpu.run(
            launch, _make_words, gpu.blocks_for(words.size), indices, layout, extent, low, words, first_bad
        )
    if indices.shape[axis] == 1:  # Each line has one index, so no two updates share a target.
        counters.count("cuda.scatter.no_sort")
    elif words.size:
        words = sort_by_bits(gpu, launch, words, low, high)
    return words, low


def _apply(gpu: Gpu, launch: Launch, x: View, updates: View, groups: _Groups, reduce: Reduce) -> None:
    blocks = gpu.blocks_for(groups.items.chunks)
    if reduce == Reduce.ADD and x.dtype.is_float:
        gpu.run(launch, _add_floats[float_type(x)], blocks, x, updates, groups)
    else:
        gpu.run(launch, _combine[word_type(x)], blocks, x, updates, groups, reduce, order_of(x.dtype))


@kernel()
def _make_words(
    indices: Indices, layout: Layout, extent: int, position_bits: int, words: Words, first_bad: FirstBad
) -> None:
    for position in steps(grid_thread(), layout.chunks, grid_threads()):
        _, in_indices, row_major, _, _ = locate(layout, position)
        at = resolve(indices[in_indices], extent)
        if at < 0:
            atomic_min(first_bad, row_major)
        words[position] = at << position_bits | position


class _Target(NamedTuple):
    """One item of a target, and the range of the words that update it."""

    in_x: int
    slot: int  #: Where this work item's word is among the sorted words.
    start: int  #: The target's words have values from `start` up to `stop`.
    stop: int
    in_updates: int  #: The offset of the update that the word `start` would stand for.


@inline
def _target_of(groups: _Groups, work: int) -> _Target:
    _, item_in_x, item_in_updates, slot, _ = locate(groups.items, work)
    word = groups.words[slot]
    position = word & (1 << groups.position_bits) - 1
    _, along = fast_divmod(position, groups.line)
    _, line_in_x, line_in_updates, _, _ = locate(groups.lines, position - along)
    in_x = line_in_x + (word >> groups.position_bits) * groups.index_stride + item_in_x
    start = word - along
    return _Target(in_x, slot, start, start + groups.line.value, line_in_updates + item_in_updates)


@inline
def _belongs(groups: _Groups, target: _Target, slot: int) -> bool:
    """Whether `slot` exists and its word updates this target."""
    return 0 <= slot < groups.size and target.start <= groups.words[slot] < target.stop


@inline
def _update(updates: Ptr[T], groups: _Groups, target: _Target, slot: int) -> Any:
    return updates[target.in_updates + (groups.words[slot] - target.start) * groups.update_stride]


@inline
def _reduced(current: Any, update: Any, reduce: int, order: Order, like: Ptr[T]) -> Any:
    old, new = signed_key_of(current, order, like), signed_key_of(update, order, like)
    if order.kind == Kind.BOOL:
        return old & new if reduce == Reduce.MIN else old | new
    if reduce == Reduce.ADD:
        return current + update
    better = new < old if reduce == Reduce.MIN else new > old
    return update if not is_nan(current, order, like) and (better or is_nan(update, order, like)) else current


@kernel(T=WORDS)
def _combine(x: Ptr[T], updates: Ptr[T], groups: _Groups, reduce: int, order: Order) -> None:
    for work in steps(grid_thread(), groups.items.chunks, grid_threads()):
        target = _target_of(groups, work)
        slot = target.slot
        if reduce == Reduce.REPLACE:
            if not _belongs(groups, target, slot + 1):
                x[target.in_x] = _update(updates, groups, target, slot)
        elif not _belongs(groups, target, slot - 1):
            current = x[target.in_x]
            while _belongs(groups, target, slot):
                current = from_bits(
                    x, _reduced(current, _update(updates, groups, target, slot), reduce, order, x)
                )
                slot += 1
            x[target.in_x] = current


@kernel(T=FLOATS)
def _add_floats(x: Ptr[T], updates: Ptr[T], groups: _Groups) -> None:
    for work in steps(grid_thread(), groups.items.chunks, grid_threads()):
        target = _target_of(groups, work)
        slot = target.slot
        if not _belongs(groups, target, slot - 1):
            total = widen(x[target.in_x])
            while _belongs(groups, target, slot):
                total += widen(_update(updates, groups, target, slot))
                slot += 1
            x[target.in_x] = narrow(total, x)
