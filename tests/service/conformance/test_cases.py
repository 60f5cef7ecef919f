"""Small programs give their known answers."""

import numpy as np
import pytest

import tensorsift as ts
from tests.support.arrays import assert_same
from tests.support.cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_case(run, name):
    program, expected = CASES[name]
    got = run(program)
    for array, wanted in zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]:
        assert_same(array, wanted)


def test_a_fortran_array_is_stored_in_logical_order(c):
    x = np.asfortranarray(np.arange(24.0).reshape(2, 3, 4))
    assert_same(c.run(c.put("x", x)), x)


def test_k_and_axis_may_be_stored(c):
    x, k, axis = c.put("x", [[1, 4], [3, 2]]), c.put("k", 1), c.put("axis", 0)
    assert c.run(ts.topk(x, k, axis)[0]).tolist() == [[3, 4]]
    c.put("axis", -1)
    assert c.run(ts.topk(x, k, axis)[0]).tolist() == [[4], [3]]
    assert c.run(ts.gather(x, [1], axis)).tolist() == [[4], [2]]
