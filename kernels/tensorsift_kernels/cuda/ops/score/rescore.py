"""The slow path of `score`, for the scores that the fast path left infinite or NaN.

Such a score comes from a row that is not finite, a partial sum that overflowed, or a cosine with a tiny or
huge row. A finite row is scored again in float64, scaled so that nothing overflows.
"""

import math
from typing import Any

import numpy as np

from tensorsift_kernels.backend import EXTREME, RESCALE, Metric
from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cuda.primitives.intrinsics import as_type_of, divide, fma, square_root, widen
from tensorsift_kernels.cuda.runtime.kernel import inline

_COSINE, _L2 = int(Metric.COSINE), int(Metric.L2)


@inline
def rescored(row: Ptr[Any], query: Ptr[Any], d: int, metric: int) -> Any:
    """One score, in the type of the query."""
    score = math.inf  # A sum of squares overflows only if its true value does.
    if metric != _L2:
        row_scale = _scale(row, d)
        score = _exact(row, row_scale, query, d, metric) if row_scale else -math.inf
    return as_type_of(query[0], score) + as_type_of(query[0], 0)  # Rounding can give -0.0.


@inline
def _exact(row: Ptr[Any], row_scale: float, query: Ptr[Any], d: int, metric: int) -> Any:
    query_scale, dot, row_square, query_square = _scale(query, d), 0.0, 0.0, 0.0
    for at in range(d):
        x, y = np.float64(widen(row[at])) * row_scale, np.float64(query[at]) * query_scale
        dot, row_square, query_square = fma(x, y, dot), fma(x, x, row_square), fma(y, y, query_square)
    if metric != _COSINE:
        return dot * _inverse(row_scale) * _inverse(query_scale)
    ratio = divide(dot, square_root(row_square) * square_root(query_square)) if dot else 0.0
    return 1.0 if ratio > 1 else -1.0 if ratio < -1 else ratio


@inline
def _scale(vector: Ptr[Any], d: int) -> float:
    """The factor that keeps a vector's squares within float64, or 0 if the vector is not finite."""
    is_huge, is_tiny = False, True
    for at in range(d):
        item = np.float64(widen(vector[at]))
        if item - item != 0:
            return 0.0
        is_huge |= not -EXTREME <= item <= EXTREME
        is_tiny &= bool(-1 / EXTREME < item < 1 / EXTREME)
    return 1 / RESCALE if is_huge else RESCALE if is_tiny else 1.0


@inline
def _inverse(scale: float) -> float:
    return 1 / RESCALE if scale > 1 else RESCALE if scale < 1 else 1.0
