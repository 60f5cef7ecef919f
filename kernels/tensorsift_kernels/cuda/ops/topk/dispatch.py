"""`topk`: chooses a selection algorithm, sorts its candidates, and unpacks the best k of them."""

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.backend import NO_INDEX
from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cuda.ops.topk.keys import KeyOrder, item_of, key_order
from tensorsift_kernels.cuda.ops.topk.packed_keys import (
    VARIANTS,
    index_in,
    key_in,
    pack,
    packed_dtype,
    packed_like,
    precedes,
    variant_for,
)
from tensorsift_kernels.cuda.ops.topk.radix_select import RadixSelection
from tensorsift_kernels.cuda.ops.topk.rank_select import SHORT_ROW, RankSelection
from tensorsift_kernels.cuda.ops.topk.row_reader import Selection, rows_of
from tensorsift_kernels.cuda.ops.topk.sort import Sorter
from tensorsift_kernels.cuda.ops.topk.warp_select import LIST_BYTES, WarpSelection
from tensorsift_kernels.cuda.primitives.fast_divmod import Divisor, divisor, fast_divmod
from tensorsift_kernels.cuda.primitives.intrinsics import (
    address_of,
    from_bits,
    grid_thread,
    grid_threads,
    pointer_to,
    steps,
)
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View


def topk(
    gpu: Gpu, launch: Launch, x: View, largest: bool, values: View, indices: View, mask: View | None = None
) -> None:
    if not values.size:
        return
    (outer, n, inner), k = x.shape, values.shape[1]
    variant, order = variant_for(x.dtype, n >= gpu.long_row), key_order(x.dtype, largest)
    selector = TopK(gpu, launch, variant, order, k, rows=outer * inner, n=n, slab=n)
    with gpu.pipelined():
        selector.add_slab(x, mask)
        selector.write(values, indices, x)


class TopK:
    """Finds the best k of up to `rows` rows of `n` elements, which arrive in slabs of up to `slab`.

    All scratch is allocated by the end of the first slab. The object can then be used again for other rows.
    """

    def __init__(
        self, gpu: Gpu, launch: Launch, variant: str, order: KeyOrder, k: int, *, rows: int, n: int, slab: int
    ) -> None:
        self._gpu, self._launch, self._variant, self._order, self._k = gpu, launch, variant, order, k
        packed_key = packed_dtype(variant)
        self._selection: Selection
        if slab == n <= SHORT_ROW:
            counters.count("cuda.topk.rank_select")
            self._selection = RankSelection(gpu, launch, variant, k)
        elif k * packed_key.size <= LIST_BYTES:
            counters.count("cuda.topk.warp_select")
            self._selection = WarpSelection(gpu, launch, variant, k, rows, slab)
        else:
            counters.count("cuda.topk.radix_select")
            self._selection = RadixSelection(gpu, launch, variant, k, rows, slab)
        self._sorter = Sorter(gpu, launch, k)
        self._carried = k if slab < n else 0  # The best of earlier slabs come first in each row.
        self._packed_keys = launch.alloc.empty(packed_key, (rows, self._carried + self._selection.width))

    def add_slab(self, x: View, mask: View | None, first_index: int = 0) -> None:
        """Add the slab `x [outer, length, inner]`. A slab whose `first_index` is 0 begins new rows."""
        rows = rows_of(x, mask, self._order, self._variant, first_index)
        packed_keys, thresholds = self._packed_keys.sliced(0, 0, rows.total), None
        if self._carried:
            thresholds = packed_keys.sliced(1, self._k - 1, 1)
            if first_index == 0:
                self._gpu.fill_bytes(packed_keys, 0xFF)
        self._selection.select(rows, packed_keys.sliced(1, self._carried, self._selection.width), thresholds)
        if self._carried or not self._selection.is_sorted:
            self._sorter.sort(packed_keys)
        else:
            counters.count("cuda.topk.no_sort")

    def write(self, values: View, indices: View, x: View | None) -> None:
        """Fill outputs `[outer, k, inner]`. Without `x`, each value is the one that `item_of` gives."""
        _, k, inner = values.shape
        source = self._packed_keys, self._packed_keys.strides[0], self._order, x, x.shape[1] if x else 0
        out = values, indices, values.size, divisor(k), divisor(inner)
        self._gpu.run(self._launch, _unpack[self._variant], self._gpu.blocks_for(values.size), *source, *out)


@kernel(T=VARIANTS)
def _unpack(
    packed_keys: Ptr[np.int64],
    pitch: int,
    order: KeyOrder,
    x: Ptr[T],
    n: int,
    values: Ptr[T],
    indices: Ptr[np.int64],
    size: int,
    k: Divisor,
    inner: Divisor,
) -> None:
    """Write values and indices. An element that its key does not determine is read from `x`, if given."""
    for at in steps(grid_thread(), size, grid_threads()):
        line, column = fast_divmod(at, inner)
        outer, rank = fast_divmod(line, k)
        packed_key = pointer_to(packed_like(x), packed_keys)[(outer * inner.value + column) * pitch + rank]
        item, index = from_bits(x, order.worst), NO_INDEX
        if precedes(packed_key, pack(x, -1, -1)):
            index = index_in(x, packed_key)
            item, is_shared = item_of(x, key_in(x, packed_key), order)
            if is_shared and address_of(x):
                item = x[(outer * n + index) * inner.value + column]
        values[at], indices[at] = item, index
