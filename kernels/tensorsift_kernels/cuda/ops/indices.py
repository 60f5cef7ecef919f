"""Bounds checks of indices, and `flatten_coordinates`.

A kernel that meets a bad element records its position by an atomic minimum on one word, a `FirstBad`, and
carries on. The host reads that word once the kernel has run.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cuda.primitives.fast_divmod import Divisor, divisor, fast_divmod
from tensorsift_kernels.cuda.primitives.intrinsics import (
    atomic_min,
    grid_thread,
    grid_threads,
    steps,
    unsigned_less,
)
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import inline, kernel
from tensorsift_kernels.launch import BadElement, Launch
from tensorsift_kernels.view import INT64, Shape, View

Indices = Ptr[np.int64]
FirstBad = Ptr[np.uint64]


@contextlib.contextmanager
def element_check(gpu: Gpu, launch: Launch, operand: str = "indices") -> Iterator[View]:
    """Yield a `FirstBad` for kernels. On exit, wait for them, and raise `BadElement` if they set it."""
    first_bad = gpu.fill_bytes(launch.alloc.empty(INT64, (1,)), 0xFF)
    yield first_bad
    if (position := gpu.read(first_bad)[0]) >= 0:
        raise BadElement(position, operand)


@inline
def resolve(index: int, extent: int) -> int:
    """The index counted from the start, or -1 if it is out of bounds."""
    at = index + extent if index < 0 else index
    return at if unsigned_less(at, extent) else -1


def check_indices(gpu: Gpu, launch: Launch, indices: View, extent: int) -> None:
    with element_check(gpu, launch) as first_bad:
        gpu.run(
            launch, _check_indices, gpu.blocks_for(indices.size), indices, indices.size, extent, first_bad
        )


def flatten_coordinates(gpu: Gpu, launch: Launch, coordinates: View, extents: Shape, out: View) -> None:
    with element_check(gpu, launch) as first_bad:
        shape = out.size, divisor(max(out.shape[1], 1)), list(extents), len(extents)
        gpu.run(launch, _flatten, gpu.blocks_for(out.size), coordinates, out, *shape, first_bad)


@kernel()
def _check_indices(indices: Indices, count: int, extent: int, first_bad: FirstBad) -> None:
    for i in steps(grid_thread(), count, grid_threads()):
        if resolve(indices[i], extent) < 0:
            atomic_min(first_bad, i)


@kernel()
def _flatten(
    coordinates: Indices,
    out: Indices,
    points: int,
    per_batch: Divisor,
    extents: Indices,
    depth: int,
    first_bad: FirstBad,
) -> None:
    for point in steps(grid_thread(), points, grid_threads()):
        position, _ = fast_divmod(point, per_batch)
        for axis in range(depth):
            at = resolve(coordinates[point * depth + axis], extents[axis])
            if at < 0:
                atomic_min(first_bad, point * depth + axis)
            position = position * extents[axis] + at
        out[point] = position
