"""`embedding_bag`."""

import numpy as np
import pytest

from tensorsift_kernels.backend import Pooling
from tensorsift_kernels.launch import BadElement, Cancelled
from tests.support import reference
from tests.support.arrays import FLOATS, assert_same, awkward, moderate


def embedding_bag(device, table, indices, offsets, mode="sum", weights=None, padding_idx=None, skew=0):
    out = device.out(table.dtype, (len(offsets), table.shape[1]), skew)
    operands = [device.put(np.array(operand, np.int64), skew) for operand in (indices, offsets)]
    weights = None if weights is None else device.put(weights, skew)
    pooling, held = Pooling[mode.upper()], device.put(table, skew)
    device.backend.embedding_bag(device.launch, held, *operands, weights, pooling, out, padding_idx)
    return device.get(out)


def random_bags(rng, n, m, bags):
    return rng.integers(n, size=m), np.sort([0, *rng.integers(0, m + 1, bags - 1)])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("d", [1, 3, 5, 8, 13, 16, 17, 32, 33, 64, 65, 90, 127, 128, 130, 230, 300])
def test_every_mode_and_width(device, rng, dtype, d):
    table = moderate(rng, dtype, (23, d))
    indices, offsets = random_bags(rng, 23, 90, 25)
    weights = moderate(rng, np.promote_types("f4", f"f{dtype.itemsize}"), 90)
    for options in ({"mode": "sum"}, {"mode": "max"}, {"weights": weights}):
        got = embedding_bag(device, table, indices, offsets, **options, skew=d % 2)
        np.testing.assert_array_equal(got, reference.embedding_bag(table, indices, offsets, **options))
    np.testing.assert_allclose(
        reference.numbers(embedding_bag(device, table, indices, offsets, "mean")),
        reference.numbers(reference.embedding_bag(table, indices, offsets, "mean")),
        rtol=1e-6,
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_max_propagates_nan_and_infinities(device, rng, dtype):
    table = awkward(rng, dtype, (40, 19))
    indices, offsets = random_bags(rng, 40, 100, 40)
    got = embedding_bag(device, table, indices, offsets, "max")
    want = reference.embedding_bag(table, indices, offsets, "max")
    np.testing.assert_array_equal(reference.numbers(got), reference.numbers(want))


@pytest.mark.parametrize("padding_idx", [-1, 0, 4, 23, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("d", [3, 13, 130])
def test_padding_is_no_part_of_a_bag(device, rng, d, padding_idx):
    table, weights = moderate(rng, np.float32, (23, d)), moderate(rng, np.float32, 2600)
    table[[0, 4]] = np.where(np.isin([[0], [4]], padding_idx), np.nan, table[[0, 4]])
    indices, offsets = random_bags(rng, 23, 2600, 900)
    indices[rng.random(2600) < 0.6] = padding_idx
    for options in ({"mode": "sum"}, {"mode": "max"}, {"mode": "mean"}, {"weights": weights}):
        got = embedding_bag(device, table, indices, offsets, padding_idx=padding_idx, **options)
        want = reference.embedding_bag(table, indices, offsets, padding_idx=padding_idx, **options)
        np.testing.assert_allclose(got, want, rtol=1e-6, equal_nan=False)


def test_padding_needs_no_rows_and_excuses_no_other_index(device):
    table = np.ones((5, 2), np.float32)
    assert_same(embedding_bag(device, table[:0], [-1, -1], [0], padding_idx=-1), np.zeros((1, 2), np.float32))
    with pytest.raises(BadElement) as caught:
        embedding_bag(device, table, [-1, 4, -2], [0], padding_idx=-1)
    assert caught.value.position == 2


def test_max_keeps_the_first_of_equal_zeros(device):
    got = embedding_bag(device, np.float32([[-0.0, 0.0], [0.0, -0.0]]), [0, 1], [0], "max")
    assert_same(got, np.float32([[-0.0, 0.0]]))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_empty_bags_give_zeros(device, mode):
    table = np.float32([[-1, -2], [-3, -6]])
    got = embedding_bag(device, table, [0, 1], [0, 0, 2], mode)
    assert_same(got[[0, 2]], np.zeros((2, 2), np.float32))
    assert_same(embedding_bag(device, table[:0], [], [0, 0], mode), np.zeros((2, 2), np.float32))


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_short_floats_are_summed_wide(device, dtype):
    got = embedding_bag(device, np.ones((1, 2), dtype), np.zeros(4096), [0])
    assert_same(got, np.full((1, 2), 4096, dtype))


def test_a_table_larger_than_the_cache(device, rng):
    table = moderate(rng, np.float32, (7000, 20))
    indices, offsets = random_bags(rng, 7000, 1000, 30)
    want = reference.embedding_bag(table, indices, offsets)
    assert_same(embedding_bag(device, table, indices, offsets), want)


@pytest.mark.parametrize("bags", [1, 3, 700])
def test_thousands_of_indices(device, rng, bags):
    table = moderate(rng, np.float32, (50, 40))
    indices, offsets = random_bags(rng, 50, 2600, bags)
    assert_same(
        embedding_bag(device, table, indices, offsets), reference.embedding_bag(table, indices, offsets)
    )


def test_empty_outputs(device):
    assert embedding_bag(device, np.ones((3, 0), np.float32), [1], [0]).shape == (1, 0)
    assert embedding_bag(device, np.ones((3, 2), np.float32), [], []).shape == (0, 2)


@pytest.mark.parametrize(
    ("offsets", "position"),
    [([1, 2], 0), ([-1], 0), ([0, 5, 1], 1), ([0, 2, 1], 2), ([0, -1], 1), ([0] * 700 + [4, 3], 700)],
)
def test_bad_offsets_are_named_before_bad_indices(device, offsets, position):
    with pytest.raises(BadElement) as caught:
        embedding_bag(device, np.ones((2, 2), np.float32), [9, 0, 1], offsets)
    assert (caught.value.position, caught.value.operand) == (position, "offsets")


@pytest.mark.parametrize("bad", [5, -1, -6, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize(("d", "offsets"), [(4, [0, 100, 600]), (0, [0]), (4, [])])
def test_the_first_bad_index_is_named(device, bad, d, offsets):
    indices = np.zeros(1000, np.int64)
    indices[[333, 900]] = bad
    with pytest.raises(BadElement) as caught:
        embedding_bag(device, np.ones((5, d), np.float32), indices, offsets)
    assert (caught.value.position, caught.value.operand) == (333, "indices")


def test_cancelled(device):
    device.launch.cancel()
    with pytest.raises(Cancelled):
        embedding_bag(device, np.ones((5, 4), np.float32), [1, 2], [0])
