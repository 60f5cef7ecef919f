"""Reading strided masks, and `most_kept`."""

import ctypes
from typing import NamedTuple

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.ops.topk.candidates import TILE, first_bits
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, int64s, kernel, routine, unpack
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.vector import convert, load, poll, popcount, stack, store, to_bits
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View

_PANEL = 1024  # Columns that are counted side by side. Their counts stay in the first-level cache.


class Axes(NamedTuple):
    """A mask's extents or strides."""

    outer: int
    n: int
    inner: int


@inline
def kept_bits(mask: Ptr[np.int8], step: int, count: int) -> int:
    """A bit for each true element among the first `min(count, TILE)`."""
    if step == 1 and count >= TILE:
        bits: int = to_bits(load(mask, TILE) != 0)
        return bits
    return _kept_bits_scalar(mask, step, min(count, TILE))


@routine
def _kept_bits_scalar(mask: Ptr[np.int8], step: int, count: int) -> int:
    if step == 0:
        return first_bits(count) if mask[0] else 0
    bits = 0
    for at in range(count):
        bits |= (mask[at * step] != 0) << at
    return bits


def most_kept(cpu: Cpu, launch: Launch, mask: View) -> int:
    if not mask.size:
        return 0
    # An axis that is broadcast is read once.
    shape = Axes(*(extent if step else 1 for extent, step in zip(mask.shape, mask.strides, strict=True)))
    if shape != mask.shape:
        counters.count("cpu.most_kept.broadcast")
    args = mask, int64s(shape), int64s(mask.strides), ctypes.byref(launch.stop)
    function, traffic = cpu.load(_most_kept, launch), shape.outer * shape.n * shape.inner
    most: int = max(parallel_for(cpu, launch, function, args, shape.outer, traffic))
    return most * (mask.shape[1] // shape.n)


@kernel()
def _most_kept(
    work: Work,
    mask: Ptr[np.int8],
    shape_table: Ptr[np.int64],
    steps_table: Ptr[np.int64],
    stop: Ptr[np.int64],
) -> int:
    shape, steps = unpack(shape_table, Axes), unpack(steps_table, Axes)
    side_by_side = shape.inner > 1 and steps.inner == 1
    most = 0
    for first, last in parts(work):
        for outer in range(first, last):
            inner_index = 0
            while inner_index < shape.inner and most < shape.n and not poll(stop):
                column = mask + (outer * steps.outer + inner_index * steps.inner)
                width = min(_PANEL, shape.inner - inner_index) if side_by_side else 1
                if width > 1:
                    most = max(most, _most_in_panel(column, shape.n, steps.n, width, stop))
                else:
                    most = max(most, _count(column, shape.n, steps.n, stop))
                inner_index += width
            if most == shape.n or poll(stop):
                return most
    return most


@inline
def _count(column: Ptr[np.int8], n: int, step: int, stop: Ptr[np.int64]) -> int:
    count = 0
    for at in range(0, n, TILE):
        if poll(stop):
            break
        count += popcount(kept_bits(column + at * step, step, n - at))
    return count


@inline
def _most_in_panel(panel: Ptr[np.int8], n: int, step: int, width: int, stop: Ptr[np.int64]) -> int:
    counts = stack(np.int64, _PANEL)
    for column in range(width):
        counts[column] = 0
    for at in range(n):
        if poll(stop):
            break
        row = panel + at * step
        for column in range(0, width - 7, 8):
            store(counts + column, load(counts + column, 8) + convert(load(row + column, 8) != 0, np.int64))
        for column in range(width - width % 8, width):
            counts[column] += row[column] != 0
    most = 0
    for column in range(width):
        most = max(most, counts[column])
    return most
