"""`copy`."""

import itertools

import numpy as np
import pytest

from tensorsift_kernels.launch import Cancelled
from tests.support.arrays import DTYPES, WORDS, any_bits, assert_same, bits, scrambled
from tests.support.harness import GUARD
from tests.support.kernel_checks import check_copy


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dense(device, rng, dtype):
    for skew, shape in enumerate([(3000,), (), (0,), (3, 0, 2), (1,), (63,), (5, 13), (4099,)]):
        check_copy(device, any_bits(rng, dtype, shape), skew)


@pytest.mark.parametrize("dtype", WORDS)
def test_any_strides(device, rng, dtype):
    for _ in range(20):
        shape = tuple(rng.choice([1, 2, 3, 7, 18], rng.integers(1, 5)))[:4]
        check_copy(device, scrambled(rng, any_bits(rng, dtype, shape)), int(rng.integers(3)))


@pytest.mark.parametrize("dtype", WORDS)
@pytest.mark.parametrize(
    "shape", [(64, 128), (33, 600), (530, 17), (3, 1500), (1500, 3), (130, 131)], ids=str
)
def test_transpose(device, rng, dtype, shape):
    x = any_bits(rng, dtype, shape)
    check_copy(device, x.T)
    check_copy(device, x.T[::-1, ::-1], skew=1)


@pytest.mark.parametrize("dtype", WORDS)
def test_every_order_of_three_axes(device, rng, dtype):
    x = any_bits(rng, dtype, (3, 35, 41))
    for order in itertools.permutations(range(3)):
        check_copy(device, x.transpose(order))


@pytest.mark.parametrize("dtype", WORDS)
@pytest.mark.parametrize("width", [1, 2, 3, 5, 8, 13, 16, 31, 33, 64, 65, 200, 4100])
def test_broadcasts_and_crops(device, rng, dtype, width):
    height = 3 + 1000 // width
    for source in [(), (height, 1), (width,)]:
        check_copy(device, np.broadcast_to(any_bits(rng, dtype, source), (height, width)), width % 2)
    check_copy(device, any_bits(rng, dtype, (height, width + 3))[:, 1:-2])


@pytest.mark.parametrize("dtype", WORDS)
@pytest.mark.parametrize("shape", [(40, 3), (5, 70), (40, 50), (3, 4, 5), (2, 4200)], ids=str)
def test_a_strided_output_keeps_its_gaps(device, rng, dtype, shape):
    for step, transposed in itertools.product([1, 2, -1], [False, True]):
        x, width = any_bits(rng, dtype, shape), shape[-1]
        whole = device.out(dtype, (*shape[:-1], 2 * width + 1))
        first = 1 if step > 0 else width
        out = whole.sliced(len(shape) - 1, first, width, step)
        want = np.full(whole.nbytes, GUARD, np.uint8).view(dtype).reshape(whole.shape)
        bits(want)[..., first + step * np.arange(width)] = x
        if transposed:
            x, out = np.ascontiguousarray(x.T), out.transposed(tuple(reversed(range(len(shape)))))
        device.backend.copy(device.launch, device.put(x), out)
        assert_same(device.get(whole), want)


@pytest.mark.parametrize("dtype", WORDS)
@pytest.mark.parametrize("width", [1, 2, 3, 5, 8, 9, 64, 67])
def test_rows_that_skip_or_reverse(device, rng, dtype, width):
    for height in (40, 131, 700):
        x = any_bits(rng, dtype, (height, 2 * width + 1))
        for view in (x[:, :width], x[:, 1::2], x[:, :width:-1], x[::-1, :width], x[::3, :width]):
            check_copy(device, view)


@pytest.mark.parametrize("dtype", WORDS)
def test_small_planes(device, rng, dtype):
    x = any_bits(rng, dtype, (3, 150, 2, 5))
    repeats = np.broadcast_to(x[:, :, :1, :3], (3, 150, 4, 3))
    for view in (x.transpose(0, 1, 3, 2), x[:, 1:, ::-1, 1:4], repeats):
        check_copy(device, view)
        check_copy(device, view, skew=1)


def test_many_axes(device, rng):
    x = any_bits(rng, "u2", (2,) * 12 + (1,) * 20)
    check_copy(device, x.transpose(rng.permutation(32)))


def test_large(device, rng):
    x = any_bits(rng, "u4", (1536, 1408))
    for view in (x, x.T, x[1:].T, x[:, 1:], np.broadcast_to(x[0, 0], x.shape)):
        check_copy(device, view)


def test_cancelled(device):
    x, out = device.put(np.zeros(5000, "u4")), device.out("u4", (5000,))
    device.launch.cancel()
    with pytest.raises(Cancelled):
        device.backend.copy(device.launch, x, out)
