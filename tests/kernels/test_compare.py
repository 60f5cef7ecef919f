"""The instructions that compare."""

import numpy as np
import pytest

from tensorsift_kernels.expression import Opcode
from tensorsift_kernels.launch import Cancelled
from tests.support import reference
from tests.support.arrays import (
    DTYPES,
    assert_same,
    edge_pairs_and_noise,
    moderate,
    scrambled,
)
from tests.support.kernel_checks import apply

ORDERS = {
    Opcode.LESS: np.less,
    Opcode.LESS_EQUAL: np.less_equal,
    Opcode.EQUAL: np.equal,
    Opcode.NOT_EQUAL: np.not_equal,
}


def check_compare(device, relation, x, y, skew=0):
    assert_same(apply(device, relation, x, y, skew=skew), ORDERS[relation](*map(reference.numbers, (x, y))))


def check_isclose(device, x, y, tolerance, skew=0):
    got = apply(device, Opcode.CLOSE, x, y, parameter=tolerance, skew=skew)
    assert_same(got, reference.isclose(x, y, tolerance))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_relation(device, rng, dtype):
    x, y = edge_pairs_and_noise(rng, dtype)
    for relation in ORDERS:
        check_compare(device, relation, x, y)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_isclose_at_every_scale(device, rng, dtype):
    x, y = edge_pairs_and_noise(rng, dtype)
    for tolerance in (0.0, 1e-42, 1.0, 1.5, 2.0, 255.0, 255.5, 2.0**31, 2.0**63, 2.0**64, np.inf):
        check_isclose(device, x, y, tolerance)


def test_isclose_does_not_round_the_distance(device):
    check_isclose(device, np.float32([1, 1]), np.float32([1e-10, -1e-10]), 1.0)
    check_isclose(device, np.int64([2**62, 2**62]), np.int64([1, 0]), 2.0**62)


@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [
        ((), ()),
        ((0, 3), (3,)),
        ((63,), (63,)),
        ((64,), ()),
        ((), (2500,)),
        ((2049,), (2049,)),
        ((700, 3), (700, 1)),
        ((3,), (700, 3)),
        ((40, 1), (1, 67)),
        ((5, 1, 7, 2), (9, 1, 2)),
        ((37, 70), (37, 70)),
    ],
    ids=str,
)
def test_shapes_and_layouts(device, rng, x_shape, y_shape):
    for skew, dtype in enumerate([np.float32, np.uint8, np.int64]):
        x, y = moderate(rng, dtype, x_shape), moderate(rng, dtype, y_shape)
        check_compare(device, Opcode.LESS, x, y, skew)
        check_isclose(device, scrambled(rng, x), scrambled(rng, y), 1.5, skew)


def test_cancelled(device):
    device.launch.cancel()
    with pytest.raises(Cancelled):
        check_compare(device, Opcode.LESS, np.ones(1000), np.ones(1000))
