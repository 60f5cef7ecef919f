"""`where`."""

import numpy as np

from tensorsift_kernels.compiler.signature import WORDS, Ptr, T
from tensorsift_kernels.cuda.primitives.dtypes import word_type
from tensorsift_kernels.cuda.primitives.intrinsics import grid_thread, grid_threads, local, per_chunk, steps
from tensorsift_kernels.cuda.primitives.strided import Layout, fetch, locate, put, run_elementwise
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View


def where(gpu: Gpu, launch: Launch, condition: View, x: View, y: View, out: View) -> None:
    run_elementwise(gpu, launch, _where[word_type(x)], (condition, x, y, out))


@kernel(T=WORDS)
def _where(condition: Ptr[np.int8], x: Ptr[T], y: Ptr[T], out: Ptr[T], layout: Layout) -> None:
    flags, chosen, others = local(condition, per_chunk(x)), local(x, per_chunk(x)), local(x, per_chunk(x))
    for run in steps(grid_thread(), layout.runs, grid_threads()):
        count, in_condition, in_x, in_y, in_out = locate(layout, run)
        fetch(flags, condition + in_condition, layout.last.a, count, x)
        fetch(chosen, x + in_x, layout.last.b, count, x)
        fetch(others, y + in_y, layout.last.c, count, x)
        for i in range(per_chunk(x)):
            if flags[i] == 0:
                chosen[i] = others[i]
        put(out + in_out, 1, count, chosen, x)
