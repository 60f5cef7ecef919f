"""`gather_ragged`. The unit of work is a byte of the output, so that threads can share even one run."""

from tensorsift_kernels.cpu.ops.indices import Indices
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import kernel
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.prefetch import prefetch_far
from tensorsift_kernels.cpu.simd.vector import LINE_BYTES
from tensorsift_kernels.cpu.strided.memcpy import Bytes, copy_run
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View

AHEAD_RUNS = 16


def gather_ragged(cpu: Cpu, launch: Launch, x: View, starts: View, ends: View, out: View) -> None:
    args = x, x.shape[1] * x.dtype.size, starts, ends, starts.size, out
    traffic = 2 * out.nbytes + starts.size * LINE_BYTES if out.size else 0
    parallel_for(cpu, launch, cpu.load(_copy_runs, launch), args, out.nbytes, traffic, LINE_BYTES)


@kernel()
def _copy_runs(
    work: Work, x: Bytes, row_bytes: int, starts: Indices, ends: Indices, runs: int, out: Bytes
) -> None:
    for start, stop in parts(work):
        run, last = 0, runs - 1
        while run < last:  # Bisect for the first run that ends after `start`.
            middle = run + last >> 1
            run, last = (middle + 1, last) if ends[middle] * row_bytes <= start else (run, middle)
        at, begin = start, ends[run - 1] * row_bytes if run else 0
        while at < stop:
            later = x + starts[min(run + AHEAD_RUNS, runs - 1)] * row_bytes
            prefetch_far(later)
            prefetch_far(later + LINE_BYTES)
            end = min(ends[run] * row_bytes, stop)
            copy_run(out + at, x + (starts[run] * row_bytes + at - begin), end - at, False)
            at, begin, run = end, end, run + 1
