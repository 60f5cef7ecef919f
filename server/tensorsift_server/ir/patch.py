"""Builds and composes patches. Positions are computed on the host, and values never leave the device."""

import math

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift_kernels.backend import Reduce
from tensorsift_kernels.view import UINT8, Shape, View
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.values import Patch

#: The host memory that sorting takes for each position. It also estimates the time, as traffic.
POSITION_BYTES = 64
ALWAYS_WORTH_BYTES = 64 << 10  # A patch up to this cost is used however small the tensor is.


def worth_patching(x: View | Patch, rows: int, length: int) -> bool:
    """Whether writing `rows` rows of `length` elements as a patch costs less than copying `x`."""
    elements = rows * length + (x.values.size if isinstance(x, Patch) else 0)
    cost = elements * x.dtype.size + elements // _common_length(x, length) * POSITION_BYTES
    return cost <= max(x.size * x.dtype.size, ALWAYS_WORTH_BYTES)


def patched(cx: Context, x: View | Patch, shape: Shape, rows: Array, updates: View, reduce: Reduce) -> Patch:
    """A patch of `x` in `shape`, with the dense `updates [m, length]` applied to its `rows [m]`, in order.

    Patches with rows of different lengths compose by cutting both into rows of a common length.
    """
    old = x if isinstance(x, Patch) else Patch.unchanged(cx, x)
    if not updates.size:
        return Patch(old.base, shape, old.positions, old.device_positions, old.values)
    cx.backend.load_put_rows(cx.launch)  # A commit applies the patch after its sync, too late to compile.
    length = _common_length(x, updates.shape[1])
    _reserved = cx.host.empty(UINT8, ((old.values.size + updates.size) // length * POSITION_BYTES,))
    before = _cut(old.positions, old.values.shape[1] // length) if old.values.size else old.positions
    after = _cut(rows, updates.shape[1] // length)
    # Asking for the inverse also makes NumPy sort, which is many times faster than its hashing.
    positions, slots = np.unique(np.concatenate([before, after]), return_inverse=True)
    device_positions, values = cx.upload(positions), cx.empty(x.dtype, (len(positions), length))
    table = values.reshaped((1, *values.shape))

    base = old.base.reshaped((1, old.base.size // length, length))
    inside = int(positions.searchsorted(base.shape[1]))
    cx.backend.gather(cx.launch, base, device_positions.sliced(0, 0, inside), table.sliced(1, 0, inside))
    if len(before):
        earlier = old.values.reshaped((len(before), length))
        cx.backend.put_rows(cx.launch, values, cx.upload(slots[: len(before)]), earlier)
    later = updates.reshaped((1, len(after), length))
    cx.backend.scatter(cx.launch, table, cx.upload(slots[len(before) :]), later, reduce)
    return Patch(old.base, shape, positions, device_positions, values)


def _common_length(x: View | Patch, length: int) -> int:
    if isinstance(x, Patch) and x.values.size:
        return math.gcd(length, x.values.shape[1])
    return length or 1


def _cut(rows: Array, parts: int) -> Array:
    return rows if parts == 1 else (rows[:, None] * parts + np.arange(parts)).reshape(-1)
