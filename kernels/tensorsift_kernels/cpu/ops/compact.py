"""`cond_take` and `nonzero`.

A first pass reads the tested elements into a bitmap, which sizes the result. The second turns the bitmap into
batches of positions on the stack, and writes each batch out in whole cache lines. Coordinates are computed
from the positions, so the cost depends on how many elements pass and not on the shape.
"""

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.backend import KeyRange
from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS, Ptr, T
from tensorsift_kernels.cpu.ops.bitmap import (
    SECTION_ITEMS,
    SECTION_WORDS,
    WORD_BITS,
    build_bitmap,
    section_counts,
)
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, int64s, kernel, routine
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.floats import multiply_add
from tensorsift_kernels.cpu.simd.prefetch import prefetch_far, read_ahead
from tensorsift_kernels.cpu.simd.shuffle import compress, compress_lanes
from tensorsift_kernels.cpu.simd.vector import (
    LINE_BYTES,
    Vec,
    convert,
    fence,
    iota,
    load,
    lowest_bit,
    popcount,
    reinterpret,
    splat,
    stack,
    store,
    store_first,
)
from tensorsift_kernels.cpu.strided.memcpy import (
    carry_last_line,
    flush_batch,
    flush_span,
    line_offset,
    store_line,
)
from tensorsift_kernels.launch import Empty, Launch
from tensorsift_kernels.view import INT64, View

Words = Ptr[np.int64]
#: Flat indices, counted from the start of a part. A part covers at most `part_bytes` of the bitmap.
Positions = Ptr[np.int32]

SPARSE_COUNT = 48  # With at most this many ones in a section, a bit scan beats compressing every lane.
UNROLLED_BITS = 3  # This many of a word's ones are listed without a branch: a misprediction costs more.
# A dense section is processed in steps, and written in small batches. Otherwise stores to the stack would
# stall behind a long burst of streaming stores, and leave the memory bus idle.
STEP_WORDS = 4
BATCH_ITEMS = 64
# A batch of sparse values is longer, so that its prefetches complete before it is read.
PREFETCHED_ITEMS = 256
MARGIN = LINE_BYTES  # Spare items before a staging buffer, for `carry_last_line`, and after it, for overruns.
STAGE_ITEMS = MARGIN + PREFETCHED_ITEMS + SECTION_ITEMS + MARGIN
LANES = 8  # The int64s in a cache line.
ROUNDER = 1.5 * 2**52  # Adding this to a float64 leaves the nearest integer in the low bits.


@inline
def _list_sparse(words: Words, first: int, positions: Positions) -> None:
    for word in range(SECTION_WORDS):
        bits, base = words[word], first + word * WORD_BITS
        count = popcount(bits)
        for slot in range(UNROLLED_BITS):
            positions[slot] = base + lowest_bit(bits)
            bits &= bits - 1
        slot = UNROLLED_BITS
        while bits:
            positions[slot] = base + lowest_bit(bits)
            bits &= bits - 1
            slot += 1
        positions += count


@inline
def _pack(out: Ptr[T], items: Vec, bits: int) -> Ptr[T]:
    """Store the items whose bit is set, and return their end. Garbage may be written after it."""
    store(out, compress(items, bits))
    lanes = compress_lanes(out)
    kept: int = popcount(bits if lanes == WORD_BITS else bits & (1 << lanes) - 1)
    return out + kept


@inline
def _list_word(bits: int, first: int, positions: Positions) -> None:
    lanes = compress_lanes(positions)
    candidates = iota(positions, lanes) + first
    for shift in range(0, WORD_BITS, lanes):
        positions = _pack(positions, candidates + shift, bits >> shift)


@inline
def _list_dense(words: Words, first: int, positions: Positions) -> int:
    """List the positions of the ones in `STEP_WORDS` words, and return their count."""
    count = 0
    for word in range(STEP_WORDS):
        _list_word(words[word], first + word * WORD_BITS, positions + count)
        count += popcount(words[word])
    return count


@inline
def _take_dense(words: Words, x: Ptr[T], values: Ptr[T]) -> None:
    lanes = compress_lanes(x)
    for word in range(STEP_WORDS):
        bits, items = words[word], x + word * WORD_BITS
        read_ahead(items + SECTION_ITEMS, WORD_BITS)
        for shift in range(0, WORD_BITS, lanes):
            values = _pack(values, load(items + shift, lanes), bits >> shift)


@inline
def _quotients(positions: Vec, origin: int, divisor: int) -> Vec:
    """`ROUNDER + (origin + positions) // divisor`, by a multiplication.

    Shifted by half the divisor, less a half, a quotient rounds to its floor and is at least `0.5 / divisor`
    from a tie. The error is smaller than that for any index below 2**50.
    """
    centred = positions + (origin + 0.5 - divisor / 2)
    return multiply_add(centred, splat(positions, LANES, 1 / divisor), splat(positions, LANES, ROUNDER))


@inline
def _coordinates(positions: Positions, origin: int, stride: int, extent: int) -> Vec:
    """`(origin + position) // stride % extent` for a line of positions."""
    flat = convert(load(positions, LANES), np.float64)
    wraps = _quotients(flat, origin, stride * extent) - ROUNDER
    rounded = multiply_add(wraps, splat(flat, LANES, -extent), _quotients(flat, origin, stride))
    return reinterpret(rounded, np.int64) - reinterpret(splat(flat, LANES, ROUNDER), np.int64)


@routine
def _write_axis(
    out: Words, positions: Positions, span: tuple[int, int], axis: tuple[int, int, int], streaming: bool
) -> None:
    """Write one axis's coordinates for a span of a batch. `axis` is the origin, the stride and the extent."""
    (start, stop), (origin, stride, extent) = span, axis
    head = min(stop, start + -line_offset(out + start) % LANES)
    tail = stop - (stop - head) % LANES
    if start < head:
        store_first(out + start, _coordinates(positions + start, origin, stride, extent), head - start)
    for at in range(head, tail, LANES):
        store_line(out + at, _coordinates(positions + at, origin, stride, extent), streaming)
    if tail < stop:
        store_first(out + tail, _coordinates(positions + tail, origin, stride, extent), stop - tail)


@inline
def _sum(counts: Words, start: int, stop: int) -> int:
    total = 0
    for section in range(start, stop):
        total += counts[section]
    return total


@inline
def _take_listed(x: Ptr[T], positions: Positions, values: Ptr[T], start: int, stop: int) -> None:
    for slot in range(start, stop):
        values[slot] = x[positions[slot]]


@kernel(T=WORDS)
def _cond_take(
    work: Work, words: Words, x: Ptr[T], size: int, out: Ptr[T], indices: Words, streaming: bool
) -> None:
    """Write the values and indices of the bitmap's ones. The unit of work is a section.

    The values of sparse sections are only prefetched at first, and are read once the batch is full.
    """
    positions, values = stack(np.int32, STAGE_ITEMS) + MARGIN, stack(x, STAGE_ITEMS) + MARGIN
    counts, counted = section_counts(words, size), 0
    for start, stop in parts(work):
        skipped = _sum(counts, counted, start)
        out, indices, counted = out + skipped, indices + skipped, start
        origin = start * SECTION_ITEMS
        sent = staged = taken = 0
        at, end = origin, stop * SECTION_ITEMS
        while at < end:
            count, bits = counts[at // SECTION_ITEMS], words + at // WORD_BITS
            if count > SPARSE_COUNT and at | SECTION_ITEMS - 1 < size:
                _take_listed(x + origin, positions, values, taken, staged)
                _take_dense(bits, x + at, values + staged)
                staged += _list_dense(bits, at - origin, positions + staged)
                at, batch, taken = at + STEP_WORDS * WORD_BITS, BATCH_ITEMS, staged
            else:
                if count:
                    _list_sparse(bits, at - origin, positions + staged)
                for slot in range(staged, staged + count):
                    prefetch_far(x + origin + positions[slot])
                at, batch, staged = at + SECTION_ITEMS, PREFETCHED_ITEMS, staged + count
            final = at == end
            if staged >= batch or final:
                span = flush_span(indices, sent, staged, final)
                _write_axis(indices + sent, positions, span, (origin, 1, size), streaming)
                _take_listed(x + origin, positions, values, taken, staged)
                flush_batch(out, sent, values, staged, final, streaming)
                carry_last_line(positions, staged)
                sent, staged, taken = sent + staged, 0, 0
    fence()


def cond_take(
    cpu: Cpu, launch: Launch, x: View, tested: View, test: KeyRange, empty: Empty | None = None
) -> tuple[View, View]:
    words, sections, total = build_bitmap(cpu, launch, tested, test)
    empty = empty or launch.alloc.empty
    values, indices = empty(x.dtype, (total,)), empty(INT64, (total,))
    if total:
        written = values.nbytes + indices.nbytes
        traffic = words.nbytes + min(x.nbytes, total * LINE_BYTES) + written
        function = cpu.load(_cond_take, launch, WORD_OF_SIZE[x.dtype.size])
        streaming = written >= cpu.stream_bytes
        if streaming:
            counters.count("cpu.cond_take.streaming")
        args = words, x, x.size, values, indices, streaming
        parallel_for(cpu, launch, function, args, sections, traffic)
    return values, indices


@kernel()
def _nonzero(
    work: Work, words: Words, size: int, shape: Words, rank: int, out: Words, total: int, streaming: bool
) -> None:
    positions = stack(np.int32, STAGE_ITEMS) + MARGIN
    counts, counted = section_counts(words, size), 0
    for start, stop in parts(work):
        out, counted = out + _sum(counts, counted, start), start
        origin = start * SECTION_ITEMS
        sent = staged = 0
        at, end = origin, stop * SECTION_ITEMS
        while at < end:
            count, bits = counts[at // SECTION_ITEMS], words + at // WORD_BITS
            if count > SPARSE_COUNT:
                staged += _list_dense(bits, at - origin, positions + staged)
                at += STEP_WORDS * WORD_BITS
            else:
                if count:
                    _list_sparse(bits, at - origin, positions + staged)
                at, staged = at + SECTION_ITEMS, staged + count
            final = at == end
            if staged >= BATCH_ITEMS or final:
                stride = 1
                for axis in range(rank - 1, -1, -1):
                    row = out + axis * total
                    span = flush_span(row, sent, staged, final)
                    _write_axis(row + sent, positions, span, (origin, stride, shape[axis]), streaming)
                    stride *= shape[axis]
                carry_last_line(positions, staged)
                sent, staged = sent + staged, 0
    fence()


def nonzero(cpu: Cpu, launch: Launch, x: View, test: KeyRange, empty: Empty | None = None) -> View:
    words, sections, total = build_bitmap(cpu, launch, x, test)
    out = (empty or launch.alloc.empty)(INT64, (x.rank, total))
    if total:
        streaming = out.nbytes >= cpu.stream_bytes
        if streaming:
            counters.count("cpu.nonzero.streaming")
        args = words, x.size, int64s(x.shape), x.rank, out, total, streaming
        parallel_for(cpu, launch, cpu.load(_nonzero, launch), args, sections, words.nbytes + out.nbytes)
    return out
