"""`match`: tests each element against a `KeyRange`."""

from tensorsift_kernels.backend import KeyRange
from tensorsift_kernels.compiler.signature import WORDS, Ptr, T
from tensorsift_kernels.cuda.primitives.dtypes import (
    Bools,
    KeyTest,
    key_test,
    passes,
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
from tensorsift_kernels.view import View


def match(gpu: Gpu, launch: Launch, x: View, test: KeyRange, out: View) -> None:
    run_elementwise(gpu, launch, _match[word_type(x)], (x, out), key_test(x.dtype, test))


@kernel(T=WORDS)
def _match(x: Ptr[T], out: Bools, layout: Layout, test: KeyTest) -> None:
    items, results = local(x, per_chunk(x)), local(out, per_chunk(x))
    for chunk in steps(grid_thread(), layout.chunks, grid_threads()):
        count, in_x, in_out, _, _ = locate(layout, chunk)
        load_chunk(items, x + in_x, 1, count, x)
        for i in range(per_chunk(x)):
            results[i] = passes(items[i], test, x)
        store_chunk(out + in_out, 1, count, results, x)
