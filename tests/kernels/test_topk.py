"""`topk` and `most_kept`."""

import numpy as np
import pytest

from tensorsift_kernels.cpu.ops.topk import sample_threshold
from tensorsift_kernels.launch import Cancelled
from tests.support import reference
from tests.support.arrays import DTYPES, SIZES, assert_same, awkward, coin, patterned, scrambled
from tests.support.kernel_checks import check_topk


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_ranks_awkward_values(device, rng, dtype, largest):
    for shape, k in [
        ((21, 7, 1), 3),
        ((3, 700, 1), 9),
        ((2, 300, 1), 300),
        ((2, 90, 5), 40),
        ((1, 70, 35), 4),
    ]:
        x = awkward(rng, dtype, shape)
        check_topk(device, x, k, largest, skew=1)
        check_topk(device, x, k, largest, coin(rng, shape, 0.3))


@pytest.mark.parametrize(
    ("x", "k", "largest", "want"),
    [
        ([4, np.nan, 9, 1], 2, True, [1, 2]),
        ([4, -np.nan, 9, 1], 2, False, [3, 0]),
        ([-0.0, 0.0, -0.0], 2, True, [0, 1]),
        ([-0.0, 0.0, -0.0], 2, False, [0, 1]),
        ([7] * 6, 3, True, [0, 1, 2]),
        (range(1, 41), 33, True, range(39, 6, -1)),
    ],
)
def test_documented_cases(device, x, k, largest, want):
    x = np.float32(x).reshape(1, -1, 1)
    values, indices = device.out(np.float32, (1, k, 1)), device.out(np.int64, (1, k, 1))
    device.backend.topk(device.launch, device.put(x), largest, values, indices)
    assert device.get(indices).ravel().tolist() == list(want)
    assert_same(device.get(values), x[:, list(want)])


@pytest.mark.parametrize("shape", [(0, 5, 1), (2, 5, 0), (2, 0, 3), (2, 3, 1)])
def test_nothing_to_select(device, shape):
    check_topk(device, np.ones(shape, np.float32), 2 if 0 in shape[::2] else 0)


@pytest.mark.parametrize("dtype", SIZES, ids=str)
@pytest.mark.parametrize("n", [1, 2, 15, 16, 17, 33, 63, 64, 65, 129, 200, 1025])
def test_every_length_and_k(device, rng, dtype, n):
    x = awkward(rng, dtype, (19 if n < 100 else 3, n, 1))
    for k in sorted({1, min(n, 8), min(n, 17), (n + 1) // 2, n}):
        check_topk(device, x, k, largest=k % 2 == 1)


@pytest.mark.parametrize("dtype", SIZES, ids=str)
@pytest.mark.parametrize(
    "shape", [(5, 3, 2), (2, 9, 17), (1, 300, 32), (3, 40, 50), (1, 20, 300), (2, 2001, 3)]
)
def test_inner_axes(device, rng, dtype, shape):
    x = awkward(rng, dtype, shape)
    for k in sorted({1, min(shape[1], 16), min(shape[1], 70)}):
        check_topk(device, x, k, skew=3)


@pytest.mark.parametrize(
    "pattern",
    [
        "ascending",
        "descending",
        "constant",
        "relu",
        "periodic",
        "sawtooth",
        "mostly -inf",
        "mostly nan",
        "every magnitude",
    ],
)
def test_order_and_ties_do_not_matter(device, rng, pattern):
    for shape, k in [
        ((1, 9001, 1), 10),
        ((1, 9001, 1), 1500),
        ((1, 9001, 1), 37),
        ((2, 1500, 2), 50),
        ((1, 300, 33), 5),
    ]:
        check_topk(device, patterned(rng, pattern, shape), k, largest=k != 50)


@pytest.mark.parametrize("largest", [True, False])
def test_sorted_rows_keep_their_ties_in_order(device, rng, largest):
    x = np.sort(rng.integers(-50, 50, (2, 401, 1), np.int16), 1)
    x[1, -1] = 0  # Only its last element keeps this row from being sorted.
    check_topk(device, x, 401, largest)


@pytest.mark.parametrize("dtype", [np.int32, np.uint64])
@pytest.mark.parametrize("largest", [True, False])
def test_extreme_integers_are_not_mistaken_for_padding(device, rng, dtype, largest):
    extremes = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    for shape, k in [((20, 6, 1), 5), ((2, 3000, 1), 20), ((2, 500, 1), 400)]:
        for x in (np.full(shape, extremes[0]), np.full(shape, extremes[1]), rng.choice(extremes, shape)):
            check_topk(device, x, k, largest, coin(rng, shape))


@pytest.mark.parametrize("density", [0, 0.02, 0.6, 1])
@pytest.mark.parametrize(
    ("shape", "k"), [((18, 9, 1), 4), ((3, 1300, 1), 30), ((2, 150, 5), 20), ((2, 50, 40), 3)]
)
def test_masks_of_any_layout(device, rng, shape, k, density):
    x = awkward(rng, np.float32, shape)
    check_topk(device, x, k, False, scrambled(rng, coin(rng, shape, density)))
    for axis in range(3):
        check_topk(device, x, k, True, coin(rng, (*shape[:axis], 1, *shape[axis + 1 :]), density))


@pytest.mark.parametrize("density", [None, 0, 0.003, 0.3])
@pytest.mark.parametrize("dtype", SIZES, ids=str)
def test_one_row_with_a_large_k(device, rng, dtype, density):
    """Threads sort partitions of the keys, which ties and padding make uneven or empty."""
    for n, k in [(700, 700), (900, 301), (9000, 70)]:
        mask = None if density is None else coin(rng, (1, n, 1), density)
        varied = awkward(rng, dtype, (1, n, 1))
        extremes = np.sort(varied, 1)[:, rng.choice([0, -1], n)]
        for x in (varied, extremes, varied[:, np.zeros(n, int)]):
            check_topk(device, x, k, largest=n != 900, mask=mask)


@pytest.mark.parametrize("pattern", ["ascending", "periodic", "relu", "every magnitude"])
def test_long_rows(device, rng, pattern):
    x = patterned(rng, pattern, (1, 400_002, 1))
    check_topk(device, x, 100)
    check_topk(device, x, 30_000)
    check_topk(device, x, 60_000, mask=coin(rng, x.shape, 0.9))
    check_topk(device, x.astype(np.float64).reshape(1, -1, 2), 200_001, largest=False)


def test_a_sample_that_misleads_changes_nothing(device, rng, monkeypatch):
    monkeypatch.setattr(sample_threshold, "MARGIN", -3)  # Nearly every threshold is then too high.
    check_topk(device, awkward(rng, np.float64, (7, 70_001, 1)), 2500)
    check_topk(device, patterned(rng, "periodic", (7, 70_002, 1)), 2500, largest=False)


def test_an_inner_axis_is_not_transposed_whole(device, rng):
    x = device.put(rng.standard_normal((1, 20_000, 200), np.float32))
    values, indices = device.out(np.float32, (1, 40, 200)), device.out(np.int64, (1, 40, 200))
    before = device.allocated
    device.backend.topk(device.launch, x, True, values, indices)
    assert device.allocated - before < x.nbytes // 4


@pytest.mark.parametrize("shape", [(40, 5, 1), (1, 5000, 1)])
def test_a_cancelled_topk_raises(device, shape):
    x, out = device.put(np.ones(shape, np.float32)), (shape[0], 2, 1)
    device.launch.cancel()
    with pytest.raises(Cancelled):
        device.backend.topk(device.launch, x, True, device.out(np.float32, out), device.out(np.int64, out))


@pytest.mark.parametrize(
    "shape",
    [(0, 3, 2), (2, 0, 2), (1, 1, 1), (70, 5, 1), (3, 1000, 1), (2, 300, 11), (1, 9, 1100), (4, 1, 6)],
)
def test_most_kept(device, rng, shape):
    for density in (0, 0.3, 1):
        dense = coin(rng, shape, density)
        shared = [np.broadcast_to(dense[(slice(None),) * axis + (slice(1),)], shape) for axis in range(3)]
        for mask in (dense, scrambled(rng, dense), *shared):
            want = reference.truth(mask).sum(1).max(initial=0)
            assert device.backend.most_kept(device.launch, device.put(mask, skew=1)) == want
