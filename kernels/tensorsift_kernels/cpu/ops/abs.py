"""`absolute`, computed on the bits of each element, so that one kernel serves every dtype of a size."""

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS, Ptr, T
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, kernel
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.vector import LINE_BYTES, Vec, fence, item_bytes, load, per_line, store
from tensorsift_kernels.cpu.strided.memcpy import store_line
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import Kind, View


def absolute(cpu: Cpu, launch: Launch, x: View, out: View) -> None:
    dtype = x.dtype
    negated, kept = -(dtype.kind is Kind.INT), dtype.magnitude_mask if dtype.is_float else -1
    streaming = out.nbytes >= cpu.stream_bytes and not out.address % LINE_BYTES
    if streaming:
        counters.count("cpu.abs.streaming")
    function = cpu.load(_absolute, launch, WORD_OF_SIZE[dtype.size])
    parallel_for(cpu, launch, function, (x, negated, kept, out, streaming), x.size, 2 * x.nbytes, LINE_BYTES)


@kernel(T=WORDS)
def _absolute(work: Work, x: Ptr[T], negated: int, kept: int, out: Ptr[T], streaming: bool) -> None:
    """Negate the negative words if `negated` is all ones, then clear the bits that are not `kept`."""
    lanes = per_line(x)
    for start, stop in parts(work):
        tail = stop - stop % lanes
        for i in range(start, tail, lanes):
            store_line(out + i, _magnitude(load(x + i, lanes), negated, kept), streaming)
        for i in range(tail, stop):
            store(out + i, _magnitude(load(x + i, 1), negated, kept))
    fence()


@inline
def _magnitude(words: Vec, negated: int, kept: int) -> Vec:
    sign = words >> 8 * item_bytes(words) - 1 & negated
    return (words ^ sign) - sign & kept
