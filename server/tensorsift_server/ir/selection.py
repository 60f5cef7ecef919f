"""Selections of a buffer's elements, and where they meet a sparse set of rows. All of it runs on the host.

Addresses count elements from the start of the buffer. A *row* is `length` consecutive elements whose address
is a multiple of `length`, whatever the tensor's axes are. A *granule* is a length that divides every address
and length in play, so that a selection and a row overlap in whole granules.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift_kernels.view import View, merge_axes

#: The limits on one `Runs`. They bound NumPy's temporaries, which the budget does not count.
BLOCK_GRANULES, BLOCK_BYTES = 16 << 10, 1 << 20


class Runs(NamedTuple):
    """A block of a selection: runs of consecutive elements, all of one length."""

    #: The position of its first element in the selection.
    first: int
    starts: Array
    length: int

    @property
    def size(self) -> int:
        return len(self.starts) * self.length

    def overlap(self, positions: Array, length: int, granule: int) -> tuple[Array, Array]:
        """The granules that it shares with the rows of that length at the sorted `positions`.

        Returns the number of each among those rows' granules, and among its own, in ascending order of that.
        """
        starts, per_row = self.starts, length // granule
        first_rows = starts // length
        low = positions.searchsorted(first_rows)
        if self.length == granule:  # Each run lies within one row.
            (hit,) = (positions.take(low, mode="clip") == first_rows).nonzero()
            return low[hit] * per_row + starts[hit] % length // granule, hit
        high = positions.searchsorted((starts + self.length - 1) // length, "right")
        run, row = expand(low, high - low)
        row_start, run_start = positions[row] * per_row, starts[run] // granule
        begin = np.maximum(row_start, run_start)
        pair, at = expand(begin, np.minimum(row_start + per_row, run_start + self.length // granule) - begin)
        return at + (row * per_row - row_start)[pair], at + (run * (self.length // granule) - run_start)[pair]


class Selection:
    """The elements of a view, in row-major order. `offsets` move each position of `axis` by an address."""

    def __init__(self, view: View, axis: int = 0, offsets: Array | None = None) -> None:
        self.view, self.offsets = view, offsets
        inner = 0 if offsets is None else axis + 1
        shape, (strides,) = merge_axes(view.shape[inner:], view.strides[inner:])
        #: The length of its runs of consecutive elements.
        self.run = shape[-1] if strides[-1] == 1 else 1
        outer = len(shape) - (strides[-1] == 1)
        self._shape, self._strides = (
            view.shape[:inner] + shape[:outer],
            view.strides[:inner] + strides[:outer],
        )
        self._axis = axis

    def granule(self, *lengths: int) -> int:
        """The longest granule of this selection and of rows with these lengths."""
        steps = [stride for extent, stride in zip(self._shape, self._strides, strict=True) if extent > 1]
        moved = 0 if self.offsets is None else int(np.gcd.reduce(self.offsets))
        return math.gcd(self.run, self.view.offset, moved, *steps, *lengths)

    def blocks(self, granule: int) -> Iterator[Runs]:
        """The selection in order, in blocks of whole granules."""
        if not self.view.size:
            return
        run, count = self.run, self.view.size // self.run
        most = granule * min(BLOCK_GRANULES, max(1, BLOCK_BYTES // (granule * self.view.dtype.size)))
        for first in range(0, count, at_once := max(1, most // run)):
            starts = self._starts(np.arange(first, min(first + at_once, count)))
            for skip in range(0, run, most):
                yield Runs(first * run + skip, starts + skip, min(run - skip, most))

    def _starts(self, numbers: Array) -> Array:
        starts = np.full(len(numbers), self.view.offset)
        for axis in reversed(range(len(self._shape))):
            numbers, index = np.divmod(numbers, self._shape[axis]) if axis else (numbers, numbers)
            is_moved = self.offsets is not None and axis == self._axis
            starts += self.offsets[index] if is_moved else index * self._strides[axis]  # type: ignore[index]
        return starts


def expand(firsts: Array, counts: Array) -> tuple[Array, Array]:
    """Join the ranges of `counts` numbers from `firsts`. Returns each number's range, and the numbers."""
    ranges = np.repeat(np.arange(len(counts)), counts)
    return ranges, np.arange(len(ranges)) + (firsts + counts - counts.cumsum())[ranges]
