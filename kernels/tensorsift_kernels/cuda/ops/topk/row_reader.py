"""Reads `x [outer, n, inner]` for the selection kernels, as `outer * inner` rows of `n` packed keys.

A thread reads a *group* of adjacent elements at a time. Groups start at aligned addresses rather than at the
row's start, so that all but the first and last of a dense row take wide loads, wherever the row begins.
"""

from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cuda.ops.topk.keys import KeyOrder, key_of
from tensorsift_kernels.cuda.ops.topk.packed_keys import GROUP_BYTES, group_size, pack, packed_dtype
from tensorsift_kernels.cuda.primitives.fast_divmod import Divisor, divisor, fast_divmod
from tensorsift_kernels.cuda.primitives.intrinsics import (
    address_of,
    copy_items,
    from_bits,
    local,
    per_chunk,
    size_of,
)
from tensorsift_kernels.cuda.runtime.kernel import inline, int32
from tensorsift_kernels.view import View


class Rows(NamedTuple):
    """The rows to select from, with their mask and order."""

    x: Ptr[T]  # type: ignore[valid-type]
    total: int
    n: int
    inner: Divisor
    groups: int  #: The most groups that any row spans.
    first_index: int  #: The index that position 0 has in its packed key.
    order: KeyOrder
    mask: Ptr[np.uint8]  #: Or null.
    mask_outer: int
    mask_step: int
    mask_inner: int


class Selection(Protocol):
    """An algorithm that narrows rows down to candidates.

    It is sized for a number and length of rows, and also takes fewer or shorter ones.
    """

    width: int  #: The candidates per row. The best k are among them.
    is_sorted: bool  #: Whether the candidates are exactly the best k, in order.

    def select(self, rows: Rows, out: View, thresholds: View | None) -> None:
        """Fill `out [rows, width]`. Packed keys that do not precede their row's threshold may be left out.

        `out` may have gaps between its rows, and `thresholds [rows, 1]` has the same strides.
        """


def rows_of(x: View, mask: View | None, order: KeyOrder, variant: str, first_index: int = 0) -> Rows:
    outer, n, inner = x.shape
    size = GROUP_BYTES // packed_dtype(variant).size
    aligned = inner > 1 or (x.address % (size * x.dtype.size) == 0 and (outer == 1 or n % size == 0))
    groups = -(-(n + (0 if aligned else size - 1)) // size)
    layout = outer * inner, n, divisor(inner), groups, first_index, order
    return Rows(cast(Any, x), *layout, cast(Any, mask), *(mask.strides if mask else (0, 0, 0)))


@inline
def locate(rows: Rows, row: int) -> tuple[Ptr[Any], Ptr[np.uint8]]:
    """Where a row's elements and its mask start."""
    outer, column = fast_divmod(row, rows.inner)
    elements = rows.x + (outer * rows.n * rows.inner.value + column)
    return elements, rows.mask + (outer * rows.mask_outer + column * rows.mask_inner)


@inline
def read_group(rows: Rows, row: tuple[Ptr[Any], Ptr[np.uint8]], group: int, packed_keys: Ptr[Any]) -> int:
    """Fill `packed_keys` from a located row. Returns a bit for each that exists and that the mask keeps."""
    x, mask = row
    size, first = group_size(x), group * group_size(x)
    if rows.inner.value == 1:
        first -= address_of(x) * per_chunk(x) >> 4 & size - 1
    inside = kept = int32((1 << max(min(rows.n - first, size), 0)) - (1 << max(-first, 0)))
    flags, items = local(mask, size), local(x, size)
    if address_of(rows.mask):
        _fetch(x, mask + first * rows.mask_step, rows.mask_step, inside, flags)
        for i in range(size):
            kept = int32(kept & ~((flags[i] == 0) << i))
    _fetch(x, x + first * rows.inner.value, rows.inner.value, inside if kept else 0, items)
    for i in range(size):
        packed_keys[i] = pack(x, key_of(x, items[i], rows.order), rows.first_index + first + i)
    return kept


@inline
def _fetch(like: Ptr[Any], start: Ptr[Any], step: int, wanted: int, out: Ptr[Any]) -> None:
    """Read the items of a group that have a bit in `wanted`. The others become 0."""
    size = group_size(like)
    if wanted == (1 << size) - 1 and step == 1 and address_of(start) & size * size_of(start) - 1 == 0:
        copy_items(out, start, size)
    else:
        for i in range(size):
            out[i] = start[i * step] if wanted >> i & 1 else from_bits(start, 0)
