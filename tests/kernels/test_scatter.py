"""`scatter` and `scatter_elements`."""

import numpy as np
import pytest

from tensorsift_kernels.backend import Reduce
from tensorsift_kernels.launch import BadElement, Cancelled
from tests.support import reference
from tests.support.arrays import DTYPES, FLOATS, assert_same, awkward, moderate, scrambled

FLOAT16, BFLOAT16, FLOAT32, _ = FLOATS
MODES = {None: Reduce.REPLACE, "add": Reduce.ADD, "min": Reduce.MIN, "max": Reduce.MAX}


def values(rng, dtype, shape, mode):
    """Which NaN a sum gives is not specified, so sums take floats that round but stay finite."""
    if mode == "add" and dtype in FLOATS:
        return rng.standard_normal(shape).astype(dtype)
    return awkward(rng, dtype, shape)


def scatter(device, x, indices, updates, mode, skew=0):
    target = device.put(x, skew)
    operands = device.put(np.array(indices, np.int64), skew), device.put(updates, skew)
    device.backend.scatter(device.launch, target, *operands, MODES[mode])
    return device.get(target)


def scatter_elements(device, x, indices, updates, axis, mode):
    whole = corner = device.put(x)
    for other in set(range(x.ndim)) - {axis}:
        corner = corner.sliced(other, 0, indices.shape[other])
    operands = device.put(indices), device.put(updates)
    device.backend.scatter_elements(device.launch, corner, *operands, axis, MODES[mode])
    return device.get(whole)


def check_scatter(device, rng, dtype, shape, indices, mode, skew=0):
    x, updates = values(rng, dtype, shape, mode), values(rng, dtype, (shape[0], len(indices), shape[2]), mode)
    want = reference.scatter(x, indices, updates, 1, reduce=mode)
    assert_same(scatter(device, x, indices, updates, mode, skew), want)


def check_elements(device, rng, dtype, shape, indices, axis, mode):
    x, updates = values(rng, dtype, shape, mode), values(rng, dtype, indices.shape, mode)
    want = reference.scatter_elements(x, indices, updates, axis, reduce=mode)
    assert_same(scatter_elements(device, x, indices, updates, axis, mode), want)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_every_dtype_and_reduction(device, rng, dtype, mode):
    check_scatter(device, rng, dtype, (2, 90, 1), rng.integers(-90, 90, 150), mode)
    check_scatter(device, rng, dtype, (1, 12, 39), rng.integers(-12, 12, 20), mode, skew=1)
    check_elements(device, rng, dtype, (9, 11), rng.integers(-9, 9, (14, 10)), 0, mode)


@pytest.mark.parametrize(
    ("shape", "m"),
    [
        ((1, 1, 1), 1),
        ((1, 5000, 1), 2500),
        ((1, 3000, 3), 1100),
        ((2, 2500, 2), 300),
        ((400, 3, 1), 5),
        ((7, 5, 4), 9),
        ((1, 200, 64), 40),
        ((1, 3, 1100), 5),
        ((2, 2, 9001), 3),
        ((1, 70_000, 1), 70_001),
    ],
    ids=str,
)
def test_scatter_shapes(device, rng, shape, m):
    for dtype, mode in [(FLOAT32, "add"), (FLOAT16, "add"), (np.dtype(np.int64), None), (BFLOAT16, "max")]:
        check_scatter(device, rng, dtype, shape, rng.integers(-shape[1], shape[1], m), mode)


@pytest.mark.parametrize(
    ("shape", "indices_shape", "axis"),
    [
        ((5000,), (1500,), 0),
        ((30, 50), (30, 70), 1),
        ((600, 3), (599, 2), 1),
        ((70, 75), (20, 75), 0),
        ((2, 2100), (2, 2090), 0),
        ((900, 9), (3, 7), 0),
        ((9, 150), (11, 131), 0),
        ((150, 3, 4), (140, 5, 3), 1),
        ((4, 6, 5, 3), (3, 9, 4, 2), 1),
        ((4, 6, 5, 3), (4, 1, 1, 8), 3),
        ((300, 333), (200, 301), 0),
        ((3, 150, 200), (2, 170, 200), 1),
    ],
    ids=str,
)
def test_scatter_elements_shapes(device, rng, shape, indices_shape, axis):
    indices = rng.integers(-shape[axis], shape[axis], indices_shape)
    for dtype, mode in [(FLOAT32, "add"), (BFLOAT16, "add"), (np.dtype(np.uint8), None)]:
        check_elements(device, rng, dtype, shape, indices, axis, mode)


@pytest.mark.parametrize("shape", [(1, 50, 1), (3, 50, 1), (1, 9000, 1)], ids=str)
def test_order_holds_where_negative_indices_are_rare(device, rng, shape):
    indices = rng.integers(0, shape[1], 1203)
    indices[[300, 700]] = -1
    for dtype, mode in [(FLOAT32, "add"), (FLOAT16, "add"), (np.dtype(np.int16), None)]:
        check_scatter(device, rng, dtype, shape, indices, mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("n", [6, 9000])
def test_long_runs_of_one_index(device, rng, mode, n):
    indices = np.repeat(rng.integers(0, n, 30), rng.integers(1, 70, 30))
    for dtype in [FLOAT32, BFLOAT16, np.dtype(np.uint8), np.dtype(bool)]:
        check_scatter(device, rng, dtype, (1, n, 1), indices, mode)


@pytest.mark.parametrize("mode", MODES)
def test_sorted_indices_that_cross_blocks(device, rng, mode):
    indices = np.sort(rng.integers(0, 5000, 4003))
    indices[[130, 1000]] = 4999, 0
    for dtype in [FLOAT32, np.dtype(np.int64)]:
        check_scatter(device, rng, dtype, (1, 5000, 1), indices, mode)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mode", ["add", "min", "max"])
def test_many_updates_of_few_targets(device, rng, dtype, mode):
    for width, m in [(1, 601), (3, 302)]:
        check_scatter(device, rng, dtype, (1, 45, width), rng.integers(-40, -3, m), mode)


@pytest.mark.parametrize("position", [0, 300, 600])
def test_a_bad_index_among_many_updates_of_few_targets(device, position):
    indices = np.zeros(601, np.int64)
    indices[position] = 5
    with pytest.raises(BadElement) as caught:
        scatter(device, np.ones((1, 5, 1), np.int32), indices, np.ones((1, 601, 1), np.int32), "add")
    assert caught.value.position == position


@pytest.mark.parametrize("axis", range(3))
def test_strided_indices(device, rng, axis):
    for distinct in [(5, 6, 7), (5, 6, 1), (5, 1, 1), (1, 6, 7)]:
        indices = np.broadcast_to(scrambled(rng, rng.integers(-5, 5, distinct)), (5, 6, 7))
        check_elements(device, rng, FLOAT32, (5, 7, 7), indices, axis, "add")
        check_elements(device, rng, FLOAT16, (5, 6, 9), indices, axis, "add")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("n", [1, 200_000])
def test_many_ones_add_up_in_one_target(device, dtype, n):
    got = scatter(device, np.zeros((1, n, 1), dtype), [-1] * 4096, np.ones((1, 4096, 1), dtype), "add")
    assert (got[0, -1, 0], np.count_nonzero(got)) == (4096, 1)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize(("n", "width"), [(40, 1), (2000, 1), (50, 37)])
def test_short_floats_round_once_and_leave_other_rows_alone(device, rng, dtype, n, width):
    x, indices = awkward(rng, dtype, (1, n, width)), rng.choice([0, 7, -1, n - 1], 30)
    x[:, indices] = values(rng, dtype, (1, 30, width), "add")
    updates = values(rng, dtype, (1, 30, width), "add")
    assert_same(
        scatter(device, x, indices, updates, "add"), reference.scatter(x, indices, updates, 1, reduce="add")
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("n", [3, 500])
def test_sums_propagate_nan(device, dtype, n):
    updates = np.array([np.nan, 1, np.inf, -np.inf, np.inf], dtype).reshape(1, 5, 1)
    got = scatter(device, np.ones((1, n, 1), dtype), [0, 0, 1, 1, 2], updates, "add")
    np.testing.assert_array_equal(reference.numbers(got).ravel()[:3], [np.nan, np.nan, np.inf])


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16], ids=str)
def test_a_few_updates_need_no_copy_of_the_table(device, rng, dtype):
    x = device.put(moderate(rng, dtype, (1, 4000, 16)))
    operands = device.put(np.int64([5, 9, 5])), device.put(moderate(rng, dtype, (1, 3, 16)))
    before = device.allocated
    device.backend.scatter(device.launch, x, *operands, Reduce.ADD)
    assert device.allocated - before < x.nbytes // 4


@pytest.mark.parametrize(("shape", "m"), [((0, 3, 2), 2), ((2, 3, 0), 2), ((2, 3, 2), 0), ((2, 0, 2), 0)])
def test_nothing_to_update(device, rng, shape, m):
    x, updates = awkward(rng, FLOAT16, shape), np.ones((shape[0], m, shape[2]), FLOAT16)
    assert_same(scatter(device, x, [1] * m, updates, "add"), x)
    assert_same(scatter_elements(device, x, np.ones(updates.shape, np.int64), updates, 1, None), x)


@pytest.mark.parametrize("bad", ["n", "-n - 1", 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("shape", [(1, 5, 1), (3, 5, 2), (1, 60_000, 1), (0, 5, 1), (1, 5, 0)], ids=str)
def test_the_first_bad_index_is_named(device, bad, shape):
    indices = np.zeros(1500, np.int64)
    indices[[1100, 1400]] = {"n": shape[1], "-n - 1": -shape[1] - 1}.get(bad, bad)
    x, updates = np.ones(shape, FLOAT16), np.ones((shape[0], 1500, shape[2]), FLOAT16)
    for mode in (None, "add"):
        with pytest.raises(BadElement) as caught:
            scatter(device, x, indices, updates, mode)
        assert (caught.value.position, caught.value.operand) == (1100, "indices")


@pytest.mark.parametrize(("n", "axis", "position"), [(4, 0, 777), (4, 1, 777), (0, 0, 0)])
def test_the_first_bad_element_index_is_named(device, n, axis, position):
    indices = np.zeros((30, 70), np.int64)
    indices.flat[[777, 778, 840, 2000]] = 4
    x = np.ones((n, 70) if axis == 0 else (30, n), FLOAT32)
    with pytest.raises(BadElement) as caught:
        scatter_elements(device, x, indices, indices.astype(FLOAT32), axis, "max")
    assert caught.value.position == position


def test_cancelled(device):
    device.launch.cancel()
    with pytest.raises(Cancelled):
        scatter(device, np.ones((1, 5, 4)), [1, 2], np.ones((1, 2, 4)), "add")
