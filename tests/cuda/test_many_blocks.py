"""Paths that only the GPU's algorithms have, beyond the conformance tests."""

import numpy as np
import pytest

from tensorsift_kernels.backend import NONZERO, Pooling, Reduce
from tensorsift_kernels.cpu.backend import CpuBackend
from tensorsift_kernels.cuda.ops import compact
from tensorsift_kernels.cuda.primitives.fast_divmod import divisor
from tests.support import reference
from tests.support.arrays import FLOATS, any_bits, assert_same, coin
from tests.support.harness import Harness


def check_cond_take(device, x, mask):
    """Returns the bytes that the call allocated."""
    operands = device.put(x), device.put(mask)
    before = device.allocated
    got = device.backend.cond_take(device.launch, *operands, NONZERO)
    for view, want in zip(got, reference.cond_take(x, mask), strict=True):
        assert_same(device.get(view), want)
    return device.allocated - before


def test_look_back_over_more_tiles_than_a_warp_has_lanes(device, rng):
    size = 100 * compact.TILE + 5
    for density in rng.random(12):
        check_cond_take(device, any_bits(rng, "u1", size), coin(rng, size, density))


@pytest.mark.parametrize("density", [0, 0.01, 0.9])
def test_a_tight_budget_gets_outputs_of_the_exact_size(device, rng, density):
    x, mask = any_bits(rng, "u4", 50_000), coin(rng, 50_000, density)
    device.room = lambda: 12 * x.size
    assert check_cond_take(device, x, mask) < 12 * np.count_nonzero(mask) + 1000


@pytest.mark.parametrize("tested", ["u1", "u2", "u4", "u8"])
@pytest.mark.parametrize("taken", ["u1", "u2", "u4", "u8"])
def test_every_pair_of_sizes_over_several_tiles(device, rng, tested, taken):
    x, mask = any_bits(rng, taken, 13_001), coin(rng, 13_001)
    operands = device.put(x), device.put(mask.view("u1").astype(tested))
    values, _ = device.backend.cond_take(device.launch, *operands, NONZERO)
    assert_same(device.get(values), reference.cond_take(x, mask)[0])


def test_a_scatter_that_sorts_three_digits_over_many_tiles(device, rng):
    x, indices = np.zeros((1, 70_000, 1), "f4"), rng.choice(rng.integers(0, 70_000, 900), 80_000)
    updates, target = rng.standard_normal((1, indices.size, 1)).astype("f4"), device.put(x)
    device.backend.scatter(device.launch, target, device.put(indices), device.put(updates), Reduce.ADD)
    assert_same(device.get(target), reference.scatter(x, indices, updates, 1, reduce="add"))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_bags_round_as_on_the_cpu(device, rng, dtype):
    table, indices = rng.standard_normal((50, 37)).astype(dtype), rng.integers(50, size=400)
    weights = rng.standard_normal(400).astype("f8" if dtype.itemsize == 8 else "f4")

    def pool(on, pooling, weighted):
        out, offsets = on.out(dtype, (4, 37)), on.put(np.int64([0, 7, 7, 300]))
        operands = on.put(table), on.put(indices), offsets, on.put(weights) if weighted else None
        on.backend.embedding_bag(on.launch, *operands, pooling, out)
        return on.get(out)

    cpu = Harness(CpuBackend())
    for setting in [(Pooling.SUM, True), (Pooling.SUM, False), (Pooling.MEAN, False)]:
        assert_same(pool(device, *setting), pool(cpu, *setting))


def test_reciprocals_are_exact_up_to_63_bits(rng):
    """Checked on the host, since no tensor in a test has such indices."""
    top = 2**63 - 1
    for value in [
        1,
        2,
        3,
        7,
        2**32 - 1,
        2**32 + 1,
        top,
        *(rng.integers(1, top, 99) >> rng.integers(0, 40, 99)),
    ]:
        value, reciprocal, shift = divisor(int(value))
        assert reciprocal < 2**64
        for number in (0, value - 1, value, top - top % value - 1, top - top % value, top):
            assert 2 * number * reciprocal >> 64 + shift == number // value
