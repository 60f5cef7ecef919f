"""Virtual tensors: values that are not materialised as a `View` until something needs that."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tensorsift._shared.dtypes import Array
from tensorsift_kernels.view import DType, Shape, View
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.overlay import Overlay
from tensorsift_server.ir.selection import expand

COPY_RUN_BYTES = 1 << 20  # Runs this long are copied one by one; shorter ones share one gather.


class Boost(enum.Enum):
    """What an op does to a search's scores: multiply them by a scalar, or add or subtract a number a row."""

    SCALE = enum.auto()
    ADD = enum.auto()
    SUBTRACT = enum.auto()


class Fused(NamedTuple):
    """The result of a fused op: not computed, but left to its only reader as the op and its operands."""

    dtype: DType
    shape: Shape
    op: Any
    operands: list[Any]
    #: What later ops have done to it, each with one more operand.
    boosts: tuple[Boost, ...] = ()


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
            self._dense = self._gathered(cx).reshaped(self.shape)
        return self._dense

    def _gathered(self, cx: Context) -> View:
        (outer, _, inner), (firsts, counts) = self.source.shape, self.runs.T
        if self.source.buffer in cx.images:
            return Overlay.of(self.source).take(cx, 1, 2, expand(firsts, counts)[1])
        out, starts = cx.empty(self.dtype, (outer, int(counts.sum()), inner)), counts.cumsum() - counts
        if out.nbytes >= COPY_RUN_BYTES * len(counts):
            for first, start, count in zip(firsts.tolist(), starts.tolist(), counts.tolist(), strict=True):
                cx.backend.copy(cx.launch, self.source.sliced(1, first, count), out.sliced(1, start, count))
        else:
            cx.backend.gather(cx.launch, self.source, cx.upload(expand(firsts, counts)[1]), out)
        return out


Value: TypeAlias = View | Regions | Overlay


def as_view(cx: Context, value: Value) -> View:
    """The value as a view that kernels can read. Regions and overlays are copied once, and keep the copy.

    A view of a buffer that has changed since the call's snapshot is copied too, with its before-images.
    """
    if not isinstance(value, View):
        return value.dense(cx)
    return Overlay.of(value).dense(cx) if cx.images and value.buffer in cx.images else value


def layout_of(value: Value) -> View:
    """A view of the buffer that the value reads."""
    return value if isinstance(value, View) else value.view if isinstance(value, Overlay) else value.source
