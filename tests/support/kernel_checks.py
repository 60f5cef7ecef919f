"""Runs one kernel through a `Harness`. Each `check_` function also compares it with the reference."""

import numpy as np

from tensorsift_kernels.backend import NONZERO
from tests.support import reference
from tests.support.arrays import assert_same


def check_copy(device, x, skew=0):
    out = device.out(x.dtype, x.shape, skew)
    device.backend.copy(device.launch, device.put(x, skew=2 * skew), out)
    assert_same(device.get(out), x)


def check_where(device, condition, x, y, skew=0):
    want = reference.where(condition, x, y)
    operands = (
        device.put(operand, skew * i).broadcast_to(want.shape) for i, operand in enumerate((condition, x, y))
    )
    out = device.out(x.dtype, want.shape, skew)
    device.backend.where(device.launch, *operands, out)
    assert_same(device.get(out), want)


def check_cond_take(device, x, mask, skew=0):
    got = device.backend.cond_take(device.launch, device.put(x, skew), device.put(mask, 2 * skew), NONZERO)
    for view, want in zip(got, reference.cond_take(x, mask), strict=True):
        assert_same(device.get(view), want)


def check_nonzero(device, mask, skew=0):
    got = device.backend.nonzero(device.launch, device.put(mask, skew), NONZERO)
    assert_same(device.get(got), reference.nonzero(mask))


def gather(device, x, indices, fill=None, skew=0):
    out = device.out(x.dtype, (x.shape[0], len(indices), x.shape[2]), skew)
    filler = None if fill is None else device.put(fill)
    device.backend.gather(device.launch, device.put(x, 2 * skew), device.put(indices, skew), out, filler)
    return device.get(out)


def check_gather(device, rng, x, m, skew=0):
    indices = rng.integers(-x.shape[1], x.shape[1], m)
    assert_same(gather(device, x, indices, skew=skew), reference.gather(x, indices, 1))


def gather_elements(device, x, indices, axis, skew=0):
    out = device.out(x.dtype, indices.shape, skew)
    device.backend.gather_elements(device.launch, device.put(x, skew), device.put(indices), axis, out)
    return device.get(out)


def check_gather_elements(device, rng, x, axis, m, arrange=np.asarray):
    shape = (*x.shape[:axis], m, *x.shape[axis + 1 :])
    indices = rng.integers(-x.shape[axis], x.shape[axis], shape)
    got = gather_elements(device, arrange(x), arrange(indices), axis, skew=m % 2)
    assert_same(got, reference.gather_elements(x, indices, axis))


def check_topk(device, x, k, largest=True, mask=None, skew=0):
    """Rank `x [outer, n, inner]`, and compare with the reference, padded out to k."""
    shape = (x.shape[0], k, x.shape[2])
    values, indices = device.out(x.dtype, shape, skew), device.out(np.int64, shape, skew)
    kept = None if mask is None else device.put(np.broadcast_to(mask, x.shape), skew)
    device.backend.topk(device.launch, device.put(x, skew), largest, values, indices, kept)
    want = reference.topk(x, k, 1, largest, mask)
    for got, found, padding in zip(
        (values, indices), want, (reference.worst(x.dtype, largest), reference.NO_INDEX), strict=True
    ):
        padded = np.full(shape, padding, found.dtype)
        padded[:, : found.shape[1]] = found
        assert_same(device.get(got), padded)


def score(device, table, queries, metric, skew=0):
    out = device.out(queries.dtype, (len(queries), len(table)), skew)
    device.backend.score(device.launch, device.put(table, skew), device.put(queries, skew), metric, out)
    return device.get(out)


def search(device, table, queries, metric, k, largest=True, mask=None):
    values, indices = (device.out(dtype, (len(queries), k), 1) for dtype in (queries.dtype, np.int64))
    kept = None if mask is None else device.put(np.broadcast_to(mask, (len(queries), len(table))), 1)
    operands = (device.put(table, 1), device.put(queries, 1), metric, largest, values, indices, kept)
    device.backend.search(device.launch, *operands)
    return device.get(values), device.get(indices)


def check_search(device, table, queries, metric, k, largest=True, mask=None, scores=None):
    """`search` must equal the reference's top-k of the backend's scores, padded out to k."""
    scores = score(device, table, queries, metric) if scores is None else scores
    got = search(device, table, queries, metric, k, largest, mask)
    want = reference.topk(scores, k, 1, largest, mask)
    paddings = (reference.worst(scores.dtype, largest), reference.NO_INDEX)
    for result, found, padding in zip(got, want, paddings, strict=True):
        assert_same(result, np.pad(found, ((0, 0), (0, k - found.shape[1])), constant_values=padding))
