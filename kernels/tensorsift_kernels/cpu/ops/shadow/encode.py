"""`encode_shadow`. It measures in float64, where no float32's square overflows or underflows."""

import math
from typing import Any

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, kernel
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.floats import multiply_add, sum_lanes, widen
from tensorsift_kernels.cpu.simd.prefetch import read_ahead
from tensorsift_kernels.cpu.simd.vector import (
    Vec,
    address,
    convert,
    lane,
    largest_lane,
    load,
    load_first,
    maximum,
    recast,
    reinterpret,
    signed,
    splat,
)
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.shadow import (
    ALONG_CENTRE,
    BLOCK_ROWS,
    FACT_WORDS,
    GREATEST_SQUARE,
    INVERSE_LENGTH,
    LEAST_SCALE,
    LEAST_SQUARE,
    NORM,
    SCALES,
    Shadow,
)
from tensorsift_kernels.view import Kind, View

_LANES = 8
_ROUNDER = 1.5 * 2.0**52 + 128  # Adding it rounds a number, and leaves that plus 128 in the lowest byte.
_NAN, _MINUS_INFINITY, _LAST_PLACE = 0x7FC0 << 16, 0xFF80 << 16, 1 << 16  # bfloat16s, in the top of a word.
_FLOAT32, _FLOAT16, _BFLOAT16 = range(3)


def encode_shadow(cpu: Cpu, launch: Launch, table: View, rows: View | range, shadow: Shadow) -> None:
    if (blocks := shadow.blocks()) is None:
        return
    listed, first, count = (None, rows.start, len(rows)) if isinstance(rows, range) else (rows, 0, rows.size)
    d, size = table.shape[1], table.dtype.size
    kind = _FLOAT32 if size == 4 else _BFLOAT16 if table.dtype.kind is Kind.BFLOAT else _FLOAT16
    args = table, kind, d, listed, first, shadow.centre, blocks, blocks.shape[1]
    parallel_for(cpu, launch, cpu.load(encode, launch), args, count, count * (8 * d + 256), BLOCK_ROWS)


@kernel()
def encode(
    work: Work,
    table: Ptr[np.uint8],
    kind: int,
    d: int,
    listed: Ptr[np.int64],
    first: int,
    centre: Ptr[np.float64],
    blocks: Ptr[np.int32],
    block_words: int,
) -> None:
    """Encode the `listed` rows, or if that is null, those from `first`."""
    row_bytes = d * (4 if kind == _FLOAT32 else 2)
    for start, stop in parts(work):
        for at in range(start, stop):
            row = listed[at] if address(listed) else first + at
            x, out = table + row * row_bytes, blocks + (row // BLOCK_ROWS * block_words + row % BLOCK_ROWS)
            read_ahead(x, row_bytes)
            _encode_row((x, kind, d), centre, out, out + (block_words - FACT_WORDS))


@inline
def _encode_row(
    row: tuple[Ptr[np.uint8], int, int], centre: Ptr[np.float64], codes: Ptr[np.int32], facts: Ptr[np.int32]
) -> None:
    """The codes past the row's width are left as they are, since a query has zeros there."""
    x_squares = y_squares = along = e_squares = splat(centre, _LANES, 0)
    d, top = row[2], splat(np.int32, _LANES, 0)
    for at in range(0, d, _LANES):
        x, c = _read(row, at), _some(centre + at, d - at)
        y = x - c
        x_squares, y_squares = multiply_add(x, x, x_squares), multiply_add(y, y, y_squares)
        along, top = multiply_add(c, y, along), maximum(top, signed(convert(y, np.float32)) & 0x7FFF_FFFF)
    square, floats = sum_lanes(x_squares), recast(facts, np.float32)
    if not (square == 0 or LEAST_SQUARE <= square <= GREATEST_SQUARE):
        facts[SCALES * BLOCK_ROWS] = _NAN if math.isfinite(square) else _MINUS_INFINITY
        floats[NORM * BLOCK_ROWS] = floats[ALONG_CENTRE * BLOCK_ROWS] = 0
        floats[INVERSE_LENGTH * BLOCK_ROWS] = 1
        return
    scale_bits = _rounded_up(max(_as_float(largest_lane(top)) / 127, LEAST_SCALE))
    scale = _as_float(scale_bits)
    for at in range(0, d, _LANES):
        y = _read(row, at) - _some(centre + at, d - at)
        rounded = y * (1 / scale) + _ROUNDER
        left = y - (rounded - _ROUNDER) * scale
        e_squares, words = multiply_add(left, left, e_squares), reinterpret(_low_bytes(rounded), codes)
        codes[at // 4 * BLOCK_ROWS], codes[(at // 4 + 1) * BLOCK_ROWS] = lane(words, 0), lane(words, 1)
    facts[SCALES * BLOCK_ROWS] = _rounded_up(math.sqrt(sum_lanes(e_squares))) | scale_bits >> 16
    floats[NORM * BLOCK_ROWS] = math.sqrt(sum_lanes(y_squares))
    floats[ALONG_CENTRE * BLOCK_ROWS] = sum_lanes(along)
    floats[INVERSE_LENGTH * BLOCK_ROWS] = 1 / math.sqrt(square) if square else 0


@inline
def _read(row: tuple[Ptr[np.uint8], int, int], at: int) -> Vec:
    x, kind, d = row
    if kind == _FLOAT32:
        return convert(_some(recast(x, np.float32) + at, d - at), np.float64)
    halves = _some(recast(x, np.uint16) + at, d - at)
    return convert(widen(halves) if kind == _FLOAT16 else widen(signed(halves)), np.float64)


@inline
def _some(x: Ptr[Any], count: int) -> Vec:
    """A vector of up to `count` items, and then zeros."""
    return load(x, _LANES) if count >= _LANES else load_first(x, _LANES, count)


@inline
def _low_bytes(x: Vec) -> Vec:
    return convert(signed(x), np.int8)


@inline
def _rounded_up(number: float) -> int:
    """The float32 bits of a bfloat16 that is above this number, which is not negative."""
    bits: int = lane(signed(splat(np.float32, 1, number)), 0) + _LAST_PLACE & -_LAST_PLACE
    return bits


@inline
def _as_float(bits: int) -> float:
    return np.float64(lane(reinterpret(splat(np.int32, 1, bits), np.float32), 0))
