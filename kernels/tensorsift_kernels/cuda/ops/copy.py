"""`copy`, between any two strided layouts. A thread moves 16 bytes at a time."""

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import WORDS, Ptr, T
from tensorsift_kernels.cuda.primitives.dtypes import word_type
from tensorsift_kernels.cuda.primitives.intrinsics import grid_thread, grid_threads, local, per_chunk, steps
from tensorsift_kernels.cuda.primitives.strided import Layout, chunk_layout, load_chunk, locate, store_chunk
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View


def copy(gpu: Gpu, launch: Launch, x: View, out: View) -> None:
    # Iterate in the order of the output's memory, so that writes coalesce.
    axes = tuple(sorted(range(out.rank), key=lambda axis: -abs(out.strides[axis])))
    if axes != tuple(range(out.rank)):
        counters.count("cuda.copy.output_order")
    layout = chunk_layout(x.transposed(axes), out.transposed(axes), item_bytes=x.dtype.size)
    gpu.run(launch, _copy[word_type(x)], gpu.blocks_for(layout.chunks), x, out, layout)


@kernel(T=WORDS)
def _copy(x: Ptr[T], out: Ptr[T], layout: Layout) -> None:
    items = local(x, per_chunk(x))
    for chunk in steps(grid_thread(), layout.chunks, grid_threads()):
        count, in_x, in_out, _, _ = locate(layout, chunk)
        load_chunk(items, x + in_x, layout.last.a, count, x)
        store_chunk(out + in_out, layout.last.b, count, items, x)
