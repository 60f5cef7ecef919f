"""Runs one kernel through a `Harness`. Each `check_` function also compares it with the reference."""

import contextlib

import numpy as np

from tensorsift_kernels.backend import NONZERO
from tensorsift_kernels.expression import Instruction
from tensorsift_kernels.hash_table import BUCKET_SLOTS, HashTable, Search
from tensorsift_kernels.query_groups import QueryGroup
from tensorsift_kernels.reduction import Reduction
from tests.support import arithmetic, reference
from tests.support.arrays import assert_same
from tests.support.harness import KERNEL_DTYPES


class EveryChance:
    """A `Worker` whose slices are always over."""

    def __init__(self, device, between=lambda: None):
        self.pauses, self._between = 0, between
        device.launch.worker, device.launch.slice_over.value = self, 1

    def switch(self):
        self.pauses += 1
        self._between()

    def idle(self):
        return contextlib.nullcontext()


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


def evaluate(device, expression, *inputs, shape=(), skew=0):
    shape = np.broadcast_shapes(shape, *(x.shape for x in inputs))
    out = device.empty(expression[-1].result, shape, skew)
    views = [device.put(x, skew).broadcast_to(shape) for x in inputs]
    device.backend.elementwise(device.launch, tuple(expression), views, out)
    return device.get(out)


def apply(device, opcode, *inputs, parameter=None, skew=0):
    """The result of one instruction."""
    instruction = Instruction(opcode, KERNEL_DTYPES[inputs[-1].dtype], tuple(range(len(inputs))), parameter)
    return evaluate(device, [instruction], *inputs, skew=skew)


def reduce(device, name, x, dtype=None, skew=0):
    """Reduce `x [outer, n, inner]`."""
    dtype = dtype or (arithmetic.sum_dtype(x.dtype) if name == "sum" else x.dtype)
    out = device.out(dtype, (x.shape[0], x.shape[2]), skew)
    device.backend.reduce(device.launch, Reduction[name.upper()], device.put(x, skew), out)
    return device.get(out)


def check_reduce(device, name, x, skew=0):
    got = reduce(device, name, x, skew=skew)
    got = reference.numbers(got) != 0 if name in ("any", "all") else got
    assert_same(got, arithmetic.reduce(name, x, 1))


def cumsum(device, x, skew=0):
    out = device.out(arithmetic.sum_dtype(x.dtype), x.shape, skew)
    device.backend.cumsum(device.launch, device.put(x, skew), out)
    return device.get(out)


def check_cumsum(device, x, skew=0):
    assert_same(cumsum(device, x, skew), arithmetic.cumsum(x, 1))


def hash_table(device, slots, seed=1):
    return HashTable(device.put(np.zeros(slots + -slots % BUCKET_SLOTS, np.int64)), seed)


def check_isin_few(device, x, values, skew=0):
    out = device.out(bool, x.shape, skew)
    device.backend.isin_few(device.launch, device.put(x, skew), device.put(values), out)
    assert_same(device.get(out), np.isin(x, values))


def check_isin_range(device, x, values, skew=0):
    low, table = values.min(), device.put(np.zeros(int(values.max()) - int(values.min()) + 2, bool))
    operands, out = map(device.put, (values, np.array(low))), device.out(bool, x.shape, skew)
    device.backend.isin_range(device.launch, device.put(x, skew), *operands, table, out)
    assert_same(device.get(out), np.isin(x, values))


def find_keys(device, table, keys, wanted, skew=0):
    """The rows of `wanted` among the view `keys`, or None if the search is inconclusive."""
    out = device.out(np.int64, wanted.shape[:1])
    is_conclusive = device.backend.find_keys(
        device.launch, table, keys, device.put(wanted, skew), Search.ROW, out
    )
    return device.get(out) if is_conclusive else None


def check_keys(device, keys, wanted, slots=None, skew=0):
    table, view = hash_table(device, slots or 2 * len(keys) + 1), device.put(keys, skew)
    taken = device.backend.index_keys(device.launch, table, view, range(len(keys)))
    assert taken == len(np.unique(keys, axis=0)) == np.count_nonzero(device.get(table.slots))
    assert_same(find_keys(device, table, view, wanted, 2 * skew), reference.index_of(keys, wanted))
    return table, view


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
    density = 1 if mask is None else np.mean(mask, -1).max()
    operands = (device.put(table, 1), device.put(queries, 1), metric, largest, values, indices)
    device.backend.search(device.launch, *operands, [QueryGroup(len(queries), kept, density)])
    return device.get(values), device.get(indices)


def check_search(device, table, queries, metric, k, largest=True, mask=None, scores=None):
    """`search` must equal the reference's top-k of the backend's scores, padded out to k."""
    scores = score(device, table, queries, metric) if scores is None else scores
    got = search(device, table, queries, metric, k, largest, mask)
    want = reference.topk(scores, k, 1, largest, mask)
    paddings = (reference.worst(scores.dtype, largest), reference.NO_INDEX)
    for result, found, padding in zip(got, want, paddings, strict=True):
        assert_same(result, np.pad(found, ((0, 0), (0, k - found.shape[1])), constant_values=padding))
