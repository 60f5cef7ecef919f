"""`isin_few` and `isin_range`: the sets that need no hash table. A thread takes one element."""

import numpy as np

from tensorsift_kernels.compiler.signature import WORDS, Ptr, T
from tensorsift_kernels.cuda.primitives.dtypes import word_type
from tensorsift_kernels.cuda.primitives.intrinsics import bits_of, from_bits, grid_thread, grid_threads, steps
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import inline, kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View

Bools = Ptr[np.int8]


def isin_few(gpu: Gpu, launch: Launch, x: View, values: View, out: View) -> None:
    word = word_type(x)
    gpu.run(launch, _compare[word], gpu.blocks_for(x.size), x, x.size, values, values.size, out)


def isin_range(gpu: Gpu, launch: Launch, x: View, values: View, low: View, table: View, out: View) -> None:
    word, span = word_type(x), table.size - 1
    gpu.run(launch, _mark[word], gpu.blocks_for(values.size), values, values.size, low, span, table)
    gpu.run(launch, _look_up[word], gpu.blocks_for(x.size), x, x.size, low, span, table, out)


@kernel(T=WORDS)
def _compare(x: Ptr[T], size: int, values: Ptr[T], count: int, out: Bools) -> None:
    for i in steps(grid_thread(), size, grid_threads()):
        item, found = x[i], False
        for at in range(count):
            found |= item == values[at]
        out[i] = found


@kernel(T=WORDS)
def _mark(values: Ptr[T], count: int, low: Ptr[T], span: int, table: Bools) -> None:
    for i in steps(grid_thread(), count, grid_threads()):
        table[_position(values, i, low, span)] = 1


@kernel(T=WORDS)
def _look_up(x: Ptr[T], count: int, low: Ptr[T], span: int, table: Bools, out: Bools) -> None:
    for i in steps(grid_thread(), count, grid_threads()):
        out[i] = table[_position(x, i, low, span)]


@inline
def _position(x: Ptr[T], i: int, low: Ptr[T], span: int) -> int:
    """The difference wraps at the item's own width, so its sign does not matter."""
    difference: int = bits_of(from_bits(x, bits_of(x[i]) - bits_of(low[0])))
    return difference if 0 <= difference < span else span
