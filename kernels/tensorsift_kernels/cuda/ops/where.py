"""`where`. A thread reads 16 bytes of both `x` and `y`, and chooses between them in registers.

The interpreter of expressions can do the same, but in accesses of only four items when those are narrow.
"""

import numpy as np

from tensorsift_kernels.compiler.signature import WORDS, Ptr, T
from tensorsift_kernels.cuda.primitives.dtypes import word_type
from tensorsift_kernels.cuda.primitives.intrinsics import grid_thread, grid_threads, local, per_chunk, steps
from tensorsift_kernels.cuda.primitives.strided import (
    Layout,
    chunk_layout,
    load_chunk,
    locate,
    store_chunk,
)
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View


def where(gpu: Gpu, launch: Launch, condition: View, x: View, y: View, out: View) -> None:
    layout = chunk_layout(condition, x, y, out, item_bytes=x.dtype.size)
    gpu.run(launch, _where[word_type(x)], gpu.blocks_for(layout.chunks), condition, x, y, out, layout)


@kernel(T=WORDS)
def _where(condition: Ptr[np.int8], x: Ptr[T], y: Ptr[T], out: Ptr[T], layout: Layout) -> None:
    flags, chosen, others = local(condition, per_chunk(x)), local(x, per_chunk(x)), local(x, per_chunk(x))
    for chunk in steps(grid_thread(), layout.chunks, grid_threads()):
        count, in_condition, in_x, in_y, in_out = locate(layout, chunk)
        load_chunk(flags, condition + in_condition, layout.last.a, count, x)
        load_chunk(chosen, x + in_x, layout.last.b, count, x)
        load_chunk(others, y + in_y, layout.last.c, count, x)
        for i in range(per_chunk(x)):
            if flags[i] == 0:
                chosen[i] = others[i]
        store_chunk(out + in_out, 1, count, chosen, x)
