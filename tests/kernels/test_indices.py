"""`convert_indices` and `flatten_coordinates`."""

import numpy as np
import pytest

from tensorsift_kernels.launch import BadElement, Cancelled
from tests.support.arrays import INTEGERS, assert_same, awkward


def flatten(device, coordinates, extents):
    out = device.out(np.int64, coordinates.shape[:2])
    device.backend.flatten_coordinates(device.launch, device.put(coordinates, skew=1), extents, out)
    return device.get(out)


def points(rng, batch, m, extents):
    limits = np.array(extents, np.int64)
    return rng.integers(-limits, limits, (batch, m, len(extents)))


@pytest.mark.parametrize(
    ("source", "target"), [*((dtype, np.int64) for dtype in INTEGERS), (np.int64, np.int32)], ids=str
)
def test_convert_indices_saturates(device, rng, source, target):
    limits = np.iinfo(target)
    for skew, shape in enumerate([(3001,), (), (0,), (7, 9)]):
        x, out = awkward(rng, source, shape), device.out(target, shape, skew)
        device.backend.convert_indices(device.launch, device.put(x, skew), out)
        want = [min(max(index, limits.min), limits.max) for index in x.ravel().tolist()]
        assert_same(device.get(out), np.array(want, target).reshape(shape))


@pytest.mark.parametrize("extents", [(), (7,), (5, 9), (3, 1, 4), (2, 3, 4, 5, 6), (2**20, 2**21)], ids=str)
def test_flatten_coordinates(device, rng, extents):
    for batch, m in [(1, 1), (1, 1501), (700, 1), (13, 37), (0, 3), (3, 0)]:
        coordinates = points(rng, batch, m, extents)
        batches = np.broadcast_to(np.arange(batch)[:, None], (batch, m))
        axes = (batches, *np.moveaxis(coordinates, -1, 0))
        want = np.ravel_multi_index(axes, (max(batch, 1), *extents), mode="wrap")
        assert_same(flatten(device, coordinates, extents), want)


@pytest.mark.parametrize("extents", [(7,), (5, 9), (9, 2, 4)], ids=str)
def test_the_first_bad_coordinate_is_reported(device, rng, extents):
    size = 3 * 400 * len(extents)
    for position in (0, size // 2 + 1, size - 1):
        extent = extents[position % len(extents)]
        for bad in (extent, -extent - 1, 2**63 - 1, -(2**63)):
            coordinates = points(rng, 3, 400, extents)
            coordinates.flat[position::97] = bad
            with pytest.raises(BadElement) as raised:
                flatten(device, coordinates, extents)
            assert (raised.value.position, raised.value.operand) == (position, "indices")


def test_no_coordinate_fits_an_empty_axis(device):
    with pytest.raises(BadElement) as raised:
        flatten(device, np.zeros((1, 2, 2), np.int64), (3, 0))
    assert raised.value.position == 1


def test_cancelled(device):
    device.launch.cancel()
    with pytest.raises(Cancelled):
        flatten(device, np.zeros((1, 5000, 2), np.int64), (3, 3))
    with pytest.raises(Cancelled):
        device.backend.convert_indices(
            device.launch, device.put(np.zeros(5000, "i4")), device.out("i8", (5000,))
        )
