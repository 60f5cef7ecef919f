"""`View` and `DType`: a strided tensor in a buffer on some device, as kernels see it."""

from __future__ import annotations

import enum
import functools
import math
from typing import NamedTuple, Protocol

Shape = tuple[int, ...]


class Kind(enum.IntEnum):
    """The family of a dtype."""

    BOOL = 0
    INT = 1
    UINT = 2
    FLOAT = 3
    BFLOAT = 4


class DType(NamedTuple):
    """A dtype, reduced to what kernels need: its kind, and its size in bytes."""

    kind: Kind
    size: int

    @property
    def is_float(self) -> bool:
        return self.kind >= Kind.FLOAT

    @property
    def magnitude_mask(self) -> int:
        """Every bit but the top one."""
        return (1 << 8 * self.size - 1) - 1

    @property
    def infinity_bits(self) -> int:
        """The bits of a float's positive infinity. Larger magnitudes are NaN."""
        if self.kind is Kind.BFLOAT:
            return 0x7F80
        return {2: 0x7C00, 4: 0x7F80_0000, 8: 0x7FF0_0000_0000_0000}[self.size]

    @property
    def nan_bits(self) -> int:
        """The bits of a float's positive quiet NaN with no payload."""
        return self.infinity_bits | self.infinity_bits >> 1


BOOL = DType(Kind.BOOL, 1)
UINT8 = DType(Kind.UINT, 1)
INT32 = DType(Kind.INT, 4)
INT64 = DType(Kind.INT, 8)
UINT64 = DType(Kind.UINT, 8)
FLOAT32 = DType(Kind.FLOAT, 4)
FLOAT64 = DType(Kind.FLOAT, 8)


class Buffer(Protocol):
    """Memory on one device, which stays valid for as long as this object lives."""

    @property
    def address(self) -> int: ...


@functools.lru_cache(4096)  # Views are made all the time, and their shapes repeat.
def dense_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= extent
    return tuple(reversed(strides))


class View:
    """A tensor in a buffer. The offset and strides count elements; a stride may be zero or negative.

    A view is immutable, and none of its methods copies data. Its address is aligned only to the element's
    size.
    """

    __slots__ = ("buffer", "dtype", "is_dense", "offset", "shape", "size", "strides")

    def __init__(
        self, buffer: Buffer, dtype: DType, shape: Shape, strides: Shape | None = None, offset: int = 0
    ) -> None:
        self.buffer = buffer
        self.dtype = dtype
        self.shape = shape
        self.offset = offset
        self.size: int = math.prod(shape)
        dense = dense_strides(shape)
        #: Row-major with no gaps. The strides of a dense view are exactly `dense_strides(shape)`.
        self.is_dense: bool = True
        self.strides: Shape = dense
        if (
            strides
            and self.size
            and any(n != 1 and a != b for n, a, b in zip(shape, strides, dense, strict=True))
        ):
            self.is_dense, self.strides = False, strides

    def __repr__(self) -> str:
        return f"View({self.dtype}, shape={self.shape}, strides={self.strides}, offset={self.offset})"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of a dense copy."""
        return self.size * self.dtype.size

    @property
    def address(self) -> int:
        """The address of the element at index (0, ..., 0)."""
        return self.buffer.address + self.offset * self.dtype.size

    _as_parameter_ = address  # Lets ctypes take a view wherever it expects a pointer.

    def restrided(self, shape: Shape, strides: Shape, skip: int = 0) -> View:
        """Another view of the same buffer, starting `skip` elements after this view's first."""
        return View(self.buffer, self.dtype, shape, strides, self.offset + skip)

    def reshaped(self, shape: Shape) -> View:
        """The same elements in another shape. Raises `ValueError` if that takes a copy."""
        if self.is_dense:
            return View(self.buffer, self.dtype, shape, None, self.offset)
        strides = self.strides_for(shape)
        if strides is None:
            raise ValueError(f"{self} cannot take shape {shape} without a copy")
        return self.restrided(shape, strides)

    def strides_for(self, shape: Shape) -> Shape | None:
        """The strides that give these elements `shape`, or None if that takes a copy."""
        if self.is_dense:
            return dense_strides(shape)
        runs, (run_strides,) = merge_axes(self.shape, self.strides)
        pending = list(zip(runs, run_strides, strict=True))
        strides, left, step = [], 1, 0
        for extent in reversed(shape):
            if left == 1 and extent != 1:
                left, step = pending.pop()
            if left % extent:
                return None
            strides.append(step)
            left, step = left // extent, step * extent
        return tuple(reversed(strides))

    def transposed(self, axes: Shape) -> View:
        return self.restrided(tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes))

    def broadcast_to(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        kept = (0 if extent == 1 else step for extent, step in zip(self.shape, self.strides, strict=True))
        return self.restrided(shape, (0,) * (len(shape) - self.rank) + tuple(kept))

    def sliced(self, axis: int, start: int, count: int, step: int = 1) -> View:
        """`count` positions along `axis`, `step` apart, from `start`."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return self.restrided(tuple(shape), tuple(strides), start * self.strides[axis] if count else 0)


def merge_axes(shape: Shape, *strides: Shape) -> tuple[Shape, list[Shape]]:
    """The fewest axes that visit the same elements in the same order, for every operand's strides.

    Extents of 1 are dropped and neighbouring axes that one stride can cover are joined. One axis always
    remains.
    """
    extents: list[int] = []
    steps: list[Shape] = []
    for extent, step in zip(shape, zip(*strides, strict=True), strict=True):
        if extent == 1:
            continue
        if steps and all(outer == inner * extent for outer, inner in zip(steps[-1], step, strict=True)):
            extents[-1] *= extent
            steps[-1] = step
        else:
            extents.append(extent)
            steps.append(step)
    if not extents:
        return (1,), [(1,)] * len(strides)
    return tuple(extents), list(zip(*steps, strict=True))


def fold(shape: Shape, axis: int) -> tuple[int, int, int]:
    """`shape` as (outer, extent of `axis`, inner)."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
