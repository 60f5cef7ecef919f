"""An upper bound on a row's float32 score, from its shadow. An L2 distance is negated, so greater is better.

A query `q` becomes `p`, about `t * codes`. For a dot product or a cosine, `p = q - a c` with
`a = q·c / c·c`, and for L2, `p = 2 (q - c)`. With the residuals `e = |y - s codes|` and `f = |p - t codes|`:

    q·x       = p·y + a (c·y) + q·c
    cosine    = (q / |q|)·x / |x|
    -|x - q|² = p·y - |y|² - |q - c|²
    p·y       ≤ s t (codes · codes) + (|p| + f) e + f |y|        by Cauchy-Schwarz

The bound is rigorous, and not just probable:

- The product of the codes is exact, and `e` and `f` are measured in float64 from the codes that are used.
- It bounds the score that `score` computes, and not only the true one. Let `u` be 2**-24, and `M` be
  `|q| (|y| + |c|)`, or for L2, `2 (|y|² + |q - c|²)`. That score is off by at most `(d / 4 + 12) u M`, and
  the bound's own float32 arithmetic by `80 u M`. It adds `(d / 4 + 128) u M`, and 1e-30 for underflow.
- A row of an extreme length has a NaN for `e`, and so is always scored. One that is not finite has -inf.
- Rounding is monotonic, so the bound of a boosted score is the bound, boosted by the same operations.
"""

import math

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.ops.score.common import COSINE, L2
from tensorsift_kernels.cpu.runtime.kernel import inline, routine
from tensorsift_kernels.cpu.simd.byte_products import least_unit, quantise
from tensorsift_kernels.cpu.simd.floats import multiply_add
from tensorsift_kernels.cpu.simd.vector import Vec, convert, load, recast, reinterpret, splat, stack
from tensorsift_kernels.shadow import (
    ALONG_CENTRE,
    BLOCK_ROWS,
    GREATEST_SQUARE,
    GROUP_COLUMNS,
    INVERSE_LENGTH,
    LEAST_SCALE,
    LEAST_SQUARE,
    NORM,
    SCALES,
)

#: A query's *factors* are words: a float32 for each of a row's five terms, and then these. The offset is an
#: int32, which takes the 128s of a row's codes out of the product.
OFFSET, FLOOR = 5, 6
FACTOR_WORDS = 8
_UNDERFLOW = 1e-30

#: A query, the centre, their width, and the multiple of each that makes `p`.
_Parts = tuple[Ptr[np.float32], Ptr[np.float64], int, float, float]


@routine
def encode_query(
    query: Ptr[np.float32],
    centre: Ptr[np.float64],
    d: int,
    metric: int,
    factors: Ptr[np.float32],
    codes: Ptr[np.int32],
    pitch: int,
) -> bool:
    """Returns False if the query's length rules out a bound. Its groups of codes are `pitch` apart."""
    square = dot = centre_square = 0.0
    for at in range(d):
        item = np.float64(query[at])
        square, dot, centre_square = (
            square + item**2,
            dot + item * centre[at],
            centre_square + centre[at] ** 2,
        )
    if square > GREATEST_SQUARE or (square < LEAST_SQUARE and metric != L2):
        return False
    weight = 2.0 if metric == L2 else 1 / math.sqrt(square) if metric == COSINE else 1.0
    along = 2.0 if metric == L2 else weight * dot / max(centre_square, LEAST_SQUARE)
    length, residual = _quantise((query, centre, d, weight, along), factors, codes, pitch)
    rounding = (d / 4 + 128) * 2.0**-24
    margin = rounding * weight * math.sqrt(square)
    factors[1], factors[FLOOR] = length + residual, -math.inf
    if metric == L2:
        factors[2], factors[3] = residual, 2 * rounding - 1
        factors[4] = (2 * rounding - 1) * (length / 2) ** 2 + _UNDERFLOW
    else:
        factors[2], factors[3] = residual + margin, along
        factors[4] = weight * dot + margin * math.sqrt(centre_square) + _UNDERFLOW
    return True


@inline
def _quantise(
    parts: _Parts, factors: Ptr[np.float32], codes: Ptr[np.int32], pitch: int
) -> tuple[float, float]:
    """Set `t`, the offset and the codes, and return `|p|` and `f`."""
    p, multiples, least = stack(np.float64, GROUP_COLUMNS), stack(np.float64, GROUP_COLUMNS), LEAST_SCALE
    for first in range(0, parts[2], GROUP_COLUMNS):
        _group_of_p(parts, first, p)
        least = max(least, least_unit(p))
    factors[0] = least * (1 + 2.0**-20)  # It must not round down.
    scale, square, residual_square, total = np.float64(factors[0]), 0.0, 0.0, 0.0
    for first in range(0, parts[2], GROUP_COLUMNS):
        _group_of_p(parts, first, p)
        quantise(p, scale, codes + first // GROUP_COLUMNS * pitch, multiples)
        for at in range(GROUP_COLUMNS):
            square, total = square + p[at] ** 2, total + multiples[at]
            residual_square += (p[at] - scale * multiples[at]) ** 2
    recast(factors, np.int32)[OFFSET] = -128 * np.int64(total)  # It may wrap, as the sums that it starts do.
    return math.sqrt(square), math.sqrt(residual_square)


@inline
def _group_of_p(parts: _Parts, first: int, p: Ptr[np.float64]) -> None:
    query, centre, d, weight, along = parts
    for at in range(GROUP_COLUMNS):
        p[at] = weight * query[first + at] - along * centre[first + at] if first + at < d else 0


@inline
def row_terms(facts: Ptr[np.int32], metric: int) -> tuple[Vec, Vec, Vec, Vec, Vec]:
    """The terms of a block's rows, from its lines of facts."""
    floats, scales = recast(facts, np.float32), load(facts + SCALES * BLOCK_ROWS, BLOCK_ROWS)
    scale, residual = reinterpret(scales << 16, floats), reinterpret(scales & -1 << 16, floats)
    norm, weight = load(floats + NORM * BLOCK_ROWS, BLOCK_ROWS), splat(floats, BLOCK_ROWS, 1)
    base = norm * norm if metric == L2 else load(floats + ALONG_CENTRE * BLOCK_ROWS, BLOCK_ROWS)
    if metric == COSINE:
        weight = load(floats + INVERSE_LENGTH * BLOCK_ROWS, BLOCK_ROWS)
    return scale * weight, residual * weight, norm * weight, base * weight, weight


@inline
def bounds_of(products: Vec, terms: tuple[Vec, Vec, Vec, Vec, Vec], factors: Ptr[np.float32]) -> Vec:
    """A block's bounds for one query, from the products of their codes."""
    bounds = convert(products, np.float32) * factors[0] * terms[0]
    bounds = multiply_add(splat(factors, BLOCK_ROWS, factors[1]), terms[1], bounds)
    bounds = multiply_add(splat(factors, BLOCK_ROWS, factors[2]), terms[2], bounds)
    bounds = multiply_add(splat(factors, BLOCK_ROWS, factors[3]), terms[3], bounds)
    return multiply_add(splat(factors, BLOCK_ROWS, factors[4]), terms[4], bounds)
