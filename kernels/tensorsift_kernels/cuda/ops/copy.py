"""`copy`."""

from tensorsift_kernels.compiler.signature import WORDS, Ptr, T
from tensorsift_kernels.cuda.primitives.dtypes import word_type
from tensorsift_kernels.cuda.primitives.intrinsics import grid_thread, grid_threads, local, per_chunk, steps
from tensorsift_kernels.cuda.primitives.strided import Layout, fetch, locate, put, runs_of
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View


def copy(gpu: Gpu, launch: Launch, x: View, out: View) -> None:
    # Walk in the order of the output's memory, so that writes coalesce.
    axes = tuple(sorted(range(out.rank), key=lambda axis: -abs(out.strides[axis])))
    layout = runs_of(x.transposed(axes), out.transposed(axes), item_bytes=x.dtype.size)
    gpu.run(launch, _copy[word_type(x)], gpu.blocks_for(layout.runs), x, out, layout)


@kernel(T=WORDS)
def _copy(x: Ptr[T], out: Ptr[T], layout: Layout) -> None:
    held = local(x, per_chunk(x))
    for run in steps(grid_thread(), layout.runs, grid_threads()):
        count, in_x, in_out, _, _ = locate(layout, run)
        fetch(held, x + in_x, layout.last.a, count, x)
        put(out + in_out, layout.last.b, count, held, x)
