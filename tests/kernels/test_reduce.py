"""`reduce` and `cumsum`."""

import math

import numpy as np
import pytest

from tensorsift_kernels.cpu.backend import CpuBackend
from tensorsift_kernels.launch import Cancelled
from tests.support import arithmetic
from tests.support.arrays import DTYPES, FLOATS, any_bits, assert_same, awkward, bits, edge_values, moderate
from tests.support.harness import Harness
from tests.support.kernel_checks import check_cumsum, check_reduce, cumsum, reduce

ROW_SHAPES = [(1, 1, 1), (70, 3, 1), (5, 100, 1), (6, 64, 1), (1, 4500, 1)]
SHAPES = [*ROW_SHAPES, (9, 2, 3), (2, 900, 3), (3, 21, 17), (2, 70, 130), (2, 3, 301)]
LONG_SHAPES = [(2, 140_000, 1), (2, 25_000, 3), (1, 300, 2100), (2100, 2, 1), (2, 8, 4200), (2, 700, 130)]


def summable(rng, dtype, shape):
    """Elements whose sums do not depend on their order."""
    return moderate(rng, dtype, shape) if dtype in FLOATS else awkward(rng, dtype, shape)


def mostly(rng, dtype, shape, item):
    """An array of one item, with a few edge values, so that one element decides a result."""
    x = np.full(shape, item, dtype)
    bits(x).flat[rng.integers(x.size, size=3)] = rng.choice(bits(edge_values(dtype)), 3)
    return x


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(device, rng, dtype):
    for skew, shape in enumerate(SHAPES):
        check_reduce(device, "sum", summable(rng, dtype, shape), skew % 2)
        check_cumsum(device, summable(rng, dtype, shape), skew % 2)
        for x in (any_bits(rng, dtype, shape), mostly(rng, dtype, shape, 0), mostly(rng, dtype, shape, 1)):
            for name in ("any", "all") if dtype.kind == "b" else ("min", "max", "any", "all"):
                check_reduce(device, name, x, skew % 2)


@pytest.mark.parametrize("shape", LONG_SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [FLOATS[0], FLOATS[2], np.dtype("u1")], ids=str)
def test_long_axes(device, rng, dtype, shape):
    check_reduce(device, "sum", summable(rng, dtype, shape))
    check_cumsum(device, summable(rng, dtype, shape))
    for name, item in ("max", 1), ("any", 0), ("all", 1):
        check_reduce(device, name, mostly(rng, dtype, shape, item))


@pytest.mark.parametrize("inner", [3, 130, 300])
def test_every_row_of_a_column_counts_once(device, rng, inner):
    """Rows are read out of order, in a pattern that depends on their number."""
    for n in [*range(1, 40), *rng.integers(40, 100_000 // inner, 20)]:
        check_reduce(device, "sum", any_bits(rng, "u4", (2, n, inner)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_special_values_in_sums(device, dtype):
    edges = edge_values(dtype)
    pairs = np.stack(np.meshgrid(bits(edges), bits(edges)), -1).reshape(-1, 2).view(dtype)
    for x in (pairs[..., None], pairs.T[None].copy(), np.full((1, 5000, 1), -0.0, dtype)):
        check_reduce(device, "sum", x)
        check_cumsum(device, x)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("inner", [1, 3])
def test_float_sums_are_accurate(device, rng, dtype, inner):
    x = (rng.random((1, 100_000, inner)) / 2).astype(dtype)
    exact = np.array([[math.fsum(column) for column in x[0].astype(float).T]])
    np.testing.assert_allclose(reduce(device, "sum", x, np.float64), exact, 1e-14)
    if dtype != np.float64:
        assert_same(reduce(device, "sum", x), arithmetic.reduce("sum", x, 1))
        assert_same(cumsum(device, x)[:, -1], arithmetic.reduce("sum", x, 1))


@pytest.mark.parametrize("shape", [*LONG_SHAPES, (300, 300, 1), (40, 50, 60)], ids=str)
def test_a_sum_has_the_same_bits_on_any_number_of_threads(device, rng, shape):
    if device.backend.name != "cpu":
        pytest.skip("a GPU's grid is not a setting")
    x, alone = rng.standard_normal(shape), Harness(CpuBackend(1, device.backend.level))
    assert_same(reduce(device, "sum", x), reduce(alone, "sum", x))
    assert_same(cumsum(device, x), np.cumsum(x, 1))


def test_cumsum_of_nothing(device):
    for shape in (0, 3, 2), (3, 0, 2), (3, 2, 0):
        check_cumsum(device, np.zeros(shape, "f4"))


@pytest.mark.parametrize(
    "run", [lambda device, x: reduce(device, "max", x), cumsum], ids=["reduce", "cumsum"]
)
def test_cancelled(device, run):
    device.launch.cancel()
    with pytest.raises(Cancelled):
        run(device, np.ones((3, 1000, 1), "f4"))
