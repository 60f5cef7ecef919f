"""`gather`, `gather_elements` and `put_rows`."""

import numpy as np
import pytest

from tensorsift_kernels.launch import BadElement, Cancelled
from tests.support import reference
from tests.support.arrays import DTYPES, WORDS, any_bits, assert_same, awkward, scrambled
from tests.support.kernel_checks import check_gather, check_gather_elements, gather, gather_elements

WIDTHS = [1, 2, 3, 4, 7, 8, 12, 16, 31, 48, 64, 65, 200, 1030, 4099]
EXTREMES = [2**63 - 1, -(2**63)]


def bad_position(call, *args):
    with pytest.raises(BadElement) as raised:
        call(*args)
    assert raised.value.operand == "indices"
    return raised.value.position


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gather_keeps_bits(device, rng, dtype):
    for shape, m in [((1, 1, 1), 1), ((2, 9, 5), 20), ((2, 3, 4), 0), ((0, 3, 4), 2), ((2, 3, 0), 2)]:
        check_gather(device, rng, awkward(rng, dtype, shape), m)


@pytest.mark.parametrize("dtype", WORDS)
@pytest.mark.parametrize("width", WIDTHS)
def test_gather_rows_of_any_width(device, rng, dtype, width):
    m = 2 + 3000 // width
    check_gather(device, rng, any_bits(rng, dtype, (1, m + 1, width)), m)
    check_gather(device, rng, any_bits(rng, dtype, (2, 3, width)), m, skew=1)


@pytest.mark.parametrize("dtype", WORDS)
@pytest.mark.parametrize(
    ("outer", "n", "m"),
    [(3000, 3, 1), (700, 5, 7), (300, 150, 1), (9, 500, 300), (2, 70, 8192), (2, 900, 8200)],
)
def test_gather_columns(device, rng, dtype, outer, n, m):
    check_gather(device, rng, any_bits(rng, dtype, (outer, n, 1)), m)


@pytest.mark.parametrize("dtype", WORDS)
@pytest.mark.parametrize(
    "shape", [(1, 50, 1), (7, 5, 3), (2, 4, 70), (1, 2, 4100), (2, 0, 3), (0, 2, 3)], ids=str
)
def test_gather_with_fill(device, rng, dtype, shape):
    x, fill, n = any_bits(rng, dtype, shape), any_bits(rng, dtype, ()), shape[1]
    indices = np.array([n, -n - 1, *EXTREMES, *rng.integers(-2 * n - 1, 2 * n + 1, 2 + 500 // shape[2])])
    indices = rng.permutation(indices)
    assert_same(gather(device, x, indices, fill), reference.gather(x, indices, 1, fill))


@pytest.mark.parametrize(
    ("shape", "m"),
    [((1, 9, 1), 6000), ((3, 9, 2), 700), ((1, 9, 1100), 5), ((0, 9, 2), 700), ((2, 9, 0), 700)],
)
def test_gather_reports_the_first_bad_index(device, rng, shape, m):
    x = any_bits(rng, "u4", shape)
    for position, bad in zip([0, m // 3, m // 2, m - 1], [9, -10, *EXTREMES], strict=True):
        indices = rng.integers(-9, 9, m)
        indices[position::101] = bad
        assert bad_position(gather, device, x, indices) == position


def test_no_index_fits_an_empty_axis(device):
    assert bad_position(gather, device, np.zeros((2, 0, 3), "f4"), np.array([0, 0])) == 0
    assert bad_position(gather_elements, device, np.zeros((2, 0), "f4"), np.zeros((2, 3), np.int64), 1) == 0


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gather_elements_keeps_bits(device, rng, dtype):
    for shape, axis, m in [((5,), 0, 9), ((4, 6), 0, 3), ((4, 6), 1, 11), ((4, 6), 1, 0), ((0, 6), 1, 2)]:
        check_gather_elements(device, rng, awkward(rng, dtype, shape), axis, m)


@pytest.mark.parametrize("dtype", WORDS)
@pytest.mark.parametrize("shape", [(900, 3), (3, 900), (50, 70), (11, 13, 17)], ids=str)
def test_gather_elements_on_every_axis(device, rng, dtype, shape):
    for axis, extent in enumerate(shape):
        for m in (1, 2, extent + 1):
            check_gather_elements(device, rng, any_bits(rng, dtype, shape), axis, m)


@pytest.mark.parametrize("shape", [(300, 2, 3), (2, 3, 511), (2, 2, 513), (7, 6, 5, 4, 3)], ids=str)
def test_gather_elements_from_a_corner(device, rng, shape):
    whole = any_bits(rng, "u4", tuple(extent + 1 for extent in shape))
    for axis, extent in enumerate(shape):
        check_gather_elements(device, rng, whole[tuple(map(slice, shape))], axis, extent)


@pytest.mark.parametrize("width", [1, 2, 3, 4, 8, 33, 64, 100, 192])
def test_sources_beyond_the_cache(device, rng, width):
    """Such sources are prefetched by offset, which lists offsets past the end of each batch."""
    for outer, m in [(1, 3000), (2, 700), (2, 9000)]:
        check_gather(device, rng, any_bits(rng, "u1", (outer, 300_000 // width, width)), m)
    if f"u{width}" in WORDS:
        for axis in (0, 1):
            check_gather_elements(device, rng, any_bits(rng, f"u{width}", (601, 503)), axis, 9)


@pytest.mark.parametrize("dtype", WORDS)
def test_gather_elements_with_any_strides(device, rng, dtype):
    for _ in range(15):
        x = any_bits(rng, dtype, tuple(rng.choice([1, 2, 5, 11], rng.integers(1, 5))))
        axis, m = int(rng.integers(x.ndim)), int(rng.integers(1, 9))
        check_gather_elements(device, rng, x, axis, m, lambda operand: scrambled(rng, operand))


def test_gather_elements_with_broadcast_operands(device, rng):
    x = np.broadcast_to(any_bits(rng, "u4", (1, 30, 20)), (4, 30, 20))
    indices = np.broadcast_to(rng.integers(-30, 30, (4, 50, 1)), (4, 50, 20))
    assert_same(gather_elements(device, x, indices, 1), reference.gather_elements(x, indices, 1))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("order", ["C", "F"])
def test_gather_elements_reports_the_first_bad_index(device, rng, axis, order):
    x = any_bits(rng, "u2", (60, 60))
    for position, bad in zip([0, 59, 1234, 3599], [60, -61, *EXTREMES], strict=True):
        indices = rng.integers(-60, 60, (60, 60))
        indices.flat[position::101] = bad
        assert bad_position(gather_elements, device, x, np.asarray(indices, order=order), axis) == position


@pytest.mark.parametrize("dtype", WORDS)
@pytest.mark.parametrize("width", [0, *WIDTHS])
def test_put_rows(device, rng, dtype, width):
    n = 3 + 3000 // (width + 1)
    for m in (0, n // 2, n):
        x, rows, positions = (
            any_bits(rng, dtype, (n, width)),
            any_bits(rng, dtype, (m, width)),
            rng.permutation(n)[:m],
        )
        table, operands = device.put(x, skew=1), (device.put(positions), device.put(rows))
        allocated = device.allocated
        device.backend.put_rows(device.launch, table, *operands)
        assert device.allocated == allocated
        x[positions] = rows
        assert_same(device.get(table), x)


def test_large(device, rng):
    x = any_bits(rng, "u4", (1200, 1920))
    for shape, m in [((1, 18_000, 128), 20_000), ((1, 92_160, 25), 90_000), ((1200, 1920, 1), 1900)]:
        check_gather(device, rng, x.reshape(shape), m)
    for axis in (0, 1):
        check_gather_elements(device, rng, x, axis, x.shape[axis])


def test_cancelled(device):
    x, indices = np.zeros((1, 5, 3), "f4"), np.zeros(5000, np.int64)
    device.launch.cancel()
    with pytest.raises(Cancelled):
        gather(device, x, indices)
    with pytest.raises(Cancelled):
        gather_elements(device, x.ravel(), indices, 0)
