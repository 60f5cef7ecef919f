"""`absolute`, on the bits of floats and signed integers. Other dtypes are copied."""

from tensorsift_kernels.compiler.signature import WORDS, Ptr, T
from tensorsift_kernels.cuda.ops.copy import copy
from tensorsift_kernels.cuda.primitives.dtypes import (
    magnitude_of,
    word_type,
)
from tensorsift_kernels.cuda.primitives.intrinsics import (
    grid_thread,
    grid_threads,
    local,
    per_chunk,
    steps,
)
from tensorsift_kernels.cuda.primitives.strided import (
    Layout,
    load_chunk,
    locate,
    run_elementwise,
    store_chunk,
)
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import Kind, View


def absolute(gpu: Gpu, launch: Launch, x: View, out: View) -> None:
    if x.dtype.kind in (Kind.BOOL, Kind.UINT):
        copy(gpu, launch, x, out)
    else:
        run_elementwise(gpu, launch, _absolute[word_type(x)], (x, out), x.dtype.is_float)


@kernel(T=WORDS)
def _absolute(x: Ptr[T], out: Ptr[T], layout: Layout, is_float: bool) -> None:
    items = local(x, per_chunk(x))
    for chunk in steps(grid_thread(), layout.chunks, grid_threads()):
        count, in_x, in_out, _, _ = locate(layout, chunk)
        load_chunk(items, x + in_x, 1, count, x)
        for i in range(per_chunk(x)):
            if items[i] < 0:
                items[i] = magnitude_of(items[i], x) if is_float else 0 - items[i]
        store_chunk(out + in_out, 1, count, items, x)
