"""`match`, `cond_take` and `nonzero`."""

import numpy as np
import pytest

from tensorsift_kernels.backend import NONZERO, KeyRange
from tensorsift_kernels.expression import Opcode
from tensorsift_kernels.launch import Cancelled
from tests.support import reference
from tests.support.arrays import DTYPES, FLOATS, WORDS, any_bits, assert_same, awkward, bits, coin
from tests.support.kernel_checks import apply, check_cond_take, check_nonzero

DENSITIES = [0, 0.002, 0.045, 0.2, 0.5, 0.99, 1]


def keys(x):
    magnitude = (1 << 8 * x.itemsize - 1) - 1
    return np.where(bits(x) > magnitude, bits(x) ^ magnitude, bits(x)) if x.dtype in FLOATS else bits(x)


def passes(x, test):
    distances = np.subtract(keys(x), np.array(test.low, bits(x).dtype))
    return np.asarray((distances <= test.span) != test.outside)


def key_ranges(rng, x):
    """The extremes, and ranges that end exactly on elements of `x`."""
    top = (1 << 8 * x.itemsize) - 1
    yield from (NONZERO, KeyRange(0, top), KeyRange(top, top, outside=True), KeyRange(top, 1))
    for outside in (False, True):
        low, high = map(int, rng.choice(keys(x).ravel(), 2))
        yield KeyRange(low, (high - low) & top, outside)


def patchy(rng, size):
    """A mask whose density changes every few hundred elements."""
    return coin(rng, size, np.repeat(rng.choice(DENSITIES, size // 700 + 1), 700)[:size])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_match(device, rng, dtype):
    for skew, shape in enumerate([(2113,), (), (63,), (2, 64), (1500,)]):
        x = awkward(rng, dtype, shape)
        for test in key_ranges(rng, x):
            assert_same(apply(device, Opcode.MATCH, x, parameter=test, skew=skew), passes(x, test))


def test_match_of_nothing(device):
    assert apply(device, Opcode.MATCH, np.zeros((3, 0), "f4"), parameter=NONZERO).shape == (3, 0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_compaction_by_key_range(device, rng, dtype):
    tested, x = awkward(rng, dtype, (37, 61)), any_bits(rng, "u2", (37, 61))
    for test in key_ranges(rng, tested):
        mask = passes(tested, test)
        got = device.backend.cond_take(device.launch, device.put(x), device.put(tested, 1), test)
        for view, want in zip(got, reference.cond_take(x, mask), strict=True):
            assert_same(device.get(view), want)
        coordinates = device.backend.nonzero(device.launch, device.put(tested), test)
        assert_same(device.get(coordinates), reference.nonzero(mask))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_cond_take_sizes(device, rng, dtype):
    for skew, shape in enumerate([(), (0,), (2, 0), (1,), (63,), (64,), (5, 13), (1023,), (1024,), (2049,)]):
        for density in (0.5, 1):
            check_cond_take(device, awkward(rng, dtype, shape), coin(rng, shape, density), skew)


@pytest.mark.parametrize("dtype", WORDS)
@pytest.mark.parametrize("density", DENSITIES)
def test_cond_take_densities(device, rng, dtype, density):
    check_cond_take(device, any_bits(rng, dtype, 20_011), coin(rng, 20_011, density))


@pytest.mark.parametrize("dtype", WORDS)
def test_cond_take_where_density_changes(device, rng, dtype):
    check_cond_take(device, any_bits(rng, dtype, 45_001), patchy(rng, 45_001), skew=3)


@pytest.mark.parametrize("position", [0, 63, 64, 1023, 1024, 9_999])
def test_a_lone_element(device, rng, position):
    mask = np.arange(10_000) == position
    check_cond_take(device, any_bits(rng, "u4", 10_000), mask)
    check_nonzero(device, mask.reshape(100, 100))


@pytest.mark.parametrize(
    "shape",
    [(0,), (3, 0, 2), (1,), (9001,), (5000, 1), (1, 5000), (2001, 3), (49, 103), (7, 1, 11, 98), (3, 4100)],
    ids=str,
)
def test_nonzero_shapes(device, rng, shape):
    for skew, density in enumerate(DENSITIES):
        check_nonzero(device, coin(rng, shape, density), skew)


def test_nonzero_of_the_highest_rank(device, rng):
    check_nonzero(device, coin(rng, tuple(rng.permutation([2] * 9 + [3] + [1] * 22))))


def test_nonzero_where_density_changes(device, rng):
    check_nonzero(device, patchy(rng, 35 * 36 * 37).reshape(35, 36, 37))


def test_large(device, rng):
    shape = (211, 107, 97)
    for mask in (patchy(rng, np.prod(shape)).reshape(shape), coin(rng, shape, 0.01)):
        check_cond_take(device, any_bits(rng, "u4", shape), mask)
        check_nonzero(device, mask)


def test_cancelled(device, rng):
    mask = device.put(coin(rng, 5000))
    device.launch.cancel()
    with pytest.raises(Cancelled):
        apply(device, Opcode.MATCH, device.get(mask), parameter=NONZERO)
    with pytest.raises(Cancelled):
        device.backend.cond_take(device.launch, mask, mask, NONZERO)
    with pytest.raises(Cancelled):
        device.backend.nonzero(device.launch, mask, NONZERO)
