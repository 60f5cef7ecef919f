"""`masked_sum`."""

import itertools

import numpy as np
import pytest

from tensorsift_kernels.launch import Cancelled
from tests.support import reference
from tests.support.arrays import FLOATS, assert_same, awkward, coin, moderate, scrambled


def masked_sum(device, condition, when, x, out_shape, skew=0):
    shape = np.broadcast_shapes(condition.shape, x.shape)
    views = [device.put(operand, skew).broadcast_to(shape) for operand in (condition, x)]
    out = device.out(x.dtype, out_shape, skew)
    device.backend.masked_sum(device.launch, views[0], when, views[1], out)
    return device.get(out)


def check_masked_sum(device, condition, when, x, out_shape, skew=0):
    """Compare with NumPy. `x` holds whole numbers, whose sums are the same in any order."""
    want = reference.where_grad(*np.broadcast_arrays(condition, x), out_shape, out_shape)[not when]
    got = masked_sum(device, condition, when, x, out_shape, skew)
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(reference.numbers(got), reference.numbers(want), strict=True)


def every_sum(shape):
    return list(itertools.product(*({1, extent} for extent in shape)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_choice_of_axes(device, rng, dtype):
    shape = (3, 2, 9, 19)
    for number, out_shape in enumerate(every_sum(shape)):
        check_masked_sum(
            device,
            coin(rng, shape),
            bool(rng.integers(2)),
            moderate(rng, dtype, shape),
            out_shape,
            number % 2,
        )


@pytest.mark.parametrize(
    "shape",
    [
        (5, 1, 7),
        (4099,),
        (2, 2049),
        (1500, 3),
        (260, 8),
        (3, 700, 2),
        (3, 2, 1100),
        *(
            shape
            for shape in [(600_001,), (300, 2100), (100_000, 7), (3, 140, 5, 430), (7, 3, 41, 2, 3, 5, 4)]
        ),
    ],
    ids=str,
)
def test_long_and_short_axes(device, rng, shape):
    condition, x = coin(rng, shape), moderate(rng, np.float32, shape)
    for number, out_shape in enumerate(every_sum(shape)):
        check_masked_sum(device, condition, number % 3 == 0, x, out_shape)


@pytest.mark.parametrize("seed", range(12))
def test_strided_and_broadcast_operands(device, rng, seed):
    shape = tuple(rng.choice([2, 3, 5, 17], 3).tolist())
    first, second, out_shape = (tuple(n if rng.random() < 0.6 else 1 for n in shape) for _ in range(3))
    condition = np.broadcast_to(scrambled(rng, coin(rng, first)), shape)
    check_masked_sum(
        device, condition, seed % 2 == 0, scrambled(rng, moderate(rng, FLOATS[seed % 4], second)), out_shape
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("when", [True, False])
def test_with_nothing_to_sum_bits_are_kept(device, rng, dtype, when):
    for shape in [(), (3, 1, 111)]:
        condition, x = coin(rng, shape), awkward(rng, dtype, shape)
        want = reference.where_grad(condition, x, shape, shape)[not when]
        assert_same(masked_sum(device, condition, when, x, shape), want)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(30, 3), (9, 21), (4, 9, 3)], ids=str)
def test_nan_and_infinity_reach_only_their_own_sums(device, rng, dtype, shape):
    condition, x = coin(rng, shape), moderate(rng, dtype, shape)
    x[~reference.truth(condition)] = np.nan
    x.flat[rng.integers(0, x.size, 4)] = [np.nan, np.inf, -np.inf, np.inf]
    for out_shape in every_sum(shape):
        check_masked_sum(device, condition, True, x, out_shape)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("n", [4096, 1 << 19])
def test_short_floats_are_summed_wide(device, dtype, n):
    x = np.full((n, 2), 1 / 16, dtype)
    assert_same(masked_sum(device, np.array(True), True, x, (1, 2)), np.full((1, 2), n / 16, dtype))


def test_a_long_sum_stays_accurate(device):
    x = np.broadcast_to(np.float32(0.1), (1 << 22,))
    np.testing.assert_allclose(masked_sum(device, np.array(True), True, x, (1,)), 0.1 * x.size, rtol=1e-5)


@pytest.mark.parametrize(("shape", "out_shape"), [((0, 3), (1, 3)), ((0, 3), (0, 1)), ((2, 0), (1, 1))])
def test_an_empty_sum_is_zero(device, shape, out_shape):
    got = masked_sum(device, np.ones(shape, bool), True, np.ones(shape, np.float32), out_shape)
    assert_same(got, np.zeros(out_shape, np.float32))


def test_cancelled(device):
    device.launch.cancel()
    with pytest.raises(Cancelled):
        masked_sum(device, np.array(True), True, np.ones(1000), (1,))
