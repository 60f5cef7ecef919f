"""Selection from short rows: each element's thread counts the packed keys that precede its own."""

import numpy as np

from tensorsift_kernels.compiler.signature import WORDS, Ptr
from tensorsift_kernels.cuda.ops.topk.keys import key_of
from tensorsift_kernels.cuda.ops.topk.packed_keys import pack, packed_like, precedes
from tensorsift_kernels.cuda.ops.topk.row_reader import Rows, locate
from tensorsift_kernels.cuda.primitives.intrinsics import (
    address_of,
    block,
    pointer_to,
    shared,
    sync_block,
    thread,
)
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import THREADS, int32, kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View

SHORT_ROW = 64  #: Past this length, counting takes more instructions than a warp's merges.
_THREAD_BITS = THREADS.bit_length() - 1


class RankSelection:
    """A `Selection` for rows of up to `SHORT_ROW` elements. Every call needs `k <= n`."""

    is_sorted = True

    def __init__(self, gpu: Gpu, launch: Launch, variant: str, k: int) -> None:
        self._gpu, self._launch, self._variant, self.width = gpu, launch, variant, k

    def select(self, rows: Rows, out: View, thresholds: View | None) -> None:
        position_bits = (rows.n - 1).bit_length()
        blocks = -(-rows.total // (THREADS >> position_bits))
        arguments = rows, position_bits, self.width, out, out.strides[0]
        self._gpu.run(self._launch, _rank_select[self._variant], blocks, *arguments)


@kernel(T=WORDS)
def _rank_select(rows: Rows, position_bits: int, k: int, out: Ptr[np.int64], pitch: int) -> None:
    x, me, row_bits = rows.x, thread(), _THREAD_BITS - position_bits
    tile = shared(packed_like(x), THREADS)
    # Neighbouring threads take neighbours in memory: along a row, or else across rows.
    row, position, step = me >> position_bits, me & (1 << position_bits) - 1, 1
    if rows.inner.value > 1:
        row, position, step = me & (1 << row_bits) - 1, me >> row_bits, 1 << row_bits
    row += block() << row_bits
    exists, kept = row < rows.total and position < rows.n, False
    mine = pack(x, -1, ~position)  # Masked-out elements still need ranks of their own, after all others.
    if exists:
        elements, mask = locate(rows, row)
        kept = address_of(rows.mask) == 0 or mask[position * rows.mask_step] != 0
        if kept:
            key = key_of(x, elements[position * rows.inner.value], rows.order)
            mine = pack(x, key, rows.first_index + position)
    tile[me] = mine
    sync_block()
    if exists:
        rank, others = 0, tile + (me - position * step)
        for other in range(int32(rows.n)):
            rank += precedes(others[other * step], mine)
        if rank < k:
            pointer_to(tile, out)[row * pitch + rank] = mine if kept else pack(x, -1, -1)
