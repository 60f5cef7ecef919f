"""`score` and `search`."""

import ml_dtypes
import numpy as np
import pytest

from tensorsift_kernels.backend import Metric
from tensorsift_kernels.launch import Cancelled
from tensorsift_kernels.query_groups import QueryGroup
from tests.support import reference
from tests.support.arrays import FLOATS, assert_same, awkward, coin, moderate, normal
from tests.support.kernel_checks import check_search, score, search
from tests.support.searches import random_groups

each_metric = pytest.mark.parametrize("metric", Metric, ids=lambda metric: metric.name.lower())
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


@each_metric
@each_float
def test_scores_are_accurate(device, rng, dtype, metric):
    for n, d, q in [(1, 1, 1), (67, 5, 2), (130, 24, 15), (3, 43, 37), (9, 300, 1)]:
        table, queries = normal(rng, dtype, n, d, q)
        want = reference.score(table, queries, metric.name.lower())
        tolerance = 8 * np.finfo(queries.dtype).eps * (1 if metric is Metric.COSINE else d)
        np.testing.assert_allclose(score(device, table, queries, metric, skew=1), want, tolerance, tolerance)


@pytest.mark.parametrize("metric", [Metric.DOT, Metric.L2])
def test_whole_numbers_score_exactly_at_every_length(device, rng, metric):
    for d, q in [
        *((d, d % 8 + 1) for d in range(35)),
        *((d, 1) for d in range(72, 80)),
        (256, 15),
        (257, 15),
    ]:
        table, queries = moderate(rng, np.float16, (2 * d + 1, d)), moderate(rng, np.float32, (q, d))
        want = reference.score(table, queries, metric.name.lower())
        np.testing.assert_array_equal(score(device, table, queries, metric), want)


@each_metric
@each_float
@pytest.mark.parametrize("d", [6, 21, 77, 259])
def test_a_score_depends_only_on_its_row_and_query(device, rng, dtype, metric, d):
    table, queries = normal(rng, dtype, 83, d, 47)
    table[:9], table[9], queries[0] = awkward(rng, dtype, (9, d)), 0, 0
    scores = score(device, table, queries, metric)
    for n, q in [(1, 47), (83, 1), (30, 2), (5, 7), (70, 12)]:
        rows, chosen = rng.permutation(83)[:n], rng.permutation(47)[:q]
        assert_same(score(device, table[rows], queries[chosen], metric, skew=3), scores[np.ix_(chosen, rows)])
    mask = coin(rng, (1, 83))
    check_search(device, table, queries[:5], metric, 83, mask=mask, scores=scores[:5])


@pytest.mark.parametrize("q", [1, 32])
def test_distances_are_accurate_far_from_the_origin(device, q):
    table, queries = np.float32([[50000, 50002], [50001, 50000]]), np.full((q, 2), 50000, np.float32)
    assert score(device, table, queries, Metric.L2).tolist() == [[4, 1]] * q


@pytest.mark.parametrize("repeats", [1, 9])
def test_cosine_with_a_zero_vector_is_zero(device, repeats):
    vectors = np.tile(np.float32([[0, -0.0], [3, 4], [-6, -8]]), repeats)
    np.testing.assert_allclose(
        score(device, vectors, vectors, Metric.COSINE), [[0, 0, 0], [0, 1, -1], [0, -1, 1]], rtol=1e-6
    )


@each_metric
@each_float
@pytest.mark.parametrize(("d", "q"), [(2, 1), (19, 1), (24, 40), (300, 9)])
def test_a_row_that_is_not_finite_gets_the_worst_score(device, rng, dtype, metric, d, q):
    table, queries = normal(rng, dtype, 150, d, q)
    queries[1:2], want = 0, score(device, table, queries * (np.arange(q) != 1)[:, None], metric)
    non_finite = rng.permutation(150)[:30]
    table[non_finite, rng.integers(d, size=30)] = [np.nan, np.inf, -np.inf] * 10
    want[:, non_finite] = np.inf if metric is Metric.L2 else -np.inf
    assert_same(score(device, table, queries, metric), want)
    for mask in (None, coin(rng, (1, 150))):
        check_search(device, table, queries, metric, 140, metric is not Metric.L2, mask, want)


@each_float
@pytest.mark.parametrize("d", [3, 50, 384])
def test_cosines_stay_within_one(device, rng, dtype, d):
    table, queries = normal(rng, dtype, 60, d, 0)
    queries = np.concatenate([table, -table]).astype(queries.dtype)
    for chosen in (queries, queries[:1]):
        scores = score(device, table, chosen, Metric.COSINE)
        assert np.abs(scores).max() <= 1
        np.testing.assert_allclose(scores.diagonal(), 1, 8 * np.finfo(scores.dtype).eps)


@each_float
@pytest.mark.parametrize(("d", "q"), [(2, 1), (19, 1), (24, 40)])
def test_cosines_are_right_at_every_magnitude(device, rng, dtype, d, q):
    limits = ml_dtypes.finfo(dtype)
    exponents = np.linspace(limits.minexp - limits.nmant, limits.maxexp - 1, 280).astype(int)
    table = np.ldexp(rng.uniform(-1.9, 1.9, (280, d)), exponents[:, None]).astype(dtype)
    queries = normal(rng, dtype, 0, d, q)[1]
    want, tolerance = reference.score(table, queries, "cosine"), 8 * np.finfo(queries.dtype).eps
    np.testing.assert_allclose(score(device, table, queries, Metric.COSINE), want, 0, tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("repeats", [1, 8])
def test_a_product_that_overflows_on_its_way_is_still_right(device, dtype, repeats):
    huge = 2.0 ** (np.finfo(dtype).maxexp - 1)
    table = np.array([[huge, huge], [huge, huge * 0.75], [huge, -huge], [-huge, huge]], dtype)
    table, queries = (np.pad(x, ((0, 0), (0, 2 * repeats - 2))) for x in (table, np.array([[4, -4]], dtype)))
    assert_same(score(device, table, queries, Metric.DOT), np.array([[0, huge, np.inf, -np.inf]], dtype))


@pytest.mark.parametrize(("n", "d", "q", "k"), [(0, 3, 2, 0), (5, 3, 0, 2), (5, 3, 2, 0), (5, 0, 2, 3)])
def test_empty_extents(device, rng, n, d, q, k):
    table, queries = normal(rng, np.float32, n, d, q)
    check_search(device, table, queries, Metric.COSINE, k)


@each_metric
@each_float
def test_search_is_topk_of_score(device, rng, dtype, metric):
    for n, d, q, k in [(1, 3, 1, 1), (700, 9, 3, 5), (150, 8, 35, 20), (200, 2, 2, 200)]:
        check_search(device, *normal(rng, dtype, n, d, q), metric, k, largest=metric is not Metric.L2)


@pytest.mark.parametrize("largest", [True, False])
def test_search_ranks_ties_nans_and_sorted_tables(device, rng, largest):
    queries = np.float32([[1, 1], [-1, 0], [0, 0]])
    ties, rising = moderate(rng, np.float32, (3000, 2)), np.arange(6000, dtype=np.float32).reshape(-1, 2)
    for table in (ties, rising, awkward(rng, np.float32, (3000, 2))):
        scores = score(device, table, queries, Metric.DOT)
        for k in (3, 150):
            check_search(device, table, queries, Metric.DOT, k, largest, scores=scores)


@pytest.mark.parametrize("density", [0, 0.01, 0.1, 0.6, 1])
@pytest.mark.parametrize(("n", "q", "masks"), [(2500, 1, 1), (900, 3, 1), (1300, 3, 3), (130, 19, 19)])
def test_masked_search(device, rng, n, q, masks, density):
    table, queries = moderate(rng, np.float32, (n, 5 + q)), moderate(rng, np.float32, (q, 5 + q))
    scores = reference.score(table, queries, "l2")
    check_search(device, table, queries, Metric.L2, 12, False, coin(rng, (masks, n), density), scores)


@pytest.mark.parametrize(
    ("n", "d", "q", "k"),
    [(150_001, 7, 3, 10), (40_001, 9, 1, 10), (1500, 700, 41, 4), (300, 4, 1600, 7), (30_000, 3, 90, 29_000)],
)
def test_many_chunks_batches_and_rounds(device, rng, n, d, q, k):
    table, queries = moderate(rng, np.float32, (n, d)), moderate(rng, np.float32, (q, d))
    scores = queries @ table.T + 0
    assert_same(score(device, table, queries, Metric.DOT), scores)
    for mask in (None, coin(rng, (1, n), 0.7), coin(rng, (q, n), 0.3))[:: 1 if k < 100 else 2]:
        check_search(device, table, queries, Metric.DOT, k, mask=mask, scores=scores)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n", "q", "k"), [(2500, 1, 5), (1100, 5, 30), (130, 19, 130)])
def test_groups_with_their_own_masks_exclusions_and_boosts(device, rng, monkeypatch, dtype, n, q, k):
    monkeypatch.setattr(device.backend, "slab_bytes", 1, raising=False)
    table, queries = moderate(rng, dtype, (n, 4)), moderate(rng, dtype, (q, 4))
    table[:3] = awkward(rng, dtype, (3, 4))
    scores, outputs = (
        score(device, table, queries, Metric.DOT),
        [device.out(t, (q, k)) for t in (dtype, "i8")],
    )
    for largest in [True, False] * (8 if device.backend.name == "cpu" else 1):
        ranked = random_groups(device, rng, scores, largest, [1, 1, 0.3, 1e30, -2, 0, np.inf])
        operands = device.put(table), device.put(queries), Metric.DOT, largest, *outputs, ranked.groups
        device.backend.search(device.launch, *operands)
        for got, want in zip(outputs, ranked.best(k, largest), strict=True):
            assert_same(device.get(got), want)


def test_search_never_holds_all_the_scores(device, rng):
    table, queries = map(device.put, normal(rng, np.float32, 1 << 20, 1, 256))
    values, indices = device.out(np.float32, (256, 10)), device.out(np.int64, (256, 10))
    before = device.allocated
    device.backend.search(device.launch, table, queries, Metric.DOT, True, values, indices, [QueryGroup(256)])
    assert device.allocated - before < 64 << 20


def test_cancelled_calls_raise(device, rng):
    table, queries = normal(rng, np.float32, 100, 8, 2)
    device.launch.cancel()
    with pytest.raises(Cancelled):
        score(device, table, queries, Metric.DOT)
    with pytest.raises(Cancelled):
        search(device, table, queries, Metric.DOT, 3)


@each_metric
@each_float
def test_listed_rows_have_the_bits_of_their_scores(device, rng, dtype, metric):
    for d, m in (0, 2), (3, 130), (37, 5), (130, 600):
        table, queries = normal(rng, dtype, 50, d, 3)
        table[1], table[2], table[3] = 0, np.nan, 1e-30 if dtype.itemsize > 2 else 1e-7
        rows, out = rng.integers(-50, 50, (3, m)), device.out(queries.dtype, (3, m), 1)
        want = np.take_along_axis(score(device, table, queries, metric), rows, 1)
        for source, listed in (table, device.put(rows)), (table[rows.ravel()], None):
            device.backend.score_listed(
                device.launch, device.put(source), listed, device.put(queries), metric, out
            )
            assert_same(device.get(out), want)
