"""A search stays one scan through a scale, a bias and exclusions, with the bits of the ops one by one."""

import numpy as np
import pytest

import tensorsift as ts
from tests.support import reference
from tests.support.arrays import assert_same, awkward, coin, moderate

T, BIAS = ts.Value("t"), ts.Value("bias")
BOOSTS = {
    "scale": lambda s, scale, bias: s * scale,
    "bias": lambda s, scale, bias: s + bias,
    "both": lambda s, scale, bias: s * scale + bias,
    "reversed": lambda s, scale, bias: bias + scale * s,
    "subtracted": lambda s, scale, bias: s * scale - bias,
    "computed bias": lambda s, scale, bias: s + bias * scale,
    "strided bias": lambda s, scale, bias: s - bias[::-1],
    "one bias": lambda s, scale, bias: s * scale + bias[0],
}


def check(c, scores, k, **options):
    """Returns the values. Scores that are also an output are computed in full."""
    search = ts.topk(scores, k, **options)
    assert "topk" in next(line for line in str(c.explain(*search)).splitlines() if "(score)" in line)
    want = reference.topk(c.run(scores), k, **options)
    for fused in c.run(*search), c.run(*search):  # The second call may have a compiled plan.
        for got, expected in zip(fused, want, strict=True):
            assert_same(got, expected)
    return fused[0]


@pytest.mark.parametrize("boost", BOOSTS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_boosted_search_has_the_bits_of_the_unfused_one(c, rng, boost, dtype):
    n = 150
    for turn, scale in enumerate([0.3, 2.5, -1.0, 0.0, np.inf, np.nan]):
        table, bias = moderate(rng, dtype, (n, 3)), awkward(rng, dtype, n)
        table[:4] = awkward(rng, dtype, (4, 3))
        c.run(store={"t": table, "bias": bias if turn % 2 else np.copysign(np.zeros(n, dtype), bias)})
        queries = moderate(rng, dtype, [(3,), (2, 3)][turn % 2])
        scores = BOOSTS[boost](ts.score(T, queries, metric=["dot", "cosine", "l2"][turn % 3]), scale, BIAS)
        mask = coin(rng, n) if rng.random() < 0.5 else None
        exclude = rng.integers(2, size=(3, queries.ndim)) if rng.random() < 0.5 else None
        check(c, scores, int(rng.choice([9, n])), largest=bool(rng.integers(2)), mask=mask, exclude=exclude)


def test_a_scale_that_underflows_keeps_the_sign_of_its_zeros(c):
    c.put("t", np.float32([[-1e-30], [1e-30], [0], [-1e-30]]))
    assert np.signbit(check(c, ts.score(T, [1]) * 1e-30, 4)).tolist() == [True, False, False, True]


@pytest.mark.parametrize(
    "unfused",
    [
        lambda s: BIAS - s,
        lambda s: (s + BIAS) * 2,
        lambda s: s * 2 * 3,
        lambda s: s + BIAS + BIAS,
        lambda s: s * BIAS,
        lambda s: s + s,
        lambda s: s + BIAS[:2, None],
    ],
)
def test_other_arithmetic_on_scores_runs_as_it_is(c, rng, unfused):
    c.run(store={"t": rng.standard_normal((50, 4), "f4"), "bias": rng.standard_normal(50, "f4")})
    scores = unfused(ts.score(T, [1, 2, 3, 4]))
    for got, want in zip(c.run(*ts.topk(scores, 5)), reference.topk(c.run(scores), 5), strict=True):
        assert_same(got, want)


def test_a_table_that_is_down_to_one_row_is_broadcast_to_its_bias(c):
    """The cached plan, and the compiled one, were made for more rows."""
    bias = np.float32([1, 5, 3])
    c.put("bias", bias)
    for rows in 3, 1, 3:
        c.put("t", np.ones((rows, 2), "f4"))
        for _ in range(3):
            assert [x.tolist() for x in c.run(*ts.topk(ts.score(T, [1, 1]) + BIAS, 2))] == [[7, 5], [1, 2]]


def test_a_boosted_search_does_not_hold_its_scores(c):
    n, queries = 1 << 20, np.ones((256, 1), "f4")
    c.run(store={"t": ts.full((n, 1), 1, "float32"), "bias": ts.full((n,), 1, "float32")})
    plain, boosted = (
        ts.topk(boost(ts.score(T, queries)), 3) for boost in (lambda s: s, lambda s: s * 2 + BIAS)
    )
    assert c.explain(*boosted).memory_bytes < c.explain(*plain).memory_bytes + 4 * n
