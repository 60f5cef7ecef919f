"""`match`."""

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
from tensorsift_kernels.cuda.primitives.strided import Layout, fetch, locate, put, run_elementwise
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View


def match(gpu: Gpu, launch: Launch, x: View, test: KeyRange, out: View) -> None:
    run_elementwise(gpu, launch, _match[word_type(x)], (x, out), key_test(x.dtype, test))


@kernel(T=WORDS)
def _match(x: Ptr[T], out: Bools, layout: Layout, test: KeyTest) -> None:
    held, verdicts = local(x, per_chunk(x)), local(out, per_chunk(x))
    for run in steps(grid_thread(), layout.runs, grid_threads()):
        count, in_x, in_out, _, _ = locate(layout, run)
        fetch(held, x + in_x, 1, count, x)
        for i in range(per_chunk(x)):
            verdicts[i] = passes(held[i], test, x)
        put(out + in_out, 1, count, verdicts, x)
