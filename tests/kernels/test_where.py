"""`where`."""

import itertools

import numpy as np
import pytest

from tensorsift_kernels.launch import Cancelled
from tests.support import reference
from tests.support.arrays import DTYPES, WORDS, any_bits, assert_same, awkward, coin, scrambled
from tests.support.kernel_checks import check_where


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dense(device, rng, dtype):
    for skew, shape in enumerate([(3001,), (), (0,), (2, 0, 3), (1,), (63,), (5, 13), (2500,)]):
        check_where(device, coin(rng, shape), awkward(rng, dtype, shape), awkward(rng, dtype, shape), skew)


@pytest.mark.parametrize("dtype", WORDS)
@pytest.mark.parametrize("width", [2, 3, 4, 7, 16, 17, 40, 64, 200, 1500])
def test_broadcast_along_either_axis(device, rng, dtype, width):
    height = 2 + 2200 // width
    shapes = [(height, width), (height, 1), (width,), ()]
    for turn in range(4):
        condition, x, y = (shapes[(turn + i) % 4] for i in range(3))
        check_where(device, coin(rng, condition), any_bits(rng, dtype, x), any_bits(rng, dtype, y))


@pytest.mark.parametrize("dtype", WORDS)
def test_any_strides_and_broadcasts(device, rng, dtype):
    for _ in range(25):
        shape = rng.choice([1, 2, 3, 5, 11], rng.integers(1, 5))
        condition, x, y = (tuple(np.where(rng.random(len(shape)) < 0.7, shape, 1)) for _ in range(3))
        operands = coin(rng, condition), any_bits(rng, dtype, x), any_bits(rng, dtype, y)
        check_where(device, *(scrambled(rng, operand) for operand in operands), skew=int(rng.integers(2)))


@pytest.mark.parametrize("dtype", WORDS)
def test_transposed_operands(device, rng, dtype):
    x, y = any_bits(rng, dtype, (2, 50, 70)), any_bits(rng, dtype, (50, 70))
    check_where(device, coin(rng, (50, 70)).T, x.transpose(0, 2, 1), y.T)


@pytest.mark.parametrize(("dtype", "into"), list(itertools.product(WORDS, "xy")))
def test_in_place(device, rng, dtype, into):
    condition, x, y = coin(rng, 5003), any_bits(rng, dtype, 5003), any_bits(rng, dtype, 5003)
    views = {"x": device.put(x), "y": device.put(y)}
    device.backend.where(device.launch, device.put(condition), views["x"], views["y"], views[into])
    assert_same(device.get(views[into]), reference.where(condition, x, y))


def test_large(device, rng):
    x = any_bits(rng, "u4", (3, 4, 401, 503))
    check_where(device, coin(rng, (3, 1, 401, 503)), x, any_bits(rng, "u4", ()))


def test_cancelled(device, rng):
    condition, x = device.put(coin(rng, 5000)), device.put(np.zeros(5000, "u4"))
    device.launch.cancel()
    with pytest.raises(Cancelled):
        device.backend.where(device.launch, condition, x, x, device.out("u4", (5000,)))
