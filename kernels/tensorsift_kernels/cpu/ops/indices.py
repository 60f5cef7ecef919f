"""Converts and checks indices: `convert_indices` and `flatten_coordinates`."""

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cpu.ops.copy import copy
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, int64s, kernel, routine
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.vector import LINE_BYTES, Vec, stack
from tensorsift_kernels.cpu.strided.cursor import CURSOR_SIZE, Layout, layout_of, read, seek
from tensorsift_kernels.launch import BadElement, Launch
from tensorsift_kernels.view import Kind, Shape, View

Indices = Ptr[np.int64]

INT32_MIN, INT32_MAX, UINT32_MAX, INT64_MAX = -(2**31), 2**31 - 1, 2**32 - 1, 2**63 - 1
CHUNK_ITEMS = 512
NONE_BAD = INT64_MAX


@inline
def resolve(index: int, extent: int) -> tuple[int, bool]:
    """An index made non-negative, or 0 if it is out of bounds, and whether it is out of bounds."""
    index += extent & index >> 63
    is_bad = bool(np.uint64(index) >= np.uint64(extent))
    return 0 if is_bad else index, is_bad


@inline
def resolve_lanes(index: Vec, extent: int) -> tuple[Vec, Vec]:
    """As `resolve`, for vectors and vectorised loops. A bad index is flagged with all ones.

    The test uses sign bits, since few processors can compare vectors of unsigned int64s.
    """
    index += index >> 63 & extent
    flags = (index | extent - 1 - index) >> 63
    return index & ~flags, flags


@inline
def is_narrow(extent: int, stride: int) -> bool:
    """Whether both numbers fit in 32 unsigned bits."""
    return not (extent | stride) >> 32


@inline
def scale(index: Vec, stride: int, narrow: bool) -> Vec:
    """`index * stride`. If both are `narrow`, that takes one vector instruction instead of seven."""
    return (index & UINT32_MAX) * (stride & UINT32_MAX) if narrow else index * stride


@inline
def _to_offsets(indices: Indices, count: int, axis: tuple[int, int, bool], offsets: Ptr[np.int64]) -> bool:
    (extent, stride, narrow), any_bad = axis, 0
    for i in range(count):
        index, is_bad = resolve_lanes(indices[i], extent)
        offsets[i] = scale(index, stride, narrow)
        any_bad |= is_bad
    return any_bad != 0


@routine
def to_offsets(indices: Indices, count: int, extent: int, stride: int, offsets: Ptr[np.int64]) -> bool:
    """Resolve indices and multiply them by `stride`. Return whether any is out of bounds."""
    if is_narrow(extent, stride):
        return _to_offsets(indices, count, (extent, stride, True), offsets)
    return _to_offsets(indices, count, (extent, stride, False), offsets)


@kernel()
def _first_bad(work: Work, indices: Indices, layout: Layout, extent: int) -> int:
    cursor, stage = stack(indices, CURSOR_SIZE), stack(indices, CHUNK_ITEMS)
    for start, stop in parts(work):
        seek(cursor, layout, start)
        for at in range(start, stop, CHUNK_ITEMS):
            count = min(CHUNK_ITEMS, stop - at)
            chunk = read(indices, cursor, count, stage)
            for i in range(count):
                if resolve(chunk[i], extent)[1]:
                    return at + i
    return NONE_BAD


def raise_first(positions: list[int]) -> None:
    """Raise `BadElement` for the lowest of the threads' bad positions, if there is one.

    Each thread stops at its first bad element, and parts are claimed in order, so none is missed.
    """
    if (position := min(positions)) != NONE_BAD:
        raise BadElement(position)


def check_indices(cpu: Cpu, launch: Launch, indices: View, extent: int) -> None:
    """Raise `BadElement` for the first of the strided indices that is out of bounds."""
    args = indices, layout_of(indices), extent
    raise_first(parallel_for(cpu, launch, cpu.load(_first_bad, launch), args, indices.size, indices.nbytes))


@kernel(T=("int32", "uint32", "int16", "uint16", "int8", "uint8"))
def _widen(work: Work, x: Ptr[T], out: Indices) -> None:
    for start, stop in parts(work):
        for i in range(start, stop):
            out[i] = x[i]


@kernel()
def _saturate_unsigned(work: Work, x: Indices, out: Indices) -> None:
    for start, stop in parts(work):
        for i in range(start, stop):
            out[i] = x[i] if x[i] >= 0 else INT64_MAX


@kernel()
def _narrow(work: Work, x: Indices, out: Ptr[np.int32]) -> None:
    for start, stop in parts(work):
        for i in range(start, stop):
            out[i] = min(max(x[i], INT32_MIN), INT32_MAX)


def convert_indices(cpu: Cpu, launch: Launch, x: View, out: View) -> None:
    if x.dtype == out.dtype:
        return copy(cpu, launch, x, out)
    kind, size = x.dtype
    if size < 8:
        function = cpu.load(_widen, launch, f"{'uint' if kind is Kind.UINT else 'int'}{8 * size}")
    else:
        function = cpu.load(_saturate_unsigned if kind is Kind.UINT else _narrow, launch)
    parallel_for(cpu, launch, function, (x, out), x.size, x.nbytes + out.nbytes, LINE_BYTES)


@inline
def _flatten_points(
    coordinates: Indices, extents: Indices, depth: int, batch: int, out: Indices, count: int
) -> bool:
    """Flatten points of one batch, and return whether any is out of bounds."""
    any_bad = False
    for point in range(count):
        position = batch
        for axis in range(depth):
            index, is_bad = resolve(coordinates[point * depth + axis], extents[axis])
            position = position * extents[axis] + index
            any_bad |= is_bad
        out[point] = position
    return any_bad


@kernel()
def _flatten(
    work: Work, coordinates: Indices, extents: Indices, depth: int, per_batch: int, out: Indices
) -> int:
    for start, stop in parts(work):
        batch = start // per_batch
        while start < stop:
            count, points = min(stop, (batch + 1) * per_batch) - start, coordinates + start * depth
            # With the depth a constant, the loop over points becomes vector code.
            if depth == 1:
                any_bad = _flatten_points(points, extents, 1, batch, out + start, count)
            elif depth == 2:
                any_bad = _flatten_points(points, extents, 2, batch, out + start, count)
            else:
                any_bad = _flatten_points(points, extents, depth, batch, out + start, count)
            if any_bad:
                for i in range(count * depth):
                    if resolve(points[i], extents[i % depth])[1]:
                        return int(start * depth + i)
            start, batch = start + count, batch + 1
    return NONE_BAD


def flatten_coordinates(cpu: Cpu, launch: Launch, coordinates: View, extents: Shape, out: View) -> None:
    args = coordinates, int64s(extents), len(extents), out.shape[1], out
    traffic = coordinates.nbytes + out.nbytes
    raise_first(parallel_for(cpu, launch, cpu.load(_flatten, launch), args, out.size, traffic))
