"""`search`: `topk` of `score`, in bounded memory.

The table is scored a *slab* of rows at a time, for a batch of queries. Each slab's scores are ranked together
with the best of the earlier slabs.
"""

import numpy as np
from numpy.typing import NDArray

from tensorsift_kernels.backend import Metric, SkippedRows
from tensorsift_kernels.cuda.ops.elementwise.interpreter import elementwise
from tensorsift_kernels.cuda.ops.gather import put_rows
from tensorsift_kernels.cuda.ops.score.dispatch import score
from tensorsift_kernels.cuda.ops.score.tiles import TILE_ROWS
from tensorsift_kernels.cuda.ops.topk.dispatch import TopK
from tensorsift_kernels.cuda.ops.topk.keys import key_order
from tensorsift_kernels.cuda.ops.topk.packed_keys import variant_for
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.expression import Instruction, Opcode
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import BOOL, INT64, Shape, View

# A search's slab has at least this many rows, and this many for each of k, so that most of the sorting that
# follows it is not spent on the best of earlier slabs.
_SLAB_ROWS, _SLAB_PER_K = 1024, 8


def search(
    gpu: Gpu,
    launch: Launch,
    table: View,
    queries: View,
    metric: Metric,
    largest: bool,
    values: View,
    indices: View,
    mask: View | None = None,
    skipped: SkippedRows | None = None,
) -> None:
    if not values.size:
        return
    n, (q, k), dtype = table.shape[0], values.shape, values.dtype
    capacity, min_slab = gpu.slab_bytes // dtype.size, min(n, max(_SLAB_ROWS, _SLAB_PER_K * k))
    batch = max(1, min(q, capacity // min_slab))
    slab = min(n, max(min_slab, capacity // batch // TILE_ROWS * TILE_ROWS))
    scratch = launch.alloc.empty(dtype, (batch * slab,))
    variant, order = variant_for(dtype, n >= gpu.long_row), key_order(dtype, largest)
    selector = TopK(gpu, launch, variant, order, k, rows=batch, n=n, slab=slab)
    with gpu.pipelined():
        for first in range(0, q, batch):
            batch_queries = queries.sliced(0, first, count := min(batch, q - first))
            for start in range(0, n, slab):
                launch.pause()
                rows = table.sliced(0, start, length := min(slab, n - start))
                scores = scratch.sliced(0, 0, count * length).reshaped((count, length))
                kept = mask and mask.sliced(0, first, count).sliced(1, start, length)
                if skipped and len(gone := _within(skipped(), start, length)):
                    kept = _without(gpu, launch, kept, gone, scores.shape)
                score(gpu, launch, rows, batch_queries, metric, scores, kept)
                selector.add_slab(_with_inner_axis(scores), kept and _with_inner_axis(kept), start)
                if skipped and len(gone):
                    gpu.synchronize()  # Frees the slab's own mask.
            best, positions = (_with_inner_axis(out.sliced(0, first, count)) for out in (values, indices))
            selector.write(best, positions, None)


def _within(rows: NDArray[np.int64], start: int, length: int) -> NDArray[np.int64]:
    """Those of the sorted `rows` that a slab has, counted from its start."""
    return rows[rows.searchsorted(start) : rows.searchsorted(start + length)] - start


def _without(gpu: Gpu, launch: Launch, mask: View | None, rows: NDArray[np.int64], shape: Shape) -> View:
    """A slab's mask, of that shape, with these rows dropped for every query."""
    empty = launch.alloc.empty
    positions, line = empty(INT64, rows.shape), gpu.fill_bytes(empty(BOOL, (shape[1], 1)), 1)
    gpu.upload(rows.view(np.uint8), positions)
    put_rows(gpu, launch, line, positions, gpu.fill_bytes(empty(BOOL, (len(rows), 1))))
    unskipped = line.reshaped(shape[1:]).broadcast_to(shape)
    if mask is None:
        return unskipped
    both = empty(BOOL, shape)
    elementwise(gpu, launch, (Instruction(Opcode.AND, BOOL, (0, 1)),), (mask, unskipped), both)
    return both


def _with_inner_axis(view: View) -> View:
    return view.restrided((*view.shape, 1), (*view.strides, 1))
