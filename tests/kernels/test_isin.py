"""`isin_few` and `isin_range`."""

import numpy as np
import pytest

from tests.support.arrays import WORDS, any_bits
from tests.support.kernel_checks import check_isin_few, check_isin_range


@pytest.mark.parametrize("dtype", WORDS)
def test_few_values(device, rng, dtype):
    pool = any_bits(rng, dtype, 20)
    pool[1] = pool[0] ^ np.iinfo(dtype).max // 2 + 1  # These two differ only in the top bit.
    for skew, (size, count) in enumerate([(0, 2), (1, 1), (70, 0), (1000, 1), (3001, 12)]):
        check_isin_few(device, rng.choice(pool, size), pool[:count], skew)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_a_range_anywhere_in_its_dtype(device, rng, dtype):
    limits = np.iinfo(dtype)
    for skew, low in enumerate([limits.min, (limits.min + limits.max) // 2 - 50, limits.max - 100]):
        within = np.array(range(low, low + 101), dtype)
        neighbours = [within + step for step in (0, 60, limits.max // 2 + 1)] + [within - 60]
        x = np.concatenate([*neighbours, any_bits(rng, dtype, 500)])
        for values in within[[0, -1]], within[[7]], rng.choice(within, 80):
            check_isin_range(device, x, values, skew)


@pytest.mark.parametrize("dtype", ["i1", "u1"])
def test_a_range_that_spans_its_dtype(device, dtype):
    x = np.arange(256).astype(dtype)
    check_isin_range(device, x, x[[0, 127, 128, 255]])
