"""Reads a tensor that differs from its buffer in some rows, at the cost of what is read.

Rows differ in two ways. The call itself may have patched them, and then holds their new values as *layers*.
Or a later commit has overwritten them, and has left before-images in the call's `Context`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift._shared.wire import flat_bytes
from tensorsift_kernels import counters
from tensorsift_kernels.view import UINT8, DType, Shape, View
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.selection import Runs, Selection

#: The host memory that sorting or locating takes for each position. It also estimates the time, as traffic.
POSITION_BYTES = 64
#: Reading more than this fraction of a tensor's elements one by one takes longer than copying them all.
SPARSE_RATIO = 16
_ONE_ROW = np.zeros(1, np.int64)


class Layer(NamedTuple):
    """Rows of one length, in the sense of `ir.selection`, and their values."""

    #: Sorted, distinct row numbers, on the host.
    positions: Array
    #: The same, on the device.
    device_positions: View
    #: `[count, row length]`, in a buffer that only layers hold.
    values: View

    @property
    def length(self) -> int:
        return self.values.shape[1]

    def apply(self, cx: Context, out: View) -> None:
        """Write the rows into the dense `out`. This allocates nothing."""
        if self.values.size:
            rows = out.restrided((out.size // self.length, self.length), (self.length, 1))
            cx.backend.put_rows(cx.launch, rows, self.device_positions, self.values)


@dataclass(eq=False, slots=True)
class Overlay:
    """A view of a buffer, as it would be with the layers written over it in order."""

    #: The layout. It may reach past `base`, where the layers have every element.
    view: View
    #: The buffer's elements that may be read, from its start, as one axis.
    base: View
    layers: tuple[Layer, ...] = ()
    #: A copy, once `dense` has made one.
    copy: View | None = None

    @classmethod
    def of(cls, x: View | Overlay) -> Overlay:
        return x if isinstance(x, Overlay) else cls(x, _up_to_last(x))

    @property
    def dtype(self) -> DType:
        return self.view.dtype

    @property
    def shape(self) -> Shape:
        return self.view.shape

    @property
    def size(self) -> int:
        return self.view.size

    @property
    def is_prefix(self) -> bool:
        """Whether it is the first elements of the buffer, in order."""
        return self.view.is_dense and not self.view.offset

    def viewed(self, view: View) -> Overlay:
        return Overlay(view, self.base, self.layers)

    def dense(self, cx: Context) -> View:
        if self.copy is None:
            self.copy = self._copied(cx)
        return self.copy

    def take(self, cx: Context, first: int, end: int, positions: Array) -> View:
        """A gather along the axes from `first` up to `end`, which `positions` count in row-major order."""
        view = self.view
        _reserved = cx.host.empty(UINT8, (len(positions) * POSITION_BYTES // 2,))
        offsets = np.zeros(len(positions), np.int64)
        for axis in reversed(range(first, end)):
            positions, index = np.divmod(positions, view.shape[axis])
            offsets += index * view.strides[axis]
        shape = (*view.shape[:first], len(offsets), *view.shape[end:])
        layout = view.restrided(shape, (*view.strides[:first], 0, *view.strides[end:]))
        return self.read(cx, Selection(layout, first, offsets))

    def read(self, cx: Context, selection: Selection) -> View:
        """A dense copy of a selection of the buffer."""
        view, base = selection.view, self.base
        out = cx.empty(view.dtype, view.shape)
        if not out.size:
            return out
        counters.count("overlay.read")
        lengths = [layer.length for layer in self.layers]
        if selection.offsets is None and _up_to_last(view).size <= base.size:
            cx.backend.copy(cx.launch, view, out)
        elif base.size:
            # A granule that crosses the end of the base lies wholly in a layer.
            granule = selection.granule(*lengths * (_up_to_last(self.view).size > base.size))
            if whole := base.size - base.size % granule:
                for runs in selection.blocks(granule):
                    _copy_overlap(cx, runs, granule, _ONE_ROW, base.restrided((1, whole), (whole, 1)), out)
        _restore(cx, selection, out)
        for layer in self.layers:
            for runs in selection.blocks(granule := selection.granule(layer.length)):
                _copy_overlap(cx, runs, granule, layer.positions, layer.values, out)
        return out

    def _copied(self, cx: Context) -> View:
        view, selection = self.view, Selection(self.view)
        if self.is_prefix and all((top.positions[-1] + 1) * top.length <= view.size for top in self.layers):
            counters.count("overlay.copied")
            out, kept = (
                cx.empty(view.dtype, view.shape),
                self.base.sliced(0, 0, min(self.base.size, view.size)),
            )
            cx.backend.copy(cx.launch, kept, start := out.restrided(kept.shape, (1,)))
            _restore(cx, Selection(kept), start)
            for layer in self.layers:
                layer.apply(cx, out)
            return out
        whole = _up_to_last(view)
        if view.is_dense or is_sparse(view.size // selection.run, whole.size) or not _has_room(cx, whole):
            return self.read(cx, selection)
        return self.viewed(whole).dense(cx).restrided(view.shape, view.strides, view.offset)


def is_sparse(count: int, size: int) -> bool:
    """Whether reading `count` of a tensor's `size` elements in place costs less than copying them all."""
    return count * SPARSE_RATIO < size


def in_place(cx: Context, x: View | Overlay, count: int, reads_strides: bool = False) -> Overlay | None:
    """`x` as an overlay, if that is the best way to read `count` of its elements. Otherwise use `as_view`.

    `reads_strides` says that the caller has a kernel for any strided view.
    """
    if isinstance(x, View) and (x.is_dense or reads_strides) and not (cx.images and x.buffer in cx.images):
        return None
    overlay = Overlay.of(x)
    if x.size and not overlay.copy and (is_sparse(count, x.size) or not _has_room(cx, overlay.view)):
        return overlay
    return None


def _has_room(cx: Context, x: View) -> bool:
    return 2 * x.nbytes < cx.launch.alloc.room()


def _up_to_last(x: View) -> View:
    """The buffer of `x` as one axis, from its start to the last element that `x` has."""
    reach = sum(
        (extent - 1) * stride for extent, stride in zip(x.shape, x.strides, strict=True) if stride > 0
    )
    return View(x.buffer, x.dtype, (x.size and x.offset + reach + 1,))


def _copy_overlap(cx: Context, runs: Runs, granule: int, positions: Array, rows: View, out: View) -> None:
    """Copy what `runs` has of the `rows` at `positions` to its place in `out`, the whole selection."""
    sources, targets = runs.overlap(positions, rows.shape[1], granule)
    if not len(sources):
        return
    block = out.restrided((runs.size // granule, granule), (granule, 1), runs.first)
    found = block if len(targets) == block.shape[0] else cx.empty(out.dtype, (len(targets), granule))
    table = rows.reshaped((1, rows.size // granule, granule))
    cx.backend.gather(cx.launch, table, cx.upload(sources), found.reshaped((1, *found.shape)))
    if found is not block:
        cx.backend.put_rows(cx.launch, block, cx.upload(targets), found)


def _restore(cx: Context, selection: Selection, out: View) -> None:
    """Put any before-images back into `out`, which is a dense copy of the selection."""
    if not (images := cx.images.get(selection.view.buffer)):
        return
    for runs, found in images.find(selection):
        block = out.restrided((runs.size,), (1,), runs.first)
        data = cx.download(block)
        images.copy(found, data)
        cx.backend.upload(flat_bytes(data), block)
