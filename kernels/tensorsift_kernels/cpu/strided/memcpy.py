"""Copies and fills of *runs* of contiguous bytes, for kernels. None touches a byte outside its run.

With `streaming`, whole cache lines get non-temporal stores, and the kernel must end with a `fence`.
"""

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cpu.runtime.kernel import inline, routine
from tensorsift_kernels.cpu.simd.shuffle import first_lanes
from tensorsift_kernels.cpu.simd.vector import (
    LINE_BYTES,
    Vec,
    address,
    item_bytes,
    load,
    per_line,
    recast,
    reinterpret,
    splat,
    store,
    stream,
)

Bytes = Ptr[np.int8]


@inline
def line_offset(pointer: Ptr[T]) -> int:
    """A pointer's offset in its cache line, in items."""
    items: int = (address(pointer) & LINE_BYTES - 1) // item_bytes(pointer)
    return items


@inline
def store_line(out: Ptr[T], line: Vec, streaming: bool) -> None:
    if streaming:
        stream(out, line)
    else:
        store(out, line)


@inline
def _copy_ends(out: Bytes, x: Bytes, nbytes: int, width: int) -> None:
    head, tail = load(x, width), load(x + nbytes - width, width)
    store(out, head)
    store(out + nbytes - width, tail)


@inline
def copy_short(out: Bytes, x: Bytes, nbytes: int) -> None:
    """Copy up to a line, as two moves that may overlap."""
    if nbytes >= 16:
        if nbytes >= 32:
            _copy_ends(out, x, nbytes, 32)
        else:
            _copy_ends(out, x, nbytes, 16)
    elif nbytes >= 4:
        if nbytes >= 8:
            _copy_ends(out, x, nbytes, 8)
        else:
            _copy_ends(out, x, nbytes, 4)
    elif nbytes >= 2:
        _copy_ends(out, x, nbytes, 2)
    elif nbytes:
        out[0] = x[0]


@routine
def _stream_run(out: Bytes, x: Bytes, nbytes: int) -> None:
    head = -address(out) & LINE_BYTES - 1
    tail = nbytes - (nbytes - head) % LINE_BYTES
    copy_short(out, x, head)
    for at in range(head, tail, LINE_BYTES):
        stream(out + at, load(x + at, LINE_BYTES))
    copy_short(out + tail, x + tail, nbytes - tail)


@inline
def copy_run(out: Bytes, x: Bytes, nbytes: int, streaming: bool) -> None:
    if nbytes < LINE_BYTES:
        copy_short(out, x, nbytes)
    elif streaming:
        _stream_run(out, x, nbytes)
    else:
        last = nbytes - LINE_BYTES
        for at in range(0, last, LINE_BYTES):
            store(out + at, load(x + at, LINE_BYTES))
        store(out + last, load(x + last, LINE_BYTES))


@inline
def splat_line(x: Ptr[T]) -> Vec:
    """A line of bytes that repeats the item at `x`."""
    return reinterpret(splat(x, per_line(x), x[0]), np.int8)


@inline
def _fill_ends(out: Bytes, part: Vec, last: int) -> None:
    store(out, part)
    store(out + last, part)


@inline
def _fill_short(out: Bytes, line: Vec, nbytes: int) -> None:
    if nbytes >= 16:
        if nbytes >= 32:
            _fill_ends(out, first_lanes(line, 32), nbytes - 32)
        else:
            _fill_ends(out, first_lanes(line, 16), nbytes - 16)
    elif nbytes >= 4:
        if nbytes >= 8:
            _fill_ends(out, first_lanes(line, 8), nbytes - 8)
        else:
            _fill_ends(out, first_lanes(line, 4), nbytes - 4)
    elif nbytes >= 2:
        _fill_ends(out, first_lanes(line, 2), nbytes - 2)
    elif nbytes:
        store(out, first_lanes(line, 1))


@inline
def fill_run(out: Bytes, line: Vec, nbytes: int, streaming: bool) -> None:
    """Fill a run of whole items from the result of `splat_line`."""
    if nbytes < LINE_BYTES:
        _fill_short(out, line, nbytes)
    elif streaming:
        head = -address(out) & LINE_BYTES - 1
        tail = nbytes - (nbytes - head) % LINE_BYTES
        _fill_short(out, line, head)
        for at in range(head, tail, LINE_BYTES):
            stream(out + at, line)
        _fill_short(out + tail, line, nbytes - tail)
    else:
        for at in range(0, nbytes - LINE_BYTES, LINE_BYTES):
            store(out + at, line)
        store(out + nbytes - LINE_BYTES, line)


# A line that is streamed in two halves costs a read from memory. So a kernel that makes its output in uneven
# batches defers the unfinished line: each batch is staged just after the last line of the one before.


@inline
def flush_span(out: Ptr[T], sent: int, staged: int, final: bool) -> tuple[int, int]:
    """The range of items to write, counted from the start of a batch that belongs at `out + sent`."""
    start = -min(sent, line_offset(out + sent))
    return start, staged if final else max(start, staged - line_offset(out + sent + staged))


@inline
def carry_last_line(stage: Ptr[T], staged: int) -> None:
    """Move a batch's last line to the spare line before `stage`."""
    store(stage - per_line(stage), load(stage + staged - per_line(stage), per_line(stage)))


@inline
def flush_batch(out: Ptr[T], sent: int, stage: Ptr[T], staged: int, final: bool, streaming: bool) -> None:
    """Write a staged batch, after `sent` items of earlier ones."""
    start, stop = flush_span(out, sent, staged, final)
    nbytes = (stop - start) * item_bytes(out)
    copy_run(recast(out + sent + start, np.int8), recast(stage + start, np.int8), nbytes, streaming)
    carry_last_line(stage, staged)
