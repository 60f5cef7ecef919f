"""Random ops and programs against NumPy, with every optimisation on and off."""

import itertools
from fractions import Fraction

import numpy as np
import pytest

import tensorsift as ts
from tests.support import reference
from tests.support.arrays import DTYPES, FLOATS, assert_same, awkward, edge_values
from tests.support.programs import RELATIONS, Builder, PatchBuilder, assert_matches


@pytest.fixture(scope="module")
def unoptimised(backend_server):
    with backend_server("--no-optimise") as server:
        yield server.client


@pytest.fixture
def rounds(pytestconfig):
    """How many random programs a test runs. Fewer on the PTX runner, which is slow."""
    return 3 if pytestconfig.getoption("backend") == "ptx" else 20 if pytestconfig.getoption("full") else 12


def in_turn(clients, rng):
    """The clients of the paths in a cycle, from any of them."""
    return itertools.islice(itertools.cycle(clients.values()), rng.integers(len(clients)), None)


@pytest.mark.parametrize("arithmetic", [False, True], ids=["any bits", "whole numbers"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_op(c, clients, rng, rounds, dtype, arithmetic):
    for client in itertools.islice(in_turn(clients, rng), rounds // 3):
        builder = Builder(rng, client, dtype, arithmetic)
        for op in builder.ops:
            builder.pairs.clear()
            pairs = builder.grow(builder.source(builder.data(builder.shape())), [op])
            for _ in range(2):  # The second call may be compiled.
                for got, pair in zip(client.run([pair.lazy for pair in pairs]), pairs, strict=True):
                    assert_matches(got, pair, arithmetic)


@pytest.mark.parametrize("arithmetic", [False, True], ids=["any bits", "whole numbers"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", [Builder, PatchBuilder], ids=["any ops", "patches"])
def test_programs(c, clients, unoptimised, rng, rounds, kind, dtype, arithmetic):
    on_each_path = in_turn(clients, rng)
    for seed in rng.integers(1 << 32, size=rounds if kind is Builder else rounds // 3):
        results = []
        for client in (next(on_each_path), unoptimised):
            builder = kind(np.random.default_rng(seed), client, dtype, arithmetic)
            outputs, writes = builder.program(12)
            lazy, store = [pair.lazy for pair in outputs], {name: pair.lazy for name, pair in writes.items()}
            promised = client.explain(lazy, store=store).outputs
            reads = [client.run(lazy) for _ in range(2 * (client is not unoptimised and rounds > 3))]
            got = client.run(lazy, store=store)
            for read in reads:  # The second may be compiled.
                for array, same in zip(read, got, strict=True):
                    assert_same(array, same)
            for array, pair, (promised_dtype, shape) in zip(got, outputs, promised, strict=True):
                assert_matches(array, pair, arithmetic)
                assert promised_dtype == array.dtype
                assert all(n in (None, real) for n, real in zip(shape, array.shape, strict=True))
            after = client.run({name: client[name] for name in [*builder.stored, *writes]})
            for name, array in after.items():
                if name in writes:
                    assert_matches(array, writes[name], arithmetic)
                else:
                    assert_same(array, builder.stored[name])
            results.append([*got, *after.values()])
        for optimised, plain in zip(*results, strict=True):
            assert_same(optimised, plain)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_scalar_comparisons_are_exact(c, run, rng, dtype):
    x = np.concatenate([edge_values(dtype), awkward(rng, dtype, 50)])
    numbers, stored = reference.numbers(x).tolist(), c.put("x", x)
    for scalar in [*numbers[:10], 0.1, -2.5, 300, 2**63, -1e30, 1e39, np.nan]:
        with np.errstate(over="ignore"):
            rounded = float(reference.cast(np.array(float(scalar)), dtype)) if dtype in FLOATS else scalar
        masks = [[relation(number, rounded) for number in numbers] for relation in RELATIONS]
        masks.append([number == rounded or _distance(number, rounded) < 2.5 for number in numbers])

        def tests():
            return [*(relation(stored, scalar) for relation in RELATIONS), ts.isclose(stored, scalar, 2.5)]  # noqa: B023

        results = run([*tests(), *(ts.nonzero(test)[0] for test in tests())])
        plain, fused = results[: len(masks)], results[len(masks) :]
        assert [mask.tolist() for mask in plain] == masks, scalar
        assert [at.tolist() for at in fused] == [np.flatnonzero(mask).tolist() for mask in masks], scalar


def _distance(a, b):
    is_exact = isinstance(a, int) and np.isfinite(float(b))
    return abs(a - (Fraction(b) if is_exact else b))
