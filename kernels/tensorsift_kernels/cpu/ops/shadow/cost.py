"""Estimates that choose between a shadow and the float scan, in nanoseconds of one AVX2 core.

Only their ratios matter. Wider vectors speed both scans alike.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorsift_kernels.backend import Metric
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.query_groups import QueryGroup, union_density
from tensorsift_kernels.shadow import BLOCK_ROWS, shape_for
from tensorsift_kernels.view import View

_BYTES = 15  # What a core reads in a nanosecond,
_FLOAT_ITEMS, _CODES = 29, 92  # and how many products it adds.
_SCATTERED = 2.3  # A row that a mask picks out takes this many times as long to read.
_SURVIVOR = 250  # The cost of scoring one, apart from reading it. That includes the queue and the heap.


class Estimate(NamedTuple):
    """Both count rows that are scored in float, over all the queries."""

    #: How many would make the shadow as slow as the float scan.
    affordable: float
    #: About how many there are if the rows are Gaussian.
    expected: float


def estimate(table: View, k: int, groups: Sequence[QueryGroup]) -> Estimate:
    (n, d), q, kept = table.shape, sum(group.size for group in groups), union_density(groups)
    row_bytes, shadow_bytes = d * table.dtype.size, 4 * shape_for(n, d)[1] / BLOCK_ROWS
    in_float = max(min(1, _SCATTERED * kept) * (row_bytes + 32) / _BYTES, kept * q * (d + 16) / _FLOAT_ITEMS)
    by_shadow = shadow_bytes * max(1 / _BYTES, q / _CODES)
    return Estimate(n * (in_float - by_shadow) / (_SURVIVOR + row_bytes / _BYTES), q * k * (6 + d / 100))


def shadow_is_faster(
    cpu: Cpu, table: View, k: int, metric: Metric, largest: bool, groups: Sequence[QueryGroup]
) -> bool:
    if largest == (metric is Metric.L2) or not all(0 < group.scale < math.inf for group in groups):
        return False
    affordable, expected = estimate(table, k, groups)
    return expected < affordable
