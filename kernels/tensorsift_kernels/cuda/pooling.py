"""`embedding_bag`. A thread pools 16 bytes of one bag's rows, in their order."""

from typing import NamedTuple

import numpy as np

from tensorsift_kernels.backend import Pooling
from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cuda.division import Divisor, divisor, split
from tensorsift_kernels.cuda.elements import FLOATS, float_type
from tensorsift_kernels.cuda.gpu import Gpu
from tensorsift_kernels.cuda.intrinsics import (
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
from tensorsift_kernels.cuda.kernel import Int64s, inline, kernel
from tensorsift_kernels.cuda.positions import FirstBad, check_indices, checking, resolve
from tensorsift_kernels.cuda.runs import fetch, put
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View


class _Bags(NamedTuple):
    indices: Int64s
    size: int  #: Of `indices`.
    offsets: Int64s
    bags: int
    extent: int  #: Of the table's first axis.
    width: int


def embedding_bag(
    gpu: Gpu,
    launch: Launch,
    table: View,
    indices: View,
    offsets: View,
    weights: View | None,
    pooling: Pooling,
    out: View,
) -> None:
    bags = _Bags(indices, indices.size, offsets, offsets.size, *table.shape)
    with checking(gpu, launch, "offsets") as first_bad:
        gpu.run(launch, _check_offsets, gpu.blocks_for(offsets.size), bags, first_bad)
    check_indices(gpu, launch, indices, table.shape[0])
    if out.size:
        per_row = -(-bags.width * table.element.size // CHUNK_BYTES)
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


@inline
def _fetch_row(held: Ptr[T], columns: Ptr[T], count: int, bags: _Bags, position: int) -> None:
    fetch(held, columns + resolve(bags.indices[position], bags.extent) * bags.width, 1, count, columns)


@kernel(T=FLOATS)
def _pool(
    table: Ptr[T], bags: _Bags, runs_per_row: Divisor, weights: Ptr[np.int8], pooling: int, out: Ptr[T]
) -> None:
    row, pooled = local(table, per_chunk(table)), local(table, per_chunk(table))
    totals = local(wide(table), per_chunk(table))
    for run in steps(grid_thread(), bags.bags * runs_per_row.value, grid_threads()):
        bag, column = split(run, runs_per_row)
        column *= per_chunk(table)
        count = min(per_chunk(table), bags.width - column)
        start, stop = bags.offsets[bag], bags.offsets[bag + 1] if bag + 1 < bags.bags else bags.size
        for i in range(per_chunk(table)):
            totals[i], pooled[i] = 0, from_bits(table, 0)
        if pooling == Pooling.MAX:
            for position in range(start, stop):
                _fetch_row(row, table + column, count, bags, position)
                for i in range(per_chunk(table)):
                    old, new = widen(pooled[i]), widen(row[i])
                    if (position == start) | (old == old) & (not new <= old):
                        pooled[i] = row[i]
        elif start < stop:
            for position in range(start, stop):
                _fetch_row(row, table + column, count, bags, position)
                weight = pointer_to(totals, weights)[position] if address_of(weights) else np.float32(1)
                for i in range(per_chunk(table)):
                    totals[i] += multiply(widen(row[i]), weight)
            for i in range(per_chunk(table)):
                pooled[i] = narrow(
                    divide(totals[i], stop - start) if pooling == Pooling.MEAN else totals[i], out
                )
        put(out + bag * bags.width + column, 1, count, pooled, table)
