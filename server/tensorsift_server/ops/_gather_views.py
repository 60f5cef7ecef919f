"""Recognises gathers that can be views, from their indices on the host."""

import itertools
import math

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift_kernels.view import Shape, View, fold
from tensorsift_server.ir.values import Regions

MAX_INDICES = 1 << 20  # Analysing more would take memory that the budget does not count.
SAMPLE = 256  # The first indices, checked before the rest. Most gathers show here that they have no pattern.
MIN_RUN_BYTES = 16 << 10  # Shorter runs cost more to visit one by one than to gather.


def without_copy(x: View, indices: Array, axis: int, shape: Shape) -> View | Regions | None:
    """`gather(x, indices, axis)` in `shape`, if the indices are valid, and evenly spaced or in long runs."""
    if not 0 < indices.size <= MAX_INDICES or not x.size:
        return None
    flat, (outer, extent, inner) = indices.reshape(-1), fold(x.shape, axis)
    max_runs = flat.size * inner * x.dtype.size // MIN_RUN_BYTES if x.is_dense else 0
    sample = flat[: min(SAMPLE, 2 * max_runs + 3)]  # Random indices exceed `max_runs` well within this.
    if flat.size > 2 and not _has_pattern(sample.tolist(), extent, max_runs):
        return None
    if not -extent <= int(flat.min()) <= int(flat.max()) < extent:
        return None
    positions = flat.astype(np.int64) % extent
    steps = np.diff(positions)
    step = int(steps[0]) if steps.size else 1
    if (steps == step).all():
        line = x.sliced(axis, int(positions[0]), flat.size, step)
        strides = line.strides_for(shape)
        return None if strides is None else line.restrided(shape, strides)
    starts = np.concatenate([[0], np.flatnonzero(steps != 1) + 1])
    if len(starts) > max_runs:
        return None
    runs = np.stack([positions[starts], np.diff(starts, append=flat.size)], axis=1)
    return Regions(x.reshaped((outer, extent, inner)), runs, shape)


def coordinates_without_copy(x: View, indices: Array, shape: Shape) -> View | Regions | None:
    """The same for `gather_nd` with no batch axes."""
    depth = indices.shape[-1]
    extents = x.shape[:depth]
    merged = (math.prod(extents), *x.shape[depth:])
    if not 0 < indices.size <= MAX_INDICES or not x.size or x.strides_for(merged) is None:
        return None
    rows, x = indices.reshape(-1, depth), x.reshaped(merged)
    max_runs = math.prod(shape) * x.dtype.size // MIN_RUN_BYTES if x.is_dense else 0
    sample = _flattened(rows[:SAMPLE], extents)
    if sample is None or not _has_pattern(sample.tolist(), merged[0], max_runs):
        return None
    positions = _flattened(rows, extents)
    return None if positions is None else without_copy(x, positions, 0, shape)


def _flattened(rows: Array, extents: Shape) -> Array | None:
    ranges = zip(rows.min(0).tolist(), rows.max(0).tolist(), extents, strict=True)
    if not all(-extent <= low <= high < extent for low, high, extent in ranges):
        return None
    return np.asarray(np.ravel_multi_index(tuple(rows.astype(np.int64).T), extents, mode="wrap"))


def _has_pattern(first: list[int], extent: int, max_runs: int) -> bool:
    """Whether these first indices are evenly spaced, or suggest at most `max_runs` runs in all."""
    steps = [b % extent - a % extent for a, b in itertools.pairwise(first)]
    breaks = len(steps) - steps.count(1)
    return len(set(steps)) <= 1 or (breaks < max_runs and (len(first) < SAMPLE or breaks <= SAMPLE // 2))
