"""Virtual tensors: values that are not materialised as a `View` until something needs that."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift_kernels.view import DType, Shape, View
from tensorsift_server.ir.context import Context

COPY_RUN_BYTES = 1 << 20  # Runs this long are copied one by one; shorter ones share one gather.


class Fused(NamedTuple):
    """The result of a fused op: not computed, but left to its only reader as the op and its operands."""

    dtype: DType
    shape: Shape
    op: Any
    operands: list[Any]


@dataclass(eq=False)
class Regions:
    """A gather held as runs of positions on the middle axis of a dense `source [outer, n, inner]`."""

    source: View
    #: A row (first position, count) for each run.
    runs: Array
    shape: Shape
    _dense: View | None = None

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    def parts(self) -> Iterator[View]:
        """Dense views that give the elements in order."""
        for outer in range(self.source.shape[0]):
            plane = self.source.sliced(0, outer, 1)
            for first, count in self.runs.tolist():
                yield plane.sliced(1, first, count)

    def dense(self, cx: Context) -> View:
        if self._dense is None:
            (outer, _, inner), (firsts, counts) = self.source.shape, self.runs.T
            out, starts = cx.empty(self.dtype, (outer, int(counts.sum()), inner)), counts.cumsum() - counts
            if out.nbytes >= COPY_RUN_BYTES * len(counts):
                for first, start, count in zip(
                    firsts.tolist(), starts.tolist(), counts.tolist(), strict=True
                ):
                    cx.backend.copy(
                        cx.launch, self.source.sliced(1, first, count), out.sliced(1, start, count)
                    )
            else:
                positions = np.repeat(firsts - starts, counts) + np.arange(out.shape[1])
                cx.backend.gather(cx.launch, self.source, cx.upload(positions), out)
            self._dense = out.reshaped(self.shape)
        return self._dense


@dataclass(eq=False)
class Patch:
    """A dense `base` with some rows replaced or appended, in `shape`.

    A row is `values.shape[1]` consecutive elements of the flattened tensor, whatever its axes are.
    """

    base: View
    shape: Shape
    #: Sorted, distinct row numbers, on the host. They include every row past the end of `base`.
    positions: Array
    #: The same, on the device.
    device_positions: View
    #: The final contents of those rows, `[count, row length]`, in a buffer that only patches hold.
    values: View
    _dense: View | None = None

    @classmethod
    def unchanged(cls, cx: Context, base: View) -> Patch:
        """A patch with no rows."""
        nowhere = np.empty(0, np.int64)
        return cls(base, base.shape, nowhere, cx.upload(nowhere), cx.empty(base.dtype, (0, base.size or 1)))

    @property
    def dtype(self) -> DType:
        return self.base.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def apply(self, cx: Context, out: View) -> None:
        """Write the rows into the dense `out`, which already holds the base. This allocates nothing."""
        if self.values.size:
            length = self.values.shape[1]
            cx.backend.put_rows(
                cx.launch, out.reshaped((out.size // length, length)), self.device_positions, self.values
            )

    def write(self, cx: Context, out: View) -> None:
        """Write the whole patched tensor into the dense `out`."""
        count = self.base.size
        cx.backend.copy(cx.launch, self.base.reshaped((count,)), out.restrided((count,), (1,)))
        self.apply(cx, out)

    def dense(self, cx: Context) -> View:
        if self._dense is None:
            self._dense = cx.empty(self.dtype, self.shape)
            self.write(cx, self._dense)
        return self._dense


Value: TypeAlias = View | Regions | Patch


def as_view(cx: Context, value: Value) -> View:
    """The value as a view. Regions and patches are materialised once, and keep the copy."""
    return value if isinstance(value, View) else value.dense(cx)
