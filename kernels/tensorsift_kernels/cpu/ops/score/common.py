"""Definitions shared by the row-major and transposed kernels, so that both give a score the same bits.

The order of a row's sum depends only on the row's length. Items go round-robin to `ACCUMULATORS` running
sums, which are then added pairwise. The items of a last, partial round go to the last accumulators. A row
with fewer items than accumulators is summed from left to right.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels.backend import LONGEST_ROW, SHORTEST_ROW, Metric
from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.runtime.kernel import inline
from tensorsift_kernels.cpu.simd.vector import Vec, select, to_bits

ACCUMULATORS = 8  # This fixes the order of summation, so it must not follow the host's vector width.
PASS_QUERIES = 32  #: Queries in one pass over a chunk. They stay in the first-level cache.
COSINE, L2 = int(Metric.COSINE), int(Metric.L2)


class Scoring(NamedTuple):
    """The parameters of `score_rows`."""

    d: int
    metric: int
    chunk: int  #: The number of rows scored at once, in whole blocks.
    pitch: int  #: The distance from one query's scores to the next.
    transposed_from: int  #: Minimum batch for the transposed kernel.


class Chunk(NamedTuple):
    """The rows that are scored at once."""

    table: Ptr[Any]
    listed: Ptr[np.int64]  #: Their indices in `table`, or null for its first `size` rows.
    size: int


class Queries(NamedTuple):
    """The queries of one pass, and where their scores go."""

    items: Ptr[Any]
    size: int
    lengths: Ptr[Any]  #: Set only for cosines.
    out: Ptr[Any]


@inline
def lengths_or_nan(lengths: Vec) -> Vec:
    """Rows' lengths, with NaN for those outside the accurate range. Their cosines are then NaN too."""
    return select((lengths >= SHORTEST_ROW) & (lengths <= LONGEST_ROW), lengths, math.nan)


@inline
def cosines(dots: Vec, lengths: Vec, query_length: float) -> Vec:
    """Cosines from dot products, clamped to [-1, 1]. A zero query has zero products, so any length works."""
    ratios = dots / (lengths * query_length if query_length else lengths)
    return select(ratios > 1, 1, select(ratios < -1, -1, ratios))


@inline
def unsigned_zeros(scores: Vec) -> Vec:
    """Turn -0.0 into 0.0, because `search` cannot recover the sign of a zero from its key."""
    return scores + 0


@inline
def not_finite(scores: Vec) -> int:
    """A bit for each score that is infinite or NaN, which `rescore` must check."""
    return int(to_bits(scores - scores != 0))
