"""`embedding_bag`. A thread pools one 16-byte chunk of a bag's rows, in the order of their indices."""

from typing import NamedTuple

import numpy as np

from tensorsift_kernels.backend import Pooling
from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cuda.ops.indices import FirstBad, element_check
from tensorsift_kernels.cuda.primitives.dtypes import FLOATS, float_type
from tensorsift_kernels.cuda.primitives.fast_divmod import Divisor, divisor, fast_divmod
from tensorsift_kernels.cuda.primitives.intrinsics import (
    CHUNK_BYTES,
    address_of,
    atomic_min,
    divide,
    from_bits,
    grid_thread,
    grid_threads,
    local,
    multiply,
    narrow,
    per_chunk,
    pointer_to,
    steps,
    wide,
    widen,
)
from tensorsift_kernels.cuda.primitives.strided import load_chunk, store_chunk
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import Int64s, inline, kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View


class _Bags(NamedTuple):
    """The indices and offsets that define the bags, and the table's shape."""

    indices: Int64s
    size: int  #: The number of indices.
    offsets: Int64s
    bags: int
    extent: int  #: The table's rows.
    width: int
    has_padding: bool
    padding: int


def embedding_bag(
    gpu: Gpu,
    launch: Launch,
    table: View,
    indices: View,
    offsets: View,
    weights: View | None,
    pooling: Pooling,
    out: View,
    padding: int | None = None,
) -> None:
    (n, d), has_padding = table.shape, padding is not None
    bags = _Bags(indices, indices.size, offsets, offsets.size, n, d, has_padding, padding or 0)
    with element_check(gpu, launch, "offsets") as first_bad:
        gpu.run(launch, _check_offsets, gpu.blocks_for(offsets.size), bags, first_bad)
    with element_check(gpu, launch) as first_bad:
        gpu.run(launch, _check_rows, gpu.blocks_for(indices.size), bags, first_bad)
    if out.size:
        per_row = -(-bags.width * table.dtype.size // CHUNK_BYTES)
        blocks = gpu.blocks_for(offsets.size * per_row)
        gpu.run(
            launch, _pool[float_type(table)], blocks, table, bags, divisor(per_row), weights, pooling, out
        )


@kernel()
def _check_offsets(bags: _Bags, first_bad: FirstBad) -> None:
    for bag in steps(grid_thread(), bags.bags, grid_threads()):
        offset = bags.offsets[bag]
        if offset != 0 if bag == 0 else not bags.offsets[bag - 1] <= offset <= bags.size:
            atomic_min(first_bad, bag)


@kernel()
def _check_rows(bags: _Bags, first_bad: FirstBad) -> None:
    for position in steps(grid_thread(), bags.size, grid_threads()):
        if not (0 <= bags.indices[position] < bags.extent or _is_padding(bags, position)):
            atomic_min(first_bad, position)


@inline
def _is_padding(bags: _Bags, position: int) -> bool:
    return bool(bags.has_padding & (bags.indices[position] == bags.padding))


@kernel(T=FLOATS)
def _pool(
    table: Ptr[T], bags: _Bags, chunks_per_row: Divisor, weights: Ptr[np.int8], pooling: int, out: Ptr[T]
) -> None:
    row, pooled = local(table, per_chunk(table)), local(table, per_chunk(table))
    totals = local(wide(table), per_chunk(table))
    for chunk in steps(grid_thread(), bags.bags * chunks_per_row.value, grid_threads()):
        bag, column = fast_divmod(chunk, chunks_per_row)
        column *= per_chunk(table)
        count = min(per_chunk(table), bags.width - column)
        start, stop = bags.offsets[bag], bags.offsets[bag + 1] if bag + 1 < bags.bags else bags.size
        for i in range(per_chunk(table)):
            totals[i], pooled[i] = 0, from_bits(table, 0)
        rows = 0
        for position in range(start, stop):
            if _is_padding(bags, position):
                continue
            load_chunk(row, table + (bags.indices[position] * bags.width + column), 1, count, table)
            if pooling == Pooling.MAX:
                for i in range(per_chunk(table)):
                    old, new = widen(pooled[i]), widen(row[i])
                    if (rows == 0) | (old == old) & (not new <= old):
                        pooled[i] = row[i]
            else:
                weight = pointer_to(totals, weights)[position] if address_of(weights) else np.float32(1)
                for i in range(per_chunk(table)):
                    totals[i] += multiply(widen(row[i]), weight)
            rows += 1
        if rows and pooling != Pooling.MAX:
            for i in range(per_chunk(table)):
                pooled[i] = narrow(divide(totals[i], rows) if pooling == Pooling.MEAN else totals[i], out)
        store_chunk(out + bag * bags.width + column, 1, count, pooled, table)
