"""`gather_elements`.

A thread reads as many items as fill 16 bytes, with all the loads in flight at once, and writes them together.
"""

import numpy as np

from tensorsift_kernels.compiler.signature import WORDS, Ptr, T
from tensorsift_kernels.cuda.ops.indices import FirstBad, Indices, element_check, resolve
from tensorsift_kernels.cuda.primitives.dtypes import word_type
from tensorsift_kernels.cuda.primitives.intrinsics import (
    address_of,
    atomic_min,
    grid_thread,
    grid_threads,
    local,
    per_chunk,
    steps,
)
from tensorsift_kernels.cuda.primitives.strided import Layout, chunk_layout, load_chunk, locate, store_chunk
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View


def gather_elements(gpu: Gpu, launch: Launch, x: View, indices: View, axis: int, out: View) -> None:
    with element_check(gpu, launch) as first_bad:
        gather_items(gpu, launch, (x, indices, out), axis, (None, first_bad))


def gather_items(
    gpu: Gpu, launch: Launch, views: tuple[View, View, View], axis: int, if_bad: tuple[View | None, ...]
) -> None:
    """Queue a gather of single items along `axis`.

    `views` is `(x, indices, out)`. `if_bad` is `(fill, first_bad)`, of which exactly one is None.
    """
    x, indices, out = views
    lines = x.restrided(out.shape, (*x.strides[:axis], 0, *x.strides[axis + 1 :]))
    layout = chunk_layout(lines, indices, out, item_bytes=x.dtype.size)
    along = x.shape[axis], x.strides[axis]
    gpu.run(
        launch,
        gather_items_kernel[word_type(x)],
        gpu.blocks_for(layout.chunks),
        *views,
        layout,
        *along,
        *if_bad,
    )


@kernel(T=WORDS)
def gather_items_kernel(
    x: Ptr[T],
    indices: Indices,
    out: Ptr[T],
    layout: Layout,
    extent: int,
    stride: int,
    fill: Ptr[T],
    first_bad: FirstBad,
) -> None:
    """Exactly one of `fill` and `first_bad` is null, which decides what a bad index does."""
    wanted, items = local(np.int64, per_chunk(x)), local(x, per_chunk(x))
    filler = fill[0] if address_of(fill) else 0
    for chunk in steps(grid_thread(), layout.chunks, grid_threads()):
        count, in_x, in_indices, in_out, _ = locate(layout, chunk)
        load_chunk(wanted, indices + in_indices, layout.last.b, count, x)
        bad = count
        for i in range(per_chunk(x)):
            at, items[i] = resolve(wanted[i], extent), filler
            if at < 0:
                bad = min(bad, i)
            elif i < count:
                items[i] = x[in_x + i * layout.last.a + at * stride]
        if bad < count and address_of(first_bad):
            atomic_min(first_bad, in_out + bad)
        store_chunk(out + in_out, 1, count, items, x)
