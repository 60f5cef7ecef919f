"""The slow path of `score`, for the scores that the fast paths left infinite or NaN.

Such scores come from a row that is not finite, a sum that overflowed midway, or a cosine with a row that is
zero, tiny or huge. A finite row is scored again in float64, scaled so that nothing overflows.
"""

import math
from typing import Any

import numpy as np

from tensorsift_kernels.backend import EXTREME, RESCALE
from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.ops.score.common import COSINE, L2, Chunk, Queries, Scoring, not_finite
from tensorsift_kernels.cpu.runtime.kernel import forbid_inlining, inline, noinline
from tensorsift_kernels.cpu.simd.floats import wide, widen
from tensorsift_kernels.cpu.simd.vector import (
    address,
    lane,
    load,
    load_first,
    lowest_bit,
    poll,
    splat,
    to_bits,
)

_LANES = 8


@noinline
def rescore(chunk: Chunk, queries: Queries, scoring: Scoring, stop: Ptr[np.int64]) -> None:
    """Replace each of a chunk's scores that is not finite."""
    forbid_inlining()
    d = scoring.d
    for first in range(0, chunk.size, _LANES):
        non_finite = 0
        for query in range(queries.size):
            scores = queries.out + (query * scoring.pitch + first)
            non_finite |= not_finite(load_first(scores, _LANES, chunk.size - first))
        while non_finite and not poll(stop):
            at = first + lowest_bit(non_finite)
            non_finite &= non_finite - 1
            row = chunk.table + (chunk.listed[at] if address(chunk.listed) else at) * d
            is_finite, is_zero = _classify(row, d)
            for query in range(queries.size):
                score = queries.out + (query * scoring.pitch + at)
                if math.isfinite(score[0]):
                    continue
                if scoring.metric == L2:  # A sum of squares overflows only if its true value does.
                    score[0] = math.inf
                elif not is_finite:
                    score[0] = -math.inf
                else:
                    score[0] = (
                        0 if is_zero else _score_in_float64(row, queries.items + query * d, d, scoring.metric)
                    )
                    score[0] += 0  # Rounding can give -0.0.


@inline
def _classify(row: Ptr[Any], d: int) -> tuple[bool, bool]:
    """Whether a row is finite, and whether it is zero.

    This is the hot loop for tables with many zero rows.
    """
    zeros = splat(wide(row), _LANES, 0)
    differences, nonzero = zeros, zeros != 0
    for at in range(0, d, _LANES):
        items = widen(load(row + at, _LANES) if at + _LANES <= d else load_first(row + at, _LANES, d - at))
        differences += items - items
        nonzero |= items != 0
    return not_finite(differences) == 0, to_bits(nonzero) == 0


@inline
def _score_in_float64(row: Ptr[Any], query: Ptr[Any], d: int, metric: int) -> float:
    row_scale, query_scale = _scale_for(row, d), _scale_for(query, d)
    dot = row_square = query_square = 0.0
    for at in range(d):
        x, y = _item(row, at) * row_scale, _item(query, at) * query_scale
        dot, row_square, query_square = dot + x * y, row_square + x * x, query_square + y * y
    if metric != COSINE:
        return dot / row_scale / query_scale
    return min(max(dot / (math.sqrt(row_square) * math.sqrt(query_square)), -1.0), 1.0) if dot else 0.0


@inline
def _scale_for(vector: Ptr[Any], d: int) -> float:
    largest = 0.0
    for at in range(d):
        largest = max(largest, abs(_item(vector, at)))
    return 1 / RESCALE if largest > EXTREME else RESCALE if largest < 1 / EXTREME else 1.0


@inline
def _item(vector: Ptr[Any], at: int) -> float:
    return np.float64(lane(widen(load(vector + at, 1)), 0))
