"""`isin_few` and `isin_range`: the sets that need no hash table."""

import numpy as np

from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS, Ptr, T
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, kernel
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.partial import load_tail, store_tail
from tensorsift_kernels.cpu.simd.prefetch import prefetch, read_ahead
from tensorsift_kernels.cpu.simd.vector import LINE_BYTES, address, convert, recast, select, splat
from tensorsift_kernels.cpu.strided.memcpy import Bytes
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View

LANES = 32
AHEAD = 32  # How many elements ahead the table is prefetched.


def isin_few(cpu: Cpu, launch: Launch, x: View, values: View, out: View) -> None:
    function, args = cpu.load(_compare, launch, WORD_OF_SIZE[x.dtype.size]), (x, values, values.size, out)
    parallel_for(cpu, launch, function, args, x.size, x.nbytes + out.nbytes, LINE_BYTES)


def isin_range(cpu: Cpu, launch: Launch, x: View, values: View, low: View, table: View, out: View) -> None:
    span, size = table.size - 1, x.dtype.size
    args = values, size, low, span, table
    parallel_for(cpu, launch, cpu.load(_mark, launch), args, values.size, values.size * LINE_BYTES)
    args = x, size, low, span, table
    parallel_for(
        cpu, launch, cpu.load(_look_up, launch), (*args, out), x.size, x.size * LINE_BYTES, LINE_BYTES
    )


@kernel(T=WORDS)
def _compare(work: Work, x: Ptr[T], values: Ptr[T], count: int, out: Bytes) -> None:
    for start, stop in parts(work):
        for at in range(start, stop, LANES):
            read_ahead(x + at, LANES)
            items, found = load_tail(x + at, LANES, stop - at, address(x + stop)), splat(x, LANES, 0)
            for i in range(count):
                found |= select(items == values[i], -1, splat(x, LANES, 0))
            store_tail(out + at, convert(found < 0, out), LANES, stop - at)


@kernel()
def _mark(work: Work, values: Bytes, size: int, low: Bytes, span: int, table: Bytes) -> None:
    lowest = _item(low, 0, size)
    for start, stop in parts(work):
        for i in range(start, stop):
            prefetch(table + _position(values, min(i + AHEAD, stop - 1), size, lowest, span))
            table[_position(values, i, size, lowest, span)] = 1


@kernel()
def _look_up(work: Work, x: Bytes, size: int, low: Bytes, span: int, table: Bytes, out: Bytes) -> None:
    lowest = _item(low, 0, size)
    for start, stop in parts(work):
        for i in range(start, stop):
            out[i] = table[_position(x, i, size, lowest, span)]


@inline
def _item(x: Bytes, i: int, size: int) -> int:
    if size == 8:
        return int(recast(x, np.int64)[i])
    if size == 4:
        return int(np.int64(recast(x, np.int32)[i]))
    return int(np.int64(recast(x, np.int16)[i]) if size == 2 else np.int64(x[i]))


@inline
def _position(x: Bytes, i: int, size: int, lowest: int, span: int) -> int:
    """The difference wraps at the item's own width, so its sign does not matter."""
    difference = _item(x, i, size) - lowest & (-1 if size == 8 else (1 << 8 * size) - 1)
    return int(np.int64(min(np.uint64(difference), np.uint64(span))))
