"""Chains of elementwise ops run as one pass, with the bits of running their ops one by one."""

import functools
import operator

import ml_dtypes
import numpy as np
import pytest

import tensorsift as ts
from tensorsift.v1 import service_pb2
from tensorsift_kernels.expression import MAX_INPUTS, MAX_INSTRUCTIONS, MAX_REGISTERS
from tests.support.arrays import assert_same
from tests.support.in_process import InProcess

A, B = np.random.default_rng(0).standard_normal((2, 50_000))


def passes(c, value):
    lines = str(c.explain(value)).splitlines()
    return sum(line.startswith("node") and "fused into" not in line for line in lines)


def test_a_chain_allocates_only_its_result(pytestconfig):
    process = InProcess(pytestconfig.getoption("backend"))
    a, b = process.put("a", A), process.put("b", B)
    chain = ts.cast(ts.where(a > b, ts.sqrt(a * a + b * b), ts.exp(-a) / 3), "float32") + 1
    peak, bound = process.peak_and_bound([ts.sum(chain)], None)
    assert peak <= bound < 8 * A.size  # One temporary of float64 would be more.


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_each_op_of_a_chain_rounds(c, dtype):
    a, b = A.astype(dtype), B.astype(dtype)
    x, y = c.put("a", a), c.put("b", b)
    chain = (x * y + x) * y - x
    assert passes(c, chain) == 1
    assert_same(c.run(chain), (a * b + a) * b - a)


def long_chain(x, rows):
    return functools.reduce(lambda total, _: total * x + x, range(MAX_INSTRUCTIONS), x)


def many_inputs(x, rows):
    return functools.reduce(operator.sub, rows[: MAX_INPUTS + 3])


def many_live_values(x, rows):
    terms = [x * row for row in rows[: MAX_REGISTERS + 3]]
    return functools.reduce(operator.xor, terms) + functools.reduce(operator.or_, terms)


@pytest.mark.parametrize("program", [long_chain, many_inputs, many_live_values])
def test_an_expression_past_a_limit_is_split(c, program):
    x, *rows = np.random.default_rng(1).integers(-(2**62), 2**62, (MAX_INPUTS + 4, 700))
    value = program(c.put("x", x), [c.put(f"row/{number}", row) for number, row in enumerate(rows)])
    assert 2 <= passes(c, value) <= 6
    assert_same(c.run(value), program(x, rows))


def test_a_smaller_operand_is_computed_once_and_then_broadcast(c):
    column, row = c.put("column", A[:100, None]), c.put("row", B[:200])
    value = ts.sqrt(abs(column)) * row + 1
    assert passes(c, value) == 2
    assert_same(c.run(value), np.sqrt(abs(A[:100, None])) * B[:200] + 1)


@pytest.mark.parametrize(
    "program",
    [lambda t: t + t[::-1] * 2, lambda t: t[:-1] - t[1:] * 2, lambda t: t[:1] * 2 + t, lambda t: t + t.T * 2],
    ids=["reversed", "shifted", "broadcast", "transposed"],
)
def test_a_chain_does_not_overwrite_a_temporary_that_it_reads_in_another_order(c, program):
    x = np.arange(300 * 300).reshape(300, 300)
    assert_same(c.run(program(ts.cumsum(c.put("x", x)))), program(x.cumsum(0)))


def test_a_scatter_does_not_overwrite_what_an_earlier_op_of_a_chain_has_yet_to_read(c):
    temporary = ts.cumsum(c.put("x", [1, 1, 1]))
    assert c.run(temporary * 10 + ts.scatter(temporary, [0], 7)).tolist() == [17, 22, 33]


def test_a_cast_in_a_chain_names_the_element_that_does_not_fit(c):
    with pytest.raises(ts.InvalidArgument, match=r"\b300\b"):
        c.run(ts.cast(c.put("x", [1, 2, 100]) * 3, "uint8") + 1)


@pytest.mark.parametrize(
    ("op", "expected"),
    [("logical_and", [0, 0, 1]), ("logical_or", [0, 1, 1]), ("logical_not", [1, 0, 0])],
)
def test_the_logical_ops_of_the_wire_api(server, c, op, expected):
    c.run(store={"x": [False, True, True], "y": [False, False, True]})
    operands = {name: {"stored": name} for name in ("x" if op == "logical_not" else "xy")}
    request = service_pb2.RunRequest(
        nodes=[{"op": {op: operands}, "outputs": ["z"]}], outputs=[{"value": "z"}]
    )
    assert list(server.stub.Run(request).outputs[0].data) == expected


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "i8", "u8"])
def test_isin_with_many_integers_in_a_narrow_range(c, dtype):
    rng, limits = np.random.default_rng(2), np.iinfo(dtype)
    for low in limits.min, limits.max - 200:
        values = rng.integers(low, low + 200, 60, dtype, endpoint=True)
        anywhere = rng.integers(limits.min, limits.max, 20_000, dtype, endpoint=True)
        x = np.concatenate([anywhere, rng.integers(low, low + 200, 20_000, dtype, endpoint=True)])
        assert_same(c.run(ts.isin(x, values)), np.isin(x, values))
