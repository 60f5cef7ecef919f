"""`score_listed`: each query against rows of its own, by the kernel of `score`, and so with its bits."""

import ctypes

import numpy as np

from tensorsift_kernels.backend import Metric
from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.ops.indices import Indices, resolve
from tensorsift_kernels.cpu.ops.score.common import Scoring
from tensorsift_kernels.cpu.ops.score.dispatch import score_rows, scoring_for
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import invoke, kernel, unpack
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.floats import float_type
from tensorsift_kernels.cpu.simd.scalar import null, zero
from tensorsift_kernels.cpu.simd.vector import LINE_BYTES, address, stack
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View

LISTED_ROWS = 512


def score_listed(
    cpu: Cpu, launch: Launch, table: View, rows: View | None, queries: View, metric: Metric, out: View
) -> None:
    if not out.size:
        return
    (n, d), m = table.shape, out.shape[1]
    scorer, row_bytes = cpu.load(score_rows, launch, float_type(table.dtype)), d * table.dtype.size
    scoring, stop = scoring_for(cpu, table, metric, 1, m), ctypes.byref(launch.stop)
    args = scorer, table, rows, queries, out, n, m, row_bytes, out.dtype.size, scoring, stop
    traffic = out.size * (row_bytes + LINE_BYTES)
    parallel_for(cpu, launch, cpu.load(_score_listed, launch), args, out.size, traffic, LINE_BYTES)


@kernel()
def _score_listed(
    work: Work,
    scorer: Ptr[np.uint8],
    table: Ptr[np.uint8],
    rows: Indices,
    queries: Ptr[np.uint8],
    out: Ptr[np.uint8],
    n: int,
    m: int,
    row_bytes: int,
    score_bytes: int,
    scoring_table: Ptr[np.int64],
    stop: Ptr[np.int64],
) -> None:
    """Call `scorer`, a loaded `score_rows`, on batches of a query's rows. The unit of work is a score."""
    scoring, resolved = unpack(scoring_table, Scoring), stack(rows, LISTED_ROWS)
    for start, end in parts(work):
        at = start
        while at < end:
            query, first = divmod(at, m)
            count, source, listed = min(m - first, end - at), table + at * row_bytes, null(rows)
            if address(rows):
                count, source, listed = min(count, LISTED_ROWS, scoring.chunk), table, resolved
                for i in range(count):
                    resolved[i] = resolve(rows[at + i], n)[0]
            own, scores = queries + query * scoring.d * score_bytes, out + at * score_bytes
            invoke(scorer, (source, listed, count, own, zero() + 1, scores, scoring_table, stop))
            at += count
