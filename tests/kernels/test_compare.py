"""`compare`, `isclose` and `absolute`."""

import numpy as np
import pytest

from tensorsift_kernels.backend import Relation
from tensorsift_kernels.launch import Cancelled
from tests.support import reference
from tests.support.arrays import DTYPES, FLOATS, assert_same, awkward, bits, edge_values, moderate, scrambled

ORDERS = {
    Relation.LESS: np.less,
    Relation.LESS_EQUAL: np.less_equal,
    Relation.EQUAL: np.equal,
    Relation.NOT_EQUAL: np.not_equal,
}
CONNECTIVES = {Relation.AND: np.logical_and, Relation.OR: np.logical_or}


def operands(device, x, y, skew):
    shape = np.broadcast_shapes(x.shape, y.shape)
    return *(device.put(operand, skew).broadcast_to(shape) for operand in (x, y)), device.out(
        bool, shape, skew
    )


def check_compare(device, relation, x, y, skew=0):
    *pair, out = operands(device, x, y, skew)
    device.backend.compare(device.launch, relation, *pair, out)
    want = (ORDERS | CONNECTIVES)[relation](reference.numbers(x), reference.numbers(y))
    assert_same(device.get(out), want)


def check_isclose(device, x, y, tolerance, skew=0):
    *pair, out = operands(device, x, y, skew)
    device.backend.isclose(device.launch, *pair, tolerance, out)
    assert_same(device.get(out), reference.isclose(x, y, tolerance))


def edge_pairs_and_noise(rng, dtype):
    pairs = np.meshgrid(*[bits(edge_values(dtype))] * 2)
    return [np.append(operand, bits(awkward(rng, dtype, 333))).view(dtype) for operand in pairs]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_relation(device, rng, dtype):
    x, y = edge_pairs_and_noise(rng, dtype)
    for relation in ORDERS | (CONNECTIVES if dtype.kind == "b" else {}):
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
        check_compare(device, Relation.LESS, x, y, skew)
        check_isclose(device, scrambled(rng, x), scrambled(rng, y), 1.5, skew)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_absolute(device, rng, dtype):
    for skew, shape in [(0, ()), (0, (0, 2)), (0, (1100,)), (1, (3, 67))]:
        x, out = awkward(rng, dtype, shape), device.out(dtype, shape, skew)
        device.backend.absolute(device.launch, device.put(x, skew), out)
        cleared = np.asarray(bits(x) << 1 >> 1).view(dtype)
        assert_same(device.get(out), cleared if dtype in FLOATS else np.abs(x))


def test_cancelled(device):
    device.launch.cancel()
    with pytest.raises(Cancelled):
        check_compare(device, Relation.LESS, np.ones(1000), np.ones(1000))
