"""`search`: `topk` of `score`, in bounded memory.

The table is scored a *slab* of rows at a time, for a batch of queries. Each slab's scores are ranked together
with the best of the earlier slabs.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tensorsift_kernels.backend import Metric, SkippedRows
from tensorsift_kernels.cuda.ops.copy import copy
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
from tensorsift_kernels.query_groups import QueryGroup, groups_of, located, shared_mask
from tensorsift_kernels.view import BOOL, INT64, View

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
    groups: Sequence[QueryGroup],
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
            own_groups = groups_of(groups, first, count)
            for start in range(0, n, slab):
                launch.pause()
                rows = table.sliced(0, start, length := min(slab, n - start))
                scores = scratch.sliced(0, 0, count * length).reshaped((count, length))
                gone = skipped() if skipped else np.empty(0, np.int64)
                gone = gone[gone.searchsorted(start) : gone.searchsorted(start + length)] - start
                kept, is_new = _slab_mask(gpu, launch, own_groups, range(start, start + length), gone)
                score(gpu, launch, rows, batch_queries, metric, scores, kept)
                for query, group in located(own_groups):
                    if group.is_boosted:
                        _boost(gpu, launch, group, scores.sliced(0, query, group.size), start)
                selector.add_slab(_with_inner_axis(scores), kept and _with_inner_axis(kept), start)
                if is_new:
                    gpu.synchronize()  # Frees the slab's own mask.
            best, positions = (_with_inner_axis(out.sliced(0, first, count)) for out in (values, indices))
            selector.write(best, positions, None)


def _slab_mask(
    gpu: Gpu, launch: Launch, groups: Sequence[QueryGroup], rows: range, gone: NDArray[np.int64]
) -> tuple[View | None, bool]:
    """A slab's mask `[queries, rows]`, less the rows that are `gone`, and whether it is a copy."""
    shape = sum(group.size for group in groups), len(rows)
    mask, excluded = groups[0].mask if len(groups) == 1 else shared_mask(groups), _excluded(groups, rows)
    is_copy = len(excluded) or (not mask and any(group.mask for group in groups))
    if not is_copy:
        mask = mask and mask.sliced(1, rows.start, len(rows)).broadcast_to(shape)
        if not len(gone):
            return mask, False
    kept = gpu.fill_bytes(launch.alloc.empty(BOOL, shape if is_copy or mask else (len(rows),)), 1)
    for first, group in located(groups):
        if group.mask:
            copy(gpu, launch, group.mask.sliced(1, rows.start, len(rows)), kept.sliced(0, first, group.size))
    _clear(gpu, launch, kept, excluded)
    if len(gone):
        _clear(gpu, launch, line := gpu.fill_bytes(launch.alloc.empty(BOOL, (len(rows),)), 1), gone)
        both = kept, line.broadcast_to(kept.shape)
        elementwise(gpu, launch, (Instruction(Opcode.AND, BOOL, (0, 1)),), both, kept)
    return kept.broadcast_to(shape), True


def _excluded(groups: Sequence[QueryGroup], rows: range) -> NDArray[np.int64]:
    """The distinct positions of the excluded rows in a slab's mask."""
    positions = [np.empty(0, np.int64)]
    for first, group in located(groups):
        if group.excluded:
            queries, own = group.excluded.pairs()
            inside = (rows.start <= own) & (own < rows.stop)
            positions.append(np.unique((first + queries[inside]) * len(rows) + own[inside] - rows.start))
    return np.concatenate(positions)


def _clear(gpu: Gpu, launch: Launch, mask: View, positions: NDArray[np.int64]) -> None:
    if len(positions):
        listed, falses = (
            launch.alloc.empty(INT64, positions.shape),
            launch.alloc.empty(BOOL, (len(positions), 1)),
        )
        gpu.upload(positions.view(np.uint8), listed)
        put_rows(gpu, launch, mask.reshaped((mask.size, 1)), listed, gpu.fill_bytes(falses))


def _boost(gpu: Gpu, launch: Launch, group: QueryGroup, scores: View, start: int) -> None:
    """Boost a group's scores of the slab that begins at row `start`, in place."""
    dtype, inputs = scores.dtype, [scores]
    if group.bias:
        inputs.append(group.bias.sliced(0, start, scores.shape[1]).broadcast_to(scores.shape))
    bits = np.array(group.scale, f"f{dtype.size}").view(f"u{dtype.size}").item()
    scale, product = len(inputs), len(inputs) + 1
    expression = [
        Instruction(Opcode.CONSTANT, dtype, (), bits),
        Instruction(Opcode.MULTIPLY, dtype, (0, scale)),
    ]
    if group.bias:
        expression.append(
            Instruction(Opcode.ADD if group.bias_sign > 0 else Opcode.SUBTRACT, dtype, (product, 1))
        )
    elementwise(gpu, launch, tuple(expression), inputs, scores)


def _with_inner_axis(view: View) -> View:
    return view.restrided((*view.shape, 1), (*view.strides, 1))
