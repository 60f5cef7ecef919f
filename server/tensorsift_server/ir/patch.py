"""Builds and composes patches. Positions are computed on the host, and values never leave the device.

Each op of a chain adds a layer to an `Overlay`. Layers of like size are merged, so a chain of n ops takes
time n log n. A commit takes them as one, in a `Patch`.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift_kernels.backend import Reduce
from tensorsift_kernels.view import UINT8, DType, Shape, View
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.overlay import POSITION_BYTES, Layer, Overlay
from tensorsift_server.ir.types import Typed, max_bytes

ALWAYS_WORTH_BYTES = 64 << 10  # A patch up to this cost is used however small the tensor is.
_FIRST_SLOT = np.zeros(1, np.int64)


@dataclass(eq=False)
class Patch:
    """A stored tensor's next version: the first elements of the dense `base`, with `rows` written over them.

    The rows lie within `shape`, and include every element of it past the end of `base`.
    """

    base: View
    shape: Shape
    rows: Layer

    @property
    def dtype(self) -> DType:
        return self.base.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def changed_rows(self, width: int, count: int) -> Array:
        """Which of the tensor's first `count` rows, of `width` elements, it writes. They are sorted."""
        rows = self.rows.positions
        if self.rows.length != width:
            common = math.gcd(self.rows.length, width)
            rows = _cut(self.rows, common) // (width // common)
            rows = rows[np.diff(rows, prepend=-1) > 0]
        return rows[: rows.searchsorted(count)]

    def write(self, cx: Context, out: View) -> None:
        """Write the whole patched tensor into the dense `out`."""
        kept = (min(self.base.size, out.size),)
        cx.backend.copy(cx.launch, self.base.restrided(kept, (1,)), out.restrided(kept, (1,)))
        self.rows.apply(cx, out)


class PatchSize(NamedTuple):
    """How many elements some patches write in all, and the length of the rows that they have in common."""

    elements: int = 0
    length: int = 0

    @classmethod
    def of(cls, x: View | Overlay) -> "PatchSize":
        layers = x.layers if isinstance(x, Overlay) else ()
        return cls(sum(layer.values.size for layer in layers), math.gcd(*(layer.length for layer in layers)))

    @property
    def rows(self) -> int:
        return self.elements and self.elements // self.length

    def plus(self, other: "PatchSize") -> "PatchSize":
        if not other.elements:
            return self
        return PatchSize(self.elements + other.elements, math.gcd(self.length, other.length))

    def is_worthwhile(self, x: Typed) -> bool:
        """Whether these patches of `x` cost less than a copy of it."""
        return self.rows <= self._most_rows(x)

    def at_most_worthwhile(self, x: Typed) -> "PatchSize":
        return self._replace(elements=min(self.rows, self._most_rows(x)) * self.length)

    def _most_rows(self, x: Typed) -> int:
        return max(max_bytes(x), ALWAYS_WORTH_BYTES) // (self.length * x.dtype.size + POSITION_BYTES)


def scattered(cx: Context, x: View | Overlay, rows: Array, updates: View, reduce: Reduce) -> Overlay:
    """`x`, a prefix of its buffer, with dense `updates [m, length]` applied to its `rows [m]` in order."""
    old, length = Overlay.of(x), updates.shape[1]
    if not updates.size:
        return old
    _reserved = cx.host.empty(UINT8, (len(rows) * POSITION_BYTES,))
    if len(rows) == 1:
        positions, slots = rows, _FIRST_SLOT
    else:  # Asking for the inverse also makes NumPy sort, which is many times faster than its hashing.
        positions, slots = np.unique(rows, return_inverse=True)
    device_positions, table = cx.upload(positions), old.view.reshaped((1, old.size // length, length))
    if (old.layers or table.buffer in cx.images) and reduce is not Reduce.REPLACE:
        values = old.viewed(table).take(cx, 1, 2, positions)
    else:
        values = cx.empty(x.dtype, (1, len(positions), length))
        if reduce is not Reduce.REPLACE:
            cx.backend.gather(cx.launch, table, device_positions, values)
    cx.backend.scatter(cx.launch, values, cx.upload(slots), updates.reshaped((1, *updates.shape)), reduce)
    return _with_layer(
        cx, old, old.shape, Layer(positions, device_positions, values.reshaped(values.shape[1:]))
    )


def appended(cx: Context, x: View | Overlay, shape: Shape, added: View) -> Overlay:
    """`x`, a prefix of its buffer, followed by the rows `added [m, length]`, whose buffer it takes over."""
    old, (count, length) = Overlay.of(x), added.shape
    if not count:
        return old
    positions = np.arange(count) + old.size // length
    return _with_layer(cx, old, shape, Layer(positions, cx.upload(positions), added))


def to_patch(cx: Context, x: View | Overlay, stored: View) -> Patch:
    """The patch that turns `stored` into `x`, which is a prefix of the same buffer."""
    layers = Overlay.of(x).layers
    if not layers:
        nowhere = np.empty(0, np.int64)
        return Patch(stored, x.shape, Layer(nowhere, cx.upload(nowhere), cx.empty(x.dtype, (0, 1))))
    cx.backend.load_commit_kernels(
        cx.launch
    )  # A commit applies the patch after its sync, too late to compile.
    rows = functools.reduce(lambda newer, older: _merged(cx, older, newer), reversed(layers))
    if (int(rows.positions[-1]) + 1) * rows.length > x.size:  # Drop what a later slice cut off.
        length = math.gcd(rows.length, x.size)
        positions = _cut(rows, length)
        positions = positions[: positions.searchsorted(x.size // length)]
        rows = Layer(
            positions, cx.upload(positions), rows.values.restrided((len(positions), length), (length, 1))
        )
    return Patch(stored, x.shape, rows)


def _with_layer(cx: Context, old: Overlay, shape: Shape, new: Layer) -> Overlay:
    layers = list(old.layers)
    while layers and layers[-1].values.size <= 2 * new.values.size:
        new = _merged(cx, layers.pop(), new)
    return Overlay(View(old.view.buffer, old.dtype, shape), old.base, (*layers, new))


def _merged(cx: Context, older: Layer, newer: Layer) -> Layer:
    """One layer for two. Rows of different lengths are cut into rows of a common length."""
    length = math.gcd(older.length, newer.length)
    _reserved = cx.host.empty(UINT8, ((older.values.size + newer.values.size) // length * POSITION_BYTES,))
    before, after = _cut(older, length), _cut(newer, length)
    positions, slots = np.unique(np.concatenate([before, after]), return_inverse=True)
    values = cx.empty(newer.values.dtype, (len(positions), length))
    for layer, own in (older, slots[: len(before)]), (newer, slots[len(before) :]):
        cx.backend.put_rows(cx.launch, values, cx.upload(own), layer.values.reshaped((len(own), length)))
    return Layer(positions, cx.upload(positions), values)


def _cut(layer: Layer, length: int) -> Array:
    """The layer's positions, as rows of a length that divides its own."""
    parts = layer.length // length
    return (
        layer.positions if parts == 1 else (layer.positions[:, None] * parts + np.arange(parts)).reshape(-1)
    )
