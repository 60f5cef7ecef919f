"""`gather_ragged`. A thread bisects for the run of 16 bytes of the output, and copies them."""

from tensorsift_kernels.compiler.signature import WORDS, Ptr, T
from tensorsift_kernels.cuda.ops.indices import Indices
from tensorsift_kernels.cuda.primitives.dtypes import word_type
from tensorsift_kernels.cuda.primitives.intrinsics import (
    CHUNK_BYTES,
    grid_thread,
    grid_threads,
    local,
    per_chunk,
    steps,
)
from tensorsift_kernels.cuda.primitives.strided import load_chunk, store_chunk
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View


def gather_ragged(gpu: Gpu, launch: Launch, x: View, starts: View, ends: View, out: View) -> None:
    blocks = gpu.blocks_for(-(-out.nbytes // CHUNK_BYTES))
    gpu.run(launch, _copy_runs[word_type(x)], blocks, x, x.shape[1], starts, ends, starts.size, out, out.size)


@kernel(T=WORDS)
def _copy_runs(
    x: Ptr[T], inner: int, starts: Indices, ends: Indices, runs: int, out: Ptr[T], size: int
) -> None:
    per = per_chunk(x)
    items = local(x, per)
    for at in steps(grid_thread() * per, size, grid_threads() * per):
        stop = min(at + per, size)
        while at < stop:  # More than once if a run ends within the chunk.
            run, last = 0, runs - 1
            while run < last:
                middle = run + last >> 1
                run, last = (middle + 1, last) if ends[middle] * inner <= at else (run, middle)
            count, before = min(ends[run] * inner, stop) - at, ends[run - 1] if run else 0
            load_chunk(items, x + ((starts[run] - before) * inner + at), 1, count, x)
            store_chunk(out + at, 1, count, items, x)
            at += count
