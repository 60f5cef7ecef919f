"""Operands arrive with the values that the caller sees, and subscripts mean what they do in NumPy."""

import decimal
import fractions

import numpy as np
import pytest

import tensorsift as ts
from tests.support.arrays import assert_same

B = 2**60 + 1
X = np.arange(60, dtype="f4").reshape(3, 4, 5)
MASK = X % 7 < 3


class HasArray:
    def __init__(self, array):
        self._array = array

    def __array__(self, dtype=None, copy=None):
        return self._array


@pytest.mark.parametrize(
    ("dtype", "items"),
    [
        ("uint64", [np.uint64(B), 7]),
        ("uint64", [2**64 - 1, 7]),
        ("uint64", [np.uint64(2**64 - 1), np.int8(7)]),
        ("uint64", [2**64 - 1, 2.0]),
        ("int64", [B, 2.0]),
        ("int64", [-B, np.float32(2)]),
        ("int64", [np.uint64(B), -1]),
        ("int64", [np.array(B), np.array(2.0)]),
        ("int64", [decimal.Decimal(B), fractions.Fraction(4, 2)]),
    ],
)
def test_no_integer_of_a_list_passes_through_a_float(c, dtype, items):
    exact = np.array([int(item) for item in items], dtype)
    table = c.put("t", np.zeros(0, dtype))
    assert_same(c.run(ts.concat([table, items])), exact)
    assert_same(c.run(ts.scatter(ts.full((2, 2), 0, dtype), [1], [items]))[1], exact)
    assert c.run(c.put("t", exact) == items).all()
    assert c.run(c.put("fresh", tuple(items))).tolist() == exact.tolist()


def test_a_streamed_list_is_exact_too(c):
    table = c.put("t", np.zeros(0, "u8"))
    assert c.run(ts.concat([table, [2**64 - 1, B, 7] * 100_000])[-3:]).tolist() == [2**64 - 1, B, 7]


@pytest.mark.parametrize(
    ("items", "words"),
    [
        ([B, 0.5], r"\[0\] is 1152921504606846977"),
        ([[1, 0.5], [2, B]], r"\[1"),
        ([2**64 - 1, -1], r"\[0\]"),
        ([2**64 + 1], r"\[0\] is an integer that no dtype holds"),
        ([[1, 2], [3, None]], r"\[1, 1\] is missing"),
        (np.array([1, None]), r"\[1\] is missing"),
        ([1, np.ma.masked], r"\[1\] is missing"),
        ([np.ma.array([1], mask=[True])], r"\[0\] is a masked array"),
        ([[1, 2], [3]], r"\[1\] is of shape \[1\], but the first is \[2\]"),
        ([1, "2"], r"\[1\] is '2', a str"),
    ],
)
def test_what_cannot_arrive_exactly_is_refused_by_position(c, items, words):
    with pytest.raises(ts.InvalidArgument, match=words):
        c.put("t", items)


def test_literals_that_meet_on_the_server_are_not_rounded(c):
    assert c.run(ts.concat([[2**64 - 1], [7]])).tolist() == [2**64 - 1, 7]
    for joined in ts.concat([[B], [0.5]]), ts.where([True, False], B, 0.5):
        with pytest.raises(ts.InvalidArgument, match=f"{B} would be rounded"):
            c.run(joined)


def test_anything_with_an_array_method_is_an_operand(c):
    assert_same(c.run(c.put("x", HasArray(X))), X)
    assert_same(c.run(c.put("x", [HasArray(X[0]), X[1]])), X[:2])


@pytest.mark.parametrize(
    "key",
    [
        [2, 0, -1],
        [],
        np.array([[0, 1], [2, 2]], "u1"),
        np.array(1),
        [True, False, True],
        MASK,
        MASK[:, :, 0],
        (slice(1, None), [3, 0]),
        (slice(None), MASK[0]),
        (1, [3, 0], slice(None, None, -2)),
        ([2, 0], 1),
        (..., [4, 4]),
        (..., MASK[0, 0]),
        (None, [1], ...),
        (slice(None), MASK[0, :, 0], 2),
    ],
    ids=lambda key: "".join(repr(key).split())[:40],
)
def test_indices_and_masks_are_subscripts(c, key):
    x = c.put("x", X)
    assert_same(c.run(x[key]), X[key])
    if isinstance(key, np.ndarray):
        assert_same(c.run(x[c.put("key", key)]), X[key])


def test_a_mask_of_another_shape_is_refused(c):
    x = c.put("x", X)
    for mask in [True, False], MASK[:, :2], MASK[None]:
        with pytest.raises(ts.InvalidArgument, match="mask"):
            c.run(x[mask])


def test_transposing_and_reshaping_are_methods(c):
    x = c.put("x", X)
    for method in (
        lambda a: a.T,
        lambda a: a.reshape(-1),
        lambda a: a.T.reshape((6, 10)),
        lambda a: a[a > 7],
    ):
        assert_same(c.run(method(x)), method(X))
