"""`most_kept`: the largest number of elements that a mask keeps in any row."""

from typing import NamedTuple

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cuda.primitives.fast_divmod import Divisor, divisor, fast_divmod
from tensorsift_kernels.cuda.primitives.intrinsics import (
    CHUNK_BYTES,
    address_of,
    atomic_add,
    atomic_max,
    copy_items,
    count_ones,
    grid_thread,
    grid_threads,
    lane,
    local,
    shuffle_xor,
    steps,
)
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import WARP, inline, int32, kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import INT64, View

_THREAD_ELEMENTS = 64  # Minimum elements per thread, to amortise locating its row and adding its count.
_LOW_SEVENS, _TOP_BITS = 0x7F7F_7F7F, 0x8080_8080


class _Layout(NamedTuple):
    """The mask's shape and strides, and its division: a subwarp counts one part of one row."""

    rows: Divisor
    inner: Divisor
    n: int
    outer_stride: int
    step: int
    inner_stride: int
    subwarp_bits: int
    parts: int


def most_kept(gpu: Gpu, launch: Launch, mask: View) -> int:
    if not mask.size:
        return 0
    # One position stands for the whole of a broadcast axis.
    outer, n, inner = (extent if step else 1 for extent, step in zip(mask.shape, mask.strides, strict=True))
    rows, (outer_stride, step, inner_stride) = outer * inner, mask.strides
    between_rows = inner_stride if inner > 1 else outer_stride
    along = rows < WARP or abs(step) <= abs(between_rows)  # Whether adjacent lanes read along a row.
    subwarp_bits = (min(-(-n // CHUNK_BYTES), WARP) - 1).bit_length() if along else 0
    subwarps = gpu.max_blocks * 2 * WARP >> subwarp_bits  # As many as the card runs at once.
    parts = max(1, min(subwarps // rows, n // (_THREAD_ELEMENTS << subwarp_bits)))
    if rows * n < mask.size:
        counters.count("cuda.most_kept.broadcast")
    if subwarp_bits:
        counters.count("cuda.most_kept.subwarps")
    if parts > 1:
        counters.count("cuda.most_kept.split_rows")
    layout = _Layout(divisor(rows), divisor(inner), n, outer_stride, step, inner_stride, subwarp_bits, parts)
    counts = gpu.fill_bytes(launch.alloc.empty(INT64, (1 + (rows if parts > 1 else 0),)))
    gpu.run(launch, _count_kept, gpu.blocks_for(rows * parts << subwarp_bits), mask, layout, counts)
    return gpu.read(counts.sliced(0, 0, 1))[0] * (mask.shape[1] // n)


@kernel()
def _count_kept(mask: Ptr[np.uint8], layout: _Layout, counts: Ptr[np.int64]) -> None:
    """`counts` starts as zeros. It holds the result, and then each row's count if rows have several parts."""
    most, bits, member = 0, int32(layout.subwarp_bits), lane() & (1 << layout.subwarp_bits) - 1
    for first in steps(grid_thread() - lane(), layout.rows.value * layout.parts << bits, grid_threads()):
        part, row = fast_divmod(first + lane() >> bits, layout.rows)
        outer, column = fast_divmod(row, layout.inner)
        count = 0
        if part < layout.parts:
            start = mask + (outer * layout.outer_stride + column * layout.inner_stride)
            count = _count_share(start, layout, (part << bits) + member, layout.parts << bits)
        for bit in range(bits):
            count += shuffle_xor(count, 1 << bit)
        if layout.parts > 1 and member == 0 and count:  # The last part to arrive learns the row's count.
            count += atomic_add(counts + (1 + row), count)
        most = max(most, count)
    for bit in range(5):
        most = max(most, shuffle_xor(most, 1 << bit))
    if lane() == 0:
        atomic_max(counts, most)


@inline
def _count_share(row: Ptr[np.uint8], layout: _Layout, me: int, threads: int) -> int:
    """Count one thread's share of a row: aligned chunks if the row is dense, and the bytes around them.

    The count fits 32 bits: a mask that fits a card gives no thread 2**31 elements.
    """
    count, head, body, words = 0, 0, 0, local(np.uint32, 4)
    if layout.step == 1:
        head = min(-address_of(row) & CHUNK_BYTES - 1, layout.n)
        body = layout.n - head & -CHUNK_BYTES
    for at in steps(me * CHUNK_BYTES, body, threads * CHUNK_BYTES):
        copy_items(words, row + (head + at), CHUNK_BYTES)
        for i in range(4):
            count += count_ones(((words[i] & _LOW_SEVENS) + _LOW_SEVENS | words[i]) & _TOP_BITS)
    for at in steps(me, layout.n - body, threads):
        count += row[(at if at < head else at + body) * layout.step] != 0
    return int32(count)
