"""`cast`."""

import math

import numpy as np
import pytest

from tensorsift_kernels.launch import BadElement, Cancelled
from tests.support import reference
from tests.support.arrays import DTYPES, FLOATS, INTEGERS, assert_same, awkward, bits

FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = FLOATS


def cast(device, x, dtype, skew=0):
    out = device.out(dtype, x.shape, skew)
    device.backend.cast(device.launch, device.put(x, skew), out)
    return device.get(out)


def fits(x, dtype):
    if dtype not in INTEGERS:
        return np.ones(x.shape, bool)
    info = np.iinfo(dtype)
    return np.array(
        [math.isfinite(v) and info.min <= int(v) <= info.max for v in reference.numbers(x).tolist()]
    )


def near_limits(dtype):
    """The values of `dtype` on and around the limits of every integer."""
    limits = [sign * 2**power for power in (0, 7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1)]
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            close = np.array([float(limit + step) for limit in limits for step in (-1, 0)]).astype(dtype)
        return np.concatenate([bits(close) - 1, bits(close), bits(close) + 1]).view(dtype)
    if dtype not in INTEGERS:
        return np.array([False, True])
    info = np.iinfo(dtype)
    close = [limit + step for limit in limits for step in (-1, 0, 1)]
    return np.array([value for value in close if info.min <= value <= info.max], dtype)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_every_pair(device, rng, source):
    x = np.concatenate([awkward(rng, source, 600), near_limits(source)])
    for dtype in DTYPES:
        if dtype != source:
            kept = x[fits(x, dtype)]
            assert_same(cast(device, kept, dtype), reference.cast(kept, dtype))


@pytest.mark.parametrize("source", INTEGERS + FLOATS, ids=str)
def test_each_value_that_does_not_fit_is_refused(device, rng, source):
    values = np.concatenate([near_limits(source), awkward(rng, source, 10)])
    for dtype in INTEGERS:
        for value in values[~fits(values, dtype)]:
            with pytest.raises(BadElement) as caught:
                cast(device, np.array([1, value], source), dtype)
            assert (caught.value.position, caught.value.operand) == (1, "x")


@pytest.mark.parametrize("position", [0, 17, 255, 256, 4000, 9999])
@pytest.mark.parametrize(
    ("source", "bad", "dtype"), [("f4", np.nan, "i4"), ("u1", 128, "i1"), ("i1", -1, "u1")]
)
def test_the_first_bad_value_is_named(device, position, source, bad, dtype):
    x = np.ones(10_000, source)
    x[position::700] = bad
    with pytest.raises(BadElement) as caught:
        cast(device, x, dtype)
    assert caught.value.position == position


@pytest.mark.parametrize("source", [FLOAT16, BFLOAT16], ids=str)
def test_every_short_float_widens_exactly(device, source):
    x = np.arange(1 << 16, dtype=np.uint16).view(source)
    assert_same(cast(device, x, FLOAT32), reference.cast(x, FLOAT32))


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("source", [FLOAT32, FLOAT64], ids=str)
def test_floats_round_once(device, rng, source, dtype):
    """For a value just beside a tie, rounding first to float32 would land on the tie."""
    infinity = int(bits(np.array(np.inf, dtype)))
    below = np.uint16([0, 1, 2, infinity - 2, *rng.integers(0, infinity - 1, 500)])
    ties = below.view(dtype).astype(source) / 2 + (below + 1).view(dtype).astype(source) / 2
    ties = np.append(ties, ties[3] + (ties[3] - below.view(dtype)[3].astype(source)) * 2)  # With infinity.
    x = np.concatenate([bits(ties) - 1, bits(ties), bits(ties) + 1]).view(source)
    x = np.concatenate([x, -x])
    assert_same(cast(device, x, dtype), reference.cast(x, dtype))


@pytest.mark.parametrize("source", ["int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize(("dtype", "precision"), [(FLOAT16, 11), (BFLOAT16, 8), (FLOAT32, 24), (FLOAT64, 53)])
def test_integers_round_once(device, source, dtype, precision):
    info = np.iinfo(source)
    ties = [(2**precision + odd) << shift for odd in (1, 3) for shift in range(64 - precision)]
    close = [sign * (tie + step) for tie in ties for step in (-1, 0, 1) for sign in (1, -1)]
    x = np.array([value for value in close if info.min <= value <= info.max], source)
    assert_same(cast(device, x, dtype), reference.cast(x, dtype))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (255,), (256,), (257,), (7, 1111)], ids=str)
@pytest.mark.parametrize("skew", [0, 1])
def test_shapes_and_addresses(device, rng, shape, skew):
    for source, dtype in [(FLOAT32, FLOAT16), (np.int8, np.int64), (FLOAT64, bool)]:
        x = awkward(rng, source, shape)
        assert_same(cast(device, x, dtype, skew), reference.cast(x, dtype))


def test_cancelled(device):
    device.launch.cancel()
    with pytest.raises(Cancelled):
        cast(device, np.ones(1000, np.float32), np.int8)
