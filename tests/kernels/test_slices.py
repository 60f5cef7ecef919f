"""Kernels pause when their slice ends, and continue to the same result."""

import types

import numpy as np
import pytest

from tensorsift_kernels.backend import Metric
from tensorsift_kernels.query_groups import QueryGroup
from tests.support import kernel_checks as checks
from tests.support import reference
from tests.support.arrays import assert_same, coin, moderate
from tests.support.kernel_checks import EveryChance

CHECKS = {
    "copy": lambda device, rng, x: checks.check_copy(device, x.T),
    "where": lambda device, rng, x: checks.check_where(device, x > 0, x, x[0]),
    "cond_take": lambda device, rng, x: checks.check_cond_take(device, x.reshape(-1), x.reshape(-1) > 0),
    "nonzero": lambda device, rng, x: checks.check_nonzero(device, x > 0),
    "gather": lambda device, rng, x: checks.check_gather(device, rng, x[None], 5000),
    "gather_elements": lambda device, rng, x: checks.check_gather_elements(device, rng, x, 0, 2000),
    "reduce": lambda device, rng, x: checks.check_reduce(device, "sum", x[..., None]),
    "cumsum": lambda device, rng, x: checks.check_cumsum(device, x[..., None]),
    "keys": lambda device, rng, x: checks.check_keys(device, *[x.astype("i1").reshape(-1, 8)] * 2),
    "small topk": lambda device, rng, x: checks.check_topk(device, x[..., None], 3),
    "large topk": lambda device, rng, x: checks.check_topk(device, x.reshape(2, -1, 1), 900),
    "search": lambda device, rng, x: checks.check_search(device, x, x[:40], Metric.L2, 20, False),
}


@pytest.mark.parametrize("op", CHECKS)
def test_an_op_that_pauses_at_every_chance_gives_the_same_result(device, rng, op):
    if device.backend.name != "cpu":
        pytest.skip("a GPU pauses only between ops, and between the slabs of a search")
    worker = EveryChance(device)
    CHECKS[op](device, rng, moderate(rng, np.float32, (12_000, 64)))
    assert worker.pauses


@pytest.mark.parametrize("masked", [None, 1, 5], ids=["no mask", "one mask", "a mask each"])
def test_a_search_leaves_out_rows_that_change_while_it_is_paused(device, rng, monkeypatch, masked):
    """The table moves at each pause too. A row that changed after it was read may appear, as it was."""
    on_cpu = device.backend.name == "cpu"
    if not on_cpu:
        monkeypatch.setattr(device.backend, "slab_bytes", 1)
    n, k = 20_000 if on_cpu else 3000, 30
    table, queries = moderate(rng, np.float32, (n, 8)), np.abs(moderate(rng, np.float32, (5, 8))) + 1
    mask = masked and np.broadcast_to(coin(rng, (masked, n)), (5, n))
    scores, view, changed = queries @ table.T, device.put(table), np.zeros(n, bool)
    view.buffer = moving = types.SimpleNamespace(address=view.buffer.address, kept=view.buffer)

    def change():
        changed[rng.integers(n, size=50)] = True
        copy = device.put(np.where(changed[:, None], 1000, table))
        device.backend.upload(np.full(view.nbytes, 0x7E, np.uint8), view)
        moving.address, moving.kept = copy.buffer.address, copy.buffer

    worker, (values, indices) = (
        EveryChance(device, change),
        (device.out(dtype, (5, k)) for dtype in ("f4", "i8")),
    )
    operands = (
        view,
        device.put(queries),
        Metric.DOT,
        True,
        values,
        indices,
        [QueryGroup(5, masked and device.put(mask))],
    )
    device.backend.search(device.launch, *operands, lambda: np.flatnonzero(changed))
    values, indices = device.get(values), device.get(indices)
    assert worker.pauses > 1
    assert_same(values, np.take_along_axis(scores, indices, 1))
    eligible = ~changed & (mask if masked else np.ones((5, n), bool))
    np.put_along_axis(eligible, indices, True if mask is None else np.take_along_axis(mask, indices, 1), 1)
    assert_same(indices, reference.topk(scores, k, 1, True, eligible)[1])
