"""Tests elements against a `KeyRange`, into a bitmap for compaction."""

from typing import NamedTuple

import numpy as np

from tensorsift_kernels.backend import KeyRange
from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS, Ptr, T
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, kernel
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.vector import (
    Vec,
    item_bytes,
    load,
    popcount,
    recast,
    splat,
    stack,
    store,
    to_bits,
)
from tensorsift_kernels.cpu.strided.memcpy import copy_run
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import INT64, DType, View

WORD_BITS = 64
SECTION_WORDS = 16
SECTION_ITEMS = SECTION_WORDS * WORD_BITS
# A part is read as several interleaved streams, in short bursts: one stream keeps too few loads in flight.
STREAMS, BURST_WORDS = 4, 2

#: A `KeyRange` in the form that vector units can test: `(x ^ (sign(x) & flip)) - low <= span`, all signed.
Bounds = tuple[int, int, int]


class Bitmap(NamedTuple):
    """One bit for each element, padded with zeros to whole sections, then each section's count of ones."""

    words: View
    sections: int
    total: int  #: The count of ones.


def bounds_of(dtype: DType, test: KeyRange) -> Bounds:
    """The `Bounds` of a test. Offsetting both sides by half the range makes the comparison signed."""
    half = dtype.magnitude_mask + 1
    return half - 1 if dtype.is_float else 0, test.low - half, test.span - half


@inline
def outside_range(x: Ptr[T], bounds: Bounds) -> Vec:
    """Whether each of `WORD_BITS` elements lies outside the range."""
    flip, low, span = bounds
    items = load(x, WORD_BITS)
    return (items ^ (items >> 8 * item_bytes(x) - 1 & flip)) - low > span


@inline
def _pad_tail(x: Ptr[T], count: int, buffer: Ptr[T]) -> Ptr[T]:
    """Copy the last `count` elements to `buffer`, padded with zeros to `WORD_BITS`."""
    store(buffer, splat(x, WORD_BITS, 0))
    copy_run(recast(buffer, np.int8), recast(x, np.int8), count * item_bytes(x), False)
    return buffer


@inline
def section_counts(words: Ptr[np.int64], size: int) -> Ptr[np.int64]:
    """The counts that follow the bits of `size` elements."""
    return words + -(-size // SECTION_ITEMS) * SECTION_WORDS


@inline
def _fill_words(
    x: Ptr[T], position: tuple[int, int], bounds: Bounds, invert: int, words: Ptr[np.int64], buffer: Ptr[T]
) -> int:
    """Fill `BURST_WORDS` words, and count their ones. `position` is the first word and the tensor's size."""
    (first, size), count = position, 0
    for word in range(first, first + BURST_WORDS):
        at, bits = word * WORD_BITS, 0
        if at + WORD_BITS <= size:
            bits = to_bits(outside_range(x + at, bounds)) ^ invert
        elif at < size:
            bits = to_bits(outside_range(_pad_tail(x + at, size - at, buffer), bounds)) ^ invert
            bits &= (1 << size - at) - 1
        words[word] = bits
        count += popcount(bits)
    return count


@kernel(T=WORDS)
def _fill_bitmap(
    work: Work, x: Ptr[T], size: int, flip: int, low: int, span: int, outside: bool, words: Ptr[np.int64]
) -> int:
    """Fill sections of a bitmap, and return how many ones they hold."""
    bounds, buffer, counts = (flip, low, span), stack(x, WORD_BITS), section_counts(words, size)
    invert, total = 0 if outside else -1, 0
    for start, stop in parts(work):
        stream_sections = -((start - stop) // STREAMS)
        for section in range(start, stop):
            counts[section] = 0
        for first in range(start * SECTION_WORDS, (start + stream_sections) * SECTION_WORDS, BURST_WORDS):
            word = first
            while word < stop * SECTION_WORDS:
                count = _fill_words(x, (word, size), bounds, invert, words, buffer)
                counts[word // SECTION_WORDS] += count
                word, total = word + stream_sections * SECTION_WORDS, total + count
    return total


def build_bitmap(cpu: Cpu, launch: Launch, x: View, test: KeyRange) -> Bitmap:
    """A bitmap of the elements that pass `test`."""
    sections = -(-x.size // SECTION_ITEMS)
    words = launch.alloc.empty(INT64, (sections * (SECTION_WORDS + 1),))
    function = cpu.load(_fill_bitmap, launch, WORD_OF_SIZE[x.dtype.size])
    args = x, x.size, *bounds_of(x.dtype, test), test.outside, words
    return Bitmap(words, sections, sum(parallel_for(cpu, launch, function, args, sections, x.nbytes)))
